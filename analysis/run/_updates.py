"""The optimisers' update rules, in numpy. Each takes a gradient to the step against it, in units of the rate.

A rule may be asked for a *stride* of several steps with one gradient, and then keeps its averages as they would.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from condensation.analysis.geometry import length
from condensation.core import Array, Indices

_LEAST_TRACTABLE = 5.0  # RAdam takes plain steps until its average of squares spans about this many gradients


@dataclass(eq=False)
class Memory:
    """What an optimiser keeps from step to step."""

    settings: Mapping[str, Any]  # by torch's names
    matrices: Sequence[Indices] = ()  # the places of each weight matrix in the vector of all weights
    time: float = 0.0  # steps so far, with those of the present stride
    stride: float = 1.0
    kept: dict[str, Any] = field(default_factory=dict)

    def faded_sum(self, name: str, value: Array, fading: float) -> Array:
        """Return the sum of the values so far, each multiplied by ``fading`` for every step since."""
        if self.stride != 1:
            value = value * (self.stride if fading == 1 else (1 - fading**self.stride) / (1 - fading))
        if name not in self.kept:
            self.kept[name] = np.zeros_like(value)
        total: Array = self.kept[name]
        total *= fading**self.stride
        total += value
        return total

    def weight(self, fading: float) -> float:
        """Return what a faded sum must be multiplied by to be a mean."""
        return float((1 - fading) / (1 - fading**self.time))

    def root_mean_square(self, square: Array) -> Array:
        """Return Adam's divisor, eps included."""
        fading = self.settings["betas"][1]
        mean = self.faded_sum("square", square, fading)
        if self.settings.get("amsgrad"):
            mean = self.kept["most"] = np.maximum(self.kept.get("most", 0.0), mean)
        size = np.sqrt(mean)
        size *= math.sqrt(self.weight(fading))
        size += self.settings["eps"]
        return size


def descent(memory: Memory, gradient: Array, _square: Array) -> Array:
    momentum = memory.settings["momentum"]
    if not momentum:
        return gradient
    damping = memory.settings["dampening"] if "mean" in memory.kept else 0.0  # torch leaves the first one whole
    total = memory.faded_sum("mean", (1 - damping) * gradient, momentum)
    return gradient + momentum * total if memory.settings["nesterov"] else total


def adam(memory: Memory, gradient: Array, square: Array) -> Array:
    fading = memory.settings["betas"][0]
    size = memory.root_mean_square(square)
    step = np.divide(memory.faded_sum("mean", gradient, fading), size, out=size)
    step *= memory.weight(fading)
    return step


def rmsprop(memory: Memory, gradient: Array, square: Array) -> Array:
    fading = memory.settings["alpha"]
    size = np.sqrt((1 - fading) * memory.faded_sum("square", square, fading)) + memory.settings["eps"]
    return memory.faded_sum("mean", gradient / size, memory.settings["momentum"])


def adagrad(memory: Memory, gradient: Array, square: Array) -> Array:
    size = np.sqrt(memory.faded_sum("square", square, 1.0)) + memory.settings["eps"]
    return np.asarray(gradient / size / (1 + (memory.time - 1) * memory.settings["lr_decay"]))


def adamax(memory: Memory, gradient: Array, square: Array) -> Array:
    first, second = memory.settings["betas"]
    before = memory.kept.get("most", 0.0) * second**memory.stride
    memory.kept["most"] = np.maximum(before, np.sqrt(square) + memory.settings["eps"])
    return np.asarray(memory.weight(first) * memory.faded_sum("mean", gradient, first) / memory.kept["most"])


def nadam(memory: Memory, gradient: Array, square: Array) -> Array:
    fading, rise = memory.settings["betas"][0], memory.settings["momentum_decay"]
    now, coming = (fading * (1 - 0.5 * 0.96 ** (time * rise)) for time in (memory.time, memory.time + 1))
    product = memory.kept["product"] = memory.kept.get("product", 1.0) * now**memory.stride
    mean = (1 - fading) * memory.faded_sum("mean", gradient, fading)
    ahead = gradient * (1 - now) / (1 - product) + mean * coming / (1 - product * coming)
    return np.asarray(ahead / memory.root_mean_square(square))


def radam(memory: Memory, gradient: Array, square: Array) -> Array:
    first, second = memory.settings["betas"]
    mean = memory.weight(first) * memory.faded_sum("mean", gradient, first)
    size = np.sqrt((1 - second) * memory.faded_sum("square", square, second)) + memory.settings["eps"]
    unfilled = second**memory.time
    longest = 2 / (1 - second) - 1
    span = longest - 2 * memory.time * unfilled / (1 - unfilled)
    if span <= _LEAST_TRACTABLE:
        return mean
    rectifier = (span - 4) * (span - 2) * longest / ((longest - 4) * (longest - 2) * span)
    return np.asarray(mean * math.sqrt(rectifier * (1 - unfilled)) / size)


def lion(memory: Memory, gradient: Array, _square: Array) -> Array:
    first, second = memory.settings["betas"]
    step = np.sign(first * (1 - second) * memory.kept.get("mean", 0.0) + (1 - first) * gradient)
    memory.faded_sum("mean", gradient, second)
    return np.asarray(step)


def muon(memory: Memory, gradient: Array, _square: Array) -> Array:
    settings = memory.settings
    momentum = settings["momentum"]
    mean = (1 - momentum) * memory.faded_sum("mean", gradient, momentum)
    pull = gradient + momentum * (mean - gradient) if settings["nesterov"] else mean
    step = np.zeros_like(gradient)
    for places in memory.matrices:
        rows, columns = places.shape
        stretch = math.sqrt(max(1, rows / columns))
        if settings["adjust_lr_fn"] == "match_rms_adamw":
            stretch = 0.2 * math.sqrt(max(rows, columns))
        step[places] = stretch * _levelled(pull[places], settings)
    return step


def _levelled(matrix: Array, settings: Mapping[str, Any]) -> Array:
    """Bring all singular values near 1, by Newton–Schulz steps.

    Torch does so in bfloat16, and the steps magnify its rounding several hundred times. So it is rounded here too.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = _in_bfloat16(matrix.T if is_tall else matrix)
    x = _in_bfloat16(x / _in_bfloat16(np.maximum(length(x.ravel()), settings["eps"])))
    linear, cubic, quintic = settings["ns_coefficients"]
    for _ in range(settings["ns_steps"]):
        gram = _in_bfloat16(x @ x.T)
        x = _in_bfloat16(linear * x + _in_bfloat16(cubic * gram + quintic * gram @ gram) @ x)
    return x.T if is_tall else x


def _in_bfloat16(values: Array) -> Array:
    """Round to its eight binary digits."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fractions * 256) / 256, exponents))
