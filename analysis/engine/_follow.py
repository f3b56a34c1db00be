"""Follow one run from its initial weights until there is a reason to stop."""

import array
import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from condensation.analysis.engine._flow import PRECISE, VANISHED, Accuracy, GradientFlow
from condensation.analysis.engine._lanczos import largest_curvature
from condensation.analysis.engine._motion import Motion
from condensation.analysis.engine._objective import Objective, Point
from condensation.analysis.run import FALL, Optimizer, Trajectory
from condensation.core import Array, Progress, SettingError

Stop: TypeAlias = Literal["steps", "level", "fitted", "settled", "stuck", "work", "failed", "interrupted"]

FITTED = 1e-4  # of the first loss
SETTLED = 0.05  # a loss that falls by less than this part while the steps double is in no drop
_NEARLY_UNSTABLE = 0.95  # of the curvature at which descent starts to oscillate
_GROWN = 10.0  # neurons that have grown so many times have woken, even if a constant would fit as well
_PASSES_WHEN_UNSTABLE = 5000  # that are spent on the flow from where the optimiser no longer follows it
_KEPT_FALL, _KEPT_TIME = 0.03, 0.04  # weights are kept once the loss or the step count has changed by this part
_CHECK_EVERY = 5  # kept points, between checks of the curvature


@dataclass(frozen=True, kw_only=True)
class Goal:
    """How far to follow a run, and how closely."""

    escape_level: float  # the loss at which the first plateau is over
    can_be_fitted: bool = True  # a loss near 0 is at its end, as an energy is not
    steps: int | None = None  # or else until no drop is in sight
    level: float = -math.inf  # stop once the loss is down to this
    most_passes: float = math.inf  # over the data
    accuracy: Accuracy = PRECISE
    most_points: float = math.inf  # whose weights are kept at one time
    measure: Callable[[Array], Mapping[str, Any]] | None = None  # makes a record of the weights as they change


@dataclass(frozen=True, eq=False, kw_only=True)
class Course(Trajectory):
    """A followed run. Its steps are all those at which the loss was computed."""

    points: list[Point]  # the weights at some of them
    stop: Stop
    last_drop: float  # the last step at which the loss was still falling quickly; 0 if it never did
    n_passes: int  # over the data
    n_stepped: int  # of the optimiser's own steps
    unstable_step: float | None  # from here on the rate is too large
    largest_stable_lr: float | None  # for the whole run, if the given rate is too large


def follow(objective: Objective, optimizer: Optimizer, initial: Array, goal: Goal) -> Course:
    """Take the optimiser's own steps where the weights change quickly, and integrate the flow between them.

    From where the rate is too large, only the flow is followed. The caller silences numpy's warnings of overflow.
    Ctrl-C returns what was reached.
    """
    with Progress("forecasting", "pass") as work:
        return _Walk(objective, optimizer, initial, goal, work).course()


class _Path:
    """Every loss of a run, and the weights wherever they have changed enough."""

    def __init__(self, start: Point) -> None:
        self.steps = array.array("d", [start.step])
        self.loss = array.array("d", [start.loss])
        self.points = [start]
        self.records: list[dict[str, Any]] = []

    def is_new(self, point: Point) -> bool:
        kept = self.points[-1]
        return abs(point.loss - kept.loss) > _KEPT_FALL * abs(kept.loss) or point.step > (1 + _KEPT_TIME) * kept.step

    def loss_at(self, step: float) -> float:
        return self.loss[bisect.bisect_right(self.steps, step) - 1]

    def up_to(self, index: int) -> "_Path":
        """Return a copy that ends at one of the kept points."""
        path = _Path(self.points[0])
        count = bisect.bisect_right(self.steps, self.points[index].step)
        path.steps, path.loss, path.points = self.steps[:count], self.loss[:count], self.points[: index + 1]
        path.records = [record for record in self.records if record["step"] <= path.steps[-1]]
        return path

    def thin(self) -> None:
        """Forget the weights that their neighbours stand in for best, but none whose curvature is unchecked."""
        steps, losses = np.array([point[:2] for point in self.points[:-_CHECK_EVERY]]).T
        way = np.cumsum(np.abs(np.diff(losses, prepend=0))) / (np.ptp(losses) or 1) + steps / steps[-1]
        del self.points[1 + int((way[2:] - way[:-2]).argmin())]


class _Unstable(Exception):
    """The rate is too large at ``step``, and was not at the kept point with the number ``last_stable``."""

    def __init__(self, step: float, last_stable: int) -> None:
        self.step, self.last_stable = step, last_stable


class _Stability:
    """Compare the loss's curvature with the most that an optimiser with a flow can take at its rate."""

    def __init__(self, objective: Objective, optimizer: Optimizer) -> None:
        assert optimizer.lr is not None
        self._objective = objective
        self._optimizer = optimizer
        self._limit = _NEARLY_UNSTABLE * optimizer.stable_product / optimizer.lr
        self.checked_step = -1.0
        self.most_curvature = self._limit  # that was met, once the rate is known to be too large

    def check(self, points: list[Point]) -> None:
        unchecked = [k for k, point in enumerate(points) if point.step > self.checked_step] or [len(points) - 1]
        self.checked_step = points[-1].step
        if self._curvature(points[-1]) >= self._limit:
            first = next(k for k in unchecked if self._curvature(points[k]) >= self._limit)
            raise _Unstable(points[first].step, max(first - 1, 0))

    def measure(self, points: list[Point]) -> None:
        self.checked_step = points[-1].step
        self.most_curvature = max(self.most_curvature, self._curvature(points[-1]))

    @property
    def largest_stable_lr(self) -> float:
        return _NEARLY_UNSTABLE * self._optimizer.stable_product / self.most_curvature

    def _curvature(self, point: Point) -> float:
        """Return the largest curvature, weight decay included."""
        times = self._objective.expansion(point.weights).times
        return largest_curvature(times, self._objective.size) + self._optimizer.decay


class _Horizon:
    """Tell when a run without a given number of steps has shown all that it will."""

    def __init__(self, objective: Objective, goal: Goal, flow: GradientFlow | None) -> None:
        self._objective = objective
        self._goal = goal
        self.last_drop: float | None = None
        # A plateau lasts as 1/|F|, and |F| falls about a hundredfold before the loss counts as fitted. For p ≥ 2 the
        # next neuron also starts smaller. Where every step costs work, the search is kept short.
        self.sight = 10.0  # times the step of the last drop
        if flow is not None and objective.is_smooth:
            self.sight = 100.0 if objective.wakes_together else 1000.0

    def look(self, now: Point, path: _Path) -> Stop | None:
        first = path.points[0]
        if self._goal.can_be_fitted and 0 <= now.loss <= FITTED * first.loss:
            return "fitted"
        largest, at_first = (self._objective.largest_input_weight(point.weights) for point in (now, first))
        has_grown = largest > _GROWN * at_first and now.loss <= first.loss - FALL * abs(first.loss)
        before = path.loss_at(now.step / 2)
        is_falling = self.last_drop is None or now.loss < before - SETTLED * abs(before)
        if is_falling and (now.loss <= self._goal.escape_level or has_grown):
            self.last_drop = now.step
        if self.last_drop is not None:
            return "settled" if now.step >= self.sight * self.last_drop else None
        return "stuck" if largest < VANISHED * at_first else None


class _Walk:
    """Record the points of a motion until the goal is reached."""

    def __init__(self, objective: Objective, optimizer: Optimizer, initial: Array, goal: Goal, work: Progress) -> None:
        start = Point(0.0, objective.loss(initial), initial)
        if not math.isfinite(start.loss):
            raise SettingError("The loss is not finite at the start. Use smaller weights, or standardise the data.")
        self._objective, self._goal, self._work = objective, goal, work
        self._motion = Motion(objective, optimizer, initial, goal.accuracy)
        self._stability = _Stability(objective, optimizer) if optimizer.has_flow else None
        self._horizon = _Horizon(objective, goal, self._motion.flow)
        self._path = _Path(start)
        self._first_pass = objective.n_passes
        self._n_stepped = 0
        self._unstable_step: float | None = None

    def course(self) -> Course:
        try:
            stop = self._walk()
        except KeyboardInterrupt:
            stop = "interrupted"
        path = self._path
        count = min(len(path.steps), len(path.loss))  # Ctrl-C may come between the two
        largest_stable_lr = None
        if self._stability is not None and self._unstable_step is not None:
            largest_stable_lr = self._stability.largest_stable_lr
        return Course(
            steps=np.array(path.steps[:count]),
            loss=np.array(path.loss[:count]),
            ending="interrupted" if stop == "interrupted" else "finished",
            records=path.records,
            points=path.points,
            stop=stop,
            last_drop=self._horizon.last_drop or 0.0,
            n_passes=self._n_passes,
            n_stepped=self._n_stepped,
            unstable_step=self._unstable_step,
            largest_stable_lr=largest_stable_lr,
        )

    @property
    def _n_passes(self) -> int:
        return self._objective.n_passes - self._first_pass

    def _walk(self) -> Stop:
        goal, start = self._goal, self._path.points[0]
        last_step = float(goal.steps or math.inf)
        self._measure(start)
        if self._motion.is_at_rest(start.weights):
            self._record(start._replace(step=goal.steps or 1), keeps_weights=True)
            return "stuck"
        try:
            if self._stability is not None:
                self._stability.check(self._path.points)
            return self._take(self._motion.points(start, last_step), goal.most_passes)
        except _Unstable as unstable:
            assert self._motion.flow is not None
            self._unstable_step = unstable.step
            self._path = self._path.up_to(unstable.last_stable)
            most_passes = min(goal.most_passes, self._n_passes + _PASSES_WHEN_UNSTABLE)
            return self._take(self._motion.flow.points(self._path.points[-1], last_step), most_passes)

    def _take(self, points: Iterable[Point], most_passes: float) -> Stop:
        for point in points:
            if not math.isfinite(point.loss):
                if self._stability is not None and self._unstable_step is None:
                    raise _Unstable(point.step, len(self._path.points) - 1)
                break
            stop = self._visit(point, most_passes)
            if stop is not None:
                return stop
        return "failed"

    def _visit(self, point: Point, most_passes: float) -> Stop | None:
        goal, path, horizon = self._goal, self._path, self._horizon
        rests_for_ever = point.step == math.inf
        if rests_for_ever:  # it is shown for as long as a drop would have been looked for
            point = point._replace(step=max(2 * path.steps[-1], horizon.sight * (horizon.last_drop or 0)))
        elif goal.steps is not None and point.step > goal.steps:  # after the flow, steps are off by a fraction
            point = point._replace(step=float(goal.steps))
        is_new, has_risen = path.is_new(point), point.loss > path.points[-1].loss
        stop = self._reached_goal(point, most_passes)
        if stop is None and goal.steps is None and is_new:
            stop = horizon.look(point, path)
        if stop is None and rests_for_ever:
            stop = "stuck" if horizon.last_drop is None else "settled"
        self._record(point, keeps_weights=is_new or stop is not None)
        if is_new or stop:
            self._watch_curvature(is_urgent=has_risen or stop is not None)
        return stop

    def _reached_goal(self, point: Point, most_passes: float) -> Stop | None:
        if point.loss <= self._goal.level:
            return "level"
        if self._goal.steps is not None and point.step >= float(self._goal.steps):
            return "steps"
        return "work" if self._n_passes > most_passes else None

    def _record(self, point: Point, *, keeps_weights: bool) -> None:
        self._path.steps.append(point.step)
        self._path.loss.append(point.loss)
        self._n_stepped += point.is_stepped
        self._work.count = self._n_passes
        if keeps_weights:
            self._measure(point)
            self._path.points.append(point)
            if len(self._path.points) > self._goal.most_points:
                self._path.thin()
            self._work.detail = f"step {point.step:.3g}, loss {point.loss:.3g}"

    def _measure(self, point: Point) -> None:
        if self._goal.measure is not None:
            self._path.records.append({"step": point.step, **self._goal.measure(point.weights)})

    def _watch_curvature(self, *, is_urgent: bool) -> None:
        stability, points = self._stability, self._path.points
        if stability is None or not (is_urgent or points[-_CHECK_EVERY:][0].step > stability.checked_step):
            return
        if self._unstable_step is None:
            stability.check(points)
        else:
            stability.measure(points)
