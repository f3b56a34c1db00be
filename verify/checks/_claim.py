"""A prediction reduced to the statements that training can test."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from condensation.analysis.geometry import angles_between, without_coordinates
from condensation.core import Array, Indices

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
    contradiction: str | None = None  # how it disagrees with itself, if it does
    families: tuple[tuple[Array, float], ...] = ()  # the orthonormal rows of each one's subspace, and its strength

    def compared(self, w: Array) -> Array:
        """Return the unit directions of these rows, with 0 in the coordinates that are left out."""
        return without_coordinates(w, self.left_out)

    def angles(self, w: Array) -> Array:
        """Return the (m, j) angles in degrees from each row to each direction."""
        return angles_between(self.compared(w), self.compared(self.directions), signed=True)

    def angles_to_lines(self, w: Array) -> Array:
        """Return the (m, k) angles in degrees from each row to each line, whatever the side."""
        return angles_between(self.compared(w), self.compared(self.lines), signed=False)
