"""The multiplicity of an activation with free parameters, case by case."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy as sp

from condensation.core import ActivationError, Result, SettingError, Summary, shows_progress
from condensation.multiplicity._activation import ActivationLike
from condensation.multiplicity._leading import leading_term
from condensation.multiplicity._nesting import degree_bound, has_more_parts
from condensation.multiplicity._parameters import Formula, Parameters, coefficients

_MOST_ORDER, _MOST_CASES = 12, 40
_MOST_PARTS = 300  # of a coefficient that is factored
_MOST_SOLVED = 12  # parts of an equation that is no polynomial
_MOST_DEGREE = 30

_Values = Mapping[sp.Symbol, sp.Expr]


@dataclass(frozen=True, repr=False)
class Case(Result):
    """The leading term where the parameters meet a condition. The cases of one activation exclude each other."""

    condition: sp.Basic
    multiplicity: int | None  #: None for a kink, for a flat activation, and where it was not worked out
    coefficient: sp.Expr | None  #: of x^p
    explanation: str

    def _summary(self) -> Summary:
        return Summary(f"{_when(self)}: {self.explanation}", "Case", {"coefficient": self.coefficient})


class Cases(tuple[Case, ...]):
    """A tuple that prints a line for each case, and shows as mathematics in a notebook."""

    def __repr__(self) -> str:
        return "\n".join(f"{_when(case)}: {case.explanation}" for case in self)

    def _repr_latex_(self) -> str:
        rows = (rf"{_leading_latex(case)} & \text{{if }} {sp.latex(case.condition)}" for case in self)
        return r"$\sigma(x) - \sigma(0) \approx \begin{cases}" + r" \\ ".join(rows) + r"\end{cases}$"


def _when(case: Case) -> str:
    if case.condition == sp.true:
        return "For all values"
    signs = {sp.Eq: "=", sp.Ne: "≠"}
    return "If " + " and ".join(f"{one.lhs} {signs[type(one)]} {one.rhs}" for one in sp.And.make_args(case.condition))


def _leading_latex(case: Case) -> str:
    if case.multiplicity is None:
        return r"\text{no single power}"
    return str(sp.latex(case.coefficient * sp.Symbol("x") ** case.multiplicity))


@shows_progress("expanding the activation")
def leading_cases(act: ActivationLike, *, parameters: Parameters) -> tuple[Case, ...]:
    """Give the multiplicity and the leading coefficient for all real values of the named parameters.

    ``act`` is a formula or a SymPy expression. The general case comes first. Values at which the formula is not
    defined are left out. Where an equation has no simple solutions, its case says that it was not worked out.

    >>> leading_cases("x - a*tanh(x)", parameters=["a"])
    If a ≠ 1: multiplicity 1, with the coefficient 1 - a.
    If a = 1: multiplicity 3, with the coefficient 1/3.
    """
    formula = Formula(act, parameters)
    if unused := [name for name, symbol in formula.symbols.items() if not formula.expression.has(symbol)]:
        raise SettingError(f"{formula.name} does not hold the parameter `{unused[0]}`. Check `parameters`.")
    found = list(itertools.islice(_cases(formula, {}, []), _MOST_CASES + 1))
    if len(found) > _MOST_CASES:
        raise ActivationError(f"{formula.name} has over {_MOST_CASES} cases. Give some of its parameters a value.")
    return Cases(found)


def _cases(formula: Formula, values: _Values, avoided: list[sp.Basic]) -> Iterator[Case]:
    """Yield the cases in which some parameters have these values, and the inequalities ``avoided`` hold."""

    def case(conditions: list[sp.Basic], order: int | None, coefficient: Any, words: str = "") -> Case:
        condition = sp.And(*(sp.Eq(*pair) for pair in values.items()), *avoided, *conditions)
        coefficient = None if coefficient is None else formula.as_users(coefficient)
        words = words or f"multiplicity {order}, with the coefficient {coefficient}."
        return Case(formula.as_users(condition), order, coefficient, words)

    expression = formula.expression.subs(values)
    try:
        term = None if expression.free_symbols & set(formula.symbols.values()) else leading_term(formula.at(values))
        order, deciding, is_kink = (0, None, False) if term else _first_term(expression)
    except ActivationError:
        if not values:
            raise
        yield case([], None, None, "not worked out; the formula has no plain series at 0.")
        return
    if term is not None:
        why = "" if term.multiplicity else term.explanation[0].lower() + term.explanation[1:]
        yield case([], term.multiplicity, term.coefficient, why)
        return
    if deciding is None:
        yield case([], None, None, f"no power up to x^{_MOST_ORDER} shows.")
        return
    roots, unsolved = _zeros(sp.numer(deciding) * sp.denom(deciding))  # at a pole, the series is another too
    apart = [*(sp.Ne(*root) for root in roots), *(sp.Ne(factor, 0) for factor in unsolved)]
    yield case(apart, None, None, f"a kink at order {order}.") if is_kink else case(apart, order, deciding)
    for k, (symbol, value) in enumerate(roots):
        still = [one.subs(symbol, value) for one in (*avoided, *apart[:k])]
        known = {one: earlier.subs(symbol, value) for one, earlier in values.items()} | {symbol: value}
        if sp.false not in still and not formula.expression.subs(known).has(sp.nan, sp.zoo):
            yield from _cases(formula, known, [one for one in still if one != sp.true])
    for k, factor in enumerate(unsolved, len(roots)):
        yield case([*apart[:k], sp.Eq(factor, 0)], None, None, f"not worked out; the term of order {order} changes.")


def _first_term(expression: sp.Expr) -> tuple[int, sp.Expr | None, bool]:
    """Return the lowest order that shows, its coefficient, and False; or for a kink, the jump in that and True."""
    for order, (left, right) in enumerate(itertools.islice(coefficients(expression), _MOST_ORDER + 1)):
        if (jump := _tidied(right - left)) != 0:
            return order, jump, True
        if order and (coefficient := _tidied(right)) != 0:
            return order, coefficient, False
    return _MOST_ORDER, None, False


def _tidied(coefficient: sp.Expr) -> sp.Expr:
    is_wild = any(part.exp.is_Integer and abs(part.exp) > _MOST_DEGREE for part in coefficient.atoms(sp.Pow))
    is_long = has_more_parts(coefficient, _MOST_PARTS)
    if is_wild or is_long or degree_bound(coefficient, coefficient.free_symbols) > _MOST_DEGREE:
        raise ActivationError("A Taylor coefficient is too large to factor. Give some of the parameters a value.")
    return sp.factor(coefficient)


def _zeros(coefficient: sp.Expr) -> tuple[list[tuple[sp.Symbol, sp.Expr]], list[sp.Expr]]:
    """Return the (parameter, value) at which a factored coefficient is 0, and its factors that were not solved."""
    roots: list[tuple[sp.Symbol, sp.Expr]] = []
    unsolved = []
    for factor in (part.as_base_exp()[0] if part.is_Pow else part for part in sp.Mul.make_args(coefficient)):
        if factor.free_symbols and factor.is_zero is not False:
            found = _solved(factor)
            roots += found or []
            unsolved += [factor] if found is None else []
    return roots, unsolved


def _solved(factor: sp.Expr) -> list[tuple[sp.Symbol, sp.Expr]] | None:
    symbols = sorted(factor.free_symbols, key=str)
    for symbol in symbols:
        polynomial = factor.as_poly(symbol)
        if polynomial is not None and polynomial.degree() == 1:
            slope, rest = polynomial.all_coeffs()
            if slope.is_number or (rest.is_number and rest != 0):  # or else both might be 0 at once
                return [(symbol, -rest / slope)]
    is_quadratic = factor.is_polynomial() and sp.total_degree(factor) == 2
    if len(symbols) == 1 and (is_quadratic or not (factor.is_polynomial() or has_more_parts(factor, _MOST_SOLVED))):
        found = sp.solveset(factor, symbols[0], sp.S.Reals)
        if found is sp.S.EmptySet or isinstance(found, sp.FiniteSet):
            return [(symbols[0], value) for value in found]
    return None
