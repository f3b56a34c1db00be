"""What the engine needs to know of whatever is trained. All weights are one vector."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from condensation.core import Array, Indices


class Point(NamedTuple):
    step: float  # not a whole number on the flow; infinite if the weights stay as they are for ever
    loss: float
    weights: Array
    is_stepped: bool = False  # it was reached by the optimiser's own rule, and not along the flow


class Expansion(Protocol):
    """The loss to second order about some weights."""

    weights: Array
    loss: float
    gradient: Array

    def times(self, change: Array) -> Array:
        """Return the product of the Hessian with a change of the weights."""


class Objective(Protocol):
    """A loss as a function of the weights, without weight decay."""

    size: int  # the number of weights
    n_passes: int  # over the data so far, which measures the work done
    is_smooth: bool  # the gradient has no jumps
    wakes_together: bool  # small neurons grow at one pace, whatever their size

    @property
    def matrices(self) -> Sequence[Indices]:
        """The places of each weight matrix, in its shape."""

    def loss(self, weights: Array) -> float: ...

    def loss_and_gradient(self, weights: Array) -> tuple[float, Array]: ...

    def expansion(self, weights: Array) -> Expansion: ...

    def sizes(self, weights: Array) -> Array:
        """Return for each weight the root-mean-square size of those that grow with it, such as its neuron's."""

    def largest_input_weight(self, weights: Array) -> float:
        """Return the size that tells whether anything but a constant has grown."""
