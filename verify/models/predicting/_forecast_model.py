"""Forecast the run of a user's own model, on the engine that follows two layers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.engine import Course, Goal, follow
from condensation.analysis.forecast import (
    course_notes,
    curve_fields,
    last_stretch,
    plateau_fields,
    read_steps,
    require_rate,
    stairs_of,
    stall_doubt,
    without_long_tail,
)
from condensation.analysis.geometry import length
from condensation.analysis.orientations import formed_lines
from condensation.analysis.rank import DEFAULT_EPS
from condensation.analysis.run import FALL, MEAN, LossLike, OptimizerLike, Stair, passage, read_loss
from condensation.core import (
    Array,
    Doubt,
    Indices,
    Interrupted,
    SettingError,
    TheoryError,
    check_positive,
    shows_progress,
    warns_of_doubts,
)
from condensation.verify.models.loss import Residual
from condensation.verify.models.predicting._first_plateau import FirstPlateau
from condensation.verify.models.predicting._following import follow_layers
from condensation.verify.models.predicting._hidden_layers import hidden_layers
from condensation.verify.models.predicting._model_forecast import ModelForecast, ModelPlateau, layer_ranks
from condensation.verify.models.predicting._model_objective import ModelObjective
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Forward, Selection, copy_of, select

_MOST_KEPT_NUMBERS, _FEWEST_KEPT = 5_000_000, 14  # sets of weights are kept within the first, but at least so many
_MOVED = 0.02  # of a weight's neighbours: a smaller change of all weights leaves the ranks as they were measured
_TAKES_PART = 0.2  # of the largest move of any weight matrix
_DEEP_SLEEP = 0.01  # a start below this size has a drop to come, whatever else is fitted first
_SPARE_DEPTH = 0.05  # of the whole fall of a loss that gets negative: how far below its least value its floor is put


@shows_progress("forecasting")
@warns_of_doubts
def forecast_model(
    model: nn.Module,
    data: DataLike,
    *,
    lr: float | None = None,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    residual: Residual | None = None,
    objective: Residual | None = None,
    steps: int | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    adam_eps: float | None = None,
    batch_size: int | None = None,
    eps: float = DEFAULT_EPS,
    layers: Selection = None,
    target: Target = None,
    forward: Forward | None = None,
) -> ModelForecast:
    """Forecast the loss of any torch model, the ε-rank of its layers, its plateaus, and the layers that end each.

    The run is that of a plain torch loop on full batches, from the present weights, which are left as they are.
    ``optimizer``, ``loss`` and ``steps`` are as in ``forecast``, and every loss has torch's own scale. In the place
    of a loss on targets, ``residual(model)`` returns the errors of an equation, whose mean squares are summed, or
    ``objective(model)`` returns any loss, such as an energy. Ranks are then measured on the inputs in ``data``.

    Long plateaus of SGD cost little. Under any other optimiser the forecast takes the real steps, to the end of the
    first plateau. Dropout, batch norm in training mode and a ``batch_size`` below that of the data are refused.

    >>> from condensation.verify import init_small_
    >>> model = nn.Sequential(nn.Linear(1, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 1, bias=False))
    >>> run = forecast_model(init_small_(model, std=1e-3, rng=0), "sample:fig5", lr=0.1, steps=10_000)
    >>> run.plateaus[0].layers, run.start_exponent  # through a bias, the plateau lasts only as ln(1/std)
    (('0', '2'), 0.0)
    """
    check_positive("eps", eps, or_zero=True)
    steps, most_passes = read_steps(steps)
    with torch.inference_mode(False):
        copy = WorkingCopy(
            model,
            data,
            optimizer=optimizer,
            settings={"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "adam_eps": adam_eps},
            loss=read_loss(loss, mse=MEAN),
            residual=residual,
            objective=objective,
            target=target,
            forward=forward,
            batch_size=batch_size,
        )
        require_rate(copy.optimizer)
        _refuse_noise(copy)
        run = _Run(copy, layers, eps)
        with run.objective.running():
            result = run.forecast(steps, most_passes, copy_of(model))
    if result.stop == "interrupted":
        raise Interrupted(result)
    return result


def _refuse_noise(copy: WorkingCopy) -> None:
    if copy.has_dropout:
        raise TheoryError(
            "The model has dropout, or otherwise differs in training mode, and that noise is not forecast. Call "
            "`model.eval()` to forecast the run without it."
        )
    if copy.has_minibatches:
        raise TheoryError("The noise of minibatches is not forecast. Leave out `batch_size` for a run on full batches.")


class _Run:
    def __init__(self, copy: WorkingCopy, selection: Selection, eps: float) -> None:
        self._eps = eps
        try:
            self._ranked = list(select(copy.traced, selection, only_understood=True)[0])
            self._hidden = hidden_layers(copy, selection)[0]
        except SettingError:
            if selection is not None:
                raise
            self._ranked, self._hidden = [], {}  # a model with no hidden layer has a loss all the same
        self._measured: tuple[Array, dict[str, int]] | None = None
        # An energy has no level to fall from. Where steps are dear, its first plateau ends with the initial stage.
        self._energy_level = -math.inf
        if copy.is_energy and not copy.optimizer.has_flow:
            self._energy_level = follow_layers(copy, self._hidden, np.random.default_rng(0))[0].loss
        self.objective = ModelObjective(copy)

    def forecast(self, steps: int | None, most_passes: int, original: nn.Module) -> ModelForecast:
        objective, optimizer = self.objective, self.objective.copy.optimizer
        # The loss at which the first plateau is over
        level = self._energy_level if objective.copy.is_energy else (1 - FALL) * objective.loss_after_constant()
        is_asleep = (objective.start_size or math.inf) < _DEEP_SLEEP
        goal = Goal(
            escape_level=-math.inf if is_asleep else level,
            level=-math.inf if optimizer.has_flow else level,
            can_be_fitted=not objective.copy.is_energy,
            steps=steps,
            most_passes=most_passes,
            most_points=max(_FEWEST_KEPT, _MOST_KEPT_NUMBERS // objective.size),
            measure=self._ranks,
        )
        whole = follow(objective, optimizer, objective.initial, goal)
        course = without_long_tail(whole)
        lowest = float(course.loss.min())
        floor = lowest - _SPARE_DEPTH * (course.loss[0] - lowest) if lowest < 0 else 0.0
        fields, stairs = curve_fields(optimizer, whole, floor), stairs_of(course, floor)
        notes = [*objective.copy.notes, *objective.copy.run_doubts, *course_notes(optimizer, course, stairs)]
        if doubt := stall_doubt(objective, optimizer, course, stairs):
            notes.append(Doubt(doubt) if objective.copy.is_coarse else doubt)
        if floor:
            notes.append(f"The loss gets negative, so its falls are taken as parts of its height above {floor:.3g}.")
        first = next((one for one in stairs if one.drop_level is not None and (floor or one.drop_level < level)), None)
        if first is not None and optimizer.has_flow:
            level = first.level - FALL * (first.level - floor)
        ranks = self._ranks_at(course, fields["steps"])
        return ModelForecast(
            **fields,
            model_name=type(objective.copy.model).__name__,
            eps=self._eps,
            ranks=ranks,
            plateaus=tuple(self._plateau(course, stair) for stair in stairs),
            init_std=objective.start_size,
            notes=tuple(notes),
            _objective=objective,
            _points=course.points,
            _first_plateau=FirstPlateau(objective, optimizer, level, float(passage(course.steps, course.loss, level))),
            _original=original,
        )

    def _ranks(self, weights: Array) -> Mapping[str, Any]:
        objective = self.objective
        if self._measured is None or (np.abs(weights - self._measured[0]) > _MOVED * objective.sizes(weights)).any():
            objective.load(weights)
            self._measured = weights, layer_ranks(objective.copy, self._ranked, self._eps)
        return {"ranks": self._measured[1]}

    def _ranks_at(self, course: Course, steps: Any) -> dict[str, Indices]:
        records = course.records or [{"step": 0.0, **self._ranks(self.objective.initial)}]  # after a quick Ctrl-C
        latest = np.searchsorted(np.round([record["step"] for record in records]), steps, side="right") - 1
        return {name: np.array([record["ranks"][name] for record in records])[latest] for name in self._ranked}

    def _plateau(self, course: Course, stair: Stair) -> ModelPlateau:
        ranks = self._ranks_at(course, (stair.start + stair.end) / 2)
        moves = {} if stair.drop_level is None else self._leading_moves(*last_stretch(course, stair))
        return ModelPlateau(
            **plateau_fields(course, stair),
            ranks={name: int(rank) for name, rank in ranks.items()},
            layers=tuple(moves),
            lines={name: formed_lines(move).lines for name, move in moves.items()},
        )

    def _leading_moves(self, before: Array, after: Array) -> dict[str, Array]:
        """Return the change of each hidden layer that changes much. In a flow, its square is its part in the fall."""
        objective, rows = self.objective, []
        for weights in (before, after):
            objective.load(weights)
            rows.append({name: layer.weights() for name, layer in self._hidden.items()})
        largest = max(float(length(objective.part(after - before, one))) for one in objective.copy.trained)
        moves = {name: rows[1][name] - rows[0][name] for name in self._hidden}
        return {name: move for name, move in moves.items() if length(move.ravel()) > _TAKES_PART * largest}
