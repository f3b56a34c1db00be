"""What a check tells of the moment when its neurons were closest to the prediction, whatever its verdict."""

from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.geometry import LEAST_ANGLE
from condensation.analysis.orientations import Measurement, measure_orientations, neuron_directions, with_names
from condensation.analysis.run import ALIGNED, ROUGHLY_ALIGNED, Approach, NeuronPaths
from condensation.core import Array, Result, counted, percent
from condensation.verify.checks._claim import Verdict
from condensation.verify.checks._observed import observed_lines

_NOTICEABLE_CHANGE = 1e-3  # of the loss


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WhatHappened(Result):
    """The fields that checks of networks and of layers share. Angles are medians over the leading neurons.

    Those are the neurons at least a tenth as long as the longest, and where the theory is judged, the longest eight.
    """

    closest_angle: float  #: the least angle to the nearest predicted line over the run, in degrees
    closest_step: int
    closest_loss_ratio: float  #: the loss at that step, over the initial loss
    closest_lines: Measurement  #: the lines that the leading neurons formed at that step
    aligned_steps: tuple[int, int] | None  #: the first and last step of the stretch within 5° around it, if any
    observed: Measurement  #: the trained lines that the pictures show
    observed_step: int  #: the end of the initial stage; or the closest step, if inconclusive and that shows more
    _approach: Approach


def what_happened(approach: Approach, paths: NeuronPaths, loss: Array, verdict: Verdict) -> WhatHappened:
    observed, step = observed_lines(paths), int(paths.ended.max())
    found = what_happened_at(approach, observed, step, paths.setup.coordinates, loss)
    shows_more = len(approach.lines) and found.closest_lines.counts.sum() >= observed.counts.sum()
    if verdict == "inconclusive" and shows_more:
        return replace(found, observed=found.closest_lines, observed_step=approach.closest_step)
    return found


def what_happened_at(
    approach: Approach, observed: Measurement, step: int, coordinates: tuple[str, ...], loss: Array
) -> WhatHappened:
    w = approach.closest_weights if approach.steps else neuron_directions(observed)
    angle = float(np.clip(2 * approach.closest_angle, ALIGNED, ROUGHLY_ALIGNED))
    closest_lines = measure_orientations(np.where(approach.chosen(w)[:, None], w, 0.0), angle=angle)
    return WhatHappened(
        closest_angle=approach.closest_angle,
        closest_step=approach.closest_step,
        closest_loss_ratio=float(loss[approach.closest_step] / loss[0]) if loss[0] > 0 else 1.0,
        closest_lines=with_names(closest_lines, coordinates),
        aligned_steps=approach.aligned_steps,
        observed=with_names(observed, coordinates),
        observed_step=step,
        _approach=approach,
    )


def verdict_in_words(verdict: Verdict, reason: str, claim: str = "prediction") -> str:
    """Return the sentences that a printed check opens with."""
    meaning = {
        "confirmed": f"Confirmed: training did what the {claim} says.",
        "refuted": f"Refuted: training contradicts the {claim}.",
        "inconclusive": f"Inconclusive: this run neither confirms nor refutes the {claim}.",
    }
    return f"{meaning[verdict]} {reason}"


def agreement_in_words(check: WhatHappened, coverage: float) -> dict[str, str]:
    """Return the facts on how near the neurons came to the predicted lines, if there were any."""
    if not len(check._approach.lines):
        return {}
    return {
        "coverage": f"{percent(coverage)} of the neurons that grew lie on predicted lines",
        "closest": _closest_in_words(check),
    }


def _closest_in_words(check: WhatHappened) -> str:
    words = (
        f"{max(check.closest_angle, LEAST_ANGLE):.2g}° from the prediction at step {check.closest_step}, "
        f"{loss_in_words(check.closest_loss_ratio)}. "
        f"The largest neurons then formed {counted(check.closest_lines.n_lines, 'line')}."
    )
    if check.aligned_steps is None:
        return f"{words} They never came within {ALIGNED:g}°."
    first, last = check.aligned_steps
    until = "to the end of the run" if last == check._approach.steps[-1] else f"to step {last}"
    return f"{words} They were within {ALIGNED:g}° from step {first} {until}."


def loss_in_words(ratio: float) -> str:
    """Say how far the loss had come, given as a part of its first value."""
    if abs(ratio - 1) < _NOTICEABLE_CHANGE:
        return "before the loss began to fall"
    if ratio < 0:
        return "when the loss had become negative"
    return f"when the loss had {'fallen' if ratio < 1 else 'risen'} by {abs(ratio - 1):.1%}"


def angles_by_step(check: WhatHappened) -> tuple[list[int], list[float]]:
    """Return every step of a check's run, and the angle at each."""
    return check._approach.steps, check._approach.angles
