"""Fit output weights by least squares, with or without a limit on their norm.

A fit leaves out the combinations of neurons that its arithmetic cannot tell from 0, which would take huge weights.
For a spectrum or a Gram matrix, those are the ones below the precision floor.
"""

import math

import numpy as np

from condensation.analysis.rank._spectrum import ROUNDING, Spectrum, relative_floor
from condensation.core import EPS, Array, interruptible


def least_squares(columns: Array, target: Array, spectrum: Spectrum | None = None) -> Array:
    """Return the shortest b that minimises ‖columns·b − target‖. The shapes are (N, n) and (N, K).

    Columns of ``gram_factor(spectrum)`` are only as precise as that ``spectrum``, so pass it too.

    >>> least_squares(np.array([[1.0, 1.0], [2.0, 2.0]]), np.array([[4.0], [8.0]])).round(9).tolist()
    [[2.0], [2.0]]
    """
    if spectrum is None:  # nothing was summed, and the floor's margin for sums would cost the fit a digit or two
        return _solve(columns, target, ROUNDING)
    floor = spectrum.precision_floor / (spectrum.eigenvalues[0] or 1)
    return _solve(columns, target, math.sqrt(floor))  # a singular value is the root of an eigenvalue


def least_squares_from_gram(gram: Array, overlap: Array) -> Array:
    """Make the same fit from columnsᵀ·columns and columnsᵀ·target, which hold half as many of its digits."""
    return _solve(gram, overlap, relative_floor(len(gram), is_factor=False))


def _solve(matrix: Array, target: Array, cutoff: float) -> Array:
    from scipy.linalg import lstsq

    if not matrix.size:
        return np.zeros((matrix.shape[1], target.shape[1]))
    return np.asarray(interruptible(lstsq, matrix, target, cond=cutoff, lapack_driver="gelsy", check_finite=False)[0])


def ridge_within(norm: float, singular_values: Array, along: Array) -> float:
    """Return the least μ ≥ 0 for which the b that minimises ‖columns·b − target‖² + μ‖b‖² has ‖b‖ ≤ ``norm``.

    That b is the best fit within the norm. The columns' ``singular_values`` σ are positive and descend, and ``along``
    holds the size of the target along each of their left singular vectors.

    >>> round(ridge_within(2.0, np.array([1.0]), np.array([3.0])), 9)  # b = 3/(1 + μ)
    0.5
    """
    from scipy.optimize import brentq

    def length(log_ridge: float) -> float:
        return float(np.hypot.reduce(singular_values * along / (singular_values**2 + np.exp(log_ridge))))

    if length(-math.inf) <= norm:
        return 0.0
    no_effect = 2 * math.log(EPS * singular_values[-1])  # rounding loses this μ beside every σ²
    too_large = math.log(2 * singular_values[0] * np.linalg.norm(along) / norm)  # as ‖b‖ ≤ σ₁‖along‖/μ
    return math.exp(brentq(lambda log_ridge: math.log(length(log_ridge) / norm), no_effect, too_large))
