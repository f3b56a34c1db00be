"""Fit output weights by least squares, with or without a limit on their norm.

A fit leaves out the combinations of neurons that its arithmetic cannot tell from 0, which would take huge weights.
For a spectrum or a Gram matrix, those are the ones below the precision floor.
"""

import math

import numpy as np

from condensation.analysis.rank._spectrum import ROUNDING, relative_floor
from condensation.core import EPS, Array, interruptible


def least_squares(columns: Array, target: Array, *, cutoff: float = ROUNDING) -> Array:
    """Return the shortest b that minimises ‖columns·b − target‖. The shapes are (N, n) and (N, K).

    Singular values below ``cutoff`` times the largest count as 0. The default is for columns that are exact but for
    their own rounding.

    >>> least_squares(np.array([[1.0, 1.0], [2.0, 2.0]]), np.array([[4.0], [8.0]])).round(9).tolist()
    [[2.0], [2.0]]
    """
    from scipy.linalg import lstsq

    if not columns.size:
        return np.zeros((columns.shape[1], target.shape[1]))
    return np.asarray(interruptible(lstsq, columns, target, cond=cutoff, lapack_driver="gelsy", check_finite=False)[0])


def least_squares_from_gram(gram: Array, overlap: Array) -> Array:
    """Make the same fit from columnsᵀ·columns and columnsᵀ·target, which hold half as many of its digits."""
    return least_squares(gram, overlap, cutoff=relative_floor(len(gram), is_factor=False))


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
