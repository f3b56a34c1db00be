"""The directions that neurons condense on."""

from condensation.analysis.orientations._clock import ADAM_STEPS, KINK_STEPS, RATE, SHRUNK, TRAVELLED, Clock, adam_rates
from condensation.analysis.orientations._fixed_points import FixedPoints, fixed_point_polynomial, fixed_points
from condensation.analysis.orientations._measure import (
    MOST_NEURONS,
    Measurement,
    check_angle,
    line_sizes,
    measure_orientations,
    neuron_directions,
)
from condensation.analysis.orientations._predict import LOSSES, OPTIMIZERS, pose, predict, predict_orientations
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.orientations._problem import Problem

__all__ = [
    "ADAM_STEPS",
    "KINK_STEPS",
    "LOSSES",
    "MOST_NEURONS",
    "OPTIMIZERS",
    "RATE",
    "SHRUNK",
    "TRAVELLED",
    "Clock",
    "FixedPoints",
    "Measurement",
    "Prediction",
    "Problem",
    "adam_rates",
    "check_angle",
    "fixed_point_polynomial",
    "fixed_points",
    "line_sizes",
    "measure_orientations",
    "neuron_directions",
    "pose",
    "predict",
    "predict_orientations",
]
