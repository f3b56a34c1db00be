"""The ε-rank and the condensed lines of each layer of a model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import Measurement, check_angle, measure_orientations
from condensation.analysis.rank import DEFAULT_EPS, Spectrum, count_above, rank_notes
from condensation.core import (
    DataError,
    Doubt,
    Result,
    Summary,
    as_frame,
    check_positive,
    counted,
    shows_progress,
    some_of,
    warns_of_doubts,
)
from condensation.verify.models.tracing import Batches, Forward, Layer, Selection, TracedModel, select, skipped_notes
from condensation.verify.models.watching._processes import Processes
from condensation.verify.models.watching._spectra import LayerSpectra, read_spectra

_RELATIVE_CUTS = (1e-2, 1e-3, 1e-4)  # as parts of the largest eigenvalue
_LEGEND = {
    "ε-rank": "how many neurons act independently: the eigenvalues above ε",
    "relative ranks": f"the eigenvalues above {'/'.join(f'{cut:g}' for cut in _RELATIVE_CUTS)} of the largest",
    "srank": "how many singular values make up 99% of their sum",
    "dormant": "the neurons that hardly ever fire",
    "lines": "groups of neurons with parallel input weights",
}


@dataclass(frozen=True, eq=False, repr=False)
class LayerReport(Result):
    """One layer of an inspected model. What could not be measured is ``None``, and ``note`` says why."""

    layer: str  #: the name of the module that holds its weight, or of the weight
    kind: str
    width: int
    activation: str
    multiplicity: int | None
    epsilon_rank: int | None  #: of its neurons: after the activation, and after a gate
    n_lines: int | None
    line_sizes: tuple[int, ...] | None
    spectrum: Spectrum | None
    measurement: Measurement | None
    dormant_ratio: float | None = None
    role: str | None = None  #: "query", "key" or "value"
    heads: "tuple[LayerReport, ...]" = ()
    note: str | None = None

    _derived = ("relative_ranks", "srank", "effective_rank", "stable_rank", "effective_ratio")

    @property
    def relative_ranks(self) -> dict[float, int] | None:
        """The number of eigenvalues above each of a few parts of the largest."""
        spectrum = self.spectrum
        if spectrum is None:
            return None
        return {cut: count_above(spectrum, cut * spectrum.eigenvalues[0]) for cut in _RELATIVE_CUTS}

    @property
    def srank(self) -> int | None:
        return self.spectrum.srank() if self.spectrum else None

    @property
    def effective_rank(self) -> float | None:
        """The entropy rank."""
        return self.spectrum.effective_rank() if self.spectrum else None

    @property
    def stable_rank(self) -> float | None:
        return self.spectrum.stable_rank() if self.spectrum else None

    @property
    def effective_ratio(self) -> float | None:
        return self.measurement.effective_ratio() if self.measurement else None

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for this layer, and one for each of its heads."""
        return _frame((self, *self.heads))

    def _summary(self) -> Summary:
        answer = f"{self.epsilon_rank} of this layer's {self.width} neurons act independently: that is its ε-rank."
        if self.epsilon_rank is None:
            answer = "This layer's neurons could not be counted. The note below says why."
        table = _printed_table((self, *self.heads))
        return Summary(answer, f"Layer {self.layer!r}", _LEGEND, table, [self.note] if self.note else ())


_FIELDS = ("layer", "kind", "width", "activation", "multiplicity", "epsilon_rank", "n_lines", "line_sizes")
_MEASURES = ("srank", "effective_rank", "stable_rank", "dormant_ratio", "effective_ratio", "role")


@dataclass(frozen=True, eq=False, repr=False)
class Inspection(Result):
    """The layers of a model, in the order in which they run."""

    layers: dict[str, LayerReport]
    skipped: dict[str, str]  #: each with its reason
    eps: float
    notes: tuple[str, ...]

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each layer."""
        return _frame(tuple(self.layers.values()))

    def _answer(self) -> str:
        ranks = {name: report.epsilon_rank for name, report in self.layers.items() if report.epsilon_rank is not None}
        if not ranks:
            return "No layer's neurons could be counted. The notes below say why."
        widths = {name: self.layers[name].width for name in ranks}
        n_independent, n_neurons = sum(ranks.values()), sum(widths.values())
        if n_independent == n_neurons:
            return "Every neuron acts independently on this data, so none is redundant at this ε."
        answer = f"{n_independent:,} of {n_neurons:,} neurons act independently on this data"
        if len(ranks) > 1:
            sparsest = min(ranks, key=lambda name: ranks[name] / widths[name])
            answer += f", and in layer {sparsest!r} only {ranks[sparsest]:,} of {widths[sparsest]:,}"
        return f"{answer}. The others add next to nothing there; `prune` tries to remove them."

    def _summary(self) -> Summary:
        title = f"{counted(len(self.layers), 'layer')} at ε = {self.eps:g}"
        table = _printed_table(tuple(self.layers.values()))
        return Summary(self._answer(), title, _LEGEND, table, (*skipped_notes(self.skipped), *self.notes))


def _frame(reports: tuple[LayerReport, ...]) -> Any:
    table = {column: [getattr(report, column) for report in reports] for column in _FIELDS}
    for cut in _RELATIVE_CUTS:
        table[f"relative_rank_{cut:g}"] = [(report.relative_ranks or {}).get(cut) for report in reports]
    table |= {column: [getattr(report, column) for report in reports] for column in _MEASURES}
    table["head_ranks"] = [tuple(head.epsilon_rank for head in report.heads) for report in reports]
    table["note"] = [report.note for report in reports]
    return as_frame(table)


def _printed_table(reports: tuple[LayerReport, ...]) -> dict[str, list[Any]]:
    def column(name: str, form: str = "") -> list[Any]:
        return [None if (value := getattr(report, name)) is None else format(value, form) for report in reports]

    table = {
        "layer": column("layer"),
        "activation": [report.role or report.activation for report in reports],
        "width": column("width"),
        "ε-rank": column("epsilon_rank"),
        "relative ranks": ["/".join(map(str, (report.relative_ranks or {}).values())) or None for report in reports],
        "srank": column("srank"),
        "dormant": column("dormant_ratio", ".0%"),
        "lines": column("n_lines"),
    }
    if any(report.heads for report in reports):
        table["ε-rank by head"] = [_range_of_ranks(report.heads) for report in reports]
    return table


def _range_of_ranks(heads: tuple[LayerReport, ...]) -> str | None:
    ranks = {head.epsilon_rank for head in heads if head.epsilon_rank is not None}
    return " to ".join(map(str, sorted({min(ranks), max(ranks)}))) if ranks else None


@shows_progress("inspecting")
@warns_of_doubts
def inspect_model(
    model: nn.Module,
    data: DataLike,
    *,
    layers: Selection = None,
    eps: float = DEFAULT_EPS,
    angle: float = 5.0,
    dormant_below: float = 0.0,
    target: Target = None,
    forward: Forward | None = None,
) -> Inspection:
    """Measure each layer: its activation, the ranks of its neurons on the data, and their condensed lines.

    A layer is any weight that multiplies the data, and its neurons are what the next layer reads. Attention
    gives queries, keys and values, whole and by head. A neuron is dormant if its mean absolute value is at most
    ``dormant_below`` times the layer's mean (the τ of Sokar et al.).

    ``data`` is inputs, a tuple ``(X, y)``, a Dataset, or any batches, which are streamed. Each position of
    a sequence or an image is a node. ``layers`` holds names, patterns such as ``"*.mlp.fc1"``, or modules.
    ``forward(model, batch)`` calls a model that takes its batches in some other way. The model runs in
    evaluation mode, and is left as it was.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1))
    >>> _ = nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    >>> report = inspect_model(model, torch.linspace(-1, 1, 50)).layers["0"]
    >>> report.activation, report.epsilon_rank, report.line_sizes
    ('relu', 1, (8,))
    """
    check_positive("eps", eps, or_zero=True)
    check_positive("dormant_below", dormant_below, or_zero=True)
    check_angle(angle)
    with Processes(model).meeting("inspect") as meeting:
        batches = Batches(model, data, target, forward)
        traced = TracedModel(model, batches)
        chosen, skipped = select(traced, layers)
        measured = {part.name: part for layer in chosen.values() if not layer.doubt for part in (layer, *layer.heads)}
        found = read_spectra(traced, batches, measured, eps, meeting, with_activity=True)
    broken = next((name for name in measured if name in found.not_finite), None)
    if broken is not None:
        raise DataError(
            f"Layer {broken!r} gives no finite values. Check the model's weights and the scale of the data."
        )
    reports = {name: _report(layer, found, eps, angle, dormant_below) for name, layer in chosen.items()}
    notes = [*batches.notes, *traced.notes, *([Doubt(meeting.doubt)] if meeting.doubt else [])]
    for name, report in reports.items():
        if report.note:
            notes.append(f"Layer {name!r}: {report.note}")
        if report.spectrum is not None:
            notes += rank_notes(report.spectrum, eps, f"Layer {name!r}: ")
    return Inspection(reports, skipped, eps, (*notes, *_shared_notes(traced.layers, chosen)))


def _report(layer: Layer, found: LayerSpectra, eps: float, angle: float, dormant_below: float) -> LayerReport:
    spectrum = found.spectra.get(layer.name)
    weights = layer.neuron_weights()
    measurement = None if weights is None else measure_orientations(weights, angle=angle)
    activity = found.activity.get(layer.name, np.zeros(1))
    return LayerReport(
        layer=layer.name,
        kind=layer.kind,
        width=layer.width,
        activation=layer.activation,
        multiplicity=layer.multiplicity,
        epsilon_rank=count_above(spectrum, eps) if spectrum else None,
        n_lines=measurement.n_lines if measurement else None,
        line_sizes=tuple(measurement.counts.tolist()) if measurement else None,
        spectrum=spectrum,
        measurement=measurement,
        dormant_ratio=float(np.mean(activity <= dormant_below * activity.mean())) if spectrum else None,
        role=layer.role,
        heads=tuple(_report(head, found, eps, angle, dormant_below) for head in layer.heads),
        note=_note(layer, spectrum, measurement),
    )


def _note(layer: Layer, spectrum: Spectrum | None, measurement: Measurement | None) -> str | None:
    sentences = []
    if spectrum is None:
        sentences.append(f"It has no rank here, since {layer.doubt or 'it met only padding, or no finite values'}.")
    if measurement is None:
        cause = layer.weights_doubt or "it is one of several convolutions that are added up"
        sentences.append(f"Its lines are not counted, since {cause}.")
    if layer.neurons.is_guarded:
        sentences.append("Its activation holds a guard against rounding, which is read as 0.")
    if layer.neurons.bypassed and layer.outputs is None:
        sentences.append("It is read through several functions, and its rank is that of the first.")
    if len(layer.calls) > 1:
        sentences.append(f"It runs {len(layer.calls)} times in a pass, and all its outputs are pooled.")
    return " ".join(sentences) or None


def _shared_notes(layers: Mapping[str, Layer], chosen: Mapping[str, Layer]) -> list[str]:
    """Name the layers that make one set of neurons together."""
    groups = defaultdict(list)
    for name, layer in layers.items():
        groups[layer.same_as or name].append(name)
    by_cause = defaultdict(list)
    for names in groups.values():
        if len(names) > 1 and not chosen.keys().isdisjoint(names):
            is_gated = layers[names[0]].neurons.is_gated
            by_cause["gate" if is_gated else "sum"].append((" × " if is_gated else " + ").join(names))
    return [
        f"The rows of a {cause} give the rank of the neurons that they make together: {some_of(found)}."
        for cause, found in by_cause.items()
    ]
