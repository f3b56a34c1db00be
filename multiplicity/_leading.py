"""The leading term of an activation at 0, its multiplicity, and the terms that follow."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import sympy as sp

from condensation.core import ActivationError, Array, Result, Summary, shows_progress
from condensation.multiplicity._activation import Activation, ActivationLike, as_activation
from condensation.multiplicity._expand import Expander, Swollen, Undecided, Undefined
from condensation.multiplicity._functions import X, at_zero
from condensation.multiplicity._series import DIGITS, Series

_FEWEST_TERMS_FOR_FLAT = 32
_MOST_TERMS = 128
_SIDES = {-1: "left", 1: "right"}


class Side(NamedTuple):
    """σ(x) − σ(0) ≈ coefficient·x^order on one side of 0; for a fractional order, coefficient·|x|^order."""

    order: int | sp.Rational
    coefficient: sp.Expr


@dataclass(frozen=True, repr=False)
class LeadingTerm(Result):
    """How an activation leaves σ(0). Numbers are exact, or have 400 digits if they are too large to write out."""

    activation: str
    kind: Literal["smooth", "kink", "flat"]  #: smooth: both sides share one whole power
    multiplicity: int | None
    coefficient: sp.Expr | None  #: of x^p
    value: sp.Expr  #: σ(0)
    left: Side | None  #: None where σ is constant or follows no power law
    right: Side | None
    explanation: str
    _function: Activation

    def _answer(self) -> str:
        if self.multiplicity is None:
            return f"This activation has no multiplicity. {self.explanation}"
        power = "x" if self.multiplicity == 1 else f"x^{self.multiplicity}"
        return (
            f"This activation has multiplicity {self.multiplicity}: for small inputs it changes like {power}. "
            "That power decides which way small neurons turn early in training."
        )

    def _summary(self) -> Summary:
        facts = {
            "read as": self._function.expression,
            "kind": self.kind,
            "multiplicity": self.multiplicity,
            "coefficient": self.coefficient,
            "value at 0": self.value,
            "left of 0": _term(self.left),
            "right of 0": _term(self.right),
        }
        notes = [] if self.multiplicity is None else [self.explanation]
        return Summary(self._answer(), f"Leading term of {self.activation}", facts, notes=notes)


def activation_of(term: LeadingTerm) -> Activation:
    """Return the whole activation that a leading term was taken from."""
    return term._function


def has_sharp_kink(term: LeadingTerm) -> bool:
    """Whether the slope itself jumps at 0, as ReLU's does. That of relu(x)² does not."""
    return term.kind == "kink" and any(side is not None and side.order == 1 for side in (term.left, term.right))


def leading_part(term: LeadingTerm, z: Array) -> Array:
    """Evaluate the leading term, without σ(0), on both sides of 0."""
    values = np.zeros_like(z)
    for side, sign in ((term.left, -1), (term.right, 1)):
        if side is not None:
            factor = float(side.coefficient) * (sign**side.order if isinstance(side.order, int) else 1)
            values += factor * np.maximum(sign * z, 0) ** float(side.order)
    return values


@functools.lru_cache(maxsize=256)
def later_terms(term: LeadingTerm, last_order: int, *, whole: bool = False) -> tuple[LeadingTerm, ...]:
    """Return each power of the activation up to an order, as if it led.

    They end where powers cease to be whole numbers. If the series must be ``whole``, that is an error.
    """
    series = both_sides(term._function, last_order)
    fractional = [exponent for one in series for exponent, _ in one.terms if exponent.denominator > 1]
    end = math.ceil(min([last_order + 1, *fractional, *(one.error for one in series)]))
    if whole and end <= last_order:
        raise ActivationError(f"{term.activation} has no series in whole powers up to order {last_order}.")
    found = []
    for order in range(1, end):
        parts = (Series.monomial(dict(one.terms).get(order, sp.S.Zero), order) for one in series)
        left, right = map(_side, parts, _SIDES)
        if left and right and _same(left.coefficient, right.coefficient):
            found.append(replace(term, kind="smooth", left=right, right=right))
        elif left or right:
            found.append(replace(term, kind="kink", left=left, right=right))
    return tuple(found)


@shows_progress("expanding the activation")
def leading_term(act: ActivationLike) -> LeadingTerm:
    r"""Find :math:`\sigma(x) = \sigma(0) + c\,x^p + \dots` exactly, on each side of 0.

    Raises ``ActivationError`` where σ is undefined or unbounded on a side of 0.

    >>> term = leading_term("x - tanh(x)")
    >>> term.kind, term.multiplicity, term.coefficient
    ('smooth', 3, 1/3)
    >>> leading_term("leaky_relu").left
    Side(order=1, coefficient=1/100)
    """
    return _leading_term(as_activation(act))


def activation_multiplicity(act: ActivationLike) -> int:
    """Return the order p of the first derivative that is not zero at 0 (Zhou et al., Definition 1).

    >>> activation_multiplicity("x^2 tanh(x)")
    3
    """
    term = leading_term(act)
    if term.multiplicity is None:
        raise ActivationError(
            f"{term.activation} has no multiplicity. {term.explanation} "
            "Use `leading_term` to see each side, or a smooth activation such as softplus."
        )
    return term.multiplicity


def both_sides(activation: Activation, order: int) -> list[Series]:
    """Return the series on the left and on the right of 0, in powers of |x|, past this order."""
    return [_expand(activation, side, lambda series: series.error > order, order + 2) for side in _SIDES]


def _expand(
    activation: Activation, side: int, enough: Callable[[Series], bool], count: int = 4, *, leading: bool = False
) -> Series:
    """Double the number of terms until the series is enough, or more terms stop helping.

    With ``leading``, only the first term after the constant is kept.
    """
    degree = sum(abs(p.exp) for p in activation.expression.atoms(sp.Pow) if p.exp.is_Rational)
    most = max(2 * count, min(_FEWEST_TERMS_FOR_FLAT + int(degree), _MOST_TERMS))
    series = None
    while True:
        previous, last_try = series, count >= most
        try:
            series = Expander(side, count, exact=False, last_try=last_try)(activation.expression)
        except Undecided:
            series = None
        except Undefined:
            break
        if series is not None and series.terms and series.order < 0:
            break
        if series is not None and series.error > 0 and (last_try or series == previous or enough(series)):
            later = [exponent for exponent, _ in series.terms if exponent > 0][1:2] if leading else []
            return _exactly(activation, side, Series.of(series.terms, min([series.error, *later])), count)
        if last_try:
            raise ActivationError(
                f"{activation.name} has no limit that can be found to the {_SIDES[side]} of 0. "
                "Use an activation that is continuous at 0."
            )
        count = min(2 * count, most)
    raise ActivationError(
        f"{activation.name} is undefined or unbounded just to the {_SIDES[side]} of 0, where half of all "
        "pre-activations start. Shift its argument, or wrap it in abs(x) or relu(x)."
    )


def _exactly(activation: Activation, side: int, series: Series, most: int) -> Series:
    """Redo a series with exact constants, but only as far as its last term: exact zeros are costly.

    Constants too large to write out stay 400-digit numbers.
    """
    if any(coefficient.is_Float for _, coefficient in series.terms):
        for count in sorted({2, min(4, most), min(8, most), min(16, most), most}):
            try:
                exact = Expander(side, count, exact=True, last_try=count == most)(activation.expression)
            except Undecided:
                continue
            except Swollen:
                break
            if exact.error > series.terms[-1][0]:
                return Series.of(exact.terms, series.error)
    return series


@functools.lru_cache(maxsize=256)
def _leading_term(activation: Activation) -> LeadingTerm:
    def moves(series: Series) -> bool:
        return series.error == math.inf or any(exponent > 0 for exponent, _ in series.terms)

    series = [_expand(activation, side, moves, leading=True) for side in _SIDES]
    value = series[1].constant
    if not _same(value, series[0].constant):
        value = at_zero(activation.expression)
        if not value.is_real:
            raise ActivationError(f"{activation.name} jumps at 0 and has no value there. Make it continuous.")
    rises = [s - Series.monomial(value) for s in series]
    left, right = _side(rises[0], -1), _side(rises[1], 1)
    known_to = min(rise.order for rise in rises)

    kind: Literal["smooth", "kink", "flat"] = "kink"
    if known_to == 0:
        why = "It jumps at 0."
    elif any(not rise.terms and rise.error == known_to < _FEWEST_TERMS_FOR_FLAT / 2 for rise in rises):
        why = "It follows no power law at 0."
    elif left is None and right is None:
        checked = "" if known_to == math.inf else f" below order {known_to}"
        kind, why = ("flat", f"It is flat: every derivative{checked} is zero at 0, so small weights do not move.")
    elif left and right and isinstance(left.order, int) and left.order == right.order:
        if _same(left.coefficient, right.coefficient):
            why = f"Near 0 it is {value + right.coefficient * X**right.order}."
            return LeadingTerm(activation.name, "smooth", left.order, right[1], value, left, right, why, activation)
        why = _kink(left, right)
    else:
        why = _kink(left, right)
    return LeadingTerm(activation.name, kind, None, None, value, left, right, why, activation)


def _same(a: sp.Expr, b: sp.Expr) -> bool:
    """Compare constants, either of which may be exact or a 400-digit number."""
    a, b = (c.evalf(DIGITS) if a.has(sp.Float) or b.has(sp.Float) else c for c in (a, b))
    return not (Series.monomial(a) - Series.monomial(b)).terms


def _kink(left: Side | None, right: Side | None) -> str:
    if left is not None and left == right:
        return f"It has a kink at 0: it changes like {_term(left)}, which is no whole power."
    return f"It has a kink at 0: it changes like {_term(left)} on the left and {_term(right)} on the right."


def _side(rise: Series, side: int) -> Side | None:
    if not rise.terms:
        return None
    order, coefficient = rise.terms[0]
    low_degree = all(abs(e.args[0].as_coeff_Mul()[0].p) < 20 for e in coefficient.atoms(sp.exp) if not e.has(sp.Float))
    if coefficient.is_Add and low_degree and sp.count_ops(coefficient) < 40:
        coefficient = sp.factor(coefficient)
    if order.denominator > 1:
        return Side(sp.Rational(order), coefficient)
    return Side(int(order), coefficient * side ** int(order))


def _term(side: Side | None) -> str:
    if side is None:
        return "0"
    long = side.coefficient.is_Rational and side.coefficient.q > 10**6
    coefficient = side.coefficient.evalf(6) if long else side.coefficient
    return str(coefficient * (X if isinstance(side.order, int) else sp.Abs(X)) ** side.order)
