"""Run a user's model without leaving a trace on it, or on the random state."""

import contextlib
import copy
import sys
import threading
from collections.abc import Iterator

import torch
from torch import nn

from condensation.core import SettingError, interrupt_held, random_state_kept
from condensation.verify.models.tracing._arithmetic import full_float32
from condensation.verify.models.tracing._graph import tensors_in

# A pass changes the model's mode and torch's global settings for a while, so threads take turns.
_ONE_PASS_AT_A_TIME = threading.RLock()


def unwrap(model: object) -> nn.Module:
    """Take off the wrappers of ``torch.compile``, DataParallel and DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"`model` must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if "_orig_mod" in model._modules:
        return unwrap(model._orig_mod)
    is_fsdp = any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
    if is_fsdp or any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise SettingError(
            "The model is sharded by FSDP or tensor parallelism, so no process holds a whole layer. Load its full "
            "state dict into a model that is not sharded, and pass that."
        )
    for parameter in model.parameters():
        if nn.parameter.is_lazy(parameter):
            raise SettingError("The model has lazy layers without weights. Run it once first.")
        if parameter.is_meta:
            raise SettingError("The model is on the meta device, and has no weights. Load them first.")
    return model


def device_of(model: nn.Module) -> torch.device:
    first = next(model.parameters(), None)
    return torch.device("cpu") if first is None else first.device


def copy_of(model: nn.Module) -> nn.Module:
    model = unwrap(model)
    # A model may keep activations from its last training step. They can be copied only without their history.
    attributes = [list(vars(module).values()) for module in model.modules()]
    detached = {id(tensor): tensor.detach().clone() for tensor in tensors_in(attributes) if not tensor.is_leaf}
    try:
        with _ONE_PASS_AT_A_TIME:
            return copy.deepcopy(model, detached)
    except (RuntimeError, TypeError) as error:
        raise SettingError(f"Cannot copy the model: {error}. Remove what `copy.deepcopy` cannot copy.") from error


@contextlib.contextmanager
def undisturbed(
    modules: list[nn.Module], device: torch.device, *, grad: bool = False, draws: bool = True
) -> Iterator[None]:
    """Put the modules in evaluation mode and run them uncompiled, then restore their state and the random one.

    Saving Python's and numpy's state costs as much as a small forward pass, so it is done only if the model ``draws``.
    """
    with _ONE_PASS_AT_A_TIME, full_float32(), contextlib.ExitStack() as stack:
        kept = [(_KeptScript if isinstance(module, torch.jit.ScriptModule) else _Kept)(module) for module in modules]
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(random_state_kept(device, with_host=draws))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        # Under autocast, training would otherwise be handed the casts of this pass, which may have no gradient.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if grad:
            stack.enter_context(_gradients_kept(modules[0]))
        try:
            for one in kept:
                one.set_evaluating()
            yield
        finally:
            with interrupt_held():
                for one in kept:
                    one.restore()


class _Kept:
    """What a forward pass may change in a module: its attributes, its buffers, and embeddings with a ``max_norm``."""

    def __init__(self, module: nn.Module) -> None:
        self.own = vars(module)
        self.attributes = self.own.copy()
        self.buffers = module._buffers.copy()
        tensors = [*self.buffers.values(), module._parameters.get("weight") if self.own.get("max_norm") else None]
        self.values = [(t, t.detach().clone()) for t in tensors if t is not None and not nn.parameter.is_lazy(t)]

    def set_evaluating(self) -> None:
        self.own["training"] = False
        if "require_forward_param_sync" in self.own:  # a part under DistributedDataParallel would call the others
            self.own["require_forward_param_sync"] = False

    def restore(self) -> None:
        # A weight that is a plain attribute has just been computed by a hook, so the new one is right.
        self.attributes |= {name: self.own[name] for name in ("weight", "bias") if name in self.own}
        for now, before in ((self.own, self.attributes), (self.own["_buffers"], self.buffers)):
            for name in now.keys() - before.keys():
                del now[name]
            now.update(before)
        for tensor, value in self.values:
            if tensor.layout == torch.strided and not torch.equal(tensor, value):
                tensor.data = value if tensor.shape != value.shape else tensor.data.copy_(value)


class _KeptScript:
    """TorchScript keeps a module's state out of reach, so only its mode is set and restored."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.training = getattr(module, "training", False)

    def set_evaluating(self) -> None:
        if self.training:
            self.module.training = False

    def restore(self) -> None:
        if self.training:
            self.module.training = True


@contextlib.contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """Keep a forward pass that calls ``backward`` from adding to the gradients of the user's training."""
    saved = {parameter: parameter.grad for parameter in model.parameters()}
    try:
        for parameter in saved:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in saved.items():
            parameter.grad = gradient
