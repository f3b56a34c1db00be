"""The ways in which the training loop takes a step."""

from collections.abc import Callable

import numpy as np
import torch

from condensation.analysis.geometry import length
from condensation.analysis.run import LONG_RATE, MEAN_PACE, Clock
from condensation.core import Array
from condensation.verify.training._arrivals import Pace
from condensation.verify.training._loop import AutogradLoss, StepRule
from condensation.verify.training._networks import Evaluation
from condensation.verify.training._plan import NetworkPlan

_MEAN_TIMES = 10  # the mean residual falls e-fold this often before its fit counts as done


def optimizer_rule(
    optimizer: torch.optim.Optimizer, loss: AutogradLoss | None = None, rate: Callable[[int], float] | None = None
) -> StepRule:
    """Step with one of torch's own optimisers.

    ``loss`` is differentiated first, unless the objective sets the gradients itself. ``rate`` gives the learning
    rate of the numbered step, and may read the gradients.
    """

    def step(number: int) -> None:
        if loss is not None:
            loss.backward(optimizer)
        if rate is not None:
            optimizer.param_groups[0]["lr"] = float(rate(number))
        optimizer.step()

    return step


def line_search_rule(optimizer: torch.optim.LBFGS, loss: AutogradLoss) -> StepRule:
    """Step with an optimiser that evaluates the loss as often as it needs."""

    def step(number: int) -> None:
        def evaluate() -> float:
            value = loss(number)
            loss.backward(optimizer)
            return value

        optimizer.step(evaluate)  # type: ignore[no-untyped-call]

    return step


class Descent:
    """Gradient descent on two-layer networks, under one of three protocols.

    plain: one learning rate for all parameters of a network. Unless it is given, it is set at each step so
        that the fastest neuron changes by 5%, and never passes the limit of stability. In a linear stage
        it changes by half, since steps of any length then lead to the same line.
    clock: each neuron has a rate of its own, and is held once it has grown enough. Neurons do not affect each
        other in this stage, so each follows its path under gradient flow, and all arrive instead of only the first.
    flow: plain, but the networks refit the mean exactly at each step, which lifts the limit on the rate.
    """

    def __init__(self, plan: NetworkPlan, w: Array) -> None:
        setup, lr = plan.setup, plan.optimizer.lr
        self._per_neuron = plan.protocol == "clock"
        self._clock = Clock(w, setup.order, sharp_kink=setup.sharp_kink, most_turn=plan.most_turn)
        self._long_from = plan.long_steps_from * length(w) if plan.long_steps_from < np.inf else np.inf
        self._long_until = min(plan.goal, plan.scales.most_clean) / (1 + LONG_RATE)
        self._fixed_rate = lr if plan.protocol == "plain" else None
        if lr and plan.protocol != "plain":
            self._clock.rate = lr
        steps_the_mean = plan.protocol == "plain" and setup.fits_mean
        self._stable_rate = 1 / setup.stiffness(w.shape[1]) if steps_the_mean else np.inf
        self._runs_past_stage = (plan.takes_all_steps or plan.runs_on) and not self._per_neuron
        self._time_left_for_mean = _MEAN_TIMES * self._stable_rate if plan.races_mean else -np.inf

    def rates(self, step: int, now: Evaluation, pace: Pace) -> Array:
        """Return each neuron's rate for the numbered step."""
        rates = np.broadcast_to(self._fixed_rate or self._chosen_rates(step, now, pace), pace.going.shape)
        moving = pace.going | self._runs_past_stage
        return np.where(moving & np.isfinite(rates), rates, 0.0)

    def _chosen_rates(self, step: int, now: Evaluation, pace: Pace) -> Array | float:
        sizes = length(now.w)
        is_long = (sizes >= self._long_from) & (sizes < self._long_until)
        rates = self._clock.steps(now.w, now.a, *now.velocities, slowed=pace.slowing, is_long=is_long)
        if self._per_neuron:
            return rates
        fastest = np.where(pace.dead, np.inf, rates).min(axis=1, keepdims=True)
        if self._time_left_for_mean > 0:
            chosen = np.minimum(fastest, MEAN_PACE * self._stable_rate)
            self._time_left_for_mean -= float(chosen.min())
            return np.asarray(chosen)
        if step == 0 and self._stable_rate < np.inf:
            return self._stable_rate  # one step of this length fits the mean, or much of it
        return np.asarray(np.minimum(fastest, self._stable_rate))
