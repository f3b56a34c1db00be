"""Random features fitted by least squares, with or without a partition of unity."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from condensation.analysis.data import DataLike, Target, read_data
from condensation.analysis.rank import (
    DEFAULT_EPS,
    check_width,
    count_above,
    data_weights,
    least_squares,
    rank_notes,
    spectrum_for,
)
from condensation.core import (
    Array,
    DataError,
    Result,
    Seed,
    SettingError,
    Summary,
    as_floats,
    check_count,
    check_positive,
    counted,
    generator,
    shows_progress,
    warns_of_doubts,
)
from condensation.multiplicity import Activation, ActivationLike, as_activation
from condensation.verify.training import check_size


@dataclass(frozen=True, eq=False)
class _Basis:
    act: Activation
    low: Array
    sides: Array
    partition: int
    w: Array  # (patches, neurons in each, d + 1)

    def __call__(self, x: Array) -> Array:
        """Return the neurons at x. Each sees its own patch as [−1, 1]ᵈ, and is 0 outside it."""
        position = (x - self.low) / self.sides * self.partition
        cell = np.clip(np.floor(position), 0, self.partition - 1).astype(int)
        patch = cell @ self.partition ** np.arange(x.shape[1])
        local = np.column_stack([2 * (position - cell) - 1, np.ones(len(x))])
        features = np.zeros((len(x), *self.w.shape[:2]))
        for k, w in enumerate(self.w):
            features[patch == k, k] = self.act(torch.from_numpy(local[patch == k] @ w.T)).numpy()
        return features.reshape(len(x), -1)


@dataclass(frozen=True, eq=False, repr=False)
class RandomFeatures(Result):
    """A least-squares fit on fixed random neurons. Call it on (N, d) inputs to evaluate it."""

    patches: int
    rank: int
    eps: float
    relative_error: float  #: at the nodes that were fitted
    coefficients: Array  #: (width, K)
    notes: tuple[str, ...]
    _basis: _Basis

    def __call__(self, x: Any) -> Array:
        points, dim = as_floats("X", x), len(self._basis.low)
        points = points[:, None] if points.ndim == 1 and dim == 1 else points
        if points.ndim != 2 or points.shape[1] != dim:
            raise DataError(f"X needs shape (N, {dim}), not {points.shape}.")
        return self._basis(points) @ self.coefficients

    def _summary(self) -> Summary:
        facts = {"ε-rank": f"{self.rank} at ε = {self.eps:g}", "relative error": self.relative_error}
        title = f"{counted(len(self.coefficients), 'random feature')} on {counted(self.patches, 'part')} of the range"
        answer = (
            f"Fixed random neurons fit the data to a relative error of {self.relative_error:.3g}, and {self.rank} of "
            f"the {len(self.coefficients)} act independently."
        )
        return Summary(answer, title, facts, notes=self.notes)


@shows_progress("fitting random features")
@warns_of_doubts
def random_features(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    quadrature: Any = None,
    width: int = 900,
    partition: int = 1,
    weight_scale: float = 1.0,
    eps: float = DEFAULT_EPS,
    rng: Seed = 0,
) -> RandomFeatures:
    """Fit ``width`` fixed neurons with uniform weights up to ``weight_scale`` (Yang et al., Example 4.3).

    ``partition=1`` is the extreme learning machine. A larger one is the random feature method: each axis
    of the data's box is cut into that many parts, and each patch gets its share of the neurons.

    >>> random_features("tanh", "sample:fig5", width=30, partition=3).relative_error < 1e-4
    True
    """
    check_count("width", width)
    check_count("partition", partition)
    check_positive("weight_scale", weight_scale)
    check_width(width)
    found = read_data(data, target=target)
    count, dim = found.x.shape
    check_size(width, 1, count, "partition")
    if width % (patches := int(partition) ** dim):
        raise SettingError(f"`width` must be a multiple of the {partition}^{dim} patches, not {width}.")
    w, sides = generator(rng).uniform(-1, 1, (patches, width // patches, dim + 1)), np.ptp(found.x, axis=0)
    basis = _Basis(as_activation(act), found.x.min(axis=0), np.where(sides > 0, sides, 1), partition, weight_scale * w)
    features, weights = basis(found.x), data_weights(quadrature, found)
    spectrum, roots = spectrum_for(features, weights, eps), np.sqrt(weights)[:, None]
    coefficients = least_squares(roots * features, roots * found.y)
    error = np.linalg.norm(roots * (features @ coefficients - found.y)) / (np.linalg.norm(roots * found.y) or 1)
    notes = rank_notes(spectrum, eps)
    return RandomFeatures(patches, count_above(spectrum, eps), eps, float(error), coefficients, notes, basis)
