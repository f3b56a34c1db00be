"""The correlation form F(w) = meanᵢ rᵢ φ(w·xᵢ), where φ is the activation's leading term."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.analysis.orientations._input_matrix import InputMatrix
from condensation.analysis.run import WIDE
from condensation.core import BLOCK, EPS, Array, Progress, interruptible

_FEWEST_ROWS, _THIN_ENTRIES = 200, 20_000  # of a sample
_LEAST_FOR_FLOAT32 = 50_000  # entries of the data; on fewer, the time goes elsewhere
_FLOAT32_RANGE = 1e4  # of the inputs' sizes, so that the smallest still shows beside the largest
_LONG_PIECES = 1000  # as a width: with fewer rows in a piece, adding up the pieces takes longer than making them
_FINGERPRINT_ROWS = 256


def whole_power(z: Array, k: int) -> Array:
    """Return zᵏ by multiplication, which is many times faster than ``**`` for k > 2."""
    if k <= 1:
        return z if k == 1 else np.ones_like(z)
    half = whole_power(z, k // 2)
    return half * half * z if k % 2 else half * half


@dataclass(frozen=True, eq=False)
class Form:
    """F on rescaled data, with φ(z) = zᵖ, times a factor for each side of a kink. Directions ``w`` are rows."""

    x: InputMatrix  # (n, D)
    r: Array  # (n, K), residuals divided by n
    order: int
    rounding: Array  # (n,), how far rounding may have moved each row of r
    kink: tuple[float, float] | None = None  # the factors of zᵖ for z < 0 and for z > 0
    softness: float = 0.0  # the width to which a sharp kink is rounded off

    @property
    def dim(self) -> int:
        return self.x.dim

    @property
    def outputs(self) -> int:
        return int(self.r.shape[1])

    @property
    def is_wide(self) -> bool:
        return self.dim > WIDE

    @property
    def sharp_kink(self) -> bool:
        """Whether the gradient jumps, as ReLU's does."""
        return self.kink is not None and self.order == 1

    @property
    def parity(self) -> int:
        """1 if F is even, −1 if it is odd, otherwise 0."""
        left, right = self.kink or (1, 1)
        return (-1 if self.order % 2 else 1) * ((left == right) - (left == -right))

    def phi(self, z: Array, derivative: int = 0) -> Array:
        left, right = self.kink or (1.0, 1.0)
        if self.softness:  # |z| becomes √(z² + softness²)
            size = np.sqrt(z * z + self.softness**2)
            bent = size if derivative == 0 else z / size if derivative == 1 else self.softness**2 / (size * size * size)
            return (right - left) / 2 * bent + (right + left) / 2 * (z, 1.0, 0.0)[derivative]
        if derivative > self.order:
            return np.zeros_like(z)
        if self.kink:
            power = (z > 0).astype(z.dtype)
            power = power if self.kink == (0, 1) else left + (right - left) * power
            power = power * whole_power(z, self.order - derivative) if derivative < self.order else power
        else:
            power = whole_power(z, self.order - derivative)
        factor = math.perm(self.order, derivative)
        return power if factor == 1 else factor * power

    def blocks(self, count: int, width: int) -> list[slice]:
        """Cut ``count`` directions into blocks, so that ``width`` numbers for each stay small."""
        step = max(1, BLOCK // width)
        return [slice(start, start + step) for start in range(0, max(count, 1), step)]

    def values(self, w: Array) -> Array:
        """Return F, (m, K)."""
        return np.asarray(sum(self.phi(x.project(w)) @ self.r[rows] for rows, x in self.x.pieces(len(w))), dtype=float)

    def field(self, w: Array, a: Array) -> tuple[Array, Array]:
        """Return F, (m, K), and ∇(a·F), (m, D), for a readout a, (m, K)."""
        values, gradient = np.zeros(a.shape), np.zeros(w.shape)
        for rows, x in self.x.pieces(len(w)):
            z, r = x.project(w), self.r[rows]
            slope = self.phi(z, 1)
            if self.softness:
                values += self.phi(z) @ r
            elif self.outputs > 1:
                values += np.multiply(slope, z, out=z) @ r / self.order
            slope *= r.T if self.outputs == 1 else a.astype(r.dtype) @ r.T
            gradient += x.combine(slope)
        if self.outputs > 1:
            return values, gradient
        # Euler: w·∇F = pF.
        return values if self.softness else (w * gradient).sum(axis=1, keepdims=True) / self.order, a * gradient

    def field_at_best(self, w: Array, readout: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
        """Return the readout a that is best for F(w), and the two results of ``field`` for it."""
        if self.outputs == 1:
            values, gradient = self.field(w, np.ones((len(w), 1)))
            a = readout(values)
            return a, values, a * gradient
        if len(w) * len(self.x) > 2 * BLOCK:  # too many pre-activations to keep
            a = readout(self.values(w))
            return a, *self.field(w, a)
        kept = [x.project(w) for _, x in self.x.pieces(len(w))]
        pieces = zip(kept, self.x.pieces(len(w)), strict=True)
        values = np.asarray(sum(self.phi(z) @ self.r[rows] for z, (rows, _) in pieces), dtype=float)
        a, gradient = readout(values), np.zeros(w.shape)
        for z, (rows, x) in zip(kept, self.x.pieces(len(w)), strict=True):
            gradient += x.combine(self.phi(z, 1) * (a.astype(z.dtype) @ self.r[rows].T))
        return a, values, gradient

    def row_mean_squares(self, w: Array, a: Array) -> tuple[Array, Array]:
        """Return the mean squares of what single rows give for the two results of ``field``."""
        values, gradient = np.zeros(a.shape), np.zeros(w.shape)
        for rows, x in self.x.pieces(max(len(w), self.dim)):
            z, r = x.project(w), self.r[rows]
            values += self.phi(z) ** 2 @ r**2
            gradient += x.combine_squares((self.phi(z, 1) * (a @ r.T)) ** 2)
        return values * len(self.x), gradient * len(self.x)

    @functools.cached_property
    def thinned(self) -> "Form":
        """Return the form on an even sample of the rows, which is enough for a mean of squares."""
        stride = max(1, len(self.x) // max(_FEWEST_ROWS, _THIN_ENTRIES // self.dim))
        x = self.x.dense(stride)
        return replace(self, x=InputMatrix(x), r=self.r[::stride] * len(self.x) / len(x), rounding=np.zeros(len(x)))

    def jacobian(self, w: Array) -> Array:
        """Return ∇F, (m, K, D)."""
        total = np.zeros((len(w) * self.outputs, self.dim))
        for rows, x in self.x.pieces(len(total)):
            total += x.combine((self.phi(x.project(w), 1)[:, None] * self.r[rows].T).reshape(len(total), len(x)))
        return total.reshape(len(w), self.outputs, self.dim)

    def hessian(self, w: Array, a: Array) -> Array:
        """Return ∇²(a·F), (m, D, D)."""
        total = np.zeros((len(w), self.dim, self.dim))
        for rows, x in self.x.pieces(max(len(w), self.dim**2 if self.dim <= 32 else self.dim // 3)):
            total += x.second_moments(self.phi(x.project(w), 2) * (a @ self.r[rows].T))
        return total

    def hessian_product(self, w: Array, a: Array) -> Callable[[Array], Array]:
        """Return the function that takes each row v to ∇²(a·F) v, at its own row of w and a."""
        weights = [
            self.phi(x.project(w), 2) * (a.astype(x.dtype) @ self.r[rows].T) for rows, x in self.x.pieces(len(w))
        ]

        def product(v: Array) -> Array:
            pieces = zip(weights, self.x.pieces(len(w)), strict=True)
            return np.asarray(sum(x.combine(x.project(v) * weight) for weight, (_, x) in pieces), dtype=float)

        return product

    @functools.cached_property
    def rough(self) -> "Form":
        """Return the form in float32, which takes half the time, if it is large and its numbers fit that type."""
        if len(self.x) * self.dim < _LEAST_FOR_FLOAT32 or self.order > 3:
            return self
        sizes = np.abs(self.sample).max(axis=0)
        fits = (
            _FLOAT32_RANGE * sizes[sizes > 0].min(initial=1) > 1 and 1 / _FLOAT32_RANGE < self.x.scale < _FLOAT32_RANGE
        )
        return replace(self, x=self.x.in_float32(), r=self.r.astype(np.float32)) if fits else self

    @functools.cached_property
    def sample(self) -> Array:
        """The rows of x, or an even sample of a large x: enough for scales and for rounding noise."""
        return self.x.dense(self.x.stride)

    def magnitude(self, w: Array) -> Array:
        """Return what |F| would be if no terms cancelled, (m,)."""
        r = np.abs(self.r[:: self.x.stride]).sum(axis=1) * self.x.stride
        return np.concatenate([np.abs(self.phi(w[part] @ self.sample.T)) @ r for part in self.blocks(len(w), len(r))])

    def noise(self, w: Array) -> Array:
        """Bound what rounding of the data and of the arithmetic can add to F, (m,)."""
        x, rounding, bounds = self.sample, self.rounding[:: self.x.stride] * self.x.stride, []
        for part in self.blocks(len(w), len(x)):
            z, reach = w[part] @ x.T, np.abs(w[part]) @ np.abs(x).T
            bounds.append((np.abs(self.phi(z)) + np.abs(self.phi(z, 1)) * reach) @ rounding)
        return np.concatenate(bounds)

    @functools.cached_property
    def column_noise(self) -> Array:
        """Bound what rounding can add to each entry of Σ rᵢxᵢ, (D,)."""
        return np.asarray(2 * self.x.stride * self.rounding[:: self.x.stride] @ np.abs(self.sample))

    @functools.cached_property
    def moments(self) -> Array:
        """Σ rᵢxᵢᵀ, (K, D), with each entry that is only rounding noise set to 0."""
        matrix = sum(x.combine(self.r[rows].T) for rows, x in self.x.pieces(1))
        return np.where(np.abs(matrix) > self.column_noise, matrix, 0.0)

    @functools.cached_property
    def matrix(self) -> Array:
        """For p = 2 and one output: Σ rᵢxᵢxᵢᵀ."""
        matrix = np.zeros((self.dim, self.dim))
        with Progress("summing", "row", len(self.x)) as work:
            for rows, x in self.x.pieces(self.dim**2 if self.dim <= 32 else min(self.dim // 4, _LONG_PIECES)):
                matrix += x.second_moments(self.r[rows].T)[0]
                work.count += len(x)
        return matrix

    @functools.cached_property
    def eigen(self) -> tuple[Array, Array]:
        """The eigenvalues of ``matrix`` from the largest down, and its eigenvectors as unit rows."""
        # LAPACK keeps small eigenvalues accurate when the large columns come first.
        order = np.argsort(-np.abs(self.sample).max(axis=0), kind="stable")
        values, columns = interruptible(np.linalg.eigh, self.matrix[np.ix_(order, order)])
        return values[::-1], columns.T[::-1][:, np.argsort(order)]

    @functools.cached_property
    def whitening(self) -> tuple[Array, Array]:
        """Return (sizes, axes), such that sample @ axes.T / sizes has orthonormal columns."""
        factor = interruptible(np.linalg.qr, self.sample, mode="r")
        _, sizes, axes = interruptible(np.linalg.svd, factor, full_matrices=False)
        keep = sizes > 100 * EPS * sizes[0]
        return sizes[keep], axes[keep]

    def fingerprint(self, w: Array) -> Array:
        """Return unit rows that differ where w does, or where its pre-activations do."""
        if self.is_wide:
            rows = self.sample[:: max(1, len(self.sample) // _FINGERPRINT_ROWS)]
            return unit(np.hstack([unit(w), unit(w @ rows.T)]))
        sizes, axes = self.whitening
        return unit(np.hstack([unit(w), unit(w @ axes.T * sizes)]))

    def softened(self, angle: float) -> "Form":
        """Round off each sharp kink over about this angle."""
        return replace(self, softness=angle * float(np.median(length(self.sample)) or 1.0))

    @functools.cached_property
    def compact(self) -> "Form":
        """Return the same F on far fewer rows where that is possible, for work that evaluates it often.

        A form of degree p in D variables has C(D + p − 1, p) coefficients, so that many generic rows can
        carry it. Their residuals are found by matching F at as many directions.
        """
        rows = 2 * math.comb(self.dim + self.order - 1, self.order)
        if self.kink or (self.is_wide and self.order > 1):
            return self
        if self.order == 1:
            x, r = self.moments, np.eye(self.outputs)
        elif self.order == 2 and self.outputs == 1:
            x, r = self.eigen[1], self.eigen[0][:, None]
        elif self.order > 6 or rows > min(len(self.x) / 2, 1500):
            return self
        else:
            sizes, axes = self.whitening
            nodes = unit(np.random.default_rng(0).standard_normal((rows, len(sizes))))
            x = nodes * sizes @ axes
            r = np.linalg.lstsq(self.phi(nodes @ nodes.T), self.values(nodes / sizes @ axes), rcond=1e-11)[0] + 0.0
        return Form(InputMatrix(np.ascontiguousarray(x)), r, self.order, np.zeros(len(x)))
