"""Train two-layer networks through the initial stage: a plan becomes a trajectory."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from condensation.analysis.run import GAP_IN_LONG_STEPS, Approach, Trajectory, minibatches
from condensation.core import Array, Indices, Mask, Seed, generator
from condensation.verify.training._arrivals import Arrivals
from condensation.verify.training._loop import RunSoFar, train
from condensation.verify.training._networks import Evaluation, Networks
from condensation.verify.training._plan import NetworkPlan
from condensation.verify.training._step_rules import Descent, optimizer_rule
from condensation.verify.training._torch_optimizers import torch_optimizer

HIDDEN = "hidden"  # the name of the one layer in the trajectory
STANDARD_NEURONS = 256  # of all networks together, which gives each share to about 3%


def draw_weights(
    plan: NetworkPlan, rng: np.random.Generator, shape: tuple[int, int] | None = None
) -> tuple[Array, Array]:
    """Return Gaussian input weights, (networks, width, D), and output weights, (networks, width, K)."""
    shape = shape or (plan.n_networks, plan.width)
    w = rng.standard_normal((*shape, len(plan.setup.coordinates)))
    a = rng.standard_normal((*shape, plan.setup.data.y.shape[1]))
    return plan.init_std * w, plan.init_std * a


def train_networks(
    plan: NetworkPlan,
    w: Array,
    a: Array,
    device: torch.device,
    hold: Callable[[Array], Mask] | None = None,
    *,
    rng: Seed = 0,
    approach: Approach | None = None,
) -> Trajectory:
    """Train from these weights. The loss is the mean over the networks. Ctrl-C returns what was reached.

    ``rng`` draws the minibatches, and ``approach`` is shown the weights of every step.
    """
    setup = plan.setup
    batches: Iterator[Indices | None] = itertools.repeat(None)
    if setup.has_minibatches:
        batches = minibatches(len(setup.data.x), setup.batch_sizes, len(w), generator(rng))
    networks = Networks(plan.act, setup, w, a, device, solves_mean=setup.fits_mean and plan.protocol != "plain")
    arrivals = Arrivals(networks, plan, w, a, hold)
    take_step = _step_rule(networks, plan, w, arrivals)
    approaches = [] if approach is None else [approach]
    now: Evaluation

    def evaluate(_step: int) -> float:
        nonlocal now
        now = networks.evaluate(next(batches))
        has_overflowed = plan.optimizer.has_flow and not np.isfinite(now.velocities[0]).all()
        return math.nan if has_overflowed else now.loss

    def watch(run: RunSoFar) -> None:
        arrivals.observe(run.step, now)
        for one in approaches:
            one.observe(run.step, now.w.reshape(-1, w.shape[2]), now.loss)
        if plan.is_done(arrivals.done_at, approaches):
            run.stop()

    trajectory = train(evaluate, lambda step: take_step(step, now), plan.most_steps, [watch], keep_partial=True)

    recorder = arrivals.recorder
    paths = replace(
        recorder.paths(setup),
        output_weights=arrivals.output_weights.reshape(len(recorder.final), -1),
        reach=plan.reach(recorder, is_slowed=setup.is_ordinary),
        gap_kept=GAP_IN_LONG_STEPS if plan.long_steps_from < np.inf and setup.is_linear else 1.0,
        init_std=plan.init_std,
        least_init_std=plan.scales.least,
        is_standard=plan.is_fair and len(recorder.final) >= STANDARD_NEURONS,
    )
    most_have_ended = arrivals.going.mean() <= 0.5
    ending = "finished" if trajectory.ending == "out of steps" and most_have_ended else trajectory.ending
    return replace(trajectory, ending=ending, layers={HIDDEN: paths})


def _step_rule(
    networks: Networks, plan: NetworkPlan, w: Array, arrivals: Arrivals
) -> Callable[[int, Evaluation], None]:
    if plan.rates is None:
        descent = Descent(plan, w)
        return lambda step, now: networks.descend(now, descent.rates(step, now, arrivals.pace()))
    optimizer = torch_optimizer(networks.parameters, plan.optimizer, fused=True, matrices=networks.matrices)
    step_optimizer = optimizer_rule(optimizer, rate=plan.rates.item)

    def take_step(step: int, now: Evaluation) -> None:
        networks.set_gradients(now)
        step_optimizer(step)

    return take_step
