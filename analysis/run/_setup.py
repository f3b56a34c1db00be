"""What is trained, and how."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.data import DataLike, Dataset, Target, read_data
from condensation.analysis.run._minibatches import batch_sizes
from condensation.core import (
    EPS,
    Array,
    DataError,
    SettingError,
    TheoryError,
    check_choice,
    check_count,
    check_positive,
)
from condensation.multiplicity import ActivationLike, LeadingTerm, has_sharp_kink, leading_term

MOST_ORDER = 64
MOST_INPUTS = 16_384  # where D × D matrices are needed
OPTIMIZERS = ("gd", "adam")
TORCH_OPTIMIZERS = ("sgd", "adamw")  # these names ask for ordinary training
ADAM_BETAS = 0.9, 0.999  # torch's defaults, as are the next two
ADAM_EPS = 1e-8
_ADAMW_DECAY = 0.01
LOSSES = ("mse", "cross_entropy")
_SPELT_OUT = {
    "gd": "gradient descent",
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "mse": "the squared loss",
    "cross_entropy": "the cross-entropy",
}
PROTOCOLS = ("auto", "plain", "clock", "flow")


@dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    """Two-layer networks on data, before any training. Prediction and training read the same one.

    A setting that is ``None`` was left open by the user. A prediction then takes the limit of small weights,
    and a check chooses a value.
    """

    term: LeadingTerm
    data: Dataset
    bias: bool = True
    output_bias: bool = False
    optimizer: str = "gd"
    loss: str = "mse"
    width: int | None = None
    init_std: float | None = None
    n_networks: int | None = None
    lr: float | None = None
    steps: int | None = None
    protocol: str = "auto"
    batch_size: int | None = None
    drop_last: bool = True  # the rows that do not fill a last batch are left out of that epoch
    momentum: float | None = None
    weight_decay: float | None = None
    adam_eps: float | None = None
    dtype: str | None = None
    frozen: tuple[int, ...] = ()  # coordinates that are not trained; their inputs are 0 in ``data``
    unfitted_mean: Array | float = 0.0  # (K,), the mean residual that is left while the neurons grow

    def __post_init__(self) -> None:
        orders = [side.order for side in (self.term.left, self.term.right) if side is not None]
        if self.term.kind == "flat" or not orders or not isinstance(min(orders), int) or min(orders) < 1:
            raise TheoryError(
                f"There is no prediction for {self.term.activation}. {self.term.explanation} "
                "Use an activation that changes like a whole power of x near 0, such as tanh or ReLU."
            )
        if self.order > MOST_ORDER:
            raise TheoryError(f"Multiplicity {self.order} is past the limit of {MOST_ORDER}. Use a lower power.")
        if self.data.x.shape[1] > MOST_INPUTS and (self.order > 1 or self.term.kind == "kink"):
            n_inputs = self.data.x.shape[1]
            raise DataError(f"{n_inputs:,} inputs pass the limit of {MOST_INPUTS:,} for this activation. Use fewer.")
        if self.loss == "cross_entropy" and self.fits_mean and not self.data.y.any(axis=0).all():
            raise DataError("A class has no sample, so no finite output fits the mean. Remove its column.")
        if (
            self.adam
            and self.offset
            and not self.mean.all()
            and (self.order > 1 or self.mean.any() or self.batch_noise)
        ):
            raise TheoryError(
                "The theory does not cover Adam with centred targets (or balanced classes) and an activation that is "
                "not 0 at 0: the output then jitters about the mean by more than the data pulls the neurons. Subtract "
                "the activation's value at 0 from it, leave the targets uncentred, or use gradient descent."
            )

    @property
    def adam(self) -> bool:
        return self.optimizer in ("adam", "adamw")

    @property
    def is_ordinary(self) -> bool:
        """Whether it asks for torch's own optimiser at one rate, with nothing solved for."""
        settings = self.batch_size, self.momentum, self.weight_decay, self.adam_eps, self.dtype
        return self.optimizer in TORCH_OPTIMIZERS or any(setting is not None for setting in settings)

    @property
    def decay(self) -> float:
        if self.weight_decay is None and self.optimizer == "adamw":
            return _ADAMW_DECAY
        return self.weight_decay or 0.0

    @property
    def batch_sizes(self) -> list[int]:
        """The sizes of the batches of one epoch."""
        return batch_sizes(len(self.data.x), self.batch_size, self.drop_last)

    @property
    def has_minibatches(self) -> bool:
        return self.batch_size is not None and self.batch_size < len(self.data.x)

    @functools.cached_property
    def batch_noise(self) -> float:
        """v: the variance of a batch's gradient over that of one row's. It counts only under Adam, and is else 0."""
        rows = len(self.data.x)
        if not (self.adam and self.has_minibatches):
            return 0.0
        return float(np.mean([(rows - size) / ((rows - 1) * size) for size in self.batch_sizes]))

    @functools.cached_property
    def order(self) -> int:
        return int(min(side.order for side in (self.term.left, self.term.right) if side is not None))

    @functools.cached_property
    def factors(self) -> tuple[float, float]:
        """The coefficients of zᵖ left and right of 0. A side of higher order counts as flat."""
        sides = self.term.left, self.term.right
        left, right = (float(side.coefficient) if side and side.order == self.order else 0.0 for side in sides)
        return left, right

    @property
    def sharp_kink(self) -> bool:
        return has_sharp_kink(self.term)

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
    def fits_mean(self) -> bool:
        """Whether the network fits a constant before its neurons turn. Adam is as slow at that as at the rest."""
        return (self.output_bias or self.offset != 0) and not self.adam

    def stiffness(self, width: int) -> float:
        """Return the curvature of the loss along the mode that fits the mean, at this width."""
        return width * self.offset**2 + self.output_bias

    @property
    def precision(self) -> float:
        """Relative rounding of the data. Half precision counts as float32, or it would hide real signals."""
        return min(self.data.precision, 2.0**-23) + 16 * EPS

    @functools.cached_property
    def first_residual(self) -> Array:
        """Minus the loss gradient at the output 0, (n, K)."""
        y = self.data.y
        return y - 1 / y.shape[1] if self.loss == "cross_entropy" else y

    @functools.cached_property
    def mean(self) -> Array:
        """The constant output that fits the targets best, (K,); exactly 0 where it is rounding noise.

        Under Adam only the sign of the first step towards it matters, so it is the mean residual.
        """
        r = self.first_residual
        mean, noise = r.mean(axis=0), self.precision * np.abs(r).mean(axis=0)
        if self.loss == "cross_entropy" and self.fits_mean:
            logits = np.log(self.data.y.mean(axis=0))
            mean, noise = logits - logits.mean(), noise * r.shape[1]
        return np.where(np.abs(mean) > noise, mean, 0.0)

    @functools.cached_property
    def residual(self) -> Array:
        """The residuals r, (n, K), that stay frozen through the initial stage."""
        if not self.fits_mean:
            return self.first_residual
        return np.asarray(self.data.y - self.data.y.mean(axis=0) + self.unfitted_mean)

    @property
    def coordinates(self) -> tuple[str, ...]:
        return (*self.data.inputs, "bias") if self.bias else self.data.inputs


def read_setup(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    optimizer: str = "gd",
    loss: str = "mse",
    bias: bool = True,
    output_bias: bool = False,
    drop_last: bool = True,
    **numbers: Any,
) -> Setup:
    """Check and read the arguments that prediction and verification share. ``numbers`` are fields of ``Setup``."""
    check_choice("optimizer", optimizer, (*OPTIMIZERS, *TORCH_OPTIMIZERS))
    check_choice("loss", loss, LOSSES)
    _check_numbers(optimizer, numbers)
    return Setup(
        term=leading_term(act),
        data=read_data(data, target=target, labels=loss == "cross_entropy"),
        bias=bool(bias),
        output_bias=bool(output_bias),
        optimizer=optimizer,
        loss=loss,
        drop_last=bool(drop_last),
        **numbers,
    )


def _check_numbers(optimizer: str, numbers: dict[str, Any]) -> None:
    for name in ("width", "batch_size"):
        check_count(name, numbers.get(name), optional=True)
    for name in ("init_std", "lr", "adam_eps"):
        check_positive(name, numbers.get(name), optional=True)
    for name in ("momentum", "weight_decay"):
        check_positive(name, numbers.get(name), or_zero=True, optional=True)
    adam = optimizer in ("adam", "adamw")
    momentum = numbers.get("momentum") or 0
    if momentum and adam:
        raise SettingError("Adam has its own momentum, of 0.9. Leave out `momentum`, or use optimizer 'sgd'.")
    if momentum >= 1:
        raise SettingError(f"`momentum` must be below 1, or the steps grow without end, but it is {momentum!r}.")
    if numbers.get("adam_eps") is not None and not adam:
        raise SettingError(f"`adam_eps` has no meaning for {optimizer!r}. Leave it out, or use optimizer 'adam'.")


def method_in_words(optimizer: str, loss: str) -> str:
    """Return 'gradient descent on the squared loss', or the like."""
    return f"{_SPELT_OUT[optimizer]} on {_SPELT_OUT[loss]}"
