"""Initialisers for the layers of any model.

Like torch's own, they work in place, return their argument, and follow ``torch.manual_seed`` unless given ``rng``.
"""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.data import as_box
from condensation.analysis.geometry import length, unit
from condensation.analysis.run import ORDINARY_INIT_STD
from condensation.core import Array, Doubt, Seed, SettingError, check_positive, generator, some_of, warn_of

_Module = TypeVar("_Module", bound=nn.Module)
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
# Whole words in the name of a matrix that is looked up or added, and multiplies nothing
_TABLE = re.compile(r"pos(itions?|itional|enc.*)?|.*embs?|.*embed.*|tokens?|table")
_BIAS = re.compile(r"(?i:.*bias(es)?([^a-z].*)?)|b([_\d].*)?")  # a whole name
_NORM = re.compile("norm")


def init_small_(
    module: _Module,
    *,
    std: float | Mapping[str, float] = ORDINARY_INIT_STD,
    gamma: float | None = None,
    embeddings: bool = False,
    rng: Seed = None,
) -> _Module:
    """Draw the weights and biases of every layer in ``module`` from N(0, std²), whatever class holds them.

    With ``gamma``, a layer's std is fan_in^−γ instead. ``std`` may also map names of layers, or of modules that hold
    them, to scales; names may hold ``*``. Layers that it does not name follow ``gamma``, or else are left as they are.
    So are norms, the parameters of activations, and embeddings unless they are named or ``embeddings`` is set.

    >>> bool(init_small_(nn.Linear(3, 2), std=1e-6, rng=0).weight.abs().max() < 1e-5)
    True
    >>> model = init_small_(nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100)), std={"0": 0.1}, gamma=1.5, rng=0)
    >>> [round(layer.weight.std().item(), 3) for layer in model]
    [0.1, 0.001]
    """
    if not isinstance(module, nn.Module):
        raise SettingError(f"`module` must be or hold a Linear or Conv layer, but is {type(module).__name__}.")
    check_positive("gamma", gamma, or_zero=True, optional=True)
    named = _named_scales(module, std)
    if gamma is not None and not isinstance(std, Mapping) and std != ORDINARY_INIT_STD:
        raise SettingError("`std` and `gamma` each set the scale of every layer. Give one, or map names to `std`.")
    scales: dict[nn.Parameter, float] = {}
    spelt_out = {one for name, one in module.named_parameters() if isinstance(std, Mapping) and name in std}
    for part in module.modules():
        is_named = any(one in named for one in part.parameters(recurse=False))
        if isinstance(std, Mapping) and gamma is None and not is_named:
            if embeddings and isinstance(part, _EMBEDDINGS):
                raise SettingError("`std` gives no scale for an embedding. Name it there, or leave out `embeddings`.")
            continue
        own = _weights_and_biases(part, with_tables=embeddings or is_named, spelt_out=spelt_out)
        fan_in = next((one[0].numel() for one in own if one.ndim > 1), 1)  # as torch counts it
        usual = fan_in**-gamma if gamma is not None else None if isinstance(std, Mapping) else std
        scales |= {one: scale for one in own if (scale := named.get(one, usual)) is not None}
    if named and not scales:
        raise SettingError("`std` names only norms or activations, which are left as they are. Name a layer.")
    if not scales:
        raise SettingError(f"`module` must be or hold a Linear or Conv layer, but is {type(module).__name__}.")
    left = [name for name, p in module.named_parameters() if p.is_complex() and p.ndim > 1 and p not in scales]
    warn_of(Doubt(f"{name} is complex, and is left as it was.") for name in left)
    random = _random(rng)
    for parameter, scale in scales.items():
        _fill(parameter, scale * random.standard_normal(tuple(parameter.shape)))
    for part in module.modules():
        if isinstance(part, _EMBEDDINGS) and part.padding_idx is not None and part.weight in scales:
            part.weight.data[part.padding_idx] = 0
    return module


def _named_scales(module: nn.Module, std: float | Mapping[str, float]) -> dict[nn.Parameter, float]:
    """Return the scale of each parameter that ``std`` names, itself or through a module.

    The name of the innermost module counts, and of several for one module, the one that is most spelt out.
    """
    if not isinstance(std, Mapping):
        check_positive("std", std)
        return {}
    found, unused = {}, set(std)
    for pattern, scale in std.items():
        check_positive(f"std[{pattern!r}]", scale, or_zero=True)
    for name, parameter in module.named_parameters():
        parts = name.split(".")
        paths = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        ranked = []
        for pattern in std:
            if depths := [k for k, path in enumerate(paths) if fnmatch.fnmatchcase(path, str(pattern))]:
                ranked.append((depths[0], len(str(pattern).replace("*", "")), std[pattern]))
                unused.discard(pattern)
        if ranked:
            found[parameter] = max(ranked)[-1]
    if unused or not std:
        layers = [name for name, part in module.named_modules() if name and list(part.parameters(recurse=False))]
        raise SettingError(f"`std` names no layer with {sorted(map(str, unused))}. Choose from {layers[:30]}.")
    return found


def _weights_and_biases(part: nn.Module, *, with_tables: bool, spelt_out: set[nn.Parameter]) -> list[nn.Parameter]:
    """Return what a module holds itself for a layer. With no data to run it on, that is told by shape and name."""
    own = dict(part.named_parameters(recurse=False))
    if isinstance(part, _LAYERS) or (with_tables and isinstance(part, _EMBEDDINGS)):
        return list(_plain(part).parameters(recurse=False))
    kind = getattr(part, "original_name", type(part).__name__)  # the first for TorchScript
    if isinstance(part, _EMBEDDINGS) or (kind in ("Embedding", "EmbeddingBag") and not with_tables):
        return []
    if _has_word(kind, _NORM):
        _warn_of_left(
            kind, [name for name, p in own.items() if p.ndim > 1 and p not in spelt_out and p.min() < p.max()]
        )
        return [p for p in own.values() if p in spelt_out]
    if any(map(nn.parameter.is_lazy, own.values())) or nn.utils.parametrize.is_parametrized(part):
        _plain(part)
    matrices = {name: p for name, p in own.items() if p.ndim == 2 or (p.ndim > 2 and max(p.shape) < p.numel())}
    tables = [] if with_tables else [name for name in matrices if _has_word(name, _TABLE)]
    weights = [p for name, p in matrices.items() if p.is_floating_point() and name not in tables]
    biases = [
        name
        for name, p in own.items()
        if weights and name not in matrices and (p in spelt_out or _BIAS.fullmatch(name))
    ]
    widths = {size for weight in weights for size in weight.shape if size > 1}
    unsure = [name for name, p in own.items() if p.ndim == 1 and len(p) in widths and name not in biases and p.any()]
    _warn_of_left(kind, [name for name in tables if own[name].ndim == 2] + unsure)
    return weights + [own[name] for name in biases]


def _warn_of_left(kind: str, names: list[str]) -> None:
    doubt = (
        f"Left as it was, as it may belong to no layer: {some_of(names, 4)} of {kind}. To draw it, name it in `std`."
    )
    warn_of([Doubt(doubt)] if names else [])


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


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
