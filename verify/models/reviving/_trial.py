"""A short run of training from the present weights, to see what an optimiser makes of them."""

import inspect
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import LBFGS, Adam, Optimizer

from condensation.core import Array
from condensation.verify.models.reviving._live_state import parameters_of
from condensation.verify.models.reviving._run_loss import RunLoss, Score, Seen
from condensation.verify.training import RunSoFar, train

TRIAL_PASSES = 60  # over the data, forward and back
QUICK_PASSES = 10  # enough to see whether a rate throws the weights off
USUAL_RATE = 1e-3  # of Adam, for a user who names no optimiser
_WARM_UP = 15  # steps, in which a new Adam learns how steep the loss is
_JUDGED = 0.25  # the last part of a trial
_HISTORY = 20  # of L-BFGS


@dataclass(frozen=True, eq=False)
class Trial:
    losses: Array  # on the fitted samples, before each step and after the last
    score: Score  # at a typical step near the end, since under Adam the loss jumps about
    loss: float  # at that step, on all samples

    @property
    def diverged(self) -> bool:
        return self.score.value == math.inf


def usual_adam(parameters: list[Tensor]) -> Optimizer:
    """At its full rate, a new Adam would throw a fitted model off with its first steps."""
    optimizer = Adam(parameters, 0.0)

    def warm_up(*_: object) -> None:
        group = optimizer.param_groups[0]
        group["lr"] = min(USUAL_RATE, group["lr"] + USUAL_RATE / _WARM_UP)

    optimizer.register_step_pre_hook(warm_up)
    return optimizer


def lbfgs(parameters: list[Tensor], passes: int = TRIAL_PASSES) -> Optimizer:
    return LBFGS(
        parameters,
        max_iter=2 * passes,
        history_size=_HISTORY,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )


def rate_of(optimizer: Optimizer | None) -> float | None:
    """Return the first group's rate, if the optimiser's steps depend on one."""
    group = {} if optimizer is None else optimizer.param_groups[0]
    return None if group.get("line_search_fn") or not group.get("lr") else float(group["lr"])


def scale_rate_(optimizer: Optimizer, factor: float) -> Optimizer:
    for group in optimizer.param_groups if factor != 1 else ():
        group["lr"] = group["lr"] * factor
    return optimizer


def run_trial(run: RunLoss, optimizer: Optimizer, passes: int = TRIAL_PASSES) -> Trial:
    """Step ``optimizer``, which is never the user's own. The weights are left where it takes them."""
    gradients = {parameter: parameter.grad for parameter in parameters_of(optimizer)}
    steps = _TrialSteps(run, optimizer, passes)
    try:
        with run.same_draws():
            course = train(steps.loss, steps.take, passes, [steps.watch])
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    if course.ending == "diverged":
        return Trial(course.loss, Score(math.inf), math.inf)
    last = sorted(steps.seen[-max(1, int(_JUDGED * len(course.loss))) :], key=lambda seen: seen.loss.item())
    typical = last[(len(last) - 1) // 2]
    whole = typical.loss if typical.output is None else run.of_model.targets.loss_at(typical.output)
    return Trial(course.loss, run.score_of(typical), whole.item())


class _TrialSteps:
    """The objective, the step rule and the observer of a trial. Passes are counted, since L-BFGS makes many a step."""

    def __init__(self, run: RunLoss, optimizer: Optimizer, passes: int) -> None:
        self._run, self._optimizer = run, optimizer
        self._passes_left = passes + 1
        self._most_kept = max(1, int(_JUDGED * self._passes_left))
        self._trained = [one for one in parameters_of(optimizer) if one.requires_grad]
        self._climbing = [one for group in optimizer.param_groups if group.get("maximize") for one in group["params"]]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self.seen: list[Seen] = []

    def _pass(self) -> Seen:
        self._passes_left -= 1
        with self._run.arithmetic():
            return self._run.see()

    def loss(self, _: int) -> float:
        self._loss, output = self._pass()
        self.seen = [
            *self.seen[-self._most_kept :],
            Seen(self._loss.detach(), output if output is None else output.detach()),
        ]
        return self._loss.item()

    def _with_gradients(self, loss: Tensor) -> Tensor:
        for parameter in self._trained:
            parameter.grad = None
        if loss.requires_grad and self._trained:
            torch.autograd.backward(loss, inputs=self._trained)
        for parameter in self._trained if type(self._optimizer) in (Adam, LBFGS) else ():
            if parameter.grad is not None and (self._needs_closure or parameter.grad.is_sparse):
                parameter.grad = parameter.grad.to_dense().contiguous()  # which is all that these two can take
        for parameter in self._climbing:  # its user hands it the gradient of minus the loss
            if parameter.grad is not None:
                parameter.grad.neg_()
        return loss.detach()

    def take(self, _: int) -> None:
        if not self._needs_closure:
            self._with_gradients(self._loss)
            self._optimizer.step()
            return
        if isinstance(self._optimizer, LBFGS):
            group = self._optimizer.param_groups[0]
            group["max_eval"] = min(group["max_eval"], self._passes_left)
        waiting = [self._loss]
        try:
            self._optimizer.step(lambda: self._with_gradients(waiting.pop() if waiting else self._pass().loss))  # type: ignore[arg-type,return-value]
        except (RuntimeError, IndexError) as error:
            if all(one.isfinite().all() for one in self._trained) and "overflow" not in str(error):
                raise
            raise FloatingPointError from error  # torch's line search fails on numbers that are not finite

    def watch(self, so_far: RunSoFar) -> None:
        if self._passes_left <= 0:
            so_far.stop()
