"""Take neurons out of a layer, and rewrite the layer that reads it."""

from collections import Counter

import torch
from torch import Tensor, nn

from condensation.core import Array, Indices, to_numpy
from condensation.verify.models.tracing._traced_model import Layer, TracedModel, is_transposed, weight_of

_SIZES = ("num_features", "num_parameters")


def obstacle(traced: TracedModel, layer: Layer) -> str | None:
    """Say why a layer cannot be cut safely, if that is so."""
    call = layer.call
    if call.obstacles:
        return call.obstacles[0]
    if len(call.consumers) != 1:
        return f"{len(call.consumers)} layers read it"
    owners = Counter(id(tensor) for module in traced.model.modules() for tensor in _own(module).values())
    for part in (layer, traced.layers[call.consumers[0]]):
        module = part.call.module
        if "weight" not in module._parameters:
            return f"the weight of {part.call.name} is reparametrised"
        if part.n_calls > 1 or owners[id(module.weight)] > 1:
            return f"the weights of {part.call.name} are used more than once"
        if getattr(module, "groups", 1) > 1:
            return f"{part.call.name} is a grouped convolution"
    elsewhere = {id(t) for other in traced.layers.values() if other is not layer for t in other.call.per_neuron}
    if any(owners[id(tensor)] != 1 or id(tensor) in elsewhere for tensor in call.per_neuron):
        return "it meets a tensor with an entry for each neuron that is not its own"
    return None


def readout(consumer: nn.Module, width: int) -> Array:
    """Return the next layer's weights as (width, K). A convolution has a column for each kernel offset."""
    weight = weight_of(consumer).detach()
    return to_numpy("the weights", weight.reshape(len(weight), width, -1).transpose(0, 1).flatten(1).cpu().double())


def as_weight(consumer: nn.Module, coefficients: Tensor) -> Tensor:
    """Undo ``readout``, for any number of neurons."""
    count, _, *kernel = weight_of(consumer).shape
    return coefficients.reshape(len(coefficients), count, -1).transpose(0, 1).reshape(count, -1, *kernel)


def cut(traced: TracedModel, layer: Layer, kept: Indices, coefficients: Array) -> None:
    """Keep these neurons, and give the next layer these (kept, K) coefficients for them."""
    module, consumer = layer.call.module, traced.modules[layer.call.consumers[0]]
    index = torch.as_tensor(kept, device=traced.device)
    _set_weight(consumer, as_weight(consumer, torch.tensor(coefficients).to(weight_of(consumer))))
    _set_weight(module, weight_of(module)[index])
    if isinstance(module.bias, Tensor):
        _replace(module, "bias", module.bias[index])
    for owner in traced.model.modules():
        for name, tensor in _own(owner).items():
            if any(tensor is other for other in layer.call.per_neuron):
                _replace(owner, name, tensor.index_select(max(range(tensor.ndim), key=tensor.size), index))
                owner.__dict__.update({size: len(kept) for size in _SIZES if size in owner.__dict__})


def _own(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (module._parameters | module._buffers).items() if tensor is not None}


def _replace(module: nn.Module, name: str, value: Tensor) -> None:
    old, value = getattr(module, name), value.detach().contiguous()
    setattr(module, name, nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value)


def _set_weight(module: nn.Module, rows: Tensor) -> None:
    _replace(module, "weight", rows.T if is_transposed(module) else rows)
    for names, size in ((("out_features", "out_channels", "nf"), 0), (("in_features", "in_channels", "nx"), 1)):
        module.__dict__.update({name: rows.shape[size] for name in names if name in module.__dict__})
