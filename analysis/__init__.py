"""Theory on arrays: data intake, fixed points, prediction and clustering. Nothing here trains."""

from condensation.analysis.data._dataset import Dataset, read_data
from condensation.analysis.orientations._fixed_points import FixedPoints, fixed_point_polynomial, fixed_points
from condensation.analysis.orientations._measure import Measurement, measure_orientations
from condensation.analysis.orientations._predict import predict_orientations
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.rank._accumulator import GramAccumulator
from condensation.analysis.rank._bound import Bound, LossBound, loss_bound, poisson_stability_constant
from condensation.analysis.rank._compress import Compression, compress
from condensation.analysis.rank._distances import Distances
from condensation.analysis.rank._quadrature import Quadrature, quadrature_rule
from condensation.analysis.rank._rank import Dependence, epsilon_rank, gram_spectrum, linear_dependence
from condensation.analysis.rank._spectrum import Spectrum

__all__ = [
    "Bound",
    "Compression",
    "Dataset",
    "Dependence",
    "Distances",
    "FixedPoints",
    "GramAccumulator",
    "LossBound",
    "Measurement",
    "Prediction",
    "Quadrature",
    "Spectrum",
    "compress",
    "epsilon_rank",
    "fixed_point_polynomial",
    "fixed_points",
    "gram_spectrum",
    "linear_dependence",
    "loss_bound",
    "measure_orientations",
    "poisson_stability_constant",
    "predict_orientations",
    "quadrature_rule",
    "read_data",
]
