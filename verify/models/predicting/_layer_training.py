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
    adam_rates,
    batch_sizes,
    minibatches,
)
from condensation.verify.checks import CRITERIA
from condensation.verify.models.predicting._layer_stage import LayerStage
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.training import TINY_EPS, AutogradLoss, RunSoFar, adam_reach, optimizer_rule, train

_STEPS = 2000
_PACE = 0.02  # the part by which a step of gradient descent changes the fastest layer, if no rate is given
_STEPS_BETWEEN_LOOKS = 5
_AMPLE_GROWTH = 1e6


def train_copy(
    copy: WorkingCopy,
    stage: LayerStage,
    setups: Mapping[str, Setup],
    *,
    lr: float | None,
    steps: int | None,
    on_growth: Callable[[int, dict[str, float]], None],
    approaches: Mapping[str, Sequence[Approach]],
    rng: np.random.Generator,
) -> Trajectory:
    """Train, and leave the copy as it was at the end of the initial stage. Ctrl-C returns what was reached.

    ``on_growth`` is told the step and each layer's median growth, whenever the neurons are looked at.
    The ``approaches`` of a layer are shown its weights at every step.
    """
    most_steps = steps or _STEPS
    follower = _Follower(copy, stage, setups, steps, on_growth)
    sizes = batch_sizes(copy.n_samples, copy.batch_size, copy.drop_last)
    batches = None if sizes == [copy.n_samples] else minibatches(copy.n_samples, sizes, 1, rng)
    objective = AutogradLoss(lambda _: copy.mean_loss(copy.output(), None if batches is None else next(batches)[0]))

    def watch(run: RunSoFar) -> None:
        for name, of_layer in approaches.items():
            w = copy.neuron_weights(name)
            for approach in of_layer:
                approach.observe(run.step, w, run.losses[-1])
        if follower.stage_end is None or steps is not None:
            return
        latest = [of_layer[-1] for of_layer in approaches.values()]
        unfinished = [approach for approach in latest if approach.closest_angle > CRITERIA.on_line]
        if not any(approach.is_worth_following(follower.stage_end) for approach in unfinished):
            run.stop()

    rates = np.zeros(0)
    if copy.optimizer == "adam":
        schedule = adam_rates(most_steps) if batches is None else np.full(most_steps, MINIBATCH_RATE)
        rates = np.full(most_steps, lr) if lr else _typical_weight(copy, setups) * schedule
        kind = torch.optim.AdamW if copy.is_adamw else torch.optim.Adam
        rule = optimizer_rule(kind(copy.trained, eps=TINY_EPS), objective, rates.item)
    else:
        rule = optimizer_rule(
            torch.optim.SGD(copy.trained), objective, lambda _: lr or _paced_rate(copy, stage.curvature)
        )
    trajectory = train(objective, rule, most_steps, [follower, watch], keep_partial=True)
    copy.model.load_state_dict(follower.last_state)
    layers = {}
    for name, recorder in follower.recorders.items():
        paths = recorder.paths(replace(setups[name], lr=lr, steps=steps))
        if copy.optimizer == "gd":
            paths = _before_bending(paths)
        layers[name] = replace(paths, adam_reach=adam_reach(paths.setup, rates, recorder))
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


class _Follower:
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
