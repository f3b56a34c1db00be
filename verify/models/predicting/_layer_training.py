"""Train a copy of a user's model with torch's optimiser, and look at its layers through the initial stage."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.geometry import length, unit
from condensation.analysis.run import MINIBATCH_RATE, Optimizer, Trajectory
from condensation.core import EPS, Array
from condensation.verify.models.predicting._hidden_layers import HiddenLayer
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.training import (
    AutogradLoss,
    Observer,
    Plan,
    optimizer_rule,
    planned_rates,
    torch_optimizer,
    train,
)

_STEPS = 2000
_ROUNDINGS = 10.0
_PACE = 0.02  # the part by which a step of gradient descent changes the fastest layer, if no rate is given


def plan_for_layers(
    copy: WorkingCopy, optimizer: Optimizer, layers: Iterable[HiddenLayer], steps: int | None, usual_steps: int = 0
) -> Plan:
    most_steps, lr = steps or max(usual_steps, _STEPS), optimizer.lr
    scale = _typical_weight(copy, layers)
    if lr is None and not optimizer.has_flow and copy.has_minibatches:
        lr = MINIBATCH_RATE * scale
    rates = None if optimizer.has_flow and lr is None else planned_rates(lr, most_steps, scale)
    return Plan(optimizer=optimizer, most_steps=most_steps, rates=rates, takes_all_steps=bool(steps), runs_on=True)


def train_copy(
    copy: WorkingCopy, plan: Plan, observers: Sequence[Observer], rng: np.random.Generator, curvature: float = 1.0
) -> Trajectory:
    """Ctrl-C returns what was reached. ``curvature`` is that of the loss in a constant output, if it is known."""
    batches = copy.minibatches(rng) if copy.has_minibatches else None

    def loss_of_step(_step: int) -> Tensor:
        """The value is that of all samples, and the gradient that of the next batch."""
        if batches is None:
            return copy.tensor()
        output = copy.output()
        of_batch = copy.targets.loss_at(output, next(batches))
        return copy.targets.loss_at(output.detach()) + (of_batch - of_batch.detach())

    objective = AutogradLoss(loss_of_step)
    rate = _PacedRate(copy, curvature) if plan.rates is None else plan.rates.item
    rule = optimizer_rule(torch_optimizer(copy.trained, plan.optimizer), objective, rate)
    with copy.quietly():
        return train(objective, rule, plan.most_steps, observers, keep_partial=True)


class _PacedRate:
    """The rate that changes the fastest layer by a set part, so that plain descent crosses a long plateau.

    Such a rate may be far too large for the fit of the mean. So where the last step has changed the gradient much,
    the next has Barzilai and Borwein's rate, which undoes that change. A change within rounding needs no undoing.
    """

    def __init__(self, copy: WorkingCopy, curvature: float) -> None:
        self._copy = copy
        layers = copy.traced.layers.values()
        largest_offset = max(abs(float(term.value)) if (term := layer.neurons.term) else 0 for layer in layers)
        self._stable_rate = 1 / (1 + max(layer.width for layer in layers) * largest_offset**2) / max(curvature, 1.0)
        loss = abs(copy())
        self._rounding = _ROUNDINGS * EPS * max(loss, math.sqrt(loss))  # of a gradient
        self._last: tuple[float, Array] | None = None  # rate and gradient

    def __call__(self, _step: int) -> float:
        trained = [one for one in self._copy.trained if one.grad is not None]
        gradient = torch.cat([one.grad.flatten() for one in trained if one.grad is not None]).cpu().numpy()
        most = self._stable_rate
        if self._last is not None and not self._copy.has_minibatches:
            last_rate, last_gradient = self._last
            change = gradient - last_gradient
            size = float(length(change))
            most = last_rate * abs(float(last_gradient @ unit(change))) / size if size > self._rounding else np.inf
        rate = min(self._by_pace(trained), most or self._stable_rate)
        rate = rate if rate < np.inf else self._stable_rate
        self._last = rate, gradient
        return rate

    def _by_pace(self, trained: Sequence[Tensor]) -> float:
        pairs = [
            (one.abs().max().item(), one.grad.abs().max().item())
            for one in trained
            if one.ndim > 1 and one.grad is not None
        ]
        least_size = min((size for size, _ in pairs if size), default=1.0)  # stands in for weights that start at 0
        fastest = max((pull / (size or least_size) for size, pull in pairs), default=0.0)
        fastest = max([fastest, *(one.grad.abs().max().item() * _PACE for one in trained if one.grad is not None)])
        return _PACE / fastest if fastest else np.inf


def _typical_weight(copy: WorkingCopy, layers: Iterable[HiddenLayer]) -> float:
    """Return the median size of these layers' weights, or that of any trained ones if these start at 0."""
    sizes = [np.sqrt(np.mean(layer.weights() ** 2)) for layer in layers]
    return float(np.median(sizes)) or max(float(p.detach().square().mean().sqrt()) for p in copy.trained)
