"""Truncated series in t → 0⁺, with rational exponents and exact or 400-digit coefficients."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import sympy as sp
from sympy.core.evalf import PrecisionExhausted

DIGITS = 400
_CANCELLED = sp.Float(10, DIGITS) ** (50 - DIGITS)

Exponent: TypeAlias = int | Fraction
Term: TypeAlias = tuple[Exponent, sp.Expr]


def is_zero(constant: sp.Expr) -> bool:
    """Tell hidden zeros such as sin²1 + cos²1 − 1, which still cancel at 400 digits, from small numbers."""
    if constant.is_Number:
        return bool(constant.is_zero)
    try:
        return bool(constant.evalf(15, strict=True, maxn=DIGITS) == 0)
    except PrecisionExhausted:
        return True


def _total(parts: Sequence[sp.Expr]) -> sp.Expr:
    """Add coefficients, and return an exact 0 where they cancel."""
    total = sum(parts, sp.S.Zero)
    if total.is_Float:
        return total if abs(total) > _CANCELLED * max(map(abs, parts)) else sp.S.Zero
    if total.is_Rational:
        return total
    return sp.S.Zero if _in_digits(total).is_zero else sp.expand_mul(total, deep=False)


@functools.lru_cache(maxsize=4096)
def _in_digits(constant: sp.Expr) -> sp.Expr:
    """Evaluate an exact constant. Its parts recur many times, and ``evalf`` would work each out anew."""
    if constant.is_Rational:
        return constant
    if not constant.args:
        return constant.evalf(DIGITS)
    parts = [_in_digits(part) for part in constant.args]
    is_real_sum = constant.is_Add and all(part.is_Number for part in parts)
    return _total(parts) if is_real_sum else constant.func(*parts).evalf(DIGITS)


@dataclass(frozen=True)
class Series:
    """Σ cₖ t^eₖ + O(t^error), with rising exponents and no zero coefficient."""

    terms: tuple[Term, ...] = ()
    error: Exponent | float = math.inf

    @staticmethod
    def of(terms: Iterable[Term], error: Exponent | float = math.inf) -> "Series":
        grouped = defaultdict(list)
        for exponent, coefficient in terms:
            if exponent < error:
                grouped[exponent].append(coefficient)
        sums = ((exponent, _total(grouped[exponent])) for exponent in sorted(grouped))
        return Series(tuple((e, c) for e, c in sums if c is not sp.S.Zero), error)

    @staticmethod
    def monomial(coefficient: sp.Expr, exponent: Exponent = 0) -> "Series":
        return Series.of([(exponent, sp.sympify(coefficient))])

    @property
    def order(self) -> Exponent | float:
        return self.terms[0][0] if self.terms else self.error

    @property
    def constant(self) -> sp.Expr:
        return dict(self.terms).get(0, sp.S.Zero)

    def __add__(self, other: "Series") -> "Series":
        return Series.of(self.terms + other.terms, min(self.error, other.error))

    def __sub__(self, other: "Series") -> "Series":
        return self + other * Series.monomial(-1)

    def __mul__(self, other: "Series") -> "Series":
        error = min(self.error + other.order, other.error + self.order)
        products = ((e + f, c * d) for e, c in self.terms for f, d in other.terms if e + f < error)
        return Series.of(products, error)

    def cut(self, count: int) -> "Series":
        """Keep at most ``count`` terms."""
        return self if len(self.terms) <= count else Series(self.terms[:count], self.terms[count][0])

    def derivative(self) -> "Series":
        return Series.of(((e - 1, c * e) for e, c in self.terms), self.error - 1)

    def integral(self) -> "Series":
        return Series.of(((e + 1, c / (e + 1)) for e, c in self.terms), self.error + 1)

    def _rise(self, count: int) -> tuple[list[Term], list[Exponent], Exponent | float]:
        """Return the terms past the constant, the first sums of their exponents, and the first one left out."""
        rise = [(e, c) for e, c in self.terms if e > 0]
        exponents: list[Exponent] = []
        waiting = {e for e, _ in rise}
        while (first := min(waiting, default=self.error)) < self.error and len(exponents) + 1 < count:
            exponents.append(min(waiting))
            waiting = (waiting | {exponents[-1] + e for e, _ in rise}) - {exponents[-1]}
        return rise, exponents, min(first, self.error)

    def unit_power(self, a: sp.Expr, count: int) -> "Series":
        """Return gᵃ for g = 1 + …, by comparing coefficients in g·f′ = a·g′·f."""
        rise, exponents, error = self._rise(count)
        f: dict[Exponent, sp.Expr] = {0: sp.S.One}
        for e in exponents:
            f[e] = _total([(a * k - (e - k)) * c * f[e - k] for k, c in rise if e - k in f]) / e
        return Series.of(f.items(), error)

    def wave(self, value: sp.Expr, slope: sp.Expr, sign: int, count: int) -> "Series":
        """Return y(g), where y″ = sign·y has this value and slope at g(0): exp, sin, cos, sinh or cosh."""
        rise, exponents, error = self._rise(count)
        y: dict[Exponent, sp.Expr] = {0: value}
        dy: dict[Exponent, sp.Expr] = {0: slope}
        for e in exponents:
            y[e] = _total([k * c * dy[e - k] for k, c in rise if e - k in dy]) / e
            dy[e] = sign * _total([k * c * y[e - k] for k, c in rise if e - k in y]) / e
        return Series.of(y.items(), error)
