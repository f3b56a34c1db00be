"""Follow one run from its initial weights until there is a reason to stop."""

import array
import bisect
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from condensation.analysis.forecast._motion import VANISHED, Flow, Point, adam_steps, descent_steps
from condensation.analysis.forecast._network import Curvature, Network
from condensation.analysis.run import FALL
from condensation.core import Array, Progress, SettingError

Stop: TypeAlias = Literal["steps", "level", "fitted", "settled", "stuck", "work", "failed", "interrupted"]

FITTED = 1e-4  # of the first loss
SETTLED = 0.05  # a loss that falls by less than this part while the steps double is in no drop
NEARLY_UNSTABLE = 0.95  # of the curvature at which descent starts to oscillate
_LAST_STEP = 1e300
_FIRST_BURST = 60  # lags of the optimiser: its own steps at the start, and after the flow has given up
_BURST_GROWTH = 1.5
_GROWN = 10.0  # neurons that have grown so many times have woken, even if a constant would fit as well
_PASSES_WHEN_UNSTABLE = 5000  # that are spent on the flow from where the optimiser no longer follows it
_KEPT_FALL, _KEPT_TIME = 0.03, 0.04  # weights are kept once the loss or the step count has changed by this part
_CHECK_EVERY = 5  # kept points, between checks of the curvature


@dataclass(frozen=True, kw_only=True)
class Goal:
    """How far to follow a run."""

    steps: int | None = None  # or else until no drop is in sight
    level: float = -math.inf  # stop once the loss is down to this
    most_passes: float = math.inf  # over the data
    ends_first_plateau: bool = False  # that level does
    is_rough: bool = False  # times are needed only to about 1%


@dataclass(frozen=True, eq=False)
class Course:
    """A followed run."""

    steps: Array  # (t,), every one at which the loss was computed; not whole numbers on the flow
    loss: Array  # (t,)
    points: list[Point]  # the weights at some of them
    stop: Stop
    last_drop: float  # the last step at which the loss was still falling quickly; 0 if it never did
    n_passes: int  # over the data
    n_stepped: int  # of the optimiser's own steps
    unstable_step: float | None  # from here on the rate is too large
    largest_stable_lr: float | None  # for the whole run, if the given rate is too large


def follow(network: Network, initial: Array, goal: Goal) -> Course:
    """Take the optimiser's own steps where the weights change quickly, and integrate the flow between them.

    The caller silences numpy's warnings of overflow. Ctrl-C returns what was reached.
    """
    with Progress("forecasting", "pass") as work:
        follower = _Follower(network, initial, goal, work)
        try:
            follower.run()
        except KeyboardInterrupt:
            follower.stop = "interrupted"
    return follower.course()


def first_plateau_end(network: Network, initial: Array) -> float:
    """Return the loss at which the first plateau is over. Fitting a constant to the targets does not end it."""
    setup, y = network.setup, network.setup.data.y
    level = network.loss(initial)
    if setup.output_bias or setup.offset:
        shares = y.mean(axis=0)
        of_constant = y.var(axis=0).mean() if setup.loss == "mse" else -shares @ np.log(np.where(shares > 0, shares, 1))
        level = min(level, float(of_constant))
    return (1 - FALL) * level


class _Follower:
    def __init__(self, network: Network, initial: Array, goal: Goal, work: Progress) -> None:
        self._network, self._goal, self._work = network, goal, work
        self._flow = Flow(network, initial, rough=goal.is_rough, only_first_plateau=goal.ends_first_plateau)
        self._now = Point(0.0, network.loss(initial), initial)
        if not math.isfinite(self._now.loss):
            raise SettingError("The loss is not finite at the start. Use smaller weights, or standardise the data.")
        self._steps, self._loss = array.array("d", [0.0]), array.array("d", [self._now.loss])
        self._points = [self._now]
        self._n_checked = 0  # of the points, which are known to be stable
        self._last_step = float(goal.steps or _LAST_STEP)
        self._first_pass = network.n_passes
        self._last_pass = network.n_passes + goal.most_passes
        self._escape_level = first_plateau_end(network, initial)
        self._last_drop: float | None = None
        self._sight = self._choose_sight()
        self._n_stepped = 0
        self._unstable_step: float | None = None
        self._stable_curvature = 2 * (1 + network.momentum) / network.lr
        self._most_curvature = 0.0
        self.stop: Stop | None = None

    def _choose_sight(self) -> float:
        """A plateau lasts as 1/|F|, and |F| falls about a hundredfold before the loss counts as fitted.

        For p ≥ 2 the next neuron also starts smaller. Where every step costs work, the search is kept short.
        """
        if not self._flow.is_implicit:
            return 10.0
        return 100.0 if self._network.setup.order == 1 else 1000.0

    def run(self) -> None:
        network, last_step = self._network, self._last_step
        if not network.loss_and_gradient(self._now.weights)[1].any():
            self._take([self._now._replace(step=self._goal.steps or 1)])
            self.stop = "stuck"
        elif network.setup.adam:
            self._take(adam_steps(network, self._now), are_steps=True)
        else:
            self._check_stability()
        self._alternate()
        if self.stop is None:
            self._take(self._flow.points(self._now, last_step, only_slow=False))
            self.stop = self.stop or "failed"

    def _alternate(self) -> None:
        """Try the flow after each burst of steps. While it is of no use, the bursts grow."""
        burst = shortest_burst = math.ceil(_FIRST_BURST * self._flow.lag)
        steps = descent_steps(self._network, self._now)
        while self.stop is None and self._unstable_step is None:
            before = self._now
            self._take(itertools.islice(steps, burst), are_steps=True)
            stepped_to = self._now
            if self.stop is not None or self._unstable_step is not None:
                return
            self._take(self._flow.points(stepped_to, self._last_step, only_slow=True))
            if self._now is not stepped_to:  # or else the steps go on, with their momentum
                steps = descent_steps(self._network, self._now)
            elif np.array_equal(before.weights, stepped_to.weights):  # neither way moves the weights
                self._take([stepped_to._replace(step=self._last_step)])
            burst = shortest_burst if self._now.step - stepped_to.step > burst else math.ceil(_BURST_GROWTH * burst)

    def _take(self, points: Iterable[Point], *, are_steps: bool = False) -> None:
        """Record points until they run out, the run is over, or the rate proves too large."""
        for point in points:
            if not math.isfinite(point.loss):
                if self._unstable_step is None and not self._network.setup.adam:
                    self._go_back(len(self._points) - 1, point.step)
                else:
                    self.stop = "failed"
                return
            if point.step > self._last_step:  # after the flow, the optimiser's steps are off by a fraction
                point = point._replace(step=self._last_step)
            is_for_ever = point.step == _LAST_STEP
            if is_for_ever:
                point = point._replace(step=max(2 * self._now.step, self._sight * (self._last_drop or 0)))
            self._now = point
            self._steps.append(point.step)
            self._loss.append(point.loss)
            self._n_stepped += are_steps
            kept = self._points[-1]
            is_new = abs(point.loss - kept.loss) > _KEPT_FALL * kept.loss or point.step > (1 + _KEPT_TIME) * kept.step
            stop = self._reached_goal() or (self._has_no_future() if is_new else None)
            if is_for_ever and stop is None:
                stop = "stuck" if self._last_drop is None else "settled"
            if is_new or stop:
                self._points.append(point)
                self._work.detail = f"step {point.step:.3g}, loss {point.loss:.3g}"
                is_due = stop or point.loss > kept.loss or len(self._points) >= self._n_checked + _CHECK_EVERY
                if is_due and not self._check_stability():
                    return
            self._work.count = self._network.n_passes - self._first_pass
            if stop:
                self.stop = stop
                return

    def _reached_goal(self) -> Stop | None:
        if self._now.loss <= self._goal.level:
            return "level"
        if self._goal.steps is not None and self._now.step >= self._last_step:
            return "steps"
        return "work" if self._network.n_passes > self._last_pass else None

    def _has_no_future(self) -> Stop | None:
        now = self._now
        if self._goal.steps is not None:
            return None
        if now.loss <= FITTED * self._loss[0]:
            return "fitted"
        largest, at_first = (np.abs(self._network.parts(point.weights)[0]).max() for point in (now, self._points[0]))
        has_grown = largest > _GROWN * at_first and now.loss <= (1 - FALL) * self._loss[0]
        if now.loss <= self._escape_level or has_grown:
            halfway = self._loss[bisect.bisect_right(self._steps, now.step / 2) - 1]
            if self._last_drop is None or now.loss < (1 - SETTLED) * halfway:
                self._last_drop = now.step
        if self._last_drop is not None:
            return "settled" if now.step >= self._sight * self._last_drop else None
        return "stuck" if largest < VANISHED * at_first else None

    def _check_stability(self) -> bool:
        """Return False after going back to the last point at which the rate was not too large."""
        unchecked, self._n_checked = range(self._n_checked, len(self._points)), len(self._points)
        if self._network.setup.adam:
            return True
        curvature = self._curvature(self._points[-1])
        if self._unstable_step is not None:
            self._most_curvature = max(self._most_curvature, curvature)
        if self._unstable_step is not None or curvature < NEARLY_UNSTABLE * self._stable_curvature:
            return True
        limit = NEARLY_UNSTABLE * self._stable_curvature
        first = next(k for k in unchecked if self._curvature(self._points[k]) >= limit)
        self._go_back(max(first - 1, 0), self._points[first].step)
        return False

    def _curvature(self, point: Point) -> float:
        """Return the loss's largest curvature, or 0 if it is certain to be harmless."""
        curvature = Curvature(self._network, point.weights)
        bound = curvature.bound()
        if bound < max(NEARLY_UNSTABLE * self._stable_curvature, self._most_curvature):
            return 0.0
        return curvature.largest() if bound < 1e100 else math.inf

    def _go_back(self, index: int, unstable_step: float) -> None:
        self._unstable_step = unstable_step
        self._most_curvature = NEARLY_UNSTABLE * self._stable_curvature
        self._last_pass = min(self._last_pass, self._network.n_passes + _PASSES_WHEN_UNSTABLE)
        del self._points[index + 1 :]
        self._now, self._n_checked = self._points[index], index + 1
        count = bisect.bisect_right(self._steps, self._now.step)
        del self._steps[count:], self._loss[count:]

    def course(self) -> Course:
        assert self.stop is not None
        count = min(len(self._steps), len(self._loss))  # Ctrl-C may come between the two
        largest_stable_lr = None
        if self._unstable_step is not None:
            largest_stable_lr = NEARLY_UNSTABLE * self._network.lr * self._stable_curvature / self._most_curvature
        return Course(
            steps=np.array(self._steps[:count]),
            loss=np.array(self._loss[:count]),
            points=self._points,
            stop=self.stop,
            last_drop=self._last_drop or 0.0,
            n_passes=self._network.n_passes - self._first_pass,
            n_stepped=self._n_stepped,
            unstable_step=self._unstable_step,
            largest_stable_lr=largest_stable_lr,
        )
