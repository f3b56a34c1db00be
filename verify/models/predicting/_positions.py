"""Layers that act at many positions of a sample, as a convolution does: their patches, and how they are pooled."""

import math

import numpy as np
import torch
from torch import Tensor

from condensation.core import FLOAT32_NOISE, Array
from condensation.verify.models.tracing import Columns, Layer, Reading, Value, WeightUse, evaluate

_MOST_ENTRIES = 20_000_000  # of a pooling matrix


def kernel_shape(use: WeightUse) -> tuple[int, ...]:
    """Return the input channels and then the size of one kernel."""
    return use.weight.shape[use.weight_input_axes[0]], *use.weight.shape[2:]


def patches(use: WeightUse, x: Tensor) -> Tensor:
    """Return what each kernel is multiplied by, with a row for each sample and position.

    The convolution is run again with one kernel for each entry of a patch, so that its stride and padding are its own.
    """
    size = math.prod(kernel_shape(use))
    identity = torch.eye(size, dtype=x.dtype, device=x.device).reshape(size, *kernel_shape(use))
    identity = identity.movedim(0, use.layout.neuron_axes[0])

    def stand_in(value: Value) -> Tensor | None:
        known = {use.input: x, use.weight: identity, use.bias: None}
        return known[value] if value in known else evaluate(value)

    found: Tensor = use.op.replay(stand_in)
    return found.movedim(use.output_axes[0], -1).reshape(-1, size)


def pooling_matrix(layer: Layer, activation: Reading, last_input: Reading) -> Array | None:
    """Return the (Q, P) matrix that takes a neuron's P positions to the Q numbers that the last layer reads of it.

    Return ``None`` if there is no such matrix, as for a maximum.
    """
    carried = layer.neurons.flow.carried.get(layer.neurons.flow.readers[0].input)
    if carried is None or not last_input.tensor.requires_grad or not Columns(carried.labels).is_regular:
        return None
    n_samples = len(last_input.tap.columns(last_input.tensor))
    with torch.enable_grad():
        read = Columns(carried.labels)(last_input.tensor)
        given = activation.tap.columns(activation.tensor.detach())
        if len(given) % n_samples or read.shape[1] != given.shape[1]:
            return None
        read, given = (rows.reshape(n_samples, -1, rows.shape[1]) for rows in (read, given))
    if read.shape[1] * given.shape[1] > _MOST_ENTRIES:
        return None
    rows = []
    places = torch.arange(read.shape[1], device=read.device)
    for chosen in torch.split(places, n_samples):  # each sample gives one row of the matrix
        picks = torch.zeros_like(read)
        picks[places[: len(chosen)], chosen, 0] = 1
        gradient = torch.autograd.grad(read, activation.tensor, picks, retain_graph=True)[0]
        rows.append(activation.tap.columns(gradient).reshape(given.shape)[: len(chosen), :, 0])
    matrix = torch.cat(rows)
    misfit = (matrix @ given - read.detach()).abs().max()
    allowed = FLOAT32_NOISE * (given.max() - given.min()) + 1e-13 * given.abs().max()  # by rounding
    return np.asarray(matrix.cpu().numpy()) if misfit <= allowed * matrix.abs().sum(dim=1).max() else None
