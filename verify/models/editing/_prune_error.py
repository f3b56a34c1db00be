"""Measure what a cut costs: in the next layer's pre-activations, and in the model's output."""

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.rank import Spectrum, squared_norm
from condensation.core import Array, DataError
from condensation.verify.models.editing._surgery import as_weight
from condensation.verify.models.tracing._batches import Batch, Batches, tensors_in, unpadded
from condensation.verify.models.tracing._forward_trace import LayerCall
from condensation.verify.models.tracing._preserve import undisturbed
from condensation.verify.models.tracing._traced_model import Layer, TracedModel, as_nodes, is_transposed, weight_of


def _passed_on(traced: TracedModel, layer: Layer, batch: Batch) -> list[Tensor]:
    """Return the inputs of the layer that reads this one."""
    found = []

    def listen(event: str, call: LayerCall, tensor: Tensor) -> None:
        if event == "input" and call.name == layer.call.consumers[0]:
            found.append(tensor.detach().clone())

    traced.run(batch, listen)
    return found


def received(traced: TracedModel, layer: Layer, batch: Batch, width: int) -> Tensor:
    """Return the neurons as the next layer receives them, after any pooling or normalisation, with a row per node."""
    found = [
        unpadded(tensor if layer.call.axis == -1 else tensor.reshape(len(tensor), width, -1).mT, batch.mask)
        for tensor in _passed_on(traced, layer, batch)
    ]
    return torch.cat(found) if found else torch.zeros(0, width)


def layer_error(
    traced: TracedModel, layer: Layer, batches: Batches, spectrum: Spectrum, change: Array
) -> tuple[float, float]:
    """Return the mean squared change in the next layer's pre-activations, if ``change`` is added to its readout.

    The second figure turns a bound on the readout's columns into one on that change. A convolution or a
    flattening adds up K columns, each at a part of the nodes, and Cauchy–Schwarz charges for both.
    """
    call = traced.layers[layer.call.consumers[0]].call
    if layer.call.axis == -1:
        return squared_norm(spectrum, change), 1.0
    weight = as_weight(call.module, torch.tensor(change, device=traced.device))
    weights = {"weight": weight.T if is_transposed(call.module) else weight}
    if isinstance(call.module.bias, Tensor):
        weights["bias"] = torch.zeros_like(call.module.bias, dtype=torch.float64)
    total, nodes = 0.0, 0
    for batch in batches:
        for tensor in _passed_on(traced, layer, batch):
            rows = as_nodes(torch.func.functional_call(call.module, weights, tensor.double()), call, batch.mask)
            total, nodes = total + float(rows.square().sum()), nodes + len(rows)
    return total / nodes, change.shape[1] / len(weight_of(call.module)) * spectrum.n_nodes / nodes


def model_error(original: TracedModel, smaller: TracedModel, batches: Batches) -> tuple[float, float]:
    """Return the mean squared norms of the change in the output, and of the output itself."""
    totals, count = np.zeros(2), 0
    for batch in batches:
        old, new = (_output(traced, batch) for traced in (original, smaller))
        totals += [float((new - old).square().sum()), float(old.square().sum())]
        count += len(batch)
    return float(totals[0] / count), float(totals[1] / count)


def _output(traced: TracedModel, batch: Batch) -> Tensor:
    with undisturbed(traced.everything, traced.device):  # so both models draw the same random numbers
        output = batch.run(traced.model)
    tensors = [tensor.detach().double() for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not tensors:
        raise DataError("The model returns no floating-point tensor to compare. Pass `forward` to pick one.")
    return torch.cat([(unpadded(tensor, batch.mask) if tensor.ndim > 2 else tensor).flatten() for tensor in tensors])
