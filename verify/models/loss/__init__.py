"""A model together with its data and its loss, as prediction and revival both need it."""

from condensation.verify.models.loss._autograd_graph import graph_nodes, leaves_of
from condensation.verify.models.loss._model_loss import ModelLoss, Residual, no_head

__all__ = ["ModelLoss", "Residual", "graph_nodes", "leaves_of", "no_head"]
