"""What happened in a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.geometry import length
from condensation.analysis.run._setup import Setup
from condensation.core import Array, Indices, Mask

Ending: TypeAlias = Literal["finished", "out of steps", "diverged", "interrupted"]

MOST_NEURONS = 50_000  # that are followed or clustered at once
_MOST_SNAPSHOTS = 120


@dataclass(frozen=True, eq=False)
class NeuronPaths:
    """How the m neurons of a layer moved through the initial stage. Several networks are pooled."""

    setup: Setup  # of the two-layer network that these neurons form, or that stands for their layer
    snapshots: Mapping[int, Array]  # the (m, D) input weights at steps spread over the run, from step 0
    final: Array  # (m, D), each neuron's input weights when its initial stage ended
    ended: Indices  # (m,), the step at which it did
    output_weights: Array | None = None  # (m, K), at that step
    reach: float = 0.0  # for an optimiser without a flow: about the farthest that its steps can have taken a weight
    init_std: float | None = None  # if the weights were drawn here, and not by the user
    least_init_std: float = 0.0  # below this, rounding spoils the activation's leading term
    is_standard: bool = False  # many Gaussian neurons, each with time to grow, at settings that the check chose
    gap_kept: float = 1.0  # the part of each line's gap that the steps keep; long ones turn a neuron less as it grows
    probes: "tuple[Probes, ...]" = ()  # further runs, from chosen directions
    second_run: "NeuronPaths | None" = None  # a standard run, if this is none

    def growth(self, w: Array) -> Array:
        """Return each neuron's length in ``w`` over its initial length, or 0 for a neuron that started at 0."""
        start = length(self.snapshots[0])
        return np.asarray(length(w) / np.where(start > 0, start, np.inf))


@dataclass(frozen=True, eq=False)
class Probes:
    """Neurons that were set beside t directions, in pairs on opposite sides, and then trained alone."""

    directions: Array  # (t, D)
    start: Array  # (t, pairs, 2, D)
    end: Array  # (t, pairs, 2, D)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The loss over a run, why the run ended, and whatever its observers kept."""

    steps: NDArray[Any]  # (t,), those at which the loss is known; on a flow they are no whole numbers
    loss: Array  # (t,)
    ending: Ending = "finished"
    records: Sequence[Mapping[str, Any]] = ()  # measurements by name, each with its "step"
    layers: Mapping[str, NeuronPaths] = field(default_factory=dict)

    def series(self, name: str) -> NDArray[Any]:
        """Return one measurement over all records."""
        return np.array([record[name] for record in self.records])


class PathRecorder:
    """Keep evenly spaced snapshots of (m, D) weights, and each neuron's last weights within the initial stage."""

    def __init__(self, initial: Array) -> None:
        self.snapshots = {0: initial}
        self.final = initial.copy()
        self.ended = np.zeros(len(initial), dtype=np.intp)
        self._stride = 1

    def observe(self, step: int, w: Array, within_stage: Mask) -> None:
        rows = slice(None) if within_stage.all() else within_stage
        self.final[rows] = w[rows]
        self.ended[rows] = step
        if step and step % self._stride == 0:
            self.snapshots[step] = w
        if len(self.snapshots) <= _MOST_SNAPSHOTS:
            return
        # The verdict rests on the snapshots of the stage, so a long run after it must not thin them out.
        spared = -1 if within_stage.any() else int(self.ended.max())
        if sum(kept > spared for kept in self.snapshots) > _MOST_SNAPSHOTS:
            self._stride *= 2
            self.snapshots = {k: w for k, w in self.snapshots.items() if k <= spared or k % self._stride == 0}

    def paths(self, setup: Setup) -> NeuronPaths:
        return NeuronPaths(setup, self.snapshots, self.final, self.ended)
