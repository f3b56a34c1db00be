"""A loss on given data: all that the theory needs to know of either."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from condensation.analysis.data import DataLike, Dataset, read_data, row_weights
from condensation.analysis.run._constant_fit import ConstantFit
from condensation.analysis.run._loss import HALF_SQUARES, Loss, Product
from condensation.core import Array

_ROUNDING = 1e-9
_PIECES = 16  # of a path along which the gradient is followed
_UNEXPLAINED = 0.5  # of the gradient's change; where the curvature leaves more than this, the gradient jumps


@dataclass(frozen=True, eq=False)
class DataLoss:
    """A row's *residual* is minus the gradient of the loss in its outputs, times the number of rows."""

    loss: Loss
    data: Dataset

    @functools.cached_property
    def weights(self) -> Array | None:
        return row_weights(self.data)

    def value_and_gradient(self, output: Array) -> tuple[float, Array]:
        return self.loss.value_and_gradient(output, self.data.y, self.weights)

    def hessian_product(self, output: Array) -> Product:
        return self.loss.hessian_product(output, self.data.y, self.weights)

    @functools.cached_property
    def constant_fit(self) -> ConstantFit:
        y = self.data.y
        return ConstantFit(self._at_constant, output_size(y), self.loss.best_constant(y, self.weights))

    def _at_constant(self, constant: Array) -> tuple[float, Array]:
        value, gradient = self.value_and_gradient(np.broadcast_to(constant, self.data.y.shape))
        return value, -len(gradient) * gradient

    @functools.cached_property
    def curvature(self) -> float:
        """About the most by which the residuals change for each unit of output."""
        return self.loss.curvature(self.data.y.shape[1]) or self.constant_fit.curvature

    @property
    def fits_targets(self) -> bool:
        """Whether the best outputs are the targets themselves, and not their logits or the like."""
        with np.errstate(all="ignore"):
            left = np.abs(self.value_and_gradient(self.data.y)[1]).sum()
        return bool(left <= _ROUNDING * np.abs(self.constant_fit.first_residual).mean())

    @functools.cached_property
    def is_smooth(self) -> bool:
        """Whether the curvature accounts for the change of the gradient, as the outputs go from 0 past the targets."""
        y = self.data.y
        if self.loss.curvature(y.shape[1]):
            return True
        end = 2 * (y - 1 / y.shape[1] if self.loss.takes_classes else y)
        change = self.value_and_gradient(end)[1] - self.value_and_gradient(0 * end)[1]
        places = (np.arange(_PIECES) + 0.5) / _PIECES
        explained = sum(self.hessian_product(place * end)(end / _PIECES) for place in places)
        return bool(np.abs(change - explained).sum() <= _UNEXPLAINED * np.abs(change).sum())


def output_size(y: Array) -> Array:
    """Return about how much each output has to vary, (K,)."""
    spread = np.abs(y - y.mean(axis=0)).mean(axis=0)
    size = np.where(np.ptp(y, axis=0) > 0, spread, np.abs(y[0]))
    return np.where(size > 0, size, 1.0)


def squared_loss_on(data: Dataset, targets: Array) -> DataLoss:
    """Return a problem on the same inputs, whose residuals at the output 0 are these targets."""
    return DataLoss(HALF_SQUARES, replace(data, y=targets, sample_weight=None))


def read_data_loss(loss: Loss, data: DataLike, **options: Any) -> DataLoss:
    """Read data as this loss takes it. ``options`` are those of ``read_data``."""
    return DataLoss(*loss.read(functools.partial(read_data, data, **options)))
