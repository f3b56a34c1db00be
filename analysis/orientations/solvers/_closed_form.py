"""The cases that linear algebra settles in any dimension: p = 1, and p = 2 under gradient descent."""

import itertools

import numpy as np

from condensation.analysis.geometry import length, upright
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._krylov import outer_eigenpairs
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.core import EPS, Array, Mask

MOST_LISTED_OUTPUTS = 12
_BY_SIGNS = "the signs of the mean of residual × input"
_MOST_DIAGONALISED = 1500  # coordinates; above this, products with the matrix find the few lines that count sooner


def linear_maxima(landscape: Landscape) -> Maxima:
    """For p = 1, F(w) = Mw with M = Σ rᵢxᵢᵀ, and neurons take M's top singular vector."""
    form = landscape.form
    matrix = form.moments
    if form.outputs == 1 or not matrix.any():
        points = landscape.place(matrix[length(matrix) > 0])
        return Maxima(points, "averaging target × input", complete=True, gaps=np.ones(len(points)))
    _, values, vectors = np.linalg.svd(matrix, full_matrices=False)
    gap = 1 - np.r_[values, 0][1:2] / values[0]
    isolated = gap > 4 * length(form.column_noise) / values[0]
    return Maxima(
        vectors[:1][isolated], "the top singular vector of target × input", True, not isolated[0], gaps=gap[isolated]
    )


def corner_maxima(landscape: Landscape) -> Maxima:
    """For p = 1 under Adam, try each readout a of signs: w = sign(aM) is a maximum if a = sign(Mw)."""
    form = landscape.form
    matrix = form.moments[form.moments.any(axis=1)]
    if not len(matrix):
        return Maxima(matrix, _BY_SIGNS, complete=True)
    a = np.array([(1.0, *signs) for signs in itertools.product((1, -1), repeat=len(matrix) - 1)])
    pull = a @ matrix
    w = np.sign(pull) * (np.abs(pull) > form.column_noise)
    level = (w == 0) & ~landscape.undetermined
    # Where a coordinate is level, a whole edge is as high, and it is a maximum only if a holds all along it.
    holds = (a * (w @ matrix.T) > level @ np.abs(matrix).T + form.column_noise.sum()).all(axis=1) | (len(matrix) == 1)
    # A neuron's place along that edge is left open, and its other coordinates are as sure as at a corner.
    points = upright(w[holds]) if landscape.symmetric else w[holds]
    return Maxima(points, _BY_SIGNS, complete=True, gaps=np.ones(len(points)), tied=level[holds].any(axis=0))


def eigenlines(form: Form, *, only_outer: bool = False) -> tuple[Array, Array, Mask]:
    """Return eigenvalues of Σ rᵢxᵢxᵢᵀ from the largest down (0 if noise), unit rows, and which are tied.

    ``only_outer`` asks for the two at each end.
    """
    if only_outer and form.dim > _MOST_DIAGONALISED:
        values, vectors = outer_eigenpairs(form.matrix)
    else:
        which = sorted({0, 1, form.dim - 2, form.dim - 1}) if only_outer else slice(None)
        values, vectors = (part[which] for part in form.eigen)
    noise = np.maximum(form.noise(vectors), 8 * EPS * np.abs(values).max())
    close = -np.diff(values) <= noise[1:] + noise[:-1]
    return np.where(np.abs(values) > noise, values, 0.0), vectors, np.r_[close, False] | np.r_[False, close]


def quadratic_maxima(landscape: Landscape) -> Maxima:
    """For p = 2, only the largest positive and the most negative eigenvalue attract."""
    form = landscape.form
    values, vectors, tied = eigenlines(form, only_outer=True)
    ends = [(0, 1)] if landscape.one_sided else [(0, 1), (-1, -1)]
    found = [(end, sign) for end, sign in ends if sign * values[end] > 0]
    doubts = []
    if len(found) < len(ends) and form.dim > _MOST_DIAGONALISED:
        if any(values[end] == 0 for end, _ in ends) and form.r.min() < 0 < form.r.max():
            doubts = ["A further line may be too weak for float64 to locate. Standardise the inputs to see it."]
    elif len(found) < len(ends):
        # Whitening keeps the signs of the eigenvalues (Sylvester) and brings tiny ones into view.
        sizes, axes = form.whitening
        white = axes.T / sizes
        blocks = ((x.dense() @ white, form.r[rows]) for rows, x in form.x.pieces(form.dim))
        signs, directions = np.linalg.eigh(sum(x.T @ (x * r) for x, r in blocks))
        signs = np.sign(signs[np.abs(signs) > form.noise(directions.T @ white.T)])
        if any(sign in signs for end, sign in ends if (end, sign) not in found):
            doubts = ["A further line is too weak for float64 to locate. Standardise the inputs to see it."]
    isolated = [end for end, _ in found if not tied[end]]
    gaps = np.array([1 - values[end + sign] / values[end] for end, sign in found if not tied[end]])
    return Maxima(vectors[isolated], "eigenvectors", not doubts, len(isolated) < len(found), doubts, gaps)
