"""An optimiser as a value, and the table of those that we know. Nothing outside this file asks which one it is."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from condensation.analysis.run._updates import Memory, adagrad, adam, adamax, descent, lion, muon, nadam, radam, rmsprop
from condensation.core import Array, Indices

TINY_EPS = 1e-300  # an eps above the gradients, which scale as stdᵖ, would turn an optimiser into gradient descent
TINY_GRADIENT = 2.0**-100  # times a gradient of size 1, it stands for the gradient of very small weights


class Geometry(enum.Enum):
    """The set on which a growing neuron climbs F. It is the unit ball of the norm in which a step is steepest."""

    SPHERE = enum.auto()  # a step is along the gradient
    CUBE = enum.auto()  # each weight moves at about the rate, the way of its own gradient
    NONE = enum.auto()  # a neuron's step depends on the other neurons, so it has no path of its own


@dataclass(frozen=True, eq=False, kw_only=True)
class Optimizer:
    """An update rule with its settings."""

    name: str
    title: str  # in words
    torch_name: str  # of the class that a check trains with; it calls none of our rules
    geometry: Geometry
    rule: Callable[[Memory, Array, Array], Array]
    settings: Mapping[str, Any]  # all that the rule reads, by torch's names and at first with torch's defaults
    usual_lr: float = 1e-3  # torch's default
    lr: float | None = None  # None where the user left it open
    has_own_eps: bool = False  # the user chose ``eps``, so a check may not make it tiny
    least_eps: float = TINY_EPS  # that its arithmetic allows
    decays_apart: bool = False  # weight decay shrinks the weights directly, and is no part of the gradient
    knows_batch_noise: bool = True  # our law for minibatches holds: it divides by the root of a mean square
    is_ordinary: bool = False  # it asks for training at one rate, with nothing solved for
    traps_neurons: bool = False  # its steps never change length, so a small neuron can hop to and fro for ever
    takes_matrices: bool = False  # torch's class takes no other parameters
    is_users_own: bool = False  # it was read from an instance
    why_no_lines: str = ""

    @property
    def has_flow(self) -> bool:
        """Whether small steps follow gradient flow. If not, a step is about as long as the rate, at any gradient."""
        return self.geometry is Geometry.SPHERE

    @property
    def fits_mean_first(self) -> bool:
        """The gradient of a constant output is far larger than a small neuron's, which only a flow heeds."""
        return self.has_flow

    @property
    def on_cube(self) -> bool:
        return self.geometry is Geometry.CUBE

    @property
    def condenses(self) -> bool:
        return self.geometry is not Geometry.NONE

    @property
    def momentum(self) -> float:
        return float(self.settings.get("momentum", 0.0))

    @property
    def decay(self) -> float:
        return float(self.settings["weight_decay"])

    @property
    def has_own_decay(self) -> bool:
        return self.decay not in (0, OPTIMIZERS[self.name].decay)

    @property
    def decay_in_gradient(self) -> float:
        return 0.0 if self.decays_apart or self.settings.get("decoupled_weight_decay") else self.decay

    @property
    def eps(self) -> float:
        """What is added to the divisor of a step; 0 if there is none."""
        return float(self.settings.get("eps", 0.0))

    @property
    def speed(self) -> float:
        """For a flow: how many times its rate a step is, once momentum has built up."""
        return float(1 - self.settings["dampening"]) / (1 - self.momentum) if self.momentum else 1.0

    @property
    def lag(self) -> float:
        """For a flow: the steps by which the optimiser falls behind it, in each e-fold of growth."""
        return (1 + self.momentum) / (2 * (1 - self.momentum))

    @property
    def stable_product(self) -> float:
        """For a flow: the rate times the loss's curvature from which the steps swing ever wider."""
        if self.settings["nesterov"]:
            return 2 * (1 + self.momentum) / (1 + 2 * self.momentum)
        return 2 * (1 + self.momentum) / (self.speed * (1 - self.momentum))

    def at_rate(self, lr: float | None) -> Self:
        return replace(self, lr=lr)

    def with_tiny_eps(self) -> Self:
        """Return it with an ``eps`` that is far below any gradient, unless the user chose one."""
        if self.has_own_eps or not self.eps:
            return self
        return replace(self, settings={**self.settings, "eps": self.least_eps})

    def in_the_limit(self) -> Self:
        """Return it without the settings that do not count for tiny weights in small steps."""
        settings = {**self.settings, "weight_decay": 0.0}
        if self.has_flow:
            settings = dict(OPTIMIZERS[self.name].settings)
        return replace(
            self, settings=settings, lr=None, has_own_eps=False, is_ordinary=False, is_users_own=False
        ).with_tiny_eps()

    def start(self, matrices: Sequence[Indices] = (), steady_gradient: Array | None = None) -> Memory:
        """Return the memory before the first step, or for a flow after many steps with one gradient."""
        kept = {} if steady_gradient is None else {"mean": self.speed * steady_gradient}
        return Memory(self.settings, matrices, kept=kept)

    def direction(self, memory: Memory, gradient: Array, variance: Array | None = None, stride: float = 1) -> Array:
        """Return one step, against which the weights move, in units of the rate and without weight decay.

        ``variance`` is that of the minibatches' gradients about ``gradient``, where that stands for many of them.
        """
        memory.time += stride
        memory.stride = stride
        square = gradient if self.has_flow else gradient * gradient  # descent does not read it
        return self.rule(memory, gradient, square if variance is None else square + variance)

    def step(
        self, memory: Memory, weights: Array, gradient: Array, variance: Array | None = None, stride: float = 1
    ) -> Array:
        """Return the weights after ``stride`` steps."""
        assert self.lr is not None
        if self.decay_in_gradient:
            gradient = gradient + self.decay * weights
        elif self.decay:
            weights = weights * (1 - self.lr * self.decay) ** stride
        return weights - stride * self.lr * self.direction(memory, gradient, variance, stride)

    def paces(self, steps: int) -> Array:
        """Return the length of each step under a steady, tiny gradient, in units of the rate. For Adam it is 1."""
        ideal = self.in_the_limit()
        if not ideal.on_cube:
            return np.ones(steps)
        memory, gradient = ideal.start(), np.full(1, TINY_GRADIENT)
        return np.array([ideal.direction(memory, gradient)[0] for _ in range(steps)]).round(9)

    def even_rates(self, steps: int) -> Array:
        """Return the rates at which each of those steps has length 1, or else is negligible."""
        paces = self.paces(steps)
        return 1 / np.where(paces > 0, paces, 1)


_DESCENT = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0}
_MOMENTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}

GRADIENT_DESCENT = Optimizer(
    name="gd", title="gradient descent", torch_name="SGD", geometry=Geometry.SPHERE, rule=descent, settings=_DESCENT
)
_ADAM = Optimizer(
    name="adam",
    title="Adam",
    torch_name="Adam",
    geometry=Geometry.CUBE,
    rule=adam,
    settings={**_MOMENTS, "amsgrad": False},
)
_LION = Optimizer(
    name="lion",
    title="Lion",
    torch_name="Lion",
    geometry=Geometry.CUBE,
    rule=lion,
    settings={"betas": (0.9, 0.99), "weight_decay": 0.0},
    usual_lr=1e-4,
    decays_apart=True,
    knows_batch_noise=False,
)
SIGN_DESCENT = replace(
    _LION, name="signsgd", title="sign descent", settings={"betas": (0.0, 0.0), "weight_decay": 0.0}, traps_neurons=True
)


def _on_cube(title: str, rule: Callable[..., Array], settings: Mapping[str, Any], **others: Any) -> Optimizer:
    """Return a row for one of torch's optimisers that rescale each weight's gradient."""
    return replace(_ADAM, name=title.lower(), title=title, torch_name=title, rule=rule, settings=settings, **others)


_ROWS = (
    GRADIENT_DESCENT,
    _ADAM,
    replace(GRADIENT_DESCENT, name="sgd", title="SGD", is_ordinary=True),
    _on_cube("AdamW", adam, {**_ADAM.settings, "weight_decay": 0.01}, decays_apart=True, is_ordinary=True),
    _on_cube("RMSprop", rmsprop, {"alpha": 0.99, "momentum": 0.0, "eps": 1e-8, "weight_decay": 0.0}, usual_lr=0.01),
    _on_cube("Adagrad", adagrad, {"lr_decay": 0.0, "eps": 1e-10, "weight_decay": 0.0}, usual_lr=0.01),
    _on_cube("Adamax", adamax, _MOMENTS, usual_lr=2e-3, knows_batch_noise=False),
    _on_cube("NAdam", nadam, {**_MOMENTS, "momentum_decay": 4e-3}, usual_lr=2e-3),
    _on_cube("RAdam", radam, _MOMENTS),
    _LION,
    SIGN_DESCENT,
    Optimizer(
        name="muon",
        title="Muon",
        torch_name="Muon",
        geometry=Geometry.NONE,
        rule=muon,
        settings={
            "momentum": 0.95,
            "nesterov": True,
            "ns_coefficients": (3.4445, -4.775, 2.0315),
            "ns_steps": 5,
            "adjust_lr_fn": None,
            "eps": 1e-7,
            "weight_decay": 0.1,
        },
        least_eps=1e-15,  # it squares gradients in the range of float32
        decays_apart=True,
        is_ordinary=True,
        takes_matrices=True,
        why_no_lines="it gives all singular values of a layer's step one size, so the neurons spread over all "
        "directions that the gradient has, weak or strong",
    ),
)
OPTIMIZERS = {row.name: row for row in _ROWS}
