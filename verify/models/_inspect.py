"""The ε-rank and the condensed lines of each layer of a model."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from condensation.analysis._checks import check_positive
from condensation.analysis.data._dataset import DataLike, Target
from condensation.analysis.orientations._measure import Measurement, measure_orientations
from condensation.analysis.rank._accumulator import GramAccumulator
from condensation.analysis.rank._spectrum import DEFAULT_EPS, Spectrum
from condensation.multiplicity._errors import DataError, doubt
from condensation.multiplicity._result import Result, Summary, counted
from condensation.verify.models._batches import Batches, Forward
from condensation.verify.models._probe import Probe, Selection, neuron_weights
from condensation.verify.models._state import unwrap

_GRAM_REACH = 1e-10  # a smaller ε needs the QR factor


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


class Grams:
    """A Gram matrix for each layer, summed over the ranks of a DistributedDataParallel model."""

    def __init__(self, model: nn.Module, names: Iterable[str], eps: float) -> None:
        self.group = process_group(model)
        precise = eps < _GRAM_REACH and self.group is None
        self.grams = {name: GramAccumulator(precise=precise) for name in names}
        self.failures: dict[str, str] = {}

    def add(self, name: str, features: Tensor) -> None:
        try:
            if len(features):
                self.grams[name].add(features)
        except DataError as error:
            self.failures[name] = f"Layer {name!r} gives values that are not finite: {error}"

    def spectra(self, widths: dict[str, int], device: torch.device) -> dict[str, Spectrum]:
        """Return the spectra of the layers whose values were finite on every rank."""
        for name, gram in self.grams.items() if self.group is not None else ():
            packed = torch.zeros(widths[name] ** 2 + 2, dtype=torch.float64, device=device)
            if gram._matrix is not None:
                packed[:-2] = torch.from_numpy(gram._matrix.ravel())
            packed[-2], packed[-1] = gram._nodes, name in self.failures
            torch.distributed.all_reduce(packed, group=self.group)
            gram._matrix, gram._nodes = packed[:-2].cpu().numpy().reshape(widths[name], -1), int(packed[-2])
            if packed[-1]:
                self.failures.setdefault(name, f"Layer {name!r} gives values that are not finite on another rank.")
        return {name: gram._eigenvalues() for name, gram in self.grams.items() if name not in self.failures}


def process_group(model: nn.Module) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.process_group if isinstance(model, nn.parallel.DistributedDataParallel) else None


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

    >>> model = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1))
    >>> _ = nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    >>> report = inspect_model(model, torch.linspace(-1, 1, 50)).layers["0"]
    >>> report.activation, report.epsilon_rank, report.line_sizes
    ('relu', 1, (8,))
    """
    check_positive("eps", eps, or_zero=True)
    batches = Batches(unwrap(model), data, target, forward)
    probe = Probe(model, batches.first()[0])
    chosen, skipped = probe.select(layers)
    grams = Grams(model, chosen, eps)
    probe.read(batches, chosen, grams.add)
    spectra = grams.spectra({name: layer.width for name, layer in chosen.items()}, probe.device)
    for failure in grams.failures.values():
        raise DataError(f"{failure} Check the model's weights and the scale of the data.")
    reports, notes = {}, []
    for name, layer in chosen.items():
        found, spectrum = measure_orientations(neuron_weights(layer.use.module), angle=angle), spectra[name]
        multiplicity = layer.term.multiplicity if layer.term else None
        facts = name, type(layer.use.module).__name__, layer.width, layer.activation, multiplicity
        reports[name] = LayerReport(
            *facts, spectrum._count(eps), found.n_lines, (*found.counts.tolist(),), spectrum, found
        )
        notes += [doubt(f"Layer {name!r}: {message}") for message in spectrum._doubts(eps)]
        if layer.calls > 1:
            notes.append(f"Layer {name!r} runs {layer.calls} times in a pass, and all its outputs are pooled.")
    return Inspection(reports, skipped, eps, tuple(notes))
