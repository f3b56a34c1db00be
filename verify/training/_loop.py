"""The one training loop. What is trained, how a step is taken and what is kept are its arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.run import Ending, Trajectory
from condensation.core import one_blas_thread, progress


class RunSoFar:
    """The run so far, as observers see it."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.records: list[dict[str, Any]] = []
        self.stopped = False

    @property
    def step(self) -> int:
        """How many steps were taken before the present loss."""
        return len(self.losses) - 1

    def record(self, **measurements: Any) -> None:
        self.records.append({"step": self.step, **measurements})

    def stop(self) -> None:
        self.stopped = True


Evaluate: TypeAlias = Callable[[int], float]  # gives the loss at the present weights, before the numbered step
StepRule: TypeAlias = Callable[[int], None]  # takes the numbered step
Observer: TypeAlias = Callable[[RunSoFar], None]  # looks at the weights, and may record or stop


def train(
    objective: Evaluate, rule: StepRule, steps: int, observers: Sequence[Observer] = (), *, keep_partial: bool = False
) -> Trajectory:
    """Take up to ``steps`` steps. Observers see the weights before the first step and after each one.

    A loss that is not finite ends the run as "diverged", before any observer sees those weights. With
    ``keep_partial``, Ctrl-C ends it as "interrupted" instead of being raised.
    """
    run = RunSoFar()
    try:
        with one_blas_thread:
            ending = _take_steps(run, objective, rule, steps, observers)
    except FloatingPointError:
        ending = "diverged"
    except KeyboardInterrupt:
        if not (keep_partial and run.losses):
            raise
        ending = "interrupted"
    losses = np.array(run.losses or [np.nan])
    return Trajectory(np.arange(len(losses)), losses, ending, run.records)


def _take_steps(
    run: RunSoFar, objective: Evaluate, rule: StepRule, steps: int, observers: Sequence[Observer]
) -> Ending:
    for step in progress(steps + 1, "training"):
        loss = objective(step)
        if not math.isfinite(loss):
            return "diverged"
        run.losses.append(loss)
        for observer in observers:
            observer(run)
        if run.stopped:
            return "finished"
        if step < steps:
            rule(step)
    return "out of steps"


class AutogradLoss:
    """An objective whose gradient comes from autograd. ``compute`` returns the loss for the numbered step."""

    def __init__(self, compute: Callable[[int], Tensor]) -> None:
        self._compute = compute

    def __call__(self, step: int) -> float:
        with torch.enable_grad():
            self._loss = self._compute(step)
        return self._loss.item()

    def set_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Set ``grad`` of these, and of no other tensor that the loss depends on."""
        gradients = torch.autograd.grad(self._loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient

    def backward(self, optimizer: torch.optim.Optimizer) -> None:
        """Replace the gradients of what the optimiser trains, and leave all other tensors alone."""
        optimizer.zero_grad()
        groups = (group.get("viewed", group["params"]) for group in optimizer.param_groups)  # see ``torch_optimizer``
        held = [one for group in groups for one in group if one.requires_grad]
        torch.autograd.backward(self._loss, inputs=held)
