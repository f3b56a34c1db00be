"""Theory on arrays: data intake, fixed points, prediction and clustering. Nothing here trains."""

from condensation.analysis.orientations._fixed_points import FixedPoints, fixed_point_polynomial, fixed_points
from condensation.analysis.orientations._measure import Measurement, measure_orientations
from condensation.analysis.orientations._predict import predict_orientations
from condensation.analysis.orientations._prediction import Prediction

__all__ = [
    "FixedPoints",
    "Measurement",
    "Prediction",
    "fixed_point_polynomial",
    "fixed_points",
    "measure_orientations",
    "predict_orientations",
]
