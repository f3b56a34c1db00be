"""Activations with free parameters, and their exact Taylor coefficients."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import sympy as sp

from condensation.core import ActivationError, SettingError
from condensation.multiplicity._activation import Activation, ActivationLike, as_activation, without_floats
from condensation.multiplicity._expand import Expander, Undecided, Undefined
from condensation.multiplicity._functions import X, canonical
from condensation.multiplicity._nesting import Nested, has_more_parts
from condensation.multiplicity._parse import parse

Parameters: TypeAlias = str | sp.Symbol | Sequence[str | sp.Symbol] | None

_MOST_PARAMETERS = 6
_MOST_PARTS = 4000  # of a derivative
_TERMS_FOR_A_SIGN = 16
_BRANCHING = (sp.Piecewise, sp.Max, sp.Min, sp.Abs, sp.sign, sp.Heaviside, sp.floor, sp.ceiling)
_RESERVED = re.compile(r"[xz]|x\d+|e|pi|true|false|piecewise", re.IGNORECASE)


class Formula:
    """An activation in X and in real symbols that stand for the user's parameters."""

    def __init__(self, act: ActivationLike, parameters: Parameters) -> None:
        given = _as_list(parameters)
        self.symbols = {str(one): sp.Symbol(str(one), real=True) for one in given}
        own = [*getattr(act, "free_symbols", ()), *(one for one in given if isinstance(one, sp.Symbol))]
        by_name = {str(symbol): symbol for symbol in own}
        self._users_own = {real: by_name.get(name, sp.Symbol(name)) for name, real in self.symbols.items()}
        self.name = act.strip() if isinstance(act, str) else getattr(act, "name", str(act))
        if isinstance(act, str):
            self.expression = parse(act, self.symbols)
        elif isinstance(act, sp.Expr) and any(str(symbol) in self.symbols for symbol in act.free_symbols):
            self.expression = self._adopted(act)
        else:
            self.expression = as_activation(act).expression

    def as_users(self, expr: sp.Basic) -> sp.Basic:
        """Put back the symbols that the user gave, or else plain ones."""
        return expr.xreplace(self._users_own)

    def at(self, values: Mapping[sp.Symbol, sp.Expr]) -> Activation:
        return Activation(self.name, self.expression.subs(values))

    def _adopted(self, act: sp.Expr) -> sp.Expr:
        others = sorted({str(symbol) for symbol in act.free_symbols} - set(self.symbols))
        if len(others) > 1:
            raise ActivationError(f"{act} has the symbols {others}. Name all but its variable in `parameters`.")
        renamed = act.xreplace({symbol: self.symbols.get(str(symbol), X) for symbol in act.free_symbols})
        return without_floats(renamed)


def _as_list(parameters: Parameters) -> list[str | sp.Symbol]:
    if isinstance(parameters, str):
        parameters = parameters.replace(",", " ").split()
    given = list(parameters) if isinstance(parameters, Sequence | set) else [] if parameters is None else [parameters]
    for one in given:
        if not (isinstance(one, str | sp.Symbol) and str(one).isidentifier()):
            raise SettingError(f"`parameters` must hold names, such as ['a', 'b'], not {one!r}.")
        if _RESERVED.fullmatch(str(one)) or canonical(str(one)):
            raise SettingError(f"`{one}` is a variable, a constant or a function. Give the parameter another name.")
    if len(given) > _MOST_PARAMETERS:
        raise SettingError(f"{len(given)} parameters pass the limit of {_MOST_PARAMETERS}. Give some a value.")
    return given


def coefficients(expression: sp.Expr) -> Iterator[tuple[sp.Expr, sp.Expr]]:
    """Yield the coefficients of x⁰, x¹, … on the left and on the right of 0, until all further ones are 0."""
    left, right = (_on_one_side(expression, side) for side in (-1, 1))
    for order in itertools.count():
        pair = left.subs(X, 0) / sp.factorial(order), right.subs(X, 0) / sp.factorial(order)
        if any(value.has(sp.nan, sp.zoo, sp.oo, -sp.oo) for value in pair):
            raise ActivationError(
                f"With free parameters a formula needs plain derivatives at 0, and that of order {order} is not. "
                "Write it without a division by x or a root of x, or give the parameters values."
            )
        yield pair
        if not (left.has(X) or right.has(X)):
            return
        if has_more_parts(left, _MOST_PARTS) or has_more_parts(right, _MOST_PARTS):
            raise ActivationError(
                f"The derivative of order {order} passes the limit of {_MOST_PARTS:,} parts for a formula with free "
                "parameters. Simplify it, or give the parameters values."
            )
        left, right = (left.diff(X),) * 2 if left == right else (left.diff(X), right.diff(X))


def _on_one_side(expr: sp.Expr, side: int) -> sp.Expr:
    """Replace each function with branches by the one that holds just beside 0."""
    if expr.has(Nested):
        raise ActivationError("The formula nests too deeply for free parameters. Simplify it, or give them values.")
    expander = Expander(side, _TERMS_FOR_A_SIGN, exact=False, last_try=True)

    def chosen(part: sp.Expr) -> sp.Expr:
        deciding = [pair.cond for pair in part.args] if isinstance(part, sp.Piecewise) else part.args
        if any(one.free_symbols - {X} for one in deciding):
            raise ActivationError(
                f"Which branch of {part} holds near 0 depends on a parameter. Take the parameter out of that "
                "function, as in a*relu(x), or give it a value."
            )
        if isinstance(part, sp.Piecewise | sp.Max | sp.Min):
            return expander.branch(part)
        return part.args[0] * expander.sign(part.args[0]) if isinstance(part, sp.Abs) else expander(part).constant

    try:
        return expr.replace(lambda part: isinstance(part, _BRANCHING) and part.has(X), chosen)
    except (Undecided, Undefined):
        raise ActivationError("The formula is undefined on a side of 0. Use one that is continuous there.") from None
