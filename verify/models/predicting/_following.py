"""Follow a model through its initial stage on the engine, and see which lines its layers form."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from condensation.analysis.engine import ROUGH, Motion, Point
from condensation.analysis.geometry import angles_between
from condensation.analysis.orientations import Formed, formed_lines
from condensation.analysis.run import ROUGHLY_ALIGNED, Growth, Optimizer
from condensation.core import Array, Progress
from condensation.verify.models.predicting._hidden_layers import HiddenLayer
from condensation.verify.models.predicting._model_objective import ModelObjective
from condensation.verify.models.predicting._output_stage import OutputStage
from condensation.verify.models.predicting._working_copy import WorkingCopy

WhyStopped: TypeAlias = Literal["stage", "settled", "rest", "work", "diverged"]

# Only directions count here. Along a kink each stride moves the weights by about its tolerance, which is half a degree.
_ACCURACY = replace(ROUGH, kink_tolerance=1e-2, resolves_seeds=False)
# Without a rate, one trial takes steps of half the small weights, and one has a usual rate and ends the stage.
# A check starts at the whole size of the weights, and so takes other steps than either.
_SMALL_RATE, _USUAL_RATE = 0.5, 3e-4
# Passes over the data: after the first number a run may stop if its layers have settled, and after the second it must.
_PASSES, _SHORT_TRIAL, _LONG_TRIAL = (3000, 20_000), (300, 2000), (2000, 2000)
_EARLIEST_END = 0.25  # of the stage's change of the output. Settled layers stop here, which leaves a check new steps
_SETTLED, _TIGHT = 1.0, 2.0  # degrees that lines turned while the layer last doubled, and that neurons scatter
LEAST_GROWTH = 2.0  # times its first size: a layer that has grown less keeps the directions that it started with


@dataclass(frozen=True, eq=False)
class LayerEnd:
    """A layer at the end of the following."""

    weights: Array
    size: float
    growth: float
    formed: Formed  # without lines, if it has hardly grown, or scatters
    is_settled: bool


@dataclass(frozen=True, eq=False)
class FollowedRun:
    optimizer: Optimizer
    layers: dict[str, LayerEnd]
    step: float  # without a rate, the time of the flow
    loss: float
    ending: WhyStopped
    has_small_layers: bool

    def decides(self, name: str) -> bool:
        """Tell whether the run went far enough to say what this layer does."""
        return self.ending == "stage" or (self.ending != "diverged" and len(self.layers[name].formed.lines) > 0)


def is_determined(copy: WorkingCopy) -> bool:
    """A flow takes one path at any rate. Other optimisers need their rate, and the order of any minibatches."""
    return copy.optimizer.has_flow or not (copy.optimizer.lr is None or copy.has_minibatches)


def follow_layers(copy: WorkingCopy, layers: Mapping[str, HiddenLayer], rng: np.random.Generator) -> list[FollowedRun]:
    """Return the one run, or two trial runs if the settings leave it open. The copy is left at its first weights."""
    objective, optimizer = ModelObjective(copy), copy.optimizer
    with objective.running():
        run = functools.partial(_follow, objective, layers, rng)
        if optimizer.lr is None and not optimizer.has_flow:
            small_rate = min(_SMALL_RATE * (objective.start_size or math.inf), _USUAL_RATE / 3)
            trials = (small_rate, _SHORT_TRIAL), (_USUAL_RATE, _LONG_TRIAL)
            return [run(optimizer.with_tiny_eps().at_rate(rate), passes) for rate, passes in trials]
        first = run(optimizer, _PASSES)
        if first.ending == "work" and optimizer.with_tiny_eps().eps < optimizer.eps:  # torch's default stalls it
            first = run(optimizer.with_tiny_eps(), _PASSES)
        return [first] if is_determined(copy) else [first, run(first.optimizer, _PASSES)]


def _follow(
    objective: ModelObjective,
    layers: Mapping[str, HiddenLayer],
    rng: np.random.Generator,
    optimizer: Optimizer,
    passes: tuple[int, int],
) -> FollowedRun:
    growths = {name: Growth(layer.weights()) for name, layer in layers.items()}
    stage = OutputStage(objective.copy, growths.values())
    next_look, last_pass = (objective.n_passes + count for count in passes)
    ending: WhyStopped = "work"
    next_progress = _EARLIEST_END
    with Progress("following the run", "pass") as work:
        for count, point in enumerate(_points(objective, optimizer, rng)):
            work.count = objective.n_passes
            if not math.isfinite(point.loss):
                ending = "diverged"
                break
            if point.is_stepped and not stage.is_due(count):
                continue
            objective.load(point.weights)
            for name, layer in layers.items():
                growths[name].observe(layer.weights())
            progress = stage.progress()
            if progress > 1 or point.step == math.inf:
                ending = "diverged" if stage.has_risen(point.loss) else "stage" if progress > 1 else "rest"
                break
            if objective.n_passes >= next_look or progress > next_progress:
                next_look, next_progress = objective.n_passes + passes[0], max(2 * progress, next_progress)
                if not stage.has_risen(point.loss) and all(_end_of(one).is_settled for one in growths.values()):
                    ending = "settled"
                    break
            if objective.n_passes >= last_pass:
                break
    objective.load(objective.initial)
    ends = {name: _end_of(growth) for name, growth in growths.items()}
    return FollowedRun(optimizer, ends, point.step, point.loss, ending, stage.has_small_layers)


def _points(objective: ModelObjective, optimizer: Optimizer, rng: np.random.Generator) -> Iterator[Point]:
    copy, start = objective.copy, Point(0.0, objective.loss(objective.initial), objective.initial)
    batches = copy.minibatches(rng) if copy.has_minibatches and not optimizer.has_flow else itertools.repeat(None)

    def next_batch(weights: Array, _stride: float) -> tuple[float, Array, None]:
        return *objective.loss_and_gradient(weights, next(batches)), None

    yield start
    yield from Motion(objective, optimizer, start.weights, _ACCURACY, next_batch).points(start, math.inf)


def _end_of(growth: Growth) -> LayerEnd:
    formed = formed_lines(growth.now)
    if growth.factor < LEAST_GROWTH or formed.scatter > ROUGHLY_ALIGNED:
        formed = formed_lines(np.zeros_like(growth.now))
    is_settled = formed.scatter <= _TIGHT
    if is_settled:
        turns = angles_between(formed.lines, formed_lines(growth.earlier(2)).lines, signed=False)
        is_settled = bool(turns.min(axis=1, initial=90.0).max() <= _SETTLED)
    return LayerEnd(growth.now, growth.size, growth.factor, formed, is_settled)
