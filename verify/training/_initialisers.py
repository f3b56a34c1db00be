"""Initialisers for the layers of any model.

Like torch's own, they work in place, return their argument, and follow ``torch.manual_seed`` unless given ``rng``.
"""

import re
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.geometry import length, unit
from condensation.analysis.rank import as_box
from condensation.core import Array, Doubt, Seed, SettingError, check_positive, generator, warn_of

_Module = TypeVar("_Module", bound=nn.Module)
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_TABLE = re.compile("pos|emb|token|table")  # in the name of a matrix that is looked up or added, and multiplies nothing
_BIAS = re.compile(r"bias|^b_?\d*$")


def init_small_(module: _Module, *, std: float = 1e-4, rng: Seed = None) -> _Module:
    """Draw the weights and biases of every layer in ``module`` from N(0, std²), whatever class holds them.

    Embeddings, norms and the parameters of activations are left as they are.

    >>> bool(init_small_(nn.Linear(3, 2), std=1e-6, rng=0).weight.abs().max() < 1e-5)
    True
    """
    check_positive("std", std)
    parts = module.modules() if isinstance(module, nn.Module) else []
    parameters = [parameter for part in parts for parameter in _weights_and_biases(part)]
    if not parameters:
        raise SettingError(f"`module` must be or hold a Linear or Conv layer, but is {type(module).__name__}.")
    filled = set(parameters)
    left = [name for name, p in module.named_parameters() if p.is_complex() and p.ndim > 1 and p not in filled]
    warn_of(Doubt(f"{name} is complex, and is left as it was.") for name in left)
    random = _random(rng)
    for parameter in parameters:
        _fill(parameter, std * random.standard_normal(tuple(parameter.shape)))
    return module


def _weights_and_biases(part: nn.Module) -> list[nn.Parameter]:
    """Return what a module holds itself for a layer. With no data to run it on, that is told by shape and name."""
    own = dict(part.named_parameters(recurse=False))
    if isinstance(part, _LAYERS):
        return list(_plain(part).parameters(recurse=False))
    if isinstance(part, nn.Embedding | nn.EmbeddingBag) or "Norm" in type(part).__name__:
        return []
    if any(map(nn.parameter.is_lazy, own.values())) or nn.utils.parametrize.is_parametrized(part):
        _plain(part)
    matrices = {name: p for name, p in own.items() if p.ndim == 2 or (p.ndim > 2 and max(p.shape) < p.numel())}
    weights = [p for name, p in matrices.items() if p.is_floating_point() and not _TABLE.search(name)]
    return weights + [p for name, p in own.items() if weights and p.ndim == 1 and _BIAS.search(name)]


def init_grid_(layer: nn.Linear, *, domain: Any = (-1, 1)) -> nn.Linear:
    """Make neuron j of n σ((x − xⱼ)/h), with xⱼ = low + jh and h = (high − low)/n (Yang et al., Eq. 13).

    >>> layer = init_grid_(nn.Linear(1, 4))
    >>> layer.weight.flatten().tolist(), layer.bias.tolist()
    ([2.0, 2.0, 2.0, 2.0], [1.0, 0.0, -1.0, -2.0])
    """
    box = _fitting_box(layer, domain)
    if len(box) != 1:
        raise SettingError(f"The grid needs one input, not {len(box)}. Use the uniform-density initialiser.")
    slope = layer.out_features / (box[0, 1] - box[0, 0])
    _fill(layer.weight, np.full((layer.out_features, 1), slope))
    _fill(layer.bias, -slope * box[0, 0] - np.arange(1, layer.out_features + 1))
    return layer


def init_uniform_density_(
    layer: nn.Linear, *, domain: Any = (-1, 1), gamma: float = 2.0, rng: Seed = None
) -> nn.Linear:
    """Spread the neurons' hyperplanes evenly over a box (Yang et al., Eq. 15).

    Each is σ(γ(a·(x − centre) + r)), with a uniform on the sphere and r uniform up to half the box's
    diagonal. One interval as ``domain`` stands for every input.

    >>> init_uniform_density_(nn.Linear(2, 3), gamma=2, rng=0).weight.norm(dim=1).round(decimals=5).tolist()
    [2.0, 2.0, 2.0]
    """
    check_positive("gamma", gamma)
    box, random = _fitting_box(layer, domain), _random(rng)
    normals = unit(random.standard_normal((layer.out_features, len(box))))
    distances = random.uniform(0, length(box[:, 1] - box[:, 0]) / 2, layer.out_features)
    _fill(layer.weight, gamma * normals)
    _fill(layer.bias, gamma * (distances - normals @ box.mean(axis=1)))
    return layer


def _random(rng: Seed) -> np.random.Generator:
    return generator(int(torch.randint(2**62, (), device="cpu")) if rng is None else rng)


def _plain(layer: nn.Module) -> nn.Module:
    if "weight" in vars(layer) or nn.utils.parametrize.is_parametrized(layer):
        raise SettingError("A layer's weight is reparametrised, as by a weight norm. Initialise it before adding that.")
    if any(map(nn.parameter.is_lazy, layer.parameters())):
        raise SettingError("A lazy layer has no weights yet. Run it once first.")
    return layer


def _fitting_box(layer: object, domain: Any) -> Array:
    if not isinstance(layer, nn.Linear) or layer.bias is None:
        raise SettingError(f"`layer` must be an nn.Linear with a bias, not {layer!r}.")
    _plain(layer)
    box = as_box(domain)
    if len(box) not in (1, layer.in_features):
        raise SettingError(f"`domain` needs one interval, or one for each of {layer.in_features} inputs.")
    return np.broadcast_to(box, (layer.in_features, 2))


def _fill(parameter: Tensor, values: Array) -> None:
    with torch.no_grad():
        parameter.copy_(torch.tensor(values, dtype=parameter.dtype, device=parameter.device))
