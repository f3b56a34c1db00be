"""Move the weights as an optimiser does: by its own steps, and along the flow where that describes them."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from condensation.analysis.engine._flow import Accuracy, GradientFlow
from condensation.analysis.engine._objective import Objective, Point
from condensation.analysis.run import Optimizer
from condensation.core import Array

# Takes the weights and a stride to the loss, the gradient that so many steps see, and its variance over their batches.
Sampler: TypeAlias = Callable[[Array, float], tuple[float, Array, Array | None]]

_FIRST_BURST = 60  # lags of the optimiser: its own steps at the start, and after the flow has given up
_BURST_GROWTH = 1.5
_MOST_GAIN = 1.5  # of one stride over the last


class Motion:
    """``sampler`` gives the gradients of minibatches. The flow averages over those.

    An optimiser with a flow needs no rate. Without one, only the flow is followed, and a step is a unit of its time.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        initial: Array,
        accuracy: Accuracy,
        sampler: Sampler | None = None,
    ) -> None:
        self._objective = objective
        self._optimizer = optimizer
        self._accuracy = accuracy
        self._sampler = sampler or self._full_batch
        self.flow = GradientFlow(objective, optimizer, initial, accuracy) if optimizer.has_flow else None

    def is_at_rest(self, weights: Array) -> bool:
        return not (self._objective.loss_and_gradient(weights)[1] + self._optimizer.decay_in_gradient * weights).any()

    def points(self, start: Point, last_step: float) -> Iterator[Point]:
        """Try the flow after each burst of steps. While it is of no use, the bursts grow."""
        steps = self._steps(start)
        if self.flow is None:
            yield from steps
            return
        if self._optimizer.lr is None:
            yield from self.flow.points(start, last_step)
            return
        burst = shortest_burst = math.ceil(_FIRST_BURST * self._optimizer.lag)
        now = start
        while now.step < last_step:
            before = now
            for now in itertools.islice(steps, burst):
                yield now
            stepped_to = now
            for now in self.flow.slow_points(stepped_to, last_step):
                yield now
            if now is not stepped_to:  # or else the steps go on, with their momentum
                steps = self._steps(now)
            elif np.array_equal(before.weights, now.weights):  # neither way moves the weights
                yield Point(last_step, now.loss, now.weights)
                return
            burst = shortest_burst if now.step - stepped_to.step > burst else math.ceil(_BURST_GROWTH * burst)

    def _steps(self, start: Point) -> Iterator[Point]:
        """Take the optimiser's steps. After the flow, its momentum is that of a steady gradient."""
        optimizer = self._optimizer
        step, weights, stride = start.step, start.weights, 1.0
        _, gradient, variance = self._sampler(weights, stride)
        steady = gradient + optimizer.decay_in_gradient * weights if step else None
        memory = optimizer.start(self._objective.matrices, steady)
        while True:
            before, weights = weights, optimizer.step(memory, weights, gradient, variance, stride)
            step += stride
            stride = self._next_stride(stride, before, weights)
            loss, gradient, variance = self._sampler(weights, stride)
            yield Point(step, loss, weights, is_stepped=True)

    def _next_stride(self, stride: float, before: Array, after: Array) -> float:
        """Where there is no flow to follow, steps that hardly move the weights may be taken several as one."""
        if self.flow is not None or not self._accuracy.most_move:
            return 1.0
        allowed = self._accuracy.most_move * self._objective.sizes(after).max()
        moved = self._objective.sizes(after - before).max()
        gain = _MOST_GAIN if moved * _MOST_GAIN <= allowed else allowed / moved
        return max(1.0, float(stride * gain))

    def _full_batch(self, weights: Array, _stride: float) -> tuple[float, Array, None]:
        return *self._objective.loss_and_gradient(weights), None
