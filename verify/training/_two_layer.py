"""Train two-layer networks through the initial stage: a plan becomes a trajectory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from condensation.analysis.run import Approach, PathRecorder, Setup, Trajectory, adam_rates, minibatches
from condensation.core import Array, Mask, Seed, generator
from condensation.verify.training._arrivals import Arrivals
from condensation.verify.training._loop import RunSoFar, StepRule, train
from condensation.verify.training._networks import Networks
from condensation.verify.training._plan import Plan
from condensation.verify.training._step_rules import Descent, optimizer_rule, torch_optimizer

HIDDEN = "hidden"  # the name of the one layer in the trajectory
STANDARD_NEURONS = 256  # of all networks together, which gives each share to about 3%


def draw_weights(plan: Plan, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return Gaussian input weights, (networks, width, D), and output weights, (networks, width, K)."""
    shape = plan.n_networks, plan.width
    w = rng.standard_normal((*shape, len(plan.setup.coordinates)))
    a = rng.standard_normal((*shape, plan.setup.data.y.shape[1]))
    return plan.init_std * w, plan.init_std * a


def train_networks(
    plan: Plan,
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
    batches = None
    if setup.has_minibatches:
        batches = minibatches(len(setup.data.x), setup.batch_sizes, len(w), generator(rng))
    solves_mean = setup.fits_mean and plan.protocol != "plain"
    networks = Networks(plan.act, setup, w, a, device, solves_mean=solves_mean, batches=batches)
    arrivals = Arrivals(networks, plan, hold)
    rates = np.zeros(0)
    rule: StepRule
    if setup.adam or setup.is_ordinary:
        rates = _schedule(plan)
        optimizer = torch_optimizer(networks.parameters, plan.setup, plan.adam_eps, adam_forgets=plan.adam_forgets)
        rule = optimizer_rule(optimizer, rate=rates.item)
    else:
        rule = Descent(networks, plan, arrivals)

    def watch(run: RunSoFar) -> None:
        if approach is not None:
            approach.observe(run.step, networks.weights()[0].reshape(-1, w.shape[2]), run.losses[-1])
        if arrivals.done_at is None or setup.steps is not None:
            return
        if not (plan.runs_on and approach is not None and approach.is_worth_following(arrivals.done_at)):
            run.stop()

    trajectory = train(networks.loss, rule, plan.most_steps, [arrivals, watch], keep_partial=True)

    recorder = arrivals.recorder
    paths = replace(
        recorder.paths(setup),
        output_weights=arrivals.output_weights.reshape(len(recorder.final), -1),
        adam_reach=adam_reach(setup, rates, recorder),
        init_std=plan.init_std,
        least_init_std=plan.scales.least,
        is_standard=_is_standard(plan),
    )
    most_have_ended = arrivals.going.mean() <= 0.5
    ending = "finished" if trajectory.ending == "out of steps" and most_have_ended else trajectory.ending
    return replace(trajectory, ending=ending, layers={HIDDEN: paths})


def adam_reach(setup: Setup, rates: Array, recorder: PathRecorder) -> float:
    """Return about how far Adam can have taken a weight while all neurons were in the initial stage."""
    if not setup.adam:
        return 0.0
    reach = float(rates[: recorder.ended.min()].sum())
    # Batch noise, a large eps and weight decay all shorten its steps, so then the farthest weight is the measure.
    return min(reach, float(np.abs(recorder.final).max())) if setup.is_ordinary else reach


def _schedule(plan: Plan) -> Array:
    """Keep one rate, or else start Adam at the initial scale and rise later."""
    if plan.lr:
        return np.full(plan.most_steps, plan.lr)
    return plan.init_std * adam_rates(plan.most_steps, plan.goal / plan.init_std)


def _is_standard(plan: Plan) -> bool:
    """Tell whether the run shows where any small Gaussian start would go, and in what shares."""
    setup = plan.setup
    settings = setup.lr, setup.steps, setup.init_std, setup.weight_decay, setup.adam_eps, setup.dtype
    has_own_settings = any(setting is not None for setting in settings) or (setup.is_ordinary and not setup.batch_noise)
    return plan.width * plan.n_networks >= STANDARD_NEURONS and not (plan.is_race or has_own_settings)
