"""The lines that the long neurons of a layer have formed, at some moment of a run."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.geometry import angles_between, length, representatives, unit, upright
from condensation.analysis.orientations._measure import measure_orientations
from condensation.analysis.run import ALIGNED, long_neurons
from condensation.core import Array, Mask

_ANGLES = ALIGNED, 3 * ALIGNED  # within which neurons are grouped, the first that serves
_MOST_ON_LINES = 2 / 3  # of the long neurons
_HANDFUL = 4  # lines
_FEW = 1 / 4  # of the layer: so few long neurons have run ahead, and each is a line even if it is alone
_DOMINANT = 2.0  # a singular value that is this many times the next marks a direction that neurons lean towards
_MOST_GROUPED = 2000


@dataclass(frozen=True, eq=False)
class Formed:
    lines: Array  # (k, D), the heaviest first; none if the neurons scatter
    orientations: Array  # (j, D)
    shares: Array  # (k,), parts of all neurons
    unlisted: float  # the part of all neurons that is long, but on no line
    scatter: float  # the median angle of the long neurons to the nearest line, in degrees


def formed_lines(w: Array) -> Formed:
    """Take (m, D) weights. Neurons that only lean towards one direction have it as their line, with much scatter."""
    w = w[:: 1 + len(w) // _MOST_GROUPED]
    rows = w[long_neurons(w)]
    rows = rows / (np.abs(rows).max(initial=0) or 1)
    are_few = len(rows) <= max(1, _FEW * len(w), min(_HANDFUL, len(w) / 2))
    groups = _groups(rows, are_few=are_few) if len(rows) else []
    groups.sort(key=lambda group: -length(rows[group].ravel()))
    lines = upright(np.reshape([_main_direction(rows[group]) for group in groups], (-1, w.shape[1])))
    sides = [
        side * line + 0.0
        for line, group in zip(lines, groups, strict=True)
        for side in (1, -1)
        if (side * rows[group] @ line > 0).any()
    ]
    counts = np.array([group.sum() for group in groups])
    angles = angles_between(unit(rows), lines, signed=False).min(axis=1, initial=90.0)
    scatter = float(np.median(angles)) if len(rows) else 90.0
    unlisted = float(len(rows) - counts.sum()) / len(w)
    return Formed(lines, np.reshape(sides, (-1, w.shape[1])), counts / len(w), unlisted, scatter)


def _groups(rows: Array, *, are_few: bool) -> list[Mask]:
    first = representatives(unit(rows), np.radians(ALIGNED), signed=False)
    leaders, counts = np.unique(first, return_counts=True)
    if are_few or (len(leaders) <= _HANDFUL and counts.min() > 1):  # too few neurons to stand out from chance
        return [first == k for k in leaders]
    for angle in _ANGLES:
        found = measure_orientations(rows, angle=angle)
        if found.counts.sum() >= _MOST_ON_LINES * len(rows):
            return [found.labels == k for k in range(found.n_lines)]
    sizes = np.linalg.svd(rows, compute_uv=False)
    return [np.ones(len(rows), dtype=bool)] if len(sizes) == 1 or sizes[0] >= _DOMINANT * sizes[1] else []


def _main_direction(rows: Array) -> Array:
    """Longer neurons count for more, as less of them is still their random start."""
    return np.asarray(np.linalg.svd(rows, full_matrices=False)[2][0])
