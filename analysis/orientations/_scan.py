"""The lines against a parameter of the activation or of the target."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import sympy as sp

from condensation.analysis.data import DataLike, Population, as_box, as_population, free_parameters, with_values
from condensation.analysis.orientations._predict import predict
from condensation.analysis.run import read_setup
from condensation.core import (
    ActivationError,
    Array,
    CondensationError,
    Doubt,
    Result,
    SettingError,
    Summary,
    TheoryError,
    as_frame,
    check_count,
    counted,
    doubts_among,
    progress,
    shows_progress,
    some_of,
    warns_of_doubts,
)
from condensation.multiplicity import ActivationLike, Formula, leading_cases

_HALVINGS = 16  # of a step in which the number of lines changes
_SETTINGS = ("target", "sample_weight", "optimizer", "loss", "bias", "output_bias")


@dataclass(frozen=True, eq=False, repr=False)
class LineScan(Result):
    """The lines in the limit of small weights, at many values of one parameter."""

    activation: str
    parameter: str
    coordinates: tuple[str, ...]
    values: Array  #: (t,), rising
    lines: tuple[Array, ...]  #: (k, D) for each value; none where there is no prediction
    changes: Array  #: the values at which the number of lines changes, to 1e-5 of a step
    notes: tuple[str, ...]

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each line at each value."""
        rows = np.vstack(self.lines)
        values = np.repeat(self.values, [len(lines) for lines in self.lines])
        return as_frame({self.parameter: values, **dict(zip(self.coordinates, rows.T, strict=True))})

    def _summary(self) -> Summary:
        counts = [len(lines) for lines in self.lines]
        span = f"As {self.parameter} goes from {self.values[0]:g} to {self.values[-1]:g}"
        places = some_of([f"{value:.4g}" for value in self.changes], 6)
        answer = (
            f"{span}, the number of lines changes at {places}."
            if places
            else f"{span}, every value has {counted(counts[0], 'line')}."
        )
        stretches = [list(group) for _, group in itertools.groupby(range(len(counts)), counts.__getitem__)]
        table = {
            "from": [self.values[stretch[0]] for stretch in stretches],
            "to": [self.values[stretch[-1]] for stretch in stretches],
            "lines": [counts[stretch[0]] for stretch in stretches],
        }
        return Summary(answer, f"Lines of {self.activation}", {}, table, self.notes)


@shows_progress("scanning")
@warns_of_doubts
def scan_lines(
    act: ActivationLike, data: DataLike, parameter: str | sp.Symbol, span: Any, *, n_values: int = 61, **settings: Any
) -> LineScan:
    """Predict the lines for many values of a parameter in the activation, or in the target of a ``Population``.

    ``span`` is (low, high). The values are evenly spaced, and include those at which the multiplicity changes. Two
    changes within one step can be missed. ``settings`` are ``optimizer``, ``loss``, ``bias``, ``output_bias``,
    ``target`` and ``sample_weight`` of ``predict_orientations``.

    >>> scan_lines("x - a*tanh(x)", "sample:fig5", "a", (0, 2), n_values=4).changes
    array([1.])
    """
    check_count("n_values", n_values, least=2, most=10_000)
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise SettingError(f"A scan does not take `{unknown[0]}`. It takes {', '.join(_SETTINGS)}.")
    data = as_population(data) or data
    formula, (low, high) = Formula(act, [parameter]), as_box(span, "span")[0]
    symbol = formula.symbols[str(parameter)]
    if not formula.expression.has(symbol) and not (
        isinstance(data, Population) and str(parameter) in free_parameters(data)
    ):
        raise SettingError(f"Neither the activation nor a `Population`'s target holds `{parameter}`. Check its name.")
    errors: list[CondensationError] = []
    doubts: dict[float, Sequence[str]] = {}
    coordinates: list[tuple[str, ...]] = []
    special = {float(value): value for value in _special_values(act, formula, symbol) if low <= value <= high}

    @functools.cache
    def lines_at(value: float) -> Array | None:
        values = {symbol: special.get(value, sp.Rational(Fraction(f"{value:.12g}")))}
        try:
            setup = read_setup(
                formula.at(values), with_values(data, values) if isinstance(data, Population) else data, **settings
            )
            coordinates.append(setup.coordinates)
            prediction = predict(setup, np.random.default_rng(0), with_race=False)
        except (ActivationError, TheoryError) as error:
            errors.append(error)
            return None
        doubts[value] = doubts_among(prediction.notes)
        return prediction.lines

    values = sorted({*np.linspace(low, high, n_values).tolist(), *special})
    found = [lines_at(values[k]) for k in progress(len(values), "scanning", "value")]
    if not coordinates:
        raise errors[0]
    notes = [Doubt(f"{counted(len(errors), 'value')} had no prediction. {errors[0]}")] if errors else []
    notes += _gathered(str(parameter), doubts)
    changes = _changes(values, lambda value: -1 if (lines := lines_at(value)) is None else len(lines))
    none = np.zeros((0, len(coordinates[0])))
    lines = tuple(none if one is None else one for one in found)
    return LineScan(formula.name, str(parameter), coordinates[0], np.array(values), lines, changes, tuple(notes))


def _gathered(parameter: str, doubts: Mapping[float, Sequence[str]]) -> list[Doubt]:
    """Give each kind of doubt once, whatever numbers it holds, with the values at which it arose."""
    kinds = defaultdict(list)
    for value, texts in doubts.items():
        for text in texts:
            kinds[re.sub(r"[-+\d.e%]*\d", "", text)].append((f"{value:.4g}", text))
    return [
        Doubt(f"At {parameter} = {some_of([value for value, _ in kind], 3)}: {kind[0][1]}") for kind in kinds.values()
    ]


def _special_values(act: ActivationLike, formula: Formula, symbol: sp.Symbol) -> list[sp.Expr]:
    """Return those at which the leading term changes, if they can be worked out."""
    if not formula.expression.has(symbol):
        return []
    try:
        conditions = [case.condition for case in leading_cases(act, parameters=[str(symbol)])]
    except ActivationError:
        return []
    return [one.rhs for one in conditions if isinstance(one, sp.Eq) and one.lhs.is_Symbol]


def _changes(values: list[float], count_at: Any) -> Array:
    """Narrow down each step whose ends differ. Where one end stays put, the change is at that very value."""
    changes = []
    for first, last in itertools.pairwise(values):
        low, high = first, last
        if count_at(low) != count_at(high):
            for _ in range(_HALVINGS):
                middle = (low + high) / 2
                low, high = (middle, high) if count_at(middle) == count_at(low) else (low, middle)
            changes.append(first if low == first else last if high == last else (low + high) / 2)
    return np.unique(changes)
