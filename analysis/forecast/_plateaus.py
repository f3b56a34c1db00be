"""What the network is like on each plateau, and what ends it."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from condensation.analysis.engine import Course, Network, Point
from condensation.analysis.geometry import angles_between, length, unit
from condensation.analysis.orientations import predict, stronger_order
from condensation.analysis.rank import rank_of_rows
from condensation.analysis.run import Setup, Stair, passage, squared_loss_on
from condensation.core import Array, CondensationError, Indices, Mask, Result

_DORMANT = 0.01  # all dormant neurons together add less than this part of the targets' size to the output


@dataclass(frozen=True, eq=False, repr=False)
class LossPlateau(Result):
    """A stretch of steps in which the loss hardly falls, and the drop that follows it."""

    start: int
    end: int
    level: float  #: the loss at its middle
    drop_step: int | None  #: at which the loss is halfway down to the next plateau; None if no drop follows
    drop_loss: float | None  #: the loss at that step

    def _answer(self) -> str:
        return f"The loss stays near {self.level:.3g} from step {self.start:,} to step {self.end:,}."


@dataclass(frozen=True, eq=False, repr=False)
class Plateau(LossPlateau):
    """A plateau of a two-layer network, and the neurons that end it."""

    rank: int  #: the hidden layer's ε-rank there
    active: Indices  #: the neurons that add to the output there; the others are dormant
    lines: Array  #: (k, D), on which the leading-order theory has a dormant neuron grow, for the residual there
    woken: Indices  #: the neurons that become active in the drop
    leader: int | None  #: the neuron that leads the drop
    direction: Array | None  #: (D,), in which its input weights move, from the middle of the plateau to its end
    angle: float | None  #: degrees from that direction to the nearest of ``lines``


# The field may hold a ``_PlateauLines``, which works the lines out at their first use. Those of a plateau with no drop
# are not printed, and on a kink they can cost more than all the rest of a forecast.
Plateau.lines = property(  # type: ignore[assignment]
    lambda plateau: getattr(vars(plateau)["lines"], "found", vars(plateau)["lines"]),
    lambda plateau, lines: vars(plateau).update(lines=lines),
)


def plateau_fields(course: Course, stair: Stair) -> dict[str, Any]:
    """Return the fields of a ``LossPlateau``."""
    drop = stair.drop_level
    return {
        "start": math.ceil(stair.start),
        "end": math.ceil(stair.end),
        "level": stair.level,
        "drop_step": None if drop is None else math.ceil(float(passage(course.steps, course.loss, drop))),
        "drop_loss": drop,
    }


def rank_at(network: Network, point: Point, eps: float) -> int:
    return rank_of_rows((network.rises(point.weights) + network.setup.offset).T, eps)


def last_stretch(course: Course, stair: Stair) -> tuple[Array, Array]:
    """Return the weights at the middle of a plateau, and at its end."""
    middle = point_near(course, (stair.start + stair.end) / 2)
    leaving = next((point for point in course.points if point.step >= stair.end), course.points[-1])
    before = middle if middle.step < leaving.step else point_near(course, stair.start)
    return before.weights, leaving.weights


def point_near(course: Course, step: float) -> Point:
    return min(course.points, key=lambda point: abs(point.step - step))


def describe_plateaus(
    network: Network, course: Course, stairs: list[Stair], eps: float, rng: np.random.Generator, *, with_lines: bool
) -> tuple[Plateau, ...]:
    middles = [point_near(course, (stair.start + stair.end) / 2) for stair in stairs]
    plateaus = []
    for stair, middle, after in zip(stairs, middles, [*middles[1:], course.points[-1]], strict=False):
        active = _active(network, middle)
        lines: Array | _PlateauLines = np.zeros((0, network.n_inputs))
        if with_lines:
            residual = network.residual(middle.weights) if active.any() else None
            lines = _PlateauLines(network.setup, residual, int(rng.integers(2**63)))
        plateau = Plateau(
            **plateau_fields(course, stair),
            rank=rank_at(network, middle, eps),
            active=np.flatnonzero(active),
            lines=cast(Array, lines),
            woken=np.zeros(0, dtype=np.intp),
            leader=None,
            direction=None,
            angle=None,
        )
        if stair.drop_level is not None:
            woken = _active(network, after) & ~active
            leader, direction = _leading_move(network, *last_stretch(course, stair), woken)
            angles = angles_between(direction[None], plateau.lines, signed=False)
            plateau = replace(
                plateau,
                woken=np.flatnonzero(woken),
                leader=leader,
                direction=direction,
                angle=float(angles.min()) if angles.size else None,
            )
        plateaus.append(plateau)
    return tuple(plateaus)


def _active(network: Network, point: Point) -> Mask:
    added = length(network.parts(point.weights)[1]) * length(network.rises(point.weights))
    return np.asarray(added > _DORMANT / network.width * np.linalg.norm(network.setup.misfit))


@dataclass(frozen=True, eq=False)
class _PlateauLines:
    """A prediction as at the start of training, with what is left to fit in the place of the targets."""

    setup: Setup
    residual: Array | None  # if any neuron is active
    seed: int

    @functools.cached_property
    @np.errstate(all="ignore")
    def found(self) -> Array:
        setup, rng = self.setup, np.random.default_rng(self.seed)
        problem = replace(setup, optimizer=setup.optimizer.in_the_limit(), init_std=None)
        try:
            if self.residual is None:
                return predict(problem, rng, with_race=False).lines
            problem = replace(problem, data_loss=squared_loss_on(setup.data, self.residual))
            lines = predict(problem, rng, with_race=False).lines
            # A fit leaves a trace of the order that it has used up, and the next drop comes from a higher one.
            stronger = stronger_order(problem, lines)
            return predict(stronger.setup, rng, with_race=False).lines if stronger else lines
        except CondensationError:  # the theory has no lines here, but the forecast of the loss stands
            return np.zeros((0, len(setup.coordinates)))


def _leading_move(network: Network, before: Array, after: Array, woken: Mask) -> tuple[int, Array]:
    moves = network.parts(after - before)[0]
    sizes = length(moves)
    # For smooth p = 1 all neurons wake at once, and one that counts as woken later is only a straggler.
    if woken.any() and (network.setup.order > 1 or network.setup.sharp_kink):
        sizes = sizes * woken
    leader = int(sizes.argmax())
    return leader, unit(moves[leader])
