"""Time forecasts and checks beside the training that they stand for, after checking that both give the same answer.

Usage: python benchmarks/beside_training.py [spread] [deep] [digits]. It needs scikit-learn for its tables.
"""

import copy
import functools
from typing import Any

import numpy as np
import torch
from forecast import errors, first_below
from sklearn.datasets import load_diabetes, load_digits
from speed import Rows, print_rows, race
from torch import nn

import condensation as c

STEPS, LR, WIDTH = 5_000, 0.01, 20


def _diabetes() -> tuple[torch.Tensor, torch.Tensor]:
    x, y = load_diabetes(return_X_y=True)
    x = x[:, :5]
    return torch.tensor(x / x.std(axis=0)), torch.tensor((y - y.mean()) / y.std())[:, None]


def _losses(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> np.ndarray:
    """Train a copy in a plain loop."""
    model = copy.deepcopy(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), LR), []
    for _ in range(STEPS + 1):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
    return np.array(losses)


def _holds(found: Any, losses: np.ndarray) -> bool:
    off = errors(found, losses)
    return bool(off["drops"] and off["step"] <= 0.03 and max(off["level"], off["curve"]) <= 0.02)


def spread() -> Rows:
    """The first of the nine runs has the forecast's typical start, and the others test its range."""
    x, y = _diabetes()
    for act, kind in (("relu", nn.ReLU), ("tanh", nn.Tanh)):
        ours = functools.partial(c.forecast, act, (x, y), lr=LR, width=WIDTH, init_std=1e-3, steps=STEPS)
        layers = (nn.Sequential(nn.Linear(5, WIDTH), kind(), nn.Linear(WIDTH, 1, bias=False)) for _ in range(9))
        models = [c.init_small_(model.double(), std=1e-3, rng=seed) for seed, model in enumerate(layers)]
        w, a = (torch.tensor(part) for part in ours().initial[:2])
        models[0].load_state_dict({"0.weight": w[:, :-1], "0.bias": w[:, -1], "2.weight": a.reshape(1, -1)})

        def nine_runs(models: list[nn.Module] = models) -> list[np.ndarray]:
            return [_losses(model, x, y) for model in models]

        def same(found: Any, runs: list[np.ndarray]) -> bool:
            low, high = found.spread.escape_step
            escapes = [first_below(losses, 0.98 * losses[0]) for losses in runs]
            return _holds(found, runs[0]) and low <= np.median(escapes) <= high

        work = f"`forecast` with its spread, {act}, 442 × 5, width {WIDTH}, {STEPS:,} steps"
        yield work, "training nine such runs", *race(ours, nine_runs, same, repeats=3)


def deep() -> Rows:
    x, y = _diabetes()
    for name, kind in (("ReLU", nn.ReLU), ("tanh", nn.Tanh)):
        model = nn.Sequential(nn.Linear(5, WIDTH), kind(), nn.Linear(WIDTH, WIDTH), kind(), nn.Linear(WIDTH, 1))
        c.init_small_(model.double(), std=0.01, rng=0)
        ours = functools.partial(c.forecast_model, model, (x, y), lr=LR, steps=STEPS)
        times = race(ours, functools.partial(_losses, model, x, y), _holds, repeats=3)
        yield f"`forecast_model`, two {name} layers of {WIDTH}, the same data and steps", "training it", *times


def digits() -> Rows:
    pixels, labels = load_digits(return_X_y=True)
    inputs = torch.tensor(pixels / 16)
    for act, kind, optimizer in (("tanh", nn.Tanh, "gd"), ("relu", nn.ReLU, "gd"), ("tanh", nn.Tanh, "adam")):
        model = nn.Sequential(nn.Linear(64, 256), kind(), nn.Linear(256, 10)).double().requires_grad_(False)
        ours = functools.partial(
            c.verify_orientations, act, (inputs, labels), loss="cross_entropy", optimizer=optimizer
        )

        def hundred_passes(model: nn.Module = model) -> None:
            for _ in range(100):
                model(inputs)

        check, passes = race(ours, hundred_passes, lambda found, _: found.verdict == "confirmed", repeats=1)
        yield f"`verify_orientations`, {act}, {optimizer}, digits", "a forward pass of 256 neurons", check, passes / 100


if __name__ == "__main__":
    print_rows(spread, deep, digits)
