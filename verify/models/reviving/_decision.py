"""Whether a revival pays. ``diagnose`` reports this decision, and ``revive_`` carries it out."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from condensation.core import Indices, progress
from condensation.verify.models.reviving._live_state import Saved
from condensation.verify.models.reviving._run_loss import HALF, Score, part_of
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import QUICK_PASSES, TRIAL_PASSES, Trial, rate_of, run_trial

NOTHING, REFIT = "change nothing", "refit the last layer"
# A refit may change the readout by so many times the size of the outputs. A large readout fits best, but can make the
# loss too steep to train on, so the trial decides between the two.
REACH, _LONG_REACH = 5.0, 25.0
_WORTH_LARGER = 0.25  # the larger one is a candidate only if it lowers the loss to this part
_MOST_SLOPES, _STEEPEST = 5, 8.0
_NO_WORSE = 1.1  # a steeper slope that loses less may be on its way to a frequency that none has reached yet
_MOST_TRIALS = 3
_LOWER_RATES = 10.0 ** -np.arange(1, 8)


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    weights: Saved
    loss: float  # on all samples
    score: Score
    slots: dict[str, Indices] = field(default_factory=dict)  # of its new neurons
    optimism: float = 1.0  # where no points are left out, the factor by which its refit gains by fitting its own
    slope: float = 0.0  # of its new neurons
    reach: float = REACH  # of its refit

    def fair(self, score: Score) -> Score:
        """Take back what a score owes to the refit's having seen the points that judge it."""
        return replace(score, value=score.value * self.optimism)

    @property
    def fair_score(self) -> Score:
        return self.fair(self.score)

    @property
    def fair_loss(self) -> float:
        return self.fair_score.value


def best_of(found: Iterable[Candidate]) -> Candidate:
    return min(found, key=lambda one: one.fair_loss)


@dataclass(frozen=True, eq=False)
class Decision:
    candidates: list[Candidate]  # the first changes nothing
    redundant: dict[str, Indices]
    trials: dict[str, Trial]
    chosen: Candidate | None  # the one that pays
    reached: Score  # by that one, in its trial or before it
    factor: float = 1.0  # of the optimiser's rate, at which it does

    @property
    def best(self) -> Candidate:
        """The change with the lowest loss, whatever the trial says."""
        return best_of(self.candidates[1:] or self.candidates)

    @property
    def best_refit(self) -> Candidate:
        """The best of those that keep the present neurons."""
        return best_of(one for one in self.candidates if not one.slots)

    @property
    def pays_at_own_rate(self) -> bool:
        return self.chosen is not None and self.factor == 1


def baseline(stuck: StuckModel, factor: float = 1.0) -> Score:
    """Return what a change has to beat: the loss now, or after training on, whichever is lower."""
    return min(stuck.first_score, stuck.carried_on().score, stuck.carried_on(factor).score)


def decide(stuck: StuckModel, rng: np.random.Generator) -> Decision:
    return judge(stuck, *candidates(stuck, rng))


def judge(
    stuck: StuckModel, found: list[Candidate], redundant: dict[str, Indices], most_trials: int = _MOST_TRIALS
) -> Decision:
    """Put candidates on trial with the optimiser that will follow."""
    on_trial = _trials(stuck, [one for one in found[1:] if one.fair_loss < stuck.first_score.value], most_trials)
    hopeful = list(on_trial)
    trials = {NOTHING: stuck.carried_on()} if hopeful else {}
    trials |= {one.name: trial for one, trial in on_trial.items()}

    def reached(one: Candidate) -> Score:
        # Without the run's optimiser, a trial that goes badly may only show that the usual rate does not suit.
        score = trials[one.name].score
        return min(score, one.score) if stuck.optimizer is None else score

    def pays(one: Candidate) -> bool:
        score = one.fair(reached(one))
        # Training on is scored on samples that it fits too. If it moves, a change need only keep up with it on those.
        keeps_up = score.beats(stuck.first_score) and score.value <= baseline(stuck).value
        is_lower = part_of(one.optimism * trials[one.name].loss, stuck.carried_on().loss) <= HALF
        return score.beats(baseline(stuck)) or (keeps_up and is_lower)

    paying = [one for one in hopeful if pays(one)]
    if paying:
        chosen = min(paying, key=lambda one: one.fair(reached(one)).value)
        return Decision(found, redundant, trials, chosen, reached(chosen))
    if hopeful and (factor := _rate_that_keeps(stuck, hopeful[0])):
        return Decision(found, redundant, trials, hopeful[0], hopeful[0].score, factor)
    return Decision(found, redundant, trials, None, stuck.first_score)


def _trials(stuck: StuckModel, waiting: list[Candidate], most: int) -> dict[Candidate, Trial]:
    """Begin with the lowest loss. Steep weights fit best but train badly, so go on to gentler ones while that helps."""
    waiting = sorted(waiting, key=lambda one: one.fair_loss)
    trials: dict[Candidate, Trial] = {}
    gentler = waiting
    while waiting and len(trials) < most:
        last = (gentler or waiting)[0]
        trials[last] = _trial_of(stuck, last)
        waiting = [one for one in waiting if one is not last]
        gentler = [one for one in waiting if (one.slope, one.reach) < (last.slope, last.reach)]
        if len(trials) > 1 and not (gentler and last is min(trials, key=lambda one: trials[one].score.value)):
            break
    return trials


def _trial_of(stuck: StuckModel, candidate: Candidate, factor: float = 1.0, passes: int = TRIAL_PASSES) -> Trial:
    candidate.weights.restore()
    return run_trial(stuck.run, stuck.follower(factor, is_changed=True), passes)


def _rate_that_keeps(stuck: StuckModel, candidate: Candidate) -> float | None:
    """Return the highest part of the optimiser's rate at which it does not undo a candidate's gain."""
    if rate_of(stuck.optimizer) is None or stuck.uses_lbfgs or not candidate.fair_score.beats(baseline(stuck)):
        return None
    for factor in map(float, _LOWER_RATES):
        if not candidate.fair(_trial_of(stuck, candidate, factor, QUICK_PASSES).score).beats(baseline(stuck)):
            continue
        reached = candidate.fair(_trial_of(stuck, candidate, factor).score)
        if reached.beats(baseline(stuck)):
            return factor if reached.beats(baseline(stuck, factor)) else None
    return None


def candidates(stuck: StuckModel, rng: np.random.Generator) -> tuple[list[Candidate], dict[str, Indices]]:
    """Return each candidate's weights, and the redundant neurons. The first candidate changes nothing."""
    found = [Candidate(NOTHING, stuck.start, stuck.first_loss, stuck.first_score)]
    if not stuck.readout.weights:
        return found, {}
    stuck.start.restore()
    found.append(_refitted(stuck, REFIT, {}))
    stuck.start.restore()
    redundant = stuck.free()
    if any(map(len, redundant.values())):
        found += _renewals(stuck, "new neurons", redundant, rng, 1.0, lambda _: True)
        # The neurons that stay may be of no use, and leave too few slots for the new ones to get through.
        partial = best_of(found[2:])
        to_beat = partial.fair_loss if partial.fair_score.beats(stuck.first_score) else math.inf
        everything = {name: np.arange(one.width) for name, one in stuck.renewable.items()}
        stuck.start.restore()
        found += _renewals(
            stuck, "all neurons new,", everything, rng, partial.slope, lambda one: one.fair_loss < to_beat
        )
    best = best_of(found[1:])
    best.weights.restore()
    larger = _refitted(stuck, f"{best.name}, with larger output weights", best.slots, _LONG_REACH)
    larger = replace(larger, slope=best.slope, reach=_LONG_REACH)
    return [*found, larger] if part_of(larger.fair_loss, best.fair_loss) < _WORTH_LARGER else found, redundant


def _renewals(
    stuck: StuckModel,
    name: str,
    slots: dict[str, Indices],
    rng: np.random.Generator,
    slope: float,
    is_promising: Callable[[Candidate], bool],
) -> list[Candidate]:
    """Try a slope, and then halve or double it for as long as the best is the least or the greatest that was tried."""
    start = stuck.saved()
    tried: dict[float, Candidate] = {}
    for _ in progress(_MOST_SLOPES, "trying new neurons", "try"):
        start.restore()
        stuck.redraw(slots, slope, rng)
        tried[slope] = replace(_refitted(stuck, f"{name} of slope {slope:g}", slots), slope=slope)
        best = min(tried, key=lambda slope: tried[slope].fair_loss)
        has_gained = tried[best].fair_score.beats(stuck.first_score)
        steepest_keeps_up = part_of(tried[max(tried)].fair_loss, tried[best].fair_loss) < _NO_WORSE
        if steepest_keeps_up and not has_gained:
            best = max(tried)
        if min(tried) < best < max(tried) or not is_promising(tried[best]):
            break
        slope = best / 2 if best == min(tried) else best * 2
        if slope > _STEEPEST:
            break
    return list(tried.values())


def _refitted(stuck: StuckModel, name: str, slots: dict[str, Indices], reach: float = REACH) -> Candidate:
    stuck.readout.refit(reach, may_restart=True)
    optimism = stuck.readout.optimism if stuck.loss.equation is not None else 1.0
    return Candidate(name, stuck.saved(), stuck.run.whole(), stuck.run.score(), slots, optimism)
