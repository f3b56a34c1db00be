"""Everything torch: networks, training, and comparing them with the theory."""

from condensation.verify.checks import ForecastVerification, Verification, verify_forecast, verify_orientations
from condensation.verify.experiments import Finding, Outcome, Reproduction, reproduce
from condensation.verify.models import (
    Inspection,
    LayerCheck,
    LayerCut,
    LayerPredictions,
    LayerReport,
    LayerVerification,
    Monitor,
    MonitorHistory,
    Pruning,
    inspect_model,
    predict_layers,
    prune,
    verify_layers,
)
from condensation.verify.rank import RandomFeatures, Staircase, random_features, rank_distances, staircase
from condensation.verify.sweeps import load_sweep, sweep
from condensation.verify.training import Poisson, init_grid_, init_small_, init_uniform_density_

__all__ = [
    "Finding",
    "ForecastVerification",
    "Inspection",
    "LayerCheck",
    "LayerCut",
    "LayerPredictions",
    "LayerReport",
    "LayerVerification",
    "Monitor",
    "MonitorHistory",
    "Outcome",
    "Poisson",
    "Pruning",
    "RandomFeatures",
    "Reproduction",
    "Staircase",
    "Verification",
    "init_grid_",
    "init_small_",
    "init_uniform_density_",
    "inspect_model",
    "load_sweep",
    "predict_layers",
    "prune",
    "random_features",
    "rank_distances",
    "reproduce",
    "staircase",
    "sweep",
    "verify_forecast",
    "verify_layers",
    "verify_orientations",
]
