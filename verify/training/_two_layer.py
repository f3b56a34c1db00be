"""Train two-layer networks through the initial stage: a plan becomes a trajectory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from condensation.analysis.run import Trajectory, adam_rates
from condensation.core import Array, Mask
from condensation.verify.training._arrivals import Arrivals
from condensation.verify.training._loop import StepRule, train
from condensation.verify.training._networks import Networks
from condensation.verify.training._plan import Plan
from condensation.verify.training._step_rules import TINY_EPS, Descent, optimizer_rule

HIDDEN = "hidden"  # the name of the one layer in the trajectory
STANDARD_NEURONS = 256  # of all networks together, which gives each share to about 3%


def draw_weights(plan: Plan, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return Gaussian input weights, (networks, width, D), and output weights, (networks, width, K)."""
    shape = plan.n_networks, plan.width
    w = rng.standard_normal((*shape, len(plan.setup.coordinates)))
    a = rng.standard_normal((*shape, plan.setup.data.y.shape[1]))
    return plan.init_std * w, plan.init_std * a


def train_networks(
    plan: Plan, w: Array, a: Array, device: torch.device, hold: Callable[[Array], Mask] | None = None
) -> Trajectory:
    """Train from these weights. The loss is the mean over the networks. Ctrl-C returns what was reached."""
    setup = plan.setup
    networks = Networks(plan.act, setup, w, a, device, solves_mean=setup.fits_mean and plan.protocol != "plain")
    arrivals = Arrivals(networks, plan, hold)
    rates = np.zeros(0)
    rule: StepRule
    if setup.adam:
        rates = _adam_schedule(plan)
        optimizer = torch.optim.Adam(networks.parameters, eps=TINY_EPS, fused=True)
        if plan.adam_forgets:
            optimizer.param_groups[0]["betas"] = (0.0, 0.0)
        rule = optimizer_rule(optimizer, rate=rates.item)
    else:
        rule = Descent(networks, plan, arrivals)
    trajectory = train(networks.loss, rule, plan.most_steps, [arrivals], keep_partial=True)

    recorder = arrivals.recorder
    paths = replace(
        recorder.paths(setup),
        output_weights=arrivals.output_weights.reshape(len(recorder.final), -1),
        adam_reach=float(rates[: recorder.ended.min()].sum()),
        init_std=plan.init_std,
        least_init_std=plan.scales.least,
        is_standard=_is_standard(plan),
    )
    most_have_ended = arrivals.going.mean() <= 0.5
    ending = "finished" if trajectory.ending == "out of steps" and most_have_ended else trajectory.ending
    return replace(trajectory, ending=ending, layers={HIDDEN: paths})


def _adam_schedule(plan: Plan) -> Array:
    """Keep the given rate, or else start at the initial scale and rise later."""
    if plan.setup.lr:
        return np.full(plan.most_steps, plan.setup.lr)
    return plan.init_std * adam_rates(plan.most_steps, plan.goal / plan.init_std)


def _is_standard(plan: Plan) -> bool:
    """Tell whether the run shows where any small Gaussian start would go, and in what shares."""
    setup = plan.setup
    has_own_settings = any(setting is not None for setting in (setup.lr, setup.steps, setup.init_std))
    return plan.width * plan.n_networks >= STANDARD_NEURONS and not (plan.is_race or has_own_settings)
