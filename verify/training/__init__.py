"""Training by torch: one loop with its step rules and observers, and the networks that it trains."""

from condensation.verify.training._initialisers import init_grid_, init_small_, init_uniform_density_
from condensation.verify.training._runtime import MOST_STEPS, as_device, check_size, progress
from condensation.verify.training._tasks import Poisson, Task, as_task

__all__ = [
    "MOST_STEPS",
    "Poisson",
    "Task",
    "as_device",
    "as_task",
    "check_size",
    "init_grid_",
    "init_small_",
    "init_uniform_density_",
    "progress",
]
