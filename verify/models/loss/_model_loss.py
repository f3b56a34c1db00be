"""A user's model with its data and its loss: from data to fit, the residual of an equation, or any function."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.run import Loss
from condensation.core import FLOAT32_NOISE, Array, DataError, Doubt, SettingError, doubts_among, in_float64, to_numpy
from condensation.verify.models.loss._model_output import find_output
from condensation.verify.models.loss._targets import Targets, is_table, table_as_pair
from condensation.verify.models.tracing import (
    Batches,
    Forward,
    Site,
    TracedModel,
    device_of,
    select,
    tensors_in,
    unchanged,
    undisturbed,
    unwrap,
)

Residual: TypeAlias = Callable[[nn.Module], Any]
Head: TypeAlias = Callable[[Tensor], Tensor]

_TRIAL_ERRORS = (1e-2, 1.0, 1e3)  # sizes at which a loss must be one multiple of the squared errors, to count as that


def no_head(outputs: Tensor) -> Tensor:
    return outputs


def _log_softmax(outputs: Tensor) -> Tensor:
    return outputs.log_softmax(dim=-1)


def _check_functions(loss: Loss, **functions: Residual | None) -> None:
    given = [name for name, function in functions.items() if function is not None]
    if len(given) > 1:
        raise SettingError("`residual` and `objective` each give the whole loss. Pass only one of them.")
    for name in given:
        if not callable(functions[name]):
            raise SettingError(f"`{name}` must be a function of the model, not {type(functions[name]).__name__}.")
        if not loss.is_squared:
            own = "The loss of a `residual` is its mean square" if name == "residual" else "`objective` is the loss"
            raise SettingError(f"{own}. Leave out `loss`.")


class ModelLoss:
    """The loss at the model's present weights, on at most ``most`` samples. Outputs are (rows, K), in float64.

    Every call of it starts from the same random state, so an equation that draws its own points gets the same ones.
    """

    def __init__(
        self,
        model: nn.Module,
        data: DataLike,
        loss: Loss,
        *,
        equation: Residual | None = None,
        objective: Residual | None = None,
        target: Target = None,
        forward: Forward | None = None,
        most: float = math.inf,
    ) -> None:
        _check_functions(loss, residual=equation, objective=objective)
        self.model = unwrap(model)
        self.equation = equation
        self.objective = objective
        self.has_targets = equation is None and objective is None
        self.loss = loss
        weights = None
        if self.has_targets and is_table(data, target):
            data, weights = table_as_pair(data, target, loss, most)
            target = None
        batches = Batches(model, data, target, forward, most)
        self.batches = list(batches)
        if self.has_targets and any(batch.target is None for batch in self.batches):
            raise DataError(
                "The loss needs targets. Give `data` as a tuple (X, y), or as batches of pairs. A loss without any, "
                "such as an energy, goes in `objective`."
            )
        self.traced = TracedModel(self.model, self.batches)
        if not self.traced.layers:
            select(self.traced, None)  # says why there is none
        self.notes: list[str] = [*doubts_among([*batches.notes, *self.traced.notes])]
        layers = list(self.traced.layers.values())
        self.last_layer = next((layer for layer in layers if layer.is_last), layers[-1])
        if self.has_targets:
            self._meet_targets(weights)

    def _meet_targets(self, weights: Array | None) -> None:
        given = [to_numpy("y", batch.target) for batch in self.batches]
        classifies = self.loss.takes_classes or (self.loss.function is not None and given[0].dtype.kind in "iu")
        self._output = find_output(self.traced, given[0].shape, classifies=classifies)
        self.last_layer = self._output.layer
        with self.quietly(grad=False):
            outputs = [self.rows([batch.run(self.model)]).detach() for batch in self.batches]
            self.targets = Targets(self.loss, given, outputs, weights, has_classes_first=self._output.has_classes_first)
        self.loss = self.targets.loss
        if self.loss.applies_sigmoid and self.head() is torch.sigmoid:
            raise SettingError(
                f"The model ends in a sigmoid, and {self.loss.title} would apply a second one. Pass nn.BCELoss() as "
                "the loss."
            )
        self.notes += [*([Doubt(self._output.doubt)] if self._output.doubt else []), *self.targets.notes]

    def quietly(self, *, grad: bool = True) -> contextlib.AbstractContextManager[None]:
        """Within this the model is in evaluation mode, and leaves no trace on buffers, gradients or random state."""
        needs_graph = grad or not self.has_targets or self.batches[0].differentiates
        return undisturbed(list(self.model.modules()), device_of(self.model), grad=needs_graph)

    def settle_batch_norms(self) -> None:
        """Give each batch norm that is in training mode the data's statistics, so that both modes compute the same."""
        norms = [part for part in self.model.modules() if part.training and getattr(part, "track_running_stats", False)]
        if not norms:
            return
        with self.quietly(grad=False):
            for norm in norms:
                norm.reset_running_stats()  # type: ignore[operator]
                vars(norm).update(training=True, momentum=None)  # a plain mean over the batches
            for batch in self.batches:
                batch.run(self.model)
            statistics = {one: one.clone() for norm in norms for one in norm.buffers() if one.is_floating_point()}
        for buffer, value in statistics.items():
            buffer.data.copy_(value)

    def __call__(self) -> float:
        with self.quietly(grad=False):
            return float(self.tensor().detach())

    def tensor(self) -> Tensor:
        if self.objective is None:
            return self.targets.loss_at(self.output()) if self.has_targets else self.errors().square().sum()
        value = self.objective(self.model)
        if not isinstance(value, Tensor) or value.numel() != 1:
            given = f"one of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise SettingError(
                f"`objective` must return a tensor that holds one number, not {given}. For the errors of an equation "
                "at each point, use `residual`."
            )
        return value.reshape(())

    def output(self) -> Tensor:
        return self.rows(batch.run(self.model) for batch in self.batches)

    def rows(self, returned: Iterable[object]) -> Tensor:
        """Join what the model returned for each batch into one matrix, with a row for each sample and position."""
        tensors = [tensors_in(one)[self._output.index] for one in returned]
        if self._output.has_classes_first:
            tensors = [tensor.movedim(1, -1) for tensor in tensors]
        joined: Tensor = in_float64(
            torch.cat([one.reshape(-1, one.shape[-1] if one.ndim > 1 else 1) for one in tensors])
        )
        return joined

    def head(self) -> Head | None:
        """Return what takes the last layer's outputs to the model's, if that is nothing or a classifier's usual end.

        A log-softmax under the cross-entropy changes nothing, and so counts as nothing.
        """
        layer = self.last_layer
        seen: list[Tensor] = []
        wanted: list[tuple[str, Site]] = [(layer.name, "preactivation")]
        output = self.rows([self.traced.run(self.batches[0], wanted, lambda one: seen.append(one.tensor.clone()))])
        if len(seen) != 1 or layer.use.is_convolution or layer.use.width != output.shape[1]:
            return None
        if not seen[0].any():  # outputs of exactly 0 would look the same behind any factor
            is_returned = layer.use.output in map(unchanged, self.traced.traces[layer.name].graph.outputs)
            return no_head if is_returned else None
        for head in (no_head, _log_softmax, torch.sigmoid):
            if torch.equal(in_float64(head(seen[0])).flatten(), output.flatten()):
                return no_head if head is _log_softmax and self.loss.takes_classes else head
        return None

    @functools.cached_property
    def error_scales(self) -> Tensor | None:
        """(rows, 1), by which the errors are multiplied for their squares to sum to the loss, if it is such a sum."""
        targets = self.targets
        if not (self.loss.is_squared or self.loss.function is not None) or targets.are_labels:
            return None
        pattern = targets.y.new_tensor(np.random.default_rng(0).standard_normal(tuple(targets.y.shape)))
        squares = float((targets.weights[:, None] * pattern.square()).sum())
        size = max(1.0, float(targets.y.abs().max()))
        try:
            ratios = [float(targets.loss_at(targets.y + k * size * pattern)) / (k * size) ** 2 for k in _TRIAL_ERRORS]
        except SettingError:  # the loss takes only some outputs, such as probabilities
            return None
        is_squared = all(math.isclose(ratio, ratios[1], rel_tol=FLOAT32_NOISE) for ratio in ratios)
        return (ratios[1] / squares * targets.weights[:, None]).sqrt() if is_squared else None

    @property
    def is_sum_of_squares(self) -> bool:
        return self.equation is not None or self.error_scales is not None

    def errors(self) -> Tensor:
        """Return a vector whose squares sum to the loss."""
        if self.equation is None:
            assert self.error_scales is not None
            return ((self.output() - self.targets.y) * self.error_scales).flatten()
        return torch.cat([in_float64(term.flatten()) / math.sqrt(term.numel()) for term in self.terms()])

    def terms(self) -> list[Tensor]:
        """Return the errors of an equation, whose mean squares sum to the loss."""
        assert self.equation is not None
        returned = self.equation(self.model)
        terms = [term for term in tensors_in(returned) if term.numel()]
        if not terms:
            raise SettingError(f"`residual` must return a tensor, or several, not {type(returned).__name__}.")
        if all(term.numel() == 1 for term in terms):
            raise SettingError(
                "`residual` returned only single numbers, as a loss would be. Return the error at each point, before "
                "it is squared and averaged."
            )
        return [torch.view_as_real(term) * math.sqrt(2) if term.is_complex() else term for term in terms]
