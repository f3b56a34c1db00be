"""A training run as values: what is trained and how, what happened, and when its initial stage is over."""

from condensation.analysis.run._mean_fit import (
    adam_fits_mean_early,
    adam_speed_to_mean,
    drift_while_fitting_mean,
    driving_residual,
    is_one_sided,
    least_mean,
    readout_shift,
    sign_fades,
)
from condensation.analysis.run._setup import LOSSES, OPTIMIZERS, PROTOCOLS, Setup, read_setup
from condensation.analysis.run._stage import (
    STAGE_TOLERANCE,
    leading_term_error,
    residual_drift,
    signal_size,
    stage_is_over,
)
from condensation.analysis.run._step_sizes import ADAM_STEPS, KINK_STEPS, RATE, SHRUNK, Clock, adam_rates, clock_rate
from condensation.analysis.run._trajectory import MOST_NEURONS, Ending, NeuronPaths, PathRecorder, Probes, Trajectory

__all__ = [
    "ADAM_STEPS",
    "KINK_STEPS",
    "LOSSES",
    "MOST_NEURONS",
    "OPTIMIZERS",
    "PROTOCOLS",
    "RATE",
    "SHRUNK",
    "STAGE_TOLERANCE",
    "Clock",
    "Ending",
    "NeuronPaths",
    "PathRecorder",
    "Probes",
    "Setup",
    "Trajectory",
    "adam_fits_mean_early",
    "adam_rates",
    "adam_speed_to_mean",
    "clock_rate",
    "drift_while_fitting_mean",
    "driving_residual",
    "is_one_sided",
    "leading_term_error",
    "least_mean",
    "read_setup",
    "readout_shift",
    "residual_drift",
    "sign_fades",
    "signal_size",
    "stage_is_over",
]
