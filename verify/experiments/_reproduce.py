"""Run the papers' experiments, and compute their outcomes."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from condensation.core import Interrupted, check_choice, check_count, shows_progress, without_warnings
from condensation.verify.experiments._images import load_images
from condensation.verify.experiments._outcome import (
    NO_PREDICTION,
    Context,
    Experiment,
    Finding,
    NotRun,
    Outcome,
    Panel,
    Reproduction,
)
from condensation.verify.experiments._yang import RANK_EXPERIMENTS
from condensation.verify.experiments._zhou import CONDENSATION_EXPERIMENTS
from condensation.verify.training import as_device

EXPERIMENTS = {experiment.name: experiment for experiment in (*CONDENSATION_EXPERIMENTS, *RANK_EXPERIMENTS)}


def seed_count(seeds: int | None, quick: bool) -> int:
    return seeds or (1 if quick else 3)


@shows_progress("reproducing")
def reproduce(
    names: str | Sequence[str] = (),
    *,
    quick: bool = False,
    seeds: int | None = None,
    images: str | os.PathLike[str] | None = None,
    callback: Callable[[Outcome], object] | None = None,
    device: str | torch.device | None = None,
) -> Reproduction:
    """Run the named experiments of the two papers, or all, and set each claim beside what was measured.

    There are three seeds, or one if ``quick``, which also shortens the longest runs and says how. ``images``
    is a folder of MNIST-style IDX files or binary CIFAR files. ``callback`` gets each outcome as it comes.

    >>> reproduce("fig6", quick=True).experiments[0].findings[1].measured
    ('2',)
    """
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names)) or list(EXPERIMENTS)
    for name in names:
        check_choice("names", name, EXPERIMENTS)
    check_count("seeds", seeds, optional=True)
    folder = None if images is None else Path(images).expanduser()
    if folder is not None:
        load_images(folder, "MNIST")  # so that a wrong folder is found before any training
    context, done = Context(quick, range(seed_count(seeds, quick)), as_device(device), folder), []
    try:
        for name in names:
            done.append(_outcome(EXPERIMENTS[name], context))
            if callback:
                callback(done[-1])
    except KeyboardInterrupt:
        raise Interrupted(Reproduction(tuple(done), quick, len(context.seeds))) from None
    return Reproduction(tuple(done), quick, len(context.seeds))


def _outcome(experiment: Experiment, context: Context) -> Outcome:
    start = time.perf_counter()
    try:
        with without_warnings():  # the papers' settings lie outside the theory's range on purpose
            items = list(experiment.run(context))
    except NotRun as reason:
        items = [str(reason)]
    findings = tuple(item for item in items if isinstance(item, Finding))
    if any(one.predicted == NO_PREDICTION for one in findings):
        items.append(experiment.why_unpredicted)
    passed = [one.passed for one in findings]
    return Outcome(
        experiment.name,
        experiment.source,
        experiment.claim,
        "not run" if not passed else "reproduced" if all(passed) else "partly" if any(passed) else "not reproduced",
        findings,
        tuple(dict.fromkeys(item for item in items if isinstance(item, str) and item)),
        time.perf_counter() - start,
        tuple(item for item in items if isinstance(item, Panel)),
    )
