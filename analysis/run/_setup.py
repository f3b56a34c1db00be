"""What is trained, and how."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from condensation.analysis.data import DataLike, Dataset, Target
from condensation.analysis.run._constant_fit import ConstantFit
from condensation.analysis.run._data_loss import DataLoss, read_data_loss
from condensation.analysis.run._loss import Loss
from condensation.analysis.run._minibatches import batch_sizes
from condensation.analysis.run._optimizer import GRADIENT_DESCENT, Optimizer
from condensation.analysis.run._own_loss import LossLike, read_loss
from condensation.analysis.run._read_optimizer import OptimizerLike, read_optimizer
from condensation.core import EPS, Array, DataError, TheoryError, check_count, check_positive
from condensation.multiplicity import ActivationLike, LeadingTerm, has_sharp_kink, leading_term

MOST_ORDER = 64
_LEFT_BY_A_FIT = 1e-11  # of its terms: the rounding that a least-squares fit may leave of F
PROTOCOLS = ("auto", "plain", "clock", "flow")


@dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    """Two-layer networks, their loss and their optimiser, before any training. Prediction and training share it.

    A setting that is ``None`` was left open by the user. A prediction then takes the limit of small weights,
    and a check chooses a value.
    """

    term: LeadingTerm
    later_term: LeadingTerm | None = None  # the power that drives the neurons, if the data cancels the leading one
    data_loss: DataLoss
    optimizer: Optimizer = GRADIENT_DESCENT
    bias: bool = True
    output_bias: bool = False
    width: int | None = None
    init_std: float | None = None
    n_networks: int | None = None
    steps: int | None = None
    protocol: str = "auto"
    batch_size: int | None = None
    drop_last: bool = True  # the rows that do not fill a last batch are left out of that epoch
    dtype: str = "float64"
    frozen: tuple[int, ...] = ()  # coordinates that are not trained; their inputs are 0 in ``data``
    unfitted_mean: Array | None = None  # (K,), the mean residual that is left while the neurons grow, if any is

    def __post_init__(self) -> None:
        orders = [side.order for side in (self.term.left, self.term.right) if side is not None]
        if self.term.kind == "flat" or not orders or not isinstance(min(orders), int) or min(orders) < 1:
            raise TheoryError(
                f"There is no prediction for {self.term.activation}. {self.term.explanation} "
                "Use an activation that changes like a whole power of x near 0, such as tanh or ReLU."
            )
        if self.order > MOST_ORDER:
            raise TheoryError(f"Multiplicity {self.order} is past the limit of {MOST_ORDER}. Use a lower power.")

    @property
    def data(self) -> Dataset:
        return self.data_loss.data

    @property
    def loss(self) -> Loss:
        return self.data_loss.loss

    @property
    def lr(self) -> float | None:
        return self.optimizer.lr

    @property
    def method(self) -> str:
        """'gradient descent on the squared loss', or the like."""
        weighted = "" if self.data.sample_weight is None else ", with sample weights"
        return f"{self.optimizer.title} on {self.loss.title}{weighted}"

    @property
    def is_ordinary(self) -> bool:
        """Whether it asks for torch's own optimiser at one rate, with nothing solved for."""
        return self.optimizer.is_ordinary or self.has_minibatches or self.dtype != "float64"

    @property
    def batch_sizes(self) -> list[int]:
        """The sizes of the batches of one epoch."""
        return batch_sizes(len(self.data.x), self.batch_size, self.drop_last)

    @property
    def has_minibatches(self) -> bool:
        return self.batch_size is not None and self.batch_size < len(self.data.x)

    @functools.cached_property
    def batch_noise(self) -> float:
        """v: the variance of a batch's gradient over that of one row's. It counts only on the cube, and is else 0."""
        rows = len(self.data.x)
        if not (self.optimizer.on_cube and self.has_minibatches):
            return 0.0
        return float(np.mean([(rows - size) / ((rows - 1) * size) for size in self.batch_sizes]))

    @property
    def driving_term(self) -> LeadingTerm:
        return self.later_term or self.term

    @functools.cached_property
    def leading(self) -> "Setup":
        """The same at the activation's leading order, whether or not the data cancels that."""
        return self if self.later_term is None else replace(self, later_term=None)

    @functools.cached_property
    def order(self) -> int:
        """p, the power that drives the neurons."""
        return int(min(side.order for side in (self.driving_term.left, self.driving_term.right) if side is not None))

    @property
    def is_coupled(self) -> bool:
        """Whether the network's own output at the leading order pulls the neurons as hard as the data does.

        For a leading power q that pull has degree 2q + 1 in the weights, or 2q where a fitted mean holds the readout.
        """
        return self.later_term is not None and self.order > 2 * self.leading.order - bool(
            self.offset and self.mean.any()
        )

    @functools.cached_property
    def factors(self) -> tuple[float, float]:
        """The coefficients of zᵖ left and right of 0. A side of higher order counts as flat."""
        sides = self.driving_term.left, self.driving_term.right
        left, right = (float(side.coefficient) if side and side.order == self.order else 0.0 for side in sides)
        return left, right

    @property
    def sharp_kink(self) -> bool:
        return has_sharp_kink(self.driving_term)

    @property
    def is_linear(self) -> bool:
        """Whether the initial stage is a linear equation in the weights."""
        return self.order == 1 and not self.sharp_kink

    @property
    def sides(self) -> tuple[float, float]:
        """The leading term at z = −1 and at z = 1."""
        return self.factors[0] * (-1) ** self.order, self.factors[1]

    @property
    def size(self) -> float:
        """|c|, the size of the leading term."""
        return max(map(abs, self.sides))

    @functools.cached_property
    def offset(self) -> float:
        return float(self.term.value)

    @property
    def has_constant(self) -> bool:
        """Whether the network can output a constant while its neurons are still small."""
        return self.output_bias or self.offset != 0

    @property
    def fits_mean(self) -> bool:
        """Whether the network fits that constant before its neurons turn."""
        return self.has_constant and self.optimizer.fits_mean_first

    def constant_gain(self, width: int) -> float:
        """Return how fast the constant output follows its gradient, at this width."""
        return width * self.offset**2 + self.output_bias

    def stiffness(self, width: int) -> float:
        """Return the curvature of the loss along the mode that fits the mean."""
        return self.constant_gain(width) * self.data_loss.curvature if self.has_constant else 0.0

    @property
    def precision(self) -> float:
        """Relative rounding of the data. Half precision counts as float32, or it would hide real signals."""
        return min(self.data.precision, 2.0**-23) + (
            16 * EPS if self.later_term is None else min(self.cancelled_part, 1e-4)
        )

    @property
    def cancelled_part(self) -> float:
        """The part of its terms below which F counts as 0: rounding, or the error of a population's quadrature."""
        return max(_LEFT_BY_A_FIT, 0.0 if self.data._population is None else self.data.precision)

    @property
    def first_residual(self) -> Array:
        """The residuals at the output 0, (n, K)."""
        return self.data_loss.constant_fit.first_residual

    @functools.cached_property
    def mean(self) -> Array:
        """The constant output that fits the targets best, (K,); exactly 0 where it is rounding noise.

        If it is not fitted first, only the first step towards it matters, so it is estimated from the mean residual.
        """
        r, curvature = self.first_residual, self.data_loss.curvature
        mean, noise = r.mean(axis=0) / curvature, self.precision * np.abs(r).mean(axis=0) / curvature
        if self.fits_mean:
            mean = self._constant_fit.constant
            noise = noise * (r.shape[1] if self.loss.takes_classes else 1)
        return np.where(np.abs(mean) > noise, mean, 0.0)

    @property
    def _constant_fit(self) -> ConstantFit:
        if not self.data_loss.constant_fit.exists:
            raise DataError(
                f"No finite output fits the mean, as {self.loss.title} falls for ever. A class has no sample, or the "
                "loss has no least value. Remove that class, or use a loss of raw outputs or logits."
            )
        return self.data_loss.constant_fit

    @functools.cached_property
    def residual(self) -> Array:
        """The residuals r, (n, K), that stay frozen through the initial stage."""
        if not self.fits_mean:
            return self.first_residual
        fitted = self._constant_fit.residual
        if self.unfitted_mean is None:
            return fitted
        # What is left of the mean lies on the rows as the whole of it did at first.
        unfitted = self.first_residual - fitted
        has_mean = np.abs(unfitted.mean(axis=0)) > self.precision * np.abs(fitted).mean(axis=0)
        profile = np.where(has_mean, unfitted / np.where(has_mean, unfitted.mean(axis=0), 1), 1)
        return np.asarray(fitted + profile * self.unfitted_mean)

    @property
    def misfit(self) -> Array:
        """Those residuals in units of the output: about the output that would cancel them."""
        return self.residual / self.data_loss.curvature

    @property
    def coordinates(self) -> tuple[str, ...]:
        if not self.bias:
            return self.data.inputs
        return (*(f"input {name!r}" if name.lower() == "bias" else name for name in self.data.inputs), "bias")


def read_setup(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    sample_weight: Any = None,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    lr: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    adam_eps: float | None = None,
    **fields: Any,
) -> Setup:
    """Check and read the arguments that prediction and verification share. ``fields`` are those of ``Setup``."""
    found = read_optimizer(optimizer, lr=lr, momentum=momentum, weight_decay=weight_decay, adam_eps=adam_eps)
    loss = read_loss(loss)
    for name in ("width", "batch_size"):
        check_count(name, fields.get(name), optional=True)
    check_positive("init_std", fields.get("init_std"), optional=True)
    fields |= {name: bool(fields[name]) for name in ("bias", "output_bias", "drop_last") if name in fields}
    term = leading_term(act)
    data_loss = read_data_loss(loss, data, target=target, sample_weight=sample_weight)
    if data_loss.data._population is not None and fields.get("batch_size"):
        raise DataError("A population has no minibatches. Leave out `batch_size`, or use `Population.sample`.")
    return Setup(term=term, data_loss=data_loss, optimizer=found, **fields)
