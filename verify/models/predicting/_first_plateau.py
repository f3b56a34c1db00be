"""How the length of a model's first plateau depends on the size of its start. It is found by following other starts."""

import functools
import math
from dataclasses import dataclass, replace

from condensation.analysis.engine import PRECISE, Goal, follow
from condensation.analysis.forecast import step_text
from condensation.analysis.run import Optimizer, passage
from condensation.core import TheoryError
from condensation.verify.models.predicting._model_objective import ModelObjective

_SHRINKING = 2.0  # from one start to the next
_MOST_PASSES = 20_000  # for each start
_FLAT = 0.25  # an exponent within this of 0 stands for a logarithm. Those of the theory are whole numbers
_NOTICEABLE = 0.005  # of the plateau's length
_MOST_TRIALS = 8
_AIM, _NEAR = 0.9, 0.8  # of the steps within which a plateau should end
_LARGEST_CHANGE = 100.0  # of the start, in one trial
_LARGEST_START = 0.3  # beyond which a start is not small


@dataclass(frozen=True, eq=False)
class FirstPlateau:
    objective: ModelObjective
    optimizer: Optimizer
    level: float  # the loss at which the plateau is over
    steps: float  # that it takes from the model's own start; infinite if the forecast did not get there

    @functools.cached_property
    def exponent(self) -> float | None:
        """Fit A·size^−k + B to three starts. As k goes to 0 that becomes a logarithm."""
        if self.objective.start_size is None:
            return None
        lengths = [self._own_steps]
        while len(lengths) < 3 and lengths[-1] < math.inf:
            lengths.append(self._steps_from(_SHRINKING ** -len(lengths)))
        if lengths[-1] == math.inf:
            return None
        first, second = lengths[1] - lengths[0], lengths[2] - lengths[1]
        is_lengthened = min(first, second) > max(1.0, _NOTICEABLE * lengths[0])
        exponent = math.log(second / first, _SHRINKING) if is_lengthened else -1.0
        return 0.0 if abs(exponent) < _FLAT else exponent

    def in_words(self) -> str:
        size = self.objective.start_size
        if size is None:
            return "no layer starts small"
        start = f"std ≈ {size:.2g}"
        if self.exponent is None:
            return f"{start}; smaller starts could not be followed to the end of the first plateau"
        if self.exponent < 0:
            return f"{start}; a smaller one hardly lengthens the first plateau"
        law = f"std^−{self.exponent:.1f}" if self.exponent else "ln(1/std)"
        return f"{start}; the first plateau lasts as {law}. `start_for(steps)` tells what ends it sooner"

    def start_for(self, steps: int) -> float:
        """Search by secants, in the logarithms of the start and of the steps."""
        size = self.objective.start_size
        if size is None:
            raise TheoryError("No layer of this model starts small, so there is no start to scale. See `init_small_`.")
        trials, slope = [(1.0, self._own_steps)], max(self.exponent or 0.0, _FLAT)
        while len(trials) < _MOST_TRIALS and not _NEAR * steps <= trials[-1][1] <= steps:
            factor, length = trials[-1]
            change = min(max((length / (_AIM * steps)) ** (1 / slope), 1 / _LARGEST_CHANGE), _LARGEST_CHANGE)
            new = min(factor * change, _LARGEST_START / size)
            if new == factor:
                break
            trials.append((new, self._steps_from(new)))
            if 0 < trials[-1][1] / length < math.inf and (length - trials[-1][1]) * (new - factor) > 0:
                slope = max(math.log(length / trials[-1][1]) / math.log(new / factor), 1 / _LARGEST_CHANGE)
        in_time = [factor for factor, length in trials if length <= steps]
        if not in_time:
            shortest = min(length for _, length in trials)
            quickest = (
                f"The quickest that was tried takes {step_text(math.ceil(shortest))}. " if shortest < math.inf else ""
            )
            raise TheoryError(
                f"No start up to {size * max(trials)[0]:.2g} ends the first plateau by step {step_text(steps)}. "
                f"{quickest}Allow more steps, or raise `lr`."
            )
        return size * min(in_time)

    @functools.cached_property
    def _own_steps(self) -> float:
        return self.steps if self.steps < math.inf else self._steps_from(1.0)

    def _steps_from(self, factor: float) -> float:
        goal = Goal(
            escape_level=self.level,
            level=self.level,
            can_be_fitted=False,
            most_passes=_MOST_PASSES,
            accuracy=replace(PRECISE, resolves_seeds=False),
        )
        with self.objective.running():
            course = follow(self.objective, self.optimizer, self.objective.scaled_start(factor), goal)
        if course.stop == "interrupted":
            raise KeyboardInterrupt
        return float(passage(course.steps, course.loss, self.level))
