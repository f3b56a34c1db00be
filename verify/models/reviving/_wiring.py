"""Faults in how a model and its loss are put together, which can be seen without training."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from condensation.core import Doubt, counted, some_of
from condensation.verify.models.reviving._diagnosis import FoundReason
from condensation.verify.models.reviving._live_state import parameters_of
from condensation.verify.models.reviving._run_loss import HALF
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import run_trial
from condensation.verify.models.tracing import owner_of, tensors_in

_MOST_TERMS = 16  # a residual of so few numbers may be a list of the terms' losses


class _Broadcasts(TorchFunctionMode):
    """Note each n for which a column (n, 1) and a vector (n,) meet in a square, and weights have a part in it."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = tensors_in(args)
        if len(operands) == 2 and isinstance(result, Tensor) and result.requires_grad:
            n = operands[0].numel()
            is_square = n > 1 and {one.shape for one in operands} == {(n, 1), (n,)}
            is_loss = "loss" in getattr(func, "__name__", "")  # which hands back only the square's mean
            is_with_itself = operands[0].data_ptr() == operands[1].data_ptr()  # as for pairwise differences
            if is_square and (result.shape == (n, n) or is_loss) and not is_with_itself:
                self.sizes.add(n)
        return result


def broadcast(stuck: StuckModel) -> FoundReason | None:
    """An equation that sums a square away again, as an integral does, means it."""
    loss = stuck.loss
    if loss.has_targets:
        return None
    with _Broadcasts() as seen:
        terms = [loss.tensor()] if loss.equation is None else loss.terms()
    sizes = [n for n in seen.sizes if loss.equation is None or any(_is_square(term, n) for term in terms)]
    if not sizes:
        return None
    n = max(sizes)
    return FoundReason(
        "shape",
        f"In the loss, a column of shape ({n}, 1) meets a vector of shape ({n},). They are broadcast to ({n}, {n}), so "
        "each point is compared with every other.",
        "Give both the same shape, as with `[:, None]`.",
    )


def _is_square(term: Tensor, n: int) -> bool:
    """DeepXDE takes the rows of its boundary points off a term."""
    return term.numel() == n * n or (term.ndim == 2 and term.shape[1] == n and len(term) > 1)


def cut_term(stuck: StuckModel) -> FoundReason | None:
    """Name a term of an equation that holds most of the loss, and has no gradient."""
    for k, term in enumerate(stuck.loss.terms() if stuck.loss.equation is not None else ()):
        if not term.requires_grad and (square := float(term.abs().square().mean())) > HALF * stuck.first_loss:
            return FoundReason(
                "no_gradient",
                f"Term {k + 1} of the residual has no gradient, though it makes {square:.3g} of the loss of "
                f"{stuck.first_loss:.3g}.",
                "Take its derivatives with `create_graph=True`, and without `detach`.",
            )
    return None


def misread_residual(stuck: StuckModel) -> list[str]:
    if stuck.loss.equation is None:
        return []
    values = torch.cat([term.detach().flatten() for term in stuck.loss.terms()])
    n_points = sum(map(len, stuck.loss.batches))
    if len(values) > min(_MOST_TERMS, n_points - 1) or (values < 0).any():
        return []
    doubt = (
        f"`residual` returned only {len(values)} numbers for {n_points} points, and none is negative. If they are mean "
        "squares, they were squared again: return the error at each point, or pass their sum as `objective`."
    )
    return [Doubt(doubt)]


def dead_layers(stuck: StuckModel) -> FoundReason | None:
    """Name the layers that get no gradient. One behind weights that start at 0 does, after a few steps."""
    layers = {name: layer for name, layer in stuck.traced.layers.items() if layer.use.output.live}
    weights = {name: owner_of(layer.use).tensor for name, layer in layers.items()}
    weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
    stuck.start.restore()
    dead = _without_gradient(stuck, weights)
    if dead:
        run_trial(stuck.run, stuck.follower(), passes=len(layers))
        dead = _without_gradient(stuck, {name: weights[name] for name in dead})
        stuck.start.restore()
    if not dead:
        return None
    names = "every layer" if len(dead) == len(weights) else f"layer {some_of([*map(repr, dead)])}"
    if stuck.leaves.isdisjoint(weights[name] for name in dead):
        return FoundReason(
            "no_gradient",
            f"No gradient reaches {names}: autograd's graph is cut after that.",
            "Take out the `detach`, `no_grad`, `.data` or new tensor that cuts it.",
        )
    return FoundReason(
        "no_gradient",
        f"The gradient of {names} is exactly 0, so training cannot move it.",
        f"Look at what follows layer {dead[-1]!r}: a ReLU that is off at every point, a saturated function, a "
        "rounding, a softmax of one output, or weights of 0. Change it, or start again with other weights or a lower "
        "rate.",
    )


def _without_gradient(stuck: StuckModel, weights: Mapping[str, Tensor]) -> list[str]:
    loss = stuck.run.see().loss
    if not (weights and loss.requires_grad):
        return list(weights)
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return [name for name, own in zip(weights, gradients, strict=True) if own is None or not own.any()]


def unseen_weights(stuck: StuckModel) -> FoundReason | None:
    """Name the weights that get a gradient, but that the optimiser does not hold."""
    held = set(parameters_of(stuck.optimizer) or stuck.model.parameters())
    stray = [name for name, own in _unregistered(stuck.model) if (own & stuck.leaves) - held]
    if stray:
        return FoundReason(
            "no_gradient",
            f"The weights of {some_of(stray)} are never trained: a plain Python list or dict does not register them, "
            "so they are not among the model's parameters.",
            "Put them in an `nn.ModuleList` or an `nn.ParameterList`, and make a new optimiser.",
        )
    left = [name for name, one in stuck.model.named_parameters() if one in stuck.leaves and one not in held]
    outside = stuck.leaves - held - set(stuck.model.parameters()) if stuck.optimizer else set()
    if n_outside := sum(isinstance(one, nn.Parameter) for one in outside):
        left.append(f"{counted(n_outside, 'parameter')} of the loss outside the model")
    if left:
        return FoundReason(
            "no_gradient",
            f"The optimiser does not hold {some_of(left)}, so it never trains them.",
            "Unless another optimiser does, make a new one that holds them too.",
        )
    return None


def _unregistered(model: nn.Module) -> Iterator[tuple[str, set[Tensor]]]:
    known = set(model.parameters())
    for path, module in model.named_modules():
        for attribute, value in vars(module).items():
            for place, own in _weights_in(value, f"{path}.{attribute}".removeprefix(".")):
                if own - known:
                    yield place, own - known


def _weights_in(value: object, place: str) -> Iterator[tuple[str, set[Tensor]]]:
    if isinstance(value, nn.Module | nn.Parameter):
        yield place, set(value.parameters()) if isinstance(value, nn.Module) else {value}
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _weights_in(item, f"{place}[{key!r}]")


def is_linear(stuck: StuckModel) -> bool:
    """Tell whether no activation lies between the layers. One that cannot be read may hide one."""
    layers = stuck.hidden.values()
    if stuck.traced.skipped or any(layer.doubt or layer.role or layer.neurons.is_nonlinear for layer in layers):
        return False
    return not any(layer.use.input.activated and layer.use.input.layers for layer in stuck.traced.layers.values())
