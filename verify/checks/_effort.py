"""Choose how much effort a check gets: its protocol, its neurons, its initial scale and its steps.

This reads the package's own prediction. A wrong one can make a run too short for a verdict, or needlessly long.
"""

import math
from dataclasses import replace

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length
from condensation.analysis.orientations import Prediction, limit_strength, with_order_of
from condensation.analysis.run import (
    CUBE_STEPS,
    FIXED_RATE_STEPS,
    GAP_IN_LONG_STEPS,
    KINK_STEPS,
    RATE,
    Setup,
    choosing_steps,
    clock_rate,
    driving_residual,
    is_one_sided,
    races_mean,
    readout_shift,
    signal_size,
    soaring_rates,
)
from condensation.core import EPS, SettingError, TheoryError
from condensation.multiplicity import Activation, activation_of
from condensation.verify.checks._attraction import rests_on_corners
from condensation.verify.checks._ordinary import ordinary_start_and_rate
from condensation.verify.checks._read_claim import slowest_gap
from condensation.verify.training import (
    STANDARD_NEURONS,
    NetworkPlan,
    Scales,
    check_size,
    has_lone_winner,
    planned_rates,
    usable_scales,
    without_cancellation,
)

_WIDTH = 64
_LONE_WIDTH, _LONE_NETWORKS = 4, 64  # where each network yields one neuron, many small ones are pooled
_GROWTH, _MOST_GROWTH = 1e7, 1e80  # aimed at; the second keeps the cubes of the weights within float64
_ALIGNMENT = 15  # growth^gap is to reach e to this power, which takes a neuron from 90° to 0.00003°
_OVERSHOOT = 10  # rescaled steps outgrow their rate by up to this factor while the gradients rise
_FIXED_READOUT = 0.3  # of δ: up to this size of the weights, every readout keeps δ's sign
_MINIBATCH_STEPS = 6000  # on the cube at one rate, after which the start and the jitter are each under 0.3°
_STEP_MARGIN, _SPARE_STEPS = 3, 2000  # times the steps of steady growth, and steps for turning before it


def choose_plan(setup: Setup, own: Prediction, *, may_race_mean: bool = True) -> NetworkPlan:
    """Give a value to each setting that the user left open."""
    _check_protocol(setup)
    setup = with_order_of(own, setup)
    act = activation_of(setup.term)
    plan = _plan_for(act, setup, own)
    if plan.init_std <= plan.scales.least and not (setup.init_std or setup.offset or setup.is_ordinary):
        steadier = _plan_for(without_cancellation(act, setup.order), setup, own)
        if steadier.init_std < plan.init_std / 10:
            plan = steadier
    started = replace(plan.setup, init_std=plan.init_std)
    if may_race_mean and setup.protocol in ("auto", "plain") and races_mean(started, limit_strength(own)):
        plan = _race_plan(plan, setup, own)
    # Of networks with a lone winner each, the first to finish could diverge while it waits for the last.
    is_users_run = bool(setup.lr or setup.init_std) and plan.protocol == "plain"
    runs_on = is_users_run and (setup.is_ordinary or not has_lone_winner(setup, plan.protocol))
    return replace(plan, runs_on=runs_on, takes_all_steps=setup.steps is not None)


def _check_protocol(setup: Setup) -> None:
    if setup.is_ordinary and setup.protocol not in ("auto", "plain"):
        raise SettingError(
            f"Protocol {setup.protocol!r} does not use torch's optimisers, so it takes only the optimizer 'gd', with "
            "no `batch_size`, `momentum`, `weight_decay` or `dtype`. Use protocol 'auto'."
        )
    if setup.protocol == "clock" and setup.offset:
        raise TheoryError(
            "Protocol 'clock' gives each neuron its own rate, which fails if the activation is not 0 at 0: fitting "
            "the targets' mean then couples the neurons. Use protocol 'auto'."
        )
    if not setup.optimizer.has_flow and setup.protocol not in ("auto", "plain"):
        raise TheoryError(
            f"Protocol {setup.protocol!r} is a form of gradient descent. With {setup.optimizer.title}, use 'auto'."
        )


def _plan_for(act: Activation, setup: Setup, own: Prediction) -> NetworkPlan:
    plan = _descent_plan(act, setup, own) if setup.optimizer.has_flow else _rescaled_plan(act, setup, own)
    return _ordinary_plan(plan, own) if setup.is_ordinary else plan


def _sized(setup: Setup, *, pools_winners: bool) -> tuple[Setup, int]:
    """Return the setup with a width, and the number of networks."""
    width = setup.width or (_LONE_WIDTH if pools_winners else _WIDTH)
    n_neurons = STANDARD_NEURONS if setup.optimizer.condenses else width  # so many are needed only for the shares
    n_networks = setup.n_networks or (_LONE_NETWORKS if pools_winners else max(1, n_neurons // width))
    check_size(width, n_networks, max(setup.data.x.shape), "n_networks")
    return replace(setup, width=width), n_networks


def _leaves_all_open(setup: Setup) -> bool:
    """Tell whether the run shows where any small Gaussian start would go. Batch noise is a part of that claim."""
    is_plain = not (setup.optimizer.has_own_decay or setup.optimizer.has_own_eps) and setup.dtype == "float64"
    is_limit = is_plain and (bool(setup.batch_noise) or not setup.is_ordinary)
    return is_limit and not (setup.lr or setup.steps or setup.init_std)


def _descent_plan(act: Activation, setup: Setup, own: Prediction) -> NetworkPlan:
    """Follow gradient flow from so small a start that even the slowest line is reached."""
    protocol = _sound_protocol(setup, own) if setup.protocol == "auto" else setup.protocol
    has_winner = has_lone_winner(setup, protocol)
    if setup.later_term and protocol == "clock":  # a grown neuron's output would drown the pull on the small ones
        setup = replace(setup, width=setup.width or 1)
    setup, n_networks = _sized(setup, pools_winners=has_winner and not (setup.is_ordinary or setup.is_coupled))
    scales = usable_scales(act, setup, _expected_signal(setup, own))
    gap, long_steps_from = slowest_gap(own, setup), math.inf
    has_own_start = not (setup.lr or setup.init_std or setup.is_ordinary)  # which leaves growth to spare for long steps
    if setup.order == 1 and has_own_start:
        # On sharp kinks, short steps choose among the shallow maxima first.
        gap, long_steps_from = (gap * GAP_IN_LONG_STEPS, 0.0) if setup.is_linear else (gap, _GROWTH)
    init_std, goal = _start_and_goal(setup, scales, protocol, gap)
    if setup.lr:
        most_steps = FIXED_RATE_STEPS
    elif setup.sharp_kink and protocol == "clock":
        most_steps = KINK_STEPS
    else:
        most_steps = int(_STEP_MARGIN * math.log(goal / init_std) / clock_rate(setup.order)) + _SPARE_STEPS
    # Where σ(0) fixes the readout, small steps throw the weights far along the mean input, however tiny their start.
    is_thrown = is_one_sided(setup) and protocol == "plain" and (setup.lr or setup.is_ordinary)
    return NetworkPlan(
        optimizer=setup.optimizer,
        most_steps=setup.steps or most_steps,
        setup=setup,
        act=act,
        protocol=protocol,
        n_networks=n_networks,
        init_std=init_std,
        goal=math.inf if is_thrown else goal,
        scales=scales,
        is_fair=_leaves_all_open(setup) and not has_winner,
        long_steps_from=long_steps_from,
    )


def _rescaled_plan(act: Activation, setup: Setup, own: Prediction) -> NetworkPlan:
    """Give an optimiser without a flow a tiny eps, and steps that start at the size of the weights."""
    setup, n_networks = _sized(setup, pools_winners=False)
    scales = usable_scales(act, setup, _expected_signal(setup, own))
    goal = scales.most_clean / math.sqrt(len(setup.coordinates)) / _OVERSHOOT  # for each coordinate
    init_std = setup.init_std or setup.lr or max(goal / _GROWTH, scales.least)
    most_steps = setup.steps or (FIXED_RATE_STEPS if setup.lr else CUBE_STEPS)
    rates = planned_rates(setup.lr, most_steps, init_std, goal / init_std)
    if rests_on_corners(setup) and _leaves_all_open(setup) and goal / scales.least >= _GROWTH:
        n_choosing = choosing_steps(driving_residual(setup).shape[1], len(setup.coordinates))
        soaring = soaring_rates(n_choosing, goal / scales.least)
        init_std = max(goal / soaring.sum(), scales.least)
        rates = init_std * soaring
    return NetworkPlan(
        optimizer=setup.optimizer.with_tiny_eps(),
        most_steps=len(rates),
        rates=rates,
        setup=setup,
        act=act,
        protocol="plain",
        n_networks=n_networks,
        init_std=init_std,
        goal=goal,
        scales=scales,
        is_fair=_leaves_all_open(setup),
    )


def _ordinary_plan(limit: NetworkPlan, own: Prediction) -> NetworkPlan:
    """Train the networks of the limit with torch's optimiser at one rate, from a start at which that moves them."""
    setup = limit.setup
    optimizer = setup.optimizer if setup.lr or setup.init_std else limit.optimizer
    init_std, lr = ordinary_start_and_rate(setup, limit.init_std, limit_strength(own) or 1.0)
    most_steps = _MINIBATCH_STEPS if setup.batch_noise and not setup.lr else FIXED_RATE_STEPS
    if setup.steps or not optimizer.condenses:  # no neuron then has a line to come close to
        most_steps = limit.most_steps
    return replace(
        limit,
        optimizer=optimizer.at_rate(lr),
        most_steps=most_steps,
        rates=planned_rates(lr, most_steps),
        init_std=init_std,
        goal=max(limit.goal, init_std * _GROWTH),
    )


def _race_plan(limit: NetworkPlan, setup: Setup, own: Prediction) -> NetworkPlan:
    """Step through the fit of the mean, as solving for it would assume what is in doubt.

    The lines now depend on where the run starts and ends, so it keeps its start and goes to the end of the stage.
    """
    sized, n_networks = _sized(setup, pools_winners=False)
    plan = _plan_for(limit.act, replace(sized, n_networks=n_networks, init_std=limit.init_std, protocol="plain"), own)
    return replace(plan, goal=math.inf, most_steps=setup.steps or FIXED_RATE_STEPS, races_mean=True)


def _sound_protocol(setup: Setup, own: Prediction) -> str:
    if setup.lr is not None or setup.is_ordinary:
        return "plain"
    if setup.later_term and (setup.is_coupled or (setup.width or 1) > 1):  # the neurons feel one another
        return "flow" if setup.has_constant else "plain"
    if not setup.offset:
        return "plain" if setup.order == 1 and not (setup.output_bias or setup.sharp_kink) else "clock"
    # Plain steps are unstable above 1/stiffness, which may be far too slow for the neurons to grow.
    stiffness = setup.stiffness(setup.width or _WIDTH)
    fast = is_one_sided(setup) or np.max(own.strengths, initial=0) > stiffness * RATE / 2
    return "plain" if setup.order == 1 and fast and setup.loss.is_squared else "flow"


def _expected_signal(setup: Setup, own: Prediction) -> float:
    """Return how much of the misfit a neuron on the strongest line can fit."""
    whole = float(length(setup.misfit.ravel())) / math.sqrt(len(setup.misfit)) or 1.0
    if not own.n_lines:
        return whole
    z = input_matrix(setup.data.x, bias=setup.bias) @ own.lines[0]
    z /= np.abs(z).max() or 1
    left, right = setup.factors
    feature = np.where(z > 0, right, left) * z**setup.order
    return min(whole, signal_size(feature[None], setup.misfit) or whole)


def _start_and_goal(setup: Setup, scales: Scales, protocol: str, gap: float) -> tuple[float, float]:
    """Return the initial scale under gradient descent, and the length that each neuron is to reach."""
    assert setup.width is not None
    length_per_std = math.sqrt(len(setup.coordinates))
    growth = max(_GROWTH, math.exp(min(_ALIGNMENT / max(gap, EPS), math.log(_MOST_GROWTH))))
    if protocol == "plain" and setup.fits_mean:  # the step that fits the mean also stretches the weights
        stretch = length(setup.mean) * setup.size * scales.preactivation
        growth *= 1 + float(stretch) / setup.constant_gain(setup.width)
    init_std = setup.init_std or max(scales.most_clean / growth / length_per_std, scales.least)
    goal = max(scales.most_clean, init_std * length_per_std * growth)
    if is_one_sided(setup) and not setup.init_std:
        goal = min(goal, max(scales.most_clean, _FIXED_READOUT * float(length(readout_shift(setup)))))
    return init_std, goal
