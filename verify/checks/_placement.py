"""Where each neuron lies relative to a claim: on one of its lines, at rest elsewhere, or still on its way."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.geometry import angles_between, unit
from condensation.analysis.run import NeuronPaths
from condensation.core import Array, Mask
from condensation.verify.checks._claim import Claim
from condensation.verify.checks._criteria import Criteria
from condensation.verify.checks._neurons import Neurons, neurons_of


@dataclass(frozen=True, eq=False)
class Placement:
    """All arrays have a row for each neuron."""

    neurons: Neurons
    angles: Array  # (m, j), degrees to each claimed direction
    distance: Array  # degrees to the nearest of them
    line_distance: Array  # degrees to the nearest claimed line, on either side
    on_claim: Mask  # grown, and on a claimed direction
    stray: Mask  # grown, far from every claimed direction, and hardly turning
    unclaimed: Mask  # far from every claimed direction, and either settled or growing slowly
    resting: Mask  # a stray whose turning has died out as it does at a maximum
    approach: float  # the factor by which a typical neuron has come closer to the line that attracts most slowly
    decisive: bool  # the neurons grew enough to reach even a line that attracts as slowly as the claim allows


def place(claim: Claim, paths: NeuronPaths, criteria: Criteria) -> Placement:
    neurons = neurons_of(paths, criteria, claim.left_out)
    angles = claim.angles(neurons.w)
    gap = claim.gap * paths.gap_kept
    distance = angles.min(axis=1, initial=180.0)
    hardly_turns = neurons.turning < np.minimum(criteria.settled, distance / criteria.rest_ratio)
    stray = neurons.grown & (distance > criteria.off_line) & hardly_turns
    resting = stray
    if paths.setup.optimizer.has_flow and not paths.setup.sharp_kink:
        # At a maximum a neuron's angle to it falls from at most 90° as growth^(−gap). A neuron that turns more
        # than that allows may be crossing a nearly flat stretch of F, on its way to a listed line.
        allowed = 90 * np.maximum(neurons.growth, 1) ** (-gap * (1 - criteria.late_growth))
        resting = stray & (neurons.clean_turning < np.maximum(criteria.still, allowed))
    # On a sharp kink the neurons of a weak line grow far more slowly than others, even on their own clocks.
    growing = ~neurons.grown & ~neurons.failed & (neurons.growth >= criteria.clear_change)
    growing &= paths.setup.sharp_kink and paths.is_standard
    settled = neurons.grown & (neurons.turning < criteria.settled)
    typical_growth = np.median(neurons.growth[neurons.grown]) if neurons.n_grown else 0.0
    approach = float(typical_growth**gap) if typical_growth else 0.0
    return Placement(
        neurons=neurons,
        angles=angles,
        distance=distance,
        line_distance=claim.angles_to_lines(neurons.w).min(axis=1, initial=90.0),
        on_claim=neurons.grown & (distance <= criteria.on_line),
        stray=stray,
        unclaimed=(growing | settled) & (distance > criteria.off_line),
        resting=resting,
        approach=approach,
        decisive=approach >= criteria.least_growth,
    )


def coverage(placement: Placement, criteria: Criteria) -> float:
    """Return the part of the grown neurons that is on listed lines, or 0 if none grew."""
    grown = placement.neurons.grown
    return float(np.mean(placement.line_distance[grown] <= criteria.on_line)) if grown.any() else 0.0


def largest_group(placement: Placement, members: Mask, criteria: Criteria) -> int:
    """Return the most of these neurons that lie on one line together."""
    u = unit(placement.neurons.w[members])
    counts = [np.sum(angles_between(u, row[None], signed=False) <= criteria.off_line) for row in u]
    return int(max(counts, default=0))
