"""Choose the protocol and the settings of a check from the problem."""

import math
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.orientations import ADAM_STEPS, KINK_STEPS, RATE, Prediction, Problem
from condensation.core import TheoryError
from condensation.multiplicity import Activation
from condensation.verify.checks._stage import Stage, initial_stage
from condensation.verify.training import check_size

PROTOCOLS = ("auto", "plain", "clock", "flow")
_LEAST_GROWTH, _MOST_GROWTH = 1e7, 1e80
_FIXED_RATE_STEPS = 20_000


@dataclass(frozen=True, eq=False)
class Plan:
    protocol: str
    width: int
    n_networks: int
    init_std: float
    lr: float | None
    steps: int | None  # as given
    most_steps: int
    goal: float  # |w| at which a neuron has grown enough
    gap: float  # the smallest among the lines
    stage: Stage


def make_plan(
    act: Activation,
    problem: Problem,
    own: Prediction,
    protocol: str,
    n_networks: int | None,
    lr: float | None,
    steps: int | None,
) -> Plan:
    if protocol == "clock" and problem.offset:
        raise TheoryError(
            "σ(0) ≠ 0 couples the neurons, so they cannot run on clocks of their own. Use protocol 'auto'."
        )
    if problem.adam and protocol not in ("auto", "plain"):
        raise TheoryError(f"Protocol {protocol!r} is a form of gradient descent. With Adam, use 'auto'.")
    protocol = _sound_protocol(problem, own, lr) if protocol == "auto" else protocol
    # For p ≥ 2 under a shared clock one neuron of each network escapes, so many small networks are pooled.
    pooled = protocol != "clock" and (problem.order > 1 or problem.sharp_kink) and not problem.adam
    width = problem.width or (4 if pooled else 64)
    n_networks = n_networks or (64 if pooled else max(1, 256 // width))
    check_size(width, n_networks, max(problem.data.x.shape), "n_networks")
    problem = replace(problem, width=width)
    stage = initial_stage(act, problem, own, width)
    spread = math.sqrt(len(problem.coordinates))

    if problem.adam:
        goal = stage.quiet / spread / 10  # Adam's steps outgrow its rate while the gradients rise
        std = problem.init_std or lr or max(goal / _LEAST_GROWTH, stage.floor)
        most = steps or (_FIXED_RATE_STEPS if lr else ADAM_STEPS)
        return Plan(protocol, width, n_networks, std, lr, steps, most, goal, 1.0, stage)

    gap = float(own.gaps.min(initial=1.0))
    growth = max(_LEAST_GROWTH, math.exp(min(15 / max(gap, 1e-9), math.log(_MOST_GROWTH))))
    if protocol == "plain" and problem.fits_mean:  # the step that fits the mean also stretches the weights
        stretch = length(problem.mean) * problem.size * length(stage.axes.ravel())
        growth *= 1 + float(stretch) / problem.stiffness(width)
    init_std = problem.init_std or max(stage.quiet / growth / spread, stage.floor)
    goal = max(stage.quiet, init_std * spread * growth)
    if problem.one_sided and not problem.init_std:
        goal = min(goal, max(stage.quiet, 0.3 * float(length(problem.shift))))
    needed = math.log(goal / init_std) / min(RATE, 0.3 / problem.order)
    most = (
        _FIXED_RATE_STEPS
        if lr
        else KINK_STEPS
        if problem.sharp_kink and protocol == "clock"
        else int(3 * needed) + 2000
    )
    return Plan(protocol, width, n_networks, init_std, lr, steps, steps or most, goal, gap, stage)


def _sound_protocol(problem: Problem, own: Prediction, lr: float | None) -> str:
    if lr is not None or problem.adam:
        return "plain"
    if not problem.offset:
        return "plain" if problem.order == 1 and not (problem.output_bias or problem.sharp_kink) else "clock"
    # Plain steps are unstable above 1/stiffness, which may be far too slow for the neurons to grow.
    stiffness = problem.stiffness(problem.width or 64)
    fast = problem.one_sided or np.max(own.strengths, initial=0) > stiffness * RATE / 2
    return "plain" if problem.order == 1 and fast and problem.loss == "mse" else "flow"
