"""An ``Optimizer`` in torch. It is torch's own class wherever there is one, and shares no code with the theory's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from condensation.analysis.run import Optimizer
from condensation.core import SettingError


class Lion(torch.optim.Optimizer):
    """Step by the sign of a mix of the gradient and its running mean (Chen et al., 2023). Torch has none."""

    def __init__(self, params: Iterable[Tensor], lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            mixing, fading = group["betas"]
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                mean = self.state[parameter].setdefault("exp_avg", torch.zeros_like(parameter))
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(parameter.grad.lerp(mean, mixing).sign_(), alpha=group["lr"])
                mean.lerp_(parameter.grad, 1 - fading)


_OWN_CLASSES = {"Lion": Lion}
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def _as_matrix(_parameter: Tensor, tensor: Tensor) -> list[Tensor]:
    """A kernel becomes a row for each neuron, and a vector one column."""
    return [tensor.view(len(tensor) if tensor.ndim else 1, -1)]


def torch_optimizer(
    parameters: Sequence[Tensor],
    optimizer: Optimizer,
    *,
    fused: bool = False,
    matrices: Callable[[Tensor, Tensor], Sequence[Tensor]] = _as_matrix,
) -> torch.optim.Optimizer:
    """Return a new torch optimiser with these settings. If they hold no rate, set one before each step.

    For an optimiser that takes only matrices, ``matrices(parameter, tensor)`` gives views of those in a tensor that has
    the parameter's layout.
    """
    kind = _OWN_CLASSES.get(optimizer.torch_name) or getattr(torch.optim, optimizer.torch_name, None)
    if kind is None:
        raise SettingError(f"This version of torch has no {optimizer.title} to train with. Upgrade torch.")
    settings: dict[str, Any] = {"lr": optimizer.lr or 0.0, **optimizer.settings}
    if optimizer.eps:
        settings["eps"] = max(optimizer.eps, torch.finfo(parameters[0].dtype).tiny)
    if fused and kind in _FUSABLE:
        settings["fused"] = True
    if not optimizer.takes_matrices:
        return kind(parameters, **settings)
    views = {parameter: matrices(parameter, parameter.detach()) for parameter in parameters}

    def hand_over_gradients(*_: object) -> None:
        for parameter, own in views.items():
            gradients = (
                [None] * len(own) if parameter.grad is None else matrices(parameter, parameter.grad.contiguous())
            )
            for view, gradient in zip(own, gradients, strict=True):
                view.grad = gradient
            parameter.grad = None

    on_views = kind([view for own in views.values() for view in own], **settings)
    on_views.param_groups[0]["viewed"] = list(views)  # these are what autograd has to differentiate by
    on_views.register_step_pre_hook(hand_over_gradients)
    return on_views
