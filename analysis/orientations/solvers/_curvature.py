"""The Hessian of the height along the sphere or the cube."""

from collections.abc import Callable

import numpy as np

from condensation.analysis.orientations._krylov import ritz_pairs
from condensation.analysis.orientations._landscape import Landscape
from condensation.core import Array

_STEP_ERROR = 1e-3  # of a Newton step that is found from products
_CURVATURE_ERROR = 0.05  # of the softest curvature, as a bound. The error itself goes as the square


def curvature_at(
    landscape: Landscape, w: Array, a: Array, height: Array, slope: Array, *, for_step: bool
) -> tuple[Array, Array]:
    """Return rising eigenvalues, (m, k), and eigenvectors, (m, D, k).

    Directions that leave the set get the eigenvalue −p·|height|, so that a strict maximum is a point where all
    eigenvalues are negative. In high dimension only some are found, from a few dozen products with the Hessian:
    those that Newton's step needs if ``for_step``, and else the largest.
    """
    if not landscape.form.is_wide:
        values, vectors = np.linalg.eigh(hessians(landscape, w, a, height, slope))
        return values, vectors
    starts = np.random.default_rng(0).standard_normal(w.shape)
    if for_step:
        starts = np.where(slope.any(axis=1, keepdims=True), slope, starts)
    is_settled = _step_is_settled if for_step else _largest_is_settled
    if not landscape.on_cube:
        return ritz_pairs(_product_on_sphere(landscape, w, a, height), starts, is_settled)

    # Few coordinates of a point on the cube can move, so the work is kept to those.
    free = landscape.free(w, slope)
    places = np.arange(len(w))[:, None], np.argsort(~free, axis=1, kind="stable")[:, : max(1, free.sum(axis=1).max())]
    hessian_times, growth = landscape.rough.form.hessian_product(w, a), landscape.form.order * np.abs(height[:, None])

    def product(v: Array) -> Array:
        whole = np.zeros(w.shape)
        whole[places] = v
        return np.where(free[places], hessian_times(whole * free)[places], -growth * v)

    values, vectors = ritz_pairs(product, starts[places], is_settled)
    axes = np.zeros((*w.shape, values.shape[1]))
    axes[places] = vectors
    return values, axes


def hessians(landscape: Landscape, w: Array, a: Array, height: Array, slope: Array) -> Array:
    form, identity = landscape.form, np.eye(landscape.form.dim)
    hessian, growth = form.hessian(w, a), form.order * height[:, None, None]
    if landscape.on_cube:
        free = landscape.free(w, slope)
        return np.asarray(hessian * free[:, :, None] * free[:, None] - np.abs(growth) * identity * ~free[:, None])
    if form.outputs > 1:
        turning = _readout_turning(form.jacobian(w), a, height)
        hessian += turning.transpose(0, 2, 1) @ turning
    hessian -= growth * identity
    # (I − wwᵀ) H (I − wwᵀ) − |growth|·wwᵀ, as one update of rank two.
    hw = hessian @ w[:, :, None]
    update = (hw - w[:, :, None] * (w[:, None] @ hw - np.abs(growth)) / 2) * w[:, None]
    return np.asarray(hessian - update - update.transpose(0, 2, 1))


def _product_on_sphere(landscape: Landscape, w: Array, a: Array, height: Array) -> Callable[[Array], Array]:
    form = landscape.rough.form
    hessian_times, growth = form.hessian_product(w, a), form.order * height[:, None]
    turning = _readout_turning(form.jacobian(w), a, height) if form.outputs > 1 else np.zeros((len(w), 0, form.dim))

    def across(v: Array) -> Array:
        return np.asarray(v - w * (v * w).sum(axis=1, keepdims=True))

    def product(v: Array) -> Array:
        inside = across(v)
        by_readout = ((turning @ inside[:, :, None]).transpose(0, 2, 1) @ turning)[:, 0]
        return across(hessian_times(inside) + by_readout - growth * inside) - np.abs(growth) * (v - inside)

    return product


def _readout_turning(jacobian: Array, a: Array, height: Array) -> Array:
    """With several outputs the readout turns with F. Return T, (m, K, D), such that this adds TᵀT to the Hessian."""
    across = jacobian - a[:, :, None] * (a[:, None] @ jacobian)
    return np.asarray(across / np.sqrt(np.maximum(height, 1e-300))[:, None, None])


def _step_is_settled(values: Array, parts: Array, errors: Array) -> bool:
    return bool((np.abs((parts * errors / (np.abs(values) + 1e-300)).sum(axis=1)) < _STEP_ERROR).all())


def _largest_is_settled(values: Array, _: Array, errors: Array) -> bool:
    return bool((np.abs(errors[:, -1]) <= _CURVATURE_ERROR * np.abs(values[:, -1])).all())
