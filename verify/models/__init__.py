"""Work on a user's own torch model."""

from condensation.verify.models.predicting import (
    LayerCheck,
    LayerPredictions,
    LayerVerification,
    ModelForecast,
    ModelPlateau,
    forecast_model,
    predict_layers,
    verify_layers,
)
from condensation.verify.models.pruning import LayerCut, Pruning, prune
from condensation.verify.models.reviving import Diagnosis, Revival, diagnose, revive_
from condensation.verify.models.watching import Inspection, LayerReport, Monitor, MonitorHistory, inspect_model

__all__ = [
    "Diagnosis",
    "Inspection",
    "LayerCheck",
    "LayerCut",
    "LayerPredictions",
    "LayerReport",
    "LayerVerification",
    "ModelForecast",
    "ModelPlateau",
    "Monitor",
    "MonitorHistory",
    "Pruning",
    "Revival",
    "diagnose",
    "forecast_model",
    "inspect_model",
    "predict_layers",
    "prune",
    "revive_",
    "verify_layers",
]
