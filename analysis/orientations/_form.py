"""The correlation form F(w) = meanᵢ rᵢ φ(w·xᵢ), where φ is the activation's leading term."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis._checks import EPS, Array
from condensation.analysis.orientations._geometry import unit

BLOCK = 2_000_000  # numbers in the largest temporary array


def whole_power(z: Array, k: int) -> Array:
    """Return zᵏ by multiplication, which is many times faster than ``**`` for k > 2."""
    if k <= 1:
        return z if k == 1 else np.ones_like(z)
    half = whole_power(z, k // 2)
    return half * half * z if k % 2 else half * half


@dataclass(frozen=True, eq=False)
class Form:
    """F on rescaled data, with φ(z) = zᵖ. Directions ``w`` are rows, (m, D)."""

    x: Array  # (n, D)
    r: Array  # (n, K), residuals divided by n
    order: int
    rounding: Array  # (n,), how far rounding may have moved each row of r

    @property
    def dim(self) -> int:
        return int(self.x.shape[1])

    @property
    def outputs(self) -> int:
        return int(self.r.shape[1])

    def phi(self, z: Array, derivative: int = 0) -> Array:
        if derivative > self.order:
            return np.zeros_like(z)
        power = whole_power(z, self.order - derivative)
        return math.perm(self.order, derivative) * power if derivative else power

    def blocks(self, count: int, width: int = 1) -> list[slice]:
        """Cut ``count`` directions into blocks whose (block, n, width) temporaries stay small."""
        step = max(1, BLOCK // (max(len(self.x), self.dim) * width))
        return [slice(start, start + step) for start in range(0, max(count, 1), step)]

    def values(self, w: Array) -> Array:
        """Return F, (m, K)."""
        return np.concatenate([self.phi(w[part] @ self.x.T) @ self.r for part in self.blocks(len(w))])

    def gradient(self, w: Array, a: Array) -> Array:
        """Return ∇(a·F), (m, D), for a readout a, (m, K)."""
        parts = self.blocks(len(w))
        return np.concatenate([(self.phi(w[p] @ self.x.T, 1) * (a[p] @ self.r.T)) @ self.x for p in parts])

    def hessian(self, w: Array, a: Array) -> Array:
        """Return ∇²(a·F), (m, D, D)."""
        result = np.empty((len(w), self.dim, self.dim))
        for part in self.blocks(len(w), self.dim):
            weights = self.phi(w[part] @ self.x.T, 2) * (a[part] @ self.r.T)
            result[part] = (weights[:, None, :] * self.x.T) @ self.x
        return result

    def noise(self, w: Array) -> Array:
        """Bound what rounding of the data and of the arithmetic can add to F, (m,)."""
        bounds = []
        for part in self.blocks(len(w)):
            z, reach = w[part] @ self.x.T, np.abs(w[part]) @ np.abs(self.x).T
            bounds.append((np.abs(self.phi(z)) + np.abs(self.phi(z, 1)) * reach) @ self.rounding)
        return np.concatenate(bounds)

    @functools.cached_property
    def whitening(self) -> tuple[Array, Array]:
        """Return (sizes, axes), such that x @ axes.T / sizes has orthonormal columns."""
        _, sizes, axes = np.linalg.svd(np.linalg.qr(self.x, mode="r"), full_matrices=False)
        keep = sizes > 100 * EPS * sizes[0]
        return sizes[keep], axes[keep]

    def fingerprint(self, w: Array) -> Array:
        """Return unit rows that differ where w does, or where its pre-activations do."""
        sizes, axes = self.whitening
        return unit(np.hstack([unit(w), unit(w @ axes.T * sizes)]))

    @functools.cached_property
    def compact(self) -> "Form":
        """Return the same F on far fewer rows where that is possible, for work that evaluates it often.

        A form of degree p in D variables has C(D + p − 1, p) coefficients, so that many generic rows can
        carry it. Their residuals are found by matching F at as many directions.
        """
        if self.order == 1:
            return replace(self, x=self.r.T @ self.x, r=np.eye(self.outputs), rounding=np.zeros(self.outputs))
        rows = 2 * math.comb(self.dim + self.order - 1, self.order)
        if self.order == 2 and self.outputs == 1:
            values, vectors = np.linalg.eigh((self.x.T * self.r[:, 0]) @ self.x)
            return replace(self, x=vectors.T, r=values[:, None], rounding=np.zeros(self.dim))
        if self.order > 6 or rows > min(len(self.x) / 2, 1500):
            return self
        sizes, axes = self.whitening
        nodes = unit(np.random.default_rng(0).standard_normal((rows, len(sizes))))
        r = np.linalg.lstsq(self.phi(nodes @ nodes.T), self.values(nodes / sizes @ axes), rcond=1e-11)[0]
        return replace(self, x=nodes * sizes @ axes, r=np.asarray(r, dtype=float), rounding=np.zeros(rows))
