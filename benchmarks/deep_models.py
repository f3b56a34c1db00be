"""Random deep models with their data, for benchmarks/deep.py. Nothing here calls the package."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

SEED = 25
FAMILIES = ("smooth", "ReLU", "skips", "gated", "attention", "convolutional", "physics-informed")
SMOOTH = {"tanh": torch.tanh, "gelu": functional.gelu, "silu": functional.silu, "sin": torch.sin}
ROWS = 48


class Chain(nn.Module):
    """Hidden layers one after the other. With ``skips``, each but the first adds to its input."""

    def __init__(self, layers: list[nn.Module], out: nn.Module, act: Callable[[Tensor], Tensor], skips: bool) -> None:
        super().__init__()
        self.hidden, self.out, self.act, self.skips = nn.ModuleList(layers), out, act, skips

    def forward(self, x: Tensor) -> Tensor:
        for k, layer in enumerate(self.hidden):
            x = x + self.act(layer(x)) if self.skips and k else self.act(layer(x))
        return self.out(x.mean(dim=-1) if x.ndim > 2 else x)


class Gated(nn.Module):
    """A gated unit, and then plain layers."""

    def __init__(self, inputs: int, width: int, rest: Chain, gate: Callable[[Tensor], Tensor], bias: bool) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(inputs, width, bias), nn.Linear(inputs, width, bias)
        self.rest, self.act = rest, gate

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(self.act(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    """One softmax head that the last token reads, and then plain layers."""

    def __init__(self, inputs: int, width: int, rest: Chain, bias: bool) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(inputs, width, bias=False), nn.Linear(inputs, width, bias=False)
        self.value, self.rest = nn.Linear(inputs, width, bias), rest

    def forward(self, x: Tensor) -> Tensor:
        scores = self.query(x[:, -1:]) @ self.key(x).mT / self.key.out_features**0.5
        return self.rest((scores.softmax(dim=-1) @ self.value(x))[:, 0])


@dataclass
class Problem:
    family: str
    about: str
    model: nn.Module  # with weights from N(0, 1)
    x: Tensor
    y: Tensor | None
    residual: Callable[[nn.Module], Any] | None
    path: int  # the fewest matrices between the inputs and the output
    width: int
    rng: np.random.Generator

    def start(self, std: float) -> nn.Module:
        model = copy.deepcopy(self.model)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter *= std
        return model

    @property
    def arguments(self) -> dict[str, Any]:
        if self.residual is not None:
            return {"data": self.x, "residual": self.residual}
        return {"data": (self.x, self.y), "loss": self.criterion}

    @property
    def criterion(self) -> nn.Module:
        return nn.MSELoss() if self.y.is_floating_point() else nn.CrossEntropyLoss()

    def loss(self, model: nn.Module) -> Tensor:
        if self.residual is not None:
            return sum(term.square().mean() for term in self.residual(model))
        return self.criterion(model(self.x), self.y)


def draw(number: int) -> Problem:
    rng = np.random.default_rng([SEED, number])
    family = FAMILIES[number % len(FAMILIES)]
    depth, width, inputs = int(rng.integers(2, 7)), int(rng.choice([8, 12, 16])), int(rng.integers(2, 6))
    bias = bool(rng.random() < 0.5)
    name = str(rng.choice(list(SMOOTH)))
    if family == "ReLU" or (family in ("skips", "convolutional") and rng.random() < 0.3):
        name = "relu"
    act = SMOOTH.get(name, torch.relu)
    kind = "equation" if family == "physics-informed" else rng.choice(["one output", "classes"], p=[0.8, 0.2])
    outputs = 3 if kind == "classes" else 1

    def chain(first: int, count: int, skips: bool = False) -> Chain:
        layers = [nn.Linear(width if k else first, width, bias) for k in range(count)]
        return Chain(layers, nn.Linear(width, outputs, bias), act, skips)

    x, path = torch.tensor(rng.standard_normal((ROWS, inputs))), depth + 1
    features = x
    if family == "gated":  # the gate and its partner are two of the hidden layers
        is_swiglu = rng.random() < 0.5
        gate, name = (functional.silu, f"SwiGLU, {name}") if is_swiglu else (torch.sigmoid, f"GLU, {name}")
        model, path = Gated(inputs, width, chain(width, depth - 2), gate, bias), depth + is_swiglu
    elif family == "attention":  # queries, keys and values are three
        x = torch.tensor(rng.standard_normal((ROWS, 4, inputs)))
        depth = max(depth, 3)
        model, path = Attention(inputs, width, chain(width, depth - 3), bias), depth - 1
        features = x.mean(dim=1) + x[:, -1] / 2
    elif family == "convolutional":
        x = torch.tensor(rng.standard_normal((ROWS, 2, 1)) + rng.standard_normal((ROWS, 2, 6)))
        layers = [nn.Conv1d(width if k else 2, width, 1 if k > 1 else 2, bias=bias) for k in range(depth)]
        model, features = Chain(layers, nn.Linear(width, outputs, bias), act, False), x[:, :, 2:4].flatten(1) / 1.4
    elif family == "physics-informed":
        x, model = torch.linspace(-1, 1, 24, dtype=torch.float64)[:, None], chain(1, depth)
    else:
        model = chain(inputs, depth, skips=family == "skips")
        path = 2 if family == "skips" else path
    model.double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.tensor(rng.standard_normal(tuple(parameter.shape))))
    about = f"{depth} × {width}, {name}, {'biases' if bias else 'no biases'}, {kind}"
    if kind == "equation":
        return Problem(family, about, model, x, None, _equation(x, rng), path, width, rng)
    return Problem(family, about, model, x, _targets(features.numpy(), outputs, rng), None, path, width, rng)


def _targets(x: np.ndarray, outputs: int, rng: np.random.Generator) -> Tensor:
    hidden = np.sin(x @ rng.standard_normal((x.shape[1], 3)) / np.sqrt(x.shape[1]) + rng.uniform(0, 6, 3))
    y = (hidden * [1, 0.6, 0.3]) @ rng.standard_normal((3, outputs))
    y = (y - y.mean(axis=0)) / y.std(axis=0)
    return torch.tensor(y.argmax(axis=1) if outputs > 1 else y + rng.uniform(-0.5, 0.5))


def _equation(points: Tensor, rng: np.random.Generator) -> Callable[[nn.Module], Any]:
    """u′ + a·u = f or −u″/10 + a·u = f, with the values at the ends, for a random smooth solution."""
    frequency, phase, a = rng.uniform(1, 2), rng.uniform(-1, 1), rng.uniform(0.3, 1)
    is_second_order = rng.random() < 0.5
    exact = torch.sin(frequency * points + phase)
    slope = frequency * torch.cos(frequency * points + phase)
    source = a * exact + (frequency**2 * exact / 10 if is_second_order else slope)

    def residual(model: nn.Module) -> tuple[Tensor, Tensor]:
        x = points.clone().requires_grad_()
        u = model(x)
        derivative = torch.autograd.grad(u.sum(), x, create_graph=True)[0]
        if is_second_order:
            derivative = -torch.autograd.grad(derivative.sum(), x, create_graph=True)[0] / 10
        return derivative + a * u - source, (u - exact)[[0, -1]]

    return residual
