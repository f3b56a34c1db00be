"""From a setup to the landscape that its neurons climb, on data scaled to size 1, and back to the user's units."""

import math

import numpy as np

from condensation.analysis.data import largest_inputs
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._input_matrix import InputMatrix
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.run import Setup, driving_residual, is_one_sided
from condensation.core import Array, DataError, TheoryError

MOST_SCALE_RATIO = 1e8
_MOST_INPUTS = 16_384  # where D × D matrices are needed
_LARGEST_LOGARITHM = 700  # of a float64, with a little room


def landscape_of(setup: Setup, *, is_checked: bool = True) -> tuple[Landscape, float]:
    """Return the landscape, and the logarithm of the factor that F lost in the scaling."""
    columns = largest_inputs(setup.data)
    if setup.bias:
        columns = np.append(columns, 1.0)
    if is_checked:
        _check_theory(setup)
        _check_scales(setup, columns)
    y, r = setup.first_residual, driving_residual(setup)
    x_size = float(columns.max()) or 1.0
    y_size = float(np.abs(y).max()) or 1.0
    x = InputMatrix(setup.data.x, setup.bias, x_size)
    left, right = setup.factors
    c = right if abs(right) >= abs(left) else left
    rounding = setup.precision * (np.abs(y).sum(axis=1) + np.abs(r).sum(axis=1)) / y_size / len(x)
    r = r / (math.copysign(y_size, c) * len(x))
    kink = None if left == right else (left / c, right / c)
    form = Form(InputMatrix(x.dense()) if x.stride == 1 else x, r, setup.order, rounding, kink)
    log_factor = math.log(abs(c)) + math.log(y_size) + setup.order * math.log(x_size)
    return Landscape(form, is_one_sided(setup), setup.optimizer.in_the_limit(), setup.batch_noise), log_factor


def rescaled(values: Array, log_factor: float) -> Array:
    """Return values of F in the units of the user's data."""
    with np.errstate(divide="ignore"):
        logs = np.log(np.abs(values)) + log_factor
    if (np.abs(logs[values != 0]) > _LARGEST_LOGARITHM).any():
        size = round(float(logs.max()) / math.log(10))
        raise DataError(f"A line's strength is about 1e{size}, outside float64. Standardise the inputs and targets.")
    return np.asarray(np.sign(values) * np.exp(logs))


def _check_theory(setup: Setup) -> None:
    n_inputs = setup.data.x.shape[1]
    if n_inputs > _MOST_INPUTS and (setup.order > 1 or setup.driving_term.kind == "kink"):
        raise DataError(f"{n_inputs:,} inputs pass the limit of {_MOST_INPUTS:,} for this activation. Use fewer.")
    if not (setup.optimizer.on_cube and setup.offset) or setup.mean.all():
        return
    if setup.order > 1 or setup.mean.any() or setup.batch_noise:
        raise TheoryError(
            f"The theory does not cover {setup.optimizer.title} with centred targets (or balanced classes) and an "
            "activation that is not 0 at 0: the output then jitters about the mean by more than the data pulls the "
            "neurons. Subtract the activation's value at 0 from it, leave the targets uncentred, or use gradient "
            "descent."
        )


def _check_scales(setup: Setup, columns: Array) -> None:
    if (not setup.optimizer.has_flow and len(columns) > 2) or (setup.order == 1 and not setup.sharp_kink):
        return
    large = columns.argmax()
    small = np.where(columns > 0, columns, np.inf).argmin()
    if 0 < columns[small] < columns[large] / MOST_SCALE_RATIO:
        raise DataError(
            f"The scales of {setup.coordinates[large]!r} ({columns[large]:.1g}) and {setup.coordinates[small]!r} "
            f"({columns[small]:.1g}) differ by more than {MOST_SCALE_RATIO:g}, so float64 cannot resolve the "
            "weaker lines. Standardise or rescale the inputs."
        )
