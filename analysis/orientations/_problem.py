"""From an activation and data to the landscape that the neurons climb."""

import math
from dataclasses import dataclass

import numpy as np

from condensation.analysis._checks import EPS, Array
from condensation.analysis._data import Dataset
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._geometry import length
from condensation.analysis.orientations._landscape import Landscape
from condensation.multiplicity import LeadingTerm
from condensation.multiplicity._errors import DataError, TheoryError

MOST_ORDER = 64
MOST_SCALE_RATIO = 1e8
_USUAL_WIDTH = 100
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

    def __post_init__(self) -> None:
        if self.term.multiplicity is None:
            raise TheoryError(
                f"There is no prediction for {self.term.activation}. {self.term.explanation} "
                "Use a smooth activation such as tanh or softplus."
            )
        if self.order > MOST_ORDER:
            raise TheoryError(f"Multiplicity {self.order} is past the limit of {MOST_ORDER}. Use a lower power.")
        if self.data.y.shape[1] > 1:
            raise TheoryError(f"y has {self.data.y.shape[1]} columns, but one output is covered. Choose one.")

    @property
    def order(self) -> int:
        return self.term.multiplicity or 0

    @property
    def sides(self) -> tuple[float, float]:
        """The leading term at z = −1 and at z = 1."""
        c = float(self.term.coefficient)  # type: ignore[arg-type]
        return c * (-1) ** self.order, c

    @property
    def size(self) -> float:
        """|c|, the size of the leading term."""
        return max(map(abs, self.sides))

    @property
    def offset(self) -> float:
        return float(self.term.value)

    @property
    def fits_mean(self) -> bool:
        """Whether the network can output a constant, which it then fits before its neurons turn."""
        return self.output_bias or self.offset != 0

    @property
    def precision(self) -> float:
        """Relative rounding of the data. Half precision counts as float32, or it would hide real signals."""
        return min(self.data.precision, 2.0**-23) + 16 * EPS

    @property
    def mean(self) -> Array:
        """The constant output that fits the targets best, (K,); exactly 0 where it is rounding noise."""
        mean = self.data.y.mean(axis=0)
        return np.where(np.abs(mean) > self.precision * np.abs(self.data.y).mean(axis=0), mean, 0.0)

    @property
    def residual(self) -> Array:
        """The residuals r, (n, K), that stay frozen through the initial stage."""
        return self.data.y - self.data.y.mean(axis=0) if self.fits_mean else self.data.y

    @property
    def shift(self) -> Array:
        """δ, (K,): what fitting the mean adds to every neuron's output weights."""
        if not self.offset:
            return np.zeros_like(self.mean)
        return self.mean / ((self.width or _USUAL_WIDTH) * self.offset + self.output_bias / self.offset)

    @property
    def one_sided(self) -> bool:
        """Whether δ outweighs the initial output weights for the whole of the initial stage."""
        delta = float(length(self.shift))
        if not delta or self.init_std is None:
            return delta > 0
        largest = self.init_std * math.sqrt(2 * math.log(2 * (self.width or _USUAL_WIDTH)))
        lasts = self.order > 1 or delta * math.log(_STAGE_END / self.init_std) > _STAGE_END
        return delta > largest and lasts

    @property
    def jolt(self) -> float:
        """How far gradient flow moves the pre-activations while it fits the mean, at a given width.

        As a rises from 0 to δ, dw/da = a·c·mean(x)/σ(0), so w moves by δ²·c·mean(x)/2σ(0).
        """
        if self.width is None or self.order > 1 or not self.offset:
            return 0.0
        centre = np.hypot(length(self.data.x.mean(axis=0)), self.bias)
        with np.errstate(over="ignore"):
            return float((length(self.shift) * centre) ** 2 * self.size / abs(2 * self.offset))

    def landscape(self) -> tuple[Landscape, float]:
        """Return the landscape on data scaled to size 1, and the logarithm of the factor that F lost."""
        x, r, y = self.data.design(bias=self.bias), self.residual, self.data.y
        columns = np.maximum(x.max(axis=0), -x.min(axis=0))
        self._check_scales(columns)
        if self.one_sided:
            r = r @ (self.shift / length(self.shift))[:, None]
        x_size, y_size = float(columns.max()) or 1.0, float(np.abs(y).max()) or 1.0
        c = self.sides[1]
        rounding = self.precision * (length(y) + length(r)) / y_size / len(x)
        form = Form(x / x_size, math.copysign(1, c) * r / y_size / len(x), self.order, rounding)
        return Landscape(form, self.one_sided), math.log(abs(c)) + math.log(y_size) + self.order * math.log(x_size)

    @property
    def coordinates(self) -> tuple[str, ...]:
        return self.data.inputs + ("bias",) * self.bias

    def _check_scales(self, columns: Array) -> None:
        large, small = columns.argmax(), np.where(columns > 0, columns, np.inf).argmin()
        if self.order > 1 and columns[small] < columns[large] / MOST_SCALE_RATIO and columns[small] > 0:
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
