"""A rehearsal: the user's optimiser on a few neurons, followed roughly through the initial stage.

It tells what the limit of small weights cannot: how far neurons get from a start of a given size.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.engine._flow import Accuracy
from condensation.analysis.engine._motion import Motion
from condensation.analysis.engine._network import Network
from condensation.analysis.engine._objective import Point
from condensation.analysis.geometry import length
from condensation.analysis.run import USUAL_WIDTH, Setup, Stage, batch_variance, leading_term_error, minibatches
from condensation.core import Array

_MOST_NEURONS = 64  # each stands for width/64 of a wider layer
_MOST_PASSES = 6000
_LOOSE_TOLERANCE = 0.5  # neurons can still come closer long after the initial stage, but not once it is so far off
_EPOCHS_IN_A_STRIDE = 8  # of the flow, from which the batches' jitter has averaged out
# Only angles are wanted, and no times. So the flow may run ahead of the optimiser, and may chatter along a kink.
_ANGLES_ONLY = Accuracy(
    tolerance=1e-3, kink_tolerance=3e-3, lags=18.0, lags_on_kinks=6.0, most_move=0.03, resolves_seeds=False
)


@dataclass(frozen=True, eq=False)
class Moment:
    """The rehearsed network at some step."""

    step: float
    w: Array  # (m, D)
    a: Array  # (m, K)
    mean_residual: Array  # (K,)
    error: float  # of the theory, by the rule for the initial stage


def rehearse(setup: Setup, rng: np.random.Generator) -> Iterator[Moment]:
    """Yield the network from ``setup.init_std`` on, until the theory is far off. Only a flow needs no rate."""
    assert setup.init_std is not None
    network = Network(replace(setup, width=setup.width or USUAL_WIDTH), most_neurons=_MOST_NEURONS)
    w = setup.init_std * rng.standard_normal((network.width, network.n_inputs))
    w[:, list(setup.frozen)] = 0
    a = setup.init_std * rng.standard_normal((network.width, network.n_outputs))
    points = _points(network, network.joined(w, a, np.zeros(network.n_outputs)), rng)
    # A fit of the mean does not count, as it may be what is rehearsed.
    stage = Stage(setup.misfit, fits_mean=True, is_coupled=setup.is_coupled)
    while network.n_passes < _MOST_PASSES:
        with np.errstate(all="ignore"):
            point = next(points, None)
            if point is None or not math.isfinite(point.loss + point.step):
                return
            moment = _moment(network, stage, point)
        yield moment
        if moment.error > _LOOSE_TOLERANCE and point.step:
            return


def _points(network: Network, initial: Array, rng: np.random.Generator) -> Iterator[Point]:
    setup = network.setup
    start = Point(0.0, network.loss(initial), initial)
    yield start
    if setup.has_minibatches:
        accuracy = replace(_ANGLES_ONLY, shortest_stride=_EPOCHS_IN_A_STRIDE * len(setup.batch_sizes))
        yield from Motion(network, setup.optimizer, initial, accuracy, _Batches(network, rng)).points(start, math.inf)
    else:
        yield from Motion(network, setup.optimizer, initial, _ANGLES_ONLY).points(start, math.inf)


def _moment(network: Network, stage: Stage, point: Point) -> Moment:
    w, a, _ = network.parts(point.weights)
    z = w @ network.x.T
    rise, slope = network.act.rise_and_slope(z)
    output = network.output(point.weights, rise)
    longest = [length(w).argmax()]
    taylor_error = leading_term_error(network.setup.term, z[longest], slope[longest])[0]
    error = max(float(taylor_error), float(stage.drift(output, stage.signal(rise))))
    return Moment(point.step, w, a, -network.loss_and_error(output)[1].sum(axis=1), error)


class _Batches:
    """A ``Sampler``. A single step sees one batch. A stride sees the mean of its batches, and their variance."""

    def __init__(self, network: Network, rng: np.random.Generator) -> None:
        self._network = network
        self._sizes = network.setup.batch_sizes
        self._batches = minibatches(len(network.x), self._sizes, 1, rng)

    def __call__(self, weights: Array, stride: float) -> tuple[float, Array, Array | None]:
        network = self._network
        loss, gradient = network.loss_and_gradient(weights, self._row_factors(round(stride)))
        if round(stride) == 1:
            return loss, gradient, None
        # The mean of several batches keeps a part of the noise, which shows in its own square.
        unseen = 1.0 if stride >= len(self._sizes) else 1 - 1 / round(stride)
        return (
            loss,
            gradient,
            unseen * batch_variance(gradient, network.row_mean_squares(weights), network.setup.batch_noise),
        )

    def _row_factors(self, count: int) -> Array | None:
        """Return what turns the mean over all rows into that over so many batches. An epoch sees all rows alike."""
        if count > 1 and count >= len(self._sizes):
            return None
        factors = np.zeros(len(self._network.x))
        for batch in itertools.islice(self._batches, count):
            factors[batch[0]] += 1 / batch.size
        return np.asarray(factors / factors.mean())
