"""The inputs as a matrix with a column of ones for the bias, without ever copying a large one."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.core import BLOCK, Array, sample_stride


@dataclass(frozen=True, eq=False)
class InputMatrix:
    """The (n, D) matrix [raw, 1] / scale. ``raw`` may have any number type, and may be memory-mapped."""

    raw: NDArray[Any]
    bias: bool = False
    scale: float = 1.0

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

    def pieces(self, width: int) -> Iterator[tuple[slice, "InputMatrix"]]:
        """Yield float64 blocks of rows, so short that ``width`` numbers for each row stay small."""
        native = self.raw.dtype == np.float64
        step = max(16, BLOCK // max(width, 1 if native else self.dim))
        if native and step >= len(self):
            yield slice(None), self
            return
        for start in range(0, len(self), step):
            rows = slice(start, start + step)
            yield rows, replace(self, raw=self.raw[rows].astype(np.float64, copy=False))

    def project(self, w: Array) -> Array:
        """Return the pre-activations wXᵀ, (m, n)."""
        w = w if self.scale == 1 else w / self.scale
        if not self.bias:
            return np.asarray(w @ self.raw.T)
        z = w[:, :-1] @ self.raw.T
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
        total, d = np.zeros((len(c), self.dim, self.dim)), self.raw.shape[1]
        for matrix, weights in zip(total, c, strict=True):
            for sign, add in ((1, np.add), (-1, np.subtract)):  # two symmetric products cost half of a general one
                rows = np.flatnonzero(sign * weights > 0)
                x, roots = self.raw.take(rows, axis=0), np.sqrt(sign * weights[rows]) / self.scale
                x *= roots[:, None]
                add(matrix[:d, :d], x.T @ x, out=matrix[:d, :d])
                if self.bias:
                    matrix[d] += sign * np.r_[roots @ x, roots @ roots]
            matrix[:, -1] = matrix[-1]
        return total
