"""Where a run is heading if it is left alone."""

import math

import numpy as np

from condensation.analysis.run import FALL, passage, read_optimizer
from condensation.core import CondensationError
from condensation.verify.models.predicting import steps_to_level
from condensation.verify.models.reviving._run_loss import HALF, LEARNT_NOTHING, part_of
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import TRIAL_PASSES, run_trial

_WINDOWS = 4  # into which a trial is cut. The first may only show an optimiser settling
_USUAL_AGE = 1000  # steps, of a run whose optimiser does not count them
_SPEEDS_UP = 1.02  # from one window to the next
_RESTLESS = 0.02  # a typical step changes the loss by more than this part, and up as well as down
_BURST = 0.2  # or the loss rises by this part from one window to the next
_LONGEST_WAIT = 1_000_000  # steps
_FORECAST_PASSES = 300


def _fall_of(before: float, after: float) -> float:
    """Return the logarithm of the factor by which a loss fell."""
    return -math.log(min(max(part_of(after, before), np.finfo(float).tiny), np.finfo(float).max))


class Prospects:
    """What the trial of changing nothing shows."""

    def __init__(self, stuck: StuckModel) -> None:
        self._stuck = stuck
        self._trial = trial = stuck.carried_on()
        losses = trial.losses
        self._has_windows = len(losses) > 2 * _WINDOWS and not trial.diverged
        self.falls = [0.0] * _WINDOWS  # from the start to the first window, and then from one to the next
        if self._has_windows:
            levels = [float(losses[0]), *(float(np.median(one)) for one in np.array_split(losses, _WINDOWS))]
            self.falls = [_fall_of(levels[k], levels[k + 1]) for k in range(_WINDOWS)]

    @property
    def is_restless(self) -> bool:
        """Whether the optimiser throws the loss about, or up."""
        losses = self._trial.losses[len(self._trial.losses) // 2 :]
        rises = np.diff(losses).clip(0) / np.abs(losses).max(initial=np.finfo(float).tiny)
        comes_in_bursts = min(self.falls[1:]) < -_BURST
        return self._trial.diverged or comes_in_bursts or (self._has_windows and bool(2 * rises.mean() > _RESTLESS))

    @property
    def expected_fall(self) -> float:
        """Return the logarithm of the factor by which the loss falls while the run's steps double, at this trend."""
        stuck = self._stuck
        if not self._has_windows:  # L-BFGS shows few losses, and gets far in a trial
            return _fall_of(stuck.first_score.value, self._trial.score.value)
        lowest = np.maximum.accumulate(np.cumsum([0.0, *self.falls]))  # to recover from a burst is no progress
        earlier, latest = map(float, np.diff(lowest)[-2:])
        if earlier <= 0 or latest <= 0:
            return 0.0
        ages = (own["step"] for own in stuck.optimizer.state.values() if "step" in own) if stuck.optimizer else ()
        n_windows = max(_USUAL_AGE, *map(int, ages), 0) * _WINDOWS // TRIAL_PASSES
        return earlier + latest * float(np.sum(min(latest / earlier, 1.0) ** np.arange(n_windows)))

    def steps_on_saddle(self, constant_loss: float) -> float | None:
        """Return in how many steps the loss halves, if it is flat now and will speed up by itself."""
        steps = self._steps_to_half(constant_loss)
        if steps is None:
            return None
        at_present_pace = self.falls[1] * steps / (TRIAL_PASSES / _WINDOWS)
        return steps if at_present_pace <= HALF * math.log(2) else None  # or it falls steadily, and is only slow

    def _steps_to_half(self, constant_loss: float) -> float | None:
        stuck = self._stuck
        if not self._has_windows or abs(self.falls[1]) > FALL or self.is_restless:
            return None
        if self._has_flow:
            has_learnt = stuck.first_loss < LEARNT_NOTHING * constant_loss
            is_slowing = 0 < _SPEEDS_UP * self.falls[-1] < self.falls[-2]
            return None if has_learnt and is_slowing else self._forecast()
        earlier, latest = self.falls[-2:]
        n_windows = stuck.long_trial * _WINDOWS // TRIAL_PASSES
        if not (latest > _SPEEDS_UP * earlier > 0 and latest * min(latest / earlier, 2.0) ** n_windows > FALL):
            return None  # it does not speed up, or too slowly for a trial to see the end
        stuck.start.restore()
        with stuck.run.on_all_samples():
            losses = run_trial(stuck.run, stuck.follower(), stuck.long_trial).losses
        steps = float(passage(np.arange(len(losses), dtype=float), losses, self._level(float(losses[0]))))
        return steps if math.isfinite(steps) else None

    @staticmethod
    def _level(loss: float) -> float:
        return HALF * loss if loss > 0 else loss / HALF

    @property
    def _has_flow(self) -> bool:
        """Plain descent can be followed in strides that are far longer than its steps."""
        try:
            return self._stuck.optimizer is not None and read_optimizer(self._stuck.optimizer).has_flow
        except CondensationError:
            return False

    def _forecast(self) -> float | None:
        stuck, recipe = self._stuck, self._stuck.recipe
        if stuck.run.is_random:
            return None
        stuck.start.restore()
        stuck.run.n_passes += _FORECAST_PASSES
        try:
            return steps_to_level(
                stuck.model,
                recipe.read_data(),
                self._level(stuck.first_loss),
                optimizer=stuck.optimizer,
                steps=_LONGEST_WAIT,
                passes=_FORECAST_PASSES,
                loss=recipe.loss,
                residual=recipe.residual,
                objective=recipe.objective,
                target=recipe.target,
                forward=recipe.forward,
            )
        except CondensationError:  # the model is not one that can be followed
            return None
