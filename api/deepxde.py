"""Diagnose, revive and monitor a model of DeepXDE, on its PyTorch backend.

This needs the extra ``condensation[deepxde]``.
"""

import contextlib
import copy
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from condensation.core import FLOAT32_SUM_NOISE, SettingError
from condensation.verify import Monitor, Revival, revive_

os.environ.setdefault("DDE_BACKEND", "pytorch")  # DeepXDE reads it once, when it is first imported

try:
    import deepxde as dde
except ImportError as error:
    raise ImportError("condensation.deepxde needs DeepXDE. Run: pip install 'condensation[deepxde]'") from error

__all__ = ["MonitorCallback", "arguments_of", "residual_of"]


def residual_of(model: Any) -> Callable[[nn.Module], list[Tensor]]:
    """Return the ``residual`` of a compiled ``dde.Model``: a term for each equation and condition, in DeepXDE's order.

    The terms hold the model's ``loss_weights``, and are taken at the training points that it has at each call.

    >>> interval = dde.geometry.Interval(0, 1)
    >>> start = dde.icbc.DirichletBC(interval, lambda x: 1, lambda x, _: x[0] == 0)
    >>> decay = dde.data.PDE(interval, lambda t, u: dde.grad.jacobian(u, t) + u, start, num_domain=30, num_boundary=2)
    >>> model = dde.Model(decay, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal"))
    >>> model.compile("adam", lr=1e-3, verbose=0)
    >>> [len(term) for term in residual_of(model)(model.net)]
    [32, 1]
    """
    _check(model)
    with _as_in_training(model.net):
        ours = sum(term.square().mean().item() for term in _terms(model, model.net))
    theirs = _loss_of(model)
    if math.isfinite(theirs) and not math.isclose(ours, theirs, rel_tol=FLOAT32_SUM_NOISE):
        raise SettingError(
            f"The model's loss is {theirs:.4g}, but the mean squares of its errors sum to {ours:.4g}. It has another "
            "`loss` than 'MSE', or an L1 regulariser. Write that loss as a function of the network, for `objective`."
        )
    return functools.partial(_terms, model)


def arguments_of(model: Any) -> dict[str, Any]:
    """Return the network, points, residual and optimiser of a ``dde.Model``, as in ``diagnose(**arguments_of(model))``.

    >>> data = dde.data.Function(dde.geometry.Interval(0, 1), lambda x: x**2, 30, 30)
    >>> model = dde.Model(data, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal"))
    >>> model.compile("adam", lr=1e-3, verbose=0)
    >>> revive_(**arguments_of(model)).changed
    True
    """
    found = {"residual": residual_of(model), "optimizer": model.opt, **_network_and_points(model)}
    inputs, targets, _ = _batch_of(model)
    if targets is not None and not hasattr(model.data, "pde") and model.loss_weights is None:
        del found["residual"]  # it is a fit to data, which can be judged on samples that are left out
        found["data"] = [(found["data"][0], targets)] if isinstance(inputs, tuple) else (inputs, targets)
    return found


class MonitorCallback(dde.callbacks.Callback):  # type: ignore[misc]
    """Run a ``Monitor``, with these settings, inside ``model.train``. With ``revive`` it revives on each plateau.

    It counts on through later calls of ``train``. Under L-BFGS it counts DeepXDE's blocks of iterations, records after
    each, and does not revive.

    >>> data = dde.data.Function(dde.geometry.Interval(0, 1), lambda x: x**2, 30, 30)
    >>> model = dde.Model(data, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal"))
    >>> model.compile("adam", lr=1e-3, verbose=0)
    >>> callback = MonitorCallback(every=2)
    >>> _ = model.train(iterations=4, callbacks=[callback], verbose=0)
    >>> callback.monitor.history.steps.tolist()
    [0, 2, 4]
    """

    monitor: Monitor  #: from the start of training

    def __init__(self, *, every: int = 100, revive: bool = False, **settings: Any) -> None:
        super().__init__()
        inspect.signature(Monitor).bind(None, None, **settings)  # so that a misspelt setting is named now
        self._every, self._revives, self._settings = every, revive, settings
        self._count = 0
        self.revivals: dict[int, Revival] = {}  #: by DeepXDE's step, those that were declined too

    def on_train_begin(self) -> None:
        _check(self.model)
        if self._revives:
            residual_of(self.model)  # a loss that cannot be revived is refused before any training is lost
        if not hasattr(self, "monitor"):
            self.monitor = Monitor(every=self._every, **_network_and_points(self.model) | self._settings)
            self._count = int(self.monitor.history.steps[-1])

    def on_epoch_end(self) -> None:
        self._count += 1
        is_lbfgs = isinstance(self.model.opt, torch.optim.LBFGS)
        # DeepXDE keeps no step's loss, so that is computed for each record.
        self.monitor.step(_loss_of(self.model) if is_lbfgs or self._count % self._every == 0 else None)
        if is_lbfgs:
            self.monitor.close()
        elif self._revives and self.monitor.found_plateau:
            self.revivals[self.model.train_state.step] = revive_(**arguments_of(self.model))

    def on_train_end(self) -> None:
        self.monitor.close()


def _check(model: Any) -> None:
    if not isinstance(model, dde.Model):
        raise SettingError(f"`model` must be a dde.Model, not {type(model).__name__}.")
    if dde.backend.backend_name != "pytorch":
        raise SettingError(f"DeepXDE runs on {dde.backend.backend_name}. Set DDE_BACKEND=pytorch before importing it.")
    if model.opt is None:
        raise SettingError("The model has no loss and no optimiser yet. Call its `compile` first.")


def _batch_of(model: Any) -> tuple[Any, Any, Any]:
    """Return all inputs, targets and auxiliary variables. Without a batch size, no sampler moves on."""
    inputs, targets, *auxiliary = model.data.train_next_batch()
    return inputs, targets, auxiliary[0] if auxiliary else None


def _network_and_points(model: Any) -> dict[str, Any]:
    inputs = _batch_of(model)[0]
    if not isinstance(inputs, tuple):
        return {"model": model.net, "data": inputs}
    # An operator network takes its branch's and its trunk's inputs as one argument, and neither is a target.
    batch = {str(k): torch.as_tensor(one) for k, one in enumerate(inputs)}
    return {"model": model.net, "data": [batch], "forward": _call_operator}


def _call_operator(net: nn.Module, batch: Any) -> Any:
    inputs = batch if isinstance(batch, dict) else batch[0]
    return net(tuple(inputs.values()))


@contextlib.contextmanager
def _as_in_training(net: nn.Module) -> Iterator[None]:
    """The run's mode and its random state are put back afterwards."""
    was_training = net.training
    try:
        with torch.random.fork_rng():
            net.train()
            yield
    finally:
        net.train(was_training)


def _loss_of(model: Any) -> float:
    with _as_in_training(model.net):
        return float(model.outputs_losses_train(*_batch_of(model))[1].sum().item())


def _terms(model: Any, net: nn.Module) -> list[Tensor]:
    """Let DeepXDE put its losses together from a loss function of ours, which notes each error and returns a token."""
    errors: list[Tensor] = []
    tokens: list[Tensor] = []

    def note(wanted: Tensor, found: Tensor) -> Tensor:
        errors.append(found - wanted)
        tokens.append(found.new_zeros((), requires_grad=True))
        return tokens[-1]

    like = next(net.parameters())

    def tensor(values: Any) -> Any:
        return None if values is None else torch.as_tensor(values).to(like, copy=True)

    inputs, targets, auxiliary = _batch_of(model)
    inputs = tuple(tensor(one).requires_grad_() for one in inputs) if isinstance(inputs, tuple) else tensor(inputs)
    stand_in = copy.copy(model)
    stand_in.net, net.auxiliary_vars = net, tensor(auxiliary)
    try:
        with torch.enable_grad():
            outputs = net(inputs if isinstance(inputs, tuple) else inputs.requires_grad_())
            aux = [net] if dde.config.autodiff == "forward" else None
            losses = model.data.losses_train(tensor(targets), outputs, note, inputs, stand_in, aux=aux)
            losses = losses if isinstance(losses, list) else [losses]
            weights = torch.as_tensor(1.0 if model.loss_weights is None else model.loss_weights).expand(len(losses))
            return [_term(weight * loss, tokens, errors) for weight, loss in zip(weights, losses, strict=True)]
    finally:
        dde.grad.clear()  # DeepXDE remembers each derivative that it has taken


def _term(loss: Tensor, tokens: list[Tensor], errors: list[Tensor]) -> Tensor:
    """Join the errors that one loss averages, as over an operator's functions. Its slope in a token is their weight."""
    slopes = torch.autograd.grad(loss, tokens, allow_unused=True, retain_graph=True)
    parts = [(slope, own) for slope, own in zip(slopes, errors, strict=True) if slope is not None]
    count = sum(own.numel() for _, own in parts)
    scaled = [(slope * count / max(own.numel(), 1)).sqrt() * own for slope, own in parts]
    return scaled[0] if len(scaled) == 1 else torch.cat([one.flatten() for one in scaled])
