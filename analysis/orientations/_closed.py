"""The cases that linear algebra settles in any dimension: p = 1 and p = 2."""

import numpy as np

from condensation.analysis._checks import EPS, Array, Mask
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._geometry import length, unit
from condensation.analysis.orientations._landscape import Landscape, Maxima


def moments(form: Form) -> Array:
    """Return Σ rᵢxᵢᵀ, (K, D), with each entry that is only rounding noise set to 0."""
    matrix = form.r.T @ form.x
    return np.where(np.abs(matrix) > 2 * form.rounding @ np.abs(form.x), matrix, 0.0)


def linear_maxima(landscape: Landscape) -> Maxima:
    """For p = 1, F(w) = w·Σ rᵢxᵢ."""
    vector = moments(landscape.form)
    return Maxima(unit(vector[length(vector) > 0]), "the mean of r·x", complete=True)


def eigenlines(form: Form) -> tuple[Array, Array, Mask]:
    """Diagonalise Σ rᵢxᵢxᵢᵀ: values from the largest down (0 if noise), unit rows, and which are tied."""
    # LAPACK keeps small eigenvalues accurate when the large columns come first.
    order = np.argsort(-np.abs(form.x).max(axis=0), kind="stable")
    matrix = (form.x.T * form.r[:, 0]) @ form.x
    values, columns = np.linalg.eigh(matrix[np.ix_(order, order)])
    values, vectors = values[::-1], columns.T[::-1][:, np.argsort(order)]
    noise = np.maximum(form.noise(vectors), 8 * EPS * np.abs(values).max())
    close = -np.diff(values) <= noise[1:] + noise[:-1]
    return np.where(np.abs(values) > noise, values, 0.0), vectors, np.r_[close, False] | np.r_[False, close]


def quadratic_maxima(landscape: Landscape) -> Maxima:
    """For p = 2, only the largest positive and the most negative eigenvalue attract."""
    form = landscape.form
    values, vectors, tied = eigenlines(form)
    ends = [(0, 1)] if landscape.one_sided else [(0, 1), (-1, -1)]
    found = [end for end, sign in ends if sign * values[end] > 0]
    doubts = []
    if len(found) < len(ends):
        # Whitening keeps the signs of the eigenvalues (Sylvester) and brings tiny ones into view.
        sizes, axes = form.whitening
        white = form.x @ axes.T / sizes
        signs, directions = np.linalg.eigh((white.T * form.r[:, 0]) @ white)
        signs = np.sign(signs[np.abs(signs) > form.noise(directions.T / sizes @ axes)])
        if any(sign in signs for end, sign in ends if end not in found):
            doubts = ["A further line is too weak for float64 to locate. Standardise the inputs to see it."]
    isolated = [end for end in found if not tied[end]]
    return Maxima(vectors[isolated], "eigenvectors", not doubts, len(isolated) < len(found), doubts)
