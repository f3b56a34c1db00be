"""A training run as values: what is trained and how, what happened, and when its initial stage is over."""

from condensation.analysis.run._approach import ALIGNED, Approach, leading_neurons, long_neurons, median_angle
from condensation.analysis.run._constant_fit import ConstantFit
from condensation.analysis.run._data_loss import DataLoss, output_size, read_data_loss, squared_loss_on
from condensation.analysis.run._growth import Growth
from condensation.analysis.run._levels import FALL, Stair, escape_step, find_stairs, passage, thinned
from condensation.analysis.run._loss import HALF_SQUARES, LOSSES, MEAN, SUM, Loss, NamedLoss
from condensation.analysis.run._loss_trials import tried
from condensation.analysis.run._mean_fit import (
    USUAL_WIDTH,
    driving_residual,
    fits_mean_early,
    is_one_sided,
    least_mean,
    readout_shift,
    sign_fades,
    speed_to_mean,
)
from condensation.analysis.run._mean_race import ORDINARY_INIT_STD, largest_start, races_mean
from condensation.analysis.run._minibatches import batch_sizes, batch_variance, damped_step, minibatches
from condensation.analysis.run._optimizer import GRADIENT_DESCENT, OPTIMIZERS, SIGN_DESCENT, TINY_GRADIENT, Optimizer
from condensation.analysis.run._own_loss import LossLike, OwnLoss, read_loss
from condensation.analysis.run._read_optimizer import OptimizerLike, is_instance, read_optimizer, untrained_by
from condensation.analysis.run._recorded_loss import RecordedLoss, read_losses
from condensation.analysis.run._setup import MOST_ORDER, PROTOCOLS, Setup, read_setup
from condensation.analysis.run._stage import (
    STAGE_TOLERANCE,
    Stage,
    leading_term_error,
    signal_size,
    stage_is_over,
    varying_drift,
)
from condensation.analysis.run._step_sizes import (
    CUBE_STEPS,
    GAP_IN_LONG_STEPS,
    KINK_STEPS,
    LONG_RATE,
    MEAN_PACE,
    MINIBATCH_RATE,
    RATE,
    SHRUNK,
    STALLED,
    Clock,
    clock_rate,
    rising_rates,
    soaring_rates,
)
from condensation.analysis.run._targets import as_numbers_or_classes, has_labels
from condensation.analysis.run._trajectory import MOST_NEURONS, Ending, NeuronPaths, PathRecorder, Probes, Trajectory

__all__ = [
    "ALIGNED",
    "CUBE_STEPS",
    "FALL",
    "GAP_IN_LONG_STEPS",
    "GRADIENT_DESCENT",
    "HALF_SQUARES",
    "KINK_STEPS",
    "LONG_RATE",
    "LOSSES",
    "MEAN",
    "MEAN_PACE",
    "MINIBATCH_RATE",
    "MOST_NEURONS",
    "MOST_ORDER",
    "OPTIMIZERS",
    "ORDINARY_INIT_STD",
    "PROTOCOLS",
    "RATE",
    "SHRUNK",
    "SIGN_DESCENT",
    "STAGE_TOLERANCE",
    "STALLED",
    "SUM",
    "TINY_GRADIENT",
    "USUAL_WIDTH",
    "Approach",
    "Clock",
    "ConstantFit",
    "DataLoss",
    "Ending",
    "Growth",
    "Loss",
    "LossLike",
    "NamedLoss",
    "NeuronPaths",
    "Optimizer",
    "OptimizerLike",
    "OwnLoss",
    "PathRecorder",
    "Probes",
    "RecordedLoss",
    "Setup",
    "Stage",
    "Stair",
    "Trajectory",
    "as_numbers_or_classes",
    "batch_sizes",
    "batch_variance",
    "clock_rate",
    "damped_step",
    "driving_residual",
    "escape_step",
    "find_stairs",
    "fits_mean_early",
    "has_labels",
    "is_instance",
    "is_one_sided",
    "largest_start",
    "leading_neurons",
    "leading_term_error",
    "least_mean",
    "long_neurons",
    "median_angle",
    "minibatches",
    "output_size",
    "passage",
    "races_mean",
    "read_data_loss",
    "read_loss",
    "read_losses",
    "read_optimizer",
    "read_setup",
    "readout_shift",
    "rising_rates",
    "sign_fades",
    "signal_size",
    "soaring_rates",
    "speed_to_mean",
    "squared_loss_on",
    "stage_is_over",
    "thinned",
    "tried",
    "untrained_by",
    "varying_drift",
]
