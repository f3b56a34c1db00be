"""Describe the plateaus of a recorded run, and find the jumps of its rank."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.run import RecordedLoss
from condensation.core import Array, Indices, Result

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

    def _answer(self) -> str:
        return (
            f"From step {self.start:,} to {self.end:,} the loss went from {self.loss_before:.3g} to "
            f"{self.loss_after:.3g}, and the ε-rank from {self.rank_before} to {self.rank_after}."
        )


def _stretch(steps: Indices, loss: Array, rank: Indices, i: int, j: int) -> Stretch:
    return Stretch(int(steps[i]), int(steps[j]), float(loss[i]), float(loss[j]), int(rank[i]), int(rank[j]))


def plateau_stretches(losses: RecordedLoss, steps: Indices, rank: Indices) -> tuple[Stretch, ...]:
    """Give each plateau whole steps, and the rank of the latest record. The records are at ``steps``."""
    stretches = []
    for start, end in np.ceil(losses.plateaus).astype(int).tolist():
        if end == losses.steps[-1] and losses.reaches(int(steps[-1])):
            end = max(end, int(steps[-1]))  # a monitor is given no loss for the weights of its last record
        loss_before, loss_after = np.interp([start, end], losses.steps, losses.loss).tolist()
        latest = np.maximum(np.searchsorted(steps, [start, end], side="right") - 1, 0)
        rank_before, rank_after = rank[latest].tolist()
        stretches.append(Stretch(start, end, loss_before, loss_after, rank_before, rank_after))
    return tuple(stretches)


def find_jumps(steps: Indices, loss: Array, rank: Indices) -> tuple[Stretch, ...]:
    """Return the stretches over which the rank reaches new heights without a pause of 2% of the run."""
    rises = np.flatnonzero(np.diff(np.maximum.accumulate(rank)) > 0)
    if not len(rises):
        return ()
    pauses = steps[rises[1:]] - steps[rises[:-1] + 1] > _PAUSE * (steps[-1] - steps[0])
    return tuple(
        _stretch(steps, loss, rank, run[0], run[-1] + 1) for run in np.split(rises, np.flatnonzero(pauses) + 1)
    )
