"""Fold a group's redundant neurons into the others, and give their slots new directions. No shape changes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.rank import count_above
from condensation.core import Array, Indices
from condensation.verify.models.loss import ModelLoss
from condensation.verify.models.pruning import Group, Slice, by_rank, each_received, fold, read_received, readouts
from condensation.verify.models.reviving._readout import rows_at
from condensation.verify.models.tracing import Layer, TracedModel, unchanged

_DRAWS = 6  # for each slot, of which those that add the most volume are kept
_MOST_ROWS = 4000  # on which they are compared
_WIDTH_OF_DOMAIN = 3.5  # in standard deviations, of a uniform distribution
_LATER_SPREAD = 0.7
_FEWEST_ACROSS = 16  # neurons that a narrow layer is taken to have, when its slopes are chosen


@dataclass(frozen=True)
class Slope:
    """How steep new neurons are. At 1, the first renewed layer's neurons just tile the space of its inputs."""

    factor: float
    leads: bool = True  # no layer before this one has new neurons

    @property
    def later_spread(self) -> float:
        """The standard deviation of the pre-activations in later layers, which mix the first one's smoothly."""
        return _LATER_SPREAD * math.sqrt(self.factor)


def fold_redundant(traced: TracedModel, loss: ModelLoss, group: Group, relative_eps: float) -> Indices:
    """Fold by Theorem 3.1, as ``prune`` does. Return the slots, which the next layers then no longer read."""
    spectrum = read_received(traced, group, loss.batches, relative_eps, relative=True).spectrum
    eps = relative_eps * float(spectrum.eigenvalues[0])
    if count_above(spectrum, eps) == group.width:
        return np.zeros(0, dtype=np.intp)
    choice = by_rank(spectrum, np.hstack(readouts(group)), eps)
    fold(group, choice.readout)
    return np.setdiff1d(np.arange(group.width), choice.kept)


def redraw(
    traced: TracedModel, loss: ModelLoss, group: Group, slots: Indices, slope: Slope, rng: np.random.Generator
) -> None:
    """Give the slots random directions with planes through data points, chosen to be independent of the rest."""
    from scipy.linalg import qr

    makers = [traced.layers[name] for name in group.members if not traced.layers[name].use.is_depthwise]
    own = [part for part in group.slices.values() if all(part is not one.weight for one in group.readers.values())]
    draws, values = [], []
    for _ in range(_DRAWS):
        for layer in makers:
            _draw(traced, loss, group, layer, slots, slope, rng)
        draws.append([_entries(part).clone() for part in own])
        values.append(_received(traced, loss, group))
    kept = np.linalg.qr(np.delete(values[0], slots, axis=1))[0]
    pool = np.nan_to_num(np.hstack([one[:, slots] for one in values]), posinf=0, neginf=0)
    pool /= np.linalg.norm(pool, axis=0) + np.finfo(float).tiny
    chosen = qr(pool - kept @ (kept.T @ pool), mode="r", pivoting=True)[1][: len(slots)]
    for slot, place in zip(slots, chosen, strict=True):
        draw, source = divmod(int(place), len(slots))
        for part, drawn in zip(own, draws[draw], strict=True):
            _entries(part)[part.neurons == slot] = drawn[part.neurons == slots[source]]


def _entries(part: Slice) -> Tensor:
    """Return a view of a tensor with the neurons' entries along its first axis."""
    return part.stored.tensor.data.movedim(part.axis, 0)


def _received(traced: TracedModel, loss: ModelLoss, group: Group) -> Array:
    parts: list[Tensor] = []
    for batch in loss.batches:
        each_received(traced, group, batch, lambda rows: parts.append(rows.cpu().to(torch.float64, copy=True)))
    rows = torch.cat(parts).numpy()
    return rows[:: -(-len(rows) // _MOST_ROWS)]


def _dimension(standardised: Tensor) -> float:
    """Return about how many independent inputs there are: the participation ratio of their correlations."""
    squares = torch.linalg.svdvals(standardised[:: -(-len(standardised) // _MOST_ROWS)]).square()
    return float(squares.sum().square() / squares.square().sum()) if squares.any() else 1.0


def _draw(
    traced: TracedModel,
    loss: ModelLoss,
    group: Group,
    layer: Layer,
    slots: Indices,
    slope: Slope,
    rng: np.random.Generator,
) -> None:
    """Draw directions, run the layer to see what they make of the data, and then scale and shift them."""
    part = group.weights[layer.name]
    weight, is_new = _entries(part), torch.isin(part.neurons, torch.from_numpy(slots))
    bias_value = layer.calls[0].linear.bias
    owners = () if bias_value is None or bias_value.size != len(is_new) else unchanged(bias_value).owners
    bias = owners[0].tensor.data.view(-1) if owners else None
    directions = torch.from_numpy(rng.standard_normal(tuple(weight[is_new].shape)))
    spread = slope.later_spread
    if slope.leads and (weight.ndim > 2 or layer.use.is_convolution):
        spread = slope.factor
    elif slope.leads:
        inputs = rows_at(traced, loss, layer.name, "input")
        sizes = inputs.std(dim=0, correction=0)
        per_size = torch.where(sizes > 0, 1 / sizes, 0.0)  # so that each input counts, whatever its unit
        directions *= per_size
        across = max(group.width, _FEWEST_ACROSS) ** (1 / _dimension((inputs - inputs.mean(dim=0)) * per_size))
        spread = slope.factor * max(1.0, (across - 1) / _WIDTH_OF_DOMAIN)
    weight[is_new] = directions.to(weight)
    if bias is not None:
        bias[is_new] = 0
    z = rows_at(traced, loss, layer.name, "preactivation")[:, is_new]
    size = z.square().mean(dim=0).sqrt() if bias is None else z.std(dim=0, correction=0)
    factors = torch.where(size > 0, spread / size, 0.0)
    weight[is_new] *= factors.reshape(-1, *[1] * (weight.ndim - 1)).to(weight)
    z *= factors
    if bias is not None:
        at_a_point = z[rng.integers(len(z), size=z.shape[1]), np.arange(z.shape[1])]
        bias[is_new] = -at_a_point.to(bias)
        z -= at_a_point
    # A batch norm would take the slope and the plane away again, so it is set to pass the new neurons unchanged.
    mean, variance = z.mean(dim=0), z.var(dim=0, correction=0)
    settings = {"running_mean": mean, "running_var": variance, "weight": variance.sqrt(), "bias": mean}
    for other in group.slices.values():
        is_of_norm = hasattr(other.stored.module, "running_mean") and other.neurons.equal(part.neurons)
        if is_of_norm and other.stored.attribute in settings:
            _entries(other)[is_new] = settings[other.stored.attribute].to(other.stored.tensor)
