"""What fitting the mean of the targets does to the neurons.

If σ(0) ≠ 0, every neuron outputs a constant from the start. The network uses these constants to fit the mean,
long before any neuron turns, and that adds the same amount δ to every neuron's output weights.
"""

import math

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.analysis.run._minibatches import damped_step
from condensation.analysis.run._setup import Setup
from condensation.core import Array

USUAL_WIDTH = 100  # assumed where the user gives none
_STEPS_TO_ALIGN = 100  # on the cube, where each is about as long as the initial scale
LAST_PREACTIVATION = 0.1  # about the size at which the initial stage is over


def readout_shift(setup: Setup) -> Array:
    """Return δ, (K,)."""
    if not setup.offset:
        return np.zeros(setup.data.y.shape[1])
    width = setup.width or USUAL_WIDTH
    return setup.mean / (width * setup.offset + setup.output_bias / setup.offset)


def is_one_sided(setup: Setup) -> bool:
    """Tell whether δ outweighs the initial output weights, and so fixes their sign, for the whole initial stage."""
    shift = float(length(readout_shift(setup)))
    if not shift or setup.init_std is None or not setup.optimizer.has_flow:
        return shift > 0
    width = setup.width or USUAL_WIDTH
    largest_initial_weight = setup.init_std * math.sqrt(2 * math.log(2 * width))
    lasts = setup.order > 1 or shift * math.log(LAST_PREACTIVATION / setup.init_std) > LAST_PREACTIVATION
    return shift > largest_initial_weight and lasts


def sign_fades(setup: Setup) -> bool:
    """Tell whether δ favours one side of each line at first, but is too small to keep the other side empty."""
    return bool(readout_shift(setup).any()) and not is_one_sided(setup)


def driving_residual(setup: Setup) -> Array:
    """Return the residuals that turn a neuron: (n, K), or (n, 1) along δ where that fixes every readout."""
    if not is_one_sided(setup):
        return setup.residual
    shift = readout_shift(setup)
    readout = np.sign(shift) if setup.optimizer.on_cube else shift / length(shift)
    if setup.batch_noise:  # each output weight follows σ(0) times its output's residual
        scaled = unit(setup.residual.T).T
        readout *= np.abs(damped_step(scaled.mean(axis=0), np.mean(scaled**2, axis=0), setup.batch_noise))
    return np.asarray(setup.residual @ readout[:, None])


def speed_to_mean(setup: Setup) -> float:
    """Return how far the constant part of the output moves when every weight moves by 1, as on the cube."""
    return (setup.width or USUAL_WIDTH) * abs(setup.offset) + setup.output_bias


def least_mean(mean: Array) -> float:
    """Return the size of the smallest mean that is not 0, or infinity if there is none."""
    return float(np.abs(mean[mean != 0]).min(initial=np.inf))


def fits_mean_early(setup: Setup) -> bool:
    """Tell whether, from a given start, steps on the cube reach the mean before the neurons have turned."""
    if not (setup.optimizer.on_cube and setup.init_std):
        return False
    return _STEPS_TO_ALIGN * setup.init_std * speed_to_mean(setup) > least_mean(setup.mean)
