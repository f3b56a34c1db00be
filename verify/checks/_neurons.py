"""Which neurons of a run grew, and how far each still turned at the end. No line of any claim enters here."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.geometry import degrees, without_coordinates
from condensation.analysis.run import NeuronPaths
from condensation.core import Array, Mask
from condensation.verify.checks._criteria import Criteria


@dataclass(frozen=True, eq=False)
class Neurons:
    """All arrays have a row for each neuron."""

    w: Array  # the input weights at the end of the initial stage
    growth: Array
    turning: Array  # degrees, late in its growth; 180 where too little was recorded to tell
    clean_turning: Array  # the same, or less if most of it came at the very end, where higher orders bend every path
    grown: Mask
    failed: Mask  # it shrank or stalled, or on the cube it stayed behind

    @property
    def n_grown(self) -> int:
        return int(self.grown.sum())


def neurons_of(paths: NeuronPaths, criteria: Criteria, left_out: tuple[int, ...] = ()) -> Neurons:
    """Describe the neurons as they are seen without the coordinates in ``left_out``."""
    setup = paths.setup
    w = paths.final * ~np.isin(np.arange(paths.final.shape[1]), left_out)
    growth = paths.growth(w)
    least_growth = criteria.least_growth
    if setup.optimizer.has_flow and not setup.sharp_kink:  # on a sharp kink the pace varies too widely to compare
        least_growth = max(least_growth, growth.max() ** (1 - criteria.most_lag))
    travelled = np.abs(w).max(axis=1) >= criteria.adam_travel * paths.reach
    if not setup.optimizer.has_flow:
        initial_size = np.median(np.abs(paths.snapshots[0]).max(axis=1))
        had_room = criteria.adam_travel * paths.reach > initial_size
        failed = ~travelled & had_room
    else:
        failed = (growth <= 1) & (paths.ended > 0) & (paths.ended < paths.ended.max())  # it stopped before the run did
        failed |= (growth <= 1 / criteria.clear_change) & (paths.ended > 0)
        failed |= (paths.ended == 0) & (paths.ended.max() > 0)  # it never had a gradient, while others moved
    turning = _late_turning(paths, paths.final, left_out, criteria)
    clean_turning = np.minimum(turning, _late_turning(paths, _before_bending(paths, criteria), left_out, criteria))
    return Neurons(w, growth, turning, clean_turning, (growth >= least_growth) & travelled, failed)


def _before_bending(paths: NeuronPaths, criteria: Criteria) -> Array:
    """Return each neuron's last weights from before the growth in which paths bend, or its first."""
    limit = paths.growth(paths.final) / criteria.bending_factor
    earlier = paths.snapshots[0].copy()
    for step, w in paths.snapshots.items():
        chosen = (paths.growth(w) <= limit) & (step <= paths.ended)
        earlier[chosen] = w[chosen]
    return earlier


def _late_turning(paths: NeuronPaths, end: Array, left_out: tuple[int, ...], criteria: Criteria) -> Array:
    """Return each neuron's median angle to its direction in ``end``, over the late part of its growth until then."""
    final = without_coordinates(end, left_out)
    final_growth = paths.growth(end)
    angles = []
    for step, w in paths.snapshots.items():
        growth = paths.growth(w)
        late = growth >= final_growth ** (1 - criteria.late_growth)
        late &= growth <= final_growth / criteria.last_factor
        cosines = (without_coordinates(w, left_out) * final).sum(axis=1)
        angles.append(np.where(late & (step <= paths.ended), degrees(cosines), np.nan))
    return np.asarray(np.ma.median(np.ma.masked_invalid(angles), axis=0).filled(180.0))  # type: ignore[no-untyped-call]
