"""The ε-rank and the condensed lines of each layer of a model."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import Measurement, measure_orientations
from condensation.analysis.rank import DEFAULT_EPS, Spectrum, count_above, warn_of_rank
from condensation.core import DataError, Result, Summary, check_positive, counted
from condensation.verify.models._spectra import process_group, read_spectra
from condensation.verify.models.tracing._batches import Batches, Forward
from condensation.verify.models.tracing._preserve import unwrap
from condensation.verify.models.tracing._traced_model import Selection, TracedModel, neuron_weights


@dataclass(frozen=True, eq=False, repr=False)
class LayerReport(Result):
    """One layer of an inspected model."""

    layer: str  # the weight module's name
    kind: str
    width: int
    activation: str
    multiplicity: int | None
    epsilon_rank: int  # after the activation
    n_lines: int
    line_sizes: tuple[int, ...]
    spectrum: Spectrum
    measurement: Measurement


_COLUMNS = ("layer", "kind", "width", "activation", "multiplicity", "epsilon_rank", "n_lines", "line_sizes")


@dataclass(frozen=True, eq=False, repr=False)
class Inspection(Result):
    """The layers of a model, in the order in which they run."""

    layers: dict[str, LayerReport]
    skipped: dict[str, str]  # each with its reason
    eps: float
    notes: tuple[str, ...]

    def _table(self) -> dict[str, list[Any]]:
        return {column: [getattr(report, column) for report in self.layers.values()] for column in _COLUMNS}

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each layer."""
        import pandas as pd

        return pd.DataFrame(self._table())

    def _summary(self) -> Summary:
        title = f"{counted(len(self.layers), 'layer')} at ε = {self.eps:g}"
        return Summary(title, {}, self._table(), (*skipped_notes(self.skipped), *self.notes))


def skipped_notes(skipped: dict[str, str], verb: str = "Skipped") -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason].append(name or "the model")
    return [f"{verb} {', '.join(names)}: {reason.rstrip('.')}." for reason, names in by_reason.items()]


def inspect_model(
    model: nn.Module,
    data: DataLike,
    *,
    layers: Selection = None,
    eps: float = DEFAULT_EPS,
    angle: float = 5.0,
    target: Target = None,
    forward: Forward | None = None,
) -> Inspection:
    """Measure each Linear and Conv layer: its activation, its ε-rank on the data, and its condensed lines.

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
    batches = Batches(unwrap(model), data, target, forward)
    traced = TracedModel(model, batches.first())
    chosen, skipped = traced.select(layers)
    spectra = read_spectra(traced, batches, chosen, eps, process_group(model)).spectra
    unusable = [name for name in chosen if name not in spectra]
    if unusable:
        raise DataError(
            f"Layer {unusable[0]!r} gives no finite values. Check the model's weights and the scale of the data."
        )
    reports, notes = {}, [*batches.notes]
    for name, layer in chosen.items():
        found, spectrum = measure_orientations(neuron_weights(layer.call.module), angle=angle), spectra[name]
        multiplicity = layer.term.multiplicity if layer.term else None
        facts = name, type(layer.call.module).__name__, layer.width, layer.activation, multiplicity
        reports[name] = LayerReport(
            *facts, count_above(spectrum, eps), found.n_lines, (*found.counts.tolist(),), spectrum, found
        )
        notes += warn_of_rank(spectrum, eps, f"Layer {name!r}: ")
        if layer.activation == "unknown":
            notes.append(f"Layer {name!r} feeds {layer.call.lost_at}, so its rank is taken before any activation.")
        if layer.call.branches:
            notes.append(f"Layer {name!r} is read through several functions, and its rank is that of the first.")
        if layer.n_calls > 1:
            notes.append(f"Layer {name!r} runs {layer.n_calls} times in a pass, and all its outputs are pooled.")
    return Inspection(reports, skipped, eps, tuple(notes))
