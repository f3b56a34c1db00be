"""The Gram spectra of a model's layers on data, pooled over the processes of a distributed model."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from condensation.analysis.rank import GramAccumulator, Spectrum, decides, eigenvalue_spectrum
from condensation.core import Array, DataError
from condensation.verify.models.tracing._batches import Batch
from condensation.verify.models.tracing._forward_trace import LayerCall
from condensation.verify.models.tracing._traced_model import Layer, TracedModel


class Reading(NamedTuple):
    """What one pass over the data showed."""

    spectra: dict[str, Spectrum]  # of the layers whose values were finite
    output: Any  # of the last batch
    calls: list[LayerCall]  # of the last batch


def process_group(model: nn.Module) -> Any:
    """Return the processes that train this model together, or ``None`` if it is not distributed."""
    model = getattr(model, "_orig_mod", model)
    return model.process_group if isinstance(model, nn.parallel.DistributedDataParallel) else None


def read_spectra(
    traced: TracedModel,
    batches: Iterable[Batch],
    layers: Mapping[str, Layer],
    eps: float,
    group: Any,
    *,
    keep: bool = False,
) -> Reading:
    """Take each layer's spectrum. With ``keep``, the calls hold on to their inputs and pre-activations.

    A layer whose Gram matrix cannot decide the rank at ε is read again, into a QR factor. Factors cannot
    be summed across processes, so a distributed model keeps the first reading and its warning.
    """
    reading = _read(traced, batches, layers, group, precise=False, keep=keep)
    undecided = {name: layers[name] for name, spectrum in reading.spectra.items() if not decides(spectrum, eps)}
    if undecided and group is None:
        reading.spectra.update(_read(traced, batches, undecided, None, precise=True, keep=False).spectra)
    return reading


def _read(
    traced: TracedModel, batches: Iterable[Batch], layers: Mapping[str, Layer], group: Any, *, precise: bool, keep: bool
) -> Reading:
    grams = {name: GramAccumulator(precise=precise) for name in layers}

    def add(name: str, features: Tensor) -> None:
        if name in grams and len(features):
            try:
                grams[name].add(features)
            except DataError:  # the values are not finite
                del grams[name]

    def add_up(array: Array) -> Array:
        total = torch.tensor(array, device=traced.device)
        torch.distributed.all_reduce(total, group=group)
        return total.cpu().numpy()

    output, calls = traced.read(batches, layers, add, keep=keep)
    spectra = {}
    for name, layer in layers.items():
        spectrum = eigenvalue_spectrum(grams.get(name), layer.width, None if group is None else add_up)
        if spectrum is not None:
            spectra[name] = spectrum
    return Reading(spectra, output, calls)
