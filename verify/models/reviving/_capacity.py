"""What new neurons and a refit say of a model: whether it lacks rank, or only a fitted last layer."""

import contextlib
import math

import numpy as np

from condensation.core import CondensationError, counted, some_of
from condensation.verify.models.pruning import CannotCut, group_of, widen
from condensation.verify.models.reviving._decision import Decision, candidates, judge
from condensation.verify.models.reviving._diagnosis import FoundReason
from condensation.verify.models.reviving._inquiry import FAR_LOWER, USE_LBFGS, Inquiry, best_renewal
from condensation.verify.models.reviving._run_loss import Score, part_of
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import TRIAL_PASSES, lbfgs, run_trial
from condensation.verify.models.tracing import copy_of

_ROOM = 0.2  # the part of a layer's neurons that must be redundant for a revival to matter
_WIDER = 48  # neurons, to which a narrower layer without room is widened
_REACH = 30.0  # times the size of the outputs: about as far as long training moves a readout


def floor_of(stuck: StuckModel, decision: Decision) -> tuple[float, bool, float]:
    """Return the least loss that the present neurons allow, whether that is exact, and the reach of the readout."""
    readout, refit = stuck.readout, min((one for one in decision.candidates if not one.slots), key=lambda one: one.loss)
    refit.weights.restore()
    refitted_norm = readout.norm()
    stuck.start.restore()
    reach = max(_REACH * readout.output_size + readout.norm(), refitted_norm) + readout.norm()  # it holds that refit
    with stuck.run.on_all_samples():
        readout.refit(reach / readout.output_size)
    return min(stuck.run.whole(), refit.loss), readout.was_linear and not stuck.run.is_random, reach


def _with_room(inquiry: Inquiry) -> list[str]:
    redundant, renewable = inquiry.decision.redundant, inquiry.stuck.renewable
    return [name for name, slots in redundant.items() if len(slots) >= _ROOM * renewable[name].width]


def rank_or_readout(inquiry: Inquiry) -> list[FoundReason]:
    """Return what the decision that ``revive_`` would take says of the rank and the readout."""
    decision = inquiry.decision
    if decision.chosen is None:
        return []
    # Only the chosen candidate's loss is promised, since that is the one that ``revive_`` will take.
    chosen, settings = decision.chosen, inquiry.rate_for_revival
    promised = min(chosen.score, decision.reached)
    refit = decision.best_refit if chosen.slots else chosen
    refit_helps = refit.fair_score.beats(inquiry.baseline)
    refitted = min(refit.score.value, promised.value) if chosen is refit else refit.score.value
    evidence = f"The last layer is not fitted to its neurons. A refit reached {inquiry.reached(Score(refitted))}."
    which = ", which refits it" + (f", renews some neurons, and reached {promised.value:.3g}" if chosen.slots else "")
    readout = FoundReason("readout", evidence, inquiry.call_revive(which), settings)
    if not chosen.slots or (refit_helps and not chosen.fair(promised).beats(refit.score)):
        return [readout]
    layer, counts = _poorest_layer(inquiry)
    evidence = (
        f"{counts} New ones reached {inquiry.reached(promised)}, and a refit of the last layer alone "
        f"{refit.score.value:.3g}."
    )
    remedy = inquiry.call_revive(", which turns redundant neurons into new ones")
    rank = FoundReason("rank", evidence, remedy, settings | {"layer": layer})
    if not refit_helps:
        return [rank]
    refit_does_most = part_of(refit.fair_loss, inquiry.baseline.value, promised.value) < FAR_LOWER
    return [readout, rank] if refit_does_most else [rank, readout]


def revived_for_lbfgs(inquiry: Inquiry) -> tuple[FoundReason, Score] | None:
    """New neurons that the run's optimiser makes little of can be just what L-BFGS lacks."""
    stuck, decision = inquiry.stuck, inquiry.decision
    if stuck.uses_lbfgs or inquiry.renewal is None or stuck.run.is_random:
        return None
    with_lbfgs = stuck.followed_by(lbfgs(stuck.trained))
    found = judge(with_lbfgs, decision.candidates, decision.redundant, 2 if stuck.long_trial else 1)
    if found.chosen is None or not found.chosen.slots or not found.chosen.fair(found.reached).beats(inquiry.baseline):
        return None
    inquiry.tried[f"{found.chosen.name}, and L-BFGS"] = found.reached.value
    layer, counts = _poorest_layer(inquiry)
    evidence = (
        f"{counts} With new ones, L-BFGS reached {inquiry.reached(found.reached)}, and with the present ones only "
        f"{with_lbfgs.carried_on().score.value:.3g}."
    )
    remedy = f"{USE_LBFGS} First call `revive_`, with that optimiser."
    return FoundReason("rank", evidence, remedy, {"layer": layer}), found.reached


def _poorest_layer(inquiry: Inquiry) -> tuple[str, str]:
    """Return the layer with the lowest ε-rank among those with neurons to spare, and a sentence on it."""
    layer = min(_with_room(inquiry) or inquiry.stuck.renewable, key=inquiry.ranks.__getitem__)
    neurons = counted(inquiry.ranks[layer], "independent neuron")
    return layer, f"Layer {layer!r} has {neurons} of {inquiry.stuck.hidden[layer].width}."


def too_narrow(inquiry: Inquiry, to_beat: Score, rng: np.random.Generator) -> FoundReason | None:
    """Try more neurons in the layers that have few and none to spare, or else in all that have few."""
    stuck, roomy = inquiry.stuck, _with_room(inquiry)
    narrow = [name for name, one in stuck.renewable.items() if one.group and one.width < _WIDER]
    full = [name for name in narrow if name not in roomy]
    names = full or (narrow if to_beat is inquiry.baseline else [])
    found = _when_wider(stuck, names, rng) if names else None
    if found is None:
        if inquiry.renewal is None:
            inquiry.untested.setdefault("rank", "no layer has neurons to spare, and none was widened")
        return None
    score, loss = found
    wider = f"{_WIDER} neurons in {some_of([*map(repr, names)])}"
    inquiry.tried[f"{wider}, and L-BFGS"] = score.value
    inquiry.fresh_floor = float(np.fmin(inquiry.fresh_floor, max(loss, score.value)))
    # The copy also got new neurons and L-BFGS. Where those help by themselves, its width has to add much.
    adds_much = to_beat is inquiry.baseline or part_of(score.value, to_beat.value) <= FAR_LOWER
    if not (adds_much and score.beats(to_beat) and score.beats(inquiry.plain_lbfgs)):
        return None
    layer = min(names, key=inquiry.ranks.__getitem__)
    evidence = (
        f"Layer {layer!r} has only {counted(stuck.hidden[layer].width, 'neuron')}{', and none to spare' * bool(full)}. "
        f"A copy with {wider}, revived and trained by L-BFGS, reached {inquiry.reached(score)}."
    )
    remedy = "Make that layer wider." if len(names) == 1 else "Make those layers wider."
    then = "" if full else " As their neurons will again be alike, have `revive_` start them for L-BFGS."
    return FoundReason("rank", evidence, remedy + then, {"layer": layer})


def _when_wider(stuck: StuckModel, names: list[str], rng: np.random.Generator) -> tuple[Score, float] | None:
    """Widen these layers in a copy, give it new neurons, and run L-BFGS. Return its score and its whole loss."""
    stuck.start.restore()
    with contextlib.suppress(CannotCut, CondensationError):  # its code may expect the present widths
        twin = copy_of(stuck.model)
        traced = stuck.recipe.loss_of(twin).traced
        done: set[str] = set()
        for group in [group_of(traced.traces[name], name) for name in names]:
            if done.isdisjoint(group.members):
                widen(group, _WIDER)
                done.update(group.members)
        wide = StuckModel(twin, stuck.recipe, stuck.run.arithmetic, None)
        with wide.studied():
            best = best_renewal(candidates(wide, rng)[0])
            if best is None:
                return None
            best.weights.restore()
            passes = 2 * TRIAL_PASSES if stuck.long_trial else TRIAL_PASSES
            score = run_trial(wide.run, lbfgs(wide.trained, passes), passes).score
            stuck.run.n_passes += wide.run.n_passes
            if math.isfinite(score.value) and score.value < best.score.value:
                return best.fair(score), wide.run.whole()
            return best.fair_score, best.loss
    return None
