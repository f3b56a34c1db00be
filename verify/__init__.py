"""Everything torch: networks, training, and comparing them with the theory."""

from condensation.verify.experiments._outcome import Finding, Outcome, Reproduction
from condensation.verify.experiments._reproduce import reproduce
from condensation.verify.models._history import MonitorHistory
from condensation.verify.models._inspect import Inspection, LayerReport, inspect_model
from condensation.verify.models._layers import LayerPredictions, predict_layers
from condensation.verify.models._monitor import Monitor
from condensation.verify.models._prune import LayerCut, Pruning, prune
from condensation.verify.models._verify_layers import LayerCheck, LayerVerification, verify_layers
from condensation.verify.orientations._verification import Verification
from condensation.verify.orientations._verify import verify_orientations
from condensation.verify.rank._distances import rank_distances
from condensation.verify.rank._initialisers import init_grid_, init_small_, init_uniform_density_
from condensation.verify.rank._random_features import RandomFeatures, random_features
from condensation.verify.rank._staircase import Staircase, staircase
from condensation.verify.rank._tasks import Poisson
from condensation.verify.sweeps._sweep import sweep

__all__ = [
    "Finding",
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
    "predict_layers",
    "prune",
    "random_features",
    "rank_distances",
    "reproduce",
    "staircase",
    "sweep",
    "verify_layers",
    "verify_orientations",
]
