"""Exact sums over rational rows or a polynomial population, and the formulas that they give."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Rational
from typing import Any, TypeAlias

import numpy as np
import sympy as sp

from condensation.analysis.data import Population, free_parameters, polynomial_of
from condensation.analysis.orientations._order import MOST_FURTHER_ORDERS
from condensation.analysis.run import Setup
from condensation.core import Array, DataError, TheoryError
from condensation.multiplicity import Activation, Formula, later_terms, leading_term

U = sp.Symbol("u")
_MOST_ENTRIES = 2000  # of rows that are summed exactly
_MOST_TERMS = 50_000  # of a gradient, multiplied out
_SIMPLE = 10_000  # the largest denominator of a float that is taken for a fraction
_CLOSE = 1e-7  # of a guess to a computed coordinate


Monomial: TypeAlias = tuple[int, ...]  # the input of each factor, in rising order: (0, 0, 2) is x₀²·x₂


@dataclass(frozen=True)
class ExactData:
    dim: int
    plain: Callable[[Monomial], sp.Expr]  # gives a monomial's mean
    moment: Callable[[Monomial], sp.Expr]  # and that of its product with the target

    def pull(self, w: Sequence[sp.Expr], order: int, *, is_centred: bool) -> list[sp.Expr]:
        """Return the mean of r·(w·x)^(order − 1)·x. A last entry of w beyond the inputs is the bias."""
        used = [axis for axis, weight in enumerate(w) if weight != 0]
        if math.comb(len(used) + order - 2, order - 1) * len(w) > _MOST_TERMS:
            raise TheoryError("The exact sum has too many terms.")
        products = itertools.combinations_with_replacement(used, order - 1)
        terms = [(axes, _orderings(axes) * sp.prod(w[axis] for axis in axes)) for axes in products]
        mean = self.moment(()) if is_centred else 0

        def with_residual(axes: Monomial) -> sp.Expr:
            monomial = tuple(sorted(axis for axis in axes if axis < self.dim))
            return self.moment(monomial) - mean * self.plain(monomial)

        return [sp.expand(sum(size * with_residual((*axes, k)) for axes, size in terms)) for k in range(len(w))]


def _orderings(axes: Monomial) -> int:
    return math.factorial(len(axes)) // math.prod(map(math.factorial, Counter(axes).values()))


def exact_data(data: Any) -> ExactData | None:
    """Take a polynomial population, or a pair of lists of whole numbers, fractions or SymPy expressions."""
    if isinstance(data, Population):
        return _of_population(data)
    is_pair = isinstance(data, tuple) and len(data) == 2
    if not (
        is_pair and all(isinstance(part, list | tuple | np.ndarray) and len(part) <= _MOST_ENTRIES for part in data)
    ):
        return None
    x, y = (np.asarray(part, dtype=object) for part in data)
    is_exact = all(isinstance(one, Rational | sp.Expr) and not isinstance(one, bool) for one in (*x.flat, *y.flat))
    if not (is_exact and len(x) == y.size > 0):
        return None
    rows, targets = sp.Matrix(x.reshape(len(x), -1).tolist()), sp.Matrix(y.ravel().tolist())

    def mean(weights: sp.Matrix, monomial: Monomial) -> sp.Expr:
        return sp.Add(*(weights[i] * sp.prod(rows[i, axis] for axis in monomial) for i in range(len(x)))) / len(x)

    plain, moment = (functools.cache(functools.partial(mean, weights)) for weights in (sp.ones(len(x), 1), targets))
    return ExactData(rows.cols, plain, moment)


def _of_population(population: Population) -> ExactData | None:
    if (found := polynomial_of(population)) is None:
        return None
    terms, law = found

    def plain(monomial: Monomial) -> sp.Expr:
        return sp.prod((law.moment(axis, power) for axis, power in Counter(monomial).items()), sp.S.One)

    def moment(monomial: Monomial) -> sp.Expr:
        return sp.Add(*(factor * plain((*own, *monomial)) for own, factor in terms))

    return ExactData(law.dim, plain, functools.cache(moment))


def exact_polynomial(formula: Formula, given: Any, data: ExactData, *, output_bias: bool) -> sp.Poly:
    """Return the polynomial of the fixed slopes, at the first order that does not cancel for general parameters."""
    if data.dim != 1:
        raise DataError(f"The polynomial needs one input, not {data.dim}. Use `fixed_points`.")
    named = free_parameters(given) if isinstance(given, Population) else []
    if unknown := [name for name in named if name not in formula.symbols]:
        raise DataError(f"The target has the free parameter `{unknown[0]}`. Name it in `parameters`, or give a value.")
    symbols = data.moment(()).free_symbols | data.moment((0,)).free_symbols | data.plain((0,)).free_symbols
    if "u" in (*formula.symbols, *map(str, symbols)):
        raise DataError("`u` is the polynomial's own variable. Give the parameter another name.")
    polynomial = sp.S.Zero
    term = leading_term(in_general(formula))
    for one in later_terms(term, term.multiplicity + MOST_FURTHER_ORDERS) if term.multiplicity else [term]:
        if one.kind != "smooth" or one.right is None:
            raise TheoryError(
                f"{formula.name} has no single power at 0 that decides, as at a kink, so the fixed points cannot all "
                "be listed. Use `predict_orientations` for those that attract."
            )
        of_weight, of_bias = data.pull([U, sp.S.One], one.right.order, is_centred=output_bias or term.value != 0)
        if (polynomial := sp.expand(of_weight - U * of_bias)) != 0 or of_bias != 0:
            break
    return sp.Poly(formula.as_users(polynomial), U)


def in_general(formula: Formula) -> Activation:
    """Return the activation at values of its parameters that meet no special condition, such as 1.1009 and 1.1013."""
    values = (1 + sp.Rational(sp.nextprime(1000, k + 1), 10_000) for k in range(len(formula.symbols)))
    return formula.at(dict(zip(formula.symbols.values(), values, strict=True)))


def closed_form(setup: Setup, lines: Array) -> sp.Matrix | None:
    """Return the lines as exact rows whose largest entry is 1. Each is a guess, kept only if it is a root exactly."""
    is_plain = setup.loss.is_squared and setup.data.y.shape[1] == 1 and setup.unfitted_mean is None
    if not (len(lines) and is_plain and setup.driving_term.kind == "smooth") or setup.batch_noise:
        return None
    data = _exact_copy(setup)
    try:
        rows = [
            None if data is None else _exact_line(setup, data, line / line[np.abs(line).argmax()]) for line in lines
        ]
    except TheoryError:
        return None
    return None if None in rows else sp.Matrix(rows)


def _exact_copy(setup: Setup) -> ExactData | None:
    data = setup.data
    if data._population is not None:
        return exact_data(data._population)
    if data.x.size > _MOST_ENTRIES or data.sample_weight is not None:
        return None
    numbers = np.column_stack([data.x, data.y]).astype(float)
    fractions = np.vectorize(lambda number: Fraction(number).limit_denominator(_SIMPLE), otypes=[object])(numbers)
    is_simple = np.allclose(fractions.astype(float), numbers, rtol=4 * data.precision, atol=0)
    return exact_data((fractions[:, :-1], fractions[:, -1])) if is_simple else None


def _exact_line(setup: Setup, data: ExactData, line: Array) -> list[sp.Expr] | None:
    pull = functools.partial(data.pull, order=setup.order, is_centred=setup.fits_mean)
    largest, free = int(np.abs(line).argmax()), np.flatnonzero(np.abs(line) > _CLOSE)
    guess = [sp.sign(entry) * sp.sqrt(sp.Rational(Fraction(entry**2).limit_denominator(_SIMPLE))) for entry in line]
    if setup.optimizer.on_cube:  # a corner is a maximum if its gradient points outwards in each coordinate
        signs = {sp.sign(one * entry) for one, entry in zip(pull(guess), guess, strict=True) if entry != 0}
        return guess if set(guess) <= {-1, 0, 1} and signs in ({1}, {-1}) else None
    if setup.order == 1:
        gradient = pull(guess)
        guess = [entry / gradient[largest] for entry in gradient]
    elif len(free) == 2:  # the slope is then a root of one polynomial
        other = int(free[free != largest][0])
        guess[other] = U
        gradient = pull(guess)
        polynomial = sp.Poly(gradient[other] - U * gradient[largest], U)
        roots = (root for factor, _ in polynomial.factor_list()[1] if factor.degree() <= 2 for root in sp.roots(factor))
        guess[other] = min(roots, key=lambda root: abs(complex(root) - line[other]), default=sp.S.Zero)
    gradient = pull(guess)
    is_root = all(sp.expand(one - entry * gradient[largest]) == 0 for one, entry in zip(gradient, guess, strict=True))
    return guess if is_root and np.allclose(np.array(guess, dtype=complex), line, atol=_CLOSE) else None
