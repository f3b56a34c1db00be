"""Work on a user's own torch model."""

from condensation.verify.models._history import MonitorHistory
from condensation.verify.models._inspect import Inspection, LayerReport, inspect_model
from condensation.verify.models._monitor import Monitor
from condensation.verify.models._predict_layers import LayerPredictions, predict_layers
from condensation.verify.models._verify_layers import LayerCheck, LayerVerification, verify_layers
from condensation.verify.models.editing._prune import prune
from condensation.verify.models.editing._pruning import LayerCut, Pruning

__all__ = [
    "Inspection",
    "LayerCheck",
    "LayerCut",
    "LayerPredictions",
    "LayerReport",
    "LayerVerification",
    "Monitor",
    "MonitorHistory",
    "Pruning",
    "inspect_model",
    "predict_layers",
    "prune",
    "verify_layers",
]
