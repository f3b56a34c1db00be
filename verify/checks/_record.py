"""What is kept of a training run."""

import copy
from dataclasses import dataclass, field

import numpy as np

from condensation.analysis.geometry import degrees, length, unit
from condensation.core import Array, Mask

_MOST_SNAPSHOTS = 120


@dataclass(eq=False)
class Record:
    """Evenly spaced snapshots, and each neuron's weights at the end of its initial stage."""

    initial: Array  # (networks, width, D)
    final: Array = field(init=False)
    final_a: Array = field(init=False)
    ended: Array = field(init=False)  # (networks, width), the step of the final weights
    losses: list[float] = field(default_factory=list)  # at every step, the mean over networks
    snapshots: dict[int, Array] = field(default_factory=dict)
    stride: int = 1
    diverged: bool = False
    interrupted: bool = False
    exhausted: bool = False  # the steps ran out before the initial stage did
    least_size: float = 0.0  # under Adam, what the largest weight of a neuron that grew has reached

    def observe(self, losses: Array, w: Array, a: Array, going: Mask) -> None:
        """Note the state before a step. Only neurons still ``going`` change their final weights."""
        step = len(self.losses)
        self.losses.append(float(losses.mean()))
        if step == 0:
            self.final, self.final_a, self.ended = w.copy(), a.copy(), np.zeros(w.shape[:2])
        rows = slice(None) if going.all() else going
        self.final[rows], self.final_a[rows], self.ended[rows] = w[rows], a[rows], step
        if step % self.stride == 0:
            self.snapshots[step] = w
        if len(self.snapshots) > _MOST_SNAPSHOTS:
            self.stride *= 2
            self.snapshots = {k: v for k, v in self.snapshots.items() if k % self.stride == 0}

    def without(self, coordinates: tuple[int, ...]) -> "Record":
        """Return the run as seen with these coordinates set to 0."""
        seen, keep = copy.copy(self), ~np.isin(np.arange(self.initial.shape[2]), coordinates)
        seen.final, seen.snapshots = self.final * keep, {step: w * keep for step, w in self.snapshots.items()}
        return seen

    def growth(self, w: Array) -> Array:
        start = length(self.initial)
        return np.asarray(length(w) / np.where(start > 0, start, np.inf))

    def movement(self) -> Array:
        """Return the angle that each neuron still turned late in its growth, in degrees.

        It is the median angle to its final direction over the last third of its growth, on a log scale.
        The last half-doubling is left out, so that lingering there does not count as having settled.
        """
        final, end = unit(self.final), self.growth(self.final)
        angles = []
        for step, w in self.snapshots.items():
            growth = self.growth(w)
            late = (growth >= end ** (2 / 3)) & (growth <= end / 1.5) & (step <= self.ended)
            angles.append(np.where(late, degrees((unit(w) * final).sum(axis=-1)), np.nan))
        return np.asarray(np.ma.median(np.ma.masked_invalid(angles), axis=0).filled(180.0))  # type: ignore[no-untyped-call]
