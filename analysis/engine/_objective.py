"""What the engine needs to know of whatever is trained. All weights are one vector."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from condensation.core import Array, Indices


class Point(NamedTuple):
    step: float  # not a whole number on the flow; infinite if the weights stay as they are for ever
    loss: float
    weights: Array
    is_stepped: bool = False  # it was reached by the optimiser's own rule, and not along the flow


class Hessian(Protocol):
    """That of the loss at some weights."""

    def times(self, change: Array) -> Array:
        """Return its product with a change of the weights."""

    def bound(self) -> float:
        """Return a cheap upper bound on its largest eigenvalue."""

    def stiff_block(self, least: float, most_weights: int) -> tuple[Indices, Array]:
        """Return the places of the weights along which it exceeds ``least``, and its block for those."""

    def constant_block(self) -> tuple[Indices, Array]:
        """Return the same for the weights that fit a constant while all others are small."""


class Objective(Protocol):
    """A loss as a function of the weights, without weight decay."""

    size: int  # the number of weights
    groups: Indices  # (m, k), the places of weights that grow and shrink together, such as one neuron's
    matrices: Sequence[Indices]  # the places of each weight matrix, in its shape
    n_passes: int  # over the data so far, which measures the work done
    is_smooth: bool  # the gradient has no jumps
    wakes_together: bool  # small groups grow at one pace, whatever their size
    has_constant: bool  # some weights can fit a constant while the others are small
    shares_constant: bool  # all groups have a part in that

    def loss(self, weights: Array) -> float: ...

    def loss_and_gradient(self, weights: Array) -> tuple[float, Array]: ...

    def hessian(self, weights: Array) -> Hessian: ...

    def largest_input_weight(self, weights: Array) -> float:
        """Return the size that tells whether anything but a constant has grown."""


def largest_curvature(hessian: Hessian, size: int) -> float:
    """Return the largest eigenvalue, to about 1%."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    operator = LinearOperator((size, size), hessian.times, dtype=float)
    start = np.random.default_rng(0).standard_normal(size)
    return float(eigsh(operator, 1, which="LA", v0=start, ncv=min(size, 8), tol=1e-2)[0][0])
