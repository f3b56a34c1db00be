"""The result of ``forecast``."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.engine import Stop
from condensation.analysis.forecast._initial import Weights
from condensation.analysis.forecast._plateaus import Plateau
from condensation.analysis.forecast._seeds import Spread
from condensation.analysis.forecast._words import range_text, step_text
from condensation.analysis.run import Setup
from condensation.core import Array, Indices, Result, Summary, as_frame, counted


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Result):
    """The loss and the ε-rank of a run that has not been trained, against the optimiser's own steps."""

    activation: str
    optimizer: str
    lr: float
    width: int
    eps: float
    coordinates: tuple[str, ...]  #: (D,), names of the inputs, then the bias
    steps: NDArray[Any]  #: (t,), whole numbers, unevenly spaced; floats if they pass the range of int64
    loss: Array  #: (t,), torch's own, without weight decay
    ranks: Indices  #: (t,), of the hidden layer
    escape_step: int | None  #: at which the loss has fallen by 2%
    plateaus: tuple[Plateau, ...]
    spread: Spread | None  #: over random starts; None for a single start
    unstable_step: int | None  #: from here on ``lr`` is too large for the forecast to hold
    stop: Stop
    reason: str  #: for stopping, in words
    n_stepped: int  #: steps that were taken one by one; the others were integrated as a flow
    notes: tuple[str, ...]
    _setup: Setup
    _initial: Weights

    @property
    def initial(self) -> tuple[Array, ...]:
        """The weights that this run starts from, as ``forecast`` takes them: (W, a), and b if the output has one."""
        return tuple(part.copy() for part in self._initial[: 3 if self._setup.output_bias else 2])

    def to_frame(self) -> Any:
        """Return the loss and the ε-rank as a pandas DataFrame, indexed by the step."""
        return as_frame({"step": self.steps, "loss": self.loss, "epsilon_rank": self.ranks}, index="step")

    def _answer(self) -> str:
        if self.unstable_step == 0:
            return (
                "`lr` is too large from the first step, so training will oscillate or diverge, and this forecast does "
                "not hold. Lower `lr`, or pass `standardize=True` and `standardize_target=True` of `read_data`."
            )
        if self.unstable_step is None:
            return self._course_in_words()
        return f"{self._course_in_words()} Trust this only up to step {step_text(self.unstable_step)}, or lower `lr`."

    def _course_in_words(self) -> str:
        end = f"{self.loss[-1]:.3g} at step {step_text(self.steps[-1])}"
        if self.escape_step is None:
            advice = "The notes below say why."
            if self.stop == "steps":
                advice = "Raise `steps`, or leave it out, to see whether it drops later."
            return f"The loss will not have begun to fall, and is still {end}. {advice}"
        if not self.plateaus or self.plateaus[0].drop_step is None:
            start = f"{self.loss[0]:.3g} at step {step_text(self.escape_step)}"
            return f"The loss will start to fall from {start}, and reach {end}."
        first = self.plateaus[0]
        stay = f"stay near {first.level:.3g}"
        if self.escape_step < first.start:
            stay = f"first fall from {self.loss[0]:.3g}, {stay}"
        n_more = sum(one.drop_step is not None for one in self.plateaus[1:])
        later = f"After {counted(n_more, 'more drop')} it" if n_more else "It"
        return (
            f"The loss will {stay}, and then drop at about step {step_text(first.drop_step or 0)}. {later} reaches "
            f"{end}, where this forecast ends."
        )

    def _summary(self) -> Summary:
        setup = self._setup
        extras = {"momentum": setup.optimizer.momentum, "weight decay": setup.optimizer.decay}
        training = [setup.method, f"lr {self.lr:g}"]
        training += [f"{name} {value:g}" for name, value in extras.items() if value]
        facts = {
            "loss": f"from {self.loss[0]:.3g} to {self.loss[-1]:.3g} at step {step_text(self.steps[-1])}",
            "first falls 2%": self._escape_in_words(),
            "network": f"{counted(self.width, 'neuron')}, {self._start_in_words()}",
            "training": ", ".join(training),
            "active": "how many neurons add to the output",
            "ε-rank": f"how many neurons act independently (ε = {self.eps:g})",
        }
        table = {
            "plateau": range(1, len(self.plateaus) + 1),
            "steps": [f"{step_text(one.start)} to {step_text(one.end)}" for one in self.plateaus],
            "loss": [f"{one.level:.3g}" for one in self.plateaus],
            "ε-rank": [one.rank for one in self.plateaus],
            "active": [len(one.active) for one in self.plateaus],
            "drop at": [None if one.drop_step is None else step_text(one.drop_step) for one in self.plateaus],
        }
        if self.spread is not None:
            ranges = [range_text(pair) for pair in self.spread.drop_steps]
            table["80% of starts"] = [*ranges, "-"][: len(self.plateaus)]
        table["ended by"] = [_ending_text(one) for one in self.plateaus]
        title = f"Forecast for {self.activation}: {counted(len(self.plateaus), 'plateau')}"
        return Summary(self._answer(), title, facts, table, (*self.notes, self.reason))

    def _escape_in_words(self) -> str:
        escape = "not within these steps" if self.escape_step is None else f"at step {step_text(self.escape_step)}"
        if self.spread is None or self.spread.escape_step[0] == np.inf:
            return escape
        return f"{escape} (80% of starts: {range_text(self.spread.escape_step)})"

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
