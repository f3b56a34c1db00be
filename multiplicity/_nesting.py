"""A call of a function that is not written out, so that deep nesting stays small.

GELU names its argument twice. Written out, each level of gelu(gelu(…)) would double the formula.
"""

import itertools
from typing import Any

import sympy as sp

ARGUMENT = sp.Symbol("u", real=True)


def has_more_parts(expr: sp.Basic, most: int) -> bool:
    """Tell whether an expression is large, without going through all of it."""
    return next(itertools.islice(sp.preorder_traversal(expr), most, None), None) is not None


def degree_bound(expr: sp.Basic, symbols: set[sp.Symbol]) -> int:
    """Bound the degree in these symbols, without multiplying anything out."""
    if not expr.args:
        return int(expr in symbols)
    if expr.is_Pow and expr.exp.is_Integer:
        return abs(int(expr.exp)) * degree_bound(expr.base, symbols)
    degrees = [degree_bound(part, symbols) for part in expr.args]
    return sum(degrees) if expr.is_Mul else max(degrees)


class Nested(sp.Function):  # type: ignore[misc]
    """``Nested(Lambda(u, body), inner)`` is the body with ``inner`` in the place of u."""

    is_real = True

    @classmethod
    def eval(cls, outer: sp.Lambda, inner: sp.Expr) -> sp.Expr | None:
        return outer(inner) if inner.is_number else None

    def _eval_derivative(self, variable: sp.Symbol) -> sp.Expr:
        outer, inner = self.args
        return Nested(sp.Lambda(ARGUMENT, outer.expr.diff(ARGUMENT)), inner) * inner.diff(variable)

    def _sympystr(self, printer: Any) -> str:
        outer, inner = self.args
        return f"{printer._print(outer)}({printer._print(inner)})"
