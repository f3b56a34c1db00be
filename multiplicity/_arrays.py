"""An activation and its derivatives on numpy arrays, for theory that does not load torch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from condensation.core import Array
from condensation.multiplicity._functions import X
from condensation.multiplicity._leading import LeadingTerm, activation_of, leading_part
from condensation.multiplicity._nesting import Nested

_TRIAL_SIZES = 10.0 ** np.arange(-30, 0.1, 0.25)  # of z, at which the formula is compared with its leading term
_AGREES = 1e-9  # a formula that is this close to its leading term at the smallest z loses no digits there


class _Logistic(sp.Function):  # type: ignore[misc]
    """1/(1 + exp(−u)), whose derivatives overflow if they are written out."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return self * _Logistic(-self.args[0])


class _Softplus(sp.Function):  # type: ignore[misc]
    """log(1 + exp(u)), which overflows if it is written out."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return _Logistic(self.args[0])


class _Step(sp.Function):  # type: ignore[misc]
    """1 for a positive argument, and else 0, as torch has it for the slope of ReLU."""


_KERNELS = {
    "_Logistic": lambda u: 1 / (1 + np.exp(-u)),
    "_Softplus": lambda u: np.logaddexp(0, u),
    "_Step": lambda u: (u > 0).astype(u.dtype),
}


class ArrayActivation:
    """Evaluate σ(z) − σ(0), called the rise, and its derivatives, at any size of z.

    Near 0 a formula such as x − tanh(x) loses its digits, and sin(x)/x has a hole. The leading term stands in there.
    """

    def __init__(self, term: LeadingTerm) -> None:
        self._term = term
        self._offset = float(term.value)
        self._order = min(side.order for side in (term.left, term.right) if side is not None)
        self._value_and_slope = _compiled_with_slope(activation_of(term).expression)
        self._least_size = self._where_digits_run_out()

    def rise_and_slope(self, z: Array) -> tuple[Array, Array]:
        """Return σ(z) − σ(0) and σ′(z). The caller silences numpy's warnings of overflow."""
        rise, slope = self.by_formula(z)
        if not self._least_size:
            return rise, slope
        is_small = np.abs(z) < self._least_size
        if not is_small.any():
            return rise, slope
        small = z[is_small]
        # At 0 itself, the slope is the one on the left.
        off_zero = np.where(small == 0, -(_TRIAL_SIZES[0] ** 2), small)
        rise, slope = rise.copy(), slope.copy()
        rise[is_small] = leading_part(self._term, small)
        slope[is_small] = float(self._order) * leading_part(self._term, off_zero) / off_zero
        return rise, slope

    def by_formula(self, z: Array) -> tuple[Array, Array]:
        """Return the rise and the slope as the formula gives them, in the number type of z."""
        value, slope = self._value_and_slope(z)
        if np.ndim(slope) == 0:
            slope = np.full_like(z, slope)
        return (value - self._offset if self._offset else value), slope

    def bend(self, z: Array) -> Array:
        """Return σ″(z), or 0 where it has none."""
        bend = np.broadcast_to(_compiled_bend(activation_of(self._term).expression)(z), z.shape)
        return np.where(np.isfinite(bend) & (np.abs(z) >= self._least_size), bend, 0.0)

    def _where_digits_run_out(self) -> float:
        """Return the |z| at which the formula is closest to its leading term, or 0 if it is right down to 0."""
        z = np.stack([-_TRIAL_SIZES, _TRIAL_SIZES])
        with np.errstate(all="ignore"):
            leading = leading_part(self._term, z)
            errors = np.abs(self.by_formula(z)[0] - leading).max(axis=0) / np.abs(leading).max(axis=0)
            has_hole = not np.isfinite(self.by_formula(np.zeros(1))).all()
        if errors[0] <= _AGREES and not has_hole:
            return 0.0
        return float(_TRIAL_SIZES[np.where(np.isnan(errors), np.inf, errors).argmin()])


@functools.lru_cache(maxsize=32)
def _compiled_with_slope(expression: sp.Expr) -> Callable[[Array], Any]:
    value = _without_overflow(expression)
    return _lambdified(X, sp.Tuple(value, _derivative(value)))


@functools.lru_cache(maxsize=32)
def _compiled_bend(expression: sp.Expr) -> Callable[[Array], Any]:
    return _lambdified(X, _derivative(_derivative(_without_overflow(expression))))


def array_function(variables: list[sp.Symbol], expression: sp.Expr) -> Callable[..., Any]:
    """Return the numpy function of any parsed formula."""
    return _lambdified(variables, _without_overflow(expression))


def _without_overflow(expression: sp.Expr) -> sp.Expr:
    u = sp.Wild("u")
    return expression.replace(sp.log(1 + sp.exp(u)), _Softplus(u)).replace(1 / (1 + sp.exp(u)), _Logistic(-u))


def _lambdified(variable: sp.Symbol | list[sp.Symbol], formula: sp.Basic) -> Callable[[Array], Any]:
    """Return the numpy function of a formula. The outer part of each nested call becomes a function of its own."""
    outers = {call.args[0] for call in formula.atoms(Nested)}
    names = {outer: f"_outer{number}" for number, outer in enumerate(outers)}
    kernels = {name: _lambdified(outer.variables[0], outer.expr) for outer, name in names.items()}
    formula = formula.replace(Nested, lambda outer, inner: sp.Function(names[outer])(inner))
    formula = formula.replace(sp.ITE, lambda test, first, second: (test & first) | (~test & second))  # numpy has no ITE
    for kind, name in (sp.Max, "maximum"), (sp.Min, "minimum"):  # before 1.14, SymPy's own code fails on arrays
        formula = formula.replace(kind, functools.partial(_in_pairs, sp.Function(name)))
    parts = formula.args if isinstance(formula, sp.Tuple) else formula
    function: Callable[[Array], Any] = sp.lambdify(variable, parts, [_KERNELS | kernels, "scipy", "numpy"], cse=True)
    return function


def _in_pairs(function: Callable[..., sp.Expr], *arguments: sp.Expr) -> sp.Expr:
    return functools.reduce(function, arguments)


def _derivative(expression: sp.Expr) -> sp.Expr:
    """Differentiate. The slope of a step, as in sign or ceiling, is 0 wherever it has one."""
    found = expression.diff(X).replace(
        lambda part: isinstance(part, sp.DiracDelta | sp.Derivative), lambda _: sp.S.Zero
    )
    return found.doit().replace(sp.Heaviside, lambda u, *_: _Step(u))
