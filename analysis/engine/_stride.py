"""One long stride along gradient flow, by the exponential Rosenbrock method exprb32.

The flow of the loss's quadratic expansion is solved exactly, however stiff it is. One more gradient then gives a
correction of third order, whose size is the estimate of the error (Hochbruck, Ostermann and Schweitzer, 2009).
"""

import functools
import math

import numpy as np

from condensation.analysis.engine._lanczos import Lanczos, phi
from condensation.analysis.engine._objective import Expansion, Objective
from condensation.core import Array

# A direction that grows may be far too small yet to show in the error, and still end the next plateau. So a stride
# lets nothing grow by more than this many e-folds.
_MOST_GROWTH = 0.7
_MOST_TRUNCATION = 0.1  # of the allowed error, in the correction
_SHORTENING = 0.7  # of a stride that the largest basis cannot take


class Stride:
    """From the weights of an expansion, along dθ/dt = −(gradient + decay·θ). Times are steps × rate."""

    def __init__(self, objective: Objective, here: Expansion, decay: float) -> None:
        self._objective = objective
        self._here = here
        self._decay = decay
        self._gradient = here.gradient + decay * here.weights
        self._times = functools.partial(_times, here, decay)  # a method would keep the basis alive, in a cycle
        self._span = Lanczos(self._times, self._gradient)
        self._correction = np.zeros_like(here.weights)
        self.time = 0.0

    @property
    def e_fold(self) -> float:
        """The time in which the fastest direction grows e-fold."""
        lowest = float(self._span.curvatures[0])
        return -1 / lowest if lowest < 0 else math.inf

    def plan(self, time: float, allowed: Array) -> None:
        """Choose a time up to the given one, for which the quadratic's flow is known within ``allowed``."""
        span = self._span
        while True:
            time = min(time, _MOST_GROWTH * self.e_fold)
            if not _truncation(span, 1, time, allowed) > 1:
                break
            if span.can_refine(phi(1, -time * span.curvatures)):
                span.grow()
            else:
                time *= _SHORTENING
        self.time = time
        self._correction[:] = 0

    def correct(self, allowed: Array) -> float:
        """Allow for what the quadratic misses. Return the size of that correction, in units of ``allowed``."""
        span, time = self._span, self.time
        factors = time * phi(1, -time * span.curvatures)
        weights = self._here.weights - span.applied(factors)
        expected = self._gradient - span.applied(factors * span.curvatures) - span.left_over(factors)
        missed = self._objective.loss_and_gradient(weights)[1] + self._decay * weights - expected
        other = Lanczos(self._times, 2 * missed)
        while _truncation(other, 3, time, allowed) > _MOST_TRUNCATION:
            if not other.can_refine(phi(3, -time * other.curvatures)):
                break
            other.grow()
        self._correction = -other.applied(time * phi(3, -time * other.curvatures))
        return relative_size(self._correction, allowed)

    def weights(self, part: float = 1.0) -> Array:
        """Return the weights after this part of the stride."""
        time = part * self.time
        move = self._span.applied(time * phi(1, -time * self._span.curvatures))
        return np.asarray(self._here.weights - move + part**3 * self._correction)


def _times(here: Expansion, decay: float, change: Array) -> Array:
    product = here.times(change)
    return product + decay * change if decay else product


def relative_size(change: Array, allowed: Array) -> float:
    parts = change / allowed
    return math.sqrt(parts @ parts / len(parts))


def _truncation(span: Lanczos, order: int, time: float, allowed: Array) -> float:
    """Estimate the error of time·φ(−time·H)·v that comes from the span's being too small, in units of ``allowed``."""
    return time * relative_size(span.left_over(time * phi(order + 1, -time * span.curvatures)), allowed)
