"""Predict where the layers of any model condense, and check that by training a copy."""

from condensation.verify.models.predicting._forecast_model import forecast_model
from condensation.verify.models.predicting._layer_checks import LayerCheck, LayerVerification
from condensation.verify.models.predicting._model_forecast import ModelForecast, ModelPlateau
from condensation.verify.models.predicting._predict_layers import LayerPredictions, predict_layers
from condensation.verify.models.predicting._steps_to_level import steps_to_level
from condensation.verify.models.predicting._verify_layers import verify_layers

__all__ = [
    "LayerCheck",
    "LayerPredictions",
    "LayerVerification",
    "ModelForecast",
    "ModelPlateau",
    "forecast_model",
    "predict_layers",
    "steps_to_level",
    "verify_layers",
]
