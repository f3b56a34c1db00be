"""From an activation and data to the landscape that the neurons climb."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from condensation.analysis.data import Dataset, largest_inputs
from condensation.analysis.geometry import length
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._input_matrix import InputMatrix
from condensation.analysis.orientations._landscape import Landscape
from condensation.core import EPS, Array, DataError, TheoryError
from condensation.multiplicity import LeadingTerm

MOST_ORDER = 64
MOST_INPUTS = 16_384  # where D × D matrices are needed
MOST_SCALE_RATIO = 1e8
_USUAL_WIDTH = 100
_ADAM_STAGE = 100  # steps, each about as long as the initial scale, that Adam needs to align neurons
_STAGE_END = 0.1  # size of the pre-activations at which the initial stage is over


@dataclass(frozen=True, eq=False)
class Problem:
    """A two-layer network on data, before any training."""

    term: LeadingTerm
    data: Dataset
    bias: bool = True
    output_bias: bool = False
    width: int | None = None
    init_std: float | None = None
    optimizer: str = "gd"
    loss: str = "mse"

    def __post_init__(self) -> None:
        orders = [side.order for side in (self.term.left, self.term.right) if side is not None]
        if self.term.kind == "flat" or not orders or not isinstance(min(orders), int) or min(orders) < 1:
            raise TheoryError(
                f"There is no prediction for {self.term.activation}. {self.term.explanation} "
                "Use an activation that leaves σ(0) as a whole power, such as tanh or ReLU."
            )
        if self.order > MOST_ORDER:
            raise TheoryError(f"Multiplicity {self.order} is past the limit of {MOST_ORDER}. Use a lower power.")
        if self.data.x.shape[1] > MOST_INPUTS and (self.order > 1 or self.term.kind == "kink"):
            raise DataError(f"{self.data.x.shape[1]:,} inputs pass the limit of {MOST_INPUTS:,} for this σ. Use fewer.")
        if self.loss == "cross_entropy" and self.fits_mean and not self.data.y.any(axis=0).all():
            raise DataError("A class has no sample, so no finite output fits the mean. Remove its column.")
        if self.adam and self.offset and not self.mean.all() and (self.order > 1 or self.mean.any()):
            raise TheoryError(
                "The theory does not cover Adam with σ(0) ≠ 0 where an output's mean residual is zero: Adam's jitter "
                "about that mean drowns F. Subtract σ(0) from the activation, or leave the targets uncentred."
            )

    @property
    def adam(self) -> bool:
        return self.optimizer == "adam"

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
        return self.order == 1 and self.term.kind == "kink"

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
        return self.data.y - self.data.y.mean(axis=0) if self.fits_mean else self.first_residual

    @property
    def shift(self) -> Array:
        """δ, (K,): what fitting the mean adds to every neuron's output weights."""
        if not self.offset:
            return np.zeros(self.data.y.shape[1])
        return self.mean / ((self.width or _USUAL_WIDTH) * self.offset + self.output_bias / self.offset)

    @property
    def one_sided(self) -> bool:
        """Whether δ outweighs the initial output weights for the whole of the initial stage."""
        delta = float(length(self.shift))
        if not delta or self.init_std is None or self.adam:
            return delta > 0
        largest = self.init_std * math.sqrt(2 * math.log(2 * (self.width or _USUAL_WIDTH)))
        lasts = self.order > 1 or delta * math.log(_STAGE_END / self.init_std) > _STAGE_END
        return delta > largest and lasts

    @property
    def drift_while_fitting_mean(self) -> float:
        """How far gradient flow moves the pre-activations while it fits the mean, at a given width.

        As a rises from 0 to δ, dw/da = a·c·mean(x)/σ(0), so w moves by δ²·c·mean(x)/2σ(0).
        """
        if self.width is None or self.order > 1 or not self.offset or self.adam:
            return 0.0
        centre = np.hypot(length(self.data.x.mean(axis=0)), self.bias)
        with np.errstate(over="ignore"):
            return float((length(self.shift) * centre) ** 2 * self.size / abs(2 * self.offset))

    @property
    def adam_fits_mean_early(self) -> bool:
        """Whether, at a given initial scale, Adam reaches the mean before the neurons have turned."""
        speed = (self.width or _USUAL_WIDTH) * abs(self.offset) + self.output_bias
        if not (self.adam and self.init_std and speed and self.mean.any()):
            return False
        return bool(_ADAM_STAGE * self.init_std * speed > np.abs(self.mean[self.mean != 0]).min())

    def landscape(self) -> tuple[Landscape, float]:
        """Return the landscape on data scaled to size 1, and the logarithm of the factor that F lost."""
        x, r, y = InputMatrix(self.data.x, self.bias), self.residual, self.data.y
        columns = np.r_[largest_inputs(self.data), [1.0] * self.bias]
        self._check_scales(columns)
        if self.one_sided:
            r = r @ (np.sign(self.shift) if self.adam else self.shift / length(self.shift))[:, None]
        x_size, y_size = float(columns.max()) or 1.0, float(np.abs(y).max()) or 1.0
        x = InputMatrix(self.data.x, self.bias, x_size)
        left, right = self.factors
        c = right if abs(right) >= abs(left) else left
        rounding = self.precision * (np.abs(y).sum(axis=1) + np.abs(r).sum(axis=1)) / y_size / len(x)
        r = r / (math.copysign(y_size, c) * len(x))
        kink = None if left == right else (left / c, right / c)
        form = Form(InputMatrix(x.dense()) if x.stride == 1 else x, r, self.order, rounding, kink)
        log_factor = math.log(abs(c)) + math.log(y_size) + self.order * math.log(x_size)
        return Landscape(form, self.one_sided, on_cube=self.adam), log_factor

    @property
    def coordinates(self) -> tuple[str, ...]:
        return self.data.inputs + ("bias",) * self.bias

    def _check_scales(self, columns: Array) -> None:
        large, small = columns.argmax(), np.where(columns > 0, columns, np.inf).argmin()
        if self.adam and len(columns) > 2:
            return
        if (
            (self.order > 1 or self.sharp_kink)
            and columns[small] < columns[large] / MOST_SCALE_RATIO
            and columns[small] > 0
        ):
            raise DataError(
                f"The scales of {self.coordinates[large]!r} ({columns[large]:.1g}) and {self.coordinates[small]!r} "
                f"({columns[small]:.1g}) differ by more than {MOST_SCALE_RATIO:g}, so float64 cannot resolve the "
                "weaker lines. Standardise or rescale the inputs."
            )


def rescaled(values: Array, log_factor: float) -> Array:
    """Return values of F in the units of the user's data."""
    with np.errstate(divide="ignore"):
        logs = np.log(np.abs(values)) + log_factor
    if (np.abs(logs[values != 0]) > 700).any():
        size = round(float(logs.max()) / math.log(10))
        raise DataError(f"F is about 1e{size} on this data, outside float64. Standardise the inputs and targets.")
    return np.asarray(np.sign(values) * np.exp(logs))
