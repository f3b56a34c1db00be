"""The result of ``forecast_model``."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.analysis.engine import PRECISE, Motion, Point
from condensation.analysis.forecast import LossForecast, LossPlateau, read_steps, step_text, training_in_words
from condensation.analysis.rank import rank_of_rows
from condensation.core import (
    Array,
    Indices,
    SettingError,
    Summary,
    as_frame,
    check_count,
    check_positive,
    counted,
    some_of,
)
from condensation.verify.checks import Trainee
from condensation.verify.models.predicting._first_plateau import FirstPlateau
from condensation.verify.models.predicting._model_objective import ModelObjective
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Site, copy_of

_MOST_NAMED = 3  # layers, in a cell of the table
_MOST_RANKS = 8


@dataclass(frozen=True, eq=False, repr=False)
class ModelPlateau(LossPlateau):
    """A plateau of a model, and the layers that end it."""

    ranks: dict[str, int]  #: each layer's ε-rank at its middle
    layers: tuple[str, ...]  #: the hidden layers that move most from its middle to its end, if a drop follows
    lines: dict[str, Array]  #: for each of those, (k, D): the lines along which its neurons move; none if they scatter


@dataclass(frozen=True, eq=False, repr=False)
class ModelForecast(LossForecast):
    """The loss and each layer's ε-rank in a run that has not been trained, against the optimiser's own steps."""

    model_name: str  #: the name of its class
    ranks: dict[str, Indices]  #: (t,) for each layer
    plateaus: tuple[ModelPlateau, ...]
    init_std: float | None  #: the typical size of the weights in the layers that start small, if any do
    _objective: ModelObjective
    _points: list[Point]  # from which the run can be followed on
    _first_plateau: FirstPlateau
    _original: nn.Module  # a copy of the user's model, with its number types and its mode

    _derived = ("start_exponent",)

    @property
    def start_exponent(self) -> float | None:
        """The first plateau lasts as ``init_std`` to the power of minus this, and 0 stands for ln(1/size).

        It is measured at its first use, by following two smaller starts. A negative one means that the length has a
        limit. It is None if no layer starts small, or those starts could not be followed.
        """
        return self._first_plateau.exponent

    def start_for(self, steps: int) -> float:
        """Return an ``init_std`` from which the first plateau ends within so many steps, and not much sooner.

        That start was followed. It is the present one, with all small layers multiplied by one factor.
        """
        whole = read_steps(steps)[0]
        check_count("steps", whole, most=np.inf)
        assert whole is not None
        with torch.inference_mode(False):
            return self._first_plateau.start_for(whole)

    def model_at(self, step: int) -> nn.Module:
        """Return a copy of the model as it will be after so many steps."""
        check_positive("step", step, or_zero=True)
        if step > self.steps[-1]:
            raise SettingError(f"This forecast ends at step {step_text(self.steps[-1])}. Forecast with more `steps`.")
        with torch.inference_mode(False):
            with self._objective.running():
                self._objective.load(self._weights_at(float(step)))
            model = copy_of(self._original)
            with torch.no_grad():
                for own, found in zip(model.parameters(), self._objective.copy.model.parameters(), strict=True):
                    own.copy_(found)
        return model

    def to_frame(self) -> Any:
        """Return the loss and each layer's ε-rank as a pandas DataFrame, indexed by the step."""
        ranks = {f"epsilon_rank/{name}": ranks for name, ranks in self.ranks.items()}
        return as_frame({"step": self.steps, "loss": self.loss, **ranks}, index="step")

    def _weights_at(self, step: float) -> Array:
        """Follow the run again, from the last weights at which the optimiser's memory is known."""
        objective, optimizer = self._objective, self._objective.copy.optimizer
        has_memory = not optimizer.has_flow or optimizer.momentum
        known = [point for point in self._points if not (has_memory and point.is_stepped)]
        before = known[bisect.bisect_right(known, step, key=lambda point: point.step) - 1]
        motion = Motion(objective, optimizer, objective.initial, PRECISE)
        if motion.flow is not None and self.unstable_step is not None and step >= self.unstable_step:
            points = motion.flow.points(before, step)
        else:
            points = motion.points(before, step)
        while before.step < step and (after := next(points, None)) is not None:
            if after.step > step:  # after the flow, steps are off by a fraction
                part = (step - before.step) / (after.step - before.step)
                return before.weights + part * (after.weights - before.weights)
            before = after
        return before.weights

    @contextlib.contextmanager
    def _trainee(self) -> Iterator[Trainee]:
        """Lend ``verify_forecast`` the model at its first weights."""
        objective = self._objective
        copy = objective.copy
        objective.load(objective.initial.copy())  # a copy, so that it is not taken to be loaded once it is trained
        with copy.quietly():
            yield Trainee(copy.trained, copy.optimizer, copy.tensor, lambda: layer_ranks(copy, self.ranks, self.eps))
        copy.model.zero_grad()

    def _summary(self) -> Summary:
        copy = self._objective.copy
        facts = {
            **self._facts(),
            "model": f"{self._objective.size:,} trained weights",
            "training": f"{copy.training_in_words}, {training_in_words(copy.optimizer)}",
            "ε-ranks": f"how many neurons act independently (ε = {self.eps:g}), in {some_of(list(self.ranks))}",
        }
        if self.stop != "interrupted":
            facts["start"] = self._first_plateau.in_words()
        table = self._table()
        table["ε-ranks"] = [_ranks_text(one) for one in self.plateaus]
        table["ended by"] = [_ending_text(one) for one in self.plateaus]
        title = f"Forecast for {self.model_name}: {counted(len(self.plateaus), 'plateau')}"
        return Summary(self._answer(), title, facts, table, (*self.notes, self.reason))


def layer_ranks(copy: WorkingCopy, names: Iterable[str], eps: float) -> dict[str, int]:
    """Return the ε-rank of each of these layers at the present weights."""
    wanted: list[tuple[str, Site]] = [(name, "neurons") for name in names]
    values = copy.traced.rows_of_each(copy.batches, wanted)
    return {
        name: rank_of_rows(rows, eps) if len(rows) and rows.isfinite().all() else 0
        for (name, _), rows in zip(wanted, values, strict=True)
    }


def _ranks_text(plateau: ModelPlateau) -> str:
    ranks = [str(rank) for rank in plateau.ranks.values()]
    return " ".join(ranks if len(ranks) <= _MOST_RANKS else [*ranks[:_MOST_RANKS], "…"])


def _ending_text(plateau: ModelPlateau) -> str | None:
    if plateau.drop_step is None:
        return None
    if not plateau.layers:
        return "no hidden layer"
    counts = sorted({len(lines) for lines in plateau.lines.values()})
    on_lines = f"{'up to ' if len(counts) > 1 else ''}{counted(counts[-1], 'line')}"
    return f"{'layers' if len(plateau.layers) > 1 else 'layer'} {some_of(plateau.layers, _MOST_NAMED)}: {on_lines}"
