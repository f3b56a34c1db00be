"""A layer's weights as it grows: the present ones, and those from when it was somewhat smaller."""

import collections

import numpy as np

from condensation.analysis.geometry import length
from condensation.core import Array

_SPACING = 1.1  # the growth between weights that are kept
_KEPT = 10


class Growth:
    """Weights are (m, D), and a layer's size is the length of them all."""

    def __init__(self, start: Array) -> None:
        self.now = self.start = start
        self.size = self._first_size = float(length(start.ravel()))
        self._kept = collections.deque([(self.size, start)], maxlen=_KEPT)

    def observe(self, w: Array) -> None:
        self.now, self.size = w, float(length(w.ravel()))
        if self.size > _SPACING * self._kept[-1][0]:
            self._kept.append((self.size, w))

    @property
    def factor(self) -> float:
        """How many times it has grown. That is infinite for a layer that has left 0."""
        return self.size / self._first_size if self._first_size else np.inf if self.size else 1.0

    def earlier(self, factor: float) -> Array:
        """Return the last weights that were so many times smaller, up to 2, or else the first ones."""
        return next((w for size, w in reversed(self._kept) if size * factor <= self.size), self._kept[0][1])
