"""The one rule for the end of the initial stage.

The theory assumes two things: that the activation acts as its leading Taylor term, and that the output is too
small to change the residuals. The stage is over as soon as either is off by ``STAGE_TOLERANCE``.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.analysis.run._mean_fit import least_mean
from condensation.analysis.run._optimizer import Optimizer
from condensation.core import Array, Mask
from condensation.multiplicity import LeadingTerm, leading_part

STAGE_TOLERANCE = 0.02  # a field that is off by this part can turn a neuron by about 1°, the precision of a check
_ROUNDING_BELOW = 1e-3  # pre-activations under which a formula such as x − tanh x can lose its digits
_ROUNDING = 1e-12  # of the leading coefficient: a misfit below this is taken for such lost digits


def stage_is_over(taylor_error: Array | float, output_drift: Array | float) -> Mask:
    """Apply the rule to the results of ``leading_term_error`` and ``Stage.drift``."""
    return np.asarray(np.maximum(taylor_error, output_drift) > STAGE_TOLERANCE)


def leading_term_error(term: LeadingTerm, z: Array, slope: Array) -> Array:
    """Return how far σ′ is from the slope of the leading term, as a part of it.

    ``z`` holds the pre-activations and ``slope`` holds σ′ at them, with the samples along the last axis.
    Where the two sides of 0 differ in order, the side of higher order counts as flat.
    """
    sides = [side for side in (term.left, term.right) if side is not None]
    if not sides:
        return np.zeros(z.shape[:-1])
    order = min(side.order for side in sides)
    left, right = (side if side and side.order == order else None for side in (term.left, term.right))
    size = max(abs(float(side.coefficient)) for side in (left, right) if side is not None)
    with np.errstate(all="ignore"):
        # For a pure power, σ′(z)·z/p is the power itself.
        misfit = np.abs(slope * z / float(order) - leading_part(replace(term, left=left, right=right), z))
        misfit[(np.abs(z) < _ROUNDING_BELOW) & (misfit < _ROUNDING * size)] = 0
        error = length(misfit) / (size * length(np.abs(z) ** float(order)))
    return np.where(misfit.any(axis=-1), np.nan_to_num(error, nan=np.inf), 0.0)


def signal_size(features: Array, misfit: Array) -> float:
    """Return the root-mean-square size of the most that any one feature can fit of a misfit.

    ``features`` is (m, n) and ``misfit`` is (n, K). An output of this size would cancel what drives that feature.
    Features that are all 0 say nothing yet, so then all of the misfit counts.
    """
    fitted = length(unit(features) @ misfit).max(initial=0) if features.any() else length(misfit.ravel())
    return float(fitted / np.sqrt(len(misfit)))


def varying_drift(output: Array, signal: float) -> Array:
    """Return by what part an output of shape (..., K, n), less its mean, has changed what drives the neurons."""
    varying = length(length(output - output.mean(axis=-1, keepdims=True))) / np.sqrt(output.shape[-1])
    return _ratio(varying, signal)


def _ratio(sizes: Array, limit: float) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(sizes / limit, nan=0.0, posinf=np.inf))


@dataclass(frozen=True, eq=False)
class Stage:
    """The residuals that the initial stage leaves as they are. Networks, layers and rehearsals all ask it."""

    misfit: Array  # (n, K), in units of the output
    fits_mean: bool  # a constant output is then no learning
    least_mean: float = np.inf  # the smallest mean misfit that an optimiser follows by its sign alone
    is_coupled: bool = False  # the output pulls as hard as the data from the start, so only its size can end the stage

    @classmethod
    def under(
        cls, optimizer: Optimizer, misfit: Array, mean: Array, *, has_constant: bool, is_coupled: bool = False
    ) -> Self:
        """``mean`` is each output's mean misfit, or 0 where it is too small to count."""
        if optimizer.fits_mean_first:
            return cls(misfit, fits_mean=has_constant, is_coupled=is_coupled)
        return cls(misfit, fits_mean=False, least_mean=least_mean(mean), is_coupled=is_coupled)

    def driven(self, features: Array) -> Array:
        """Return the part of (m, n) features that the misfit can drive."""
        return features - features.mean(axis=1, keepdims=True) if self.fits_mean else features

    def signal(self, features: Array) -> float:
        return signal_size(0 * features if self.is_coupled else self.driven(features), self.misfit)

    def drift(self, output: Array, signal: float) -> Array:
        """Return by what part an output of shape (..., K, n) has changed what drives the neurons."""
        drift = varying_drift(output, signal)
        if self.fits_mean:
            return drift
        constant = np.abs(output.mean(axis=-1)).max(axis=-1)
        return np.maximum(drift, _ratio(constant, min(signal, self.least_mean)))
