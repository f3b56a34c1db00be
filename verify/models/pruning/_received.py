"""A group's neurons as the next layers receive them, after any pooling or normalisation."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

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


def read_received(
    traced: TracedModel, group: Group, batches: Iterable[Batch], eps: float | None, relative: bool
) -> Received:
    """Take the spectrum, precisely enough to tell the rank at ε if one is given.

    Where several layers read the neurons in different forms, the rows of all those forms count.
    """

    def read(*, precise: bool) -> Received:
        gram = GramAccumulator(precise=precise)
        total = np.zeros(group.width)

        def add(reading: Reading) -> None:
            rows = group.readers[reading.name].columns(reading.rows())
            if len(rows):
                gram.add(rows)
                total[:] += rows.cpu().double().sum(dim=0).numpy()

        for batch in batches:
            traced.run(batch, [(reader.name, "input") for reader in group.distinct_readers], add)
        spectrum = gram.spectrum()
        return Received(spectrum, total / spectrum.n_nodes)

    if group.width > _CHEAP_FACTOR_WIDTH:
        quick = read(precise=False)
        if quick.decides(eps, relative):
            return quick
    return read(precise=True)
