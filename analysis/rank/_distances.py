"""dist(u*, F_p): how close networks with p neurons in their last hidden layer can come to a target."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from condensation.analysis.rank._accumulator import GramAccumulator, accumulated, row_blocks
from condensation.analysis.rank._spectrum import DEFAULT_EPS
from condensation.core import Array, Result, SettingError, Summary, as_frame, check_count, check_positive, counted
from condensation.multiplicity import Activation, X

_MOST_CELLS = 1500
_MOST_MONOMIALS = 3000


def paper_slack(beta_norm: float, rank: int, width: int, eps: float) -> float:
    """Return √(C(p + 1)(n − p)²ε), the term that Eq. 10 takes off the distance."""
    return beta_norm * math.sqrt((rank + 1) * eps) * max(width - rank, 0)


@dataclass(frozen=True, eq=False, repr=False)
class RankNeeded(Result):
    """The least ε-rank that Eq. 10 leaves open for a loss."""

    loss: float
    rank: int
    reached: bool  # if not, every rank that was computed is ruled out, and ``rank`` is the next one
    rigorous: bool
    valid_for: str

    def _summary(self) -> Summary:
        claim = "needs a rank of at least" if self.rigorous else "is estimated to need a rank of"
        more = "" if self.reached else " (no lower rank is enough, and higher ones were not computed)"
        answer = f"A loss of {self.loss:g} {claim} {self.rank}{more}: that many neurons must act independently."
        return Summary(answer, f"Rank needed: {self.rank}", {"valid for": self.valid_for})


@dataclass(frozen=True, eq=False, repr=False)
class Distances(Result):
    """dist(u*, F_p) for p = 0, 1, 2, …; call it with p. Lower bounds if ``rigorous``, else estimates from above."""

    values: Array
    rigorous: bool
    method: str
    valid_for: str
    _beyond: float = 0.0  # holds for every higher p

    def __call__(self, rank: int) -> float:
        check_count("rank", rank, least=0)
        return float(self.values[rank]) if rank < len(self.values) else self._beyond

    def rank_needed(
        self,
        loss: float,
        *,
        stability_constant: float = 1.0,
        width: int | None = None,
        beta_norm: float | None = None,
        eps: float = DEFAULT_EPS,
    ) -> RankNeeded:
        """Return the least rank at which Eq. 10 allows this loss, a squared norm.

        With ``width`` and ``beta_norm`` it is the ε-rank of such a network. Without, it is the limit
        ε → 0: the number of linearly independent neurons.
        """
        check_positive("loss", loss, or_zero=True)
        check_positive("stability_constant", stability_constant)
        check_positive("eps", eps, or_zero=True)
        check_positive("beta_norm", beta_norm, or_zero=True, optional=True)
        check_count("width", width, optional=True)
        if (width is None) != (beta_norm is None):
            raise SettingError("The allowance for a finite ε needs both `width` and `beta_norm`. Give both or neither.")
        slack = [paper_slack(beta_norm or 0, p, width or 0, eps) for p in range(len(self.values))]
        allowed = np.r_[self.values - slack <= stability_constant * math.sqrt(loss), True]
        rank, scope = int(allowed.argmax()), f" (ε = {eps:g})" if width else " (in the limit ε → 0)"
        return RankNeeded(loss, rank, rank < len(self.values), self.rigorous, self.valid_for + scope)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame of the distance at each rank."""
        return as_frame({"rank": range(len(self.values)), "distance": self.values}, index="rank")

    def _summary(self) -> Summary:
        last = len(self.values) - 1
        claim = "cannot come within" if self.rigorous else "was fitted to within"
        answer = (
            f"A network with {counted(last, 'independent neuron')} {claim} {self.values[-1]:.3g} of the target, as "
            "the root of the squared loss. `rank_needed(loss)` tells how many neurons a given loss takes."
        )
        title = f"Distance to the target by rank: {'lower bounds' if self.rigorous else 'estimates from above'}"
        table = {"rank": range(last + 1), "distance": self.values}
        return Summary(answer, title, {"method": self.method, "valid for": self.valid_for}, table)


def rigorous_distances(act: Activation, x: Array, y: Array, weights: Array, depth: int, most: int) -> Distances | None:
    """Bound the distances from below where the networks lie in a class that can be searched in full."""
    whole = math.sqrt(weights @ (y**2).sum(axis=1))
    if act.expression.is_polynomial(X):
        degree = int(max(sp.degree(act.expression, X), 0)) ** depth
        if math.comb(degree + x.shape[1], x.shape[1]) > _MOST_MONOMIALS:
            return None
        gap = max(_polynomial_distance(x, y, weights, degree) - 1e-10 * whole, 0)
        scope = f"all networks of depth {depth} with the activation {act.name}"
        return Distances(np.r_[whole, np.full(most, gap)], True, f"polynomials of degree {degree}", scope, gap)
    t = sp.Symbol("t", positive=True)
    sides = [act.expression.subs(X, side * t) for side in (-1, 1)]
    if depth > 1 or x.shape[1] > 1 or not all(side.is_polynomial(t) and sp.degree(side, t) <= 1 for side in sides):
        return None
    squares = np.maximum(_segmented_squares(x[:, 0], y, weights, most) - 1e-11 * whole**2, 0)
    scope = f"all shallow {act.name} networks with one input"
    return Distances(np.r_[whole, np.sqrt(squares)], True, "segmented least squares", scope)


def _polynomial_distance(x: Array, y: Array, weights: Array, degree: int) -> float:
    dim, spread = x.shape[1], np.ptp(x, axis=0)
    scaled = 2 * (x - x.min(axis=0)) / np.where(spread > 0, spread, 1) - 1
    choices = itertools.combinations_with_replacement(range(dim + 1), degree)
    powers = np.array([np.bincount(np.array(choice, dtype=int), minlength=dim + 1)[:dim] for choice in choices])
    joint = GramAccumulator()
    for rows in row_blocks(len(x), len(powers)):
        axes = np.polynomial.legendre.legvander(scaled[rows], degree)
        basis = math.prod(axes[:, k, powers[:, k]] for k in range(dim))
        joint.add(np.column_stack([basis, y[rows]]), quadrature=weights[rows])
    return float(np.linalg.norm(accumulated(joint)[len(powers) :, len(powers) :]))


def _segmented_squares(x: Array, y: Array, weights: Array, most: int) -> Array:
    """Return the least squared error of straight pieces with 1, …, ``most`` breaks, which need not join.

    Many nodes are grouped into cells. The cell that holds a break is then left out, which keeps it a bound.
    """
    order = np.argsort(x)[weights[np.argsort(x)] > 0]
    x, y, weights = x[order], y[order], weights[order]
    edges = np.unique(np.linspace(0, len(x), min(len(x), _MOST_CELLS) + 1).round().astype(int))
    cost = np.zeros((len(edges), len(edges)))  # of one piece from edge i to edge j
    for i, start in enumerate(edges[:-1]):
        u, v, w = x[start:, None] - x[start], y[start:] - y[start], weights[start:, None]
        cuts = edges[i:-1] - start
        n, su, suu, sv, suv, svv = (np.add.reduceat(w * t, cuts).cumsum(axis=0) for t in (1, u, u * u, v, u * v, v * v))
        spread = suu - su**2 / n
        explained = (suv - su * sv / n) ** 2 / np.where(spread > 0, spread, np.inf)
        cost[i, i + 1 :] = np.maximum((svv - sv**2 / n - explained).sum(axis=1), 0)
    best, found = cost[0], []
    for _ in range(most):
        before = best if len(x) <= _MOST_CELLS else np.r_[0, best[:-1]]
        best = (before[:, None] + cost + np.tril(np.full_like(cost, np.inf), -1)).min(axis=0)
        found.append(best[-1])
    return np.array(found)
