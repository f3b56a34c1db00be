"""Gradient descent through the initial stage, under each protocol.

plain: one learning rate for all parameters of a network. Unless it is given, it is set at each step so
    that the fastest neuron changes by 5%, and never passes the limit of stability.
clock: each neuron has a rate of its own, and is held once it has grown enough. Neurons are decoupled
    in this stage, so each follows its gradient-flow path, and all arrive instead of only the first.
flow: plain, but the mean is refitted exactly at each step, which lifts the limit on the rate.
"""

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.orientations import SHRUNK, Clock
from condensation.core import Array, Mask
from condensation.verify.checks._adam import run_adam
from condensation.verify.checks._networks import Networks, numpy
from condensation.verify.checks._plan import Plan
from condensation.verify.checks._record import Record
from condensation.verify.training import progress

_COOLING_STEPS, _COOLED = 60, 3e-3  # the last steps shorten, which damps any oscillation across a valley


def descend(networks: Networks, plan: Plan, record: Record) -> None:
    if networks.problem.adam:
        run_adam(networks, plan, record)
        return
    problem, per_neuron = networks.problem, plan.protocol == "clock"
    clock = Clock(record.initial, problem.order, sharp_kink=problem.sharp_kink)
    fixed_rate = plan.lr if plan.protocol == "plain" else None
    if plan.lr and not fixed_rate:
        clock.rate = plan.lr
    limit = 1 / networks.stiffness if plan.protocol == "plain" and problem.fits_mean else np.inf
    going = np.ones(record.initial.shape[:2], dtype=bool)
    cooling = np.zeros(going.shape)

    def shared(flags: Mask) -> Mask:
        return flags if per_neuron else np.broadcast_to(flags.any(axis=1, keepdims=True), flags.shape)

    for step in progress(plan.most_steps + 1, "training"):
        losses = networks.backward(fit_mean=problem.fits_mean and plan.protocol != "plain")
        w, a = networks.weights()
        dw, da = -numpy(networks.w.grad), -numpy(networks.a.grad)
        if not (np.isfinite(losses).all() and np.isfinite(dw).all()):
            record.diverged = True
            if step == 0:
                record.observe(losses, w, a, going)
            break
        record.observe(losses, w, a, going)

        slowed = np.where(going, _COOLED ** (cooling / _COOLING_STEPS), 1.0)
        steps = np.where(length(w) > 0, clock.steps(w, a, dw, da, slowed=slowed), np.inf)
        dead = np.isinf(steps) | ((record.growth(w) < SHRUNK) & (clock.least == 0))
        cooling += (cooling > 0) | shared(length(w) >= plan.goal)
        going &= ~shared(plan.stage.over(w, a, per_neuron=per_neuron)) & shared(~dead)
        going &= cooling <= (0 if fixed_rate else _COOLING_STEPS)
        if step == plan.most_steps or (plan.steps is None and _finished(going, cooling, record, problem.sharp_kink)):
            record.exhausted = step == plan.most_steps and bool(going.mean() > 0.5)
            break

        if fixed_rate or (step == 0 and limit < np.inf):  # a step of 1/stiffness fits the mean at once
            steps = np.full(going.shape, fixed_rate or limit)
        elif not per_neuron:
            steps = np.minimum(np.where(dead, np.inf, steps).min(axis=1, keepdims=True), limit) + np.zeros_like(steps)
        moving = going | (plan.steps is not None and not per_neuron)
        networks.descend(np.where(moving & np.isfinite(steps), steps, 0.0))


def _finished(going: Mask, cooling: Array, record: Record, sharp_kink: bool) -> bool:
    """Stop when all have arrived, or when the rest have had three times as long as the typical one.

    Neurons on a sharp kink are slower than that, and get all the steps.
    """
    arrived = record.ended[~going & (cooling > 0)]
    late = len(arrived) > going.sum() / 2 and len(record.losses) > 3 * np.median(arrived)
    return not going.any() or (bool(late) and not sharp_kink and not cooling[going].any())
