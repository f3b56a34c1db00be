"""A prediction reduced to the statements that training can test."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from condensation.analysis.geometry import degrees, without_coordinates
from condensation.core import Array, Indices, Mask

Verdict: TypeAlias = Literal["confirmed", "refuted", "inconclusive"]


@dataclass(frozen=True, eq=False)
class Shares:
    """The parts of all neurons that are said to end on each line, and on none that is listed."""

    on_lines: Array  # (k,)
    unlisted: float
    n_simulated: int  # the neurons that they were counted from


@dataclass(frozen=True, eq=False, kw_only=True)
class Claim:
    """Whose claim it is, the package's or a user's, cannot be told from it. No claim sets its own ``gap``."""

    lines: Array  # (k, D), unit rows
    directions: Array  # (j, D), the sides of those lines on which neurons may lie
    line_of: Indices  # (j,), the line of each direction
    each_side_attracts: bool  # if not, it is enough for a line that one of its directions does
    shares: Shares | None
    complete: bool  # it says that there is no other line at all
    degenerate: bool  # it says that there are no isolated lines to list
    gap: float  # neurons may approach a line as slowly as growth^(−gap)
    left_out: tuple[int, ...]  # coordinates that it says nothing about
    tied: Mask | None = None  # (k, D), those in which the outputs' pulls cancel on one line, if any do
    contradiction: str | None = None  # how it disagrees with itself, if it does
    families: tuple[tuple[Array, float], ...] = ()  # the orthonormal rows of each one's subspace, and its strength

    def compared(self, w: Array) -> Array:
        """Return the unit directions of these rows, with 0 in the coordinates that are left out."""
        return without_coordinates(w, self.left_out)

    def angles(self, w: Array) -> Array:
        """Return the (m, j) angles in degrees from each row to each direction."""
        return degrees(self._cosines(w, self.directions, self.line_of))

    def angles_to_lines(self, w: Array) -> Array:
        """Return the (m, k) angles in degrees from each row to each line, whatever the side."""
        return degrees(np.abs(self._cosines(w, self.lines, np.arange(len(self.lines)))))

    @property
    def n_compared(self) -> int:
        """The fewest coordinates in which a neuron is compared with a line."""
        n_tied = 0 if self.tied is None else int(self.tied.sum(axis=1).max())
        return int(self.lines.shape[1]) - len(self.left_out) - n_tied

    def _cosines(self, w: Array, rows: Array, line_of: Indices) -> Array:
        u = self.compared(w)
        cosines = u @ self.compared(rows).T
        if self.tied is None:
            return cosines
        sizes = np.sqrt(u**2 @ ~self.tied[line_of].T)  # a line is 0 where it is tied
        return np.asarray(cosines / np.where(sizes > 0, sizes, 1))
