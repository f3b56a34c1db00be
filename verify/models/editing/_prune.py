"""Theorem 3.1, layer by layer: a smaller copy of a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import check_angle
from condensation.analysis.rank import DEFAULT_EPS, warn_of_rank
from condensation.core import DataError, SettingError, check_choice, check_positive, progress, warned, without_warnings
from condensation.verify.models.editing._choice import Choice, by_merging, by_rank, by_width
from condensation.verify.models.editing._cut import can_shift, cut
from condensation.verify.models.editing._groups import CannotCut, Group, group_of
from condensation.verify.models.editing._prune_error import OutputError, output_error
from condensation.verify.models.editing._pruning import LayerCut, Pruning
from condensation.verify.models.editing._received import Received, read_received
from condensation.verify.models.editing._refit import refit
from condensation.verify.models.editing._sizes import check_width, given_widths, widths_within
from condensation.verify.models.editing._surgery import count_parameters, readouts
from condensation.verify.models.tracing._batches import Batches
from condensation.verify.models.tracing._calling import Forward
from condensation.verify.models.tracing._preserve import copy_of
from condensation.verify.models.tracing._selection import Selection, select
from condensation.verify.models.tracing._traced_model import TracedModel

_SEARCH_STEPS = 12
_NODES_PER_NEURON = 2  # with no more than these, the kept neurons fit the data whatever they are
_SEARCH_RANGE = (-20.0, 4.0)  # of log₁₀ ε
_LARGE_ERROR = 0.01  # of the output's variance, which is a tenth of its standard deviation


@dataclass(frozen=True)
class _Goal:
    """How many neurons each group keeps: its rank at ε, one for each direction, or a given width."""

    eps: float = math.nan
    relative: bool = False
    merge_angle: float | None = None
    width: int | Mapping[str, int] | None = None
    keep: float | None = None

    @property
    def is_size(self) -> bool:
        return self.width is not None or self.keep is not None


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
        job = _Job(TracedModel(model, batches), batches, layers, goal)
        result, error = job.run(goal) if max_error is None else _search(job, goal, max_error)
        if held_out is not None:
            error = output_error(job.original, TracedModel(result.model, []), held_out)
            result = replace(result, validation_error=error.error, relative_validation_error=error.relative)
    return replace(result, notes=(*_warnings(job, goal, error, max_error), *result.notes))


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
) -> _Goal:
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
        return _Goal(width=width, keep=keep)
    return _Goal(eps, bool(relative), angle if method == "merge" else None)


def _search(job: "_Job", goal: _Goal, max_error: float) -> tuple[Pruning, OutputError]:
    """Bisect for a large ε whose error stays within the limit."""
    best = job.run(replace(goal, eps=0.0), cutting=False)
    low, high = _SEARCH_RANGE
    with without_warnings():  # the measured error decides here, not the rank
        for _ in progress(_SEARCH_STEPS, "searching for ε", "try"):
            middle = (low + high) / 2
            result, error = job.run(replace(goal, eps=10**middle))
            low, high = (middle, high) if result.error <= max_error else (low, middle)
            if result.error <= max_error and result.parameters_after < best[0].parameters_after:
                best = result, error
    return replace(best[0], skipped=dict(job.skipped)), best[1]


def _warnings(job: "_Job", goal: _Goal, error: OutputError, max_error: float | None) -> list[str]:
    if not job.groups:
        return [warned("No layer can be cut safely, so the copy is as large as the model.")]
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
        warned(f"The output changed much: the mean squared error is {error.worst_part:.0%} of its variance. {remedy}.")
    ]


class _Job:
    def __init__(self, traced: TracedModel, batches: Batches, selection: Selection, goal: _Goal) -> None:
        broken = next((name for name, weight in traced.model.named_parameters() if weight.isnan().any()), None)
        if broken is not None:
            raise DataError(f"The model's {broken} holds NaN. Prune a checkpoint from before training diverged.")
        self.original = traced
        self.batches = batches
        self.groups: dict[str, Group] = {}  # by the name of a member
        chosen, self.skipped = select(traced, selection)
        for name in chosen:
            try:
                if not any(name in group.members for group in self.groups.values()):
                    group = group_of(traced.traces[name.partition(":head")[0]], name)
                    if selection is None and _is_inside_adapter(traced, group):
                        raise CannotCut("it sets the rank of an adapter, and is cut only if `layers` names it")
                    self.groups[name] = group
            except CannotCut as reason:
                self.skipped[name] = str(reason)
        unknown = [name for name in goal.width if name not in chosen] if isinstance(goal.width, Mapping) else []
        if unknown:
            raise SettingError(
                f"`width` names {unknown[0]!r}, which is no chosen layer. Use names from {list(chosen)[:30]}."
            )

    def run(self, goal: _Goal, *, cutting: bool = True) -> tuple[Pruning, OutputError]:
        """Cut the groups in the order in which they run, each on the outputs of those already cut."""
        traced = TracedModel(copy_of(self.original.model), self.batches)
        if traced.layers.keys() != self.original.layers.keys():
            raise SettingError(
                "A copy of the model still calls the original's layers. Let `forward` call the model that it is "
                "given, and replace lambdas over `self` by methods."
            )
        names = list(self.groups) if cutting else []
        widths = self._widths(goal)
        cuts: dict[str, LayerCut] = {}
        notes = [*self.batches.notes, *self.original.notes]
        for k in progress(len(names), "pruning", "layer"):
            name = names[k]
            inherits_error = any(len(done.kept) < done.width for done in cuts.values())
            try:
                if name not in traced.traces:
                    raise CannotCut("after the earlier cuts, the data no longer reaches it")
                group = group_of(traced.traces[name], name)
                received = read_received(traced, group, self.batches, None if goal.is_size else goal.eps, goal.relative)
                choice = _choose(traced, group, received, goal, widths.get(name), notes)
                cuts |= dict.fromkeys(group.members, cut(traced, group, choice, received, self.batches))
            except CannotCut as reason:
                self.skipped |= dict.fromkeys(self.groups.pop(name).members, str(reason))
                return self.run(goal)
            traced = TracedModel(traced.model, self.batches)
            for reader in group.readers.values() if inherits_error else ():
                # At an ε the errors are small, and each layer keeps the weights for which its bound holds.
                if goal.is_size or traced.layers[reader.name].is_last:
                    refit(self.original, traced, reader, self.batches)
        if hasattr(traced.model, "save_pretrained") and any(len(done.kept) < done.width for done in cuts.values()):
            notes.append("The copy's `config` has the old widths. Set the new one there before `save_pretrained`.")
        error = output_error(self.original, traced, self.batches)
        result = Pruning(
            error=error.error,
            relative_error=error.relative,
            validation_error=None,
            relative_validation_error=None,
            eps=goal.eps,
            layers=cuts,
            removed={name: done.width - len(done.kept) for name, done in cuts.items()},
            skipped=dict(self.skipped),
            parameters_before=count_parameters(self.original.model),
            parameters_after=count_parameters(traced.model),
            notes=tuple(notes),
            _model=traced.model,
        )
        return result, error

    def _widths(self, goal: _Goal) -> dict[str, int]:
        if goal.keep is not None and self.groups:
            return widths_within(self.original, self.groups, self.batches, goal.keep)
        return {} if goal.width is None else given_widths(self.groups, goal.width)


def _is_inside_adapter(traced: TracedModel, group: Group) -> bool:
    """An adapter that is not yet trained adds nothing, so it would seem free to cut."""
    is_linear = not traced.layers[group.members[0]].neurons.is_nonlinear
    return is_linear and all(traced.layers[name].calls[0].linear.source is not None for name in group.readers)


def _choose(
    traced: TracedModel, group: Group, received: Received, goal: _Goal, width: int | None, notes: list[str]
) -> Choice:
    readout = np.hstack(readouts(group))
    spectrum = received.spectrum
    if width is not None:
        if spectrum.n_nodes <= _NODES_PER_NEURON * width < _NODES_PER_NEURON * group.width:
            notes.append(
                warned(
                    f"Layer {group.members[0]!r} is fitted on only {spectrum.n_nodes} nodes, so the error on other "
                    "data may be far larger. Give more data, and `validation`."
                )
            )
        return by_width(received, readout, width, can_shift(group))
    if goal.merge_angle is not None:
        return by_merging(_input_weights(traced, group), spectrum, readout, goal.merge_angle)
    eps = goal.eps * float(spectrum.eigenvalues[0]) if goal.relative else goal.eps
    notes += warn_of_rank(spectrum, eps, f"Layer {group.members[0]!r}: ")
    return by_rank(spectrum, readout, eps)


def _input_weights(traced: TracedModel, group: Group) -> np.ndarray:
    """Return the weights of the one layer that makes a group's neurons."""
    layers = [traced.layers[name] for name in group.members]
    rows = layers[0].neuron_weights()
    is_one_map = len({layer.calls[0].linear.output for layer in layers}) == 1
    if rows is None or len(rows) != group.width or not is_one_map:
        raise CannotCut("its neurons have several sets of weights, so they cannot be merged by direction")
    return rows
