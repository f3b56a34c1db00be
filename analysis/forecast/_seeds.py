"""Choose a typical start among random ones, and find how much the others differ from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.engine import (
    ROUGH,
    Course,
    Goal,
    Network,
    follow,
    largest_curvature,
    losses_together,
    n_together,
)
from condensation.analysis.run import FALL, GRADIENT_DESCENT, Trajectory, passage
from condensation.core import Array, Interrupted, Result, SettingError, progress

_CANDIDATES_PER_RUN = 5
_RANGE = 0.1, 0.9
_WORK = 3  # times that of the typical run, after which another one counts as never reaching a level
_LEAST_PASSES = 10_000
_STEPS_ACROSS = 100  # a first plateau, where only its length is compared between starts
_LATEST = 10  # times the steps of one run, for which the others step together
_GAIN_TOGETHER = 3  # about how many times less a step then costs, at best


@dataclass(frozen=True, eq=False, repr=False)
class Spread(Result):
    """Ranges that hold 80% of the runs from random starts.

    An end is infinite if a tenth of them do not get there within ``steps``, or with three times the typical run's work.
    """

    n_runs: int
    escape_step: Array  #: (2,), low and high
    drop_steps: Array  #: (j, 2), for each plateau with a drop: the step at which the loss passes its ``drop_loss``

    def _answer(self) -> str:
        return "In 80% of runs from random starts, the loss first falls, and then drops, between the steps below."


def random_weights(network: Network, rng: np.random.Generator) -> Array:
    assert network.setup.init_std is not None
    return np.asarray(rng.normal(0, network.setup.init_std, network.size))


def goal_from(network: Network, initial: Array, most_passes: float) -> Goal:
    """Return the goal of following the setup's steps. Fitting a constant does not end the first plateau."""
    setup, level = network.setup, network.loss(initial)
    if level < 0:
        raise SettingError(
            f"A forecast measures falls as parts of the loss, but {setup.loss.title} starts below 0. Add a constant "
            "to it, so that it cannot be negative."
        )
    if setup.has_constant:
        level = min(level, setup.data_loss.constant_fit.loss)
    return Goal(escape_level=(1 - FALL) * level, steps=setup.steps, most_passes=most_passes)


def representative_starts(network: Network, most_passes: float, n_runs: int, rng: np.random.Generator) -> list[Array]:
    """Return starts at evenly spaced quantiles of the first plateau's length, shortest first.

    One lucky neuron decides that length, and the first plateau is cheap to follow, so more are drawn than are kept.
    Ctrl-C raises ``Interrupted`` with the course of the first start.
    """
    if n_runs == 1:
        return [random_weights(network, rng)]
    starts = [random_weights(network, rng) for _ in range(_CANDIDATES_PER_RUN * (n_runs + 1) - 1)]
    goals = [goal_from(network, start, most_passes) for start in starts]
    goals = [replace(goal, level=goal.escape_level, accuracy=replace(ROUGH, resolves_seeds=False)) for goal in goals]
    first = follow(network, network.setup.optimizer, starts[0], goals[0])
    if first.stop == "interrupted":
        raise Interrupted(first)
    if first.stop in ("work", "failed"):
        return starts[:1]  # one run is all that there is time for
    try:
        runs = _in_long_steps(network, first, starts, goals) or _other_runs(network, first, starts, goals)
    except KeyboardInterrupt:
        raise Interrupted(replace(first, stop="interrupted")) from None
    ends = [
        (float(passage(run.steps, run.loss, goal.level)), run.loss[-1] / (goal.level or 1.0))
        for run, goal in zip(runs, goals, strict=True)
    ]
    order = sorted(range(len(starts)), key=ends.__getitem__)
    return [starts[k] for k in order[_CANDIDATES_PER_RUN - 1 :: _CANDIDATES_PER_RUN]]


def _in_long_steps(
    network: Network, first: Course, starts: Sequence[Array], goals: Sequence[Goal]
) -> list[Trajectory] | None:
    """Descend at a rate that crosses the plateau in few steps, if that is stable. The starts keep their order."""
    optimizer = network.setup.optimizer
    if not optimizer.has_flow or first.stop != "level" or first.unstable_step is not None:
        return None
    assert optimizer.lr is not None
    time = first.steps[-1] * optimizer.lr * optimizer.speed
    curvature = largest_curvature(network.expansion(first.points[-1].weights).times, network.size) + optimizer.decay
    n_steps = max(_STEPS_ACROSS, time * curvature)
    if n_steps > first.n_passes:
        return None
    plain = replace(GRADIENT_DESCENT, settings={**GRADIENT_DESCENT.settings, "weight_decay": optimizer.decay})
    levels = np.array([goal.level for goal in goals])
    found = losses_together(network, plain.at_rate(time / n_steps), np.array(starts), levels, int(_LATEST * n_steps))
    if np.mean([losses[-1] > level for losses, level in zip(found, levels, strict=True)]) > _RANGE[0] / 2:
        return None  # too many are late, so the order of those matters too
    return [Trajectory(np.arange(len(losses)), losses) for losses in found]


def _other_runs(network: Network, known: Course, starts: Sequence[Array], goals: Sequence[Goal]) -> list[Trajectory]:
    """Follow each start to its goal's level. If the known run mostly took single steps, they take those together."""
    optimizer, most_steps = network.setup.optimizer, network.setup.steps or math.inf
    needed = min(float(passage(known.steps, known.loss, goals[0].level)), known.steps[-1])
    gain = min(_GAIN_TOGETHER, n_together(network))
    is_stepped = np.searchsorted(known.steps, needed) > needed / gain and known.unstable_step is None
    runs: list[Trajectory | None] = [None] * len(starts)
    if is_stepped and not optimizer.takes_matrices:
        levels, n_steps = np.array([goal.level for goal in goals]), int(min(_LATEST * needed, most_steps))
        for k, losses in enumerate(losses_together(network, optimizer, np.array(starts), levels, n_steps)):
            if losses[-1] <= levels[k] or len(losses) > most_steps:
                runs[k] = Trajectory(np.arange(len(losses)), losses)
    numbers = progress(len(starts), "following other starts", "start")
    return [runs[k] or _followed(network, starts[k], goals[k]) for k in numbers]


def _followed(network: Network, start: Array, goal: Goal) -> Course:
    course = follow(network, network.setup.optimizer, start, goal)
    if course.stop == "interrupted":
        raise KeyboardInterrupt
    return course


def spread_of(
    network: Network, most_passes: float, typical: Course, others: Sequence[Array], levels: Sequence[float]
) -> Spread:
    """Follow the other starts down to the levels of the typical run's drops."""
    most_passes = min(most_passes, max(_WORK * typical.n_passes, _LEAST_PASSES))
    goals = [goal_from(network, start, most_passes) for start in others]
    goals = [replace(goal, level=min([goal.escape_level, *levels]), accuracy=ROUGH) for goal in goals]
    found = [
        passage(run.steps, run.loss, np.array([(1 - FALL) * run.loss[0], *levels]))
        for run in (typical, *_other_runs(network, typical, others, goals))
    ]
    # Weibull's places make the expected part of all runs within the range just what it claims.
    never = np.finfo(float).max
    ranges = np.quantile(np.minimum(found, never), _RANGE, axis=0, method="weibull").T
    ranges = np.where(ranges > never * 1e-6, np.inf, ranges.round())
    return Spread(len(found), ranges[0], ranges[1:])
