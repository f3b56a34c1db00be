"""The initial stage under an unmodified ``torch.optim.Adam``."""

import numpy as np
import torch

from condensation.analysis.orientations import TRAVELLED, adam_rates
from condensation.verify.checks._networks import Networks
from condensation.verify.checks._plan import Plan
from condensation.verify.checks._record import Record
from condensation.verify.training import progress

TINY_EPS = 1e-300  # above the gradients, which scale as stdᵖ, Adam's eps would turn it into gradient descent


def run_adam(networks: Networks, plan: Plan, record: Record) -> None:
    """Train at the given rate, or else at one that starts at the initial scale and later rises."""
    count = plan.most_steps
    rates = np.full(count, plan.lr) if plan.lr else plan.init_std * adam_rates(count, plan.goal / plan.init_std)
    optimizer = torch.optim.Adam(networks.parameters, eps=TINY_EPS, fused=True)
    going = np.ones(record.initial.shape[:2], dtype=bool)
    for step in progress(count + 1, "training"):
        losses = networks.backward()
        w, a = networks.weights()
        record.diverged = not np.isfinite(losses).all()
        if record.diverged and step:
            break
        record.observe(losses, w, a, going)
        if step < 50 or step % 10 == 0:
            going &= ~plan.stage.over(w, a, per_neuron=False).any(axis=1, keepdims=True)
        if step == count or record.diverged or (plan.steps is None and not going.any()):
            record.exhausted = bool(going.any())
            break
        optimizer.param_groups[0]["lr"] = float(rates[step])
        optimizer.step()
    record.least_size = TRAVELLED * float(rates[: int(record.ended.min())].sum())
