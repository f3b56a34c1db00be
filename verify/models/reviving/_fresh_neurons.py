"""Find a layer's redundant neurons, and give their slots new directions. No shape changes."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.rank import count_above
from condensation.core import Indices
from condensation.verify.models.loss import ModelLoss
from condensation.verify.models.pruning import CannotCut, Group, by_rank, fold, group_of, read_received, readouts
from condensation.verify.models.reviving._layer_weights import LayerWeights
from condensation.verify.models.tracing import Layer, Site

_REDUNDANT = 1e-5  # of a layer's largest eigenvalue. Folding such a neuron moves the layer's outputs by about 0.3%
_MOST_ROWS = 4000  # on which neurons are compared
_WIDTH_OF_DOMAIN = 3.5  # in standard deviations, of a uniform distribution
_LATER_SPREAD = 0.7
_FEWEST_ACROSS = 16  # neurons that a narrow layer is taken to have, when its slopes are chosen


@dataclass(frozen=True)
class Slope:
    """How steep new neurons are. At 1, the first renewed layer's neurons just tile the space of its inputs."""

    factor: float
    leads: bool = True  # no layer that this one reads has new neurons

    @property
    def later_spread(self) -> float:
        """The standard deviation of the pre-activations in later layers, which mix the first one's smoothly."""
        return _LATER_SPREAD * math.sqrt(self.factor)


class Renewable:
    """A hidden layer whose weights can be written. If ``prune`` could cut it, a renewal keeps the model's function."""

    def __init__(self, loss: ModelLoss, layer: Layer) -> None:
        self._loss, self.layer = loss, layer
        self._weights = LayerWeights(layer)
        self.width = layer.use.width
        self.group: Group | None = None
        with contextlib.suppress(CannotCut):
            group = group_of(loss.traced.traces[layer.name], layer.name)
            stored = (part.stored for part in group.slices.values())
            if all(one.tensor.requires_grad for one in stored if one.is_parameter):
                self.group = group

    def _rows(self, site: Site) -> Tensor:
        rows = self._loss.traced.rows(self._loss.batches, self.layer.name, site)
        return rows[:: -(-len(rows) // _MOST_ROWS)].cpu().double().nan_to_num(posinf=0, neginf=0)

    def free(self, folded: dict[str, Indices]) -> Indices:
        """Return the redundant outputs, and fold them if that can be done. ``folded`` notes it for the whole group."""
        if self.group is None:
            return self._redundant()
        if self.layer.name not in folded:
            folded |= dict.fromkeys(self.group.members, self._fold(self.group))
        return np.flatnonzero(np.isin(self.group.weights[self.layer.name].neurons.numpy(), folded[self.layer.name]))

    def _fold(self, group: Group) -> Indices:
        """Fold by Theorem 3.1, as ``prune`` does. Return the neurons that the next layers then no longer read."""
        spectrum = read_received(self._loss.traced, group, self._loss.batches, _REDUNDANT, relative=True).spectrum
        eps = _REDUNDANT * float(spectrum.eigenvalues[0])
        if count_above(spectrum, eps) == group.width:
            return np.zeros(0, dtype=np.intp)
        choice = by_rank(spectrum, np.hstack(readouts(group)), eps)
        fold(group, choice.readout)
        return np.setdiff1d(np.arange(group.width), choice.kept)

    def _redundant(self) -> Indices:
        from scipy.linalg import qr

        values = self._rows("neurons" if self.layer.width == self.width else "preactivation")
        squares = torch.linalg.svdvals(values).square()
        rank = int((squares > _REDUNDANT * squares[0]).sum())
        return np.sort(qr(values.numpy(), mode="r", pivoting=True)[1][rank:]).astype(np.intp)

    def redraw(self, slots: Indices, slope: Slope, rng: np.random.Generator) -> None:
        """Draw directions, run the layer to see what they make of the data, and then scale and shift them."""
        weights, rows = self._weights, self._weights.read()
        directions = torch.from_numpy(rng.standard_normal((len(slots), weights.n_inputs)))
        spread = slope.factor if slope.leads else slope.later_spread
        if slope.leads and weights.is_dense:
            inputs = self._rows("input")
            sizes = inputs.std(dim=0, correction=0)
            per_size = torch.where(sizes > 0, 1 / sizes, 0.0)  # so that each input counts, whatever its unit
            directions *= per_size
            across = max(self.width, _FEWEST_ACROSS) ** (1 / _dimension((inputs - inputs.mean(dim=0)) * per_size))
            spread *= max(1.0, (across - 1) / _WIDTH_OF_DOMAIN)
        rows[slots] = 0
        rows[slots, : weights.n_inputs] = directions
        weights.write(rows)
        z = self._rows("preactivation")[:, slots]
        size = z.std(dim=0, correction=0) if weights.has_bias else z.square().mean(dim=0).sqrt()
        factors = torch.where(size > 0, spread / size, 0.0)
        rows[slots] *= factors[:, None]
        z *= factors
        if weights.has_bias:
            planes = _evenly_through(z, directions[:, 0] < 0, rng)
            rows[slots, -1] = -planes
            z -= planes
        weights.write(rows)
        self._pass_through_norms(slots, z)

    def _pass_through_norms(self, slots: Indices, z: Tensor) -> None:
        """A batch norm would take the slope and the plane away again, so it is set to pass new neurons unchanged."""
        if self.group is None:
            return
        mean, variance = z.mean(dim=0), z.var(dim=0, correction=0)
        settings = {"running_mean": mean, "running_var": variance, "weight": variance.sqrt(), "bias": mean}
        neurons = self.group.weights[self.layer.name].neurons
        for part in self.group.slices.values():
            stored = part.stored
            if hasattr(stored.module, "running_mean") and stored.attribute in settings and part.neurons.equal(neurons):
                stored.tensor.data[slots] = settings[stored.attribute].to(stored.tensor)


def _evenly_through(z: Tensor, is_reversed: Tensor, rng: np.random.Generator) -> Tensor:
    """Return one of each column's values, at evenly spaced quantiles. Random ones would leave gaps and clumps."""
    count = z.shape[1]
    quantiles = torch.from_numpy((rng.permutation(count) + rng.random(count)) / count)
    places = (quantiles * len(z)).long()
    return z.sort(dim=0).values.gather(0, torch.where(is_reversed, len(z) - 1 - places, places)[None])[0]


def _dimension(standardised: Tensor) -> float:
    """Return about how many independent inputs there are: the participation ratio of their correlations."""
    products = standardised.T @ standardised
    return float(products.trace().square() / products.square().sum()) if products.any() else 1.0
