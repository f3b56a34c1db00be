"""The one rule for the end of the initial stage.

The theory assumes two things: that the activation acts as its leading Taylor term, and that the output is too
small to change the residuals. The stage is over as soon as either is off by ``STAGE_TOLERANCE``.
"""

from dataclasses import replace

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.core import Array, Mask
from condensation.multiplicity import LeadingTerm, leading_part

STAGE_TOLERANCE = 0.02  # a field that is off by this part can turn a neuron by about 1°, the precision of a check
_ROUNDING_BELOW = 1e-3  # pre-activations under which a formula such as x − tanh x can lose its digits
_ROUNDING = 1e-12  # of the leading coefficient: a misfit below this is taken for such lost digits


def stage_is_over(taylor_error: Array | float, output_drift: Array | float) -> Mask:
    """Apply the rule to the results of ``leading_term_error`` and ``residual_drift``."""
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


def signal_size(features: Array, residual: Array) -> float:
    """Return the root-mean-square size of the most that any one feature can fit of the residuals.

    ``features`` is (m, n) and ``residual`` is (n, K). An output of this size would cancel what drives that feature.
    Features that are all 0 say nothing yet, so then all of the residuals count.
    """
    fitted = length(unit(features) @ residual).max(initial=0) if features.any() else length(residual.ravel())
    return float(fitted / np.sqrt(len(residual)))


def residual_drift(output: Array, signal: float, unfitted_mean: float | None) -> Array:
    """Return by what part an output of shape (..., K, n) has changed the residuals that drive the neurons.

    The constant part of the output counts only if ``unfitted_mean`` is given: the mean residual, under an
    optimiser that does not fit it first. Adam follows its sign, so even a small one must not be used up.
    """
    constant = output.mean(axis=-1, keepdims=True)
    varying = length(length(output - constant)) / np.sqrt(output.shape[-1])
    with np.errstate(divide="ignore", invalid="ignore"):
        drift = varying / signal
        if unfitted_mean is not None:
            drift = np.fmax(drift, np.abs(constant).max(axis=(-2, -1)) / min(signal, unfitted_mean))
    return np.asarray(np.nan_to_num(drift, nan=0.0, posinf=np.inf))
