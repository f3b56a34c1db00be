"""The Gram spectra of a model's layers on data, pooled over the processes of a distributed model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from condensation.analysis.rank import GramAccumulator, Spectrum, added_up, decides, eigenvalue_spectrum
from condensation.core import Array, DataError
from condensation.verify.models.tracing import Batch, Layer, Reading, Site, TracedModel
from condensation.verify.models.watching._processes import Meeting


@dataclass(eq=False)
class LayerSpectra:
    """What one pass over the data showed."""

    spectra: dict[str, Spectrum] = field(default_factory=dict)  # of the layers that gave finite values
    not_finite: set[str] = field(default_factory=set)
    activity: dict[str, Array] = field(default_factory=dict)  # each neuron's sum of absolute values, on request
    output: Any = None  # of the last batch


def read_spectra(
    traced: TracedModel,
    batches: Iterable[Batch],
    layers: Mapping[str, Layer],
    eps: float,
    meeting: Meeting,
    *,
    with_activity: bool = False,
    on_preactivation: Callable[[Reading], None] | None = None,
) -> LayerSpectra:
    """Take each layer's spectrum. Layers that make the same neurons are read once.

    A layer whose Gram matrix cannot decide the rank at ε is read again, into a QR factor. Factors cannot
    be summed across processes, so a distributed model keeps the first reading and its warning.
    """
    twins = {name: layer.same_as for name, layer in layers.items() if layer.same_as in layers}
    own = {name: layer for name, layer in layers.items() if name not in twins}
    found = _Pass(own, precise=False, with_activity=with_activity).run(traced, batches, meeting, on_preactivation)
    undecided = {
        name: own[name]
        for name, spectrum in found.spectra.items()
        if spectrum.method == "gram" and not decides(spectrum, eps)
    }
    if undecided and not meeting.is_shared:
        found.spectra |= _Pass(undecided, precise=True).run(traced, batches, Meeting()).spectra
    for name, twin in twins.items():
        if twin in found.spectra:
            found.spectra[name] = found.spectra[twin]
        if twin in found.activity:
            found.activity[name] = found.activity[twin]
        if twin in found.not_finite:
            found.not_finite.add(name)
    return found


class _Pass:
    def __init__(self, layers: Mapping[str, Layer], *, precise: bool, with_activity: bool = False) -> None:
        self._layers = layers
        self._grams = {name: GramAccumulator(precise=precise) for name in layers}
        self._found = LayerSpectra()
        if with_activity:
            self._found.activity = {name: np.zeros(layer.width) for name, layer in layers.items()}

    def run(
        self,
        traced: TracedModel,
        batches: Iterable[Batch],
        meeting: Meeting,
        on_preactivation: Callable[[Reading], None] | None = None,
    ) -> LayerSpectra:
        def listen(reading: Reading) -> None:
            if reading.site == "neurons":
                self._add(reading)
            elif on_preactivation is not None:
                on_preactivation(reading)

        found = self._found
        sites: list[Site] = ["neurons"] if on_preactivation is None else ["preactivation", "neurons"]
        for batch in batches:
            found.output = None  # a language model's output is large
            found.output = traced.run(batch, [(name, site) for name in self._layers for site in sites], listen)
        if meeting.is_shared:
            self._pool(meeting)
        for name in list(self._grams):
            if (spectrum := eigenvalue_spectrum(self._grams.pop(name))) is not None:
                found.spectra[name] = spectrum
        return found

    def _pool(self, meeting: Meeting) -> None:
        """Sum layer by layer, by name: a router may have sent each process's data to other experts."""
        own = [(name, layer.width) for name, layer in self._layers.items()]
        layers_by_process = meeting.gather(own)
        if not meeting.is_shared:
            return
        for name, width in sorted(set().union(*layers_by_process)):
            is_own = (name, width) in own
            gram = self._grams.pop(name, None) if is_own else GramAccumulator(precise=False)
            gram = added_up(gram, width, meeting.add_up)
            activity = meeting.add_up(
                self._found.activity[name] if is_own and self._found.activity else np.zeros(width)
            )
            if is_own and gram is None:
                self._found.not_finite.add(name)
            elif is_own and gram is not None:
                self._grams[name] = gram
                if self._found.activity:
                    self._found.activity[name] = activity

    def _add(self, reading: Reading) -> None:
        name, rows = reading.name, reading.rows()
        if name not in self._grams or not len(rows):
            return
        try:
            self._grams[name].add(rows)
        except DataError:
            del self._grams[name]
            self._found.not_finite.add(name)
        if name in self._found.activity:
            self._found.activity[name] += rows.abs().sum(dim=0, dtype=torch.float32).cpu().numpy()
