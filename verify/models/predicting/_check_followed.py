"""Check the layers of a model whose run had to be followed, by training that goes further than the following did."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from condensation.analysis.forecast import step_text
from condensation.analysis.geometry import length
from condensation.analysis.orientations import Prediction, measure_orientations
from condensation.analysis.run import Approach, Growth, Trajectory, long_neurons
from condensation.core import FLOAT32_NOISE, Array, counted
from condensation.verify.checks import (
    FRESH_GROWTH,
    Claim,
    Grown,
    Judgement,
    judge_count,
    judge_lines,
    median_alignment,
    read_lines,
    what_happened_at,
)
from condensation.verify.models.predicting._followed_layers import holds_only_early
from condensation.verify.models.predicting._following import FollowedRun
from condensation.verify.models.predicting._hidden_layers import HiddenLayer
from condensation.verify.models.predicting._layer_checks import Checked, LayerCheck
from condensation.verify.models.predicting._layer_training import plan_for_layers, train_copy
from condensation.verify.models.predicting._output_stage import OutputStage
from condensation.verify.models.predicting._predict_layers import Derivation
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.training import Plan, RunSoFar

_STEPS_OF_PACED_RUN = 20_000
_MOST_USUAL_STEPS = 200_000  # a few minutes of a small model
_LONGER, _SPARE_STEPS = 3, 200  # a run goes on to this many times its initial stage at most, and so many steps more


def check_followed(
    copy: WorkingCopy, found: Derivation, given: Mapping[str, Any], steps: int | None, rng: np.random.Generator
) -> Checked:
    run, layers = found.runs[0], {}
    for name, own in found.result.items():
        claim, tested = read_lines(given.get(name, own), own)
        ends = [one.layers[name] for one in found.runs]
        # Any lines for a followed layer may have come from the following, and so need fresh growth.
        needed = FRESH_GROWTH * ends[0].size if own.status == "followed" and len(claim.lines) else 0.0
        layers[name] = _ClaimedLayer(found.hidden[name], claim, tested, min(end.size for end in ends), needed)
        if own.status != "followed" and holds_only_early(own, ends):
            layers[name].last_size = ends[0].size
    optimizer = run.optimizer.at_rate(copy.optimizer.lr)
    wanted = _STEPS_OF_PACED_RUN if optimizer.has_flow else 0
    if optimizer.lr is not None:
        is_worth_it = run.step < _MOST_USUAL_STEPS and any(map(run.decides, layers))
        wanted = int(min(_LONGER * run.step + _SPARE_STEPS, _MOST_USUAL_STEPS)) if is_worth_it else 0
    plan = plan_for_layers(copy, optimizer, found.hidden.values(), steps, wanted)
    watcher = _FollowedObserver(copy, list(layers.values()), plan)
    trajectory = train_copy(copy, plan, [watcher], rng)
    shortfall = _shortfall(trajectory, watcher, run)
    checks = {name: layer.check(found.result[name], trajectory, watcher, shortfall) for name, layer in layers.items()}
    return Checked(checks, {name: layer.tested for name, layer in layers.items()}, trajectory, [])


class _ClaimedLayer:
    """One layer's claim, and what training shows of it."""

    def __init__(self, hidden: HiddenLayer, claim: Claim, tested: Prediction, size: float, needed: float) -> None:
        self._hidden = hidden
        self._claim = claim
        self.tested = tested
        self._followed_size = size
        self._needed_size = needed
        self.last_size = np.inf  # at which the claim is meant to hold
        self.growth = Growth(hidden.weights())
        self._approach = Approach(claim.lines, claim.left_out, long_neurons)
        self._predicted_at: int | None = None if needed else 0
        self._end = self.growth.now, self.growth.now, 1.0, 0  # weights, earlier ones, growth and step
        self._later: Array | None = None

    def observe(self, run: RunSoFar, *, within_stage: bool) -> None:
        growth = self.growth
        self._approach.observe(run.step, growth.now, run.losses[-1])
        if self._predicted_at is None and FRESH_GROWTH * growth.size >= (1 - FLOAT32_NOISE) * self._needed_size:
            self._predicted_at = run.step
        if within_stage and length(self._end[0].ravel()) < self.last_size:
            self._end, self._later = (growth.now, growth.earlier(FRESH_GROWTH), growth.factor, run.step), None
        if self._later is None and growth.size >= self._needed_size:
            self._later = growth.now

    def look(self) -> None:
        self.growth.observe(self._hidden.weights())

    @property
    def has_evidence(self) -> bool:
        return self._later is not None

    def check(
        self, own: Prediction, trajectory: Trajectory, watcher: "_FollowedObserver", shortfall: str
    ) -> LayerCheck:
        end, earlier, growth, step = self._end
        claim, tested = self._claim, self.tested
        is_complete = watcher.stage_end is not None or bool(length(end.ravel()) >= self._followed_size)
        grown = Grown(
            end=end, earlier=earlier, later=self._later, growth=growth, is_complete=is_complete, shortfall=shortfall
        )
        if trajectory.ending == "interrupted":
            judgement = Judgement("inconclusive", "Training was interrupted.")
        elif watcher.has_diverged:
            judgement = Judgement("inconclusive", "Training diverged. Lower `lr`.")
        elif len(claim.lines):
            unlisted = own.unlisted_share if own.status == "followed" and own.n_lines else 0.0
            judgement = judge_lines(claim, grown, own.expected_angle or 0.0, unlisted)
        else:
            judgement = judge_count(tested.n_lines, grown, is_decided=getattr(tested, "_is_decided", True))
        long = long_neurons(end)
        observed = measure_orientations(np.where(long[:, None], end, 0.0))
        seen = what_happened_at(self._approach, observed, step, own.coordinates, trajectory.loss)
        counted_rows = end[long] if long.any() else end
        return LayerCheck(
            verdict=judgement.verdict,
            reason=judgement.reason,
            coverage=judgement.coverage,
            untested=judgement.untested,
            predicted_at=int(trajectory.steps[-1]) if self._predicted_at is None else self._predicted_at,
            alignment=median_alignment(claim, counted_rows),
            initial_alignment=median_alignment(read_lines(own, own)[0], counted_rows),
            growth=growth,
            **vars(seen),
        )


class _FollowedObserver:
    """It stops the run once the stage is over, and each layer has grown past what was followed."""

    def __init__(self, copy: WorkingCopy, layers: list[_ClaimedLayer], plan: Plan) -> None:
        self._layers = layers
        self._plan = plan
        self._stage = OutputStage(copy, [layer.growth for layer in layers])
        self.stage_end: int | None = None
        self.has_diverged = False

    def __call__(self, run: RunSoFar) -> None:
        if not (self._stage.is_due(run.step) or run.step == self._plan.most_steps):
            return
        for layer in self._layers:
            layer.look()
            layer.observe(run, within_stage=self.stage_end is None)
        if self.stage_end is None and self._stage.progress() > 1:
            self.stage_end, self.has_diverged = run.step, self._stage.has_risen(run.losses[-1])
        if self.stage_end is None or self._plan.takes_all_steps:
            return
        if all(layer.has_evidence for layer in self._layers) or run.step > _LONGER * self.stage_end + _SPARE_STEPS:
            run.stop()


def _shortfall(trajectory: Trajectory, watcher: _FollowedObserver, run: FollowedRun) -> str:
    if trajectory.ending == "diverged":
        return "Training diverged. Lower `lr`."
    if trajectory.ending == "finished":
        return "It grew little further. Start from smaller weights, or lower `lr`."
    remedy = "Raise `steps`"
    if run.optimizer.has_flow and run.optimizer.lr is not None and watcher.stage_end is None:
        remedy = f"The initial stage takes about {step_text(run.step)}. Raise `steps`, or leave out `lr`"
    return f"Training ended after {counted(int(trajectory.steps[-1]), 'step')}. {remedy}."
