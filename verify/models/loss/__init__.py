"""A model together with its data and its loss, as prediction and revival both need it."""

from condensation.verify.models.loss._model_loss import Residual, UserLoss
from condensation.verify.models.loss._model_output import find_output

__all__ = ["Residual", "UserLoss", "find_output"]
