"""Run a user's model without leaving a trace on it, or on the random state."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.core import SettingError
from condensation.verify.models.tracing._graph import tensors_in


def unwrap(model: object) -> nn.Module:
    """Take off the wrappers of ``torch.compile``, DataParallel and DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"`model` must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if "_orig_mod" in model._modules:
        return unwrap(model._orig_mod)
    for parameter in model.parameters():
        if nn.parameter.is_lazy(parameter):
            raise SettingError("The model has lazy layers without weights. Run it once first.")
        if parameter.is_meta:
            raise SettingError("The model is on the meta device, and has no weights. Load them first.")
    return model


def copy_of(model: nn.Module) -> nn.Module:
    model = unwrap(model)
    # A model may keep activations from its last training step. They can be copied only without their history.
    attributes = [list(vars(module).values()) for module in model.modules()]
    detached = {id(tensor): tensor.detach().clone() for tensor in tensors_in(attributes) if not tensor.is_leaf}
    try:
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
    kept = [(_KeptScript if isinstance(module, torch.jit.ScriptModule) else _Kept)(module) for module in modules]
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cpu":
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        else:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if draws:
            stack.enter_context(random_state_kept(None))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        if grad:
            stack.enter_context(_gradients_kept(modules[0]))
        try:
            for one in kept:
                one.set_evaluating()
            yield
        finally:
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


def host_random_state() -> tuple[object, ...]:
    return random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())  # noqa: NPY002


@contextlib.contextmanager
def random_state_kept(loader: Any) -> Iterator[None]:
    """Undo what reading a DataLoader draws: its seeds, its shuffling and its transforms."""
    owners = loader, getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    generators = [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]
    saved = [(g, g.get_state()) for g in (torch.default_generator, *generators)]
    python, legacy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(legacy)  # noqa: NPY002
        for generator, state in saved:
            generator.set_state(state)
