"""For p = 2, each output of F is wᵀMw with M = Σ rᵢxᵢxᵢᵀ. Those matrices can stand in for many rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.orientations._form import Form
from condensation.core import Array

_MOST_ENTRIES = 60_000_000  # of the matrices


def has_small_matrices(form: Form) -> bool:
    """Tell whether a product with the matrices costs less than the two with the data that it replaces."""
    is_quadratic = form.order == 2 and not form.kink
    return is_quadratic and form.outputs * form.dim < min(2 * len(form.x), _MOST_ENTRIES / form.dim)


@dataclass(frozen=True, eq=False, kw_only=True)
class QuadraticForm(Form):
    """A form that answers from its matrices."""

    matrices: NDArray[Any]  # (K, D, D)

    def values(self, w: Array) -> Array:
        return self.field(w, np.zeros((len(w), self.outputs)))[0]

    def field(self, w: Array, a: Array) -> tuple[Array, Array]:
        return self.field_at_best(w, lambda _: a)[1:]

    def field_at_best(self, w: Array, readout: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
        jacobian = self.jacobian(w)
        values = np.einsum("mkd,md->mk", jacobian, w) / 2
        a = readout(values)
        return a, values, (a[:, None] @ jacobian)[:, 0]

    def jacobian(self, w: Array) -> Array:
        products = (2 * w).astype(self.matrices.dtype) @ self.matrices.reshape(-1, self.dim).T
        return np.asarray(products, dtype=float).reshape(len(w), self.outputs, self.dim)

    def hessian_product(self, w: Array, a: Array) -> Callable[[Array], Array]:
        hessians = np.tensordot((2 * a).astype(self.matrices.dtype), self.matrices, axes=1)
        return lambda v: (hessians @ v.astype(hessians.dtype)[:, :, None])[:, :, 0].astype(float)


def with_matrices(form: Form, *, exact: bool) -> QuadraticForm:
    """Take the ``exact`` matrix of a form with one output, or else find the matrices in the quickest number type."""
    matrices = form.matrix[None] if exact else _by_classes(form.rough)
    return QuadraticForm(form.x, form.r, form.order, form.rounding, matrices=matrices)


def _by_classes(form: Form) -> NDArray[Any]:
    """Rows of one class have one residual, so a classifier needs only one product with all the data."""
    residuals, classes = np.unique(form.r, axis=0, return_inverse=True)
    has_classes = len(residuals) <= form.outputs
    weights = classes.ravel() == np.arange(len(residuals))[:, None] if has_classes else form.r.T
    pieces = form.x.pieces(form.dim // 8, for_cache=False)
    sums = functools.reduce(np.add, (x.second_moments(weights[:, rows]) for rows, x in pieces))
    return np.asarray(np.tensordot(residuals.T, sums, axes=1) if has_classes else sums)
