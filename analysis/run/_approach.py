"""How close neurons come to a set of lines over a run, and when."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from condensation.analysis.geometry import degrees, length, without_coordinates
from condensation.core import Array, Mask

Choice: TypeAlias = Callable[[Array], Mask]  # marks some neurons, by their weights

ALIGNED = 5.0  # degrees; about what shows as one block in a map of cosines
ROUGHLY_ALIGNED = 15.0  # the most that the eye still takes for one
_SHORT = 0.1  # of the longest neuron; one that is shorter adds next to nothing to the output
_FEWEST_NEURONS = 8  # so that a single neuron that has run ahead does not pass for a condensed layer
_DYING = 0.5  # of their first size
_PATIENCE = 20  # steps without an improvement, after which the neurons may be leaving
_LONGER, _SPARE_STEPS = 3, 1000  # a run goes on to this many times its initial stage at most, and so many steps more


def long_neurons(w: Array) -> Mask:
    """Mark the neurons that are at least a tenth as long as the longest."""
    sizes = length(w)
    return np.asarray((sizes >= _SHORT * sizes.max()) & (sizes > 0))


def leading_neurons(w: Array) -> Mask:
    """Mark the long neurons, and in any case the longest eight."""
    sizes = length(w)
    eighth = np.sort(sizes)[-_FEWEST_NEURONS:][0]
    return np.asarray(long_neurons(w) | ((sizes >= eighth) & (sizes > 0)))


def median_angle(w: Array, lines: Array, left_out: tuple[int, ...] = (), chosen: Choice = leading_neurons) -> float:
    """Return the median angle in degrees from the chosen neurons to the nearest line, or 90 if there is none."""
    leading = w[chosen(w)]
    if not (len(leading) and len(lines)):
        return 90.0
    cosines = without_coordinates(leading, left_out) @ without_coordinates(lines, left_out).T
    return float(np.median(degrees(np.abs(cosines).max(axis=1))))


class Approach:
    """Follow that median angle, and keep the weights of the step at which it was least."""

    def __init__(self, lines: Array, left_out: tuple[int, ...] = (), chosen: Choice = leading_neurons) -> None:
        self.lines = lines
        self.chosen = chosen
        self._left_out = left_out
        self.steps: list[int] = []
        self.angles: list[float] = []
        self.closest_angle = 90.0
        self.closest_step = 0
        self.closest_weights = np.zeros((0, lines.shape[1]))
        self._has_passed = False  # the neurons have moved on since they last came closer or were aligned
        self._first_size = 0.0
        self._last_good = 0, 0.0, 0.0  # the step, the neurons' size and the loss at that time

    def observe(self, step: int, w: Array, loss: float) -> None:
        size = float(length(w.ravel()))
        self._first_size = self._first_size or size
        if size < _DYING * self._first_size:  # as under weight decay; they align too, but that is no condensation
            self._has_passed = True
            return
        angle = median_angle(w, self.lines, self._left_out, self.chosen)
        is_closest = angle < self.closest_angle or not self.steps
        self.steps.append(step)
        self.angles.append(angle)
        if is_closest:
            self.closest_angle, self.closest_step, self.closest_weights = angle, step, w
        if is_closest or angle <= ALIGNED:
            self._last_good = step, size, loss
        good_step, good_size, good_loss = self._last_good
        self._has_passed = step >= good_step + _PATIENCE and (size >= 2 * good_size or loss <= good_loss / 2)

    def is_worth_following(self, stage_end: int) -> bool:
        """Tell whether a run whose initial stage is over should go on, as its neurons may yet come closer."""
        return not self._has_passed and self.steps[-1] < _LONGER * stage_end + _SPARE_STEPS

    @property
    def aligned_steps(self) -> tuple[int, int] | None:
        """The first and last step of the unbroken stretch around the closest one in which the angle was within 5°."""
        if self.closest_angle > ALIGNED:
            return None
        closest = self.steps.index(self.closest_step)
        outside = np.flatnonzero(np.array(self.angles) > ALIGNED)
        first = outside[outside < closest].max(initial=-1) + 1
        last = outside[outside > closest].min(initial=len(self.steps)) - 1
        return self.steps[first], self.steps[last]
