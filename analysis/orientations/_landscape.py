"""The height that a growing neuron climbs, and the set that it climbs on."""

from dataclasses import dataclass, field, replace

import numpy as np

from condensation.analysis._checks import Array
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._geometry import unit


@dataclass(frozen=True, eq=False)
class Landscape:
    """|F| on the unit sphere; or F itself, where an offset has fixed the sign of every readout."""

    form: Form
    one_sided: bool

    @property
    def symmetric(self) -> bool:
        """Whether w and −w are equally high."""
        return not self.one_sided or self.form.order % 2 == 0

    @property
    def compact(self) -> "Landscape":
        return replace(self, form=self.form.compact)

    def readout(self, values: Array) -> Array:
        """Return the output weights a that a neuron settles on, which make a·F the height."""
        return np.ones_like(values) if self.one_sided else unit(values)

    def height(self, w: Array) -> Array:
        values = self.form.values(w)
        return np.asarray((self.readout(values) * values).sum(axis=1))

    def retract(self, w: Array) -> Array:
        return unit(w)

    def slope(self, w: Array) -> tuple[Array, Array, Array]:
        """Return the readout, the height, and the height's gradient along the set."""
        values = self.form.values(w)
        a = self.readout(values)
        gradient = self.form.gradient(w, a)
        return a, (a * values).sum(axis=1), gradient - w * (gradient * w).sum(axis=1, keepdims=True)

    def curvature(self, w: Array, a: Array, height: Array) -> tuple[Array, Array]:
        """Return the eigenvalues and eigenvectors of the height's Hessian along the set.

        The direction that leaves the set gets the eigenvalue −p·|height|, so that a strict maximum is
        a point where all eigenvalues are negative.
        """
        identity = np.eye(self.form.dim)
        along = identity - w[:, :, None] * w[:, None, :]
        growth = self.form.order * height[:, None, None]
        hessian = along @ (self.form.hessian(w, a) - growth * identity) @ along
        values, vectors = np.linalg.eigh(hessian - np.abs(growth) * (identity - along))
        return values, vectors


@dataclass(frozen=True, eq=False)
class Maxima:
    """What a solver found: the isolated local maxima whose height stands above rounding noise."""

    points: Array  # (k, D); of a pair ±w on a symmetric landscape, one is enough
    method: str
    complete: bool
    degenerate: bool = False  # some maxima are not isolated, and are left out
    doubts: list[str] = field(default_factory=list)
