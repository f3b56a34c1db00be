"""The loss curve of a forecast, and its words, whatever is trained."""

import bisect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.engine import Course, Stop
from condensation.analysis.forecast._plateaus import LossPlateau
from condensation.analysis.forecast._words import step_text, why_stopped
from condensation.analysis.run import FALL, Optimizer, Stair, escape_step, find_stairs, thinned
from condensation.core import Array, Result, SettingError, check_count, counted

_SHOWN_AFTER_SETTLING = 3.0  # times the step of the last drop
_SPIKE = 2.0  # times the lowest loss so far
_OPEN_PASSES = 50_000  # over the data, in a run without a given number of steps
_MOST_PASSES = 10_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LossForecast(Result):
    """The fields that forecasts of two layers and of any model share."""

    optimizer: str
    lr: float
    eps: float
    steps: NDArray[Any]  #: (t,), whole numbers, unevenly spaced; floats if they pass the range of int64
    loss: Array  #: (t,), torch's own, without weight decay
    escape_step: int | None  #: at which the loss has fallen by 2%
    plateaus: tuple[LossPlateau, ...]
    unstable_step: int | None  #: from here on ``lr`` is too large for the forecast to hold
    stop: Stop
    reason: str  #: for stopping, in words
    n_stepped: int  #: steps that were taken one by one; the others were integrated as a flow
    notes: tuple[str, ...]
    _floor: float = 0.0  # falls are parts of the loss's height above this

    def _answer(self) -> str:
        if self.unstable_step == 0:
            return (
                "`lr` is too large from the first step, so training will oscillate or diverge, and this forecast does "
                "not hold. Lower `lr`, or pass `standardize=True` and `standardize_target=True` of `read_data`."
            )
        course = self._rise_in_words() or self._course_in_words()
        if self.unstable_step is None:
            return course
        return f"{course} Trust this only up to step {step_text(self.unstable_step)}, or lower `lr`."

    def _rise_in_words(self) -> str | None:
        """Describe a loss that undoes a fall, or more. All the other sentences speak of one that only falls."""
        height = self.loss - self._floor
        lowest = np.minimum.accumulate(height)
        rises = height - lowest
        is_large = (rises > FALL * height[0]) & ((height > _SPIKE * lowest) | (height > (1 - FALL) * height[0]))
        has_lost_its_fall = self.escape_step is not None and height[-1] > (1 - FALL) * height[0]
        if not (is_large.any() or has_lost_its_fall):
            return None
        peak = int(np.argmax(rises * is_large)) if is_large.any() else len(rises) - 1
        low = int(np.argmin(height[: peak + 1]))
        fall = f"fall to {self.loss[low]:.3g}, but then " if height[low] < (1 - FALL) * height[0] else ""
        end = "" if peak == len(rises) - 1 else f", and is {self.loss[-1]:.3g} at step {step_text(self.steps[-1])}"
        return (
            f"From {self.loss[0]:.3g} the loss will {fall}rise to {self.loss[peak]:.3g} at step "
            f"{step_text(self.steps[peak])}{end}. A lower `lr`, momentum or weight decay would keep it down."
        )

    def _course_in_words(self) -> str:
        end = f"{self.loss[-1]:.3g} at step {step_text(self.steps[-1])}"
        further = "Raise `steps`, or leave it out, to see whether it drops later."
        if self.escape_step is None:
            advice = further if self.stop == "steps" else "The notes below say why."
            return f"The loss will not have begun to fall, and is still {end}. {advice}"
        if self.plateaus and self.plateaus[0].drop_step is None and self.stop in ("steps", "stuck"):
            fall = f"The loss will first fall from {self.loss[0]:.3g}"
            if self.stop == "stuck":
                return f"{fall}, and then never leave its plateau at {self.loss[-1]:.3g}. The notes below say why."
            return f"{fall}, and then stay level: it is {end}. {further}"
        if not self.plateaus or self.plateaus[0].drop_step is None:
            start = f"{self.loss[0]:.3g} at step {step_text(self.escape_step)}"
            why = " This optimiser is followed no further." if self.stop == "level" else ""
            return f"The loss will start to fall from {start}, and reach {end}.{why}"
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

    def _facts(self) -> dict[str, Any]:
        escape = "not within these steps" if self.escape_step is None else f"at step {step_text(self.escape_step)}"
        return {
            "loss": f"from {self.loss[0]:.3g} to {self.loss[-1]:.3g} at step {step_text(self.steps[-1])}",
            "first falls 2%": escape,
        }

    def _table(self) -> dict[str, Any]:
        return {
            "plateau": range(1, len(self.plateaus) + 1),
            "steps": [f"{step_text(one.start)} to {step_text(one.end)}" for one in self.plateaus],
            "loss": [f"{one.level:.3g}" for one in self.plateaus],
            "drop at": [None if one.drop_step is None else step_text(one.drop_step) for one in self.plateaus],
        }


def read_steps(steps: float | None) -> tuple[int | None, int]:
    """Return the checked argument ``steps``, and the most passes over the data that may be spent on them."""
    whole: Any = int(steps) if isinstance(steps, float) and steps.is_integer() else steps
    check_count("steps", whole, most=1e300, optional=True)
    return whole, _OPEN_PASSES if steps is None else _MOST_PASSES


def require_rate(optimizer: Optimizer) -> None:
    if optimizer.lr is None:
        raise SettingError("A forecast needs the learning rate. Give `lr`, or pass your own optimiser as `optimizer`.")


def curve_fields(optimizer: Optimizer, whole: Course, floor: float = 0.0) -> dict[str, Any]:
    """Return the fields of a ``LossForecast`` that the course alone decides."""
    course = without_long_tail(whole)
    steps = np.unique(course.steps[thinned(course.steps, course.loss - floor)].round())
    return {
        "optimizer": optimizer.name,
        "lr": optimizer.lr,
        "steps": steps.astype(np.int64) if steps[-1] < 2**63 else steps,
        "loss": np.interp(steps, course.steps, course.loss),
        "escape_step": escape_step(course.steps, course.loss - floor),
        "unstable_step": None if course.unstable_step is None else round(course.unstable_step),
        "stop": course.stop,
        "reason": why_stopped(optimizer, whole),
        "n_stepped": course.n_stepped,
        "_floor": floor,
    }


def stairs_of(course: Course, floor: float = 0.0) -> list[Stair]:
    stairs = find_stairs(course.steps, course.loss - floor, stops_at_drop=course.stop == "level")
    return [
        one._replace(level=one.level + floor, drop_level=None if one.drop_level is None else one.drop_level + floor)
        for one in stairs
    ]


def without_long_tail(course: Course) -> Course:
    """Leave out most of the stretch that was searched in vain for another drop."""
    if course.stop != "settled":
        return course
    last_shown = _SHOWN_AFTER_SETTLING * course.last_drop
    points = course.points[: bisect.bisect_left(course.points, last_shown, key=lambda point: point.step) + 1]
    shown = course.steps <= points[-1].step
    is_unstable = course.unstable_step is not None and course.unstable_step <= points[-1].step
    return replace(
        course,
        steps=course.steps[shown],
        loss=course.loss[shown],
        points=points,
        unstable_step=course.unstable_step if is_unstable else None,
    )
