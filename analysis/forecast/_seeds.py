"""Choose a typical start among random ones, and find how much the others differ from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.engine import ROUGH, Course, Goal, Network, follow
from condensation.analysis.run import FALL, passage
from condensation.core import Array, Interrupted, Result, SettingError, progress

_CANDIDATES_PER_RUN = 5
_RANGE = 0.1, 0.9
_WORK = 3  # times that of the typical run, after which another one counts as never reaching a level
_LEAST_PASSES = 10_000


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
    Ctrl-C raises ``Interrupted`` with the course of the start that was being followed.
    """
    if n_runs == 1:
        return [random_weights(network, rng)]
    starts, ends = [], []
    for _ in progress(_CANDIDATES_PER_RUN * (n_runs + 1) - 1, "drawing starts", "start"):
        starts.append(random_weights(network, rng))
        goal = goal_from(network, starts[-1], most_passes)
        level, accuracy = goal.escape_level, replace(ROUGH, resolves_seeds=False)
        course = follow(network, network.setup.optimizer, starts[-1], replace(goal, level=level, accuracy=accuracy))
        if course.stop == "interrupted":
            raise Interrupted(course)
        ends.append((float(passage(course.steps, course.loss, level)), course.loss[-1] / level if level else 0.0))
        if course.stop in ("work", "failed") and len(starts) == 1:
            return starts  # one run is all that there is time for
    order = sorted(range(len(starts)), key=ends.__getitem__)
    return [starts[k] for k in order[_CANDIDATES_PER_RUN - 1 :: _CANDIDATES_PER_RUN]]


def spread_of(
    network: Network, most_passes: float, typical: Course, others: Sequence[Array], levels: Sequence[float]
) -> Spread:
    """Follow the other starts down to the levels of the typical run's drops."""

    def passages(course: Course) -> Array:
        return passage(course.steps, course.loss, np.array([(1 - FALL) * course.loss[0], *levels]))

    most_passes = min(most_passes, max(_WORK * typical.n_passes, _LEAST_PASSES))
    found = [passages(typical)]
    for k in progress(len(others), "following other starts", "start"):
        goal = goal_from(network, others[k], most_passes)
        goal = replace(goal, level=min([goal.escape_level, *levels]), accuracy=ROUGH)
        course = follow(network, network.setup.optimizer, others[k], goal)
        if course.stop == "interrupted":
            raise KeyboardInterrupt
        found.append(passages(course))
    # Weibull's places make the expected part of all runs within the range just what it claims.
    never = np.finfo(float).max
    ranges = np.quantile(np.minimum(found, never), _RANGE, axis=0, method="weibull").T
    ranges = np.where(ranges > never * 1e-6, np.inf, ranges.round())
    return Spread(len(found), ranges[0], ranges[1:])
