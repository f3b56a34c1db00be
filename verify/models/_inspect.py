"""The ε-rank and the condensed lines of each layer of a model."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from condensation.analysis._checks import check_positive
from condensation.analysis.data._dataset import DataLike, Target
from condensation.analysis.orientations._measure import Measurement, measure_orientations
from condensation.analysis.rank._accumulator import GramAccumulator
from condensation.analysis.rank._spectrum import DEFAULT_EPS, Spectrum, decompose
from condensation.multiplicity._errors import DataError, doubt
from condensation.multiplicity._result import Result, Summary, counted
from condensation.verify.models._batches import Batches, Forward
from condensation.verify.models._probe import Probe, Selection, neuron_weights
from condensation.verify.models._state import unwrap

_ROWS = 4096
GRAM_REACH = 1e-10  # a smaller ε needs the QR factor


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
    """A float64 Gram matrix for each layer, on its device, and summed over the ranks of a distributed model."""

    def __init__(self, group: Any, widths: dict[str, int], eps: float, device: torch.device) -> None:
        self.group, self.device, self.types = group, device, dict.fromkeys(widths, torch.float64)
        self.factors = {name: GramAccumulator() for name in widths if eps < GRAM_REACH and group is None}
        self.sums = {name: torch.zeros(n, n, dtype=torch.float64, device=device) for name, n in widths.items()}
        self.nodes = dict.fromkeys(widths, 0)

    def add(self, name: str, features: Tensor) -> None:
        self.types[name], count = features.dtype, features.shape[0]
        self.nodes[name] += count
        for start in range(0, count, _ROWS):
            block = (features if count <= _ROWS else features[start : start + _ROWS]).to(self.device, torch.float64)
            self.sums[name].addmm_(block.T, block)
        if name in self.factors and count and self.sums[name].trace().isfinite():
            self.factors[name].add(features)

    def spectra(self) -> dict[str, Spectrum]:
        """Return the spectra of the layers whose values were finite."""
        found = {}
        for name, total in self.sums.items():
            nodes = self.nodes[name]
            if self.group is not None:
                for part in (total, count := torch.tensor(nodes, device=self.device)):
                    torch.distributed.all_reduce(part, group=self.group)
                nodes = int(count)
            matrix, precision = total.cpu().numpy(), torch.finfo(self.types[name]).eps
            if nodes and math.isfinite(matrix.trace()):
                found[name] = (
                    self.factors[name].spectrum()
                    if name in self.factors
                    else decompose(
                        matrix / nodes, is_factor=False, n_nodes=nodes, precision=precision, with_vectors=False
                    )
                )
        return found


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
    probe = Probe(model, batches.first())
    chosen, skipped = probe.select(layers)
    grams = Grams(process_group(model), {name: layer.width for name, layer in chosen.items()}, eps, probe.device)
    probe.read(batches, chosen, grams.add)
    spectra = grams.spectra()
    for name in (name for name in chosen if name not in spectra):
        raise DataError(f"Layer {name!r} gives no finite values. Check the model's weights and the scale of the data.")
    reports, notes = {}, [*batches.notes]
    for name, layer in chosen.items():
        found, spectrum = measure_orientations(neuron_weights(layer.use.module), angle=angle), spectra[name]
        multiplicity = layer.term.multiplicity if layer.term else None
        facts = name, type(layer.use.module).__name__, layer.width, layer.activation, multiplicity
        reports[name] = LayerReport(
            *facts, spectrum._count(eps), found.n_lines, (*found.counts.tolist(),), spectrum, found
        )
        notes += [doubt(f"Layer {name!r}: {message}") for message in spectrum._doubts(eps)]
        if layer.activation == "unknown":
            notes.append(f"Layer {name!r} feeds {layer.use.lost_at}, so its rank is taken before any activation.")
        if layer.use.branches:
            notes.append(f"Layer {name!r} is read through several functions, and its rank is that of the first.")
        if layer.calls > 1:
            notes.append(f"Layer {name!r} runs {layer.calls} times in a pass, and all its outputs are pooled.")
    return Inspection(reports, skipped, eps, tuple(notes))
