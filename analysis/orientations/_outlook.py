"""What a start of a given size does to a prediction: where the lines move, and how close neurons come to them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.data import input_matrix, largest_inputs, rows_of_data
from condensation.analysis.engine import Moment, rehearse
from condensation.analysis.geometry import length
from condensation.analysis.run import (
    ALIGNED,
    FIXED_RATE_STEPS,
    ORDINARY_INIT_STD,
    STAGE_TOLERANCE,
    Approach,
    DataLoss,
    Setup,
    fits_mean_early,
    is_one_sided,
    long_neurons,
    median_angle,
)
from condensation.core import Array

_LEAST_ORDINARY_START = 1e-6  # who starts lower studies the limit, and has set the rate and eps to match
_MOST_ENTRIES, _FEWEST_ROWS = 100_000, 256  # of the inputs in a rehearsal
_AS_GOOD_AS_ON = 0.1  # degrees; a rehearsal stops here
_ENOUGH_GROWTH = 30.0  # for neurons to have a direction
_DOUBTFUL_ANGLE = 0.8 * ALIGNED  # a rehearsal is one random draw, so the real run may come a little less close
_FEW_NEURONS = 32  # of a rehearsal that the user did not ask for
_FEW_STEPS = 30  # fewer do not average out the first steps, or the batches


@dataclass(frozen=True)
class Outlook:
    angle: float  # the least median angle to the lines, in degrees
    doubt: str | None  # why the user's run will not show the lines, if it will not
    assumption: str | None  # what was taken for a setting that the user left open


def on_fewer_rows(setup: Setup) -> Setup:
    """Return the setup on so few rows that a rehearsal takes seconds at most. A small one stays as it is."""
    data = setup.data
    rows = max(_FEWEST_ROWS, _MOST_ENTRIES // len(setup.coordinates))
    if len(data.x) <= 2 * rows:
        return setup
    chosen = np.random.default_rng(0).choice(len(data.x), rows, replace=False)
    if not setup.loss.is_squared:  # no class may go missing, or no constant would be best
        weighted = data.y if data.sample_weight is None else data.y * data.sample_weight[:, None]
        chosen = np.union1d(chosen, weighted.argmax(axis=0))
    return replace(setup, data_loss=DataLoss(setup.loss, rows_of_data(data, chosen)))


def unfitted_mean(setup: Setup, rng: np.random.Generator) -> Array:
    """Return the mean residual that the neurons feel through the initial stage, weighted by their pace at the time."""
    total, weights = np.zeros(setup.data.y.shape[1]), 0.0
    before: Moment | None = None
    first_size = 0.0
    for now in rehearse(on_fewer_rows(setup), rng):
        size = float(length(now.w.ravel()))
        first_size = first_size or size
        if before is not None:
            # dw/dt is a·∇F, which goes as |a|·|w|^(p−1). Earlier weights are scaled down so that none overflows.
            growth = size / float(length(before.w.ravel()))
            fading = growth ** (1 - setup.order)
            weight = (now.step - before.step) * float(length(before.a.ravel()) + length(now.a.ravel()))
            total = fading * total + weight * (before.mean_residual + now.mean_residual) / 2
            weights = fading * weights + weight
        if now.error > STAGE_TOLERANCE and size > _ENOUGH_GROWTH * first_size:
            break
        before = now
    return total / weights if weights else total


def outlook(setup: Setup, lines: Array, left_out: tuple[int, ...], rng: np.random.Generator) -> Outlook:
    """Rehearse the run from ``setup.init_std``, and say how close its neurons come to these lines."""
    rehearsed, assumption = _with_usual_settings(setup)
    approach = Approach(lines, left_out)
    moments: list[Moment] = []
    for moment in rehearse(rehearsed, rng):
        moments.append(moment)
        approach.observe(len(moments) - 1, moment.w, 1.0)
        if approach.closest_angle < _AS_GOOD_AS_ON:
            break
    if not moments:
        return Outlook(90.0, "The output is not finite at this `init_std`. Start smaller.", assumption)
    angle = max(approach.closest_angle, _AS_GOOD_AS_ON)
    aligned = approach.aligned_steps
    doubt = None
    if aligned is None or angle > _DOUBTFUL_ANGLE:
        cause = _cause(rehearsed, moments[0], moments[approach.closest_step], moments[-1])
        doubt = f"From this start, neurons will come no closer to these lines than about {angle:.0f}°. {cause}"
    elif rehearsed.lr and (steps := moments[aligned[0]].step) > FIXED_RATE_STEPS:
        cause = _eps_cause(setup) if eps_stalls(rehearsed) else "Raise `lr` or `init_std` to see them sooner."
        doubt = f"Neurons will need about {steps:.0g} steps to reach these lines. {cause}"
    return Outlook(angle, doubt, assumption)


def coupled_doubt(setup: Setup, lines: Array, left_out: tuple[int, ...], rng: np.random.Generator) -> str:
    """Say how far from these lines a rehearsal from small weights ends the initial stage."""
    start = ORDINARY_INIT_STD / (float(largest_inputs(setup.data).max()) or 1.0)
    optimizer = setup.optimizer.in_the_limit()
    optimizer = optimizer if optimizer.has_flow else optimizer.with_tiny_eps().at_rate(start)
    w = np.zeros_like(lines)
    for moment in rehearse(replace(setup, optimizer=optimizer, init_std=start, width=setup.width or _FEW_NEURONS), rng):
        w = moment.w
        if moment.error > STAGE_TOLERANCE:
            break
    first, typical = (
        max(median_angle(rows, lines, left_out, long_neurons), _AS_GOOD_AS_ON) for rows in (w[[length(w).argmax()]], w)
    )
    return (
        f"In one rehearsal from small weights, the longest neuron ended {first:.2g}° from these lines, and the long "
        f"ones typically {typical:.2g}°."
    )


def _with_usual_settings(setup: Setup) -> tuple[Setup, str | None]:
    assert setup.init_std is not None
    optimizer = setup.optimizer
    if optimizer.has_flow:
        is_noisy = setup.lr is None and setup.has_minibatches
        return (
            setup,
            "That angle is for small steps. Give `lr` to have the batches' jitter counted." if is_noisy else None,
        )
    if setup.lr is None and setup.init_std < _LEAST_ORDINARY_START:
        return replace(setup, optimizer=optimizer.with_tiny_eps().at_rate(setup.init_std)), None
    if setup.lr:
        return setup, None
    assumption = (
        f"That angle is for {optimizer.title}'s usual rate of {optimizer.usual_lr:g}. Give `lr` if yours differs."
    )
    return replace(setup, optimizer=optimizer.at_rate(optimizer.usual_lr)), assumption


def _eps_cause(setup: Setup) -> str:
    return (
        f"The first gradients are far below {setup.optimizer.title}'s `eps`, so it acts as slow gradient descent. "
        "Lower `adam_eps`, or start larger."
    )


def eps_stalls(setup: Setup) -> bool:
    """Tell whether the optimiser's first steps are cut to a tenth or less by its eps."""
    assert setup.init_std is not None
    typical_input = float(np.sqrt(np.mean(input_matrix(setup.data.x, bias=setup.bias) ** 2))) or 1.0
    preactivation = setup.init_std * typical_input * math.sqrt(len(setup.coordinates))
    gradient = setup.size * float(np.abs(setup.residual).mean()) * min(preactivation, 1.0) ** setup.order
    return not setup.offset and gradient < setup.optimizer.eps


def _cause(setup: Setup, first: Moment, closest: Moment, last: Moment) -> str:
    """Name the likeliest reason why the rehearsed neurons did not align, with a remedy."""
    if first.error > STAGE_TOLERANCE:
        return "The weights are too large for the theory from the first step. Lower `init_std`."
    if setup.optimizer.decay and length(last.w).max() < length(first.w).max():
        return "Weight decay shrinks the neurons faster than they grow. Lower `weight_decay`." + setup.loss.scale_remark
    if eps_stalls(setup):
        return _eps_cause(setup)
    if setup.optimizer.has_flow and setup.order > 1 and not is_one_sided(setup):
        return (
            "Under gradient descent with this activation, a few neurons run ahead and end the initial stage before "
            "the rest have turned. Only those few will lie on the lines. Adam moves all neurons alike."
        )
    if setup.lr and last.step < _FEW_STEPS:
        return (
            f"At this rate the theory is far off by step {max(last.step, 1):.0f}. Lower `lr`, and `init_std` with it."
        )
    if fits_mean_early(setup) and setup.has_constant:
        return "The targets' mean is fitted before they have turned, which moves the lines. Lower `init_std` and `lr`."
    growth = length(closest.w).max() / length(first.w).max()
    has_long_steps = setup.lr and (setup.has_minibatches or not setup.optimizer.has_flow)
    remedy = "Lower `init_std` and `lr`." if has_long_steps else "Lower `init_std`."
    return f"They are closest when they have grown {growth:.3g}-fold, which is too little for these lines. {remedy}"
