"""Choose the neurons that stay, and the weights with which they stand in for the others."""

import math
from dataclasses import dataclass, replace

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.orientations import measure_orientations
from condensation.analysis.rank import (
    Ranking,
    Spectrum,
    compress,
    count_above,
    gram_factor,
    least_squares,
    least_squares_from_gram,
    rank_neurons,
)
from condensation.core import Array, Indices
from condensation.verify.models.pruning._received import Received

# Of the largest singular value. Neurons that are chosen by direction alone can be all but dependent, and a fit down to
# the precision floor would give them huge weights, which distort the directions of the next layer.
_MERGE_CUTOFF = 1e-6


@dataclass(frozen=True, eq=False)
class KeptNeurons:
    kept: Indices
    readout: Array  # (width, K), with 0 for the neurons that go
    bound: float = math.nan
    paper_bound: float = math.nan
    shift: Array | None = None  # (K,), to add to the readers' biases


def _spread(kept: Indices, coefficients: Array, width: int) -> Array:
    readout = np.zeros((width, coefficients.shape[1]))
    readout[kept] = coefficients
    return readout


def by_rank(spectrum: Spectrum, readout: Array, eps: float) -> KeptNeurons:
    """Keep as many neurons as the ε-rank, and at least one, as in the proof of Theorem 3.1."""
    width = len(readout)
    rank = max(1, count_above(spectrum, eps))
    found = compress(spectrum, readout, rank=rank)
    paper_bound = max(found.paper_bound, float((readout**2).sum() * (rank + 1) * (width - rank) ** 2 * eps))
    return KeptNeurons(found.kept, _spread(found.kept, found.coefficients, width), found.bound, paper_bound)


def ranking_of(received: Received, readout: Array, count: int, may_shift: bool) -> tuple[Ranking, Array]:
    """Order the neurons by what they add, and return their Gram matrix too. A bias can take over their means."""
    factor = gram_factor(received.spectrum)
    gram = factor.T @ factor
    if may_shift:
        gram -= np.outer(received.mean, received.mean)
    return rank_neurons(gram, readout, count, floor=received.spectrum.precision_floor), gram


def by_width(received: Received, readout: Array, width: int, may_shift: bool) -> KeptNeurons:
    """Keep the neurons that matter most to the readers, unless the theorem's choice, whose bound holds, is better."""
    found = compress(received.spectrum, readout, rank=width)
    theorems = KeptNeurons(
        found.kept, _spread(found.kept, found.coefficients, len(readout)), found.bound, found.paper_bound
    )
    if width == len(readout):
        return theorems
    ranking, gram = ranking_of(received, readout, width, may_shift)
    useful = ranking.order[: ranking.n_independent]
    coefficients = least_squares_from_gram(gram[np.ix_(useful, useful)], gram[useful] @ readout)
    fitted = _spread(useful, coefficients, len(readout))
    change = readout - fitted
    if (change * (gram @ change)).sum() >= found.error:
        return theorems
    return replace(
        theorems, kept=np.sort(ranking.order), readout=fitted, shift=received.mean @ change if may_shift else None
    )


def by_merging(w: Array, spectrum: Spectrum, readout: Array, angle: float) -> KeptNeurons:
    """Let the neuron of median length stand for each direction. Equal neurons get the sum of their output weights."""
    found = measure_orientations(w, angle=angle)
    chosen = found.unassigned.tolist()
    for k, line in enumerate(found.lines):
        for side in (1, -1):
            members = np.flatnonzero((found.labels == k) & (side * w @ line > 0))
            if len(members):
                chosen.append(members[np.argsort(length(w[members]))][len(members) // 2])
    kept = np.sort(chosen)
    factor = gram_factor(spectrum)
    lost = factor @ readout - factor[:, kept] @ readout[kept]
    coefficients = readout[kept] + least_squares(factor[:, kept], lost, cutoff=_MERGE_CUTOFF)
    return KeptNeurons(kept, _spread(kept, coefficients, len(readout)))
