"""Read the steps of a staircase off a loss curve whose plateaus may differ in length a millionfold."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from condensation.core import Array, Indices

FALL = 0.02  # the loss has left a level once it has fallen by this part
_SLOWER = 5.0  # the loss falls this many times slower on a plateau than in the drops beside it
_SLOPE = 10.0  # a plateau goes on while the loss falls at most this many times faster than at its slowest
_MOST_FALLS = 5  # and for at most so many falls of 2% on each side of that place
_SHORTEST = 0.05  # of the steps up to its end
_SHORTEST_LAST = 0.2  # the same for one that the run ends on, which might be the tail of a drop
_FEWEST_STEPS = 5
_SPACING = 0.005  # between points that are kept, in the logarithms of the step and of the loss
_MOST_POINTS = 10_000
_DEEPEST = 1e-12  # of the first loss; below it, rounding makes the steps


class Stair(NamedTuple):
    start: float
    end: float
    level: float
    drop_level: float | None  # halfway down to the next plateau; None if the loss never leaves this one


def passage(steps: Array, loss: Array, levels: Array | float) -> Array:
    """Return the step at which the loss first falls to each level, or infinity if it never does."""
    best = np.minimum.accumulate(loss)
    after = np.searchsorted(-best, -np.asarray(levels), side="left")
    before, within = np.maximum(after - 1, 0), np.minimum(after, len(best) - 1)
    fall = loss[before] - loss[within]
    part = np.where(fall > 0, (loss[before] - levels) / np.where(fall > 0, fall, 1), 0.0)
    return np.where(after < len(best), steps[before] + part * (steps[within] - steps[before]), np.inf)


def find_stairs(steps: Array, loss: Array) -> list[Stair]:
    """Find where the loss takes longest to fall by 2%, between drops in which it is much quicker."""
    if not loss[0] > 0:
        return []
    lowest = max(float(loss.min()), _DEEPEST * loss[0])
    levels = loss[0] * (1 - FALL) ** np.arange(math.floor(math.log(lowest / loss[0], 1 - FALL)) + 1)
    times = np.append(np.minimum(passage(steps, loss, levels), steps[-1]), steps[-1])
    waits = np.maximum(np.diff(times), np.spacing(times[1:]))
    spans: list[tuple[float, float, float]] = []
    for first, last in _slow_stretches(waits):
        level = float(np.interp((times[first] + times[last + 1]) / 2, steps, loss))
        start, end = passage(steps, loss, np.array([level / (1 - FALL), level * (1 - FALL)]))
        start, end = min(start, times[first]), max(end, times[last + 1] if last + 1 < len(waits) else np.inf)
        if last == 0 and len(waits) > 1:
            end = times[1]  # the escape step
        start = max(start, spans[-1][1]) if spans else start
        shortest = _SHORTEST if end < np.inf else _SHORTEST_LAST
        reached = min(end, steps[-1])
        if reached - start >= max(shortest * reached, _FEWEST_STEPS) and level > _DEEPEST * loss[0]:
            spans.append((float(start), float(end), level))
    stairs: list[Stair] = []
    for k, (start, end, level) in enumerate(spans):
        if end == np.inf:
            return [*stairs, Stair(start, float(steps[-1]), level, None)]
        below = np.interp(spans[k + 1][0], steps, loss) if k + 1 < len(spans) else loss.min()
        stairs.append(Stair(start, end, level, float(np.interp(end, steps, loss) + below) / 2))
    return stairs


def thinned(steps: Array, loss: Array) -> Indices:
    """Return the places of enough points to draw the curve and to interpolate in it, the ends among them."""
    logs = np.log(np.maximum(loss, _DEEPEST * loss[0] or 1.0))
    path = np.cumsum(np.abs(np.diff(logs, prepend=logs[0]))) + np.log1p(steps)
    spacing = max(_SPACING, path[-1] / _MOST_POINTS)
    first_in_interval = np.unique(path // spacing, return_index=True)[1]
    return np.union1d(first_in_interval, [len(steps) - 1])


def _slow_stretches(waits: Array) -> Iterator[tuple[int, int]]:
    """Yield the first and the last place of each stretch of long waits. Neighbours end at the valley between."""
    peaks = _peaks(waits)
    valleys = [-1, *(k + int(waits[k:j].argmin()) for k, j in itertools.pairwise(peaks)), len(waits)]
    for peak, before, after in zip(peaks, valleys, valleys[1:], strict=False):
        first = last = peak
        while first - 1 > max(before, peak - _MOST_FALLS - 1) and waits[first - 1] * _SLOPE >= waits[peak]:
            first -= 1
        while last + 1 < min(after, peak + _MOST_FALLS + 1) and waits[last + 1] * _SLOPE >= waits[peak]:
            last += 1
        yield first, last


def _peaks(waits: Array) -> list[int]:
    """Return the places of the waits that tower over a shorter one on each side, or over the ends of the run."""
    found = []
    peak, valley = 0, None  # a valley is known once the waits have fallen far enough from the peak
    for k, wait in enumerate(waits):
        if valley is None and wait > waits[peak]:
            peak = k
        elif valley is None and wait * _SLOWER <= waits[peak]:
            found.append(peak)
            valley = wait
        elif valley is not None and wait >= _SLOWER * valley:
            peak, valley = k, None
        elif valley is not None:
            valley = min(valley, wait)
    return [*found, peak] if valley is None else found
