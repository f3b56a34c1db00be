"""The ways in which the training loop takes a step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from condensation.analysis.run import ADAM_BETAS, MEAN_PACE, Clock, Setup
from condensation.core import Array
from condensation.verify.training._arrivals import Arrivals
from condensation.verify.training._loop import AutogradLoss, StepRule
from condensation.verify.training._networks import Networks
from condensation.verify.training._plan import Plan

TINY_EPS = 1e-300  # Adam's eps; above the gradients, which scale as stdᵖ, it would turn Adam into gradient descent
_MEAN_TIMES = 10  # the mean residual falls e-fold this often before its fit counts as done


def torch_optimizer(
    parameters: Sequence[torch.Tensor], setup: Setup, adam_eps: float, *, adam_forgets: bool = False
) -> torch.optim.Optimizer:
    """Return torch's own optimiser with the setup's settings. Without a rate there, set one before each step."""
    settings: dict[str, Any] = {"lr": setup.lr or 0.0, "weight_decay": setup.decay}
    if not setup.adam:
        return torch.optim.SGD(parameters, momentum=setup.momentum or 0.0, **settings)
    kind = torch.optim.AdamW if setup.optimizer == "adamw" else torch.optim.Adam
    betas = (0.0, 0.0) if adam_forgets else ADAM_BETAS
    eps = max(adam_eps, TINY_EPS, torch.finfo(parameters[0].dtype).tiny)
    return kind(parameters, betas=betas, eps=eps, fused=True, **settings)


def optimizer_rule(
    optimizer: torch.optim.Optimizer, loss: AutogradLoss | None = None, rate: Callable[[int], float] | None = None
) -> StepRule:
    """Step with one of torch's own optimisers.

    ``loss`` is differentiated first, unless the objective sets the gradients itself. ``rate`` gives the learning
    rate of the numbered step, and may read the gradients.
    """

    def step(number: int) -> None:
        if loss is not None:
            optimizer.zero_grad()
            loss.backward()
        if rate is not None:
            optimizer.param_groups[0]["lr"] = float(rate(number))
        optimizer.step()

    return step


def line_search_rule(optimizer: torch.optim.LBFGS, loss: AutogradLoss) -> StepRule:
    """Step with an optimiser that evaluates the loss as often as it needs."""

    def step(number: int) -> None:
        def evaluate() -> float:
            optimizer.zero_grad()
            value = loss(number)
            loss.backward()
            return value

        optimizer.step(evaluate)  # type: ignore[no-untyped-call]

    return step


class Descent:
    """Gradient descent on two-layer networks, under one of three protocols.

    plain: one learning rate for all parameters of a network. Unless it is given, it is set at each step so
        that the fastest neuron changes by 5%, and never passes the limit of stability.
    clock: each neuron has a rate of its own, and is held once it has grown enough. Neurons do not affect each
        other in this stage, so each follows its path under gradient flow, and all arrive instead of only the first.
    flow: plain, but the networks refit the mean exactly at each step, which lifts the limit on the rate.
    """

    def __init__(self, networks: Networks, plan: Plan, arrivals: Arrivals) -> None:
        setup = plan.setup
        self._networks = networks
        self._arrivals = arrivals
        self._per_neuron = plan.protocol == "clock"
        self._clock = Clock(networks.weights()[0], setup.order, sharp_kink=setup.sharp_kink, most_turn=plan.most_turn)
        self._fixed_rate = setup.lr if plan.protocol == "plain" else None
        if setup.lr and plan.protocol != "plain":
            self._clock.rate = setup.lr
        steps_the_mean = plan.protocol == "plain" and setup.fits_mean
        self._stable_rate = 1 / setup.stiffness(plan.width) if steps_the_mean else np.inf
        self._runs_past_stage = (setup.steps is not None or plan.runs_on) and not self._per_neuron
        self._time_left_for_mean = _MEAN_TIMES * self._stable_rate if plan.races_mean else -np.inf

    def __call__(self, step: int) -> None:
        arrivals = self._arrivals
        rates = np.broadcast_to(self._fixed_rate or self._chosen_rates(step), arrivals.going.shape)
        moving = arrivals.going | self._runs_past_stage
        self._networks.descend(np.where(moving & np.isfinite(rates), rates, 0.0))

    def _chosen_rates(self, step: int) -> Array | float:
        arrivals = self._arrivals
        rates = self._clock.steps(*self._networks.weights(), *self._networks.velocities(), slowed=arrivals.slowing())
        if self._per_neuron:
            return rates
        fastest = np.where(arrivals.dead, np.inf, rates).min(axis=1, keepdims=True)
        if self._time_left_for_mean > 0:
            chosen = np.minimum(fastest, MEAN_PACE * self._stable_rate)
            self._time_left_for_mean -= float(chosen.min())
            return np.asarray(chosen)
        if step == 0 and self._stable_rate < np.inf:
            return self._stable_rate  # one step of this length fits the mean
        return np.asarray(np.minimum(fastest, self._stable_rate))
