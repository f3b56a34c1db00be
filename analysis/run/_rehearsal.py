"""A rehearsal: the user's optimiser on a few neurons, in numpy, with many small steps taken as one.

It tells what the limit of small weights cannot: how far neurons get from a start of a given size.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length
from condensation.analysis.run._mean_fit import USUAL_WIDTH
from condensation.analysis.run._minibatches import batch_mean_square, minibatches
from condensation.analysis.run._setup import ADAM_BETAS, Setup
from condensation.analysis.run._stage import leading_term_error, residual_drift, signal_size
from condensation.analysis.run._step_sizes import MEAN_PACE
from condensation.core import Array
from condensation.multiplicity import ArrayActivation

_MOST_NEURONS = 64  # each stands for width/64 of a wider layer
_MOST_STRIDES = 2500
_PACE = 0.03  # the part of the longest neuron by which a stride may move any, unless one real step does more
_TINY_RATE = 1e-9  # of gradient descent, where none is given: strides then follow gradient flow
_FITTED = 1e-3  # of the first mean residual
_STRIDES_BETWEEN_LOOKS = 4
_LOOSE_TOLERANCE = 0.5  # neurons can still come closer long after the initial stage, but not once it is so far off


@dataclass(frozen=True, eq=False)
class Moment:
    """The rehearsed network after some strides."""

    step: float  # real steps so far
    w: Array  # (m, D)
    a: Array  # (m, K)
    mean_residual: Array  # (K,)
    error: float  # of the theory, by the rule for the initial stage, when that was last applied


def rehearse(setup: Setup, rng: np.random.Generator) -> Iterator[Moment]:
    """Yield the network from ``setup.init_std`` on, until the theory is far off. ``setup.lr`` is needed for Adam."""
    network = _Network(setup, rng)
    rule = _Adam(setup, network.parameters) if setup.adam else _Descent(setup, network.parameters)
    step, stride, error = 0.0, 1.0, 0.0
    for count in range(_MOST_STRIDES):
        with np.errstate(all="ignore"):
            network.evaluate()
            if not np.isfinite(network.residual).all():
                return
            if count % _STRIDES_BETWEEN_LOOKS == 0 or stride == 1:
                error = network.theory_error()
        w, a, _ = network.parameters
        yield Moment(step, w.copy(), a.copy(), network.residual.mean(axis=0), error)
        if error > _LOOSE_TOLERANCE and count:
            return
        with np.errstate(all="ignore"):
            moves = rule.moves(network, stride)
            for parameter, move in zip(network.parameters, moves, strict=True):
                parameter += move
            moved = max(length(moves[0]).max(), 0 if setup.offset else length(moves[1]).max())
            step += stride
            stride = max(1.0, min(stride * min(_PACE * length(w).max() / moved, rule.most_gain), rule.longest(network)))
        if not math.isfinite(step + stride):
            return


class _Network:
    """f(x) = Σⱼ aⱼσ(wⱼ·x) + b, with the same loss as a check has."""

    def __init__(self, setup: Setup, rng: np.random.Generator) -> None:
        assert setup.init_std is not None
        self.setup = setup
        self._act = ArrayActivation(setup.term)
        self.width = setup.width or USUAL_WIDTH
        self.x = input_matrix(setup.data.x, bias=setup.bias)
        count, outputs = min(self.width, _MOST_NEURONS), setup.data.y.shape[1]
        w = setup.init_std * rng.standard_normal((count, self.x.shape[1]))
        w[:, list(setup.frozen)] = 0
        self.parameters = [w, setup.init_std * rng.standard_normal((count, outputs)), np.zeros(outputs)]
        self._batches = minibatches(len(self.x), setup.batch_sizes, 1, rng)

    def evaluate(self) -> None:
        w, a, b = self.parameters
        self._z = w @ self.x.T
        self._rise, self._slope = self._act.rise_and_slope(self._z)
        self._output = self.width / len(w) * (self._rise.T @ a + self.setup.offset * a.sum(axis=0)) + b
        fitted = self._output
        if self.setup.loss == "cross_entropy":
            fitted = np.exp(fitted - fitted.max(axis=1, keepdims=True))
            fitted /= fitted.sum(axis=1, keepdims=True)
        self.residual: Array = self.setup.data.y - fitted

    def theory_error(self) -> float:
        """Apply the rule for the stage. A fit of the mean does not count, as it may be what is being rehearsed."""
        longest = [length(self.parameters[0]).argmax()]
        signal = signal_size(self._rise - self._rise.mean(axis=1, keepdims=True), self.setup.residual)
        taylor_error = leading_term_error(self.setup.term, self._z[longest], self._slope[longest])[0]
        return max(float(taylor_error), float(residual_drift(self._output.T, signal, None)))

    def batch_weights(self, stride: float) -> Array:
        """Return each row's weight, (n, 1), in the mean gradient of so many steps. A whole epoch sees all alike."""
        rows = len(self.x)
        if not self.setup.has_minibatches or (stride > 1 and stride >= len(self.setup.batch_sizes)):
            return np.full((rows, 1), 1 / rows)
        weights = np.zeros((rows, 1))
        for _ in range(round(stride)):
            batch = next(self._batches)[0]
            weights[batch] += 1 / len(batch)
        return np.asarray(weights / weights.sum())

    def pulls(self, weighted_residual: Array, constant_part: Array | None = None) -> list[Array]:
        """Return minus the gradients. ``constant_part`` replaces the sum of the residuals where it moves a constant."""
        total = weighted_residual.sum(axis=0) if constant_part is None else constant_part
        on_w = (self.parameters[1] @ weighted_residual.T * self._slope) @ self.x
        return [on_w, self._rise @ weighted_residual + self.setup.offset * total, total * self.setup.output_bias]

    def row_mean_squares(self) -> list[Array]:
        """Return the mean over the rows of each gradient's square."""
        squares = self.residual**2 / len(self.x)
        on_w = (self.parameters[1] @ self.residual.T * self._slope) ** 2 @ self.x**2 / len(self.x)
        return [on_w, (self._rise + self.setup.offset) ** 2 @ squares, squares.sum(axis=0)]


class _Descent:
    """torch's SGD. A stride of s steps keeps its momentum and its weight decay as s steps would."""

    most_gain = 10.0  # of one stride over the last

    def __init__(self, setup: Setup, parameters: list[Array]) -> None:
        self._setup = setup
        self._momentum = setup.momentum or 0.0
        self._rate = (setup.lr or _TINY_RATE) / (1 - self._momentum)
        self._means = [np.zeros_like(parameter) for parameter in parameters]
        self._stiffness = setup.stiffness(setup.width or USUAL_WIDTH)
        self._first_mean = float(length(setup.first_residual.mean(axis=0))) if setup.mean.any() else 0.0

    def longest(self, network: _Network) -> float:
        is_fitting = length(network.residual.mean(axis=0)) > _FITTED * self._first_mean > 0 and self._stiffness
        return MEAN_PACE / (self._rate * self._stiffness) if is_fitting else math.inf

    def moves(self, network: _Network, stride: float) -> list[Array]:
        time = stride * self._rate
        weighted = network.residual * network.batch_weights(stride)
        total = weighted.sum(axis=0)
        if stride > 1 and self._stiffness:  # the mean relaxes as exp(−stiffness·t), and one long step would overshoot
            relaxed = total * -math.expm1(-time * self._stiffness) / (time * self._stiffness)
            weighted = weighted + (relaxed - total) / len(weighted)
            total = relaxed
        pulls = network.pulls(weighted, total)
        for mean, pull, parameter in zip(self._means, pulls, network.parameters, strict=True):
            mean += (1 - self._momentum**stride) * (pull - self._setup.decay * parameter - mean)
        return [time * mean for mean in self._means]


class _Adam:
    """torch's Adam and AdamW, with the expected square of a batch's gradient in the place of the drawn one's."""

    most_gain = 1.5

    def __init__(self, setup: Setup, parameters: list[Array]) -> None:
        assert setup.lr is not None
        self._setup = setup
        self._rate = setup.lr
        self._steps = 0.0
        self._means = [np.zeros_like(parameter) for parameter in parameters]
        self._squares = [np.zeros_like(parameter) for parameter in parameters]

    def longest(self, _network: _Network) -> float:
        return math.inf

    def moves(self, network: _Network, stride: float) -> list[Array]:
        setup = self._setup
        self._steps += stride
        pulls = seen = network.pulls(network.residual / len(network.x))
        variances: list[Array | float] = [0.0] * len(pulls)
        if setup.batch_noise:
            seen = network.pulls(network.residual * network.batch_weights(stride))
            variances = [
                batch_mean_square(pull, squares, setup.batch_noise) - pull**2
                for pull, squares in zip(pulls, network.row_mean_squares(), strict=True)
            ]
        moves = []
        for k, parameter in enumerate(network.parameters):
            decay = setup.decay * parameter
            in_gradient = 0.0 if setup.optimizer == "adamw" else decay
            self._means[k] += (1 - ADAM_BETAS[0] ** stride) * (seen[k] - in_gradient - self._means[k])
            square = (pulls[k] - in_gradient) ** 2 + variances[k]
            self._squares[k] += (1 - ADAM_BETAS[1] ** stride) * (square - self._squares[k])
            mean = self._means[k] / (1 - ADAM_BETAS[0] ** self._steps)
            size = np.sqrt(self._squares[k] / (1 - ADAM_BETAS[1] ** self._steps)) + (setup.adam_eps or 1e-300)
            moves.append(stride * self._rate * (mean / size - (decay - in_gradient)))
        return moves
