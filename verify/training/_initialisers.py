"""Initialisers for any ``nn.Linear``.

Like torch's own, they work in place, return their argument, and follow ``torch.manual_seed`` unless given ``rng``.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.geometry import length, unit
from condensation.analysis.rank import as_box
from condensation.core import Array, Seed, SettingError, check_positive, generator

_Module = TypeVar("_Module", bound=nn.Module)


def init_small_(module: _Module, *, std: float = 1e-4, rng: Seed = None) -> _Module:
    """Draw the weights and biases of every Linear, Conv and attention layer in ``module`` from N(0, std²).

    >>> bool(init_small_(nn.Linear(3, 2), std=1e-6, rng=0).weight.abs().max() < 1e-5)
    True
    """
    check_positive("std", std)
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
    layers = [part for part in module.modules() if isinstance(part, kinds)] if isinstance(module, nn.Module) else []
    if not layers:
        raise SettingError(f"`module` must be or hold a Linear or Conv layer, but is {type(module).__name__}.")
    random = _random(rng)
    for parameter in [parameter for layer in layers for parameter in _plain(layer).parameters(recurse=False)]:
        _fill(parameter, std * random.standard_normal(tuple(parameter.shape)))
    return module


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
        parameter.copy_(torch.tensor(values))
