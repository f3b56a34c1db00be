"""The Taylor polynomial of an activation at 0."""

import itertools
import math
import numbers

import sympy as sp

from condensation.core import ActivationError, SettingError, shows_progress
from condensation.multiplicity._activation import Activation, ActivationLike, as_activation
from condensation.multiplicity._leading import both_sides
from condensation.multiplicity._parameters import Formula, Parameters, coefficients
from condensation.multiplicity._series import Series

MOST_TAYLOR_ORDER = 100


@shows_progress("expanding the activation")
def taylor(act: ActivationLike, order: int, *, parameters: Parameters = None) -> sp.Expr:
    """Return the Taylor polynomial at 0 up to and including x^order, or say where it ceases to exist.

    The variable is the plain symbol ``x``, or the symbol of a SymPy expression that was passed in. ``parameters``
    names other symbols of the formula, which stay free.

    >>> taylor("tanh", 5)
    2*x**5/15 - x**3/3 + x
    >>> taylor("tanh(a*x)", 3, parameters=["a"])
    -a**3*x**3/3 + a*x
    """
    if isinstance(order, bool) or not isinstance(order, numbers.Integral) or not 0 <= order <= MOST_TAYLOR_ORDER:
        raise SettingError(f"`order` must be a whole number from 0 to {MOST_TAYLOR_ORDER}, not {order!r}.")
    formula = None if parameters is None else Formula(act, parameters)
    own = [one for one in getattr(act, "free_symbols", ()) if formula is None or str(one) not in formula.symbols]
    x = own[0] if isinstance(act, sp.Expr) and own else sp.Symbol("x")
    terms = _terms(as_activation(act), int(order)) if formula is None else _free_terms(formula, int(order))
    return sp.Add(*(coefficient * x**power for power, coefficient in terms))


def _terms(activation: Activation, order: int) -> list[tuple[int, sp.Expr]]:
    left, right = both_sides(activation, order)
    mirrored = Series.of(((e, c * (-1) ** int(e)) for e, c in left.terms), left.error)
    fractional = [e for e, _ in left.terms + right.terms if e.denominator > 1]
    fails_at = min([(right - mirrored).order, *fractional])
    if fails_at <= order:
        raise _no_derivative(activation.name, math.ceil(fails_at), order)
    return [(int(e), c) for e, c in right.terms if e <= order]


def _free_terms(formula: Formula, order: int) -> list[tuple[int, sp.Expr]]:
    if not formula.expression.free_symbols & set(formula.symbols.values()):
        return _terms(formula.at({}), order)
    terms = []
    for power, (left, right) in enumerate(itertools.islice(coefficients(formula.expression), order + 1)):
        if left != right and sp.expand(left - right) != 0:
            raise _no_derivative(formula.name, power, order)
        terms.append((power, formula.as_users(right)))
    return terms


def _no_derivative(name: str, missing: int, order: int) -> ActivationError:
    remedy = f"Ask for order {missing - 1}" if missing > 0 else "Use a continuous activation"
    return ActivationError(
        f"{name} has no derivative of order {missing} at 0, so no Taylor polynomial of order {order}. {remedy}."
    )
