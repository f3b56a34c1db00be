"""Prepare the losses of a real run for ``find_stairs``: they may jitter, spike, rise or be negative."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.run._denoise import is_noisy, trend
from condensation.analysis.run._levels import FALL, SHORTEST, Stair, find_stairs, is_flatter_than_before
from condensation.core import Array, Indices

_RISEN = 10.0  # a loss that ends this many times above its best has left its plateau upwards
_STAYED_UP = 1.2  # so has one that has been this many times above it for longer than a spike lasts


@dataclass(frozen=True, eq=False)
class RecordedLoss:
    """The losses of a run, and the plateaus in them."""

    steps: Indices  # (t,)
    loss: Array  # (t,), without its noise
    plateaus: list[tuple[float, float]]  # the first and the last step of each
    stuck_since: float | None  # the start of the last one, if the run is still on it and has slowed down to it

    def reaches(self, step: int) -> bool:
        """Tell whether the losses go on up to this step, as closely as they are spaced. It needs two of them."""
        return bool(step - self.steps[-1] <= self.steps[-1] - self.steps[-2])


def read_losses(steps: Indices, losses: Array) -> RecordedLoss:
    """Find the plateaus of one or more finite losses, each of which belongs to the weights after so many steps.

    A loss that only falls goes to ``find_stairs`` as it is, so a run has the same plateaus as its forecast.

    >>> found = read_losses(np.arange(100), np.repeat([1, 0.1], [40, 60]))
    >>> np.ceil(found.plateaus).tolist()
    [[0.0, 40.0], [40.0, 99.0]]
    """
    shift = -2 * min(0.0, float(losses.min()))  # a fall by 2% has a meaning only for a positive loss
    times, loss = (steps - steps[0]).astype(float), losses + shift
    has_noise = is_noisy(loss)
    if has_noise:
        loss = trend(times, loss)
    plateaus: list[tuple[float, float]] = []
    stuck_since = None
    for part in _descents(times, loss):
        # A trend may rise a little by chance, which `find_stairs` would take for a swing of momentum.
        curve = np.minimum.accumulate(loss[part]) if has_noise else _without_spikes(times[part], loss[part])
        stairs = find_stairs(times[part], curve)
        plateaus += [(float(steps[0] + stair.start), float(steps[0] + stair.end)) for stair in stairs]
        if part.stop == len(loss) and stairs and _is_stuck_on(stairs[-1], times[part], curve):
            stuck_since = plateaus[-1][0]
    return RecordedLoss(steps, loss - shift if has_noise else losses, plateaus, stuck_since)


def _is_stuck_on(stair: Stair, times: Array, loss: Array) -> bool:
    return stair.drop_level is None and is_flatter_than_before(stair, times, loss)


def _descents(times: Array, loss: Array) -> list[slice]:
    """Split the run where its loss has risen for good, and leave out the rise."""
    parts, first = [], 0
    while (positive := loss[first:][loss[first:] > 0]).size:
        best = positive.min()
        has_stayed_up = times[-1] - times[loss <= _STAYED_UP * best][-1] > SHORTEST * times[-1]
        if not (loss[-1] / _RISEN > best or has_stayed_up):
            break
        last_low = int(np.flatnonzero((1 - FALL) * loss <= best)[-1])
        parts.append(slice(first, last_low + 1))
        later = loss[last_low:]
        first = last_low + int(np.argmax(later >= (1 - FALL) * later.max()))
    return [*parts, slice(first, len(loss))]


def _without_spikes(times: Array, loss: Array) -> Array:
    """Put the best loss so far in the place of each rise that is over sooner than any plateau, as Adam's are."""
    best = np.minimum.accumulate(loss)
    is_low = (1 - FALL) * loss <= best
    last_low = np.maximum.accumulate(np.where(is_low, times, times[0]))
    next_low = np.minimum.accumulate(np.where(is_low, times, times[-1])[::-1])[::-1]
    return np.where(~is_low & (next_low - last_low < SHORTEST * next_low), best, loss)
