"""What the tests of one diagnosis share: the loss to beat, and the record of what was tried."""

import functools
import math
from collections.abc import Callable

from torch import Tensor

from condensation.core import FLOAT32_NOISE
from condensation.verify.models.reviving._decision import Candidate, Decision, baseline
from condensation.verify.models.reviving._diagnosis import Reason
from condensation.verify.models.reviving._run_loss import FITTED, Score
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import TRIAL_PASSES, USUAL_RATE, lbfgs, rate_of, run_trial

FAR_LOWER = 0.1  # of a loss
USE_LBFGS = "Go on with `torch.optim.LBFGS`, in float64 and with `line_search_fn='strong_wolfe'`."


def best_renewal(found: list[Candidate]) -> Candidate | None:
    return min((one for one in found if one.slots), key=lambda one: one.fair_loss, default=None)


class Inquiry:
    def __init__(self, stuck: StuckModel, decision: Decision, ranks: dict[str, int]) -> None:
        self.stuck, self.decision, self.ranks = stuck, decision, ranks
        self.baseline = baseline(stuck)
        self.constant = stuck.constant_loss()
        self.rate = rate_of(stuck.optimizer)
        self.renewal = best_renewal(decision.candidates)
        self.where = " on samples left out of the fit" if stuck.run.fitted is not None else ""
        self.trainer = f"Adam at {USUAL_RATE:g}" if stuck.optimizer is None else "your optimiser"
        self.tried = {one.name: one.score.value for one in decision.candidates}
        self.tried[f"train on with {self.trainer}"] = stuck.carried_on().score.value
        self.untested: dict[Reason, str] = {}
        self.notes: list[str] = []
        self.fresh_floor = math.nan if self.renewal is None else max(self.renewal.loss, self.renewal.score.value)

    def gains(self, change: str, score: Score) -> bool:
        """Record what a change reached, and tell whether that beats leaving the run alone."""
        self.tried[change] = score.value
        return score.beats(self.baseline)

    def given_longer(self, short: Score, trial: Callable[[int], Score]) -> Score:
        """Where a likely change has not shown in a ``short`` trial, run a long one, if there are passes left for it."""
        passes = self.stuck.long_trial
        return trial(passes) if passes and not short.beats(self.baseline) else short

    def reached(self, score: Score) -> str:
        return f"{score.value:.3g}{self.where}, against {self.baseline.value:.3g} without"

    @property
    def rate_for_revival(self) -> dict[str, float]:
        """The setting ``lr``, if a revival pays only at a lower rate."""
        return {"lr": self.rate * self.decision.factor} if self.rate and self.decision.factor != 1 else {}

    def call_revive(self, which: str = "") -> str:
        lower = self.rate_for_revival.get("lr")
        if not lower:
            return f"Call `revive_`{which}."
        return f"Lower the rate to {lower:.2g}, and then call `revive_`{which}. If that is too slow, use L-BFGS."

    def is_fitted(self, loss: float, constant: float) -> bool:
        stuck = self.stuck
        if stuck.loss.objective is not None and loss < 0:  # an energy is not 0 at its best
            return False
        stuck.readout.make_constant(0.0)
        at_zero = stuck.run.whole()
        stuck.start.restore()
        return loss <= max(FITTED * constant, FLOAT32_NOISE**2 * at_zero)

    def after_lbfgs(self, parameters: list[Tensor] | None = None, passes: int = TRIAL_PASSES) -> Score:
        self.stuck.start.restore()
        return run_trial(self.stuck.run, lbfgs(parameters or self.stuck.trained, passes), passes).score

    @functools.cached_property
    def plain_lbfgs(self) -> Score:
        """The trial of L-BFGS, with nothing else changed."""
        score = self.after_lbfgs()
        self.tried["L-BFGS"] = score.value
        return score
