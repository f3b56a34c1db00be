"""Theorem 3.1, layer by layer: a smaller copy of a model."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import check_angle
from condensation.analysis.rank import DEFAULT_EPS
from condensation.core import (
    DataError,
    Doubt,
    SettingError,
    check_choice,
    check_positive,
    progress,
    shows_progress,
    warns_of_doubts,
)
from condensation.verify.models.pruning._prune_error import OutputError, output_error
from condensation.verify.models.pruning._prune_job import Job, SizeGoal
from condensation.verify.models.pruning._pruning import Pruning
from condensation.verify.models.pruning._sizes import check_width
from condensation.verify.models.pruning._surgery import count_parameters
from condensation.verify.models.tracing import Batches, Forward, Selection, TracedModel

_SEARCH_STEPS = 12
_SEARCH_RANGE = (-20.0, 4.0)  # of log₁₀ ε
_LARGE_ERROR = 0.01  # of the output's variance, which is a tenth of its standard deviation


@shows_progress("pruning")
@warns_of_doubts
def prune(
    model: nn.Module,
    data: DataLike,
    *,
    eps: float = DEFAULT_EPS,
    relative: bool = False,
    max_error: float | None = None,
    keep: float | None = None,
    width: int | Mapping[str, int] | None = None,
    method: str = "rank",
    validation: DataLike | None = None,
    layers: Selection = None,
    angle: float = 5.0,
    target: Target = None,
    forward: Forward | None = None,
) -> Pruning:
    """Return a copy in which each layer keeps as many neurons as its ε-rank (Yang et al., Theorem 3.1).

    The layers that read them are refitted by least squares. With ``relative``, ε is a part of each layer's
    largest eigenvalue. In the place of ε, give one of: ``max_error``, the most that ``error`` may be; ``keep``,
    the part of all parameters that stays; or ``width``, for every chosen layer or by name.
    ``method="merge"`` keeps one neuron for each condensed direction (Zhou et al., Fig. 1).

    ``error`` is a mean square over the whole output. It is measured on ``validation`` data too, which takes no
    part in the cut. Derivatives of the output are not kept. A layer that cannot be cut safely is left whole, and
    named. The other arguments are ``inspect_model``'s.

    >>> model = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1))
    >>> _ = nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    >>> prune(model, torch.linspace(-1, 1, 50)).model[0]
    Linear(in_features=1, out_features=1, bias=True)
    """
    goal = _read_goal(eps, relative, max_error, keep, width, method, angle)
    if isinstance(width, Mapping) and layers is None:
        layers = list(width)
    with torch.inference_mode(False), torch.no_grad():  # so that the copy can be trained
        batches = Batches(model, data, target, forward)
        held_out = None if validation is None else _held_out(model, validation, target, forward)
        job = Job(TracedModel(model, batches), batches, layers, goal)
        result, error = job.run(goal) if max_error is None else _search(job, goal, max_error)
        if held_out is not None:
            error = output_error(job.original, TracedModel(result.model, []), held_out)
            result = replace(result, validation_error=error.error, relative_validation_error=error.relative)
    return replace(result, notes=(*_doubts(job, goal, error, max_error), *result.notes))


def _held_out(model: nn.Module, validation: DataLike, target: Target, forward: Forward | None) -> Batches:
    try:
        return Batches(model, validation, target, forward)
    except DataError as error:
        raise DataError(f"`validation` takes held-out data, in any form that `data` does. {error}") from error


def _read_goal(
    eps: float,
    relative: bool,
    max_error: float | None,
    keep: float | None,
    width: int | Mapping[str, int] | None,
    method: str,
    angle: float,
) -> SizeGoal:
    check_positive("eps", eps, or_zero=True)
    check_positive("max_error", max_error, optional=True, or_zero=True)
    check_positive("keep", keep, optional=True)
    check_width(width)
    if relative not in (True, False) or (relative and (keep is not None or width is not None)):
        raise SettingError("`relative=True` makes `eps` a part of the largest eigenvalue, and does not go with a size.")
    check_choice("method", method, ("rank", "merge"))
    check_angle(angle)
    if keep is not None and keep > 1:
        raise SettingError(
            f"`keep` is the part of the parameters that stays, at most 1, not {keep!r}. Or give `width`."
        )
    targets = {"max_error": max_error, "keep": keep, "width": width}
    given = [f"`{name}`" for name, value in targets.items() if value is not None]
    if len(given) > 1:
        raise SettingError(f"{' and '.join(given)} each set the size. Give only one of them.")
    if given and (method == "merge" or eps != DEFAULT_EPS):
        raise SettingError(f"{given[0]} chooses the size for method 'rank'. Leave out `eps` and `method`.")
    if keep is not None or width is not None:
        return SizeGoal(width=width, keep=keep)
    return SizeGoal(eps, bool(relative), angle if method == "merge" else None, is_searched=max_error is not None)


def _search(job: Job, goal: SizeGoal, max_error: float) -> tuple[Pruning, OutputError]:
    """Cut at a large ε whose error stays within the limit, or not at all."""
    while True:
        n_groups = len(job.groups)
        eps = _best_eps(job, goal, max_error)
        if eps is None:
            return job.uncut()
        result, error = job.run(replace(goal, eps=eps))
        if result.error <= max_error:
            return result, error
        if len(job.groups) == n_groups:  # or else a group failed its test, and the trials that cut it are void
            return job.uncut()


def _best_eps(job: Job, goal: SizeGoal, max_error: float) -> float | None:
    """Bisect for the ε that leaves the fewest parameters within the limit, if any makes the model smaller."""
    best_eps, fewest = None, count_parameters(job.original.model)
    low, high = _SEARCH_RANGE
    for _ in progress(_SEARCH_STEPS, "searching for ε", "try"):
        middle = (low + high) / 2
        error, parameters = job.try_out(replace(goal, eps=10**middle))
        low, high = (middle, high) if error <= max_error else (low, middle)
        if error <= max_error and parameters < fewest:
            best_eps, fewest = 10**middle, parameters
    return best_eps


def _doubts(job: Job, goal: SizeGoal, error: OutputError, max_error: float | None) -> list[str]:
    if not job.groups:
        return [Doubt("No layer can be cut safely, so the copy is as large as the model.")]
    was_allowed = max_error is not None and error.error <= max_error
    if error.worst_part <= _LARGE_ERROR or was_allowed:
        return []
    if goal.is_size:
        remedy = "Keep more, or train the copy further"
    elif goal.relative or goal.merge_angle is not None or max_error is not None:
        remedy = "Cut less, or on more data"
    else:
        remedy = "ε is absolute, so a layer with small values loses most: pass `relative=True`, or give `max_error`"
    return [
        Doubt(f"The output changed much: the mean squared error is {error.worst_part:.0%} of its variance. {remedy}.")
    ]
