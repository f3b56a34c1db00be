"""Step lengths that let every neuron follow its gradient-flow path at its own pace."""

import numpy as np

from condensation.analysis._checks import Array, Mask
from condensation.analysis.orientations._geometry import length

RATE = 0.05
_FIRST_STEP = 1e-6  # short, as no curvature has been met yet
SHRUNK = 1e-3  # a neuron that falls to this part of its initial size has died


class Clock:
    """Give each neuron the time step that changes it by at most a set part of its own size.

    A step is also no longer than |Δw|/|Δ(dw/dt)| over the step before, the inverse of the curvature met.
    Without that bound a neuron in a narrow valley oscillates across it and never reaches a weak line.
    """

    def __init__(self, w: Array, order: float, *, linear: bool) -> None:
        self.rate = min(RATE, 0.3 / order)
        # Under a linear form a neuron may pass through w = 0, which steps in proportion to |w| never do.
        self.least = length(w) * (0.1 if linear else 0.0)
        self.before: tuple[Array, Array] | None = None

    def steps(self, w: Array, a: Array, dw: Array, da: Array, *, slowed: Array | float = 1.0) -> Array:
        size = np.maximum(length(w), self.least)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            steps = self.rate * slowed * np.fmin(size / length(dw), np.hypot(size, length(a)) / length(da))
            if self.before is None:
                steps *= _FIRST_STEP
            else:
                moved = length(w - self.before[0])
                steps = np.fmin(steps, np.where(moved > 0, moved / length(dw - self.before[1]), np.inf))
        self.before = w.copy(), dw.copy()
        return np.where(np.isnan(steps), np.inf, steps)

    def keep(self, neurons: Mask) -> None:
        self.least = self.least[neurons]
        if self.before is not None:
            self.before = self.before[0][neurons], self.before[1][neurons]
