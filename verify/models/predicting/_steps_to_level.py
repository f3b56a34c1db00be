"""A rough and cheap forecast of one number: when the loss of a model will be down to a level."""

from dataclasses import replace
from typing import Any

from torch import nn

from condensation.analysis.data import DataLike
from condensation.analysis.engine import ROUGH, Goal, follow
from condensation.analysis.run import OptimizerLike, passage
from condensation.verify.models.predicting._model_objective import ModelObjective
from condensation.verify.models.predicting._working_copy import WorkingCopy

_ABOUT = replace(ROUGH, tolerance=1e-2, kink_tolerance=3e-3, lags=10.0, resolves_seeds=False)  # times to about 10%
_MOST_POINTS = 14  # whose weights are kept


def steps_to_level(
    model: nn.Module, data: DataLike, level: float, *, optimizer: OptimizerLike, steps: int, passes: int, **loss: Any
) -> float | None:
    """Return None if the run does not get there within so many steps, or so many passes over the data cannot tell.

    ``loss`` holds the arguments of ``forecast_model`` that say what the loss is.
    """
    copy = WorkingCopy(model, data, optimizer=optimizer, settings={}, **loss)
    objective = ModelObjective(copy)
    goal = Goal(
        escape_level=level, level=level, steps=steps, most_passes=passes, accuracy=_ABOUT, most_points=_MOST_POINTS
    )
    with objective.running():
        course = follow(objective, copy.optimizer, objective.initial, goal)
    if course.stop != "level" or course.unstable_step is not None:
        return None
    return float(passage(course.steps, course.loss, level))
