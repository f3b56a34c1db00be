"""Theorem 3.2, and tighter lower bounds on the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from condensation.analysis.data import as_box
from condensation.analysis.rank._accumulator import GramAccumulator, accumulated, as_features, row_blocks
from condensation.analysis.rank._compress import as_readout
from condensation.analysis.rank._distances import Distances, paper_slack
from condensation.analysis.rank._least_squares import ridge_within
from condensation.analysis.rank._quadrature import node_weights
from condensation.analysis.rank._spectrum import DEFAULT_EPS, Spectrum, count_above, decompose, rank_notes
from condensation.core import (
    Array,
    DataError,
    Doubt,
    Result,
    Summary,
    as_floats,
    as_frame,
    check_positive,
    interruptible,
    precision_of,
    shows_progress,
    warns_of_doubts,
)

_THESE_FEATURES = "these features, with any output weights of at most this norm"


@dataclass(frozen=True, eq=False, repr=False)
class Bound(Result):
    """One figure for the least loss, and what it is valid for."""

    name: str
    value: float  #: on the scale of the loss, a squared norm
    kind: Literal["bound", "conditional", "estimate"]
    valid_for: str

    def _answer(self) -> str:
        claim = "is estimated to be at least" if self.kind == "estimate" else "cannot be below"
        return f"The loss {claim} {self.value:.4g}. This is valid for {self.valid_for}."


@dataclass(frozen=True, eq=False, repr=False)
class LossBound(Result):
    """A loss beside its lower bounds. Eq. 10 reads √loss ≥ (distance − slack)/stability_constant."""

    loss: float  #: the squared norm of the misfit
    lower: float  #: the best bound on it that holds for these features
    bounds: tuple[Bound, ...]
    rank: int  #: p
    width: int  #: n
    eps: float
    beta_norm: float  #: √C
    slack: float  #: √(C(p + 1)(n − p)²ε)
    distance: float | None  #: dist(u*, F_p), if it was given
    stability_constant: float
    notes: tuple[str, ...]

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each bound."""
        return as_frame(self._columns(), index="name")

    def _columns(self) -> dict[str, list[Any]]:
        return {name: [getattr(bound, name) for bound in self.bounds] for name in Bound.__annotations__}

    def _summary(self) -> Summary:
        answer = (
            f"The loss is {self.loss:.4g}. With these neurons, no output weights of the present size can bring it "
            f"below {self.lower:.4g}."
        )
        distance = "distance" if self.distance is None else f"{self.distance:.4g}"
        facts = {
            "ε-rank": f"{self.rank} of {self.width} neurons act independently, at ε = {self.eps:g}",
            "Eq. 10": f"√loss ≥ ({distance} − {self.slack:.4g}) / {self.stability_constant:.4g}, the bound of Yang et "
            "al. for any network of this rank",
        }
        table = {name.replace("_", " "): column for name, column in self._columns().items()}
        title = f"Loss {self.loss:.4g}, at least {self.lower:.4g} for these features"
        return Summary(answer, title, facts, table, self.notes)


@shows_progress("bounding the loss")
@warns_of_doubts
def loss_bound(
    features: Any,
    beta: Any,
    target: Any,
    *,
    quadrature: Any = None,
    eps: float = DEFAULT_EPS,
    stability_constant: float = 1.0,
    distance: Distances | Callable[[int], float] | float | None = None,
    spectrum: Spectrum | None = None,
) -> LossBound:
    r"""Bound the loss :math:`\|\Phi\beta - y\|^2` from below (Yang et al., Theorem 3.2).

    ``distance`` is dist(u*, F_p): the result of ``rank_distances``, a function of p, or a number.
    For a linear equation G(u) = f, pass G(φⱼ) as ``features``, f as ``target``, the ``spectrum`` of the
    neurons φⱼ themselves, and G's ``stability_constant``.

    >>> x = np.linspace(-1, 1, 101)
    >>> found = loss_bound(np.column_stack([x, 2 * x]), [1, 1], np.ones(101))
    >>> found.rank, round(found.loss, 2), round(found.lower, 2)
    (1, 4.06, 1.0)
    """
    check_positive("eps", eps, or_zero=True)
    check_positive("stability_constant", stability_constant)
    precision, features = precision_of(features), as_features(features)
    count, width = features.shape
    if spectrum is not None and not (isinstance(spectrum, Spectrum) and len(spectrum.eigenvalues) == width):
        raise DataError(f"`spectrum` must be what `gram_spectrum` returns for the same {width} neurons.")
    readout, y = as_readout(beta, width).reshape(width, -1), as_floats("`target`", target)
    if y.ndim not in (1, 2) or len(y) != count or y.size != count * readout.shape[1]:
        raise DataError(f"`target` needs the shape of features @ beta, {(count, readout.shape[1])}, not {y.shape}.")
    y, weights, joint, loss = y.reshape(count, -1), node_weights(quadrature, count), GramAccumulator(), 0.0
    for rows in row_blocks(count, width):
        block = as_floats("`features`", features[rows], first_row=rows.start)
        joint.add(np.hstack([block, y[rows]]), quadrature=weights[rows])
        loss += float(weights[rows] @ ((block @ readout - y[rows]) ** 2).sum(axis=1))

    factor = accumulated(joint)  # of [Φ y], so its last columns hold y in an orthonormal basis
    own = decompose(factor[:, :width], is_factor=True, n_nodes=joint._nodes, precision=precision)
    along = ((interruptible(np.linalg.svd, factor[:, :width])[0].T @ factor[:, width:]) ** 2).sum(axis=1)
    values, norm = np.r_[own.eigenvalues, np.zeros(len(along))][: len(along)], float(np.linalg.norm(readout))
    rounding = 2 * math.sqrt(own.precision_floor) * norm + 1e-13 * math.sqrt(along.sum())
    roots = {
        "top eigenfunctions": _eigenfunction_bound(values, along, norm),
        "ridge dual": _ridge_bound(values, along, norm),
    }
    bounds = [Bound(name, max(root - rounding, 0) ** 2, "bound", _THESE_FEATURES) for name, root in roots.items()]
    lower = max(bound.value for bound in bounds)

    neurons = spectrum or own
    rank, notes = count_above(neurons, eps), list(rank_notes(neurons, eps))
    slack, gap = paper_slack(norm, rank, width, max(eps, neurons.precision_floor)), None
    if distance is None:
        notes.append("For a bound on every network of this rank (Eq. 10), pass `distance=rank_distances(act, data)`.")
    else:
        gap = distance(rank) if callable(distance) else distance
        check_positive("distance", gap, or_zero=True)
        bounds.append(_theorem(distance, (max(gap - slack, 0) / stability_constant) ** 2))
        if bounds[-1].value > loss * (1 + 1e-9):
            notes.append(
                Doubt("The bound of Eq. 10 exceeds the loss. Lower `distance`, or raise `stability_constant`.")
            )
    return LossBound(loss, lower, tuple(bounds), rank, width, eps, norm, slack, gap, stability_constant, tuple(notes))


def _eigenfunction_bound(values: Array, along: Array, norm: float) -> float:
    """Return max over k of dist(y, top k eigenfunctions) − ‖β‖√λₖ₊₁."""
    return float((np.sqrt(np.cumsum(along[::-1])[::-1]) - norm * np.sqrt(values)).max())


def _ridge_bound(values: Array, along: Array, norm: float) -> float:
    """Return √ of max over μ of Σ yₖ²μ/(λₖ + μ) − μ‖β‖², the dual of the best fit with ‖b‖ ≤ ‖β‖.

    Every μ > 0 gives a bound, so an error in μ cannot make it wrong.
    """
    if not norm or not values[0]:
        return math.sqrt(along.sum())
    spanned = values > 0
    mu = ridge_within(norm, np.sqrt(values[spanned]), np.sqrt(along[spanned]))
    dual = along[spanned] @ (mu / (values[spanned] + mu)) + along[~spanned].sum() - mu * norm**2
    return math.sqrt(max(dual, 0))


def _theorem(distance: object, value: float) -> Bound:
    if isinstance(distance, Distances):
        return Bound("Eq. 10", value, "bound" if distance.rigorous else "estimate", distance.valid_for)
    return Bound("Eq. 10", value, "conditional", "any network of this rank, if none is closer than the given distance")


def poisson_stability_constant(domain: Any) -> float:
    r"""Return a C with :math:`\|u\|^2 \le C^2(\|\Delta u\|^2 + \|u\|^2_{\partial\Omega})` on a box.

    This is the constant of the loss in Yang et al.'s Eq. 14. Their ‖(−Δ)⁻¹‖ = 1/λ₁ covers only the part of u
    that vanishes on the boundary. For the harmonic rest h, Green's identity with the torsion function ψ
    gives ‖h‖² ≤ max|∇ψ|·‖h‖²_∂Ω, so C² = 1/λ₁² + max|∇ψ|.

    >>> round(poisson_stability_constant([(-np.pi / 2, np.pi / 2)] * 2), 3)
    1.145
    """
    sides = np.sort(np.diff(as_box(domain))[:, 0])
    odd = np.arange(1, 40, 2)
    # Saint-Venant's series for the two shortest sides; further sides only lower ψ.
    decay = np.exp(-odd * np.pi * np.r_[sides, np.inf][1] / (2 * sides[0]))
    steepest = sides[0] / 2 * (1 - 8 / np.pi**2 * (2 * decay / (1 + decay**2) / odd**2).sum())
    return math.sqrt(((np.pi / sides) ** 2).sum() ** -2 + steepest)
