"""Try one change after another on a stuck model, and keep as a finding each that really lowers the loss.

A fault that would explain the others is looked for first, so the findings come with the likeliest at their head.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np
from torch.optim import LBFGS

from condensation.core import some_of
from condensation.verify.models.reviving._capacity import WIDER, best_renewal, narrow_layers, when_wider, with_room
from condensation.verify.models.reviving._decision import Decision, baseline
from condensation.verify.models.reviving._diagnosis import Finding, Reason
from condensation.verify.models.reviving._limits import out_of_range, shared_with_neighbours
from condensation.verify.models.reviving._outlook import Outlook
from condensation.verify.models.reviving._run_loss import FITTED, HALF, Score, part_of
from condensation.verify.models.reviving._settings import (
    InputScales,
    after_lbfgs,
    headroom,
    term_responses,
    terms_multiplied,
)
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import TRIAL_PASSES, USUAL_RATE, rate_of
from condensation.verify.models.reviving._wiring import broadcast, dead_layers, is_linear, unseen_weights

_FALLING = 0.5  # the logarithm of a fall, while the steps double, at which a run is not stuck
_FAR_LOWER = 0.1  # of a loss
_LARGE_INPUT, _SMALL_INPUT = 20.0, 0.03  # usual starts and rates are made for inputs near 1
_UNEVEN_TERMS = 30.0  # times as much as another, one term responds to the weights
_FAR_TOO_LOW = 100.0  # a rate could be so many times higher
_MOSTLY_NOISE = 0.3  # a correlation between neighbours' errors
_SURE = 3.0  # standard errors
_CONSTANT = 1e-3  # of the targets' variance: outputs that are so near to their mean have learnt nothing else
_ROUNDING = 1e-12  # of the loss with outputs of 0


class Ladder:
    def __init__(self, stuck: StuckModel, decision: Decision, ranks: dict[str, int], rng: np.random.Generator) -> None:
        self._stuck, self._decision, self._ranks, self._rng = stuck, decision, ranks, rng
        self._outlook = Outlook(stuck)
        self._baseline = baseline(stuck)
        self._constant = stuck.constant_loss()
        self._rate = rate_of(stuck.optimizer)
        self._renewal = best_renewal(decision.candidates)
        self._where = " on samples left out of the fit" if stuck.run.fitted is not None else ""
        trainer = f"Adam at {USUAL_RATE:g}" if stuck.optimizer is None else "your optimiser"
        self._trainer = trainer
        self.tried = {one.name: one.score.value for one in decision.candidates}
        self.tried[f"train on with {trainer}"] = stuck.carried_on().score.value
        self.untested: dict[Reason, str] = {}
        self.notes: list[str] = []
        self.fresh_floor = math.nan if self._renewal is None else max(self._renewal.loss, self._renewal.score.value)
        self.layer: str | None = None
        self.without_cause = "", ""  # the explanation and the advice, if nothing is found

    def _reached(self, score: Score) -> str:
        return f"{score.value:.3g}{self._where}, against {self._baseline.value:.3g} without"

    def findings(self) -> list[Finding]:
        stuck = self._stuck
        drowned = self._term_scale()
        self.is_fitted = drowned is None and self._is_fitted(stuck.first_loss, self._constant)
        if self.is_fitted:
            return self._not_stuck("The loss is under a thousandth of what a constant output gives.")
        faults = _found(broadcast(stuck), dead_layers(stuck), unseen_weights(stuck), out_of_range(stuck))
        if faults:
            return faults + self._revival()
        if is_linear(stuck) and (linear := self._linear()):
            return [linear]
        scales = _found(self._input_scale(), drowned)
        saddle = None if scales else self._saddle()
        if not (scales or saddle) and self._outlook.expected_fall >= _FALLING:
            return _found(self._broadcast_targets()) or self._still_falling()
        too_high = self._rate_too_high()
        far_too_low, too_low = (None, None) if too_high or saddle else self._rate_too_low()
        found = scales + _found(too_high, saddle, far_too_low)
        if found:
            return found + self._revival()
        found = _found(self._frozen()) + self._revival_or_optimizer() + _found(too_low)
        return found or _found(self._noise()) or self._nothing_helps()

    def _is_fitted(self, loss: float, constant: float) -> bool:
        stuck = self._stuck
        if stuck.loss.objective is not None and loss < 0:  # an energy is not 0 at its best
            return False
        stuck.readout.make_constant(0.0)
        at_zero = stuck.run.whole()
        stuck.start.restore()
        return loss <= max(FITTED * constant, _ROUNDING * at_zero)

    def _not_stuck(self, evidence: str) -> list[Finding]:
        advice = "Check the error on held-out points."
        if self._decision.chosen is not None and self._decision.factor == 1:
            reached = self._reached(self._decision.chosen.score)
            advice += f" If you need less, `revive_` pays all the same: it reached {reached}."
        self.without_cause = f"Nothing looks stuck. {evidence}", advice
        return []

    def _still_falling(self) -> list[Finding]:
        stuck = self._stuck
        losses = stuck.carried_on().losses
        self._not_stuck(
            f"In {TRIAL_PASSES} more passes {self._trainer} took the loss from {losses[0]:.3g} to {losses[-1]:.3g}, "
            "and it was still falling."
        )
        doubt = " If your own loop does not get on, pass its `optimizer`." if stuck.optimizer is None else ""
        self.without_cause = self.without_cause[0], f"Train on.{doubt} {self.without_cause[1]}"
        return []

    def _nothing_helps(self) -> list[Finding]:
        self.without_cause = (
            f"The loss falls slowly or not at all, and no change that was tried lowered it by much{self._where}.",
            "It may be as low as this loss gets. If not, try L-BFGS in float64 for longer, or for an equation in time "
            "a shorter interval first.",
        )
        return []

    def _linear(self) -> Finding | None:
        """A linear model is right for some data. Its errors are then noise, or the readout can remove them."""
        refit, shared = self._decision.candidates[1:2], self._shared
        is_noise = shared is not None and shared[0] < _SURE * shared[1]
        if is_noise or any(one.loss <= FITTED * self._constant for one in refit):
            return None
        pattern = f" The errors are no noise: neighbours' have a correlation of {shared[0]:.2f}." if shared else ""
        return Finding(
            "linear",
            f"No activation lies between the model's layers, so together they are one linear map.{pattern}",
            "Put an activation, such as `nn.Tanh()`, after each hidden layer.",
        )

    @functools.cached_property
    def _shared(self) -> tuple[float, float] | None:
        return shared_with_neighbours(self._stuck)

    def _noise(self) -> Finding | None:
        if self._shared is None:
            if self._stuck.loss.has_targets:
                self.untested["noise"] = "the samples are too few, or are not rows of numbers"
            return None
        if self._shared[0] > max(_MOSTLY_NOISE, self._shared[1]):
            return None
        return Finding(
            "noise",
            f"No change lowered the loss by much{self._where}, and a sample's error says little of its neighbours' "
            f"(a correlation of {self._shared[0]:.2f}). What is left is noise in the targets, or finer than the samples.",
            "Stop here, or get more or cleaner data.",
        )

    def _broadcast_targets(self) -> Finding | None:
        """We match the shapes of outputs and targets. A loop that does not is fitted best by the targets' mean."""
        stuck, loss = self._stuck, self._stuck.loss
        if not (loss.has_targets and loss.is_sum_of_squares and loss.targets.y.shape[1] == 1):
            return None
        stuck.start.restore()
        batch, y = loss.batches[0], loss.targets.y
        shapes = {getattr(one, "shape", None) for one in (batch.fresh(stuck.model).call(stuck.model), batch.target)}
        n = len(batch)
        if shapes != {(n, 1), (n,)} or (loss.output() - y.mean()).square().mean() > _CONSTANT * y.var():
            return None
        return Finding(
            "shape",
            f"The model gives the targets' mean everywhere, though it learns at once here. Its outputs and the targets "
            f"have the shapes ({n}, 1) and ({n},), which your own loop may broadcast to ({n}, {n}).",
            "Give both the same shape there, as with `[:, None]`.",
        )

    @functools.cached_property
    def _after_lbfgs(self) -> Score:
        score = after_lbfgs(self._stuck)
        self.tried["L-BFGS"] = score.value
        return score

    def _input_scale(self) -> Finding | None:
        scales = InputScales(self._stuck)
        if not len(scales.sizes) or (scales.sizes.max() < _LARGE_INPUT and scales.spreads.min() > _SMALL_INPUT):
            return None
        with scales.standardised():
            score = after_lbfgs(self._stuck)
        self.tried["L-BFGS on standardised inputs"] = score.value
        how = "On standardised inputs, L-BFGS"
        # Among usual inputs, one that hardly varies may simply not matter. It has to be shown that it does.
        is_plain = scales.sizes.max() >= _LARGE_INPUT or scales.spreads.max() <= _SMALL_INPUT
        if is_plain and self._renewal is not None and not score.beats(self._baseline):
            score, how = self._renewal.score, "New neurons that were scaled to the inputs"
        if not (score.beats(self._baseline) and (is_plain or score.beats(self._after_lbfgs))):
            return None
        return Finding(
            "input_scale",
            f"The inputs have sizes up to {scales.sizes.max():.2g} and spreads down to {scales.spreads.min():.2g}, "
            f"where starts and rates are made for 1. {how} reached {self._reached(score)}.",
            "Standardise each input to a mean of 0 and a spread of 1, and start again.",
        )

    def _term_scale(self) -> Finding | None:
        stuck = self._stuck
        responses = np.array(term_responses(stuck) if stuck.loss.equation is not None else [0.0])
        responds = np.isfinite(responses) & (responses > 0)
        is_weak = responds & (responses * _UNEVEN_TERMS < responses[responds].max(initial=0))
        if not is_weak.any():
            return None
        middle = np.exp(np.log(responses[responds]).mean())
        factors = tuple(
            float(f"{middle / one:.0e}") if own else 1.0 for one, own in zip(responses, responds, strict=True)
        )
        with terms_multiplied(stuck, factors):
            squares = np.array([term.detach().double().square().mean().item() for term in stuck.loss.terms()])
            if squares[is_weak].sum() < HALF * squares.sum() or self._is_fitted(squares.sum(), stuck.constant_loss()):
                return None
            score = after_lbfgs(stuck)
        if not score.beats(Score(float(squares.sum()))):
            return None
        weak = int(np.argmax(squares * is_weak))
        return Finding(
            "term_scale",
            f"Term {weak + 1} of the residual is neglected: term {np.argmax(responses * responds) + 1} responds to the "
            f"weights {responses[responds].max() / responses[weak]:,.0f} times as strongly. With the terms evened out, "
            f"L-BFGS took their loss from {squares.sum():.3g} to {score.value:.3g}.",
            f"Multiply the terms by {some_of([f'{one:g}' for one in factors], len(factors))}, which weights their mean "
            "squares by the squares of these. Then train on with a new optimiser, and diagnose again.",
            {"term_factors": factors},
        )

    def _saddle(self) -> Finding | None:
        steps = self._outlook.steps_on_saddle(self._constant)
        if steps is None or self._outlook.falls[1] * steps > HALF * math.log(2) * TRIAL_PASSES / 4:
            return None  # or it falls steadily, and is only slow
        wait = int(float(f"{math.ceil(steps):.2g}"))
        sooner = " Or call `revive_`, to leave it now." if self._decision.chosen and self._decision.factor == 1 else ""
        return Finding(
            "saddle",
            f"The loss is flat, but the run is on its way off a saddle: followed on full batches with {self._trainer}, "
            f"it halves after about {wait:,} more steps.",
            f"Wait for about {wait:,} steps.{sooner}",
            {"wait": wait},
        )

    def _at_rate(self, factor: float) -> Score:
        assert self._rate is not None
        score = self._stuck.carried_on(factor).score
        self.tried[f"train on at a rate of {self._rate * factor:.2g}"] = score.value
        return score

    def _rate_too_high(self) -> Finding | None:
        stuck, decision = self._stuck, self._decision
        if stuck.optimizer is None:
            self.untested["rate"] = "no `optimizer` was passed"
        if self._rate is None or not self._outlook.is_restless:
            return None
        thrown = f"At a rate of {self._rate:.2g} the loss jumps about."
        for factor in (0.1, 0.01):
            if (score := self._at_rate(factor)).beats(stuck.carried_on().score) and score.value < self._baseline.value:
                rate = self._rate * factor
                evidence = f"{thrown} At {rate:.2g} it fell to {self._reached(score)}."
                return Finding("rate", evidence, f"Lower the rate to {rate:.2g}.", {"lr": rate})
        if decision.chosen is None or decision.factor == 1:
            return None
        evidence = f"{thrown} It also undoes a revival, which reached {self._reached(decision.chosen.score)}."
        return Finding("rate", evidence, self._call_revive(""), {"lr": self._rate * decision.factor})

    def _rate_too_low(self) -> tuple[Finding | None, Finding | None]:
        """Return the finding first if the rate is far too low, and otherwise second."""
        if self._rate is None or isinstance(self._stuck.optimizer, LBFGS):
            return None, None
        most = headroom(self._stuck)
        factor = next((one for one in (most, most / 10) if one > 1 and self._at_rate(one).beats(self._baseline)), None)
        if factor is None:
            return None, None
        rate = self._rate * factor
        evidence = f"At a rate of {rate:.2g}, and not {self._rate:.2g}, training reached {self._reached(self._at_rate(factor))}."
        finding = Finding("rate", evidence, f"Raise the rate to {rate:.2g}.", {"lr": rate})
        return (finding, None) if factor >= _FAR_TOO_LOW else (None, finding)

    def _frozen(self) -> Finding | None:
        model = self._stuck.model
        frozen = {
            name: one for name, one in model.named_parameters() if one.is_floating_point() and not one.requires_grad
        }
        if not frozen:
            return None
        with unfrozen(list(frozen.values())):
            score = after_lbfgs(self._stuck, [one for one in model.parameters() if one.requires_grad])
        self.tried["L-BFGS, with the frozen weights too"] = score.value
        if not (score.beats(self._baseline) and score.beats(self._after_lbfgs)):
            self.notes.append(f"Frozen weights were given no new neurons: {some_of(frozen, 4)}.")
            return None
        evidence = f"{some_of(frozen, 4)} are frozen. Training them too, L-BFGS reached {self._reached(score)}."
        return Finding("no_gradient", evidence, "Unfreeze them, and make a new optimiser.")

    def _call_revive(self, what: str) -> str:
        if self._rate is None or self._decision.factor == 1:
            return f"Call `revive_`{what}."
        return f"Lower the rate to {self._rate * self._decision.factor:.2g}, and then call `revive_`{what}."

    def _revival(self) -> list[Finding]:
        """Return what the decision that ``revive_`` would take says of the rank and the readout."""
        decision, renewal = self._decision, self._renewal
        if renewal is None and not self._stuck.renewable:
            self.untested["rank"] = "no layer can take new neurons"
        if not self._stuck.readout.weights:
            self.untested |= {"rank": "no last layer can be refitted", "readout": "no last layer can be refitted"}
        if decision.chosen is None:
            return []
        refit = min((one for one in decision.candidates[1:] if not one.slots), key=lambda one: one.fair_loss)
        settings = {"lr": self._rate * decision.factor} if self._rate and decision.factor != 1 else {}
        evidence = f"The last layer is not fitted to its neurons. A refit reached {self._reached(refit.score)}."
        readout = Finding("readout", evidence, self._call_revive(", which refits it"), settings)
        refit_helps = refit.fair(refit.score).beats(self._baseline)
        if renewal is None or (refit_helps and not renewal.fair(renewal.score).beats(refit.score)):
            return [readout]
        self.layer = min(with_room(self._stuck, decision) or self._stuck.renewable, key=self._rank_of)
        evidence = (
            f"Layer {self.layer!r} has {self._rank_of(self.layer)} independent neurons of "
            f"{self._stuck.hidden[self.layer].width}. New ones reached {self._reached(renewal.score)}, and a refit of "
            f"the last layer alone {refit.score.value:.3g}."
        )
        rank = Finding("rank", evidence, self._call_revive(", which turns redundant neurons into new ones"), settings)
        if not refit_helps:
            return [rank]
        return [readout, rank] if part_of(refit.fair_loss, self._baseline.value) < _FAR_LOWER else [rank, readout]

    def _rank_of(self, name: str) -> int:
        return self._ranks[name]

    def _revival_or_optimizer(self) -> list[Finding]:
        revival, decision = self._revival(), self._decision
        if isinstance(self._stuck.optimizer, LBFGS) or not self._after_lbfgs.beats(self._baseline):
            return revival or _found(self._too_narrow())
        conditioning = Finding(
            "conditioning",
            f"From the same weights, in {TRIAL_PASSES} passes, L-BFGS reached {self._reached(self._after_lbfgs)}.",
            "Go on with `torch.optim.LBFGS`, in float64 and with `line_search_fn='strong_wolfe'`.",
        )
        if revival and decision.best.fair(decision.best.score).beats(self._after_lbfgs):
            return [*revival, conditioning]
        return [conditioning, *revival]

    def _too_narrow(self) -> Finding | None:
        stuck = self._stuck
        names = narrow_layers(stuck, self._decision)
        found = when_wider(stuck, names, self._rng) if names else None
        if found is None:
            if self._renewal is None:
                self.untested.setdefault("rank", "no layer has neurons to spare, and none was widened")
            return None
        score, loss = found
        self.tried[f"{WIDER} neurons in {some_of([*map(repr, names)], 4)}, and L-BFGS"] = score.value
        self.fresh_floor = float(np.fmin(self.fresh_floor, max(loss, score.value)))
        if not score.beats(self._baseline):
            return None
        self.layer = min(names, key=self._rank_of)
        evidence = (
            f"Layer {self.layer!r} has only {stuck.hidden[self.layer].width} neurons, and none to spare. A copy with "
            f"{WIDER} in {some_of([*map(repr, names)], 4)}, revived and trained by L-BFGS, reached {self._reached(score)}."
        )
        return Finding("rank", evidence, "Make that layer wider." if len(names) == 1 else "Make those layers wider.")


def _found(*findings: Finding | None) -> list[Finding]:
    return [one for one in findings if one is not None]


@contextlib.contextmanager
def unfrozen(parameters: list) -> Iterator[None]:
    try:
        for parameter in parameters:
            parameter.requires_grad_()
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(False)
