"""Say why a forecast stopped, and where a real run will not follow it."""

import numpy as np

from condensation.analysis.engine import FITTED, SETTLED, Course, Network, Objective
from condensation.analysis.forecast._plateaus import point_near
from condensation.analysis.run import Optimizer, Stair
from condensation.core import Array, Doubt

_LONGEST_REAL_RUN = 1e8  # steps: hours even for the smallest network
_SINGLE = float(np.finfo(np.float32).eps)
_FEWEST_ROUNDINGS = 2.0  # by which a step must change a weight, for rounding not to decide its speed
_REMEDY_FOR_FLOAT32 = "Train in float64, or start from larger weights."
_SPOILT = 0.1  # the error from which float32 no longer holds the activation's rise


def step_text(step: float) -> str:
    """Return '12,345', or '1.23e+09' for a count too long to read."""
    if step == np.inf:
        return "never"
    return f"{step:,.0f}" if step < 1e7 else f"{step:.3g}"


def range_text(pair: Array) -> str:
    return f"from {step_text(pair[0])}" if pair[1] == np.inf else " to ".join(map(step_text, pair))


def why_stopped(optimizer: Optimizer, course: Course) -> str:
    last = step_text(course.steps[-1])
    if course.stop == "work" and course.unstable_step is not None:
        return f"The forecast stops at step {last}, as `lr` is too large well before that."
    if course.stop == "stuck":
        cause = "the weights only shrink, or come to rest within the precision of float64"
        if optimizer.decay:
            cause += "; lower `weight_decay`, or start larger"
        return f"The loss never leaves its first plateau: {cause}."
    return {
        "steps": f"The forecast covers the {last} steps that were asked for.",
        "level": f"{optimizer.title} has no flow, so the forecast takes its real steps, and stops at the end of the "
        "first plateau. Only training can tell the rest: `staircase` or a `Monitor` records it.",
        "fitted": f"The forecast stops at step {last}, where the loss is down to {FITTED:g} of its first value.",
        "settled": f"No further drop is in sight: from step {step_text(course.last_drop)} to step "
        f"{last}, no doubling of the steps lowers the loss by {SETTLED:.0%}. Give `steps` to look further.",
        "work": f"The forecast stops at step {last}, after {course.n_passes:,} passes over the data, and the loss may "
        "fall further. Give `steps` to set how far it goes.",
        "failed": f"The forecast stops at step {last}, after which the weights cannot be followed.",
        "interrupted": f"The forecast was interrupted at step {last}.",
    }[course.stop]


def course_notes(optimizer: Optimizer, course: Course, stairs: list[Stair]) -> list[str]:
    """Return as doubts the reasons for which a real run would part from the forecast, or never get as far."""
    doubts = []
    if course.unstable_step is not None:
        doubts.append(
            f"From step {step_text(course.unstable_step)} on, `lr` is too large for the forecast to hold: the loss "
            "curves so sharply that descent oscillates or diverges. After that step it shows what a smaller rate would "
            f"do in proportionally more steps. Up to step {step_text(course.steps[-1])} of this curve, a rate below "
            f"{course.largest_stable_lr:.2g} is stable."
        )
    ending = stairs[:-1] if course.stop in ("settled", "stuck") else stairs  # the last one has no known end
    too_long = next((stair for stair in ending if stair.end - stair.start > _LONGEST_REAL_RUN), None)
    if too_long is not None:
        remedy = "Start from larger weights, or use Adam" if too_long is stairs[0] else "Expect training to end on it"
        doubts.append(
            f"The plateau at a loss of {too_long.level:.3g} would outlast any real run: it is at least "
            f"{step_text(too_long.end - too_long.start)} steps long. {remedy}."
        )
    if optimizer.eps and course.stop == "work":
        doubts.append(
            f"{optimizer.title} hardly moves while the gradients are far below its eps of {optimizer.eps:g}. "
            "Lower `adam_eps`, or start from larger weights."
        )
    notes: list[str] = [*map(Doubt, doubts)]
    if not stairs and course.stop != "interrupted" and course.unstable_step is None:
        notes.append("The loss has no plateau here. Plateaus come from small initial weights.")
    return notes


def training_in_words(optimizer: Optimizer) -> str:
    settings = {"lr": optimizer.lr, "momentum": optimizer.momentum, "weight decay": optimizer.decay}
    return ", ".join(f"{name} {value:g}" for name, value in settings.items() if value)


def lost_digits_doubt(network: Network, initial: Array) -> str | None:
    """Say whether the same run in float32 would be driven by rounding."""
    z = network.parts(initial)[0] @ network.x.T
    exact = network.act.rise_and_slope(z)[0]
    rounded = network.act.by_formula(z.astype(np.float32))[0]
    if not np.linalg.norm(rounded - exact) > _SPOILT * np.linalg.norm(exact):
        return None
    cause = "the activation loses its digits at such small weights"
    return f"In float32 this forecast does not hold: {cause}. {_REMEDY_FOR_FLOAT32}"


def stall_doubt(objective: Objective, optimizer: Optimizer, course: Course, stairs: list[Stair]) -> str | None:
    """Say whether the same run in float32 would stall."""
    if not optimizer.has_flow:
        return None
    assert optimizer.lr is not None
    for stair in stairs:
        if stair.drop_level is None:
            continue
        weights = point_near(course, stair.start + (stair.end - stair.start) / 4).weights
        move = optimizer.lr * optimizer.speed * (objective.loss_and_gradient(weights)[1] + optimizer.decay * weights)
        if not (objective.sizes(move) > _FEWEST_ROUNDINGS * _SINGLE * objective.sizes(weights)).any():
            return (
                f"In float32 the plateau at a loss of {stair.level:.3g} may never end: a step changes the weights by "
                f"no more than their rounding. {_REMEDY_FOR_FLOAT32}"
            )
    return None
