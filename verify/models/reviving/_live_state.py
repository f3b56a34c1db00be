"""Save and restore the tensors of a live run, and mend its optimiser after they have changed."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from condensation.core import SettingError
from condensation.verify.models.loss import ModelLoss

_USUAL_RATE = 1e-3  # of Adam, in a trial for a user who names no optimiser
_DIRECTIONS = ("exp_avg", "momentum_buffer", "grad_avg", "prev")  # torch's names for remembered gradients
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")


class Saved:
    """The values of some tensors. Restoring them goes past autograd, so a graph that the user holds stays valid."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.values = {tensor: tensor.detach().clone() for tensor in tensors}

    def restore(self) -> None:
        for tensor, value in self.values.items():
            tensor.data.copy_(value)


def check_optimizer(optimizer: object, model: nn.Module) -> None:
    if optimizer is None:
        return
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise SettingError(f"`optimizer` must be the torch.optim object of your run, not {optimizer!r}.")
    if not set(parameters_of(optimizer)) & set(model.parameters()):
        raise SettingError("`optimizer` holds none of the model's parameters. Pass the one that trains this model.")


def parameters_of(optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    return [] if optimizer is None else [p for group in optimizer.param_groups for p in group["params"]]


def mended_state(optimizer: torch.optim.Optimizer, before: Saved, loss: ModelLoss) -> dict[Tensor, dict[str, object]]:
    """Return a copy of the optimiser's state that suits the present weights.

    A changed entry forgets its momentum. Its mean squared gradient must not be cleared too: Adam has long since
    stopped correcting for a start at 0, and would take steps of several times its rate.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        return {}  # its curvature pairs join all weights, so none of them holds
    state = {parameter: copy.deepcopy(own) for parameter, own in optimizer.state.items()}
    changed = [p for p in state if p.requires_grad and not p.equal(before.values[p])]
    if not changed:
        return state
    with loss.quietly():
        gradients = torch.autograd.grad(loss.tensor(), changed, materialize_grads=True)
    for parameter, gradient in zip(changed, gradients, strict=True):
        is_changed = parameter.detach() != before.values[parameter]
        for name, value in state[parameter].items():
            if not isinstance(value, Tensor) or value.shape != parameter.shape:
                continue
            if name in _DIRECTIONS:
                value[is_changed] = 0
            elif name in _SQUARES:
                value[is_changed] = gradient.square().clamp(min=float(value.mean()))[is_changed].to(value)
    return state


def trial_optimizer(optimizer: torch.optim.Optimizer | None, before: Saved, loss: ModelLoss) -> torch.optim.Optimizer:
    """Return an optimiser that steps as the user's would after a revival, but has a state of its own."""
    if optimizer is None or isinstance(optimizer, torch.optim.LBFGS):
        return torch.optim.Adam([p for p in loss.model.parameters() if p.requires_grad], _USUAL_RATE)
    trial = copy.deepcopy(optimizer, {id(parameter): parameter for parameter in parameters_of(optimizer)})
    # Torch copies only its own attributes. A scheduler's wrapper of `step` would drive the original, and stays behind.
    vars(trial).update({name: value for name, value in vars(optimizer).items() if name not in (*vars(trial), "step")})
    trial.state.update(mended_state(optimizer, before, loss))
    return trial
