"""Whether each claimed direction was seen to attract: by neurons that found it, or by probes set beside it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.analysis.run import NeuronPaths, Setup, is_one_sided
from condensation.core import Array, Indices, Mask
from condensation.verify.checks._claim import Claim
from condensation.verify.checks._criteria import Criteria
from condensation.verify.checks._placement import Placement


class ProbeRound(NamedTuple):
    distance: float  # degrees from a direction at which its probes start
    step: float  # degrees by which one step may turn them
    forgets: bool = False  # on the cube, steps follow the gradient's signs, as they do in the limit of tiny steps


# A shallow maximum loses a neuron that starts or steps too far out, so a direction that fails is tried again.
PROBE_ROUNDS = (ProbeRound(0.3, 0.3), ProbeRound(0.03, 0.07, forgets=True), ProbeRound(0.001, 0.02))
# Too slow to show that a line holds, but it keeps a true maximum with a tiny basin from being refuted.
_LAST_ROUND_ON_KINKS = ProbeRound(0.0005, 0.0005)
# At a corner, each weight goes the way of its gradient from the first step on, so a few long steps tell.
_CORNER_ROUNDS = (ProbeRound(0.3, 5.0), ProbeRound(0.03, 5.0, forgets=True))
# Minibatches shake a probe, so its steps are shorter. Without its averages Adam would follow another law.
_MINIBATCH_ROUNDS = (ProbeRound(0.3, 0.07), ProbeRound(0.001, 0.02))


def rests_on_corners(setup: Setup) -> bool:
    """Tell whether neurons end on corners of the cube, and nothing makes them jitter there, however long the steps."""
    is_calm = not setup.batch_noise and (not setup.offset or is_one_sided(setup))  # or else the mean jitters about 0
    return setup.optimizer.on_cube and setup.is_linear and is_calm


def probe_rounds(setup: Setup) -> tuple[ProbeRound, ...]:
    if setup.batch_noise:
        return _MINIBATCH_ROUNDS
    if rests_on_corners(setup):
        return _CORNER_ROUNDS
    return (*PROBE_ROUNDS, _LAST_ROUND_ON_KINKS) if setup.sharp_kink and setup.optimizer.has_flow else PROBE_ROUNDS


@dataclass(frozen=True, eq=False)
class Attraction:
    """What is known of the claim's directions and lines."""

    repelling: Indices  # the lines that probes left in every round, on a side that was claimed to attract
    untested: Indices  # the lines of which neither that nor the opposite is shown
    probed: Indices  # the lines that only probes showed to attract
    to_probe: Indices  # the directions for which another round could decide
    next_round: int


def attraction(claim: Claim, placement: Placement, paths: NeuronPaths, criteria: Criteria) -> Attraction:
    found = _found_by_neurons(claim, placement, paths.setup, criteria)
    held = found.copy()
    n_rounds = len(probe_rounds(paths.setup))
    rounds = np.zeros(len(held), dtype=int)
    rounds_left_in = np.zeros(len(held), dtype=int)
    for probes in paths.probes:
        for direction, start, end in zip(probes.directions, probes.start, probes.end, strict=True):
            for j in np.flatnonzero((claim.directions == direction).all(axis=1)).tolist():
                stayed, left = _probe_outcome(claim, j, start, end, paths.setup, criteria)
                rounds[j] += 1
                held[j] |= stayed
                rounds_left_in[j] += left
    # Where trained neurons lie on a direction that probes leave, the two disagree, and nothing is concluded.
    has_neurons = (placement.angles[placement.on_claim] <= criteria.on_line).any(axis=0)
    repels = ~held & ~has_neurons & (rounds_left_in == n_rounds)

    line_holds = _on_lines(claim, held, all_sides=claim.each_side_attracts)
    line_repels = _on_lines(claim, repels, all_sides=not claim.each_side_attracts)
    untested = ~line_holds & ~line_repels
    open_directions = untested[claim.line_of] & ~held & (rounds < n_rounds)
    next_round = int(rounds[open_directions].min(initial=n_rounds))
    return Attraction(
        repelling=np.flatnonzero(line_repels),
        untested=np.flatnonzero(untested),
        probed=np.flatnonzero(line_holds & ~_on_lines(claim, found, all_sides=False)),
        to_probe=np.flatnonzero(open_directions & (rounds == next_round)),
        next_round=next_round,
    )


def _on_lines(claim: Claim, flags: Mask, *, all_sides: bool) -> Mask:
    """Tell for each line whether a flag is set on all of its directions, or on any."""
    flagged = np.bincount(claim.line_of[flags], minlength=len(claim.lines))
    return np.asarray(flagged == np.bincount(claim.line_of, minlength=len(claim.lines)) if all_sides else flagged > 0)


def _found_by_neurons(claim: Claim, placement: Placement, setup: Setup, criteria: Criteria) -> Mask:
    """Tell on which directions a neuron has settled, or too many lie to be passing by."""
    found = np.zeros(len(claim.directions), dtype=bool)
    settled = placement.neurons.turning <= criteria.settled
    for j, angles in enumerate(placement.angles.T):
        members = placement.on_claim & (angles <= criteria.on_line)
        if not setup.sharp_kink:  # there maxima crowd, and a neuron speaks for all that it is on
            members &= angles <= placement.distance
        if (members & settled).any() or members.sum() >= criteria.fewest_neurons:
            found[j] = setup.sharp_kink or _is_resolved(claim, j, float(np.median(angles[members])), criteria)
    return found


def _is_resolved(claim: Claim, j: int, scatter: float, criteria: Criteria) -> bool:
    """Tell whether neurons that scatter so far about direction j could not as well belong to another."""
    others = np.delete(claim.angles(claim.directions[j : j + 1])[0], j)
    return bool(others.min(initial=180.0) > criteria.resolution * scatter)


def _probe_outcome(
    claim: Claim, j: int, start: Array, end: Array, setup: Setup, criteria: Criteria
) -> tuple[bool, bool]:
    """Tell whether some probe of direction j stayed, and whether all of them left. The arrays are (pairs, 2, D)."""
    kept = ~np.isin(np.arange(end.shape[-1]), claim.left_out)
    growth = length(end * kept) / length(start)
    angles = claim.angles(end.reshape(-1, end.shape[-1]))[:, j].reshape(growth.shape)
    stayed = (angles <= criteria.on_line) & (growth >= criteria.probe_growth)
    if setup.optimizer.has_flow and not setup.sharp_kink:
        before, after = (length(unit(w[:, 0]) - unit(w[:, 1])) for w in (start, end))
        stayed = stayed.all(axis=1) & (after * criteria.probe_approach <= before)
    if stayed.any() and not setup.sharp_kink:
        stayed &= _is_resolved(claim, j, float(angles.min()), criteria)
    left = (angles > criteria.off_line) | (growth <= 1)
    return bool(stayed.any()), bool(left.all())
