"""Save and restore the tensors of a live run, copy its optimiser, and mend that after the weights have changed."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from condensation.core import SettingError
from condensation.verify.models.reviving._run_loss import RunLoss

# Torch's names for what an optimiser remembers of each weight
_DIRECTIONS = ("exp_avg", "momentum_buffer", "grad_avg", "prev")
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")
_SIZES = ("exp_inf",)
AVERAGES = ("ax",)


class Saved:
    """The values of some tensors. Restoring them goes past autograd, so a graph that the user holds stays valid."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.values = {tensor: tensor.detach().clone() for tensor in tensors}

    def restore(self) -> None:
        for tensor, value in self.values.items():
            tensor.data.copy_(value)


def saved_weights(model: nn.Module, optimizer: Optimizer | None) -> Saved:
    return Saved(itertools.chain(model.parameters(), model.buffers(), parameters_of(optimizer)))


def read_live_optimizer(optimizer: object, model: nn.Module) -> Optimizer | None:
    """Check the argument. A wrapper without weights of its own, as Lightning's, stands for the optimiser in it."""
    if optimizer is None:
        return None
    if not isinstance(optimizer, Optimizer):
        raise SettingError(f"`optimizer` must be the torch.optim object of your run, not {optimizer!r}.")
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    if "param_groups" not in vars(optimizer) and len(inner) == 1:
        return read_live_optimizer(inner[0], model)
    if not set(parameters_of(optimizer)) & set(model.parameters()):
        raise SettingError("`optimizer` holds none of the model's parameters. Pass the one that trains this model.")
    return optimizer


def parameters_of(optimizer: Optimizer | None) -> list[Tensor]:
    return [] if optimizer is None else [p for group in optimizer.param_groups for p in group["params"]]


def twin_of(optimizer: Optimizer, copies: dict[int, Any] | None = None) -> Optimizer:
    """Return an optimiser of the same weights that steps as this one does, but has its own state.

    It keeps the hooks before a step, as for clipping. Those after one may drive the user's schedule or average. Torch's
    own copy drops all hooks, and every attribute that a subclass or a wrapper has added.
    """
    copies = {id(parameter): parameter for parameter in parameters_of(optimizer)} if copies is None else copies
    twin = copies[id(optimizer)] = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name == "step":  # a scheduler's wrapper, which would drive the original
            continue
        if name.endswith("_post_hooks"):
            value = type(value)()
        elif isinstance(value, Optimizer):
            value = copies.get(id(value)) or twin_of(value, copies)
        elif isinstance(value, dict | list | Tensor):
            value = copy.copy(value) if name.endswith("_hooks") else copy.deepcopy(value, copies)
        vars(twin)[name] = value
    return twin


class Mending:
    """What an optimiser should remember, now that the weights differ from ``before``.

    A changed entry forgets its momentum. Its mean squared gradient must not be cleared too: Adam has long since
    stopped correcting for a start at 0, and would take steps of several times its rate. Revived weights sit in a
    steeper valley than the stuck ones did, so that mean is set from the gradient one step up the valley's side.
    """

    def __init__(self, optimizer: Optimizer, before: Saved, run: RunLoss) -> None:
        trained = [one for one in parameters_of(optimizer) if one.requires_grad]
        self._is_changed = {one: one.detach() != before.values[one] for one in trained}
        self._squares: dict[Tensor, Tensor] = {}
        if not any(name in own for own in optimizer.state.values() for name in (*_SQUARES, *_SIZES)):
            return
        here, now = _gradients(run, trained), Saved(trained)
        for group in optimizer.param_groups:
            for one in filter(here.__contains__, group["params"]):
                one.data -= (group.get("lr") or 0) * here[one].sign()
        there = _gradients(run, trained)
        now.restore()
        self._squares = {one: torch.maximum(here[one].abs(), there[one].abs()).square() for one in trained}

    def apply(self, optimizer: Optimizer) -> None:
        """Work in place, so that whatever holds the state's tensors sees the change."""
        if isinstance(optimizer, LBFGS):
            optimizer.state.clear()  # its curvature pairs join all weights, so none of them holds
        for parameter, is_changed in self._is_changed.items():
            for name, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    mended = self._mended(parameter, name, value).to(value)
                    value.copy_(torch.where(is_changed, mended, value))

    def _mended(self, parameter: Tensor, name: str, value: Tensor) -> Tensor:
        if name in _DIRECTIONS:
            return torch.zeros_like(value)
        if name in _SQUARES:
            return self._squares[parameter].clamp(min=float(value.mean()))
        if name in _SIZES:
            return self._squares[parameter].sqrt().clamp(min=float(value.mean()))
        return parameter.detach() if name in AVERAGES else value


def _gradients(run: RunLoss, parameters: list[Tensor]) -> dict[Tensor, Tensor]:
    with run.same_draws():
        found = torch.autograd.grad(run.see().loss, parameters, materialize_grads=True)
    return {one: own.to_dense().nan_to_num(posinf=0, neginf=0) for one, own in zip(parameters, found, strict=True)}
