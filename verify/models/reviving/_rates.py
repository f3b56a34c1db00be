"""Short runs at other rates than the optimiser's own."""

import math

import numpy as np

from condensation.core import random_state_kept
from condensation.verify.models.reviving._diagnosis import FoundReason
from condensation.verify.models.reviving._inquiry import Inquiry
from condensation.verify.models.reviving._run_loss import Score
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import QUICK_PASSES, TRIAL_PASSES, Trial, rate_of, run_trial
from condensation.verify.models.tracing import device_of

FAR_TOO_LOW = 100.0  # a rate could be so many times higher
_LOWER_RATES = (0.1, 0.01)
_LEAST_USEFUL_RATE, _N_HIGHER_RATES = 1e-6, 7


def _at_rate(inquiry: Inquiry, factor: float) -> Score:
    assert inquiry.rate is not None
    score = inquiry.stuck.carried_on(factor).score
    inquiry.tried[f"train on at a rate of {inquiry.rate * factor:.2g}"] = score.value
    return score


def _is_thrown_off(trial: Trial) -> bool:
    """Whether the loss ends higher than it began, or doubles on the way."""
    first = trial.losses[0]
    return trial.diverged or trial.losses[-1] > first or trial.losses.max() - first > abs(first)


def rate_too_high(inquiry: Inquiry) -> FoundReason | None:
    """For a loss that jumps about. A lower rate has to beat where that usually is, and also where it is now."""
    trial, decision = inquiry.stuck.carried_on(), inquiry.decision
    if inquiry.rate is None:
        return None
    thrown = f"At a rate of {inquiry.rate:.2g} the loss jumps about."
    usual = Score(float(np.median(trial.losses)))
    for factor in _LOWER_RATES:
        score = _at_rate(inquiry, factor)
        if (score.beats(trial.score) or score.beats(usual)) and score.value < inquiry.baseline.value:
            rate = inquiry.rate * factor
            evidence = f"{thrown} At {rate:.2g} it fell to {inquiry.reached(score)}."
            return FoundReason("rate", evidence, f"Lower the rate to {rate:.2g}.", {"lr": rate})
    if decision.chosen is None or decision.factor == 1:
        inquiry.notes.append(f"{thrown} It went up to {np.nanmax(trial.losses):.3g}, but a lower rate gained little.")
        return None
    evidence = f"{thrown} It also undoes a revival, which reached {inquiry.reached(decision.chosen.score)}."
    return FoundReason("rate", evidence, inquiry.call_revive(), inquiry.rate_for_revival)


def rate_did_damage(inquiry: Inquiry) -> FoundReason | None:
    """A rate can kill or saturate the neurons, and leave a loss that is calm. Only a new start still shows that."""
    stuck = inquiry.stuck
    if inquiry.rate is None or stuck.uses_lbfgs:
        return None
    if not _is_thrown_off(_from_new_start(stuck, 1.0, QUICK_PASSES)):
        return None
    factor = next((one for one in _LOWER_RATES if not _is_thrown_off(_from_new_start(stuck, one, QUICK_PASSES))), None)
    factor = factor or _LOWER_RATES[-1]
    own, lower = (_from_new_start(stuck, one, TRIAL_PASSES).score for one in (1.0, factor))
    if not lower.beats(own):
        return None
    reached = inquiry.given_longer(lower, lambda passes: _from_new_start(stuck, factor, passes).score)
    rate = inquiry.rate * factor
    if not inquiry.gains(f"start again at a rate of {rate:.2g}", reached):
        return None
    evidence = (
        f"A rate of {inquiry.rate:.2g} throws off even a new start, and has probably done so to this run. From torch's "
        f"default start, a rate of {rate:.2g} reached {inquiry.reached(reached)}."
    )
    return FoundReason("rate", evidence, f"Start again, at a rate of {rate:.2g}.", {"lr": rate})


def _from_new_start(stuck: StuckModel, factor: float, passes: int) -> Trial:
    stuck.start.restore()
    with random_state_kept(device_of(stuck.model)):
        for part in stuck.model.modules():
            if hasattr(part, "reset_parameters") and all(one.requires_grad for one in part.parameters()):
                part.reset_parameters()  # type: ignore[operator]
    optimizer = stuck.follower(factor)
    optimizer.state.clear()
    return run_trial(stuck.run, optimizer, passes)


def rate_has_run_out(inquiry: Inquiry) -> FoundReason | None:
    """A schedule may have taken the rate to nothing. Torch's leave the first one in the optimiser."""
    stuck = inquiry.stuck
    group = stuck.optimizer.param_groups[0] if stuck.optimizer else {}
    now, first = float(group.get("lr") or 0), float(group.get("initial_lr", 0))
    if first <= FAR_TOO_LOW * now:
        return None
    stuck.start.restore()
    optimizer = stuck.follower()
    for own in optimizer.param_groups:
        own["lr"] = own.get("initial_lr", own["lr"])
    short = run_trial(stuck.run, optimizer).score
    score = inquiry.given_longer(short, lambda passes: run_trial(stuck.run, optimizer, passes).score)
    if not inquiry.gains(f"train on at a rate of {first:.2g}", score):
        return None
    evidence = f"A schedule has taken the rate to {now:.2g}. At its first, training reached {inquiry.reached(score)}."
    return FoundReason("rate", evidence, f"Raise the rate to {first:.2g}, and let it fall more slowly.", {"lr": first})


def rate_too_low(inquiry: Inquiry) -> tuple[FoundReason, Score] | None:
    """Return the finding, and what the higher rate reached."""
    if inquiry.rate is None or inquiry.stuck.uses_lbfgs:
        return None
    most = _headroom(inquiry.stuck)
    for factor in (most, most / 10):
        if factor > 1 and (score := _at_rate(inquiry, factor)).beats(inquiry.baseline):
            rate = inquiry.rate * factor
            evidence = (
                f"At a rate of {rate:.2g}, and not {inquiry.rate:.2g}, training reached {inquiry.reached(score)}."
            )
            return FoundReason("rate", evidence, f"Raise the rate to {rate:.2g}.", {"lr": rate}), score
    return None


def _headroom(stuck: StuckModel) -> float:
    """Return by what factor the rate can be raised before the loss stops falling. It goes up tenfold in stages."""
    stuck.start.restore()
    found = 1.0
    rate = rate_of(stuck.optimizer) or 1.0
    least = max(1, math.ceil(math.log10(_LEAST_USEFUL_RATE / rate)))
    for factor in (10.0**power for power in range(least, least + _N_HIGHER_RATES)):
        if _is_thrown_off(run_trial(stuck.run, stuck.follower(factor), QUICK_PASSES)):
            break
        found = factor
    return found
