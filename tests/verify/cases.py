"""A row for each loss and each optimiser, beside plain torch. Every property in their tests runs over all rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

_RNG = np.random.default_rng(0)
X = _RNG.standard_normal((41, 3)) + np.array([0.5, -0.3, 0.0])
NUMBERS = np.exp(X[:, 0]) - X[:, 1] * X[:, 2] + 0.3 * _RNG.standard_normal(41)  # skewed, so each loss has its own line
COLUMNS = np.column_stack([NUMBERS, 2 * np.sin(X[:, 1]) - 1])
YES = 1.0 * (NUMBERS > 2)
LABELS = np.digitize(NUMBERS, [0.8, 3.0])
SAMPLE_WEIGHTS = _RNG.integers(0, 5, 41)
_CLASS_WEIGHTS = torch.tensor([0.3, 1.0, 4.0])  # float32, as people make them
_ROW_WEIGHTS = torch.tensor(SAMPLE_WEIGHTS / SAMPLE_WEIGHTS.mean())


class LossCase(NamedTuple):
    loss: Any  # as it is given to the package
    y: np.ndarray
    plain: Callable  # the same in a float64 torch loop
    sample_weight: Any = None

    @property
    def n_outputs(self):
        return self.y.max() + 1 if self.y.dtype.kind == "i" else self.y.size // len(self.y)


def _pinball(output, y):
    assert output.shape == y.shape
    return torch.maximum(0.8 * (y - output), 0.2 * (output - y)).mean()


def _root_mean_square(output, y):
    mean = (output - y).square().mean()
    return mean.sqrt() if mean > 0 else mean  # it branches on a value, so it cannot be mapped over networks


def _weighted(function):
    return lambda output, y: (function(output, y, reduction="none") * _ROW_WEIGHTS).mean()


def _class_weighted(output, y, **options):
    return functional.cross_entropy(output, y, _CLASS_WEIGHTS.double(), **options)


# The name "mse" has a scale that depends on the function, which tests/released pins.
LOSSES = {
    "MSELoss": LossCase(nn.MSELoss(), COLUMNS, functional.mse_loss),
    "cross_entropy": LossCase("cross_entropy", LABELS, functional.cross_entropy),
    "bce": LossCase("bce", YES, functional.binary_cross_entropy_with_logits),
    "l1": LossCase("l1", NUMBERS, functional.l1_loss),
    "huber": LossCase("huber", COLUMNS, functional.huber_loss),
    "pos_weight": LossCase(
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor(4.0)),
        YES[:, None],
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor(4.0).double()),
    ),
    "class weights": LossCase(
        nn.CrossEntropyLoss(_CLASS_WEIGHTS, label_smoothing=0.1),
        LABELS,
        lambda output, y: _class_weighted(output, y, label_smoothing=0.1),
    ),
    "function of labels": LossCase(
        lambda o, y: functional.cross_entropy(o, y, _CLASS_WEIGHTS), LABELS, _class_weighted
    ),
    "function with a kink": LossCase(_pinball, NUMBERS, _pinball),
    "function of all rows": LossCase(_root_mean_square, NUMBERS, _root_mean_square),
    "weighted name": LossCase("huber", NUMBERS, _weighted(functional.huber_loss), SAMPLE_WEIGHTS),
    "weighted module": LossCase(nn.MSELoss(), NUMBERS, _weighted(functional.mse_loss), SAMPLE_WEIGHTS),
    "weighted function": LossCase(
        functional.cross_entropy, LABELS, _weighted(functional.cross_entropy), SAMPLE_WEIGHTS
    ),
}


class SignSteps(torch.optim.Optimizer):
    """Lion as its paper states it. With both betas 0 it is sign descent."""

    def __init__(self, parameters, lr, betas):
        super().__init__(parameters, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        first, second = group["betas"]
        for p in group["params"]:
            mean = self.state[p].get("mean", 0.0)
            p -= group["lr"] * torch.sign(first * mean + (1 - first) * p.grad)
            self.state[p]["mean"] = second * mean + (1 - second) * p.grad


class OptimizerCase(NamedTuple):
    make: Callable  # takes parameters, a rate and further settings to the optimiser of a plain loop
    geometry: str | None
    unusual: tuple[dict, ...] = ()  # settings that an instance may have


OPTIMIZERS = {
    "gd": OptimizerCase(torch.optim.SGD, "sphere"),
    "sgd": OptimizerCase(
        torch.optim.SGD,
        "sphere",
        ({"momentum": 0.5, "nesterov": True}, {"momentum": 0.5, "dampening": 0.3, "weight_decay": 0.1}),
    ),
    "adam": OptimizerCase(torch.optim.Adam, "cube", ({"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.1},)),
    "adamw": OptimizerCase(torch.optim.AdamW, "cube", ({"weight_decay": 2.0, "eps": 1e-3},)),
    "rmsprop": OptimizerCase(torch.optim.RMSprop, "cube", ({"alpha": 0.9, "momentum": 0.5},)),
    "adagrad": OptimizerCase(torch.optim.Adagrad, "cube", ({"lr_decay": 0.01},)),
    "adamax": OptimizerCase(torch.optim.Adamax, "cube", ({"betas": (0.5, 0.6)},)),
    "nadam": OptimizerCase(torch.optim.NAdam, "cube", ({"weight_decay": 2.0, "decoupled_weight_decay": True},)),
    "radam": OptimizerCase(torch.optim.RAdam, "cube", ({"betas": (0.8, 0.9)},)),
    "lion": OptimizerCase(lambda parameters, lr: SignSteps(parameters, lr, (0.9, 0.99)), "cube"),
    "signsgd": OptimizerCase(lambda parameters, lr: SignSteps(parameters, lr, (0.0, 0.0)), "cube"),
    "muon": OptimizerCase(
        getattr(torch.optim, "Muon", None), None, ({"nesterov": False, "adjust_lr_fn": "match_rms_adamw"},)
    ),
}
