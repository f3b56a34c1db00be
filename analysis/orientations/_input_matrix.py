"""The inputs as a matrix with a column of ones for the bias, without ever copying a large one."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.core import BLOCK, Array, sample_stride

_MOST_COPIED = 100_000_000  # numbers that are kept in float32 too; more are converted as they are read
_LARGE_DIM = 400
_FEWEST_ROWS = 256  # of a block; with fewer, BLAS is slow
_CACHED = 2**20  # numbers in a block of rows that is used twice, so that the second use finds it in the cache


@dataclass(frozen=True, eq=False)
class InputMatrix:
    """The (n, D) matrix [raw, 1] / scale. ``raw`` may have any number type, and may be memory-mapped."""

    raw: NDArray[Any]
    bias: bool = False
    scale: float = 1.0
    dtype: Any = np.float64  # of the products

    def __len__(self) -> int:
        return len(self.raw)

    @property
    def dim(self) -> int:
        return int(self.raw.shape[1]) + self.bias

    @property
    def stride(self) -> int:
        return sample_stride(len(self), self.dim)

    def dense(self, stride: int = 1) -> Array:
        x = self.raw[::stride].astype(np.float64, copy=False)
        x = np.column_stack([x, np.ones(len(x))]) if self.bias else x
        return x if self.scale == 1 else x / self.scale

    def pieces(self, width: int, *, for_cache: bool = True) -> Iterator[tuple[slice, "InputMatrix"]]:
        """Yield blocks of rows in ``dtype``, so short that ``width`` numbers for each row stay small."""
        native = self.raw.dtype == self.dtype
        step = max(16, BLOCK // max(width, 1 if native else self.dim))
        if for_cache and self.dtype == np.float32:
            step = min(step, max(_FEWEST_ROWS, _CACHED // max(self.dim, 8 * width)))
        if native and step >= len(self):
            yield slice(None), self
            return
        for start in range(0, len(self), step):
            rows = slice(start, start + step)
            yield rows, replace(self, raw=self.raw[rows].astype(self.dtype, copy=False))

    def in_float32(self) -> "InputMatrix":
        raw = self.raw.astype(np.float32, copy=False) if self.raw.size <= _MOST_COPIED else self.raw
        return replace(self, raw=raw, dtype=np.float32)

    def project(self, w: Array) -> Array:
        """Return the pre-activations wXᵀ, (m, n)."""
        w = (w if self.scale == 1 else w / self.scale).astype(self.dtype, copy=False)
        inputs = w[:, :-1] if self.bias else w
        # BLAS is quicker with a large matrix on the left, by more than the copy costs.
        z = np.ascontiguousarray((self.raw @ inputs.T).T) if self.dim > _LARGE_DIM else inputs @ self.raw.T
        if self.bias:
            z += w[:, -1:]
        return np.asarray(z)

    def combine(self, c: Array) -> Array:
        """Return Σᵢ cᵢxᵢ, (m, D), for each row of c."""
        total = np.column_stack([c @ self.raw, c.sum(axis=1)]) if self.bias else c @ self.raw
        return np.asarray(total if self.scale == 1 else total / self.scale)

    def combine_squares(self, c: Array) -> Array:
        """Return Σᵢ cᵢxᵢ², entry by entry, (m, D), for each row of c."""
        return np.asarray(c @ self._squares)

    @functools.cached_property
    def _squares(self) -> Array:
        return self.dense() ** 2

    @functools.cached_property
    def _outer_products(self) -> Array:
        x = self.dense()
        return np.asarray(np.einsum("ni,nj->nij", x, x).reshape(len(x), -1))

    def second_moments(self, c: Array) -> Array:
        """Return Σᵢ cᵢxᵢxᵢᵀ, (m, D, D), for each row of c."""
        if self.dim <= 32:
            return np.asarray(c @ self._outer_products).reshape(-1, self.dim, self.dim)
        return np.array([self._weighted_square(weights) for weights in c.astype(self.dtype, copy=False)])

    def _weighted_square(self, weights: Array) -> Array:
        """Add up symmetric products for the weights of each sign, which cost half of a general product."""
        from scipy.linalg import get_blas_funcs

        upper = np.zeros((self.dim, self.dim), self.dtype, order="F")
        add_square = get_blas_funcs("syrk", [upper])
        block = np.empty((max(_FEWEST_ROWS, _CACHED // self.dim), self.dim), self.dtype)
        for sign in (1, -1):
            rows = np.flatnonzero(sign * weights > 0)
            for start in range(0, len(rows), len(block)):
                part = rows[start : start + len(block)]
                x, roots = block[: len(part)], np.sqrt(sign * weights[part, None]) / self.scale
                np.multiply(self.raw[part], roots, out=x[:, : self.raw.shape[1]])
                x[:, self.raw.shape[1] :] = roots
                add_square(sign, x.T, beta=1.0, c=upper, overwrite_c=True)
        return upper + np.triu(upper, 1).T
