"""Match a user's targets to the rows of a model's output, and compute the loss between the two."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from condensation.analysis.data import DataLike, Dataset, Population, Target, read_data, row_weights, rows_of_data
from condensation.analysis.run import Loss, OwnLoss, as_numbers_or_classes, has_labels, read_data_loss, tried
from condensation.core import (
    IGNORED_LABEL,
    Array,
    DataError,
    Indices,
    Mask,
    TorchLoss,
    counted,
    gradient_of,
    precision_of,
    some_of,
)
from condensation.verify.training import mean_loss


def is_table(data: DataLike, target: Target) -> bool:
    return isinstance(data, str | os.PathLike | Dataset | Population) or hasattr(data, "columns") or target is not None


def table_as_pair(data: DataLike, target: Target, loss: Loss, most: float) -> tuple[tuple[Any, Any], Array | None]:
    """Return a table's inputs and targets as a torch loop would have them, and its sample weights."""
    table = as_numbers_or_classes(functools.partial(read_data, data, target=target))
    if len(table.x) > most:
        table = rows_of_data(table, np.sort(np.random.default_rng(0).choice(len(table.x), int(most), replace=False)))
    y = table.y
    if has_labels(table) and not loss.is_squared:
        y = y.argmax(axis=1)
    elif table._has_one_target and y.shape[1] == 1:
        y = y[:, 0]
    return (table.x, y), row_weights(table)


class Targets:
    """``given`` and ``outputs`` have an entry for each batch. ``weights`` has one for each sample."""

    def __init__(
        self,
        loss: Loss,
        given: Sequence[NDArray[Any]],
        outputs: Sequence[Tensor],
        weights: Array | None,
        *,
        has_classes_first: bool,
    ) -> None:
        like, n_outputs = outputs[0], outputs[0].shape[1]
        self.loss = loss.for_outputs(n_outputs)
        self.notes: list[str] = []
        self.precision = precision_of(given[0])  # the relative rounding of the targets
        self._has_classes_first = has_classes_first
        rows = np.concatenate([self._as_rows(*pair) for pair in zip(given, outputs, strict=True)])
        self.are_labels = rows.shape[1] == 1 < n_outputs
        y, counts = self._from_labels(rows[:, 0], n_outputs) if self.are_labels else self._from_numbers(rows)
        self.y = like.new_tensor(y)  # (rows, K); labels are one-hot
        self.counts = torch.tensor(counts, device=like.device)  # the rows that the loss does not ignore
        # Batches of sequences may differ in length. Each row then counts as a sample.
        is_regular = len({one.shape[1:] for one in given}) == 1 and not len(rows) % sum(map(len, given))
        self._as_given = np.concatenate(given) if is_regular else rows.squeeze(1) if self.are_labels else rows
        self.n_samples = len(self._as_given)
        self._is_weighted = weights is not None
        self.weights = like.new_tensor(np.ones(len(y)) if weights is None else weights.repeat(len(y) // len(weights)))
        output = torch.cat(list(outputs))
        if self.loss.function is not None and output.isfinite().all():  # if not, the model is at fault
            trial = functools.partial(self._trial, output)
            self.loss = OwnLoss(tried(self.loss.function, trial, self.n_samples, n_outputs, weights))

    def _trial(
        self, output: Tensor, function: TorchLoss, samples: Indices, weights: Array | None
    ) -> tuple[float, Array]:
        with torch.enable_grad():
            leaf = output.detach().requires_grad_()
            value = self._own_loss(function, leaf, self._as_given[samples], None if weights is None else self.weights)
            return value.item(), gradient_of(value, leaf, function.name).cpu().numpy()

    def _as_rows(self, target: NDArray[Any], output: Tensor) -> NDArray[Any]:
        n_rows, n_outputs = output.shape
        if target.size == n_rows * n_outputs:
            is_moved = self._has_classes_first and target.ndim > 2
            return (np.moveaxis(target, 1, -1) if is_moved else target).reshape(n_rows, n_outputs)
        takes_labels = self.loss.takes_classes or self.loss.function is not None
        if target.size == n_rows and takes_labels:
            return target.reshape(n_rows, 1)
        hint = "Match them." if takes_labels else "For class labels, pass `loss='cross_entropy'`."
        raise DataError(
            f"The model gives {n_rows} rows of {n_outputs} outputs, but the targets have shape {target.shape}. {hint}"
        )

    def _from_numbers(self, rows: NDArray[Any]) -> tuple[Array, Mask]:
        pair = np.zeros(len(rows)), rows
        data = read_data(pair) if self.loss.function is not None else read_data_loss(self.loss, pair).data
        self.notes += data.notes
        return data.y, np.ones(len(rows), dtype=bool)

    def _from_labels(self, labels: NDArray[Any], n_classes: int) -> tuple[Array, Mask]:
        ignored = IGNORED_LABEL if self.loss.function is None else self.loss.function.ignored_label
        counts = np.asarray(labels != ignored) if labels.dtype.kind in "iuf" else np.ones(len(labels), dtype=bool)
        if not counts.any():
            raise DataError(f"Every label is {ignored}, which the loss ignores. Give some rows a class.")
        if not counts.all():
            self.notes.append(f"{counted(int(np.sum(~counts)), 'row')} with the label {ignored} left out.")
        labels, y = labels[counts], np.zeros((len(labels), n_classes))
        if labels.dtype.kind in "iufb" and np.isin(labels, np.arange(n_classes)).all():
            y[counts, labels.astype(int)] = 1  # a sample need not show every class
            return y, counts
        named = read_data((np.zeros(len(labels)), labels), labels=True)
        if len(named.outputs) != n_classes or self.loss.function is not None:
            raise DataError(
                f"The model has {n_classes} classes, so labels must be whole numbers from 0 to {n_classes - 1}."
            )
        self.notes.append(f"The model's outputs are taken to be the classes {some_of(named.outputs)}, in that order.")
        y[counts] = named.y
        return y, counts

    def counting(self, n_rows: int) -> Mask:
        """Tell which of a layer's rows the loss does not ignore. If they are not the output's rows, all count."""
        return np.asarray(self.counts.cpu().numpy()) if n_rows == len(self.counts) else np.ones(n_rows, dtype=bool)

    def rows_of(self, rows: Tensor, samples: Indices | None) -> Tensor:
        """Pick the rows of some samples, or of all. A sequence or an image has a row for each position."""
        return rows if samples is None else torch.unflatten(rows, 0, (self.n_samples, -1))[samples].flatten(0, 1)

    def loss_at(self, output: Tensor, samples: Indices | None = None) -> Tensor:
        """Return the loss of (rows, K) outputs, on all samples or on some."""
        output, counts = self.rows_of(output, samples), self.rows_of(self.counts, samples)
        weights = self.rows_of(self.weights, samples) if self._is_weighted else None
        if self.loss.function is not None:
            given = self._as_given if samples is None else self._as_given[samples]
            return self._own_loss(self.loss.function, output, given, weights)
        y = self.rows_of(self.y, samples)
        if not counts.all():
            output, y, weights = output[counts], y[counts], None if weights is None else weights[counts]
        return mean_loss(self.loss, output, y, weights) if len(output) else output.sum()

    def _own_loss(self, function: TorchLoss, output: Tensor, given: NDArray[Any], weights: Tensor | None) -> Tensor:
        """Give the outputs back the shape that the user's own loop has for them.

        Here the model and the targets show that shape, so ``function.shape`` is not used.
        """
        target = torch.tensor(given, dtype=torch.long if self.are_labels else output.dtype, device=output.device)
        shape = list(target.shape)
        if self.are_labels and not self._has_classes_first and (function.is_module or shape[1:] in ([], [1])):
            target = target.flatten()  # torch's modules take the classes on axis 1, so a loop flattens sequences
        elif self._has_classes_first and output.shape[1] > 1:
            positions = shape[1:] if self.are_labels else shape[2:]
            output = output.reshape(len(target), *positions, -1).movedim(-1, 1)
        else:
            output = output.reshape(*shape, -1) if self.are_labels else output.reshape(shape)
        value: Tensor = function.as_given(output, target, weights)
        return value

    def value_and_gradient(
        self, output: Array, head: Callable[[Tensor], Tensor], samples: Indices | None = None
    ) -> tuple[float, Array]:
        """Return the loss after ``head`` for numpy outputs, and its gradient in those."""
        with torch.enable_grad():
            leaf = self.y.new_tensor(output).requires_grad_()
            value = self.loss_at(head(leaf), samples)
            return value.item(), gradient_of(value, leaf, self.loss.name).cpu().numpy()

    def residual(self, output: Tensor) -> Tensor:
        """Return minus the loss's gradient at the output, times the number of rows that count."""
        with torch.enable_grad():
            leaf = output.detach().requires_grad_()
            gradient: Tensor = gradient_of(self.loss_at(leaf), leaf, self.loss.name)
        return -gradient * self.counts.sum()
