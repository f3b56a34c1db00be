"""Runs that get stuck for a reason that was planted, and healthy ones, for benchmarks/diagnosis.py.

Runs from 1,000 on are the held-out half. They have their own functions, equations and ways of planting each reason.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from recipes import STEPS, Recipe, started
from stuck_problems import Problem, equation, fit, slope
from torch import Tensor, cos, nn, sin

REASONS = ("rank", "readout", "no_gradient", "out_of_range", "linear", "input_scale", "term_scale", "conditioning")
KINDS = (*REASONS, "rate", "saddle", "noise", "shape", "rank", "rate", "healthy", "healthy", "healthy", "healthy")
HELD_FROM = 1000
MOST_ATTEMPTS = 5


def classes(label: Callable[..., Tensor], dim: int) -> Problem:
    found = fit(label, [(-1, 1)] * dim, 400)
    return replace(found, y=found.y[:, 0].long(), held_out=(found.held_out[0], found.held_out[1][:, 0].long()))


def poisson(k: float, *, broadcasts: bool = False) -> Problem:
    """The equation is divided by k², so that both terms are of size 1."""

    def operator(u: Tensor, x: Tensor) -> Tensor:
        source = sin(k * x.detach() + 0.3)
        return slope(slope(u, x), x) / k**2 + (source[:, 0] if broadcasts else source)

    return equation(operator, lambda x: sin(k * x + 0.3), [(-1, 1)], 128, given=((0, 0), (0, 1)))


def forced_decay(k: float, *, broadcasts: bool = False) -> Problem:
    def operator(u: Tensor, t: Tensor) -> Tensor:
        source = cos(k * t.detach()) - k * sin(k * t.detach())
        return (slope(u, t) + u[:, None] - (source[:, 0] if broadcasts else source)) / k

    return equation(operator, lambda t: cos(k * t), [(-1, 1)], 128, given=((0, 0),))


def heat(k: float) -> Problem:
    def operator(u: Tensor, x: Tensor) -> Tensor:
        first = slope(u, x)
        return first[:, 1] - slope(first[:, 0], x)[:, 0] / k**2

    return equation(
        operator, lambda x, t: cos(k * x) * torch.exp(-t), [(-1, 1), (0, 1)], 200, given=((0, 0), (0, 1), (1, 0))
    )


def wave(k: float) -> Problem:
    return equation(
        lambda u, x: slope(slope(u, x), x) / k**2 + u[:, None],
        lambda x: cos(k * x + 0.5),
        [(0, 1)],
        128,
        given=((0, 0), (0, 1)),
    )


class Draw:
    """The choices of one run."""

    def __init__(self, number: int, attempt: int) -> None:
        self.rng, self.is_held = np.random.default_rng([number, attempt]), number >= HELD_FROM
        self.round = number % HELD_FROM // len(KINDS) + 3 * (number % HELD_FROM % len(KINDS) > 11)

    def one_of(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def in_turn(self, settled: list[Any], held: list[Any]) -> Any:
        """The held-out half has the settled half's ways too, after its own."""
        ways = [*held, *settled] if self.is_held else settled
        return ways[self.round % len(ways)]

    def between(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def easy(self, dim: int | None = None, count: int = 300) -> Problem:
        k = self.between(2.5, 4.5)
        functions = [lambda x: sin(k * x + 1), lambda x, y: sin(k * x) * cos(y), lambda x, y, z: k * x * y / 2 + z / 4]
        if self.is_held:
            functions = [
                lambda x: 2 * torch.exp(-k * x**2) - 1,
                lambda x, y: cos(k * (x + y) / 1.5),
                lambda x, y, z: cos(k * x) * y + z**2,
            ]
        dim = dim or self.one_of(1, 2, 3)
        return fit(functions[dim - 1], [(-1, 1)] * dim, count)

    def hard(self) -> Problem:
        k = self.between(30, 45)
        function = (
            (lambda x: x + sin(k * x * (1 + x / 5))) if self.is_held else (lambda x: cos(2 * x) + 0.5 * cos(k * x))
        )
        return fit(function, [(-1, 1)], 400)

    def labels(self) -> Problem:
        if self.is_held:
            return classes(lambda x, y: (x * y > 0).float() + 1.0 * (x * y > 0.25), 2)
        return classes(lambda x, y: (x**2 + y**2 < 0.6).float(), 2)

    def equation(self, low: float, high: float, **more: Any) -> Problem:
        return (forced_decay if self.is_held else poisson)(self.between(low, high), **more)

    def recipe(self, problem: Problem, **fixed: Any) -> Recipe:
        drawn = {
            "form": self.one_of("plain", "plain", "resnet", "modified", "normed"),
            "widths": (self.one_of(24, 32, 48),) * self.one_of(3, 4, 5),
            "activation": "tanh" if problem.residual else self.one_of("tanh", "tanh", "gelu", "silu", "relu"),
        }
        return Recipe(problem, **drawn | fixed)


def moved(
    problem: Problem, x: Callable[[Tensor], Tensor] = lambda x: x, y: Callable[[Tensor], Tensor] = lambda y: y
) -> Problem:
    return replace(problem, x=x(problem.x), y=y(problem.y), held_out=(x(problem.held_out[0]), y(problem.held_out[1])))


def affine(factor: float, shift: float) -> Callable[[Tensor], Tensor]:
    return lambda values: factor * values + shift


def in_code(d: Draw, problem: Problem, fault: str, **fixed: Any) -> Recipe:
    return d.recipe(problem, **{"form": "plain", "fault": fault, "mend": {"fault": ""}} | fixed)


def with_end(d: Draw, problem: Problem, end: str) -> Recipe:
    return d.recipe(problem, end=end, mend={"end": ""})


def nearly_parallel(d: Draw) -> Problem:
    """The target depends on the small difference between two inputs."""
    gap = d.between(0.003, 0.01)
    return moved(d.easy(2), x=lambda x: torch.stack([x[:, 1], x[:, 1] + gap * x[:, 0]], dim=1))


def noisy(d: Draw) -> Recipe:
    problem = d.easy(count=d.one_of(500, 1000))
    noise = d.between(0.2, 0.6) * torch.tensor(d.rng.standard_normal(problem.y.shape), dtype=torch.float32)
    return d.recipe(replace(problem, y=problem.y + noise), activation="tanh", form=d.one_of("plain", "resnet"))


def mislabelled(d: Draw) -> Recipe:
    problem = classes(lambda x, y: (x + y**2 > 0.3).float(), 2)
    flipped = torch.tensor(d.rng.random(len(problem.y)) < 0.25)
    return d.recipe(replace(problem, y=problem.y ^ flipped), activation="tanh", form="plain", lr=3e-4)


def ways(kind: str, d: Draw) -> tuple[list[Callable[[], Recipe]], list[Callable[[], Recipe]]]:
    """Return the ways to plant a reason: those of both halves, and those of the held-out one alone."""
    tanh = {"activation": "tanh"}
    return {
        "rank": (
            [
                lambda: d.recipe(d.hard(), **tanh),
                lambda: d.recipe(d.equation(25, 40), factors=(3, 0.3)),
                lambda: in_code(d, d.easy(3), "equal weights"),
                lambda: d.recipe(d.easy(3), form="plain", widths=(1, 32, 32), mend={"widths": (32, 32, 32)}),
            ],
            [lambda: d.recipe(d.hard(), activation="silu"), lambda: in_code(d, d.labels(), "equal weights", **tanh)],
        ),
        "readout": (
            [lambda: in_code(d, moved(d.easy(), y=affine(d.between(200, 2000), 0)), "new head", **tanh)],
            [lambda: in_code(d, moved(d.easy(), y=affine(100, d.between(200, 900))), "new head", **tanh)],
        ),
        "no_gradient": (
            [
                lambda: in_code(d, d.easy(), "dead layer", activation="relu"),
                lambda: in_code(d, d.easy(2), "plain list"),
                lambda: in_code(d, d.easy(3), "detach"),
            ],
            [
                lambda: in_code(
                    d, moved(d.easy(), y=lambda y: y + 2), "dead end", end="relu", mend={"fault": "", "end": ""}
                ),
                lambda: in_code(d, d.labels(), "left out"),
            ],
        ),
        "out_of_range": (
            [
                lambda: with_end(d, d.easy(), "sigmoid"),
                lambda: with_end(d, moved(d.easy(), y=lambda y: 5 * y), "tanh"),
                lambda: with_end(d, d.labels(), "softmax"),
            ],
            [
                lambda: with_end(d, moved(d.easy(), y=lambda y: y + 0.3), "relu"),
                lambda: with_end(d, d.labels(), "sigmoid"),
            ],
        ),
        "linear": (
            [
                lambda problem=problem: d.recipe(
                    problem(), form=d.one_of("plain", "resnet"), activation="none", mend=tanh
                )
                for problem in (d.easy, d.labels)
            ],
            [lambda: d.recipe(d.equation(3, 5), form="normed", activation="none", mend=tanh)],
        ),
        "input_scale": (
            [
                lambda: d.recipe(moved(d.easy(), x=affine(*[d.between(500, 5000)] * 2))),
                lambda: d.recipe(moved(d.easy(), x=affine(d.between(1e-5, 1e-3), 0))),
                lambda: d.recipe(moved(d.easy(), x=affine(1, d.between(100, 2000)))),
            ],
            [
                lambda: d.recipe(moved(d.easy(3), x=lambda x: x * torch.tensor([1e-2, 1e3, 1]))),
                lambda: d.recipe(moved(d.labels(), x=lambda x: 10 * x + 2000)),
            ],
        ),
        "term_scale": (
            [
                lambda: d.recipe(d.equation(3, 6), factors=(1, d.between(1e-4, 1e-3))),
                lambda: d.recipe(wave(d.between(4, 5.5)), factors=(d.between(300, 3000), 1)),
            ],
            [
                lambda: d.recipe(heat(d.between(2, 3)), factors=(d.between(300, 3000), 1)),
                lambda: d.recipe(d.equation(3, 6), factors=(d.between(1e-4, 1e-3), 1)),
            ],
        ),
        "conditioning": (
            [
                lambda: d.recipe(nearly_parallel(d), **tanh),
                lambda: d.recipe(nearly_parallel(d), optimizer="SGD", lr=0.05, **tanh),
            ],
            [lambda: d.recipe(nearly_parallel(d), optimizer="RMSprop", lr=1e-4, activation="gelu")],
        ),
        "rate": (
            [
                lambda: d.recipe(d.easy(), lr=d.between(1e-7, 3e-6)),
                lambda: d.recipe(d.easy(), lr=d.between(0.05, 0.2), **tanh),
                lambda: d.recipe(d.easy(), optimizer="SGD", lr=d.between(1e-5, 1e-4)),
                lambda: d.recipe(d.easy(), optimizer="RMSprop", lr=d.between(0.01, 0.03), **tanh),
            ],
            [
                lambda: d.recipe(d.labels(), lr=d.between(1e-7, 3e-6)),
                lambda: d.recipe(d.equation(3, 5), optimizer="RMSprop", lr=d.between(0.01, 0.03)),
            ],
        ),
        "saddle": ([lambda: small_start(d, "tanh", 1.0, 0.1)], [lambda: small_start(d, "silu", 0.5, 0.03)]),
        "noise": ([lambda: noisy(d)], [lambda: mislabelled(d)]),
        "shape": (
            [
                lambda: d.recipe(d.equation(3, 5, broadcasts=True), fault="square", mend={"fault": ""}),
                lambda: in_code(d, d.easy(), "flat targets"),
            ],
            [],
        ),
        "healthy": (
            [
                lambda problem=problem: d.recipe(problem(), steps=d.one_of(100, 300, 1000, 3000))
                for problem in (d.easy, d.easy, d.labels, lambda: d.equation(2, 5), d.easy)
            ],
            [lambda: d.recipe(heat(d.between(1.5, 3)), steps=d.one_of(300, 1000, 3000))],
        ),
    }[kind]


def small_start(d: Draw, activation: str, slope_at_0: float, lr: float) -> Recipe:
    """The weights are about so small that the plateau lasts for 3,000 to 6,000 steps. Most of the target is linear."""
    problem = fit(lambda x, y: torch.tanh(2 * x - y) + (0.3 if d.is_held else 0), [(-1, 1)] * 2, 300)
    recipe = d.recipe(problem, form="plain", optimizer="SGD", lr=lr, activation=activation)
    depth = len(recipe.widths)
    row_length = (d.between(3000, 6000) * lr * slope_at_0**depth / 0.6) ** (-1 / (depth - 1))
    return replace(recipe, std=row_length / recipe.widths[0] ** 0.5)


@dataclass
class Run:
    kind: str
    recipe: Recipe
    model: nn.Module
    optimizer: torch.optim.Optimizer
    attempt: int
    steps_to_drop: int | None = None


def recipe_of(number: int, attempt: int) -> tuple[str, Recipe]:
    kind, d = KINDS[number % HELD_FROM % len(KINDS)], Draw(number, attempt)
    if kind == "healthy":
        d.round = number
    recipe = d.in_turn(*ways(kind, d))()
    if recipe.fault == "square":  # the same draws again, without the fault
        d = Draw(number, attempt)
        recipe = replace(recipe, mend={"problem": d.equation(3, 5)})
    return kind, recipe


def planted(number: int) -> Run | None:
    """Draw again until plain training shows that a run is what it is meant to be. No diagnosis has a say in that."""
    for attempt in range(MOST_ATTEMPTS):
        kind, recipe = recipe_of(number, attempt)
        model, optimizer = started(recipe, number + attempt)
        losses = [recipe.step(model, optimizer) for _ in range(recipe.steps)]
        run, last = Run(kind, recipe, model, optimizer, attempt), np.median(losses[-recipe.steps // 10 :])
        error = recipe.problem.error(model)
        if kind == "healthy":  # its error is under 3%, or its loss halves while the steps double
            twin = copy.deepcopy((model, optimizer))
            later = [recipe.step(*twin) for _ in range(recipe.steps * (error > 0.03))]
            if error <= 0.03 or np.median(later[-recipe.steps // 10 :]) < last / 2:
                return run
        elif kind == "saddle":  # its loss halves within five times the steps, but not at once
            twin = copy.deepcopy((model, optimizer))
            steps = next((k for k in range(4 * STEPS * (error > 0.7)) if recipe.step(*twin) < last / 2), 0)
            if steps > STEPS // 10:
                return replace(run, steps_to_drop=steps)
        elif np.isfinite(last) and last > 0.7 * np.median(losses[STEPS * 4 // 10 : STEPS // 2]):
            # The loss fell by under 30% in the second half. The error is over 10%, unless it cannot show the fault.
            if error > 0.1 or kind == "noise" or recipe.end in ("softmax", "sigmoid"):
                return run
        elif kind == "term_scale" and error > 0.1 and np.isfinite(last):
            return run
    return None
