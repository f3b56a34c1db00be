"""Inputs, and terms of an equation, whose sizes keep a run from getting on."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from condensation.core import some_of
from condensation.verify.models.loss import leaves_of
from condensation.verify.models.reviving._diagnosis import FoundReason
from condensation.verify.models.reviving._inquiry import Inquiry
from condensation.verify.models.reviving._run_loss import HALF, Score
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.tracing import tensors_in

_LARGE_INPUT, _SMALL_INPUT = 20.0, 0.03  # usual starts and rates are made for inputs near 1
_ABOVE_ROUNDING = 100.0  # a direction that varies by fewer units in the last place is an exact relation
_UNEVEN_TERMS = 30.0  # times as much as another, one term responds to the weights
_PROBES = 6  # random directions along which a term's response to the weights is measured


def input_scale(inquiry: Inquiry) -> FoundReason | None:
    scales = _InputScales(inquiry.stuck)
    if not len(scales.sizes) or (scales.sizes.max() < _LARGE_INPUT and scales.spreads.min() > _SMALL_INPUT):
        return None
    with scales.standardised():
        score = inquiry.after_lbfgs()
    inquiry.tried["L-BFGS on standardised inputs"] = score.value
    how = "On standardised inputs, L-BFGS"
    # Among usual inputs, one that hardly varies may simply not matter. It has to be shown that it does.
    is_plain = scales.sizes.max() >= _LARGE_INPUT or scales.spreads.max() <= _SMALL_INPUT
    if is_plain and inquiry.renewal is not None and not score.beats(inquiry.baseline):
        score, how = inquiry.renewal.score, "New neurons that were scaled to the inputs"
    if not (score.beats(inquiry.baseline) and (is_plain or score.beats(inquiry.plain_lbfgs))):
        return None
    return FoundReason(
        "input_scale",
        f"The inputs have sizes up to {scales.sizes.max():.2g} and spreads down to {scales.spreads.min():.2g}, "
        f"where starts and rates are made for 1. {how} reached {inquiry.reached(score)}.",
        "Standardise each input to a mean of 0 and a spread of 1, and start again.",
    )


def alike_inputs(inquiry: Inquiry) -> FoundReason | None:
    """Inputs that nearly repeat each other hide their differences from every optimiser."""
    scales = _InputScales(inquiry.stuck, whitens=True)
    if scales.thinnest > _SMALL_INPUT:
        return None
    with scales.standardised():
        score = inquiry.after_lbfgs()
    if not (inquiry.gains("L-BFGS on whitened inputs", score) and score.beats(inquiry.plain_lbfgs)):
        return None
    return FoundReason(
        "conditioning",
        f"The inputs nearly repeat each other: once standardised, they vary by only {scales.thinnest:.2g} in one "
        f"direction. On whitened inputs, L-BFGS reached {inquiry.reached(score)}.",
        "Whiten the inputs, as scikit-learn's `PCA(whiten=True)` does, and start again.",
    )


class _InputScales:
    """The mean and the spread of each input, where it enters a layer."""

    def __init__(self, stuck: StuckModel, *, whitens: bool = False) -> None:
        self._whitens = whitens
        self._moments: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._whitening: dict[nn.Module, Tensor] = {}  # of the standardised inputs
        self.thinnest = math.inf  # the least spread that these have in any direction, beyond rounding
        self._weights = set(stuck.model.parameters())
        readers = [part for part in stuck.model.modules() if _has_own_matrix(part)]
        stuck.start.restore()
        with _hooked(readers, self._measure):
            stuck.loss.batches[0].run(stuck.model)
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
            if self._whitens and x.ndim == 2 and 1 < x.shape[1] < len(x) and module not in self._whitening:
                self._find_whitening(module, self._standardise(module, (x.detach(),))[0])

    def _find_whitening(self, module: nn.Module, x: Tensor) -> None:
        _, sizes, axes = torch.linalg.svd(x.cpu().double().nan_to_num() / math.sqrt(len(x)), full_matrices=False)
        varies = sizes > _ABOVE_ROUNDING * torch.finfo(x.dtype).eps * sizes[0]
        self.thinnest = min([self.thinnest, *sizes[varies].tolist()])
        self._whitening[module] = (axes[varies].T / sizes[varies] @ axes[varies]).to(x)

    def standardised(self) -> contextlib.AbstractContextManager[None]:
        """What the model does with its inputs elsewhere, as for a hard constraint, stays as it is."""
        return _hooked(list(self._moments), self._standardise)

    def _standardise(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        mean, spread = self._moments[module]
        x = (args[0] - mean) / torch.where(spread > 0, spread, 1)
        return x @ self._whitening[module] if module in self._whitening else x, *args[1:]


def _has_own_matrix(module: nn.Module) -> bool:
    return is_parametrized(module) or any(one.ndim > 1 for one in module.parameters(recurse=False))


@contextlib.contextmanager
def _hooked(modules: list[nn.Module], hook: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                stack.enter_context(module.register_forward_pre_hook(hook))
        yield


def term_scale(inquiry: Inquiry) -> FoundReason | None:
    stuck = inquiry.stuck
    responses = np.array(_term_responses(stuck) if stuck.loss.equation is not None else [0.0])
    responds = np.isfinite(responses) & (responses > 0)
    is_weak = responds & (responses * _UNEVEN_TERMS < responses[responds].max(initial=0))
    if not is_weak.any():
        return None
    middle = np.exp(np.log(responses[responds]).mean())
    factors = tuple(float(f"{middle / one:.0e}") if own else 1.0 for one, own in zip(responses, responds, strict=True))
    with _terms_multiplied(stuck, factors):
        squares = np.array([term.detach().double().square().mean().item() for term in stuck.loss.terms()])
        if squares[is_weak].sum() < HALF * squares.sum() or inquiry.is_fitted(squares.sum(), stuck.constant_loss()):
            return None
        score = inquiry.after_lbfgs()
    if not score.beats(Score(float(squares.sum()))):
        return None
    weak = int(np.argmax(squares * is_weak))
    return FoundReason(
        "term_scale",
        f"Term {weak + 1} of the residual is neglected: term {np.argmax(responses * responds) + 1} responds to the "
        f"weights {responses[responds].max() / responses[weak]:,.0f} times as strongly. With the terms evened out, "
        f"L-BFGS took their loss from {squares.sum():.3g} to {score.value:.3g}.",
        f"Multiply the terms by {some_of([f'{one:g}' for one in factors], len(factors))}, which weights their mean "
        "squares by the squares of these. Then train on with a new optimiser, and diagnose again.",
        {"term_factors": factors},
    )


def _term_responses(stuck: StuckModel) -> list[float]:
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
def _terms_multiplied(stuck: StuckModel, factors: tuple[float, ...]) -> Iterator[None]:
    def multiplied(equation: Any, model: nn.Module) -> list[Tensor]:
        terms = (term for term in tensors_in(equation(model)) if term.numel())
        return [factor * term for factor, term in zip(factors, terms, strict=True)]

    equation = stuck.loss.equation
    stuck.loss.equation = functools.partial(multiplied, equation)
    try:
        yield
    finally:
        stuck.loss.equation = equation
