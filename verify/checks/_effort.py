"""Choose how much effort a check gets: its protocol, its neurons, its initial scale and its steps.

This reads the package's own prediction. A wrong one can make a run too short for a verdict, or needlessly long.
"""

import math
from dataclasses import replace

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length
from condensation.analysis.orientations import Prediction, limit_strength
from condensation.analysis.run import (
    ADAM_EPS,
    ADAM_STEPS,
    KINK_STEPS,
    RATE,
    Setup,
    clock_rate,
    is_one_sided,
    races_mean,
    readout_shift,
    signal_size,
)
from condensation.core import EPS, SettingError, TheoryError
from condensation.multiplicity import Activation, activation_of
from condensation.verify.checks._ordinary import ordinary_start_and_rate
from condensation.verify.checks._read_claim import slowest_gap
from condensation.verify.training import (
    STANDARD_NEURONS,
    TINY_EPS,
    Plan,
    Scales,
    check_size,
    is_race,
    usable_scales,
    without_cancellation,
)

_WIDTH = 64
_RACE_WIDTH, _RACE_NETWORKS = 4, 64  # in a race each network yields one neuron, so many small ones are pooled
_GROWTH, _MOST_GROWTH = 1e7, 1e80  # aimed at; the second keeps the cubes of the weights within float64
_ALIGNMENT = 15  # growth^gap is to reach e to this power, which takes a neuron from 90° to 0.00003°
_ADAM_OVERSHOOT = 10  # Adam's steps outgrow its rate by up to this factor while the gradients rise
_FIXED_READOUT = 0.3  # of δ: up to this size of the weights, every readout keeps δ's sign
_FIXED_RATE_STEPS = 20_000
_MINIBATCH_STEPS = 6000  # of Adam at one rate, after which the start and the jitter are each under 0.3°
_STEP_MARGIN, _SPARE_STEPS = 3, 2000  # times the steps of steady growth, and steps for turning before it


def choose_plan(setup: Setup, own: Prediction, *, may_race_mean: bool = True) -> Plan:
    """Give a value to each setting that the user left open."""
    if setup.is_ordinary and setup.protocol not in ("auto", "plain"):
        raise SettingError(
            f"Protocol {setup.protocol!r} does not use torch's optimisers, so it takes no `batch_size`, `momentum`, "
            "`weight_decay`, `adam_eps` or `dtype`, and neither 'sgd' nor 'adamw'. Use protocol 'auto'."
        )
    if setup.protocol == "clock" and setup.offset:
        raise TheoryError(
            "Protocol 'clock' gives each neuron its own rate, which fails if the activation is not 0 at 0: fitting "
            "the targets' mean then couples the neurons. Use protocol 'auto'."
        )
    if setup.adam and setup.protocol not in ("auto", "plain"):
        raise TheoryError(f"Protocol {setup.protocol!r} is a form of gradient descent. With Adam, use 'auto'.")
    act = activation_of(setup.term)
    plan = _plan_for(act, setup, own)
    if plan.init_std <= plan.scales.least and not (setup.init_std or setup.offset or setup.is_ordinary):
        steadier = _plan_for(without_cancellation(act, setup.order), setup, own)
        if steadier.init_std < plan.init_std / 10:
            plan = steadier
    started = replace(plan.setup, init_std=plan.init_std)
    if may_race_mean and setup.protocol in ("auto", "plain") and races_mean(started, limit_strength(own)):
        # Solving for the mean would assume what is in doubt. The lines now depend on where the run starts and ends.
        plan = _plan_for(plan.act, replace(setup, init_std=plan.init_std, protocol="plain"), own, races=True)
    return plan


def _plan_for(act: Activation, setup: Setup, own: Prediction, *, races: bool = False) -> Plan:
    protocol = _sound_protocol(setup, own) if setup.protocol == "auto" else setup.protocol
    race = is_race(setup, protocol) and not (setup.is_ordinary or races)
    width = setup.width or (_RACE_WIDTH if race else _WIDTH)
    n_networks = setup.n_networks or (_RACE_NETWORKS if race else max(1, STANDARD_NEURONS // width))
    check_size(width, n_networks, max(setup.data.x.shape), "n_networks")
    setup = replace(setup, width=width)
    scales = usable_scales(act, setup, width, _expected_signal(setup, own))
    if setup.adam:
        init_std, goal, most_steps = _adam_effort(setup, scales)
    else:
        init_std, goal, most_steps = _descent_effort(setup, scales, protocol, width, slowest_gap(own, setup))
    chosen_lr = None
    if setup.is_ordinary:
        init_std, chosen_lr = ordinary_start_and_rate(setup, init_std, limit_strength(own) or 1.0)
        goal = max(goal, init_std * _GROWTH)
    # Where σ(0) fixes the readout, small steps throw the weights far along the mean input, however tiny their start.
    has_one_rate = protocol == "plain" and (setup.lr or setup.is_ordinary)
    if races or (has_one_rate and is_one_sided(setup) and not setup.adam):
        goal = math.inf
    if setup.lr or setup.is_ordinary or races:
        most_steps = _MINIBATCH_STEPS if setup.batch_noise and not setup.lr else _FIXED_RATE_STEPS
    has_own_scale = bool(setup.lr or setup.init_std)
    return Plan(
        setup=setup,
        act=act,
        protocol=protocol,
        width=width,
        n_networks=n_networks,
        init_std=init_std,
        most_steps=setup.steps or most_steps,
        goal=goal,
        scales=scales,
        chosen_lr=chosen_lr,
        adam_eps=setup.adam_eps or (ADAM_EPS if setup.is_ordinary and has_own_scale else TINY_EPS),
        races_mean=races,
    )


def _sound_protocol(setup: Setup, own: Prediction) -> str:
    if setup.lr is not None or setup.adam or setup.is_ordinary:
        return "plain"
    if not setup.offset:
        return "plain" if setup.order == 1 and not (setup.output_bias or setup.sharp_kink) else "clock"
    # Plain steps are unstable above 1/stiffness, which may be far too slow for the neurons to grow.
    stiffness = setup.stiffness(setup.width or _WIDTH)
    fast = is_one_sided(setup) or np.max(own.strengths, initial=0) > stiffness * RATE / 2
    return "plain" if setup.order == 1 and fast and setup.loss == "mse" else "flow"


def _expected_signal(setup: Setup, own: Prediction) -> float:
    """Return how much of the residuals a neuron on the strongest line can fit."""
    whole = float(length(setup.residual.ravel())) / math.sqrt(len(setup.residual)) or 1.0
    if not own.n_lines:
        return whole
    z = input_matrix(setup.data.x, bias=setup.bias) @ own.lines[0]
    z /= np.abs(z).max() or 1
    left, right = setup.factors
    feature = np.where(z > 0, right, left) * z**setup.order
    return min(whole, signal_size(feature[None], setup.residual) or whole)


def _adam_effort(setup: Setup, scales: Scales) -> tuple[float, float, int]:
    """Return the initial scale, the size that each coordinate is to reach, and the most steps."""
    goal = scales.most_clean / math.sqrt(len(setup.coordinates)) / _ADAM_OVERSHOOT
    return setup.init_std or setup.lr or max(goal / _GROWTH, scales.least), goal, ADAM_STEPS


def _descent_effort(setup: Setup, scales: Scales, protocol: str, width: int, gap: float) -> tuple[float, float, int]:
    """Return the initial scale, the length that each neuron is to reach, and the most steps."""
    length_per_std = math.sqrt(len(setup.coordinates))
    growth = max(_GROWTH, math.exp(min(_ALIGNMENT / max(gap, EPS), math.log(_MOST_GROWTH))))
    if protocol == "plain" and setup.fits_mean:  # the step that fits the mean also stretches the weights
        stretch = length(setup.mean) * setup.size * scales.preactivation
        growth *= 1 + float(stretch) / setup.stiffness(width)
    init_std = setup.init_std or max(scales.most_clean / growth / length_per_std, scales.least)
    goal = max(scales.most_clean, init_std * length_per_std * growth)
    if is_one_sided(setup) and not setup.init_std:
        goal = min(goal, max(scales.most_clean, _FIXED_READOUT * float(length(readout_shift(setup)))))
    if setup.sharp_kink and protocol == "clock":
        return init_std, goal, KINK_STEPS
    steady_steps = math.log(goal / init_std) / clock_rate(setup.order)
    return init_std, goal, int(_STEP_MARGIN * steady_steps) + _SPARE_STEPS
