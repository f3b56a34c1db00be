"""Gradient flow, which descent follows where the weights change slowly, integrated in long strides."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.engine._objective import Objective, Point
from condensation.analysis.geometry import length
from condensation.analysis.run import Optimizer
from condensation.core import Array

_MOST_STIFF = 1200  # weights whose Hessian is formed and factored
VANISHED = 1e-8  # a neuron at this part of the initial scale needs no more digits
_FOR_EVER = 1e300  # steps, as an integrator needs an end
_SEED_TOLERANCE = 100.0  # for p = 1, errors are at most this many tolerances of the initial scale
_FINEST_TOLERANCE = 1e-12
_RESIZED = 30.0  # when a neuron has grown or shrunk so many times, the tolerances are set anew
# Once all is at rest, rounding noise keeps the strides from growing. That shows as hardly any movement in so many.
_STRIDES_AT_REST, _AT_REST = 100, 1e-7
_STRIDES_TO_START = 40  # the integrator begins with short strides, and gets this many to lengthen them
_SHORT_STRIDES = 6  # in a row, after which the flow no longer describes the optimiser
_DENSE_FROM = 0.6  # the part of all weights that are stiff, from which a dense solver beats a sparse one
_STIFF = 0.02  # curvature × stride from which a neuron enters the Jacobian


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """How closely a run is followed. Tolerances are parts of each group's size, in one stride of the integrator."""

    tolerance: float = 1e-5
    kink_tolerance: float = 1e-4  # neurons chatter along a kink by about this much, as they do in training
    # The flow is used only where its strides are this many times the optimiser's lag. An e-fold of growth takes the
    # integrator about six strides, so the error in time stays near 0.5%.
    lags: float = 30.0
    lags_on_kinks: float = 150.0  # a real step hops over kinks at which the flow sticks, so it must be shorter still
    shortest_stride: float = 0.0  # in steps, whatever the lag
    most_move: float = 0.0  # of the largest group, by several steps that are taken as one; 0 takes each by itself
    ends_with_first_plateau: bool = False  # so that nothing but a constant gets fitted


PRECISE = Accuracy()
ROUGH = Accuracy(tolerance=3e-4, kink_tolerance=3e-4)  # gives times to about 1%, enough for a range over seeds


class GradientFlow:
    """dθ/d(step) = −lr·(gradient + decay·θ)/(1 − momentum)."""

    def __init__(self, objective: Objective, optimizer: Optimizer, initial: Array, accuracy: Accuracy) -> None:
        assert optimizer.lr is not None
        self._objective = objective
        self._optimizer = optimizer
        self._accuracy = accuracy
        self._rate = optimizer.lr * optimizer.speed
        self._initial_scale = float(np.median(length(initial[objective.groups]))) or float(np.abs(initial).max())
        self._is_dense = False  # set by ``_jacobian`` once most weights are stiff
        self._stride = optimizer.lag  # the latest
        all_are_stiff = objective.wakes_together or objective.shares_constant
        if accuracy.ends_with_first_plateau:
            is_of_use = objective.has_constant
        else:
            is_of_use = not (all_are_stiff and objective.size > _MOST_STIFF)
        # Only an implicit method crosses a later plateau in a few strides. It cannot slide along a kink.
        self.is_implicit = objective.is_smooth and is_of_use

    def points(self, start: Point, last_step: float) -> Iterator[Point]:
        """Integrate up to the last step, which may be infinite, or until the integrator fails."""
        end = min(last_step, _FOR_EVER)
        for point in self._until_rest(self._strides(start, end), end):
            yield point._replace(step=last_step) if point.step == end else point

    def slow_points(self, start: Point, last_step: float) -> Iterator[Point]:
        """Do the same, but stop where the weights change so fast that the optimiser would part from the flow."""
        accuracy = self._accuracy
        lags = accuracy.lags if self._objective.is_smooth else accuracy.lags_on_kinks
        shortest = max(lags * self._optimizer.lag, accuracy.shortest_stride)
        patience, held_back = _STRIDES_TO_START, []
        for point in self.points(start, last_step):
            held_back.append(point)
            if self._stride >= shortest:
                yield from held_back
                patience, held_back = _SHORT_STRIDES, []
            elif len(held_back) > patience:
                return

    def _until_rest(self, points: Iterator[Point], last_step: float) -> Iterator[Point]:
        """Pass the points on, but go straight to the last step once the weights have come to rest."""
        earlier, earlier_stride = None, 0.0
        for count, point in enumerate(points):
            yield point
            if count % _STRIDES_AT_REST:
                continue
            if earlier is not None and self._stride < _RESIZED * earlier_stride:
                moved = length((point.weights - earlier.weights)[self._objective.groups])
                if (moved < _AT_REST * self._sizes(point.weights)).all():
                    self._stride = last_step - point.step
                    yield point._replace(step=last_step)
                    return
            earlier, earlier_stride = point, self._stride

    def _strides(self, start: Point, last_step: float) -> Iterator[Point]:
        self._stride = self._optimizer.lag
        while start.step < last_step:
            sizes = self._sizes(start.weights)
            was_dense = self._is_dense  # an integrator keeps to one kind of matrix
            solver, point = self._solver(start.weights, sizes, last_step - start.step), start
            while solver.status == "running" and was_dense == self._is_dense and self._is_near(solver.y, sizes):
                if not self._advance(solver):
                    return
                step = last_step if solver.status == "finished" else start.step + solver.t
                point = Point(step, self._objective.loss(solver.y), solver.y)
                yield point
            start = point

    def _is_near(self, weights: Array, sizes: Array) -> bool:
        return bool(np.abs(np.log(self._sizes(weights) / sizes)).max() < np.log(_RESIZED))

    def _sizes(self, weights: Array) -> Array:
        return np.maximum(length(weights[self._objective.groups]), VANISHED * self._initial_scale)

    def _solver(self, weights: Array, sizes: Array, duration: float) -> Any:
        from scipy.integrate import BDF, RK23

        objective, accuracy = self._objective, self._accuracy
        tolerance = accuracy.tolerance if objective.is_smooth else accuracy.kink_tolerance
        if self.is_implicit and objective.wakes_together and not accuracy.ends_with_first_plateau:
            # A later drop may grow from a part of a large neuron that is still as small as it started. An implicit
            # method would damp that part, and stay on the plateau for ever, unless the tolerance resolves it.
            seed = _SEED_TOLERANCE * tolerance * self._initial_scale / (sizes.max() * _RESIZED**0.5)
            tolerance = float(np.clip(seed, _FINEST_TOLERANCE, tolerance))
        scales = np.full(objective.size, sizes.max())
        scales[objective.groups] = sizes[:, None]
        settings = {"rtol": tolerance, "atol": tolerance * scales / np.sqrt(objective.groups.shape[1])}
        settings["first_step"] = min(self._stride, duration)
        if not self.is_implicit:
            return RK23(self._velocity, 0.0, weights, duration, **settings)
        jacobian = functools.partial(self._jacobian, is_dense=self._is_dense)
        return BDF(self._velocity, 0.0, weights, duration, jac=jacobian, **settings)

    def _advance(self, solver: Any) -> bool:
        from scipy.linalg import LinAlgWarning

        # After a singular matrix, the integrator tries a shorter stride.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=LinAlgWarning):
            try:
                solver.step()
            except (RuntimeError, ValueError):  # the matrix is exactly singular, or holds an infinity
                return False
        self._stride = solver.step_size or self._stride
        return bool(solver.status != "failed")

    def _velocity(self, _time: float, weights: Array) -> Array:
        gradient, decay = self._objective.loss_and_gradient(weights)[1], self._optimizer.decay
        return -self._rate * (gradient + decay * weights if decay else gradient)

    def _jacobian(self, _time: float, weights: Array, *, is_dense: bool) -> Any:
        """Return the Jacobian of the velocity, for the stiff weights only. It just steers Newton's iteration."""
        from scipy.sparse import csc_matrix, identity

        size, hessian = self._objective.size, self._objective.hessian(weights)
        if self._accuracy.ends_with_first_plateau:
            places, block = hessian.constant_block()
        else:
            places, block = hessian.stiff_block(_STIFF / (self._rate * self._stride), _MOST_STIFF)
        self._is_dense |= len(places) > _DENSE_FROM * size
        if is_dense:
            whole = self._optimizer.decay * np.eye(size)
            whole[np.ix_(places, places)] += block
            return -self._rate * whole
        rows, columns = np.repeat(places, len(places)), np.tile(places, len(places))
        sparse = csc_matrix((-self._rate * block.ravel(), (rows, columns)), shape=(size, size))
        if self._optimizer.decay:
            sparse -= self._rate * self._optimizer.decay * identity(size, format="csc")
        return sparse
