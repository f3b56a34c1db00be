"""The judge: one pure function of a claim and a trajectory. It trains nothing, and asks no predictor."""

from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.geometry import LEAST_ANGLE, length
from condensation.analysis.run import ROUGHLY_ALIGNED, NeuronPaths, Setup, Trajectory
from condensation.core import Array, Indices, counted, some_of
from condensation.verify.checks._attraction import Attraction, attraction
from condensation.verify.checks._claim import Claim, Verdict
from condensation.verify.checks._criteria import CRITERIA, Criteria
from condensation.verify.checks._judge_families import family_verdict
from condensation.verify.checks._placement import Placement, coverage, largest_group, place
from condensation.verify.checks._shares import (
    Counts,
    chance_of_at_least,
    count_neurons,
    growing_mismatch,
    worst_mismatch,
)
from condensation.verify.checks._shortfall import shortfall

_LEADERS = 3  # neurons: fewer than a check has networks, each of which may have but one


@dataclass(frozen=True, eq=False)
class Judgement:
    """A verdict on the evidence so far. If it is "inconclusive" for want of a further run, it says which."""

    verdict: Verdict
    reason: str
    coverage: float = 0.0  # the part of the grown neurons that is on listed lines
    untested: tuple[int, ...] = ()  # lines that were shown neither to attract nor to repel
    trained_shares: Array | None = None  # (k,), the part of all neurons on each line, in a standard run
    wanted_probes: Array | None = None  # the directions to set neurons beside
    probe_round: int = 0
    wants_second_run: bool = False


def judge(claim: Claim, trajectory: Trajectory, layer: str, criteria: Criteria = CRITERIA) -> Judgement:
    """Confirm a claim only if all four hold, and refute it only on what neurons were seen to do instead.

    1. Nearly all neurons that grew lie on its lines, and no sizeable group rests elsewhere.
    2. They lie on the sides that it names.
    3. Each of its lines attracts.
    4. Each line takes its share of the neurons, within sampling error.
    """
    paths = trajectory.layers[layer]
    placement = place(claim, paths, criteria)
    if claim.families:
        unusable = _unusable_run(claim, trajectory, paths) or _without_growth(
            claim, trajectory, paths, placement, criteria
        )
        return unusable or Judgement(*family_verdict(claim, paths, placement, criteria))
    evidence = attraction(claim, placement, paths, criteria)
    judgement = (
        _unusable_run(claim, trajectory, paths)
        or _without_growth(claim, trajectory, paths, placement, criteria)
        or _helping_the_leaders(paths, placement, criteria)
        or _repeatable(_refuted_by_strays(claim, placement, criteria), claim, paths, criteria)
        or _too_few_on_lines(claim, trajectory, paths, placement, criteria)
        or _unproven_lines(claim, evidence)
        or _missing_line(placement, criteria)
        or _too_little_approach(claim, trajectory, paths, placement, criteria)
        or _by_standard_run(claim, paths, placement, criteria, _agreement(claim, paths.setup, placement, evidence))
    )
    if judgement.verdict != "refuted" and (flaw := _untestable(claim)):
        judgement = Judgement("inconclusive", flaw)
    nothing_to_cover = judgement.verdict == "confirmed" and not len(claim.lines)
    covered = 1.0 if nothing_to_cover else coverage(placement, criteria)
    return replace(judgement, coverage=covered, untested=tuple(evidence.untested.tolist()))


def _untestable(claim: Claim) -> str | None:
    if len(claim.lines) and claim.n_compared < min(2, claim.lines.shape[1]):
        return (
            "The theory predicts only one weight of each neuron here, so any neuron would seem to be on the line. "
            "The early gradient cancels in the others, as centred targets make it do in the bias. Use gradient descent."
        )
    return claim.contradiction


def _unusable_run(claim: Claim, trajectory: Trajectory, paths: NeuronPaths) -> Judgement | None:
    if trajectory.ending == "interrupted":
        return Judgement("inconclusive", "Training was interrupted.")
    optimizer = paths.setup.optimizer
    if not optimizer.condenses:
        reason = f"There are no lines to test under {optimizer.title}: {optimizer.why_no_lines}."
        return Judgement("inconclusive", f"{reason} `observed` has what the neurons did.")
    if claim.degenerate and not claim.families:
        reason = (
            "The problem is degenerate: it has no full list of lines to test. Try other data, or another activation."
        )
        return Judgement("inconclusive", reason)
    if paths.init_std is not None and paths.init_std < paths.least_init_std / 2:
        reason = (
            f"Rounding spoils the activation at such small weights. Use an `init_std` above {paths.least_init_std:.1g}."
        )
        return Judgement("inconclusive", reason)
    return None


def _without_growth(
    claim: Claim, trajectory: Trajectory, paths: NeuronPaths, placement: Placement, criteria: Criteria
) -> Judgement | None:
    neurons = placement.neurons
    if neurons.n_grown >= criteria.fewest_neurons:
        return None
    if trajectory.ending == "diverged":
        return Judgement("inconclusive", "Training diverged. Lower `lr`, or start from smaller weights.")
    all_failed = not neurons.n_grown and neurons.failed.mean() >= 1 - criteria.most_astray
    if all_failed and len(neurons.w) >= criteria.fewest_neurons and not (len(claim.lines) or claim.families):
        return Judgement("confirmed", "No neuron grew, as predicted.")
    return Judgement("inconclusive", shortfall(trajectory, paths, neurons, claim.gap, criteria))


def _helping_the_leaders(paths: NeuronPaths, placement: Placement, criteria: Criteria) -> Judgement | None:
    """Where orders are coupled, only the first neurons are said to take the lines. So the others refute nothing."""
    neurons = placement.neurons
    if not paths.setup.is_coupled or placement.on_claim.sum() >= (1 - criteria.most_astray) * neurons.n_grown:
        return None
    leaders = np.argsort(-length(neurons.w))[:_LEADERS] if paths.setup.optimizer.has_flow else neurons.grown
    angle = float(np.median(placement.line_distance[leaders]))  # without a flow, all neurons grow at one pace
    if angle > ROUGHLY_ALIGNED:
        return None
    reason = (
        f"The lines are an estimate. The longest neurons are typically {max(angle, LEAST_ANGLE):.1g}° from them, and "
        f"{placement.on_claim.sum()} of the {neurons.n_grown} that grew are on them. Others may cancel their output."
    )
    return Judgement("inconclusive", reason)


def _refuted_by_strays(claim: Claim, placement: Placement, criteria: Criteria) -> Judgement | None:
    """Refute if more neurons rest off the claim than it allows, or if a group too large to leave out does."""
    n_resting = int(placement.resting.sum())
    n_grown = placement.neurons.n_grown
    if n_resting < criteria.smallest_group or not placement.decisive:
        return None
    group = largest_group(placement, placement.resting, criteria)
    is_large_group = group >= criteria.smallest_group and group > criteria.most_astray * n_grown
    if not (is_large_group or _more_than_allowed(claim, placement, criteria)):
        return None
    start = f"{n_resting} of the {n_grown} neurons that grew came to rest"
    if np.median(placement.line_distance[placement.resting]) <= criteria.on_line:
        return Judgement("refuted", f"{start} on a predicted line, but on the side that was said to stay empty.")
    if not len(claim.lines):
        return Judgement("refuted", f"{start}, though no line was predicted.")
    distance = np.median(placement.line_distance[placement.resting])
    return Judgement(
        "refuted", f"{start} where nothing was predicted, typically {distance:.3g}° from the nearest line."
    )


def _more_than_allowed(claim: Claim, placement: Placement, criteria: Criteria) -> bool:
    n_resting = int(placement.resting.sum())
    n_grown = placement.neurons.n_grown
    if claim.complete:
        # A neuron leaves a saddle as fast as others approach a line, so only this part can still be beside one.
        lingering_part = 1 / placement.approach
        return n_resting > lingering_part * n_grown
    if claim.shares is None:
        return n_resting > criteria.most_astray * n_grown
    shares = claim.shares
    unlisted_part = shares.unlisted / (shares.unlisted + shares.on_lines.sum() or 1)
    return bool(chance_of_at_least(n_resting, n_grown, unlisted_part, shares.n_simulated) < criteria.share_refutation)


def _repeatable(refutation: Judgement | None, claim: Claim, paths: NeuronPaths, criteria: Criteria) -> Judgement | None:
    """Let a refutation stand only if a standard run gives it too. Long steps can hold neurons off a true line."""
    if refutation is None or paths.is_standard:
        return refutation
    if paths.second_run is None:
        return Judgement("inconclusive", refutation.reason, wants_second_run=True)
    if _refuted_by_strays(claim, place(claim, paths.second_run, criteria), criteria):
        return refutation
    reason = (
        f"{refutation.reason} But that did not happen in a second run, of a two-layer network on the same inputs "
        "from tiny weights. So this run may be outside the theory: start smaller, or lower `lr`."
    )
    return Judgement("inconclusive", reason)


def _too_few_on_lines(
    claim: Claim, trajectory: Trajectory, paths: NeuronPaths, placement: Placement, criteria: Criteria
) -> Judgement | None:
    neurons = placement.neurons
    n_on_claim = int(placement.on_claim.sum())
    if n_on_claim >= (1 - criteria.most_astray) * neurons.n_grown:
        return None
    how_many = f"Only {n_on_claim}" if n_on_claim else "None"
    reason = f"{how_many} of the {neurons.n_grown} grown neurons are within {criteria.on_line:g}° of the prediction."
    unsettled = np.mean(neurons.turning[neurons.grown] > criteria.settled)
    if claim.shares is not None and claim.shares.unlisted > criteria.most_astray:
        reason += (
            f" The prediction itself has {claim.shares.unlisted:.0%} of the neurons on lines too many and too rare to "
            "list, so no run can confirm it. `observed` has the lines that they formed."
        )
    elif unsettled > criteria.most_astray or not placement.decisive:
        reason += " " + shortfall(trajectory, paths, neurons, claim.gap, criteria)
    else:
        reason += " The others hardly move, so the list may lack their lines. `observed` has those that they formed."
    return Judgement("inconclusive", reason)


def _unproven_lines(claim: Claim, evidence: Attraction) -> Judgement | None:
    if len(evidence.repelling):
        reason = (
            f"No neuron found the predicted direction of {_named(evidence.repelling)}, and neurons set beside it left."
        )
        return Judgement("refuted", reason)
    if not len(evidence.untested):
        return None
    reason = f"No neuron settled on the predicted direction of {_named(evidence.untested)}"
    if len(evidence.to_probe):
        directions = claim.directions[evidence.to_probe]
        reason += ", and it was not tested in full with neurons set beside it."
        return Judgement("inconclusive", reason, wanted_probes=directions, probe_round=evidence.next_round)
    reason += ", and neurons set beside it neither clearly stayed nor clearly left. Try again with more neurons."
    return Judgement("inconclusive", reason)


def _missing_line(placement: Placement, criteria: Criteria) -> Judgement | None:
    """Withhold "confirmed" from a list that lacks a line, however few neurons the claim admits to missing."""
    group = largest_group(placement, placement.unclaimed, criteria)
    if group < max(criteria.smallest_group, criteria.missing_line * placement.neurons.n_grown):
        return None
    reason = f"{group} growing neurons lie together on a line that is not listed. Take that line from `observed`."
    return Judgement("inconclusive", reason)


def _too_little_approach(
    claim: Claim, trajectory: Trajectory, paths: NeuronPaths, placement: Placement, criteria: Criteria
) -> Judgement | None:
    if placement.decisive:
        return None
    return Judgement("inconclusive", shortfall(trajectory, paths, placement.neurons, claim.gap, criteria))


def _by_standard_run(
    claim: Claim, paths: NeuronPaths, placement: Placement, criteria: Criteria, agreement: str
) -> Judgement:
    """Ask last what a standard run shows. In any other, a weak line that the list lacks may get no neuron."""
    counts = count_neurons(claim, placement, criteria)
    by_shares = _by_shares if paths.setup.later_term is None else _by_shares_of_grown
    if paths.is_standard and counts.open <= criteria.most_astray * counts.total:
        return by_shares(claim, counts, criteria, agreement)
    if paths.second_run is None:
        reason = "The neurons lie on the prediction, but they are no fair sample of where all neurons go."
        return Judgement("inconclusive", reason, wants_second_run=True)
    second = place(claim, paths.second_run, criteria)
    objection = _refuted_by_strays(claim, second, criteria) or _missing_line(second, criteria)
    if objection:
        return replace(objection, reason=f"In a second run, made to count the shares: {objection.reason}")
    if claim.shares is not None:
        agreement += " The shares were counted in a second run, in which every neuron had time to grow."
    return by_shares(claim, count_neurons(claim, second, criteria), criteria, agreement)


def _by_shares_of_grown(claim: Claim, counts: Counts, criteria: Criteria, agreement: str) -> Judgement:
    """Leave out the neurons that die. What is left of a cancelled order can wake those, or stall others."""
    shares, trained_shares = claim.shares, counts.on_lines / counts.total
    if shares is not None:
        growing = float(shares.on_lines.sum() + shares.unlisted) or 1.0
        shares = replace(shares, on_lines=shares.on_lines / growing, unlisted=shares.unlisted / growing)
        agreement += " The part that does not grow is not tested."
    counts = replace(counts, total=int(counts.on_lines.sum()) + counts.elsewhere + counts.open)
    return replace(
        _by_shares(replace(claim, shares=shares), counts, criteria, agreement), trained_shares=trained_shares
    )


def _by_shares(claim: Claim, counts: Counts, criteria: Criteria, agreement: str) -> Judgement:
    trained_shares = counts.on_lines / counts.total
    if claim.shares is None:
        return Judgement("confirmed", agreement, trained_shares=trained_shares)
    mismatches = worst_mismatch(claim, claim.shares, counts, criteria), growing_mismatch(claim.shares, counts)
    mismatch = min(mismatches, key=lambda found: found.chance)
    if mismatch.chance < criteria.share_doubt:
        subject = "together they" if mismatch.line is None else f"line {mismatch.line + 1}"
        reason = (
            f"The lines are right, but {subject} took {mismatch.trained:.0%} of {counts.total} neurons where "
            f"{mismatch.claimed:.0%} were predicted. Chance gives such a difference with probability "
            f"{mismatch.chance:.1g}."
        )
        verdict: Verdict = "refuted" if mismatch.chance < criteria.share_refutation else "inconclusive"
        return Judgement(verdict, reason, trained_shares=trained_shares)
    if counts.open > criteria.most_astray * counts.total:
        reason = (
            f"The neurons that grew lie on the prediction, but {counts.open} of {counts.total} neurons had "
            "neither arrived nor died, so the shares could not be tested. Start smaller, or train longer."
        )
        return Judgement("inconclusive", reason, trained_shares=trained_shares)
    return Judgement("confirmed", agreement, trained_shares=trained_shares)


def _agreement(claim: Claim, setup: Setup, placement: Placement, evidence: Attraction) -> str:
    typical = np.median(placement.distance[placement.on_claim])
    reason = (
        f"{placement.on_claim.sum()} of the {placement.neurons.n_grown} neurons that grew lie on the "
        f"{counted(len(claim.lines), 'predicted line')}, typically within {max(typical, LEAST_ANGLE):.1g}°."
    )
    if len(evidence.probed):
        reason += f" None of them found {_named(evidence.probed)}, but neurons set beside it stayed."
    if claim.shares is None:
        reason += " No shares were claimed."
    tied = [] if claim.tied is None else np.flatnonzero(claim.tied.any(axis=0)).tolist()
    if claim.left_out or tied:
        always, at_times = (some_of([repr(setup.coordinates[k]) for k in part], 5) for part in (claim.left_out, tied))
        if at_times and len(claim.lines) > 1:
            at_times = f"on some lines {at_times}" if always else f"{at_times} on some lines"
        names = ", or ".join(filter(None, (always, at_times)))
        reason += (
            f" The theory does not say how {setup.optimizer.title} moves {names}, so that is not tested, and a line "
            "may split along it."
        )
    return reason


def _named(lines: Indices) -> str:
    """Name lines as the printed table numbers them, from 1."""
    return ("line " if len(lines) == 1 else "lines ") + some_of([str(k + 1) for k in lines], 5)
