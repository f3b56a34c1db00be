"""Cut the layers of a copy one after another, to a goal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from condensation.analysis.rank import Spectrum, count_above, rank_notes
from condensation.core import DataError, Doubt, SettingError, progress
from condensation.verify.models.pruning._choice import KeptNeurons, by_merging, by_rank, by_width
from condensation.verify.models.pruning._cut import can_shift, cut, cut_unmeasured
from condensation.verify.models.pruning._groups import CannotCut, Group, group_of
from condensation.verify.models.pruning._prune_error import OutputError, output_error
from condensation.verify.models.pruning._pruning import LayerCut, Pruning
from condensation.verify.models.pruning._received import Received, read_received
from condensation.verify.models.pruning._refit import NODES_PER_WEIGHT, refit
from condensation.verify.models.pruning._sizes import given_widths, widths_within
from condensation.verify.models.pruning._surgery import count_parameters, readouts
from condensation.verify.models.tracing import Batches, Selection, TracedModel, copy_of, select

_MOST_REMEMBERED_WIDTH = 1024  # of a layer whose eigenvectors are kept from one trial to the next


@dataclass(frozen=True)
class SizeGoal:
    """How many neurons each group keeps: its rank at ε, one for each direction, or a given width."""

    eps: float = math.nan
    relative: bool = False
    merge_angle: float | None = None
    width: int | Mapping[str, int] | None = None
    keep: float | None = None
    is_searched: bool = False  # ε is one of many that are tried

    @property
    def is_size(self) -> bool:
        return self.width is not None or self.keep is not None


class _FailedCut(NamedTuple):
    group: str
    reason: str


class Job:
    """The groups of a model that can be cut, as far as is known, and what earlier trials found."""

    def __init__(self, traced: TracedModel, batches: Batches, selection: Selection, goal: SizeGoal) -> None:
        broken = next((name for name, weight in traced.model.named_parameters() if weight.isnan().any()), None)
        if broken is not None:
            raise DataError(f"The model's {broken} holds NaN. Prune a checkpoint from before training diverged.")
        self.original = traced
        self.batches = batches
        self.groups: dict[str, Group] = {}  # by the name of a member
        self._has_passed: set[str] = set()  # the groups that were cut and tested
        # What trials found, by the widths that they gave to the first groups, or to all.
        self._received: dict[tuple[int, ...], Received] = {}
        self._outcomes: dict[tuple[int, ...], tuple[float, int]] = {}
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

    def try_out(self, goal: SizeGoal) -> tuple[float, int]:
        """Return the error and the number of parameters at an ε. Many values of ε give the same widths."""
        widths: tuple[int, ...] = ()
        while widths in self._received:
            spectrum = self._received[widths].spectrum
            widths += (max(1, count_above(spectrum, _absolute_eps(goal, spectrum))),)
        if widths not in self._outcomes:
            result = self.run(goal, is_trial=True)[0]
            widths = tuple(len(result.layers[name].kept) for name in self.groups)
            self._outcomes[widths] = result.error, result.parameters_after
        return self._outcomes[widths]

    def run(self, goal: SizeGoal, *, is_trial: bool = False) -> tuple[Pruning, OutputError]:
        """Prune a copy. A group whose cut fails is left whole from then on, and the work starts again.

        A trial leaves out each layer's own error, and the tests that a group has passed before.
        """
        outcome = self._attempt(goal, is_trial)
        while isinstance(outcome, _FailedCut):  # that copy may be broken
            self._leave_whole(outcome)
            outcome = self._attempt(goal, is_trial)
        return outcome

    def uncut(self) -> tuple[Pruning, OutputError]:
        """Return a copy with all its neurons."""
        return self._result(self._copy(), 0.0, {}, [*self.batches.notes, *self.original.notes])

    def _leave_whole(self, failed: _FailedCut) -> None:
        self.skipped |= dict.fromkeys(self.groups[failed.group].members, failed.reason)
        del self.groups[failed.group]
        self._received.clear()
        self._outcomes.clear()

    def _copy(self) -> TracedModel:
        traced = TracedModel(copy_of(self.original.model), self.batches)
        if traced.layers.keys() != self.original.layers.keys():
            raise SettingError(
                "A copy of the model still calls the original's layers. Let `forward` call the model that it is "
                "given, and replace lambdas over `self` by methods."
            )
        return traced

    def _attempt(self, goal: SizeGoal, is_trial: bool) -> tuple[Pruning, OutputError] | _FailedCut:
        """Cut the groups of a new copy in the order in which they run, each on the outputs of those already cut."""
        traced = self._copy()
        names = list(self.groups)
        widths = self._widths(goal)
        cuts: dict[str, LayerCut] = {}
        notes = [*self.batches.notes, *self.original.notes]
        for k in progress(len(names), "cutting", "layer"):
            name = names[k]
            if name not in traced.traces:
                return _FailedCut(name, "after the earlier cuts, the data no longer reaches it")
            try:
                group = group_of(traced.traces[name], name)
                received = self._read(traced, group, goal, tuple(len(cuts[done].kept) for done in names[:k]))
                choice = _choose(traced, group, received, goal, widths.get(name), notes)
                if is_trial and name in self._has_passed:
                    made = cut_unmeasured(traced, group, choice)
                else:
                    made = cut(traced, group, choice, received, self.batches)
            except CannotCut as reason:
                return _FailedCut(name, str(reason))
            if len(made.kept) < made.width:
                self._has_passed.add(name)
                traced = TracedModel(traced.model, self.batches)
            for reader in group.readers.values():
                # At an ε the errors are small, and each layer keeps the weights for which its bound holds.
                if _removes_neurons(cuts) and (goal.is_size or traced.layers[reader.name].is_last):
                    refit(self.original, traced, reader, self.batches)
            cuts |= dict.fromkeys(group.members, made)
        return self._result(traced, goal.eps, cuts, notes)

    def _result(
        self, traced: TracedModel, eps: float, cuts: dict[str, LayerCut], notes: list[str]
    ) -> tuple[Pruning, OutputError]:
        if hasattr(traced.model, "save_pretrained") and _removes_neurons(cuts):
            notes.append("The copy's `config` has the old widths. Set the new one there before `save_pretrained`.")
        error = output_error(self.original, traced, self.batches)
        result = Pruning(
            error=error.error,
            relative_error=error.relative,
            validation_error=None,
            relative_validation_error=None,
            eps=eps,
            layers=cuts,
            removed={name: done.width - len(done.kept) for name, done in cuts.items()},
            skipped=dict(self.skipped),
            parameters_before=count_parameters(self.original.model),
            parameters_after=count_parameters(traced.model),
            notes=tuple(notes),
            _model=traced.model,
        )
        return result, error

    def _read(self, traced: TracedModel, group: Group, goal: SizeGoal, earlier_widths: tuple[int, ...]) -> Received:
        eps = None if goal.is_size else goal.eps
        received = self._received.get(earlier_widths)
        if received is None or not received.decides(eps, goal.relative):
            received = read_received(traced, group, self.batches, eps, goal.relative)
        if goal.is_searched and group.width <= _MOST_REMEMBERED_WIDTH:
            self._received[earlier_widths] = received
        return received

    def _widths(self, goal: SizeGoal) -> dict[str, int]:
        if goal.keep is not None and self.groups:
            return widths_within(self.original, self.groups, self.batches, goal.keep)
        return {} if goal.width is None else given_widths(self.groups, goal.width)


def _removes_neurons(cuts: Mapping[str, LayerCut]) -> bool:
    return any(len(done.kept) < done.width for done in cuts.values())


def _is_inside_adapter(traced: TracedModel, group: Group) -> bool:
    """An adapter that is not yet trained adds nothing, so it would seem free to cut."""
    is_linear = not traced.layers[group.members[0]].neurons.is_nonlinear
    return is_linear and all(traced.layers[name].linear.source is not None for name in group.readers)


def _choose(
    traced: TracedModel, group: Group, received: Received, goal: SizeGoal, width: int | None, notes: list[str]
) -> KeptNeurons:
    readout = np.hstack(readouts(group))
    spectrum = received.spectrum
    if width is not None:
        if width < group.width and spectrum.n_nodes <= NODES_PER_WEIGHT * width:
            notes.append(
                Doubt(
                    f"Layer {group.members[0]!r} is fitted on only {spectrum.n_nodes} points, so the error on other "
                    "data may be far larger. Give more data, and `validation`."
                )
            )
        return by_width(received, readout, width, can_shift(group))
    if goal.merge_angle is not None:
        return by_merging(_input_weights(traced, group), spectrum, readout, goal.merge_angle)
    eps = _absolute_eps(goal, spectrum)
    if not goal.is_searched:  # in a search the measured error decides, and not the rank
        notes += rank_notes(spectrum, eps, f"Layer {group.members[0]!r}: ")
    return by_rank(spectrum, readout, eps)


def _absolute_eps(goal: SizeGoal, spectrum: Spectrum) -> float:
    return goal.eps * float(spectrum.eigenvalues[0]) if goal.relative else goal.eps


def _input_weights(traced: TracedModel, group: Group) -> np.ndarray:
    """Return the weights of the one layer that makes a group's neurons."""
    layers = [traced.layers[name] for name in group.members]
    rows = layers[0].neuron_weights()
    is_one_map = len({layer.linear.output for layer in layers}) == 1
    if layers[0].weights_doubt:
        raise CannotCut(layers[0].weights_doubt)
    if rows is None or len(rows) != group.width or not is_one_map:
        raise CannotCut("its neurons have several sets of weights, so they cannot be merged by direction")
    return rows
