"""The race between fitting the mean and the neurons' growth, under gradient descent.

The limit of small weights has the mean fitted before any neuron turns. But until then the mean residual drives the
neurons too. With large targets or a steep activation they grow up first, along other lines.
"""

import math

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.run._mean_fit import LAST_PREACTIVATION, USUAL_WIDTH, is_one_sided, readout_shift
from condensation.analysis.run._setup import Setup
from condensation.core import sample_stride

ORDINARY_INIT_STD = 1e-4  # a start that a user who gives none is likely to take
_NEGLIGIBLE_PULL = math.tan(math.radians(1))  # of the mean, as a part of the pull of the centred residuals
_LONGEST_NEURON = 3.0  # in units of the initial scale


def largest_start(setup: Setup, strength: float) -> float:
    """Estimate the largest ``init_std`` from which the mean is fitted before the initial stage ends.

    ``strength`` is the size of F on the strongest line of the limit. The result is 0 if no start is small enough.
    """
    if not setup.fits_mean or not setup.mean.any():
        return math.inf
    setup = setup.leading  # a mean that is not yet fitted cancels no order
    rows = setup.data.x[:: sample_stride(len(setup.data.x), len(setup.coordinates))].astype(float)
    preactivation = float(np.hypot(length(rows.ravel()) / math.sqrt(len(rows)), setup.bias)) or 1.0
    centre = float(np.hypot(length(rows.mean(axis=0)), setup.bias))
    reach = centre if setup.order == 1 and not setup.sharp_kink else preactivation
    with np.errstate(over="ignore"):
        mean_strength = setup.size * float(np.float64(reach) ** setup.order)  # of F, for a constant residual of 1
    # The mean residual falls e-fold in each fitting time. So many of those pass until its pull is negligible.
    gain = setup.constant_gain(setup.width or USUAL_WIDTH)
    first_mean = float(length(setup.first_residual.mean(axis=0)))
    excess = first_mean * mean_strength / (_NEGLIGIBLE_PULL * strength) if strength else 1.0
    if excess < 1:
        return math.inf
    fitting_time = float(length(setup.mean)) / (first_mean * gain) if first_mean else 0.0
    # The integral of F over that time, which is what a neuron's growth depends on.
    work = fitting_time * (first_mean * mean_strength + strength * math.log(excess))
    last_size = LAST_PREACTIVATION * min(1.0, setup.size ** (-1 / setup.order)) / preactivation
    return _size_that_lasts(setup, work, last_size) / _LONGEST_NEURON


def _size_that_lasts(setup: Setup, work: float, last_size: float) -> float:
    """Return the size from which d|w| = |w|^degree·dF stays below ``last_size`` for so much work."""
    degree = setup.order
    work *= setup.order
    if is_one_sided(setup):  # the output weights are δ from the start, and do not grow with w
        degree -= 1
        work *= float(length(readout_shift(setup)))
    if degree == 0:
        return math.inf if work < last_size else 0.0
    if degree == 1:
        return last_size * math.exp(-work)
    return float(((degree - 1) * work) ** (-1 / (degree - 1))) if work else math.inf


def races_mean(setup: Setup, strength: float) -> bool:
    """Tell whether the neurons may grow up before the mean is fitted, at the setup's own initial scale."""
    limit = largest_start(setup, strength)
    return limit == 0 or (setup.init_std is not None and setup.init_std > limit)
