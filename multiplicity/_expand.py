"""Expand an expression on one side of 0 by Taylor arithmetic.

SymPy's own tools are not used for this: ``diff`` is silently wrong at kinks, ``limit`` is wrong on
``Piecewise``, ``leadterm`` misses hidden zeros, and ``series`` can run for seconds.
"""

import copy
import functools
import math
from fractions import Fraction

import sympy as sp

from condensation.core import ActivationError
from condensation.multiplicity._functions import MOST_EXPONENT, X, at_zero, within_range
from condensation.multiplicity._nesting import Nested, has_more_parts
from condensation.multiplicity._series import DIGITS, Series, is_zero

# Functions with y″ = ±y, and functions that are integrals of simpler ones.
_WAVES = {sp.exp: 1, sp.sinh: 1, sp.cosh: 1, sp.sin: -1, sp.cos: -1}
_INTEGRALS = (sp.log, sp.atan, sp.asin, sp.acos, sp.asinh, sp.acosh, sp.atanh, sp.erf, sp.erfc)
_LOGARITHM = Series((), Fraction(-1, 10**6))  # log t grows more slowly than any negative power
_BOUNDED = Series((), Fraction(0))
_MOST_EXACT_DEPTH = 4
_PARTS_PER_TERM = 150  # of an exact coefficient
_MOST_BITS = 14_000  # of an exact fraction; Python refuses to print a longer whole number
_U = sp.Dummy("u", real=True)


class Undefined(Exception):
    """The function is not real, or not finite, on this side."""


class Unbounded(Undefined):
    """The function outgrows every power of 1/t."""


class Undecided(Exception):
    """A sign or a divisor is hidden in the terms that were cut off."""


class Swollen(Exception):
    """An exact constant has grown too large to work with."""


def _depth(expr: sp.Basic) -> int:
    """Count nested function calls, each of which doubles the cost of evaluating a constant."""
    return int(expr.is_Function) + max(map(_depth, expr.args), default=0)


class Expander:
    """Expand in t, where x = side·t, keeping about ``count`` terms of every intermediate result.

    Unless ``exact``, irrational constants become 400-digit numbers, which keeps long series cheap.
    """

    def __init__(self, side: int, count: int, *, exact: bool, last_try: bool) -> None:
        self.exact = exact
        self.count = count
        self.last_try = last_try
        self.known = {X: Series.monomial(side, 1)}

    def __call__(self, expr: sp.Expr) -> Series:
        if expr not in self.known:
            series = self._expand(expr).cut(self.count)
            self.known[expr] = Series(tuple((e, self._kept_small(c)) for e, c in series.terms), series.error)
        return self.known[expr]

    def _kept_small(self, coefficient: sp.Expr) -> sp.Expr:
        """Round a fraction that has grown too long, as each level of nested products doubles its digits."""
        is_long = coefficient.is_Rational and max(abs(coefficient.p), coefficient.q).bit_length() > _MOST_BITS
        if self.exact and (is_long or has_more_parts(coefficient, _PARTS_PER_TERM * self.count**2)):
            raise Swollen
        return coefficient.evalf(DIGITS) if is_long else coefficient

    def _expand(self, expr: sp.Expr) -> Series:
        if not expr.has(X):
            return self._constant(expr)
        if expr.is_Add:
            return functools.reduce(Series.__add__, map(self, expr.args))
        if expr.is_Mul:
            return functools.reduce(lambda a, b: (a * b).cut(self.count), map(self, expr.args))
        if expr.is_Pow:
            return self._power(*expr.args)
        if isinstance(expr, sp.Piecewise | sp.Max | sp.Min):
            return self(self.branch(expr))
        if isinstance(expr, Nested):
            outer, inner = expr.args
            in_inner = copy.copy(self)
            in_inner.known = {X: self(inner)}
            return in_inner(outer(X))
        argument = expr.args[0]
        if isinstance(expr, sp.tan):
            return self(sp.sin(argument)) * self(1 / sp.cos(argument))
        if isinstance(expr, sp.tanh):
            if self(argument).order < 0:
                return Series.monomial(self.sign(argument))
            return self._wave(sp.sinh, argument) * self(1 / sp.cosh(argument))
        if isinstance(expr, sp.Abs):
            return self(argument) * Series.monomial(self.sign(argument))
        if isinstance(expr, sp.sign | sp.Heaviside):
            return self._constant(expr.func(self.sign(argument), *expr.args[1:]))
        if isinstance(expr, sp.floor | sp.ceiling):
            centre = self._centre(argument)
            nudge = sp.Rational(self.sign(argument - centre), 2) if centre.is_integer else 0
            return self._constant(expr.func(centre + nudge))
        if expr.func in _WAVES:
            return self._wave(expr.func, argument)
        if isinstance(expr, _INTEGRALS):
            return self._integral(expr.func, argument)
        raise ActivationError(f"`{expr.func}` is not supported. Write it with elementary functions.")

    def _number(self, value: sp.Expr) -> sp.Expr:
        if value.is_Rational:
            return value
        if self.exact and has_more_parts(value, _PARTS_PER_TERM):
            raise Swollen
        if not value.evalf().is_real:
            raise Undefined
        value = within_range(value).rewrite([sp.sinh, sp.cosh], sp.exp)
        return sp.S.Zero if is_zero(value) else value if self.exact or value.is_Rational else value.evalf(DIGITS)

    def _centre(self, argument: sp.Expr) -> sp.Expr:
        """Return the argument's limit, exactly if it can be had cheaply, so that sin(π + x) starts at 0."""
        centre = self._finite(self(argument)).constant
        if centre.is_Float and _depth(argument) <= _MOST_EXACT_DEPTH:
            direct = at_zero(argument)
            if direct.is_real and abs(direct.evalf(DIGITS) - centre) < 1e-300 * abs(centre):
                return direct
        return centre

    def _constant(self, value: sp.Expr) -> Series:
        return Series.monomial(self._number(value))

    def _finite(self, series: Series) -> Series:
        if series.order < 0 or series.error <= 0:
            raise Undecided
        return series

    def _vanishes(self, series: Series) -> bool:
        """Say whether a series is zero; if it shows no term but may hide one, ask for more terms."""
        if series.terms:
            return False
        if series.error == math.inf or (self.last_try and series.error >= self.count / 2):
            return True
        raise Undecided

    def sign(self, expr: sp.Expr) -> int:
        series = self(expr)
        return 0 if self._vanishes(series) else 1 if series.terms[0][1] > 0 else -1

    def branch(self, expr: sp.Expr) -> sp.Expr:
        if isinstance(expr, sp.Piecewise):
            for value, condition in expr.args:
                if self._holds(condition):
                    return value
            raise Undefined
        wanted = 1 if isinstance(expr, sp.Max) else -1
        return functools.reduce(lambda a, b: a if self.sign(a - b) == wanted else b, expr.args)

    def _holds(self, condition: sp.Basic) -> bool:
        if condition.is_Relational:
            return bool(condition.func(self.sign(condition.lhs - condition.rhs), 0))
        return bool(condition.func(*map(self._holds, condition.args)) if condition.args else condition)

    def _power(self, base: sp.Expr, exponent: sp.Expr) -> Series:
        if exponent.has(X):
            return self._wave(sp.exp, exponent * sp.log(base))
        try:
            series = self(base)
        except Unbounded:
            if exponent < 0:
                return Series()
            raise
        rational = Fraction(exponent.p, exponent.q) if exponent.is_Rational else Fraction(float(exponent))
        factor = int(rational) if exponent.is_integer else rational
        if not series.terms and exponent > 0:
            return Series((), series.error * factor)
        if self._vanishes(series):
            raise Unbounded
        order, lead = series.terms[0]
        if lead < 0 and not exponent.is_integer:
            raise Undefined
        unit = series * Series.monomial(1 / lead, -order)
        head = Series.monomial(self._number(lead**exponent), order * factor)
        return unit.unit_power(self._number(exponent), self.count) * head

    def _wave(self, function: type[sp.Function], argument: sp.Expr) -> Series:
        series = self(argument)
        if series.terms and series.order < 0:
            if _WAVES[function] < 0:
                return _BOUNDED
            if function is sp.exp and self.sign(argument) < 0:
                return Series()
            raise Unbounded
        centre = self._centre(argument)
        if centre.has(sp.log) and any(max(abs(r.p), r.q) > MOST_EXPONENT for r in centre.atoms(sp.Rational)):
            centre = centre.evalf(DIGITS)  # SymPy would turn exp(r·log 2) into 2^r, and work that out exactly
        value, slope = function(centre), function(_U).diff(_U).subs(_U, centre)
        return series.wave(self._number(value), self._number(slope), _WAVES[function], self.count)

    def _integral(self, function: type[sp.Function], argument: sp.Expr) -> Series:
        series = self(argument)
        if function is sp.log and self.sign(argument) <= 0:
            raise Undefined
        if (function is sp.log and series.order != 0) or (function is sp.asinh and series.order < 0):
            return _LOGARITHM
        centre = self.sign(argument) * sp.oo if series.order < 0 else self._centre(argument)
        start = self._constant(function(centre))
        slope = self(function(_U).diff(_U).xreplace({_U: argument}))
        return start + (slope * series.derivative()).integral()
