"""The result of ``forecast``."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.forecast._curve import LossForecast
from condensation.analysis.forecast._initial import Weights
from condensation.analysis.forecast._plateaus import Plateau
from condensation.analysis.forecast._seeds import Spread
from condensation.analysis.forecast._words import range_text, training_in_words
from condensation.analysis.run import Setup
from condensation.core import Array, Indices, Summary, as_frame, counted


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(LossForecast):
    """The loss and the ε-rank of a run that has not been trained, against the optimiser's own steps."""

    activation: str
    width: int
    coordinates: tuple[str, ...]  #: (D,), names of the inputs, then the bias
    ranks: Indices  #: (t,), of the hidden layer
    plateaus: tuple[Plateau, ...]
    spread: Spread | None  #: over random starts; None for a single start
    _setup: Setup
    _initial: Weights

    @property
    def initial(self) -> tuple[Array, ...]:
        """The weights that this run starts from, as ``forecast`` takes them: (W, a), and b if the output has one."""
        return tuple(part.copy() for part in self._initial[: 3 if self._setup.output_bias else 2])

    def to_frame(self) -> Any:
        """Return the loss and the ε-rank as a pandas DataFrame, indexed by the step."""
        return as_frame({"step": self.steps, "loss": self.loss, "epsilon_rank": self.ranks}, index="step")

    def _summary(self) -> Summary:
        facts = {
            **self._facts(),
            "network": f"{counted(self.width, 'neuron')}, {self._start_in_words()}",
            "training": f"{self._setup.method}, {training_in_words(self._setup.optimizer)}",
            "active": "how many neurons add to the output",
            "ε-rank": f"how many neurons act independently (ε = {self.eps:g})",
        }
        table = self._table()
        table["ε-rank"] = [one.rank for one in self.plateaus]
        table["active"] = [len(one.active) for one in self.plateaus]
        table["drop at"] = table.pop("drop at")
        if self.spread is not None:
            ranges = [range_text(pair) for pair in self.spread.drop_steps]
            table["80% of starts"] = [*ranges, "-"][: len(self.plateaus)]
            if self.spread.escape_step[0] < np.inf:
                facts["first falls 2%"] += f" (80% of starts: {range_text(self.spread.escape_step)})"
        table["ended by"] = [_ending_text(one) for one in self.plateaus]
        title = f"Forecast for {self.activation}: {counted(len(self.plateaus), 'plateau')}"
        return Summary(self._answer(), title, facts, table, (*self.notes, self.reason))

    def _start_in_words(self) -> str:
        if self._setup.init_std is None:
            return "from the given weights"
        return f"from a {'random' if self.spread is None else 'typical'} start of size {self._setup.init_std:g}"


def _ending_text(plateau: Plateau) -> str | None:
    if plateau.drop_step is None:
        return None
    if plateau.leader in plateau.active:
        return "neurons already active"
    who = "a new neuron" if len(plateau.woken) < 2 else f"{len(plateau.woken)} new neurons"
    return who if plateau.angle is None else f"{who}, {plateau.angle:.0f}° off a line"


def setup_of(result: Forecast) -> Setup:
    """Return what a forecast's run trains, and how."""
    return result._setup
