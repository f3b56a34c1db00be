"""A float64 copy of a user's model, with its loss and its optimiser."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from condensation.analysis.data import DataLike, Target
from condensation.analysis.run import (
    LossLike,
    OptimizerLike,
    batch_sizes,
    minibatches,
    read_loss,
    read_optimizer,
    untrained_by,
)
from condensation.core import FLOAT64_NOISE, Array, Indices, SettingError, TheoryError, check_count, in_float64
from condensation.verify.models.loss import ModelLoss, Residual, no_head
from condensation.verify.models.predicting._unseen import outside_doubts, run_doubts
from condensation.verify.models.tracing import Forward, Value, copy_of, device_of, replaced, tensors_in, unwrap

_SHRUNK, _FOLLOWS_WEIGHTS = 1e-3, 0.1  # a loss that shrinks to the second part with its weights has no level
_IN_PLACE = re.compile(r".*[^_]_|__i(add|sub|mul|truediv|pow)__")


class WorkingCopy(ModelLoss):
    """It can be trained and examined again and again, and the user's model is never touched."""

    def __init__(
        self,
        model: nn.Module,
        data: DataLike,
        *,
        optimizer: OptimizerLike,
        settings: Mapping[str, float | None],
        loss: LossLike,
        residual: Residual | None,
        objective: Residual | None,
        target: Target,
        forward: Forward | None,
        batch_size: int | None = None,
        drop_last: bool = True,
    ) -> None:
        self.optimizer = read_optimizer(optimizer, **settings)
        loss = read_loss(loss)
        check_count("batch_size", batch_size, optional=True)
        if any(isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in unwrap(model).modules()):
            raise TheoryError(
                "Batch norm in training mode rescales small neurons to size 1, which the theory does not cover. "
                "Remove it, or call `model.eval()` if you train with it frozen."
            )
        self.batch_size = batch_size
        self.drop_last = bool(drop_last)
        self.is_coarse = any(one.is_floating_point() and one.dtype != torch.float64 for one in model.parameters())
        exact_on = in_float64(torch.zeros(0, device=device_of(model))).device
        twin = copy_of(model)
        twin = (twin if exact_on == device_of(model) else twin.to(exact_on)).double()
        left_alone = untrained_by(optimizer, unwrap(model))
        held = [one for name, one in twin.named_parameters() if name not in left_alone and one.is_floating_point()]
        # A model that is frozen as a whole is taken as one to be trained as a whole.
        self.trained = [parameter for parameter in held if parameter.requires_grad] or held
        if self.is_coarse:
            residual, objective = _with_float64(residual), _with_float64(objective)
        training = [part for part in twin.modules() if part.training]
        twin.eval().requires_grad_()
        super().__init__(twin, data, loss, equation=residual, objective=objective, target=target, forward=forward)
        if batch_size is not None and not self.has_targets:
            raise SettingError("`residual` and `objective` choose their own points. Leave out `batch_size`.")
        if not self.has_targets:
            with self.quietly():
                self.notes += outside_doubts(self.tensor(), self.model, model, optimizer)
        self.run_doubts = run_doubts(data, len(self.batches), batch_size, optimizer)  # wherever a run is followed
        self.has_dropout = self._differs_in_training(training)
        # An energy starts near 0 or below, so that it has no level to fall from by some part.
        self.is_energy = objective is not None and self._shrinks_with_weights()
        self.ends_plainly = self.has_targets and self.head() is no_head

    def _differs_in_training(self, training: Sequence[nn.Module]) -> bool:
        batch = self.batches[0]
        with self.quietly(grad=False):
            plain = tensors_in(batch.run(self.model))
            for part in training:
                part.training = True
            trained = tensors_in(batch.run(self.model))
        # Torch's attention takes another path in training mode, with other rounding.
        pairs = ((one, other) for one, other in zip(plain, trained, strict=False) if one.shape == other.shape)
        return any(
            bool((one != other).any() and (one - other).norm() > FLOAT64_NOISE * one.norm()) for one, other in pairs
        )

    def _shrinks_with_weights(self) -> bool:
        first, kept = self(), [parameter.data for parameter in self.trained]
        for parameter in self.trained:
            parameter.data = _SHRUNK * parameter.data
        shrunk = self()
        for parameter, weights in zip(self.trained, kept, strict=True):
            parameter.data = weights
        return not (first > 0 and shrunk > _FOLLOWS_WEIGHTS * first)

    @property
    def has_minibatches(self) -> bool:
        return self.batch_size is not None and self.batch_size < self.targets.n_samples

    def minibatches(self, rng: np.random.Generator) -> Iterator[Indices]:
        count = self.targets.n_samples
        return (rows[0] for rows in minibatches(count, batch_sizes(count, self.batch_size, self.drop_last), 1, rng))

    @property
    def training_in_words(self) -> str:
        own = "the residual's mean square" if self.objective is None else "the objective"
        return f"{self.optimizer.title} on {self.loss.title if self.has_targets else own}"

    def is_trained(self, value: Value | None) -> list[bool]:
        """Tell for each parameter that a weight or a bias is made of whether it is trained."""
        moving = set(map(id, self.trained))
        owners = [leaf.owners[0] for leaf in value.stored] if value is not None else []
        return [id(owner.tensor) in moving for owner in owners if owner.is_parameter]

    @property
    def has_output_bias(self) -> bool:
        return any(self.is_trained(self.last_layer.linear.bias))

    @property
    def has_constant(self) -> bool:
        """Whether the last layer's output has a constant part that can move while the neurons are still small."""
        readers = (layer for layer in self.traced.layers.values() if self.last_layer.use in layer.neurons.flow.readers)
        has_offset = any(layer.neurons.term and layer.neurons.term.value for layer in readers)
        return self.has_output_bias or (has_offset and any(self.is_trained(self.last_layer.use.weight)))

    @property
    def fits_mean(self) -> bool:
        return self.has_constant and self.optimizer.fits_mean_first

    def neuron_weights(self, name: str) -> Array:
        rows = self.traced.layers[name].neuron_weights()
        assert rows is not None  # only sums of convolutions have none, and they are not predicted
        return rows


class _Promoting(TorchFunctionMode):
    """Where a float64 tensor meets one of fewer digits, such as the user's own points, that one is cast."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kinds = {one.dtype for one in tensors_in([args, kwargs]) if one.is_floating_point()}
        name = getattr(func, "__name__", "")
        needs_the_tensor_itself = func is torch.autograd.grad or name == "__setitem__" or _IN_PLACE.fullmatch(name)
        if len(kinds) > 1 and torch.float64 in kinds and not needs_the_tensor_itself:
            args, kwargs = replaced(
                (args, kwargs), Tensor, lambda one: one.double() if one.is_floating_point() else one
            )
        return func(*args, **(kwargs or {}))


def _with_float64(function: Residual | None) -> Residual | None:
    """Let a function that was written for a model in float32 call its copy in float64."""
    return functools.partial(_call_promoting, function) if callable(function) else function


def _call_promoting(function: Residual, model: nn.Module) -> Any:
    with _Promoting():
        return function(model)
