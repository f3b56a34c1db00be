"""Try one change after another on a stuck model, and keep as a finding each that really lowers the loss.

A fault that would explain the others is looked for first, so the findings come with the likeliest at their head.
"""

import functools
import math

import numpy as np

from condensation.core import some_of
from condensation.verify.models.reviving._capacity import rank_or_readout, revived_for_lbfgs, too_narrow
from condensation.verify.models.reviving._diagnosis import FoundReason
from condensation.verify.models.reviving._errors import Errors
from condensation.verify.models.reviving._inquiry import FAR_LOWER, USE_LBFGS, Inquiry
from condensation.verify.models.reviving._limits import out_of_range
from condensation.verify.models.reviving._prospects import Prospects
from condensation.verify.models.reviving._rates import (
    FAR_TOO_LOW,
    rate_did_damage,
    rate_has_run_out,
    rate_too_high,
    rate_too_low,
)
from condensation.verify.models.reviving._run_loss import HALF, LEARNT_NOTHING, Score, part_of
from condensation.verify.models.reviving._scales import alike_inputs, input_scale, term_scale
from condensation.verify.models.reviving._stuck_model import unfrozen
from condensation.verify.models.reviving._trial import TRIAL_PASSES
from condensation.verify.models.reviving._wiring import broadcast, cut_term, dead_layers, is_linear, unseen_weights

_FALLING = 0.5  # the logarithm of a fall, while the steps double, at which a run is not stuck
_FALLING_QUICKLY = 1.0


class Ladder:
    def __init__(self, inquiry: Inquiry, rng: np.random.Generator) -> None:
        self._inquiry, self._stuck, self._decision, self._rng = inquiry, inquiry.stuck, inquiry.decision, rng
        self._prospects, self._errors = Prospects(inquiry.stuck), Errors(inquiry)
        self.is_fitted = False
        self.without_cause = "", ""  # the explanation and the advice, if nothing is found

    def findings(self) -> list[FoundReason]:
        """A run is first cleared if it has nothing left to learn, and later if it is still learning."""
        inquiry, stuck = self._inquiry, self._stuck
        drowned = term_scale(inquiry)
        self.is_fitted = drowned is None and inquiry.is_fitted(stuck.first_loss, inquiry.constant)
        if self.is_fitted:
            return self._not_stuck("The loss is under a thousandth of what a constant output gives.")
        if faults := self._in_the_code():
            return faults + rank_or_readout(inquiry)
        if self._errors.are_few_wrong_classes():
            return self._not_stuck("The model gives nearly every sample its right class.")
        if found := self._against_the_data(drowned):
            return found
        if self._prospects.expected_fall < _FALLING or self._saddle:
            return self._in_training() or self._last_resorts()
        if self._decision.chosen is None and self._errors.are_at_noise_level():
            return _found(self._errors.noise())
        return ([] if self._is_learning() else self._in_training()) or self._still_falling()

    def _in_the_code(self) -> list[FoundReason]:
        inquiry, stuck = self._inquiry, self._stuck
        dead = cut_term(stuck) or dead_layers(stuck)
        causes = (input_scale(inquiry), rate_did_damage(inquiry)) if dead else ()  # which kill neurons
        return _found(broadcast(stuck), dead, unseen_weights(stuck), out_of_range(stuck), *causes)

    def _against_the_data(self, drowned: FoundReason | None) -> list[FoundReason]:
        """Return the ways in which the model or the loss does not suit the data."""
        if is_linear(self._stuck) and (linear := self._errors.of_linear_model()):
            return [linear]
        if scales := _found(input_scale(self._inquiry), drowned):
            return scales + rank_or_readout(self._inquiry)
        return _found(self._errors.of_broadcast_targets())

    def _is_learning(self) -> bool:
        """Tell whether a falling loss gets well below a constant's. A run that has begun is given longer for that."""
        stuck, constant = self._stuck, self._inquiry.constant
        if part_of(stuck.carried_on().loss, constant) <= HALF:
            return True
        has_begun = stuck.optimizer is not None or part_of(stuck.first_loss, constant) < LEARNT_NOTHING
        if not (has_begun and self._prospects.expected_fall >= _FALLING_QUICKLY):
            return False
        return part_of(stuck.carried_on(1.0, stuck.long_trial or TRIAL_PASSES).loss, constant) <= HALF

    def _in_training(self) -> list[FoundReason]:
        """Return the reasons for which a model that is put together rightly does not get on."""
        inquiry = self._inquiry
        self._note_what_cannot_be_tried()
        revival = rank_or_readout(inquiry)
        too_high = rate_too_high(inquiry) if self._prospects.is_restless else None
        if rate := too_high or rate_has_run_out(inquiry) or rate_did_damage(inquiry):
            return [rate, *revival]
        if alike := alike_inputs(inquiry):
            return [alike, *revival]
        too_low, higher = rate_too_low(inquiry) or (None, inquiry.baseline)
        if too_low and inquiry.rate and too_low.settings["lr"] / inquiry.rate > FAR_TOO_LOW / 2:
            if revival and revival[0].reason == "readout" and self._decision.best_refit.fair_score < higher:
                return [*revival, too_low]
            return [too_low, *revival]
        if self._saddle:
            # Without the run's optimiser, the wait is only that of the usual one.
            return [self._saddle, *revival] if self._stuck.optimizer else [*revival, self._saddle]
        return _found(self._frozen(), *self._neurons_or_optimizer(revival), too_low)

    def _note_what_cannot_be_tried(self) -> None:
        stuck, untested = self._stuck, self._inquiry.untested
        if stuck.optimizer is None:
            untested["rate"] = "no `optimizer` was passed"
        elif not self._inquiry.rate and not stuck.uses_lbfgs:
            untested["rate"] = "the optimiser's is 0, or it has none"
        if stuck.run.is_random:
            untested["conditioning"] = "L-BFGS needs a loss without dropout or random points"
        if not stuck.loss.has_targets and any(layer.neurons.is_nonlinear for layer in stuck.readout.layers):
            untested["out_of_range"] = "the model ends in an activation, and there are no targets to hold its range to"
        if not stuck.renewable:
            untested["rank"] = "no layer can take new neurons"
        if not stuck.readout.weights:
            untested["rank"] = untested["readout"] = "no last layer can be refitted"

    def _neurons_or_optimizer(self, revival: list[FoundReason]) -> list[FoundReason]:
        """Put first whichever gets lowest: a revival, L-BFGS, both, or, if none gets far, more neurons."""
        inquiry = self._inquiry
        conditioning = self._conditioning(TRIAL_PASSES)
        found, lowest = _found(*revival, conditioning), inquiry.baseline
        if revival:
            lowest = min(self._decision.best.fair_score, self._decision.reached)
        is_revival_first = revival and (conditioning is None or lowest.beats(inquiry.plain_lbfgs))
        if conditioning and not is_revival_first:
            found, lowest = [conditioning, *revival], inquiry.plain_lbfgs
        both = None if is_revival_first and self._is_far_lower(lowest) else revived_for_lbfgs(inquiry)
        if both and both[1].beats(lowest):
            found, lowest = [both[0], *(one for one in found if one.reason != "rank")], both[1]
        if not self._is_far_lower(lowest) and (narrow := too_narrow(inquiry, lowest, self._rng)):
            found = [narrow, *(one for one in found if one.reason != "rank")]
        return found

    def _is_far_lower(self, score: Score) -> bool:
        return part_of(score.value, self._inquiry.baseline.value) <= FAR_LOWER

    def _conditioning(self, passes: int) -> FoundReason | None:
        inquiry, stuck = self._inquiry, self._stuck
        if stuck.uses_lbfgs or stuck.run.is_random or not passes:
            return None
        score = inquiry.plain_lbfgs if passes == TRIAL_PASSES else inquiry.after_lbfgs(passes=passes)
        if not inquiry.gains("L-BFGS", score):
            return None
        # Leaving samples out can by itself shake a run out of a local minimum, though seldom into a good fit.
        if stuck.run.fitted is not None and not self._is_far_lower(score):
            with stuck.run.on_all_samples():
                if not inquiry.after_lbfgs(passes=passes).beats(inquiry.baseline):
                    return None
        return FoundReason(
            "conditioning",
            f"From the same weights, in {passes} passes, L-BFGS reached {inquiry.reached(score)}.",
            USE_LBFGS,
        )

    def _last_resorts(self) -> list[FoundReason]:
        if found := self._errors.noise() or self._conditioning(self._stuck.long_trial):
            return [found]
        stuck = self._stuck
        explanation = "The loss falls slowly or not at all, and no change that was tried lowered it by much."
        advice = "It may be as low as this loss gets, or the trials were too short: try L-BFGS in float64 for longer."
        if part_of(stuck.first_loss, self._inquiry.constant) > LEARNT_NOTHING:
            explanation = f"The model has learnt hardly more than a constant, and no reason was found. {explanation}"
            advice = "Check the loss and the data, or start again with a wider model."
        if not stuck.loss.has_targets:
            advice += " For an equation in time, try a shorter interval first."
        self.without_cause = explanation, advice
        return []

    def _not_stuck(self, evidence: str, advice: str = "") -> list[FoundReason]:
        advice += "Check the error on held-out points."
        if self._decision.pays_at_own_rate:
            reached = self._inquiry.reached(self._decision.reached)
            advice += f" If you need a lower loss, call `revive_`: it reached {reached}."
        self.without_cause = f"Nothing looks stuck. {evidence}", advice
        return []

    def _still_falling(self) -> list[FoundReason]:
        losses = self._stuck.carried_on().losses
        doubt = "If your own loop does not get on, pass its `optimizer`. " if self._stuck.optimizer is None else ""
        return self._not_stuck(
            f"In {TRIAL_PASSES} more passes {self._inquiry.trainer} took the loss from {losses[0]:.3g} to "
            f"{losses[-1]:.3g}, and it was still falling.",
            f"Train on. {doubt}",
        )

    @functools.cached_property
    def _saddle(self) -> FoundReason | None:
        steps = self._prospects.steps_on_saddle(self._inquiry.constant)
        if steps is None:
            return None
        wait = int(float(f"{math.ceil(steps):.2g}"))
        sooner = f" Or leave it now. {self._inquiry.call_revive()}" if self._decision.chosen else ""
        return FoundReason(
            "saddle",
            f"The loss is flat, but the run is on its way off a saddle: followed on full batches with "
            f"{self._inquiry.trainer}, it halves after about {wait:,} more steps.",
            f"Wait for about {wait:,} steps.{sooner}",
            {"wait_steps": wait} | self._inquiry.rate_for_revival,
        )

    def _frozen(self) -> FoundReason | None:
        inquiry, model = self._inquiry, self._stuck.model
        frozen = {
            name: one for name, one in model.named_parameters() if one.is_floating_point() and not one.requires_grad
        }
        if not frozen:
            return None
        with unfrozen(list(frozen.values())):
            score = inquiry.after_lbfgs([one for one in model.parameters() if one.requires_grad])
        if not (inquiry.gains("L-BFGS, with the frozen weights too", score) and score.beats(inquiry.plain_lbfgs)):
            inquiry.notes.append(f"Frozen weights were given no new neurons: {some_of([*frozen])}.")
            return None
        evidence = f"{some_of([*frozen])} are frozen. Training them too, L-BFGS reached {inquiry.reached(score)}."
        return FoundReason("no_gradient", evidence, "Unfreeze them, and make a new optimiser.")


def _found(*findings: FoundReason | None) -> list[FoundReason]:
    return [one for one in findings if one is not None]
