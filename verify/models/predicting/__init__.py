"""Predict where the layers of any model condense, and check that by training a copy."""

from condensation.verify.models.predicting._predict_layers import LayerPredictions, predict_layers
from condensation.verify.models.predicting._verify_layers import LayerCheck, LayerVerification, verify_layers

__all__ = ["LayerCheck", "LayerPredictions", "LayerVerification", "predict_layers", "verify_layers"]
