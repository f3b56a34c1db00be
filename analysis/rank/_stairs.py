"""Find the plateaus of a loss curve and the jumps of a rank."""

from dataclasses import dataclass

import numpy as np

from condensation.core import Array, Indices, Result

_LEVEL = 0.9  # a plateau ends when the best loss so far falls below this part of its first value
_SHORTEST = 0.05  # of the run
_PAUSE = 0.02  # of the run; a longer pause ends a jump
_SMOOTH = 0.01  # noise in the log of the loss that does no harm: a tenth of the fall that ends a plateau
_SURE = 4.0  # standard errors by which a noisy plateau must be flatter than the run; many stretches are tried
_BLOCKS = 100  # of losses, whose means show noise that lasts for several steps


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


def find_noisy_plateaus(steps: Indices, rank: Indices, loss_steps: Indices, losses: Array) -> tuple[Stretch, ...]:
    """Find plateaus between the records at ``steps``, from all the losses of a run, such as those of minibatches.

    The losses are averaged over as many steps as their noise needs, and at most the shortest plateau. A stretch
    then counts only if a line through its own losses is flatter than the run's beyond doubt.
    """
    from scipy.ndimage import uniform_filter1d

    covered = (steps >= loss_steps[0]) & (steps <= loss_steps[-1])
    if not covered.any():
        return ()
    shift = -2 * min(0.0, float(losses.min()))
    level = losses + shift
    noise = _noise(level)
    window = int(np.clip((noise / _SMOOTH) ** 2, 1, max(1, _SHORTEST * len(level))))
    logs = _logs(level)
    smooth = losses if window == 1 else np.exp(uniform_filter1d(logs, window)) - shift
    candidates = find_plateaus(steps[covered], np.interp(steps[covered], loss_steps, smooth), rank[covered])
    if window == 1:
        return candidates
    span = loss_steps[-1] - loss_steps[0]
    smooth_logs = _logs(smooth + shift)
    whole_fall = smooth_logs.max() - smooth_logs.min()

    def is_flat(stretch: Stretch) -> bool:
        within = (loss_steps >= stretch.start) & (loss_steps <= stretch.end)
        count = int(within.sum())
        if count < 3:
            return False
        duration = stretch.end - stretch.start
        fall = -np.polyfit(loss_steps[within] - stretch.start, logs[within], 1)[0] * duration
        if duration > span / 2:
            return bool(fall <= -np.log(_LEVEL))
        error = max(noise, _noise(level[within])) * np.sqrt(12 / count)  # of a fitted line's fall
        return bool(fall + _SURE * error <= whole_fall * duration / span)

    return tuple(filter(is_flat, candidates))


def _logs(level: Array) -> Array:
    """Take logarithms. A loss of exactly 0, as a lucky minibatch gives, counts as the least other one."""
    return np.asarray(np.log(np.maximum(level, level[level > 0].min(initial=1.0))))


def _noise(level: Array) -> float:
    """Return the noise of one log loss, if all were independent. Second differences take out the trend."""
    logs = _logs(level)
    estimates = [0.0]
    for size in {1, max(1, len(logs) // _BLOCKS)}:
        means = logs[: len(logs) // size * size].reshape(-1, size).mean(axis=1)
        if len(means) > 2:
            typical = np.median(np.abs(np.diff(means, 2))) / 0.6745  # the standard deviation, if they are Gaussian
            estimates.append(float(typical * np.sqrt(size / 6)))
    return max(estimates)


def find_jumps(steps: Indices, loss: Array, rank: Indices) -> tuple[Stretch, ...]:
    """Return the stretches over which the rank reaches new heights without a pause of 2% of the run."""
    rises = np.flatnonzero(np.diff(np.maximum.accumulate(rank)) > 0)
    if not len(rises):
        return ()
    pauses = steps[rises[1:]] - steps[rises[:-1] + 1] > _PAUSE * (steps[-1] - steps[0])
    return tuple(
        _stretch(steps, loss, rank, run[0], run[-1] + 1) for run in np.split(rises, np.flatnonzero(pauses) + 1)
    )
