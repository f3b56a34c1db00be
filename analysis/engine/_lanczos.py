"""Functions of a Hessian, from its products with vectors alone.

Lanczos's method builds a few orthogonal vectors in whose span the Hessian is a small tridiagonal matrix. That is
enough here, since the loss of a network curves strongly along only a few directions.
"""

import math
from collections.abc import Callable

import numpy as np

from condensation.analysis.geometry import length
from condensation.core import EPS, Array

_FEWEST_VECTORS, _MOST_VECTORS = 24, 80
_MOST_NUMBERS = 2_000_000  # in a basis that has more than the fewest vectors
_EXHAUSTED = 1e-15  # of the largest curvature: a new direction that is smaller than this is rounding
_RESOLVED = 1000 * EPS  # of a sum: the last term that still has a few right digits
_CURVATURE_TOLERANCE = 0.01
_SERIES_BELOW = 1e-3  # where the recurrence for φ would cancel


class Lanczos:
    """The span of v, Hv, H²v, … for a symmetric H. ``grow`` adds a vector."""

    def __init__(self, times: Callable[[Array], Array], start: Array) -> None:
        self._times = times
        self._start_size = float(length(start))
        most = min(len(start), int(np.clip(_MOST_NUMBERS // len(start), _FEWEST_VECTORS, _MOST_VECTORS)))
        self._basis = np.empty((most, len(start)))
        self._diagonal: list[float] = []
        self._beside: list[float] = []
        self._next = start / (self._start_size or 1.0)
        self.can_grow = True
        self.grow()

    def grow(self) -> None:
        from scipy.linalg.lapack import dstev

        count = len(self._diagonal) + 1
        basis = self._basis[:count]
        basis[-1] = self._next
        new = self._times(self._next)
        self._diagonal.append(float(new @ self._next))
        for _ in range(2):  # once leaves rounding errors that long strides would magnify
            new = new - (basis @ new) @ basis
        self._beside.append(float(length(new)))
        self._next = new / (self._beside[-1] or 1.0)
        # The curvatures within the span, in rising order, and their directions
        self.curvatures, self._directions, _ = dstev(self._diagonal, self._beside[: max(count - 1, 1)])
        self.can_grow = count < len(self._basis) and self._beside[-1] > _EXHAUSTED * abs(self.curvatures[-1])

    def applied(self, factors: Array) -> Array:
        """Return f(H)·v, where ``factors`` is f at the ``curvatures``."""
        in_basis = self._directions @ (factors * self._directions[0])
        return np.asarray((self._start_size * in_basis) @ self._basis[: len(in_basis)])

    def left_over(self, factors: Array) -> Array:
        """Return the part of H·f(H)·v that lies outside the span."""
        last = (self._directions[-1] * self._directions[0]) @ factors
        return np.asarray(self._start_size * last * self._beside[-1] * self._next)

    def can_refine(self, factors: Array) -> bool:
        """Tell whether one more vector would add to f(H)·v anything but rounding, which would swamp tiny weights."""
        terms = self._directions[0] * factors
        return self.can_grow and abs(self._directions[-1] @ terms) > _RESOLVED * float(length(terms))

    @property
    def error_of_largest(self) -> float:
        """H has a curvature within this distance of the largest one here."""
        return float(self._beside[-1] * abs(self._directions[-1, -1]))


def largest_curvature(times: Callable[[Array], Array], size: int) -> float:
    """Return the largest eigenvalue, to about 1%."""
    # A random vector lies almost wholly along flat directions, which one product removes.
    span = Lanczos(times, times(np.random.default_rng(0).standard_normal(size)))
    while span.can_grow and span.error_of_largest > _CURVATURE_TOLERANCE * np.abs(span.curvatures).max():
        span.grow()
    return float(np.nan_to_num(span.curvatures[-1], nan=np.inf))


def phi(order: int, z: Array) -> Array:
    """Return φₖ(z) = Σⱼ zʲ/(j + k)!, so that φ₁(z) = (eᶻ − 1)/z."""
    is_small = np.abs(z) < _SERIES_BELOW
    safe = np.where(is_small, 1.0, z)
    value = np.expm1(safe) / safe
    for k in range(1, order):
        value = (value - 1 / math.factorial(k)) / safe
    return np.where(is_small, (1 + z / (order + 1) * (1 + z / (order + 2))) / math.factorial(order), value)
