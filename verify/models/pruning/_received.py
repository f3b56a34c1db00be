"""A group's neurons as the next layers receive them, after any pooling or normalisation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from condensation.analysis.rank import GramAccumulator, Spectrum, decides
from condensation.core import Array
from condensation.verify.models.pruning._groups import Group
from condensation.verify.models.tracing import Batch, Reading, TracedModel

_CHEAP_FACTOR_WIDTH = 512  # up to here a QR factor costs little, and gives the refit more digits


@dataclass(frozen=True, eq=False)
class Received:
    spectrum: Spectrum
    mean: Array  # (width,)

    def decides(self, eps: float | None, relative: bool) -> bool:
        """Tell whether the spectrum is precise enough for the rank at ε, if one is given."""
        if eps is None or self.spectrum.method == "svd":
            return True
        return decides(self.spectrum, eps * self.spectrum.eigenvalues[0] if relative else eps)


def each_received(traced: TracedModel, group: Group, batch: Batch, use: Callable[[Tensor], object]) -> None:
    """Hand ``use`` the (nodes, width) values. Those that several layers read in different forms are all nodes."""

    def listen(reading: Reading) -> None:
        rows = group.readers[reading.name].columns(reading.rows())
        if len(rows):
            use(rows)

    traced.run(batch, [(reader.name, "input") for reader in group.distinct_readers], listen)


def read_received(
    traced: TracedModel, group: Group, batches: Iterable[Batch], eps: float | None, relative: bool
) -> Received:
    """Take the spectrum, precisely enough to tell the rank at ε if one is given."""

    def read(*, precise: bool) -> Received:
        gram = GramAccumulator(precise=precise)
        total = np.zeros(group.width)

        def add(rows: Tensor) -> None:
            gram.add(rows)
            total[:] += rows.cpu().double().sum(dim=0).numpy()

        for batch in batches:
            each_received(traced, group, batch, add)
        spectrum = gram.spectrum()
        return Received(spectrum, total / spectrum.n_nodes)

    if group.width > _CHEAP_FACTOR_WIDTH:
        quick = read(precise=False)
        if quick.decides(eps, relative):
            return quick
    return read(precise=True)
