"""Training by torch: one loop with its step rules and observers, and the networks that it trains."""

from condensation.verify.training._building import build_mlp, initialise_mlp
from condensation.verify.training._initialisers import init_grid_, init_small_, init_uniform_density_
from condensation.verify.training._loop import AutogradLoss, Observer, RunSoFar, train
from condensation.verify.training._plan import NetworkPlan, Plan, has_lone_winner, planned_rates
from condensation.verify.training._runtime import MOST_STEPS, as_device, check_size, dtype_name
from condensation.verify.training._scales import Scales, usable_scales, without_cancellation
from condensation.verify.training._step_rules import line_search_rule, optimizer_rule
from condensation.verify.training._tasks import Poisson, Task, as_task, node_doubts
from condensation.verify.training._torch_losses import mean_loss
from condensation.verify.training._torch_optimizers import torch_optimizer
from condensation.verify.training._two_layer import HIDDEN, STANDARD_NEURONS, draw_weights, train_networks

__all__ = [
    "HIDDEN",
    "MOST_STEPS",
    "STANDARD_NEURONS",
    "AutogradLoss",
    "NetworkPlan",
    "Observer",
    "Plan",
    "Poisson",
    "RunSoFar",
    "Scales",
    "Task",
    "as_device",
    "as_task",
    "build_mlp",
    "check_size",
    "draw_weights",
    "dtype_name",
    "has_lone_winner",
    "init_grid_",
    "init_small_",
    "init_uniform_density_",
    "initialise_mlp",
    "line_search_rule",
    "mean_loss",
    "node_doubts",
    "optimizer_rule",
    "planned_rates",
    "torch_optimizer",
    "train",
    "train_networks",
    "usable_scales",
    "without_cancellation",
]
