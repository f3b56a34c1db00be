"""Check a model that is itself a two-layer network, with the judge of such networks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from condensation.analysis.orientations import Prediction
from condensation.analysis.run import Approach, NeuronPaths, PathRecorder, Setup
from condensation.verify.checks import (
    CRITERIA,
    Claim,
    FurtherRuns,
    decide,
    followed_neurons,
    median_alignment,
    read_claim,
    what_happened,
)
from condensation.verify.models.predicting._hidden_layers import HiddenLayer
from condensation.verify.models.predicting._layer_checks import Checked, LayerCheck
from condensation.verify.models.predicting._layer_stage import LayerStage
from condensation.verify.models.predicting._layer_training import plan_for_layers, train_copy
from condensation.verify.models.predicting._output_stage import STEPS_BETWEEN_LOOKS
from condensation.verify.models.predicting._predict_layers import Derivation
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.training import Plan, RunSoFar

_AMPLE_GROWTH = 1e6
_OUTRUN = 1.1  # times the largest weight; Adam's lines have a bias of at most that weight's size


def check_theory(
    copy: WorkingCopy, found: Derivation, given: Mapping[str, Any], steps: int | None, rng: np.random.Generator
) -> Checked:
    ((name, layer),) = found.hidden.items()
    own, setup, stage = found.result[name], found.theory.setups[name], found.theory.stage
    assert stage is not None
    claim, tested = _claim(stage, given.get(name, own), own, setup)
    plan = plan_for_layers(copy, copy.optimizer.with_tiny_eps(), [layer], steps)
    watcher = _TheoryObserver(layer, stage, plan, Approach(claim.lines, claim.left_out))
    trajectory = train_copy(copy, plan, [watcher], rng, stage.curvature)
    paths = watcher.recorder.paths(replace(setup, optimizer=plan.optimizer, steps=steps))
    if plan.optimizer.has_flow:
        paths = _before_bending(paths)
    paths = replace(paths, reach=plan.reach(watcher.recorder, is_slowed=paths.setup.is_ordinary))
    ending = "finished" if trajectory.ending == "out of steps" and watcher.stage_end is not None else trajectory.ending
    trajectory = replace(trajectory, ending=ending, layers={name: paths})
    judgement, trajectory = decide(claim, trajectory, name, FurtherRuns(setup, own, copy.traced.device, rng))
    followed = paths.final[followed_neurons(claim, paths)]
    check = LayerCheck(
        verdict=judgement.verdict,
        reason=judgement.reason,
        coverage=judgement.coverage,
        untested=judgement.untested,
        predicted_at=0,
        alignment=median_alignment(claim, followed),
        initial_alignment=median_alignment(_claim(stage, own.lines, own, setup)[0], followed),
        growth=float(np.median(paths.growth(paths.final))),
        **vars(what_happened(watcher.approach, paths, trajectory.loss, judgement.verdict)),
    )
    return Checked({name: check}, {name: tested}, trajectory, _advice(copy, found.result.small, check))


class _TheoryObserver:
    """It applies the rule for the stage every few steps, since that needs a traced forward pass."""

    def __init__(self, layer: HiddenLayer, stage: LayerStage, plan: Plan, approach: Approach) -> None:
        self._layer = layer
        self._stage = stage
        self._plan = plan
        self.approach = approach
        self.recorder = PathRecorder(layer.weights())
        self.stage_end: int | None = None

    def __call__(self, run: RunSoFar) -> None:
        w, plan = self._layer.weights(), self._plan
        is_last = plan.takes_all_steps and run.step == plan.most_steps
        if self.stage_end is None and (run.step % STEPS_BETWEEN_LOOKS == 0 or is_last):
            if self._stage.is_over():
                self.stage_end = run.step
            else:
                if not self.recorder.snapshots[0].any():  # a layer that starts at 0 is measured from its first move
                    self.recorder.snapshots[0] = w
                self.recorder.observe(run.step, w, np.ones(len(w), dtype=bool))
        self.approach.observe(run.step, w, run.losses[-1])
        if plan.is_done(self.stage_end, [self.approach] if self.approach.closest_angle > CRITERIA.on_line else []):
            run.stop()


def _before_bending(paths: NeuronPaths) -> NeuronPaths:
    """End the paths a little early if they have growth to spare, since higher orders bend them at the very end."""
    growth = float(np.median(paths.growth(paths.final)))
    if growth < _AMPLE_GROWTH:
        return paths
    limit = growth / CRITERIA.bending_factor
    early = [step for step, w in paths.snapshots.items() if np.median(paths.growth(w)) <= limit]
    return replace(paths, final=paths.snapshots[max(early)], ended=np.full_like(paths.ended, max(early)))


def _claim(stage: LayerStage, given: Any, own: Prediction, setup: Setup) -> tuple[Claim, Prediction]:
    """Read a claim, and leave the bias out of it where a snapshot cannot say how far Adam moves it."""
    claim, shown = read_claim(given, own, setup)
    # With centred targets the bias's gradient is only the output bias's jitter.
    follows_jitter = setup.order == 1 and not setup.sharp_kink and not (stage.clear_means().any() or setup.batch_noise)
    # That does not make the bias outrun the fastest weight, so a claim that it does is tested as it stands.
    sizes = np.abs(claim.lines)
    outruns = bool((sizes[:, -1] > _OUTRUN * sizes[:, :-1].max(axis=1, initial=0)).any())
    if setup.optimizer.on_cube and setup.bias and follows_jitter and not outruns:
        claim = replace(claim, left_out=tuple({*claim.left_out, len(setup.coordinates) - 1}))
    return claim, shown


def _advice(copy: WorkingCopy, small: bool, check: LayerCheck) -> list[str]:
    optimizer = copy.optimizer
    if optimizer.lr and optimizer.with_tiny_eps().eps < optimizer.eps:
        return [
            f"This run had a tiny `eps`. {optimizer.title}'s default of {optimizer.eps:g} slows it while the gradients "
            "are below that. To check your run as it is, pass `adam_eps`, or your own optimiser as `optimizer`."
        ]
    if not small or not optimizer.has_flow or check.growth >= CRITERIA.least_growth:
        return []
    return ["The layer grew too little to align. Start smaller, or use Adam."]
