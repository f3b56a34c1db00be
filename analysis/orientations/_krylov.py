"""Eigenvalues of large symmetric matrices that are known only by their products with vectors."""

from collections.abc import Callable

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.core import Array, Progress, progress

_MOST_PRODUCTS = 200
_BETWEEN_LOOKS = 6  # products
_KEPT_VECTORS = 80
_EXHAUSTED = 1e-6  # of a product: when less of it is new, it is only rounding

Settled = Callable[[Array, Array, Array], bool]


def ritz_pairs(product: Callable[[Array], Array], starts: Array, is_settled: Settled) -> tuple[Array, Array]:
    """Run Lanczos's method on m matrices at once, and return eigenvalues (m, k) and eigenvectors (m, D, k).

    They are those within the space that k products reach from ``starts``. The values rise, and the extreme ones are
    found first. ``is_settled`` gets the values, each vector's part in the start, and each one's error, which
    is a multiple of one vector for all.
    """
    count, dim = starts.shape
    most = min(_MOST_PRODUCTS, dim)
    basis, small = np.zeros((count, most + 1, dim)), np.zeros((count, most, most))
    basis[:, 0] = unit(starts)
    fresh = np.random.default_rng(0)
    for k in progress(most, "curvature", "product"):
        known = basis[:, : k + 1]
        image = product(basis[:, k])
        small[:, k, : k + 1] = (known @ image[:, :, None])[:, :, 0]
        new = _outside(known, image)
        sizes = length(new)
        if (k + 1) % _BETWEEN_LOOKS == 0 or k + 1 == most:
            values, vectors = np.linalg.eigh(small[:, : k + 1, : k + 1], UPLO="L")
            if is_settled(values, vectors[:, 0], sizes[:, None] * vectors[:, -1]):
                break
        if (is_exhausted := sizes <= _EXHAUSTED * length(image)).any():
            new[is_exhausted] = _outside(known[is_exhausted], fresh.standard_normal((is_exhausted.sum(), dim)))
        basis[:, k + 1] = unit(new)
    return values, known.transpose(0, 2, 1) @ vectors


def _outside(basis: Array, v: Array) -> Array:
    """Take away the part along orthonormal rows. Once would leave too much rounding."""
    for _ in range(2):
        v = v - ((basis @ v[:, :, None]).transpose(0, 2, 1) @ basis)[:, 0]
    return v


def outer_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return the two largest and the two smallest eigenvalues, from the largest down, with unit rows.

    One run of Lanczos's method sees a tied eigenvalue once. So the second at each end is found with the first removed.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    shift = 2 * float(np.linalg.norm(matrix)) or 1.0  # makes all eigenvalues positive, and so the tolerance absolute
    starts = np.random.default_rng(0).standard_normal((2, len(matrix)))
    outer = np.empty((0, len(matrix)))
    found = []
    with Progress("eigenvectors", "product") as work:

        def product(v: Array) -> Array:
            work.count += 1
            return np.asarray(matrix @ v - (outer @ v * (values - values.mean())) @ outer + shift * v)

        values = np.zeros(1)
        for start in starts:
            operator = LinearOperator(matrix.shape, product, dtype=float)
            outer = eigsh(operator, k=2, which="BE", v0=start, ncv=_KEPT_VECTORS)[1].T[::-1]
            values = np.einsum("kd,kd->k", outer @ matrix, outer)
            found.append((values, outer))
    order = [0, 2, 3, 1]
    return np.concatenate([pair[0] for pair in found])[order], np.vstack([pair[1] for pair in found])[order]
