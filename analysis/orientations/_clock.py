"""The step lengths that simulated and trained neurons share."""

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.core import Array, Mask

RATE = 0.05
_FIRST_STEP = 1e-6  # short, as no curvature has been met yet
SHRUNK = 1e-3  # a neuron that falls to this part of its initial size has died
KINK_STEPS, ADAM_STEPS = 2500, 1500
TRAVELLED = 0.1  # under Adam a neuron has grown if it went this part of the way that its steps allow
_CONSTANT_STEPS = 200


def adam_rates(steps: int, growth: float = np.inf) -> Array:
    """Return Adam's learning rates in units of the initial scale, adding up to about ``growth`` at most.

    At a constant rate weights grow only linearly, and forget their start slowly. So the rate stays
    constant while neurons choose their lines, and then rises as a power of the step, at most the fourth.
    """
    time = np.maximum(1, np.arange(1, steps + 1) / _CONSTANT_STEPS)
    return next((rates for k in np.arange(4, 0, -0.25) if (rates := time**k).sum() <= growth), np.ones(steps))


class Clock:
    """Give each neuron the time step that changes it by at most a set part of its own size.

    A step is also no longer than |Δw|/|Δ(dw/dt)| over the step before, the inverse of the curvature met.
    Without that bound a neuron in a narrow valley oscillates across it and never reaches a weak line.
    On a sharp kink that bound would stall it, so there the angle that it may turn in a step shrinks instead.
    """

    def __init__(self, w: Array, order: int, *, sharp_kink: bool) -> None:
        self.sharp_kink, self.count = sharp_kink, 0
        self.rate = min(RATE, 0.3 / order)
        # Under a linear form a neuron may pass through w = 0, which steps in proportion to |w| never do.
        self.least = length(w) * (0.1 if order == 1 else 0.0)
        self.before: tuple[Array, Array] | None = None

    def steps(self, w: Array, a: Array, dw: Array, da: Array, *, slowed: Array | float = 1.0) -> Array:
        size = np.maximum(length(w), self.least)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            steps = self.rate * slowed * np.fmin(size / length(dw), np.hypot(size, length(a)) / length(da))
            if self.sharp_kink:
                across = length(dw - unit(w) * (dw * unit(w)).sum(axis=-1, keepdims=True))
                steps = np.fmin(steps, self.rate * slowed / np.sqrt(1 + self.count / 5) * size / across)
            elif self.before is None:
                steps *= _FIRST_STEP
            else:
                moved = length(w - self.before[0])
                steps = np.fmin(steps, np.where(moved > 0, moved / length(dw - self.before[1]), np.inf))
        self.before, self.count = (w.copy(), dw.copy()), self.count + 1
        return np.where(np.isnan(steps), np.inf, steps)

    def keep(self, neurons: Mask) -> None:
        self.least = self.least[neurons]
        if self.before is not None:
            self.before = self.before[0][neurons], self.before[1][neurons]
