"""Take neurons out of a layer, and rewrite the layer that reads it."""

from collections import Counter

import torch
from torch import Tensor, nn

from condensation.analysis._checks import Array, Indices, to_numpy
from condensation.verify.models._probe import Layer, Probe, is_transposed, weight_of

_SIZES = ("num_features", "num_parameters")


def obstacle(probe: Probe, layer: Layer) -> str | None:
    """Say why a layer cannot be cut safely, if that is so."""
    use = layer.use
    if use.obstacles:
        return use.obstacles[0]
    if len(use.consumers) != 1:
        return f"{len(use.consumers)} layers read it"
    owners = Counter(id(tensor) for module in probe.model.modules() for tensor in _own(module).values())
    for part in (layer, probe.layers[use.consumers[0]]):
        module = part.use.module
        if "weight" not in module._parameters:
            return f"the weight of {part.use.name} is reparametrised"
        if part.calls > 1 or owners[id(module.weight)] > 1:
            return f"the weights of {part.use.name} are used more than once"
        if getattr(module, "groups", 1) > 1:
            return f"{part.use.name} is a grouped convolution"
    elsewhere = {id(t) for other in probe.layers.values() if other is not layer for t in other.use.per_neuron}
    if any(owners[id(tensor)] != 1 or id(tensor) in elsewhere for tensor in use.per_neuron):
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


def cut(probe: Probe, layer: Layer, kept: Indices, coefficients: Array) -> None:
    """Keep these neurons, and give the next layer these (kept, K) coefficients for them."""
    module, consumer = layer.use.module, probe.modules[layer.use.consumers[0]]
    index = torch.as_tensor(kept, device=probe.device)
    _set_weight(consumer, as_weight(consumer, torch.tensor(coefficients).to(weight_of(consumer))))
    _set_weight(module, weight_of(module)[index])
    if isinstance(module.bias, Tensor):
        _replace(module, "bias", module.bias[index])
    for owner in probe.model.modules():
        for name, tensor in _own(owner).items():
            if any(tensor is other for other in layer.use.per_neuron):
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
