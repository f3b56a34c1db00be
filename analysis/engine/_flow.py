"""Gradient flow, which descent follows where the weights change slowly, integrated in long strides."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from condensation.analysis.engine._objective import Expansion, Objective, Point
from condensation.analysis.engine._stride import Stride
from condensation.analysis.run import FALL, Optimizer
from condensation.core import EPS, Array

VANISHED = 1e-8  # a neuron at this part of the initial scale needs no more digits
_FOR_EVER = 1e300  # steps, as an integrator needs an end
_SEED = 30.0  # times the initial scale: the largest size against which the Hessian's span may err
_FINEST_TOLERANCE = 1e-12
_MOST_GAIN, _LEAST_GAIN, _CAUTION = 5.0, 0.1, 0.85  # of one stride over the last
_MOST_RETRIES = 30
_STRIDES_IN_AN_E_FOLD = 6  # about; strides that are shorter than this suggests cost more than the steps in them
# Once all is at rest, rounding noise keeps the strides from growing. That shows as hardly any movement in so many.
_STRIDES_AT_REST, _AT_REST, _STILL_GAINING = 30, 1e-7, 30.0
_WANDERING = 1e-2  # the movement that such noise may cause, where the loss is the same to its last digit
_SHORT_STRIDES = 3  # in a row, after which the flow no longer describes the optimiser, or no longer pays
_MOST_HALVINGS = 6  # of a stride, to show the loss within it
_NEGLIGIBLE_LOSS = 1e-12  # of the first


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """How closely a run is followed. Tolerances are parts of each neuron's size, in one stride of the integrator."""

    tolerance: float = 1e-4
    kink_tolerance: float = 1e-4  # neurons chatter along a kink by about this much, as they do in training
    # The flow is used only where an e-fold of growth takes this many times the optimiser's lag, so that the error in
    # time stays near 0.5%.
    lags: float = 180.0
    lags_on_kinks: float = 900.0  # a real step hops over kinks at which the flow sticks, so it must be shorter still
    shortest_stride: float = 0.0  # in steps, whatever the lag
    most_move: float = 0.0  # of the largest neuron, by several steps that are taken as one; 0 takes each by itself
    resolves_seeds: bool = True  # of later drops; the first plateau does not need that


PRECISE = Accuracy()
ROUGH = Accuracy(tolerance=1e-3, kink_tolerance=3e-4)  # gives times to about 1%, enough for a range over seeds


class GradientFlow:
    """dθ/d(step) = −lr·(gradient + decay·θ)/(1 − momentum)."""

    def __init__(self, objective: Objective, optimizer: Optimizer, initial: Array, accuracy: Accuracy) -> None:
        self._objective = objective
        self._optimizer = optimizer
        self._accuracy = accuracy
        self._rate = (optimizer.lr or 1.0) * optimizer.speed
        sizes = objective.sizes(initial)
        self._initial_scale = float(np.median(sizes) or sizes.max() or 1.0)
        self._tolerance = accuracy.tolerance if objective.is_smooth else accuracy.kink_tolerance
        self._least_loss = _NEGLIGIBLE_LOSS * abs(objective.loss(initial))
        self._lags = (accuracy.lags if objective.is_smooth else accuracy.lags_on_kinks) * optimizer.lag
        self._is_calm, self._grows_quickly = True, False  # in the latest stride

    def points(self, start: Point, last_step: float) -> Iterator[Point]:
        """Integrate up to the last step, which may be infinite, or until the integrator fails."""
        for points in self._strides(start, last_step):
            yield from points

    def slow_points(self, start: Point, last_step: float) -> Iterator[Point]:
        """Do the same, but stop where the weights change so fast that the optimiser's own steps serve better."""
        hasty: list[list[Point]] = []  # short strides count only if long ones follow, as each costs accuracy
        for points in self._strides(start, last_step):
            if self._grows_quickly or (len(hasty) == _SHORT_STRIDES and not self._is_calm):
                return
            if self._is_calm:
                yield from itertools.chain(*hasty, points)
                hasty = []
            else:
                hasty.append(list(points))

    def _strides(self, start: Point, last_step: float) -> Iterator[Iterator[Point]]:
        """Yield the points of each stride. Go straight to the last step once the weights have come to rest."""
        objective, end = self._objective, min(last_step, _FOR_EVER)
        here, step, wanted = objective.expansion(start.weights), start.step, self._lags / _STRIDES_IN_AN_E_FOLD
        earlier, earlier_stride = start, 0.0
        for count in itertools.count(1):
            stride, gain = self._accepted(here, min(wanted, end - step))
            if stride is None:
                return
            steps = stride.time / self._rate
            shortest = max(self._lags / _STRIDES_IN_AN_E_FOLD, self._accuracy.shortest_stride)
            is_last = steps >= (end - step) * (1 - EPS * 4)
            self._is_calm, self._grows_quickly = is_last or steps >= shortest, stride.e_fold < self._lags * self._rate
            before, here = Point(step, here.loss, here.weights), objective.expansion(stride.weights())
            step, wanted = last_step if is_last else step + steps, steps * gain
            after = Point(step, here.loss, here.weights)
            yield itertools.chain(self._within(stride, before.step, (0.0, before.loss), (1.0, after.loss)), [after])
            del stride  # its basis is large
            if is_last:
                return
            if count % _STRIDES_AT_REST == 0:
                if steps < _STILL_GAINING * earlier_stride and self._is_at_rest(earlier, after):
                    self._is_calm = True
                    yield iter([after._replace(step=last_step)])
                    return
                earlier, earlier_stride = after, steps

    def _is_at_rest(self, earlier: Point, now: Point) -> bool:
        is_level = self._objective.is_smooth and abs(now.loss - earlier.loss) <= 4 * EPS * abs(now.loss)
        allowed = (_WANDERING if is_level else _AT_REST) * self._sizes(now.weights)
        return bool((self._objective.sizes(now.weights - earlier.weights) < allowed).all())

    def _accepted(self, here: Expansion, steps: float) -> tuple[Stride | None, float]:
        """Return a stride of at most so many steps whose error is allowed, and how much longer the next may be."""
        sizes = self._sizes(here.weights)
        allowed = in_span = self._tolerance * sizes
        if self._accuracy.resolves_seeds:
            # A later drop may grow from a part of a large neuron that is still as small as it started.
            in_span = np.clip(self._tolerance * _SEED * self._initial_scale, _FINEST_TOLERANCE * sizes, allowed)
        stride, time = Stride(self._objective, here, self._optimizer.decay), steps * self._rate
        for _ in range(_MOST_RETRIES):
            stride.plan(time, in_span)
            error = stride.correct(np.maximum(allowed, self._tolerance * self._objective.sizes(stride.weights())))
            gain = float(np.clip(_CAUTION / (error or EPS) ** (1 / 3), _LEAST_GAIN, _MOST_GAIN))
            if error <= 1 and stride.time > 0:
                return stride, gain
            time = stride.time * (gain if math.isfinite(error) else _LEAST_GAIN)
        return None, 0.0

    def _sizes(self, weights: Array) -> Array:
        return np.maximum(self._objective.sizes(weights), VANISHED * self._initial_scale)

    def _within(
        self, stride: Stride, start: float, first: tuple[float, float], last: tuple[float, float]
    ) -> Iterator[Point]:
        """Yield enough points between two (part of the stride, loss) for the loss to be interpolated."""
        steps, width = stride.time / self._rate, last[0] - first[0]
        size = max(abs(first[1]), abs(last[1]), self._least_loss)
        if width <= 0.5**_MOST_HALVINGS or not abs(last[1] - first[1]) > FALL * size:
            return
        part = first[0] + width / 2
        middle = part, self._objective.loss(stride.weights(part))
        yield from self._within(stride, start, first, middle)
        yield Point(start + part * steps, middle[1], stride.weights(part))
        yield from self._within(stride, start, middle, last)
