"""Maxima that are not isolated, but form a circle or more. Neurons still condense, anywhere on such a family."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.geometry import unit, upright
from condensation.analysis.orientations._landscape import Destinations, Landscape
from condensation.analysis.orientations._scaling import rescaled
from condensation.analysis.orientations.solvers._curvature import hessians
from condensation.core import Array, Indices, Result, counted, percent, some_of

_FLAT = 1e-4  # a curvature, as a gap
_SAME_HEIGHT = 1e-6
_APART = 1e-3  # the cosine below which two neurons lie in subspaces at right angles
_IN_SPAN = 1e-4  # of the largest singular value of a family's neurons
_TRIED = 3  # neurons of each family, for its dimension


@dataclass(frozen=True, eq=False, repr=False)
class Family(Result):
    """Directions that all attract equally. They are those of a subspace at which F has this strength."""

    dimension: int  #: 1 for a circle of lines
    subspace: Array  #: (j, D), orthonormal rows that span it
    strength: float  #: as that of a line
    gap: float  #: as that of a line, across the family
    share: float  #: the part of all neurons that ends on it


def family_in_words(family: Family, coordinates: tuple[str, ...]) -> str:
    used = [name for name, column in zip(coordinates, family.subspace.T, strict=True) if abs(column).max() > _APART]
    shape = "a circle" if family.dimension == 1 else f"a family of dimension {family.dimension}"
    place = f"a subspace of {counted(len(family.subspace), 'dimension')}, within {some_of(used, 6)}"
    return f"{percent(family.share)} of the neurons end on {shape}, in {place}"


def families_of(landscape: Landscape, neurons: Destinations, log_factor: float) -> tuple[Family, ...]:
    """Describe the families that simulated neurons have reached, the strongest first."""
    landscape, axes = landscape.span or (landscape, np.eye(landscape.form.dim))
    ends, found = neurons.ends, []
    a, heights, slopes = landscape.slope(ends)
    for group in _groups(unit(ends), heights):
        _, sizes, subspace = np.linalg.svd(unit(ends[group]), full_matrices=False)
        subspace = subspace[sizes > _IN_SPAN * sizes[0]]
        if not 1 < len(subspace) < len(group):  # a line, or too few neurons to tell the span
            continue
        k = group[:_TRIED]
        matrices = hessians(landscape, ends[k], a[k], heights[k], slopes[k])
        gaps = -np.linalg.eigvalsh(matrices) / (landscape.form.order * heights[k, None])
        if dimension := int(np.median((gaps < _FLAT).sum(axis=1))):
            strength = float(rescaled(heights[k[:1]], log_factor)[0])
            gap = float(gaps[gaps >= _FLAT].min(initial=1.0)) / (2 if landscape.form.outputs > 1 else 1)
            found.append(Family(dimension, upright(subspace @ axes), strength, gap, len(group) / neurons.n_neurons))
    return tuple(sorted(found, key=lambda family: -family.strength))


def _groups(u: Array, heights: Array) -> list[Indices]:
    """Join neurons of one height, unless they lie in subspaces at right angles, as those of two frequencies do."""
    from scipy.sparse.csgraph import connected_components

    is_linked = (np.abs(u @ u.T) > _APART) & (np.abs(heights - heights[:, None]) <= _SAME_HEIGHT * heights)
    count, labels = connected_components(is_linked, directed=False)
    return [np.flatnonzero(labels == label) for label in range(count)]
