"""The constant output with the least loss, for any loss, and the residuals that it leaves."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from condensation.core import EPS, Array

# Takes a constant that is added to the outputs, (K,), to the loss and to the residuals, (n, K).
Shifted: TypeAlias = Callable[[Array], tuple[float, Array]]

_NEAR = 1e-6  # of the outputs' size: a kink of the loss that is this close to an output counts as on it
_FITTED = 1e-9  # of the residuals' size: the mean that may be left of them
_MOST_ITERATIONS = 200
_MOST_DOUBLINGS = 60
_FAR = 1e3  # times the constant: beyond any stretch on which the loss is merely level
_SPANS = (1.0, 0.1)  # of the outputs' size, over which the curvature is averaged
_JUMP = 1e-3  # of a typical residual: far more than a smooth loss lets it change over so short a way
_FLAT = 1e-6  # of the largest curvature: a direction below this is one that the loss ignores


class Response(NamedTuple):
    """How the residuals fall as the constant rises."""

    of_mean: Array  # (K, K)
    by_row: Array  # (n, K), for each output's own constant


class ConstantFit:
    """``size`` is about how far the outputs have to move, (K,). ``known`` is the constant, if a formula gave it."""

    def __init__(self, shifted: Shifted, size: Array, known: Array | None = None) -> None:
        self._shifted = shifted
        self._size = size
        self._known = known

    @functools.cached_property
    def first_residual(self) -> Array:
        return self._shifted(np.zeros(len(self._size)))[1]

    @functools.cached_property
    def constant(self) -> Array:
        if self._known is not None:
            return self._known
        constant = self._descend()
        for k in range(len(constant)):  # descent stalls beside a kink, as at the median under the L1 loss
            constant[k] = self._root(constant, k)
        return constant

    @functools.cached_property
    def loss(self) -> float:
        return self._shifted(self.constant)[0]

    @functools.cached_property
    def residual(self) -> Array:
        """The residuals at the constant, which have mean 0. A row on a kink takes whatever value makes that so."""
        residual = self._shifted(self.constant)[1]
        return residual if self._known is not None else residual - self.row_parts * residual.sum(axis=0)

    @functools.cached_property
    def exists(self) -> bool:
        """Whether the constant is a best one. If not, the loss is no higher far beyond it, in some output."""
        if not np.isfinite(self.constant).all():
            return False
        for k in np.flatnonzero(np.abs(self.constant) > self._size):
            beyond = self.constant.copy()
            beyond[k] *= _FAR
            with np.errstate(all="ignore"):
                if self._shifted(beyond)[0] <= self.loss + _FITTED * abs(self.loss):
                    return False
        return True

    @functools.cached_property
    def _response(self) -> Response:
        return self._response_at(self.constant, _NEAR * self._size + np.abs(self.constant) * _NEAR**2)

    @functools.cached_property
    def row_parts(self) -> Array:
        """(n, K), the part that each row has in any small change of its output's summed residual."""
        by_row = np.abs(self._response.by_row)
        by_row[:, ~by_row.any(axis=0)] = 1
        return np.asarray(by_row / by_row.sum(axis=0))

    @functools.cached_property
    def newton_step(self) -> Array:
        """(K, K), the matrix that takes a small mean residual to the change of the constant that undoes it."""
        return np.asarray(np.linalg.pinv(self._response.of_mean, _FLAT))

    @functools.cached_property
    def curvature(self) -> float:
        """How fast the mean residual falls as the constant rises, at most, over ways as long as the outputs go.

        That has a meaning for the L1 loss too, whose own curvature is 0 wherever it has one.
        """
        places = [0 * self._size, self.constant] if self.exists else [0 * self._size]
        responses = (self._response_at(place, span * self._size).of_mean for place in places for span in _SPANS)
        # A loss that is straight over all those ways still has to bend where its pull gives out.
        straight = float(np.abs(self.first_residual).mean() / (self._size + np.abs(places[-1])).max())
        return max(float(np.linalg.norm(response, 2)) for response in responses) or straight or 1.0

    def rows_on_kinks(self, constant: Array) -> int:
        """Return the most rows of one output whose residual jumps at this constant."""
        way = _NEAR * self._size
        below, above = self._shifted(constant - way)[1], self._shifted(constant + way)[1]
        return int((np.abs(above - below) > _JUMP * np.abs(above).mean(axis=0)).sum(axis=0).max())

    def _response_at(self, constant: Array, ways: Array) -> Response:
        of_mean, by_row = [], []
        for k, way in enumerate(np.diag(ways)):
            change = (self._shifted(constant - way)[1] - self._shifted(constant + way)[1]) / (2 * way[k])
            of_mean.append(change.mean(axis=0))
            by_row.append(change[:, k])
        return Response(np.column_stack(of_mean), np.column_stack(by_row))

    def _descend(self) -> Array:
        from scipy.optimize import minimize

        size = float(self._size.max())
        pull = float(np.abs(self.first_residual).mean()) or 1.0

        def scaled_loss(scaled: Array) -> tuple[float, Array]:
            loss, residual = self._shifted(size * scaled)
            return loss / (size * pull), -residual.mean(axis=0) / pull

        options = {"gtol": _FITTED, "maxiter": _MOST_ITERATIONS}
        with np.errstate(all="ignore"):
            found = minimize(scaled_loss, np.zeros(len(self._size)), jac=True, method="BFGS", options=options)
        return np.asarray(size * found.x)

    def _root(self, constant: Array, k: int) -> float:
        """Return where output k's mean residual changes sign, as its constant goes the way that the residual says."""
        from scipy.optimize import brentq

        def mean_residual(value: float) -> float:
            return float(self._shifted(np.where(np.arange(len(constant)) == k, value, constant))[1][:, k].mean())

        start = float(constant[k])
        pull = mean_residual(start)
        if abs(pull) <= _FITTED * np.abs(self.first_residual[:, k]).mean():
            return start
        for doublings in range(_MOST_DOUBLINGS):
            end = start + np.sign(pull) * _NEAR * self._size[k] * 2**doublings
            if mean_residual(end) * pull <= 0:
                return float(brentq(mean_residual, start, end, xtol=EPS * self._size[k], disp=False))
        return start
