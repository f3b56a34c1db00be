"""Count the lines that a layer's neurons lie on, with no sight of any prediction."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from condensation.analysis.geometry import degrees, length, unit, upright
from condensation.analysis.orientations._neuron_rows import neuron_rows
from condensation.analysis.run import MOST_NEURONS
from condensation.core import (
    Array,
    DataError,
    Indices,
    Mask,
    Result,
    SettingError,
    Summary,
    check_positive,
    counted,
    frame_of_lines,
    named_direction,
    shows_progress,
)

MOST_PRINTED_LINES = 10
_CHANCE = 1e-3
_COVERING_COSINE = 0.95  # Zhang and Xu's, for the effective ratio


@dataclass(frozen=True, eq=False, repr=False)
class Measurement(Result):
    """The lines that neurons were found on, the fullest first."""

    lines: Array  #: (k, D), unit rows
    counts: Indices  #: (k,), neurons on each line
    spreads: Array  #: (k,), their root-mean-square angle to it, in degrees
    orientations: Array  #: (j, D), the sides of the lines that hold a neuron
    labels: Indices  #: (m,), each neuron's line, or −1
    unassigned: Indices  #: the neurons on no line, those that did not grow among them
    angle: float
    stable: bool  #: the count of lines is the same at half and at twice the angle
    notes: tuple[str, ...]
    _directions: Array  # (m, D)
    _coordinates: tuple[str, ...]  # (D,), names

    _derived = ("n_lines", "n_orientations")

    @property
    def n_lines(self) -> int:
        return len(self.lines)

    @property
    def n_orientations(self) -> int:
        return len(self.orientations)

    def effective_ratio(self) -> float:
        """Return Zhang and Xu's effective ratio: the directions that cover all neurons, as a part of their number.

        A direction covers the neurons at a cosine above 0.95 to it. The directions are those of neurons, chosen
        greedily, so a smaller cover may exist. A neuron whose weights are all 0 needs none.
        """
        u = self._directions[self._directions.any(axis=1)]
        near = _neighbours(u, _COVERING_COSINE, signed=True)
        uncovered = np.ones(len(u), dtype=bool)
        reach = near.sum(axis=1)
        count = 0
        while reach.max(initial=0) > 1:
            covered = near[reach.argmax()] & uncovered
            uncovered &= ~covered
            reach -= near[covered].sum(axis=0)
            count += 1
        return (count + int(uncovered.sum())) / len(self._directions)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each line: its neurons, their spread, and its coordinates."""
        return frame_of_lines({"neurons": self.counts, "spread": self.spreads}, self.lines, self._coordinates)

    def _answer(self) -> str:
        n_neurons = len(self.labels)
        if not self.n_lines:
            return (
                f"The neurons have not condensed: no group of them points the same way to within "
                f"{self.angle:.3g}°. A larger `angle` looks for looser groups."
            )
        answer = f"{self.counts.sum()} of the {n_neurons} neurons have condensed on {counted(self.n_lines, 'line')}."
        return answer if self.stable else f"{answer} That count depends on `angle`, so look at `plot.cosine_map`."

    def _summary(self) -> Summary:
        facts = {
            "orientations": f"{self.n_orientations}, counting the two sides of a line apart",
            "unassigned": f"{len(self.unassigned)} of {len(self.labels)} neurons",
            "angle": f"{self.angle:.3g}°, within which a neuron is on a line",
        }
        table = {
            "line": range(1, self.n_lines + 1),
            "neurons": self.counts,
            "spread (°)": self.spreads,
            "direction": [named_direction(line, self._coordinates) for line in self.lines],
        }
        title = f"Measured: {counted(self.n_lines, 'line')}"
        return Summary(self._answer(), title, facts, table, self.notes, most_rows=MOST_PRINTED_LINES)


@shows_progress("grouping neurons")
def measure_orientations(
    weights_or_layer: Any,
    *,
    initial: Any = None,
    min_growth: float = 10.0,
    angle: float = 5.0,
    part: str | None = None,
    head: int | None = None,
) -> Measurement:
    """Cluster neurons, given as (m, D) rows or as a linear, convolution or attention layer, into lines.

    The rule: take the neuron with the most others within ``angle`` degrees of its line, centre the
    line on that group, set the group aside, and repeat. A group is a line if it has two neurons or more,
    stands clear of the lines before it, and would arise among random weights less than once in 1000
    layers. With ``initial`` weights, only neurons that grew ``min_growth``-fold take part.
    Of an ``nn.MultiheadAttention``, ``part`` picks the "query", "key" or "value" rows, and ``head`` one head.

    >>> found = measure_orientations([[1, 2], [-2, -4], [3, 6], [1, 0], [5, 0], [1, -1]])
    >>> found.counts.tolist(), found.n_orientations, found.unassigned.tolist()
    ([3, 2], 3, [5])
    """
    check_positive("min_growth", min_growth, or_zero=True)
    check_angle(angle)
    w = neuron_rows("the weights", weights_or_layer, part, head)
    if len(w) > MOST_NEURONS:
        raise SettingError(f"{len(w):,} neurons pass the limit of {MOST_NEURONS:,} for clustering. Take a subset.")
    active = length(w) > 0
    if initial is not None:
        start = neuron_rows("`initial`", initial, *((part, head) if hasattr(initial, "in_proj_weight") else ()))
        if start.shape != w.shape:
            raise DataError(f"`initial` must have the shape of the weights, {w.shape}, not {start.shape}.")
        active &= length(w) >= min_growth * length(start)
    u = unit(w)
    lines, found = _cluster(u[active], angle)
    labels = np.full(len(w), -1)
    labels[active] = found
    counts = [len(_cluster(u[active], angle * factor)[0]) for factor in (0.5, 2)]
    stable = counts == [len(lines)] * 2
    cosines = [u[labels == k] @ line for k, line in enumerate(lines)]
    sides = [
        side * line + 0.0 for line, c in zip(lines, cosines, strict=True) for side in (1, -1) if (side * c > 0).any()
    ]
    looseness = (
        f"The count of lines depends on the angle: {counts[0]} within {angle / 2:.2g}°, and {counts[1]} within "
        f"{2 * angle:.2g}°."
    )
    return Measurement(
        lines,
        np.array([len(c) for c in cosines], dtype=np.intp),
        np.array([np.sqrt(np.mean(degrees(np.abs(c)) ** 2)) for c in cosines]),
        np.reshape(sides, (-1, w.shape[1])),
        labels,
        np.flatnonzero(labels < 0),
        float(angle),
        stable,
        () if stable else (looseness,),
        u,
        _coordinate_names(weights_or_layer, w.shape[1]),
    )


def _coordinate_names(weights_or_layer: Any, dim: int) -> tuple[str, ...]:
    has_bias = any(getattr(weights_or_layer, name, None) is not None for name in ("bias", "in_proj_bias"))
    names = tuple(f"w{k + 1}" for k in range(dim))
    return (*names[:-1], "bias") if has_bias else names


def with_names(measurement: Measurement, coordinates: tuple[str, ...]) -> Measurement:
    """Return a measurement that prints its lines with these names."""
    return replace(measurement, _coordinates=coordinates)


def neuron_directions(measurement: Measurement) -> Array:
    """Return the (m, D) unit directions of the neurons that were clustered."""
    return measurement._directions


def check_angle(angle: float) -> None:
    check_positive("angle", angle)
    if angle > 45:
        raise SettingError(f"`angle` is in degrees and must be at most 45, not {angle}.")


def line_sizes(w: Array, angle: float) -> list[int]:
    """Return only the ``counts`` of ``measure_orientations``, in a small part of its time."""
    sizes = np.sqrt(np.einsum("ij,ij->i", w, w))
    u = w[sizes > 0] / sizes[sizes > 0, None]
    if len(u) <= 2048 and np.count_nonzero(np.abs(u @ u.T) >= np.cos(np.radians(angle))) <= len(u):
        return []
    labels = _cluster(u, angle)[1]
    return [int(count) for count in np.bincount(labels[labels >= 0])]


def _neighbours(u: Array, least_cosine: float, *, signed: bool) -> Mask:
    near = np.empty((len(u), len(u)), dtype=bool)
    for start in range(0, len(u), 512):
        cosines = u[start : start + 512] @ u.T
        near[start : start + 512] = (cosines if signed else np.abs(cosines)) >= least_cosine
    return near


def _cluster(u: Array, angle: float) -> tuple[Array, Indices]:
    limit = np.cos(np.radians(angle))
    near = _neighbours(u, limit, signed=False)
    free, neighbours = np.ones(len(u), dtype=bool), near.sum(axis=1)
    groups: list[tuple[Array, Indices, float]] = []
    while free.any() and neighbours[seed := np.where(free, neighbours, -1).argmax()] >= 2:
        centre, members = u[seed], np.flatnonzero(near[seed] & free)
        for _ in range(3):
            # The median is not pulled aside by neurons that are still on their way.
            centre = unit(np.median(u[members] * np.sign(u[members] @ centre)[:, None], axis=0))
            members = np.flatnonzero(free & ((np.abs(u @ centre) >= limit) | (np.arange(len(u)) == seed)))
        radii = np.sort(degrees(np.abs(u[members] @ centre)))
        radius = float(np.median(radii))
        clear = all(degrees(np.abs(centre @ other)) > max(angle, 3 * (radius + r)) for other, _, r in groups)
        if clear and _beyond_chance(radii, len(u) - sum(len(group[1]) for group in groups), u.shape[1]):
            groups.append((centre, members, radius))
        free[members] = False
        neighbours -= near[members].sum(axis=0)
    groups.sort(key=lambda group: -len(group[1]))
    labels = np.full(len(u), -1)
    for k, (_, members, _) in enumerate(groups):
        labels[members] = k
    return upright(np.reshape([group[0] for group in groups], (-1, u.shape[1]))), labels


def _beyond_chance(radii: Array, among: int, dim: int) -> bool:
    """Test whether the closest k members, for some k, are too close for ``among`` random directions."""
    from scipy.special import bdtrc, betainc, gammaln

    if dim == 1 or len(radii) < 2:
        return len(radii) >= 2
    others = np.arange(1, len(radii))
    diameters = np.radians(np.minimum(radii[1:] * np.where(others < 4, 2, 1), 90))
    cap = betainc((dim - 1) / 2, 0.5, np.sin(diameters) ** 2)
    # torch's default weights fill a cube. Its corners hold this many times their share, which shows in a wide layer.
    crowding = np.exp(min(dim / 2 * np.log(np.pi * dim / 4) - gammaln(dim / 2 + 1), np.log(10)))
    cap = np.where(among * cap > 3, np.maximum(cap, np.minimum(crowding * cap, 0.5)), cap)
    return bool(among * len(others) * bdtrc(others - 1, among - 1, cap).min() < _CHANCE)
