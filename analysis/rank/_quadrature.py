"""Nodes and weights for integrals over intervals and boxes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.data import Dataset, as_box, row_weights
from condensation.core import (
    Array,
    DataError,
    Result,
    Seed,
    SettingError,
    Summary,
    as_floats,
    check_choice,
    check_count,
    counted,
    generator,
)

MOST_COORDINATES = 100_000_000  # nodes × dimension


@dataclass(frozen=True, eq=False, repr=False)
class Quadrature(Result):
    """∫f ≈ Σ weights·f(nodes). Pass it as ``quadrature=`` with features evaluated at its nodes."""

    nodes: Array  #: (N, d)
    weights: Array  #: (N,), which sum to the volume
    rule: str

    def _summary(self) -> Summary:
        points = counted(len(self.nodes), "point")
        answer = f"A weighted sum over {points} stands in for an integral. Evaluate your neurons at `nodes`."
        return Summary(answer, f"Rule {self.rule!r} with {points}", {"volume": self.weights.sum()})


def quadrature_rule(domain: Any, n_nodes: int, *, rule: str = "gauss", rng: Seed = 0) -> Quadrature:
    """Return nodes and weights on an interval ``(low, high)`` or a box, a list of intervals.

    ``"gauss"`` (Gauss–Legendre) and ``"trapezoid"`` put ``n_nodes`` on each axis. ``"monte_carlo"`` and
    ``"sobol"`` draw ``n_nodes`` in all; Sobol points are best in powers of 2. The weights include the
    spacing, which Yang et al.'s Eq. 11 leaves out.

    >>> rule = quadrature_rule((0, 3), 2)
    >>> round(float(rule.weights @ rule.nodes[:, 0] ** 2), 12)
    9.0
    """
    check_choice("rule", rule, ("gauss", "trapezoid", "monte_carlo", "sobol"))
    check_count("n_nodes", n_nodes, least=2 if rule == "trapezoid" else 1)
    box = as_box(domain)
    dim, on_grid, sides = len(box), rule in ("gauss", "trapezoid"), box[:, 1] - box[:, 0]
    if int(n_nodes) ** (dim if on_grid else 1) * dim > MOST_COORDINATES or (rule == "gauss" and n_nodes > 10_000):
        raise SettingError(
            f"This rule passes the limit of {MOST_COORDINATES:,} coordinates, or 10,000 Gauss points on an axis. "
            "Lower `n_nodes`, or use rule='sobol'."
        )
    if on_grid:
        axis, parts = _unit_rule(rule, n_nodes)
        index = np.indices([n_nodes] * dim).reshape(dim, -1).T
        points, weights = axis[index], parts[index].prod(axis=1)
    else:
        points, weights = _random_points(rule, n_nodes, dim, generator(rng)), np.full(n_nodes, 1 / n_nodes)
    with np.errstate(over="ignore"):
        volume = sides.prod()
    if not 0 < volume < np.inf:
        raise SettingError("The volume of `domain` is outside float64. Rescale it to the unit cube.")
    return Quadrature(box[:, 0] + sides * points, weights * volume, rule)


def _unit_rule(rule: str, count: int) -> tuple[Array, Array]:
    if rule == "trapezoid":
        return np.linspace(0, 1, count), np.r_[0.5, np.ones(count - 2), 0.5] / (count - 1)
    from scipy.special import roots_legendre

    nodes, weights = roots_legendre(count)
    return (nodes + 1) / 2, weights / 2


def _random_points(rule: str, count: int, dim: int, rng: np.random.Generator) -> Array:
    if rule == "monte_carlo":
        return rng.random((count, dim))
    from scipy.stats import qmc

    return np.asarray(qmc.Sobol(dim, seed=rng).random_base2(int(count - 1).bit_length())[:count])


def data_weights(quadrature: Any, data: Dataset) -> Array:
    """Return the weights of the data's rows as nodes, times their sample weights."""
    weights, own = node_weights(quadrature, len(data.x)), row_weights(data)
    return weights if own is None else weights * own


def node_weights(quadrature: Any, count: int) -> Array:
    """Return the checked weights of ``count`` nodes: those given, or 1/count each."""
    if quadrature is None:
        return np.broadcast_to(1 / count, (count,))
    weights = as_floats("`quadrature`", getattr(quadrature, "weights", quadrature))
    if weights.shape not in ((count,), (count, 1)):
        raise DataError(f"`quadrature` needs one weight for each point: shape ({count},), not {weights.shape}.")
    if weights.min() < 0:
        raise DataError(
            f"`quadrature` has the negative weight {weights.min():g} in row {weights.argmin()}, so it is no measure. "
            "Use a rule with positive weights, such as Gauss–Legendre."
        )
    return weights.ravel()
