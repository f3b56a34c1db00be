"""Try one change after another on a stuck model, and keep as a finding each that really lowers the loss.

A fault that would explain the others is looked for first, so the findings come with the likeliest at their head.
"""

import functools
import math

import numpy as np
from torch.optim import LBFGS

from condensation.core import some_of
from condensation.verify.models.reviving._capacity import best_refit, rank_or_readout, revived_for_lbfgs, too_narrow
from condensation.verify.models.reviving._diagnosis import Finding
from condensation.verify.models.reviving._errors import Errors
from condensation.verify.models.reviving._inquiry import FAR_LOWER, USE_LBFGS, Inquiry
from condensation.verify.models.reviving._limits import out_of_range
from condensation.verify.models.reviving._outlook import Outlook
from condensation.verify.models.reviving._rates import FAR_TOO_LOW, rate_did_damage, rate_too_high, rate_too_low
from condensation.verify.models.reviving._run_loss import HALF, Score, part_of
from condensation.verify.models.reviving._scales import alike_inputs, input_scale, term_scale
from condensation.verify.models.reviving._stuck_model import unfrozen
from condensation.verify.models.reviving._trial import TRIAL_PASSES
from condensation.verify.models.reviving._wiring import broadcast, dead_layers, is_linear, unseen_weights

_FALLING = 0.5  # the logarithm of a fall, while the steps double, at which a run is not stuck


class Ladder:
    def __init__(self, inquiry: Inquiry, rng: np.random.Generator) -> None:
        self._inquiry, self._stuck, self._decision, self._rng = inquiry, inquiry.stuck, inquiry.decision, rng
        self._outlook, self._errors = Outlook(inquiry.stuck), Errors(inquiry)
        self.is_fitted = False
        self.without_cause = "", ""  # the explanation and the advice, if nothing is found

    def findings(self) -> list[Finding]:
        inquiry, stuck, errors = self._inquiry, self._stuck, self._errors
        drowned = term_scale(inquiry)
        self.is_fitted = drowned is None and inquiry.is_fitted(stuck.first_loss, inquiry.constant)
        if self.is_fitted:
            return self._not_stuck("The loss is under a thousandth of what a constant output gives.")
        faults = _found(broadcast(stuck), dead_layers(stuck), unseen_weights(stuck), out_of_range(stuck))
        if faults:
            return faults + rank_or_readout(inquiry)
        if errors.are_few_wrong_classes():
            return self._not_stuck("The model gives nearly every sample its right class.")
        if is_linear(stuck) and (linear := errors.of_linear_model()):
            return [linear]
        if scales := _found(input_scale(inquiry), drowned):
            return scales + rank_or_readout(inquiry)
        is_falling = self._outlook.expected_fall >= _FALLING and self._saddle is None
        if is_falling and (shape := errors.of_broadcast_targets()):
            return [shape]
        if is_falling and self._decision.chosen is None and errors.are_at_noise_level():
            return _found(errors.noise())
        if is_falling and part_of(stuck.carried_on().loss, inquiry.constant) <= HALF:
            return self._still_falling()
        found = self._in_training()
        return found or (self._still_falling() if is_falling else self._last_resorts())

    def _in_training(self) -> list[Finding]:
        """Return the reasons for which a model that is put together rightly does not get on."""
        inquiry = self._inquiry
        self._note_what_cannot_be_tried()
        revival = rank_or_readout(inquiry)
        too_high = rate_too_high(inquiry) if self._outlook.is_restless else None
        if too_high := too_high or rate_did_damage(inquiry):
            return [too_high, *revival]
        if alike := alike_inputs(inquiry):
            return [alike, *revival]
        too_low, higher = rate_too_low(inquiry) or (None, inquiry.baseline)
        if too_low and inquiry.rate and too_low.settings["lr"] / inquiry.rate > FAR_TOO_LOW / 2:
            is_refit_better = revival[:1] and best_refit(self._decision).fair_loss < higher.value
            if is_refit_better and revival[0].reason == "readout":
                return [*revival, too_low]
            return [too_low, *revival]
        if self._saddle:
            return [self._saddle, *revival]
        return _found(self._frozen(), *self._neurons_or_optimizer(revival), too_low)

    def _note_what_cannot_be_tried(self) -> None:
        stuck, untested = self._stuck, self._inquiry.untested
        if stuck.optimizer is None:
            untested["rate"] = "no `optimizer` was passed"
        if not stuck.renewable:
            untested["rank"] = "no layer can take new neurons"
        if not stuck.readout.weights:
            untested["rank"] = untested["readout"] = "no last layer can be refitted"

    def _neurons_or_optimizer(self, revival: list[Finding]) -> list[Finding]:
        """Put first whichever gets lowest: a revival, L-BFGS, both, or, if none gets far, more neurons."""
        inquiry = self._inquiry
        conditioning = self._conditioning(TRIAL_PASSES)
        found, lowest = _found(*revival, conditioning), inquiry.baseline
        if revival:
            best = self._decision.best
            lowest = min(best.fair(best.score), self._decision.reached, key=lambda one: one.value)
        is_revival_first = revival and not (conditioning and not lowest.beats(inquiry.plain_lbfgs))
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

    def _conditioning(self, passes: int) -> Finding | None:
        inquiry, stuck = self._inquiry, self._stuck
        if isinstance(stuck.optimizer, LBFGS) or not passes:
            return None
        score = inquiry.plain_lbfgs if passes == TRIAL_PASSES else inquiry.after_lbfgs(passes=passes)
        inquiry.tried["L-BFGS"] = score.value
        if not score.beats(inquiry.baseline):
            return None
        # Leaving samples out can by itself shake a run out of a local minimum, though seldom into a good fit.
        if stuck.run.fitted is not None and not self._is_far_lower(score):
            with stuck.run.on_all_samples():
                if not inquiry.after_lbfgs(passes=passes).beats(inquiry.baseline):
                    return None
        return Finding(
            "conditioning",
            f"From the same weights, in {passes} passes, L-BFGS reached {inquiry.reached(score)}.",
            USE_LBFGS,
        )

    def _last_resorts(self) -> list[Finding]:
        if found := self._errors.noise() or self._conditioning(self._stuck.long_trial):
            return [found]
        self.without_cause = (
            "The loss falls slowly or not at all, and no change that was tried lowered it by "
            f"much{self._inquiry.where}.",
            "It may be as low as this loss gets. If not, try L-BFGS in float64 for longer, or for an equation in time "
            "a shorter interval first.",
        )
        return []

    def _not_stuck(self, evidence: str, advice: str = "") -> list[Finding]:
        advice += "Check the error on held-out points."
        if self._decision.chosen is not None and self._decision.factor == 1:
            reached = self._inquiry.reached(self._decision.reached)
            advice += f" If you need less, `revive_` pays all the same: it reached {reached}."
        self.without_cause = f"Nothing looks stuck. {evidence}", advice
        return []

    def _still_falling(self) -> list[Finding]:
        losses = self._stuck.carried_on().losses
        doubt = "If your own loop does not get on, pass its `optimizer`. " if self._stuck.optimizer is None else ""
        return self._not_stuck(
            f"In {TRIAL_PASSES} more passes {self._inquiry.trainer} took the loss from {losses[0]:.3g} to "
            f"{losses[-1]:.3g}, and it was still falling.",
            f"Train on. {doubt}",
        )

    @functools.cached_property
    def _saddle(self) -> Finding | None:
        steps = self._outlook.steps_on_saddle(self._inquiry.constant)
        if steps is None or self._outlook.falls[1] * steps > HALF * math.log(2) * TRIAL_PASSES / 4:
            return None  # or it falls steadily, and is only slow
        wait = int(float(f"{math.ceil(steps):.2g}"))
        sooner = f" Or leave it now. {self._inquiry.call_revive()}" if self._decision.chosen else ""
        return Finding(
            "saddle",
            f"The loss is flat, but the run is on its way off a saddle: followed on full batches with "
            f"{self._inquiry.trainer}, it halves after about {wait:,} more steps.",
            f"Wait for about {wait:,} steps.{sooner}",
            {"wait": wait} | self._inquiry.rate_for_revival,
        )

    def _frozen(self) -> Finding | None:
        inquiry, model = self._inquiry, self._stuck.model
        frozen = {
            name: one for name, one in model.named_parameters() if one.is_floating_point() and not one.requires_grad
        }
        if not frozen:
            return None
        with unfrozen(list(frozen.values())):
            score = inquiry.after_lbfgs([one for one in model.parameters() if one.requires_grad])
        inquiry.tried["L-BFGS, with the frozen weights too"] = score.value
        if not (score.beats(inquiry.baseline) and score.beats(inquiry.plain_lbfgs)):
            inquiry.notes.append(f"Frozen weights were given no new neurons: {some_of([*frozen], 4)}.")
            return None
        evidence = f"{some_of([*frozen], 4)} are frozen. Training them too, L-BFGS reached {inquiry.reached(score)}."
        return Finding("no_gradient", evidence, "Unfreeze them, and make a new optimiser.")


def _found(*findings: Finding | None) -> list[Finding]:
    return [one for one in findings if one is not None]
