"""Work on a user's own torch model."""

from condensation.verify.models._history import MonitorHistory
from condensation.verify.models._inspect import Inspection, LayerReport, inspect_model
from condensation.verify.models._monitor import Monitor
from condensation.verify.models._predict_layers import LayerPredictions, predict_layers
from condensation.verify.models._verify_layers import LayerCheck, LayerVerification, verify_layers
from condensation.verify.models.editing._diagnose import Diagnosis, diagnose
from condensation.verify.models.editing._prune import prune
from condensation.verify.models.editing._pruning import LayerCut, Pruning
from condensation.verify.models.editing._revive import Revival, revive_

__all__ = [
    "Diagnosis",
    "Inspection",
    "LayerCheck",
    "LayerCut",
    "LayerPredictions",
    "LayerReport",
    "LayerVerification",
    "Monitor",
    "MonitorHistory",
    "Pruning",
    "Revival",
    "diagnose",
    "inspect_model",
    "predict_layers",
    "prune",
    "revive_",
    "verify_layers",
]
