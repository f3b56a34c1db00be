"""Build and initialise a multilayer perceptron for a task, from a user's settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from condensation.analysis.rank import check_width
from condensation.analysis.run import ORDINARY_INIT_STD
from condensation.core import SettingError, check_choice, check_count, check_positive
from condensation.multiplicity import ActivationLike, as_activation
from condensation.verify._mlp import MLP
from condensation.verify.training._initialisers import init_grid_, init_small_, init_uniform_density_
from condensation.verify.training._runtime import check_size
from condensation.verify.training._tasks import Task

_INITS = ("default", "small", "grid", "uniform_density")
_DEFAULT_DEPTH = 2


def build_mlp(
    act: ActivationLike | Sequence[ActivationLike],
    task: Task,
    rng: np.random.Generator,
    *,
    depth: int | None,
    width: int | Sequence[int],
    residual: bool,
    output_bias: bool,
) -> MLP:
    """Take one activation and one width for all hidden layers, or a list with one for each."""
    check_count("depth", depth, optional=True)
    if output_bias and task.is_poisson:
        raise SettingError("A Poisson problem is solved without an output bias. Leave out `output_bias`.")
    given: Any = width.tolist() if hasattr(width, "tolist") else width
    lists_widths = isinstance(given, Sequence) and len(given) > 0
    widths = list(given) if lists_widths else [given]
    for one in widths:
        check_count("width", one)
    widths = [int(one) for one in widths]
    check_width(max(widths))
    if depth is None and isinstance(act, list | tuple) and act:
        depth = len(act)
    elif depth is None:
        depth = len(widths) if lists_widths else _DEFAULT_DEPTH
    check_size(max(widths), depth, max(*task.x.shape, *widths), "depth")

    if not lists_widths:
        widths *= depth
    if len(widths) != depth:
        raise SettingError(f"`width` lists {len(widths)} widths for {depth} hidden layers. Give one for each.")
    acts = [as_activation(one) for one in act] if isinstance(act, list | tuple) else [as_activation(act)] * depth
    if len(acts) != depth:
        raise SettingError(f"`act` lists {len(acts)} activations for {depth} hidden layers. Give one for each.")
    return MLP(acts, [task.x.shape[1], *widths, task.target.shape[1]], rng, residual=residual, output_bias=output_bias)


def initialise_mlp(
    model: MLP, task: Task, rng: np.random.Generator, *, init: str | None, init_std: float | None, gamma: float
) -> None:
    """Draw all weights small, or spread the first layer's neurons over the task's box, or leave them as they are."""
    init = init or ("default" if init_std is None else "small")
    check_choice("init", init, _INITS if init_std is None else ("small",))
    check_positive("init_std", init_std, optional=True)
    first = model.hidden[0]
    assert isinstance(first, nn.Linear)
    is_constant = task.box[:, 0] == task.box[:, 1]
    box = task.box + np.outer(is_constant, [-0.5, 0.5])
    if init == "small":
        init_small_(model, std=init_std or ORDINARY_INIT_STD, rng=rng)
    elif init == "grid":
        init_grid_(first, domain=box)
    elif init == "uniform_density":
        init_uniform_density_(first, domain=box, gamma=gamma, rng=rng)
