"""A loss as a value, and the table of those that have a name. Nothing outside this file asks which one it is."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from condensation.analysis.data import Dataset
from condensation.analysis.run._targets import DataReader, as_classes, as_numbers, as_two_classes
from condensation.core import Array, TorchLoss

Product: TypeAlias = Callable[[Array], Array]

_TINIEST_SHARE = 1e-300  # of a class with no sample, so that its logit is finite


class Loss(ABC):
    """Outputs and targets are (n, K). ``weights`` is (n,) with mean 1, or ``None`` if all rows count alike."""

    name: str
    title: str  # in words
    takes_classes: bool = False  # each row of the targets holds the probabilities of K classes
    applies_sigmoid: bool = False  # to each output, which is thus a logit
    function: TorchLoss | None = None  # the user's own, if it is that

    @abstractmethod
    def value_and_gradient(self, output: Array, y: Array, weights: Array | None) -> tuple[float, Array]:
        """Return the loss, and its gradient in the outputs."""

    @abstractmethod
    def hessian_product(self, output: Array, y: Array, weights: Array | None) -> Product:
        """Return the function that takes a change of the outputs to the change of that gradient."""

    @abstractmethod
    def read(self, reader: DataReader) -> "tuple[Loss, Dataset]":
        """Read data with the targets that this loss takes. Return the loss as it is to be called on them, too."""

    def best_constant(self, y: Array, weights: Array | None) -> Array | None:
        """Return the constant output with the least loss, (K,), if there is a formula for it."""
        return None

    def curvature(self, n_outputs: int) -> float | None:
        """Return the most by which a row's residual changes for each unit of output, if the loss is smooth."""
        return None

    def for_outputs(self, n_outputs: int) -> "Loss":
        """Return the loss that is meant for a model with so many outputs."""
        return self

    @property
    def is_squared(self) -> bool:
        """Whether it is known to be a multiple of the sum of the squared errors."""
        return False

    @property
    def scale_remark(self) -> str:
        """A sentence for messages that depend on the loss's scale, if that is not torch's."""
        return ""


class Scale(NamedTuple):
    """How the terms of one row add up. The loss is always the mean over the rows."""

    factor: float = 1.0
    averages_outputs: bool = True


# For the sake of released programs, "mse" has one of these scales, depending on the function that it is given to.
MEAN, SUM, HALF_SUM = Scale(), Scale(averages_outputs=False), Scale(0.5, averages_outputs=False)


@dataclass(frozen=True, kw_only=True)
class NamedLoss(Loss):
    name: str
    title: str
    torch_name: str  # in torch.nn.functional. Training calls that, and none of the functions below
    terms: Callable[[Array, Array], tuple[Array, Array]]  # each entry's loss, and the slope of its row's sum
    bend: Callable[[Array, Array], Product]  # takes a change of the outputs to that of the slopes
    targets: Callable[[DataReader], Dataset] = as_numbers
    takes_classes: bool = False
    applies_sigmoid: bool = False
    scale: Scale = MEAN
    constant: Callable[[Array], Array] | None = None  # the best one, from the mean of the targets
    most_bend: float | None = None  # left out, the curvature is measured on the data

    def factor(self, n_outputs: int) -> float:
        """Return what the sum of a row's terms is multiplied by."""
        return self.scale.factor / (n_outputs if self.scale.averages_outputs else 1)

    def value_and_gradient(self, output: Array, y: Array, weights: Array | None) -> tuple[float, Array]:
        losses, slopes = self.terms(output, y)
        if weights is not None:
            losses, slopes = losses * weights[:, None], slopes * weights[:, None]
        factor = self.factor(y.shape[1]) / len(y)
        return factor * float(losses.sum()), factor * slopes

    def hessian_product(self, output: Array, y: Array, weights: Array | None) -> Product:
        bend = self.bend(output, y)
        factor = self.factor(y.shape[1]) / len(y) * (1.0 if weights is None else weights[:, None])
        return lambda change: factor * bend(change)

    def read(self, reader: DataReader) -> tuple[Loss, Dataset]:
        return self, self.targets(reader)

    def best_constant(self, y: Array, weights: Array | None) -> Array | None:
        return None if self.constant is None else self.constant(np.average(y, axis=0, weights=weights))

    def curvature(self, n_outputs: int) -> float | None:
        return None if self.most_bend is None else self.most_bend * self.factor(n_outputs)

    def for_outputs(self, n_outputs: int) -> Loss:
        return LOSSES["bce"] if self.takes_classes and n_outputs == 1 else self

    @property
    def is_squared(self) -> bool:
        return self.terms is _squares

    @property
    def scale_remark(self) -> str:
        if self.scale != HALF_SUM:
            return ""
        return " That is for 'mse', which here has a factor ½: for torch's scale, pass torch.nn.MSELoss() as the loss."


def _squares(output: Array, y: Array) -> tuple[Array, Array]:
    error = output - y
    return error * error, 2 * error


def _squares_bend(_output: Array, _y: Array) -> Product:
    return _times(2.0)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def _cross_entropies(logits: Array, y: Array) -> tuple[Array, Array]:
    logs = _log_softmax(logits)
    return -y * logs, np.exp(logs) - y


def _softmax_bend(logits: Array, _y: Array) -> Product:
    probabilities = np.exp(_log_softmax(logits))
    return lambda change: probabilities * (change - (probabilities * change).sum(axis=1, keepdims=True))


def _centred_logits(shares: Array) -> Array:
    logits = np.log(np.maximum(shares, _TINIEST_SHARE))
    return np.asarray(logits - logits.mean())


def _logistic(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _binary_cross_entropies(logits: Array, y: Array) -> tuple[Array, Array]:
    return np.logaddexp(0, logits) - y * logits, _logistic(logits) - y


def _logistic_bend(logits: Array, _y: Array) -> Product:
    return _times(_logistic(logits) * _logistic(-logits))


def _distances(output: Array, y: Array) -> tuple[Array, Array]:
    return np.abs(output - y), np.sign(output - y)


def _no_bend(_output: Array, _y: Array) -> Product:
    return _times(0.0)


def _hubers(output: Array, y: Array) -> tuple[Array, Array]:
    error = output - y
    slope = np.clip(error, -1, 1)
    return slope * (error - slope / 2), slope


def _huber_bend(output: Array, y: Array) -> Product:
    return _times(np.where(np.abs(output - y) < 1, 1.0, 0.0))


def _times(factors: Array | float) -> Product:
    return functools.partial(np.multiply, factors)


_ROWS = (
    NamedLoss(
        name="mse",
        title="the squared loss",
        torch_name="mse_loss",
        terms=_squares,
        bend=_squares_bend,
        constant=np.asarray,
        most_bend=2.0,
    ),
    NamedLoss(
        name="cross_entropy",
        title="the cross-entropy",
        torch_name="cross_entropy",
        terms=_cross_entropies,
        bend=_softmax_bend,
        targets=as_classes,
        takes_classes=True,
        scale=SUM,
        constant=_centred_logits,
        most_bend=1.0,
    ),
    NamedLoss(
        name="bce",
        title="the binary cross-entropy",
        torch_name="binary_cross_entropy_with_logits",
        terms=_binary_cross_entropies,
        bend=_logistic_bend,
        targets=as_two_classes,
        applies_sigmoid=True,
        most_bend=0.25,
    ),
    NamedLoss(name="l1", title="the L1 loss", torch_name="l1_loss", terms=_distances, bend=_no_bend),
    NamedLoss(name="huber", title="the Huber loss", torch_name="huber_loss", terms=_hubers, bend=_huber_bend),
)
LOSSES = {row.name: row for row in _ROWS}


def named_loss(name: str, mse: Scale) -> NamedLoss:
    """Return a row of the table. ``mse`` is the scale that the calling function gives to the squared loss."""
    return replace(LOSSES[name], scale=mse) if name == "mse" else LOSSES[name]


HALF_SQUARES = named_loss("mse", HALF_SUM)  # its residuals at the output 0 are the targets themselves
