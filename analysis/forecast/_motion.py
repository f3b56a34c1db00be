"""Two ways to move a network's weights: along gradient flow, and by the optimiser's own steps."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from condensation.analysis.forecast._network import Curvature, Network
from condensation.analysis.geometry import length
from condensation.analysis.run import ADAM_BETAS, ADAM_EPS
from condensation.core import Array

_MOST_STIFF = 1200  # weights whose Hessian is formed and factored
VANISHED = 1e-8  # a neuron at this part of the initial scale needs no more digits
_TOLERANCE = 1e-5  # of each neuron's size, in one stride of the integrator
_KINK_TOLERANCE = 1e-4  # neurons chatter along a kink by about this much, as they do in training
_ROUGH_TOLERANCE = 3e-4  # gives times to about 1%, which is enough for a range over seeds
_SEED_TOLERANCE = 100.0  # for p = 1, errors are at most this many tolerances of the initial scale
_FINEST_TOLERANCE = 1e-12
_RESIZED = 30.0  # when a neuron has grown or shrunk so many times, the tolerances are set anew
# The optimiser lags behind the flow by (1 + momentum)/(2 − 2·momentum) steps for each e-fold of growth. An e-fold
# takes the integrator about six strides, so strides of this many lags keep the error in time near 0.5%.
_LAGS_IN_A_STRIDE = 30.0
_LAGS_ON_A_KINK = 150.0  # a real step hops over kinks at which the flow sticks, so there it must be shorter still
# Once all is at rest, rounding noise keeps the strides from growing. That shows as hardly any movement in so many.
_STRIDES_AT_REST, _AT_REST = 100, 1e-7
_STRIDES_TO_START = 40  # the integrator begins with short strides, and gets this many to lengthen them
_SHORT_STRIDES = 6  # in a row, after which the flow no longer describes the optimiser
_DENSE_FROM = 0.6  # the part of all weights that are stiff, from which a dense solver beats a sparse one
_LOOSENESS = 500.0  # the bound for turning ignores signs, and must not make every dormant neuron seem stiff
_STIFF = 0.02  # curvature × stride from which a neuron enters the Jacobian


class Point(NamedTuple):
    step: float  # not a whole number on the flow
    loss: float
    weights: Array


class Flow:
    """dθ/d(step) = −lr·gradient/(1 − momentum), which descent follows where the weights change slowly."""

    def __init__(self, network: Network, initial: Array, *, rough: bool, only_first_plateau: bool) -> None:
        lr, momentum = network.lr, network.momentum
        self._network = network
        self._tolerance = _ROUGH_TOLERANCE if rough else _KINK_TOLERANCE if network.setup.sharp_kink else _TOLERANCE
        self._rate = lr / (1 - momentum)
        self._initial_scale = float(np.median(length(network.neurons(initial)))) or float(np.abs(initial).max())
        self._is_dense = False  # set by ``_jacobian`` once most weights are stiff
        self.lag = (1 + momentum) / (2 * (1 - momentum))
        self._stride = self.lag  # the latest
        setup = network.setup
        # For p = 1 all neurons wake together, and with σ(0) ≠ 0 all share in the fit of the mean.
        too_many_are_stiff = (setup.order == 1 or setup.offset) and network.size > _MOST_STIFF
        none_is_stiff = only_first_plateau and not setup.fits_mean
        # Only an implicit method crosses a later plateau in a few strides. It cannot slide along a kink.
        self.is_implicit = not (setup.sharp_kink or too_many_are_stiff or none_is_stiff)

    def points(self, start: Point, last_step: float, *, only_slow: bool) -> Iterator[Point]:
        """Integrate until the integrator fails.

        With ``only_slow``, stop too where the weights change so fast that the optimiser would part from the flow.
        """
        lags = _LAGS_ON_A_KINK if self._network.setup.sharp_kink else _LAGS_IN_A_STRIDE
        shortest = lags * self.lag if only_slow else 0.0
        patience, held_back = _STRIDES_TO_START, []
        for point in self._until_rest(self._strides(start, last_step), last_step):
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
                moved = length(self._network.neurons(point.weights - earlier.weights))
                if (moved < _AT_REST * self._sizes(point.weights)).all():
                    self._stride = last_step - point.step
                    yield point._replace(step=last_step)
                    return
            earlier, earlier_stride = point, self._stride

    def _strides(self, start: Point, last_step: float) -> Iterator[Point]:
        self._stride = self.lag
        while start.step < last_step:
            sizes = self._sizes(start.weights)
            was_dense = self._is_dense  # an integrator keeps to one kind of matrix
            solver, point = self._solver(start.weights, sizes, last_step - start.step), start
            while solver.status == "running" and was_dense == self._is_dense and self._is_near(solver.y, sizes):
                if not self._advance(solver):
                    return
                step = last_step if solver.status == "finished" else start.step + solver.t
                point = Point(step, self._network.loss(solver.y), solver.y)
                yield point
            start = point

    def _is_near(self, weights: Array, sizes: Array) -> bool:
        return bool(np.abs(np.log(self._sizes(weights) / sizes)).max() < np.log(_RESIZED))

    def _sizes(self, weights: Array) -> Array:
        return np.maximum(length(self._network.neurons(weights)), VANISHED * self._initial_scale)

    def _solver(self, weights: Array, sizes: Array, duration: float) -> Any:
        from scipy.integrate import BDF, RK23

        network = self._network
        tolerance = self._tolerance
        if self.is_implicit and network.setup.order == 1:
            # A later drop may grow from a part of a large neuron that is still as small as it started. An implicit
            # method would damp that part, and stay on the plateau for ever, unless the tolerance resolves it.
            seed = _SEED_TOLERANCE * tolerance * self._initial_scale / (sizes.max() * _RESIZED**0.5)
            tolerance = float(np.clip(seed, _FINEST_TOLERANCE, tolerance))
        scales = np.full(network.size, sizes.max())
        network.neurons(scales)[:] = sizes[:, None]
        settings = {"rtol": tolerance, "atol": tolerance * scales / np.sqrt(network.per_neuron)}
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
        return -self._rate * self._network.loss_and_gradient(weights)[1]

    def _jacobian(self, _time: float, weights: Array, *, is_dense: bool) -> Any:
        """Return the Jacobian of the velocity, for the stiff neurons only. It just steers Newton's iteration."""
        from scipy.sparse import csc_matrix

        network = self._network
        curvature = Curvature(network, weights)
        fitting, turning = curvature.by_neuron()
        stiffness = (fitting + turning / _LOOSENESS) * self._rate * self._stride
        stiffest = np.argsort(-stiffness)[: max(1, _MOST_STIFF // network.per_neuron)]
        places, hessian = curvature.block(np.sort(stiffest[stiffness[stiffest] > _STIFF]))
        self._is_dense |= len(places) > _DENSE_FROM * network.size
        if is_dense:
            jacobian = np.zeros((network.size, network.size))
            jacobian[np.ix_(places, places)] = -self._rate * hessian
            return jacobian
        rows, columns = np.repeat(places, len(places)), np.tile(places, len(places))
        return csc_matrix((-self._rate * hessian.ravel(), (rows, columns)), shape=(network.size, network.size))


def descent_steps(network: Network, start: Point) -> Iterator[Point]:
    """Take the steps of ``torch.optim.SGD``. After the flow, the momentum is that of a steady gradient."""
    lr, momentum = network.lr, network.momentum
    step, _, weights = start
    gradient = network.loss_and_gradient(weights)[1]
    direction = gradient / (1 - momentum) if step else gradient
    while True:
        step, weights = step + 1, weights - lr * direction
        loss, gradient = network.loss_and_gradient(weights)
        direction = momentum * direction + gradient if momentum else gradient
        yield Point(step, loss, weights)


def adam_steps(network: Network, start: Point) -> Iterator[Point]:
    """Take the steps of ``torch.optim.Adam`` or ``AdamW``, from step 0."""
    setup, lr = network.setup, network.lr
    first_decay, second_decay = ADAM_BETAS
    kept = 1 - lr * setup.decay if setup.optimizer == "adamw" else 1.0
    step, _, weights = start
    gradient = network.loss_and_gradient(weights)[1]
    mean, mean_square = np.zeros_like(weights), np.zeros_like(weights)
    while True:
        step += 1
        mean += (1 - first_decay) * (gradient - mean)
        mean_square += (1 - second_decay) * (gradient**2 - mean_square)
        size = np.sqrt(mean_square / (1 - second_decay**step)) + (setup.adam_eps or ADAM_EPS)
        weights = kept * weights - lr / (1 - first_decay**step) * mean / size
        loss, gradient = network.loss_and_gradient(weights)
        yield Point(step, loss, weights)
