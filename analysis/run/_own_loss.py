"""A user's own torch loss as a ``Loss``: how it takes its targets, and whether the theory can use it."""

import copy
import warnings
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from condensation.analysis.data import MOST_ENCODED, Dataset, row_weights, rows_of_data
from condensation.analysis.run._loss import HALF_SUM, LOSSES, Loss, Product, Scale, named_loss
from condensation.analysis.run._targets import DataReader, as_numbers_or_classes, has_labels, second_class
from condensation.core import Array, DataError, SettingError, Shape, TorchLoss

LossLike: TypeAlias = Any  # a name, a torch loss module, or a function of the output and the target

_TRIAL_SIZE = 0.01  # of the outputs on which a loss is tried; a small network's are near 0, and have both signs
_SAME = 1e-6  # of the largest entry of a gradient


class OwnLoss(Loss):
    """Its derivatives come from autograd."""

    function: TorchLoss

    def __init__(self, function: TorchLoss) -> None:
        self.function = function
        self.name = self.title = function.name
        self.takes_classes = function.shape == "labels"

    def value_and_gradient(self, output: Array, y: Array, weights: Array | None) -> tuple[float, Array]:
        return self.function.value_and_gradient(output, y, weights)

    def hessian_product(self, output: Array, y: Array, weights: Array | None) -> Product:
        return self.function.hessian_product(output, y, weights)

    def read(self, reader: DataReader) -> tuple[Loss, Dataset]:
        """Nothing tells whether a function wants class labels but to try it."""
        data = as_numbers_or_classes(reader)
        shape: Shape = "rows"
        if data._has_one_target or data.y.shape[1] == 1:
            shape, data = self._for_one_target(data)
        loss = OwnLoss(replace(self.function, shape=shape))
        loss._check(data)
        return loss, data

    def _for_one_target(self, data: Dataset) -> tuple[Shape, Dataset]:
        classes = data if has_labels(data) else self._as_class_numbers(data)
        if self._takes_labels(np.eye(2)[np.arange(len(data.y)) % 2] if classes is None else classes.y):
            if classes is None:
                raise DataError(f"The loss {self.name} takes class labels. Number the classes from 0, or name them.")
            return "labels", classes
        if data.y.shape[1] > 2:
            raise DataError(f"The targets name classes, but the loss {self.name} does not take so many labels.")
        data = second_class(data) if has_labels(data) else data
        return "vectors" if data._has_one_target else "rows", data

    def _as_class_numbers(self, data: Dataset) -> Dataset | None:
        """Read each target as torch reads a label: as the number of an output, or as the mark of an ignored row."""
        counts = data.y[:, 0] != self.function.ignored_label
        labels = data.y[counts, 0]
        class_weights = getattr(self.function.function, "weight", None)
        n_classes = max(int(labels.max(initial=1)) + 1, 0 if class_weights is None else class_weights.numel())
        if not len(labels) or labels.min() < 0 or (labels % 1).any() or n_classes * len(labels) > MOST_ENCODED:
            return None
        one_hot = 1.0 * (labels[:, None] == np.arange(n_classes))
        kept = data if counts.all() else rows_of_data(data, np.flatnonzero(counts))
        return replace(kept, y=one_hot, outputs=tuple(map(str, range(n_classes))), _has_one_target=True)

    def _takes_labels(self, one_hot: Array) -> bool:
        """A loss of labels pulls the outputs of one row in different ways. One that merely broadcasts does not."""
        if len(one_hot) == one_hot.shape[1]:  # any loss would broadcast
            one_hot = np.vstack([one_hot, one_hot])
        try:
            with warnings.catch_warnings(action="ignore"):
                trial = replace(self.function, shape="labels")
                gradient = trial.value_and_gradient(np.full(one_hot.shape, _TRIAL_SIZE), one_hot, None)[1]
        except SettingError:
            return False
        return bool(np.ptp(gradient, axis=1).any() and gradient.any(axis=0).sum() > 1)

    def _check(self, data: Dataset) -> None:
        output = _TRIAL_SIZE * np.random.default_rng(0).standard_normal(data.y.shape)
        value, gradient = self.value_and_gradient(output, data.y, None)
        at_zero = self.value_and_gradient(0 * output, data.y, None)[1]
        if not (np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(at_zero).all()):
            raise SettingError(
                f"The loss {self.name} or its gradient is not finite near the output 0, where a small network "
                "starts. Use a loss of raw outputs or logits."
            )
        if not _are_close(self.value_and_gradient(output, data.y, None)[1], gradient):
            raise SettingError(f"The loss {self.name} differs from call to call. Take its random draws or state out.")
        weights = row_weights(data)
        if weights is None:
            return
        if not _are_close(self.value_and_gradient(output, data.y, weights)[1], weights[:, None] * gradient):
            raise SettingError(
                f"The loss {self.name} is no plain mean over the rows, so `sample_weight` has no meaning for it. "
                "Pass a torch loss module, or weigh the rows inside your function."
            )


def _are_close(found: Array, expected: Array) -> bool:
    return bool(np.abs(found - expected).max() <= _SAME * np.abs(expected).max())


def read_loss(loss: LossLike, *, mse: Scale = HALF_SUM) -> Loss:
    """Check the argument ``loss``. ``mse`` is the scale that the calling function gives to that name."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str) and loss in LOSSES:
        return named_loss(loss, mse)
    if isinstance(loss, type):
        raise SettingError(f"`loss` is the class {loss.__name__}. Pass an instance of it: {loss.__name__}().")
    if not callable(loss):
        raise SettingError(
            f"`loss` must be one of {', '.join(map(repr, LOSSES))}, a torch loss module, or a function of the output "
            f"and the target, not {loss!r}."
        )
    inner = getattr(loss, "func", loss)  # of a functools.partial
    name = getattr(inner, "__name__", type(inner).__name__).replace("<lambda>", "your function")
    is_module = hasattr(loss, "state_dict")  # copied, so that a result does not change with the user's class weights
    return OwnLoss(TorchLoss(copy.deepcopy(loss) if is_module else loss, name))
