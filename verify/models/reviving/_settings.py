"""Short runs with one setting changed: the rate, the optimiser, or the scale of the inputs or of the loss's terms."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from condensation.verify.models.loss import leaves_of
from condensation.verify.models.reviving._run_loss import Score, part_of
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import TRIAL_PASSES, lbfgs, run_trial
from condensation.verify.models.tracing import tensors_in

_HIGHER_RATES = 10.0 ** np.arange(1, 7)
_STAGE = 10  # steps at each of them
_THROWN_OFF = 2.0  # times the loss before a stage
_PROBES = 6  # random directions along which a term's response to the weights is measured


def after_lbfgs(stuck: StuckModel, parameters: list[Tensor] | None = None) -> Score:
    stuck.start.restore()
    return run_trial(stuck.run, lbfgs(parameters or stuck.trained), passes=TRIAL_PASSES).score


def headroom(stuck: StuckModel) -> float:
    """Return by what factor the rate can be raised before the loss stops falling. It goes up tenfold in stages."""
    stuck.start.restore()
    found = 1.0
    for factor in map(float, _HIGHER_RATES):
        trial = run_trial(stuck.run, stuck.follower(factor), _STAGE)
        first, highest, last = trial.losses[0], trial.losses.max(), trial.losses[-1]
        if trial.diverged or last > first or highest - first > (_THROWN_OFF - 1) * abs(first):
            break
        found = factor
    return found


class InputScales:
    """The mean and the spread of each input, where it enters a layer."""

    def __init__(self, stuck: StuckModel) -> None:
        self._moments: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._weights = set(stuck.model.parameters())
        readers = [part for part in stuck.model.modules() if _has_own_matrix(part)]
        stuck.start.restore()
        with _hooked(readers, self._measure):
            stuck.loss.batches[0].fresh(stuck.model).call(stuck.model)
        means, spreads = (
            np.concatenate([np.zeros(0), *(one[k].flatten().cpu().double().numpy() for one in self._moments.values())])
            for k in range(2)
        )
        self.spreads = spreads[spreads > 0]
        self.sizes = np.hypot(means, spreads)[spreads > 0]

    def _measure(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        x = args[0] if args else None
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and self._weights.isdisjoint(leaves_of(x)):
            features = 1 if isinstance(module, nn.modules.conv._ConvNd) else x.ndim - 1
            others = [axis for axis in range(x.ndim) if axis != features]
            spread, mean = torch.std_mean(x.detach(), dim=others, correction=0, keepdim=True)
            self._moments.setdefault(module, (mean.squeeze(0), spread.squeeze(0)))

    def standardised(self) -> contextlib.AbstractContextManager[None]:
        """What the model does with its inputs elsewhere, as for a hard constraint, stays as it is."""
        return _hooked(list(self._moments), self._standardise)

    def _standardise(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        mean, spread = self._moments[module]
        return (args[0] - mean) / torch.where(spread > 0, spread, 1), *args[1:]


def _has_own_matrix(module: nn.Module) -> bool:
    return is_parametrized(module) or any(one.ndim > 1 for one in module.parameters(recurse=False))


@contextlib.contextmanager
def _hooked(modules: list[nn.Module], hook: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                stack.enter_context(module.register_forward_pre_hook(hook))
        yield


def term_responses(stuck: StuckModel) -> list[float]:
    """Return how much each term of a residual changes with the weights: the typical length of a point's gradient."""
    stuck.start.restore()
    rng, trained = np.random.default_rng(0), stuck.trained
    responses = []
    for term in stuck.loss.terms():
        squares = 0.0
        for _ in range(min(_PROBES, term.numel()) if term.requires_grad else 0):
            signs = term.new_tensor(rng.choice([-1.0, 1.0], tuple(term.shape)))
            gradients = torch.autograd.grad(term, trained, signs, retain_graph=True, materialize_grads=True)
            squares += sum(float(one.double().square().sum()) for one in gradients)
        responses.append(math.sqrt(squares / min(_PROBES, term.numel()) / term.numel()))
    return responses


@contextlib.contextmanager
def terms_multiplied(stuck: StuckModel, factors: tuple[float, ...]) -> Iterator[None]:
    def multiplied(equation: Any, model: nn.Module) -> list[Tensor]:
        terms = (term for term in tensors_in(equation(model)) if term.numel())
        return [factor * term for factor, term in zip(factors, terms, strict=True)]

    equation = stuck.loss.equation
    stuck.loss.equation = functools.partial(multiplied, equation)
    try:
        yield
    finally:
        stuck.loss.equation = equation


def fall_of(before: float, after: float) -> float:
    """Return the logarithm of the factor by which a loss fell."""
    return -math.log(min(max(part_of(after, before), np.finfo(float).tiny), np.finfo(float).max))
