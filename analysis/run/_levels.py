"""Read the steps of a staircase off a loss curve whose plateaus may differ in length a millionfold."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from condensation.core import Array, Indices

FALL = 0.02  # the loss has left a level once it has fallen by this part
_SLOWER = 3.0  # the loss falls this many times slower on a plateau than in the drops beside it
_SETTLING = 10.0  # it starts once the loss falls at most this many times faster than at its slowest
_MOST_FALLS = 5  # of 2%, that it holds on each side of its slowest place
SHORTEST = 0.05  # of the steps up to its end
_SHORTEST_LAST = 0.2  # the same for one that the run ends on, which might be the tail of a drop
_FEWEST_STEPS = 5
_SWING = 1.05  # the most that the loss may have risen by the middle of a plateau with a drop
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


def escape_step(steps: Array, loss: Array) -> int | None:
    """Return the first whole step at which the loss has fallen by 2%, or None if it never does."""
    step = float(passage(steps, loss, (1 - FALL) * loss[0])) if loss[0] else math.inf
    return math.ceil(step) if step < math.inf else None


def find_stairs(steps: Array, loss: Array, *, stops_at_drop: bool = False) -> list[Stair]:
    """Find where the loss takes longest to fall by 2%, between drops in which it is much quicker.

    ``stops_at_drop`` says that the curve was cut off where its last plateau ended.
    """
    if not loss[0] > 0:
        return []
    times, waits = _waits(steps, loss)
    spans: list[tuple[float, float, float, bool]] = []
    for first, last, drops in _slow_stretches(waits):
        level = float(np.interp((times[first] + times[last + 1]) / 2, steps, loss))
        start = min(times[first], float(passage(steps, loss, level / (1 - FALL))))
        start = max(start, spans[-1][1]) if spans else start
        # A plateau at the first loss ends at the escape step, and any other no sooner than 2% below its level.
        end = times[1] if last == 0 else max(times[last + 1], float(passage(steps, loss, level * (1 - FALL))))
        drops = stops_at_drop or (drops and end <= steps[-1])
        end = min(end, steps[-1]) if drops else steps[-1]
        shortest = SHORTEST if drops else _SHORTEST_LAST
        # While momentum swings the loss up and down again, the best loss so far stands still too.
        swings = drops and level > _SWING * np.interp(start, steps, loss)
        if end - start >= max(shortest * end, _FEWEST_STEPS) and level > _DEEPEST * loss[0] and not swings:
            spans.append((float(start), float(end), level, drops))
    stairs = []
    for k, (start, end, level, drops) in enumerate(spans):
        below = np.interp(spans[k + 1][0], steps, loss) if k + 1 < len(spans) else loss.min()
        halfway = float(np.interp(end, steps, loss) + below) / 2
        stairs.append(Stair(start, end, level, halfway if drops else None))
    return stairs


def is_flatter_than_before(stair: Stair, steps: Array, loss: Array) -> bool:
    """Tell whether the curve begins on this plateau, or fell much more quickly at some time before it.

    Or else the plateau is only the end of a short and steady fall.
    """
    times, waits = _waits(steps, loss)
    is_before = times[1:] <= stair.start
    return not is_before.any() or bool(_SLOWER * waits[is_before].min() <= waits[~is_before].max())


def _waits(steps: Array, loss: Array) -> tuple[Array, Array]:
    """Return the steps at which the loss completes each fall of 2%, then the last step, and the waits between."""
    lowest = max(float(loss.min()), _DEEPEST * loss[0])
    n_falls = math.log(lowest / loss[0], 1 - FALL)
    levels = loss[0] * (1 - FALL) ** np.arange(math.floor(n_falls) + 1)
    times = np.append(np.minimum(passage(steps, loss, levels), steps[-1]), steps[-1])
    waits = np.maximum(np.diff(times), np.spacing(times[1:]))
    # The end of the run cuts the last fall short. It must look quick only if the loss was falling quickly.
    waits[-1] = min(waits[-1] / max(n_falls % 1, 1e-12), waits[-2:].max())
    return times, waits


def thinned(steps: Array, loss: Array) -> Indices:
    """Return the places of enough points to draw the curve and to interpolate in it, the ends among them."""
    logs = np.log(np.maximum(loss, _DEEPEST * loss[0] or 1.0))
    path = np.cumsum(np.abs(np.diff(logs, prepend=logs[0]))) + np.log1p(steps)
    spacing = max(_SPACING, path[-1] / _MOST_POINTS)
    first_in_interval = np.unique(path // spacing, return_index=True)[1]
    return np.union1d(first_in_interval, [len(steps) - 1])


def _slow_stretches(waits: Array) -> Iterator[tuple[int, int, bool]]:
    """Yield the first and the last place of each stretch of long waits, and whether a drop follows it."""
    peaks, ends_in_drop = _peaks(waits)
    valleys = [-1, *(k + int(waits[k:j].argmin()) for k, j in itertools.pairwise(peaks)), len(waits)]
    for peak, before, after in zip(peaks, valleys, valleys[1:], strict=False):
        drops = ends_in_drop or peak != peaks[-1]
        first = last = peak
        while first - 1 > max(before, peak - _MOST_FALLS - 1) and waits[first - 1] * _SETTLING >= waits[peak]:
            first -= 1
        while last + 1 < min(after, peak + _MOST_FALLS + 1) and waits[last + 1] * _SLOWER >= waits[peak]:
            last += 1
        if drops or last + 1 == len(waits):  # or else the loss falls on steadily
            yield first, last, drops


def _peaks(waits: Array) -> tuple[list[int], bool]:
    """Return the places of the waits that tower over shorter ones, and whether a short one follows the last."""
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
    return (found, True) if valley is not None else ([*found, peak], False)
