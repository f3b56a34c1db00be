"""Train a copy of a user's model through the initial stage, and follow the neurons of its layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from condensation.analysis.geometry import length
from condensation.analysis.run import (
    MINIBATCH_RATE,
    Approach,
    NeuronPaths,
    PathRecorder,
    Setup,
    Trajectory,
    batch_sizes,
    minibatches,
)
from condensation.verify.checks import CRITERIA
from condensation.verify.models.predicting._layer_stage import LayerStage
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.training import (
    AutogradLoss,
    Plan,
    RunSoFar,
    optimizer_rule,
    planned_rates,
    torch_optimizer,
    train,
)

_STEPS = 2000
_PACE = 0.02  # the part by which a step of gradient descent changes the fastest layer, if no rate is given
_STEPS_BETWEEN_LOOKS = 5
_AMPLE_GROWTH = 1e6


def plan_for_layers(copy: WorkingCopy, names: Iterable[str], steps: int | None) -> Plan:
    optimizer, most_steps = copy.optimizer.with_tiny_eps(), steps or _STEPS
    lr, scale = optimizer.lr, _typical_weight(copy, names)
    if lr is None and not optimizer.has_flow and _batch_sizes(copy) != [copy.targets.n_samples]:
        lr = MINIBATCH_RATE * scale
    rates = None if optimizer.has_flow and lr is None else planned_rates(lr, most_steps, scale)
    return Plan(optimizer=optimizer, most_steps=most_steps, rates=rates, takes_all_steps=bool(steps), runs_on=True)


def _batch_sizes(copy: WorkingCopy) -> list[int]:
    return batch_sizes(copy.targets.n_samples, copy.batch_size, copy.drop_last)


def train_copy(
    copy: WorkingCopy,
    stage: LayerStage,
    setups: Mapping[str, Setup],
    plan: Plan,
    *,
    on_growth: Callable[[int, dict[str, float]], None],
    approaches: Mapping[str, Sequence[Approach]],
    rng: np.random.Generator,
) -> Trajectory:
    """Train, and leave the copy as it was at the end of the initial stage. Ctrl-C returns what was reached.

    ``on_growth`` is told the step and each layer's median growth, whenever the neurons are looked at.
    The ``approaches`` of a layer are shown its weights at every step.
    """
    steps = plan.most_steps if plan.takes_all_steps else None
    follower = _LayerFollower(copy, stage, setups, steps, on_growth)
    targets, sizes = copy.targets, _batch_sizes(copy)
    batches = None if sizes == [targets.n_samples] else minibatches(targets.n_samples, sizes, 1, rng)

    def loss_of_step(_step: int) -> torch.Tensor:
        """The value is that of all samples, and the gradient that of the next batch."""
        output = copy.output()
        if batches is None:
            return targets.loss_at(output)
        of_batch = targets.loss_at(output, next(batches)[0])
        return targets.loss_at(output.detach()) + (of_batch - of_batch.detach())

    def watch(run: RunSoFar) -> None:
        for name, of_layer in approaches.items():
            w = copy.neuron_weights(name)
            for approach in of_layer:
                approach.observe(run.step, w, run.losses[-1])
        latest = [of_layer[-1] for of_layer in approaches.values()]
        if plan.is_done(follower.stage_end, [one for one in latest if one.closest_angle > CRITERIA.on_line]):
            run.stop()

    def rate(step: int) -> float:
        return _paced_rate(copy, stage.curvature) if plan.rates is None else float(plan.rates[step])

    objective = AutogradLoss(loss_of_step)
    rule = optimizer_rule(torch_optimizer(copy.trained, plan.optimizer), objective, rate)
    trajectory = train(objective, rule, plan.most_steps, [follower, watch], keep_partial=True)
    copy.model.load_state_dict(follower.last_state)
    layers = {}
    for name, recorder in follower.recorders.items():
        paths = recorder.paths(replace(setups[name], optimizer=plan.optimizer, steps=steps))
        if plan.optimizer.has_flow:
            paths = _before_bending(paths)
        layers[name] = replace(paths, reach=plan.reach(recorder, is_slowed=paths.setup.is_ordinary))
    ending = "finished" if trajectory.ending == "out of steps" and follower.stage_end is not None else trajectory.ending
    return replace(trajectory, ending=ending, layers=layers)


def _before_bending(paths: NeuronPaths) -> NeuronPaths:
    """End the paths a little early if they have growth to spare, since higher orders bend them at the very end."""
    growth = float(np.median(paths.growth(paths.final)))
    if growth < _AMPLE_GROWTH:
        return paths
    limit = growth / CRITERIA.bending_factor
    early = [step for step, w in paths.snapshots.items() if np.median(paths.growth(w)) <= limit]
    return replace(paths, final=paths.snapshots[max(early)], ended=np.full_like(paths.ended, max(early)))


class _LayerFollower:
    """An observer. It looks every few steps, since the rule for the stage needs a traced forward pass."""

    def __init__(
        self,
        copy: WorkingCopy,
        stage: LayerStage,
        names: Iterable[str],
        steps: int | None,
        on_growth: Callable[[int, dict[str, float]], None],
    ) -> None:
        self._copy = copy
        self._stage = stage
        self._given_steps = steps
        self._on_growth = on_growth
        self.recorders = {name: PathRecorder(copy.neuron_weights(name)) for name in names}
        self.last_state = self._state()
        self.stage_end: int | None = None

    def __call__(self, run: RunSoFar) -> None:
        if self.stage_end is not None or (run.step % _STEPS_BETWEEN_LOOKS and run.step != self._given_steps):
            return
        if self._stage.is_over():
            self.stage_end = run.step
            return
        self.last_state = self._state()
        growth = {}
        for name, recorder in self.recorders.items():
            w = self._copy.neuron_weights(name)
            if not recorder.snapshots[0].any():  # a layer that starts at 0 is measured from its first move
                recorder.snapshots[0] = w
            recorder.observe(run.step, w, np.ones(len(w), dtype=bool))
            growth[name] = float(np.median(length(w)) / (np.median(length(recorder.snapshots[0])) or np.inf))
        self._on_growth(run.step, growth)

    def _state(self) -> dict[str, Any]:
        return deepcopy(self._copy.model.state_dict())


def _typical_weight(copy: WorkingCopy, names: Iterable[str]) -> float:
    """Return the median size of these layers' weights, or that of any trained ones if these start at 0."""
    sizes = [np.sqrt(np.mean(copy.neuron_weights(name) ** 2)) for name in names]
    return float(np.median(sizes)) or max(float(p.detach().square().mean().sqrt()) for p in copy.trained)


def _paced_rate(copy: WorkingCopy, curvature: float) -> float:
    """Return the rate that changes the fastest layer by a set part, within the stability of the mean's fit."""
    weights = [(p.detach(), p.grad) for p in copy.trained if p.ndim > 1 and p.grad is not None]
    sizes = [float(weight.abs().max()) for weight, _ in weights]
    least_size = min((size for size in sizes if size), default=1.0)  # stands in for weights that start at 0
    paces = [
        float(gradient.abs().max()) / (size or least_size) for (_, gradient), size in zip(weights, sizes, strict=True)
    ]
    layers = copy.traced.layers.values()
    largest_offset = max(abs(float(term.value)) if (term := layer.neurons.term) else 0 for layer in layers)
    stable_rate = 1 / (1 + max(layer.width for layer in layers) * largest_offset**2) / max(curvature, 1.0)
    fastest = max(paces, default=0.0)
    return min(_PACE / fastest, stable_rate) if fastest else stable_rate
