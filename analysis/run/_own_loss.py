"""A user's own torch loss as a ``Loss``, and how it takes its targets."""

import copy
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from condensation.analysis.data import MOST_ENCODED, Dataset, row_weights, rows_of_data
from condensation.analysis.run._loss import HALF_SUM, LOSSES, Loss, Product, Scale, named_loss
from condensation.analysis.run._loss_trials import TRIAL_SIZE, are_close, check_finite, takes_labels, tried
from condensation.analysis.run._targets import DataReader, as_numbers_or_classes, has_labels, second_class
from condensation.core import Array, DataError, Doubt, Indices, SettingError, Shape, TorchLoss

LossLike: TypeAlias = Any  # a name, a torch loss module, or a function of the output and the target

_TWO_CLASSES = np.eye(2)[[0, 1, 1]]
_FAR = 10  # times the targets: outputs at which any loss that has a least value pulls otherwise than at 0
_LINEAR = (
    "The loss {} is linear in the raw outputs of this network, so it has no least value. If your model ends in a "
    "log-softmax, pass nn.CrossEntropyLoss() in its place."
)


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

    def for_outputs(self, n_outputs: int) -> Loss:
        if n_outputs == 1 and takes_labels(self.function, _TWO_CLASSES):
            raise SettingError(
                f"The loss {self.name} needs an output for each class, but the model has one. Pass "
                "nn.BCEWithLogitsLoss(), or `loss='bce'`."
            )
        return self

    def read(self, reader: DataReader) -> tuple[Loss, Dataset]:
        """Nothing tells whether a function wants class labels but to try it."""
        data = as_numbers_or_classes(reader)
        shape: Shape = "rows"
        if data._has_one_target or data.y.shape[1] == 1:
            shape, data = self._for_one_target(data)
        y, signs = data.y, np.random.default_rng(0).standard_normal(data.y.shape)

        def trial(function: TorchLoss, samples: Indices, weights: Array | None) -> tuple[float, Array]:
            return function.value_and_gradient(TRIAL_SIZE * signs, y[samples], weights)

        function = tried(replace(self.function, shape=shape), trial, len(y), y.shape[1], row_weights(data))
        value, at_zero = function.value_and_gradient(0 * signs, y, None)
        check_finite(function, value, at_zero)
        far_out = function.value_and_gradient(_FAR * max(1, np.abs(y).max()) * signs, y, None)[1]
        doubt = Doubt(_LINEAR.format(self.name))
        if at_zero.any() and are_close(far_out, at_zero) and doubt not in data.notes:
            data = replace(data, notes=(doubt, *data.notes))
        return OwnLoss(function), data

    def _for_one_target(self, data: Dataset) -> tuple[Shape, Dataset]:
        classes = data if has_labels(data) else self._as_class_numbers(data)
        class_weights = self.function.class_weights
        if classes is not None and class_weights is not None and len(class_weights) != classes.y.shape[1]:
            raise DataError(
                f"The loss {self.name} has {len(class_weights)} class weights, but the labels need "
                f"{classes.y.shape[1]}. Give it one for each class."
            )
        if takes_labels(self.function, _TWO_CLASSES[np.arange(len(data.y)) % 2] if classes is None else classes.y):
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
        class_weights = self.function.class_weights
        n_classes = max(int(labels.max(initial=1)) + 1, 0 if class_weights is None else len(class_weights))
        if not len(labels) or labels.min() < 0 or (labels % 1).any() or n_classes * len(labels) > MOST_ENCODED:
            return None
        one_hot = 1.0 * (labels[:, None] == np.arange(n_classes))
        kept = data if counts.all() else rows_of_data(data, np.flatnonzero(counts))
        return replace(kept, y=one_hot, outputs=tuple(map(str, range(n_classes))), _has_one_target=True)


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
    name = getattr(inner, "__name__", type(inner).__name__)
    is_module = hasattr(loss, "state_dict")  # copied, so that a result does not change with the user's class weights
    return OwnLoss(TorchLoss(copy.deepcopy(loss) if is_module else loss, name))
