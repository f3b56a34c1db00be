"""Measure what a cut costs: in the next layer's pre-activations, and in the model's output."""

import numpy as np
import torch
from torch import Tensor

from condensation.analysis._checks import Array
from condensation.analysis.rank._spectrum import Spectrum
from condensation.multiplicity._errors import DataError
from condensation.verify.models._batches import Batch, Batches, tensors_in, unpadded
from condensation.verify.models._probe import Layer, Probe, as_nodes, is_transposed, weight_of
from condensation.verify.models._state import undisturbed
from condensation.verify.models._surgery import as_weight
from condensation.verify.models._watch import Use


def _passed_on(probe: Probe, layer: Layer, batch: Batch) -> list[Tensor]:
    """Return the inputs of the layer that reads this one."""
    found = []

    def listen(event: str, use: Use, tensor: Tensor) -> None:
        if event == "input" and use.name == layer.use.consumers[0]:
            found.append(tensor.detach().clone())

    probe.run(batch, listen)
    return found


def received(probe: Probe, layer: Layer, batch: Batch, width: int) -> Tensor:
    """Return the neurons as the next layer receives them, after any pooling or normalisation, with a row per node."""
    found = [
        unpadded(tensor if layer.use.axis == -1 else tensor.reshape(len(tensor), width, -1).mT, batch.mask)
        for tensor in _passed_on(probe, layer, batch)
    ]
    return torch.cat(found) if found else torch.zeros(0, width)


def layer_error(probe: Probe, layer: Layer, batches: Batches, spectrum: Spectrum, change: Array) -> tuple[float, float]:
    """Return the mean squared change in the next layer's pre-activations, if ``change`` is added to its readout.

    The second figure turns a bound on the readout's columns into one on that change. A convolution or a
    flattening adds up K columns, each at a part of the nodes, and Cauchy–Schwarz charges for both.
    """
    use = probe.layers[layer.use.consumers[0]].use
    if layer.use.axis == -1:
        return spectrum._squared_norm(change), 1.0
    weight = as_weight(use.module, torch.tensor(change, device=probe.device))
    weights = {"weight": weight.T if is_transposed(use.module) else weight}
    if isinstance(use.module.bias, Tensor):
        weights["bias"] = torch.zeros_like(use.module.bias, dtype=torch.float64)
    total, nodes = 0.0, 0
    for batch in batches:
        for tensor in _passed_on(probe, layer, batch):
            rows = as_nodes(torch.func.functional_call(use.module, weights, tensor.double()), use, batch.mask)
            total, nodes = total + float(rows.square().sum()), nodes + len(rows)
    return total / nodes, change.shape[1] / len(weight_of(use.module)) * spectrum.n_nodes / nodes


def model_error(original: Probe, smaller: Probe, batches: Batches) -> tuple[float, float]:
    """Return the mean squared norms of the change in the output, and of the output itself."""
    totals, count = np.zeros(2), 0
    for batch in batches:
        old, new = (_output(probe, batch) for probe in (original, smaller))
        totals += [float((new - old).square().sum()), float(old.square().sum())]
        count += len(batch)
    return float(totals[0] / count), float(totals[1] / count)


def _output(probe: Probe, batch: Batch) -> Tensor:
    with undisturbed(probe.everything, probe.device):  # so both models draw the same random numbers
        output = batch.run(probe.model)
    tensors = [tensor.detach().double() for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not tensors:
        raise DataError("The model returns no floating-point tensor to compare. Pass `forward` to pick one.")
    return torch.cat([(unpadded(tensor, batch.mask) if tensor.ndim > 2 else tensor).flatten() for tensor in tensors])
