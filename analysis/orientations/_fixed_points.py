"""Every real root of the fixed-point equation, attracting or not."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from condensation.analysis.data import DataLike, Target, as_population
from condensation.analysis.geometry import length, unit, upright
from condensation.analysis.orientations._exact import exact_data, exact_polynomial, in_general
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.orientations._notes import quadrature_doubts
from condensation.analysis.orientations._order import at_deciding_order, is_cancelled
from condensation.analysis.orientations._scaling import landscape_of, rescaled
from condensation.analysis.orientations.solvers._closed_form import eigenlines
from condensation.analysis.orientations.solvers._curvature import curvature_at
from condensation.analysis.orientations.solvers._homotopy import all_roots, count_paths
from condensation.analysis.orientations.solvers._plane_smooth import plane_roots
from condensation.analysis.run import Setup, is_one_sided, read_setup, readout_shift
from condensation.core import (
    Array,
    DataError,
    Doubt,
    Mask,
    Result,
    Seed,
    Summary,
    TheoryError,
    counted,
    doubts_among,
    frame_of_lines,
    generator,
    named_direction,
    shows_progress,
    warn_of,
    warns_of_doubts,
)
from condensation.multiplicity import ActivationLike, Formula, Parameters


@dataclass(frozen=True, eq=False, repr=False)
class FixedPoints(Result):
    """The critical points of F on the sphere, one row per line, by falling strength."""

    directions: Array  #: (k, D); for odd p, the side with F ≥ 0
    values: Array  #: (k,), F there
    stability: tuple[str, ...]  #: of F: "max", "min", "saddle", or "degenerate" if its Hessian is singular
    attracting: Mask  #: (k,), neurons condense there
    complete: bool
    notes: tuple[str, ...]
    _coordinates: tuple[str, ...]

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each fixed line: its value, its kind and its coordinates."""
        columns = {"value": self.values, "stability": self.stability, "attracting": self.attracting}
        return frame_of_lines(columns, self.directions, self._coordinates)

    def _summary(self) -> Summary:
        answer = (
            f"A small neuron keeps its direction on {counted(len(self.values), 'line')}. Neurons condense on "
            f"{self.attracting.sum()} of them, and leave any other at the least nudge."
        )
        if not self.complete:
            answer += " The list may lack some; `predict_orientations` searches for those that attract."
        table = {
            "attracting": self.attracting,
            "stability": self.stability,
            "signed strength": self.values,
            "direction": [named_direction(row, self._coordinates) for row in self.directions],
        }
        return Summary(answer, counted(len(self.values), "fixed line"), {"complete": self.complete}, table, self.notes)


@dataclass(frozen=True, eq=False)
class _Roots:
    directions: Array
    peak: Mask  # F has a strict local maximum here
    pit: Mask  # F has a strict local minimum here
    singular: Mask
    doubts: tuple[str, ...] = ()  # any doubt means that the list is not complete


_CONTINUUM = "The problem is degenerate: its roots are not all isolated, so they cannot all be listed."


@shows_progress("finding fixed points")
@warns_of_doubts
def fixed_points(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    bias: bool = True,
    output_bias: bool = False,
    rng: Seed = 0,
) -> FixedPoints:
    r"""Solve :math:`\nabla F(u) = \lambda u` on the unit sphere (Zhou et al., Eq. 9 at leading order).

    For p ≥ 3 with several inputs the roots come from homotopy continuation, on at most 5000 paths.
    ``complete`` is then true only if as many distinct roots were found as the problem can have.

    >>> points = fixed_points("x^2", (np.eye(3), [3.0, 2.0, -1.0]), bias=False)
    >>> points.stability, points.attracting.tolist()
    (('max', 'saddle', 'min'), [True, False, True])
    """
    setup = _polynomial(read_setup(act, data, target=target, bias=bias, output_bias=output_bias))
    if setup.order > 2 and len(setup.coordinates) > 2:
        count_paths(setup.order, len(setup.coordinates))
    landscape, log_factor = landscape_of(setup)
    form = landscape.form
    roots = _roots(form, generator(rng)) if landscape.span is None else _roots_in_span(*landscape.span)
    u, values = roots.directions, form.values(roots.directions)[:, 0]
    values[np.abs(values) <= form.noise(u)] = 0
    # The landscape carries the sign of δ, and F does not.
    sign = float(np.sign(readout_shift(setup)[0])) if is_one_sided(setup) else 1.0
    grows_down = form.order % 2 == 1 or not is_one_sided(setup)
    attracting = (roots.peak & (values > 0)) | (roots.pit & (values < 0) & grows_down)
    side = np.where((sign * values < 0) & (form.order % 2 == 1), -1.0, 1.0)
    values, u = sign * side * values + 0.0, u * side[:, None] + 0.0 if form.order % 2 else upright(u)
    peak, pit = np.where(sign * side > 0, [roots.peak, roots.pit], [roots.pit, roots.peak])
    stability = np.select([roots.singular, peak, pit], ["degenerate", "max", "min"], "saddle")
    order = np.argsort(-np.abs(values), kind="stable")
    doubts = tuple(map(Doubt, [*roots.doubts, *_doubts_of_rows(setup)]))
    return FixedPoints(
        u[order],
        rescaled(values[order], log_factor),
        tuple(map(str, stability[order])),
        attracting[order],
        not doubts,
        doubts,
        setup.coordinates,
    )


def _doubts_of_rows(setup: Setup) -> list[str]:
    return [] if setup.data._population is None else [*doubts_among(setup.data.notes), *quadrature_doubts(setup)]


def _polynomial(setup: Setup) -> Setup:
    """Return the setup at the order that decides, if F is a polynomial there."""
    if is_cancelled(setup):
        setup = at_deciding_order(setup) or setup
    if setup.driving_term.kind != "smooth" or setup.data.y.shape[1] > 1:
        cause = "several outputs" if setup.driving_term.kind == "smooth" else "a kink"
        raise TheoryError(
            f"With {cause} the fixed points cannot all be listed. Use `predict_orientations` for those that attract."
        )
    return setup


def _roots(form: Form, rng: np.random.Generator) -> _Roots:
    none = np.zeros(0, dtype=bool)
    everywhere = _Roots(np.empty((0, form.dim)), none, none, none, (_CONTINUUM,))
    if form.dim == 1:
        rises = form.values(np.ones((1, 1)))[0] >= 0
        return _Roots(np.ones((1, 1)), rises, ~rises, np.zeros(1, dtype=bool))
    if form.order == 1:
        vector = form.moments
        found = length(vector) > 0
        return _Roots(unit(vector), found, ~found, ~found) if found.all() else everywhere
    if form.order == 2:
        _, vectors, tied = eigenlines(form)
        rank = np.arange(form.dim)
        peak, pit = (rank == 0) & ~tied, (rank == form.dim - 1) & ~tied
        return _Roots(vectors, peak, pit, tied, (_CONTINUUM,) if tied.any() else ())
    if form.dim == 2:
        roots = plane_roots(form)
        return _Roots(roots.directions, roots.peak, roots.pit, roots.multiplicities > 1) if roots else everywhere
    w = unit(rng.standard_normal((16, form.dim)))
    _, _, slope = Landscape(form, one_sided=True).slope(w)
    return _continued(form, rng) if (length(slope) > form.order * form.noise(w)).any() else everywhere


def _roots_in_span(inner: Landscape, axes: Array) -> _Roots:
    """For p = 2 and fewer rows than coordinates. F is 0 across all the rows, and those directions are not listed."""
    values, vectors, tied = eigenlines(inner.form)
    peak = (values == values.max()) & (values > 0) & ~tied
    pit = (values == values.min()) & (values < 0) & ~tied
    doubt = "The problem is degenerate: every direction at right angles to all rows is fixed too. Those are not listed."
    return _Roots(vectors @ axes, peak, pit, tied | (values == 0), (doubt,))


def _continued(form: Form, rng: np.random.Generator) -> _Roots:
    ends, landscape = all_roots(form, rng), Landscape(form, one_sided=True)
    u = np.vstack([ends.simple, ends.singular])
    singular = np.arange(len(u)) >= len(ends.simple)
    a, values, slope = landscape.slope(u)
    curvature, axes = curvature_at(landscape, u, a, values, slope, for_step=False)
    # The axis along u leaves the sphere, so its curvature does not count.
    radial = np.abs(np.einsum("mij,mi->mj", axes, u)).argmax(axis=1)
    curvature[np.arange(len(u)), radial] = np.nan
    peak, pit = np.nanmax(curvature, axis=1) < 0, np.nanmin(curvature, axis=1) > 0
    for k in np.flatnonzero(singular):  # the Hessian cannot tell, so look around, along its axes too
        aside = np.vstack([axes[k].T, -axes[k].T, unit(rng.standard_normal((200, form.dim)))])
        aside = aside[np.abs(aside @ u[k]) < 0.9]
        rise = form.values(unit(u[k] + 0.05 * aside))[:, 0] - values[k]
        noise = 10 * form.noise(u[k : k + 1])
        peak[k], pit[k] = (rise < -noise).all(), (rise > noise).all()
    short = (
        f"Only {ends.found} of the {ends.expected} possible roots are simple and distinct. The others are repeated, "
        "lie on a continuum, or are too ill-conditioned for float64, so real ones may be missing. If the data has "
        "no symmetry and enough rows, standardise it."
    )
    return _Roots(u, peak, pit, singular, () if ends.found == ends.expected else (short,))


@shows_progress("summing the polynomial")
def fixed_point_polynomial(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    output_bias: bool = False,
    parameters: Parameters = None,
) -> sp.Poly:
    r"""Return the polynomial whose roots are the fixed slopes u = weight/bias, for one input.

    It is :math:`\mathrm{mean}_i\, r_i (u x_i + 1)^{p-1} (x_i - u)` (Zhou et al., Proposition 1, case 2).
    Its degree is below p exactly when the line with zero bias, which has no finite u, is fixed too. p is the
    order that decides, as in ``predict_orientations``.

    The coefficients are exact for a polynomial ``Population``, and for up to 2,000 rows of whole numbers, fractions or
    SymPy expressions. ``parameters`` names symbols of the activation or the target, which are then taken as general.

    >>> fixed_point_polynomial("tanh", ([1.0, 3.0], [1.0, 1.0])).all_coeffs()
    [-1.00000000000000, 2.00000000000000]
    >>> from condensation.analysis import Population
    >>> fixed_point_polynomial("x^2", Population("x1^2 + a*x1"), parameters=["a"]).as_expr()
    -a*u**2 + a + 2*u
    """
    formula, data = Formula(act, parameters), as_population(data) or data
    if target is None and (exact := exact_data(data)) is not None:
        polynomial = exact_polynomial(formula, data, exact, output_bias=output_bias)
        warn_of([Doubt(_CONTINUUM)] if polynomial.is_zero else [])
        return polynomial
    act = in_general(formula) if formula.symbols else act
    setup = _polynomial(read_setup(act, data, target=target, output_bias=output_bias))
    if setup.data.x.shape[1] != 1:
        raise DataError(f"The polynomial needs one input, not {setup.data.x.shape[1]}. Use `fixed_points`.")
    p, r, y = setup.order, setup.residual[:, 0], setup.first_residual[:, 0]
    with np.errstate(over="ignore", invalid="ignore"):
        powers = setup.data.x ** np.arange(p + 1)
        moment, size = r @ powers / len(r), (np.abs(r) + np.abs(y)) @ np.abs(powers) / len(r)
    if not np.isfinite(size).all() or (setup.data.x.any() and np.abs(y).max() > 0 and size.min() < 1e-300):
        raise DataError(f"The powers of x up to {p} fall outside float64. Standardise the input.")
    binomials = np.array([float(math.comb(p - 1, k)) for k in range(p)])
    coefficients = np.r_[binomials * moment[1:], 0] - np.r_[0, binomials * moment[:-1]]
    noise = p * setup.precision * (np.r_[binomials * size[1:], 0] + np.r_[0, binomials * size[:-1]])
    coefficients[np.abs(coefficients) <= noise] = 0
    warn_of(map(Doubt, [*_doubts_of_rows(setup), *([] if coefficients.any() else [_CONTINUUM])]))
    return sp.Poly(coefficients[::-1].tolist(), sp.Symbol("u"), domain="RR")
