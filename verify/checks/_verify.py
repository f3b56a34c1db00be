"""Check a prediction by training real networks."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import Prediction, predict, with_outlook
from condensation.analysis.run import PROTOCOLS, Approach, LossLike, OptimizerLike, Setup, is_one_sided, read_setup
from condensation.core import (
    Interrupted,
    Seed,
    check_choice,
    check_count,
    doubts_among,
    generator,
    shows_progress,
    warns_of_doubts,
)
from condensation.multiplicity import ActivationLike
from condensation.verify.checks._effort import choose_plan
from condensation.verify.checks._further_runs import FurtherRuns, decide
from condensation.verify.checks._read_claim import read_claim
from condensation.verify.checks._verification import Verification, verification
from condensation.verify.training import (
    HIDDEN,
    MOST_STEPS,
    NetworkPlan,
    as_device,
    check_size,
    draw_weights,
    dtype_name,
    train_networks,
)


@shows_progress("checking")
@warns_of_doubts
def verify_orientations(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    sample_weight: Any = None,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    bias: bool = True,
    output_bias: bool = False,
    prediction: Prediction | Any = None,
    width: int | None = None,
    n_networks: int | None = None,
    init_std: float | None = None,
    lr: float | None = None,
    steps: int | None = None,
    protocol: str = "auto",
    batch_size: int | None = None,
    drop_last: bool = True,
    momentum: float | None = None,
    weight_decay: float | None = None,
    adam_eps: float | None = None,
    dtype: Any = None,
    device: str | torch.device | None = None,
    rng: Seed = 0,
) -> Verification:
    """Train two-layer networks from small weights, and compare their neurons with the prediction.

    The verdict is ``"confirmed"`` if 90% of the neurons that grew lie within 1° of a listed line, on a side that
    is listed, if every line is shown to attract, and if the shares agree within sampling error. It is
    ``"refuted"`` if neurons do otherwise beyond doubt, and ``"inconclusive"`` where something could not be tested.

    ``prediction`` puts another ``Prediction``, or its ``to_dict()``, to the same test. An array of lines claims
    neither signs nor shares. Settings left as ``None`` are chosen from the problem. ``protocol`` is ``"plain"``,
    ``"clock"`` or ``"flow"``; a given ``lr`` is the fixed learning rate of the first, and the relative step of the
    others. A given ``steps`` is run in full, and the verdict still rests on the end of the initial stage.

    ``loss`` and ``optimizer`` are as in ``predict_orientations``, and training uses those very ones: torch's classes
    and functions, or your own loss. An optimiser that is given by name has its default settings, but a tiny ``eps``.

    The training is ordinary, at one rate and with nothing solved for, if ``optimizer`` is an instance, "sgd", "adamw"
    or "muon", if ``adam_eps`` is given, or if ``batch_size``, ``momentum``, ``weight_decay`` or ``dtype`` differs from
    its default. If you then also give ``lr`` or ``init_std``, ``eps`` has torch's default.

    Whatever the verdict, ``closest_angle`` and the fields beside it tell how near the neurons came, and when.

    >>> check = verify_orientations("x tanh(x)", "sample:fig5")
    >>> check.verdict, check.observed.n_lines
    ('confirmed', 2)
    """
    check_choice("protocol", protocol, PROTOCOLS)
    check_count("n_networks", n_networks, optional=True)
    check_count("steps", steps, most=MOST_STEPS, optional=True)
    place = as_device(device)
    setup = read_setup(
        act,
        data,
        target=target,
        optimizer=optimizer,
        loss=loss,
        sample_weight=sample_weight,
        bias=bias,
        output_bias=output_bias,
        width=width,
        init_std=init_std,
        lr=lr,
        batch_size=batch_size,
        drop_last=drop_last,
        momentum=momentum,
        weight_decay=weight_decay,
        adam_eps=adam_eps,
        dtype=dtype_name(dtype),
    )
    check_size(width or 1, n_networks or 1, max(setup.data.x.shape), "n_networks")
    setup = replace(setup, n_networks=n_networks, steps=steps, protocol=protocol)
    random = generator(rng)

    own, plan = predict_and_plan(setup, random)
    if init_std and plan.optimizer.lr and plan.protocol == "plain":
        # Its own stream of random numbers, so that the networks are the same with it and without.
        own = with_outlook(own, replace(plan.setup, optimizer=plan.optimizer), random.spawn(1)[0])
    claim, predicted = read_claim(own if prediction is None else prediction, own, plan.setup)
    approach = Approach(claim.lines, claim.left_out)
    trajectory = train_networks(plan, *draw_weights(plan, random), place, rng=random, approach=approach)
    judgement, trajectory = decide(claim, trajectory, HIDDEN, FurtherRuns(plan.setup, own, place, random))
    check = verification(judgement, claim, predicted, plan, trajectory, approach)
    check = replace(check, notes=tuple(dict.fromkeys([*doubts_among(own.notes), *check.notes])))
    if trajectory.ending == "interrupted":
        raise Interrupted(check)
    return check


def predict_and_plan(setup: Setup, rng: np.random.Generator) -> tuple[Prediction, NetworkPlan]:
    own = predict(setup, rng)
    plan = choose_plan(setup, own)
    # The race with the mean and δ both depend on the width and the start, which may just have been chosen.
    was_raced = plan.races_mean and (setup.width, setup.init_std) != (plan.width, plan.init_std)
    if was_raced or is_one_sided(plan.setup) != is_one_sided(setup):
        own = predict(plan.setup.leading, rng)
    return own, plan
