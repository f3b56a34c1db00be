"""Find the plateaus of a loss curve and the jumps of a rank."""

from dataclasses import dataclass

import numpy as np

from condensation.core import Array, Indices, Result

_LEVEL = 0.9  # a plateau ends when the best loss so far falls below this part of its first value
_SHORTEST = 0.05  # of the run
_PAUSE = 0.02  # of the run; a longer pause ends a jump


@dataclass(frozen=True, eq=False, repr=False)
class Stretch(Result):
    """A stretch of training steps, with the loss and the rank at both ends."""

    start: int
    end: int
    loss_before: float
    loss_after: float
    rank_before: int
    rank_after: int


def _stretch(steps: Indices, loss: Array, rank: Indices, i: int, j: int) -> Stretch:
    return Stretch(int(steps[i]), int(steps[j]), float(loss[i]), float(loss[j]), int(rank[i]), int(rank[j]))


def find_plateaus(steps: Indices, loss: Array, rank: Indices) -> tuple[Stretch, ...]:
    """Return the stretches, longest first chosen, over which the best loss falls by under 10%.

    Each lasts at least 5% of the run and three records. One that is not most of the run falls at no more than
    half the run's mean rate, so a steady fall has none. A loss that diverges is on no plateau.
    """
    level = loss - 2 * min(0.0, float(np.nanmin(loss)))  # a loss may be negative
    best = np.fmin.accumulate(level)
    ends = np.searchsorted(-best, -_LEVEL * best, side="right") - 1
    free, found = np.isfinite(best), []
    logs, span = np.log(np.clip(best, 1e-300, 1e300)), steps[-1] - steps[0]
    fall = np.fmax.reduce(logs) - logs[-1]
    for i in np.argsort(steps - steps[ends], kind="stable"):
        j = ends[i]
        if (
            j - i >= 2
            and (part := (steps[j] - steps[i]) / span) >= _SHORTEST
            and (part > 0.5 or logs[i] - logs[j] <= part * fall / 2)
            and free[i : j + 1].all()
            and level[i] >= np.median(level[i : j + 1]) / 10
        ):
            free[i : j + 1] = False
            found.append((int(i), int(j)))
    return tuple(_stretch(steps, loss, rank, i, j) for i, j in sorted(found))


def find_jumps(steps: Indices, loss: Array, rank: Indices) -> tuple[Stretch, ...]:
    """Return the stretches over which the rank reaches new heights without a pause of 2% of the run."""
    rises = np.flatnonzero(np.diff(np.maximum.accumulate(rank)) > 0)
    if not len(rises):
        return ()
    pauses = steps[rises[1:]] - steps[rises[:-1] + 1] > _PAUSE * (steps[-1] - steps[0])
    return tuple(
        _stretch(steps, loss, rank, run[0], run[-1] + 1) for run in np.split(rises, np.flatnonzero(pauses) + 1)
    )
