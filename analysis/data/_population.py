"""Data of infinite size: a target formula, and a distribution of the inputs. It becomes weighted rows."""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

from condensation.analysis.data._dataset import Dataset, from_pair
from condensation.analysis.data._input_law import MOST_NUMBERS, InputLaw, Rule, read_law
from condensation.core import (
    EPS,
    FLOAT64_NOISE,
    Array,
    DataError,
    Doubt,
    Seed,
    SettingError,
    as_floats,
    check_count,
    generator,
)
from condensation.multiplicity import array_function, degree_bound, parse_target

_INPUT = re.compile(r"x(\d+)")
_MOST_INPUTS = 10_000
_MOST_DEGREE = 60  # of a target that is taken as a polynomial
_ORDERS = 4  # of the activation, for which a rule has to serve
_FEWEST_NODES = 8  # on an axis, for a target that is no polynomial
_MANY_INPUTS = 20  # past which a polynomial gets no more nodes than it needs
_DOUBTFUL_ERROR = 1e-3


class Population:
    """Infinitely many rows, to pass as ``data``.

    ``target`` is a formula in ``x1``, ``x2``, …, or a function of an (n, dim) numpy array. ``dim`` is by default the
    last input that the formula names. ``inputs`` is ``"normal"``, ``"uniform"`` (on [−1, 1]), a box, which is an
    interval or one for each input, or a ``Quadrature``. A single letter in the formula is a free parameter, for
    the calls that take those.

    >>> from condensation.analysis import predict_orientations
    >>> predict_orientations("tanh", Population("3*x1 + 4*x2", dim=3), bias=False).lines.round(12) + 0
    array([[0.6, 0.8, 0. ]])
    """

    def __init__(
        self, target: str | sp.Expr | Callable[[Any], Any], *, dim: int | None = None, inputs: Any = "normal"
    ) -> None:
        check_count("dim", dim, most=_MOST_INPUTS, optional=True)
        self._formula: sp.Expr | None = None
        self._function = target
        if isinstance(target, str | sp.Expr):
            self._formula = parse_target(str(target))
        elif not callable(target):
            raise SettingError(f"`target` must be a formula in x1, x2, … or a function, not {type(target).__name__}.")
        self._name = str(target).strip() if self._formula is not None else getattr(target, "__name__", "y")
        named = [int(match[1]) for symbol in self._symbols if (match := _INPUT.fullmatch(str(symbol)))]
        least = None if self._formula is None else max(named, default=1)
        self._law = read_law(inputs, dim, least)
        if not (least or 1) <= self._law.dim <= _MOST_INPUTS or 0 in named:
            raise SettingError(
                f"The inputs are x1 to x{min(self._law.dim, _MOST_INPUTS)}. Correct the formula, or `dim`."
            )
        self._used = sorted(k - 1 for k in named) if self._formula is not None else list(range(self._law.dim))

    def __repr__(self) -> str:
        return f"Population({self._name!r}, dim={self._law.dim}, inputs={self._law.name!r})"

    def sample(self, n_rows: int, *, rng: Seed = 0) -> Dataset:
        """Draw so many rows at random."""
        check_count("n_rows", n_rows, most=10 * MOST_NUMBERS // self._law.dim)
        x = self._law.sample(n_rows, generator(rng))
        return from_pair(x, self._targets(x), False, self._input_names)

    @property
    def _symbols(self) -> list[sp.Symbol]:
        return [] if self._formula is None else sorted(self._formula.free_symbols, key=str)

    @property
    def _input_names(self) -> list[str]:
        return [f"x{k + 1}" for k in range(self._law.dim)]

    def _targets(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            if self._formula is None:
                y = self._function(x.copy())  # type: ignore[operator]
            elif free := free_parameters(self):
                raise DataError(f"The target {self._name!r} has the free parameter `{free[0]}`. Give it a value.")
            else:
                columns = (x[:, int(str(symbol)[1:]) - 1] for symbol in self._symbols)
                y = array_function(self._symbols, self._formula)(*columns) + np.zeros(len(x))
        if np.ndim(y) not in (1, 2) or len(y) != len(x):
            raise DataError(
                f"`target` must return a number or a row for each row of its input, not shape {np.shape(y)}."
            )
        if np.iscomplexobj(y) or not np.isfinite(np.asarray(y, dtype=float)).all():
            raise DataError(f"The target {self._name!r} is not a finite real number for all inputs. Narrow `inputs`.")
        return as_floats("the target", y)

    @functools.cached_property
    def _degree(self) -> int | None:
        """The highest power of any one input, if the target is a polynomial."""
        if self._formula is None or not self._formula.is_polynomial():
            return None
        degree = max((degree_bound(self._formula, {symbol}) for symbol in self._symbols), default=0)
        return degree if degree <= _MOST_DEGREE else None

    @functools.cached_property
    def _rows(self) -> Dataset:
        needed = _FEWEST_NODES if self._degree is None else (self._degree + max(_ORDERS, self._degree + 1)) // 2 + 1
        rule = self._law.rule(self._used, needed, only=self._degree is not None and self._law.dim > _MANY_INPUTS)
        found = from_pair(rule.nodes, self._targets(rule.nodes), False, self._input_names, weights=rule.weights)
        exact_order, error = rule.unused_degree, 0.0
        note = f"The population is integrated on {len(rule.nodes):,} weighted rows"
        if not rule.n_nodes:
            note += ", those of your quadrature. Their error is not known."
        elif self._degree is not None:
            # A high power of the unused inputs counts only beside a moment of the target that is not 0.
            moments, sizes = self._moments(rule, self._degree + 1)
            n_cancelled = int(np.argmax([*(np.abs(moments / sizes).max(axis=1) > FLOAT64_NOISE), True]))
            exact_order = min(exact_order + n_cancelled, 2 * rule.n_nodes - 1 - self._degree)
            note += f". Its moments are exact up to order {exact_order}."
        else:
            exact_order, error = min(exact_order, rule.n_nodes), self._error(rule)
            note += f". Its moments up to order {_ORDERS} have an estimated error of {error:.0e}."
        notes = (Doubt(note) if error > _DOUBTFUL_ERROR else note,)
        return replace(found, notes=notes, precision=max(error, EPS), _population=self, _exact_order=exact_order)

    def _error(self, rule: Rule) -> float:
        """Compare the target's moments with those of a coarser rule."""
        coarser = self._law.rule(self._used, rule.n_nodes - 1 - rule.n_nodes // 4, only=True)
        moments, sizes = self._moments(rule, _ORDERS)
        return max(EPS, float((np.abs(moments - self._moments(coarser, _ORDERS)[0]) / sizes).max()))

    def _moments(self, rule: Rule, last_order: int) -> tuple[Array, Array]:
        """Return a row for each order from 0: moments along random directions, and the sizes of their terms."""
        z = rule.nodes[:, self._used] @ np.random.default_rng(0).standard_normal((len(self._used), 8))
        y = self._targets(rule.nodes).reshape(len(z), -1) * rule.weights[:, None]
        moments = np.array([(z**order).T @ y for order in range(last_order + 1)])
        sizes = np.array([np.abs(z**order).T @ np.abs(y) for order in range(last_order + 1)])
        return moments.reshape(last_order + 1, -1), np.where(sizes > 0, sizes, 1).reshape(last_order + 1, -1)


def rows_of_population(population: Population) -> Dataset:
    return population._rows


def is_of_function(population: Population | None) -> bool:
    return population is not None and population._formula is None


def free_parameters(population: Population) -> list[str]:
    return [str(symbol) for symbol in population._symbols if not _INPUT.fullmatch(str(symbol))]


def with_values(population: Population, values: Mapping[sp.Symbol, sp.Expr]) -> Population:
    """Give its free parameters values."""
    if population._formula is None or not population._formula.free_symbols & set(values):
        return population
    changed = copy.copy(population)
    changed._formula = population._formula.subs(values)
    for cached in ("_degree", "_rows"):
        vars(changed).pop(cached, None)
    return changed


def polynomial_of(population: Population) -> tuple[list[tuple[tuple[int, ...], sp.Expr]], InputLaw] | None:
    """Return the target's terms and the law of the inputs, if their moments are known exactly.

    A term is the input of each of its factors, and its coefficient.
    """
    if population._degree is None or population._law.given is not None:
        return None
    used = population._used or [0]
    polynomial = sp.Poly(population._formula, *(sp.Symbol(f"x{axis + 1}", real=True) for axis in used))
    return [(tuple(np.repeat(used, powers).tolist()), size) for powers, size in polynomial.terms()], population._law
