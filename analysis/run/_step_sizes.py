"""The step lengths that simulated and trained neurons share."""

import math

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.core import Array, Mask

RATE = 0.05  # the part of its own size by which a neuron changes in one step of its clock
# Where F is linear in w, or is so between kinks, steps of any length rest on the same lines.
LONG_RATE = 0.5
# A long step turns a neuron less for its growth than the flow does. This part of each gap is left.
GAP_IN_LONG_STEPS = LONG_RATE / ((1 + LONG_RATE) * math.log1p(LONG_RATE))
_QUICK_RISE = 1.1  # of the rate from step to step, where F is linear on the cube
_WHOLE_RISE = 1e12  # a neuron may pass a dozen corners, and grows tenfold to get to each
_RATE_TIMES_ORDER = 0.3  # at most; a step changes zᵖ by p times as much as z
_FIRST_STEP = 1e-6  # of a full step, as no curvature has been met yet
_STEPS_TO_NARROW = 5  # on a sharp kink, the turn that a step may make falls as 1/√(1 + step/this)
_THROUGH_ZERO = 0.1  # of its initial size: the least size by which a neuron's steps are measured if p = 1
SHRUNK = 1e-3  # a neuron that falls to this part of its initial size has died
# So has one whose pull falls to this part, as when only its bias is left and F does not depend on
# that. Its clock would otherwise run on until rounding woke it.
STALLED = 1e-13
MEAN_PACE = 0.1  # the part of the mean residual that one step may fit, where neurons race that fit
KINK_STEPS = 2500
CUBE_STEPS = 1500
FIXED_RATE_STEPS = 20_000  # the most that a check takes at a given rate
WIDE = 48  # coordinates; above this, work goes by products with the data and forms no D × D matrix for each direction
MINIBATCH_RATE = 0.25  # of the initial scale: steps so short that the batches' noise does not choose a neuron's line
_CONSTANT_STEPS = 200  # on the cube, before its rate rises


def clock_rate(order: int) -> float:
    return min(RATE, _RATE_TIMES_ORDER / order)


def rising_rates(steps: int, growth: float = np.inf) -> Array:
    """Return rates for an optimiser without a flow, in units of the initial scale. They add up to ``growth`` at most.

    At a constant rate weights grow only linearly, and forget their start slowly. So the rate stays
    constant while neurons choose their lines, and then rises as a power of the step, at most the fourth.
    """
    time = np.maximum(1, np.arange(1, steps + 1) / _CONSTANT_STEPS)
    return next((rates for k in np.arange(4, 0, -0.25) if (rates := time**k).sum() <= growth), np.ones(steps))


def choosing_steps(n_outputs: int, n_coordinates: int) -> int:
    """Return the steps in which neurons on a smooth σ choose their lines on the cube. One output leaves less choice."""
    return CUBE_STEPS if n_outputs > 1 and n_coordinates <= WIDE else CUBE_STEPS // 3


def soaring_rates(n_choosing: int, most_growth: float = np.inf) -> Array:
    """Return the rates of a rescaling optimiser for a linear F, at whose corners long steps cause no jitter.

    Once the neurons have chosen their lines, the rate rises so fast that the optimiser's averages hold only the last
    gradients. Under a slower rise, a neuron with many outputs can wander from corner to corner for ever. The shares
    then depend on when that is ended, so a prediction and its check both take these rates.
    """
    first = rising_rates(n_choosing)
    rise = min(most_growth / first[-1] * (_QUICK_RISE - 1), _WHOLE_RISE)
    return np.concatenate([first, first[-1] * _QUICK_RISE ** np.arange(1, int(math.log(rise, _QUICK_RISE)))])


class Clock:
    """Give each neuron the time step that changes it by at most a set part of its own size.

    A step is also no longer than |Δw|/|Δ(dw/dt)| over the step before, the inverse of the curvature met.
    Without that bound a neuron in a narrow valley oscillates across it and never reaches a weak line.
    On a sharp kink that bound would stall it, so there the angle that it may turn in a step shrinks instead.
    """

    def __init__(self, w: Array, order: int, *, sharp_kink: bool, most_turn: float = np.inf) -> None:
        self.sharp_kink = sharp_kink
        self.most_turn = most_turn  # radians in one step
        self.count = 0
        self.rate = clock_rate(order)
        # Under a linear form a neuron may pass through w = 0, which steps in proportion to |w| never do.
        self.least = length(w) * (_THROUGH_ZERO if order == 1 else 0.0)
        self.before: tuple[Array, Array] | None = None

    def steps(
        self, w: Array, a: Array, dw: Array, da: Array, *, slowed: Array | float = 1.0, is_long: Mask | bool = False
    ) -> Array:
        size = np.maximum(length(w), self.least)
        rate = np.where(is_long, LONG_RATE, self.rate)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            steps = rate * slowed * np.fmin(size / length(dw), np.hypot(size, length(a)) / length(da))
            turn = self.most_turn
            if self.sharp_kink:
                turn = min(turn, self.rate / np.sqrt(1 + self.count / _STEPS_TO_NARROW))
            if turn < np.inf:
                across = length(dw - unit(w) * (dw * unit(w)).sum(axis=-1, keepdims=True))
                steps = np.fmin(steps, turn * slowed * size / across)
            if not self.sharp_kink and self.before is None:
                steps *= _FIRST_STEP
            elif not self.sharp_kink and self.before is not None:
                moved = length(w - self.before[0])
                steps = np.fmin(steps, np.where(moved > 0, moved / length(dw - self.before[1]), np.inf))
        self.before = w.copy(), dw.copy()
        self.count += 1
        return np.where(np.isnan(steps), np.inf, steps)

    def keep(self, neurons: Mask) -> None:
        self.least = self.least[neurons]
        if self.before is not None:
            self.before = self.before[0][neurons], self.before[1][neurons]
