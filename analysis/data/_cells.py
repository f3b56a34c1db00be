"""Read the text of a cell as a number, under either decimal mark."""

import functools
import math
import numbers
import re
import sys
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from condensation.core import Array, Indices

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "?", "-"))
NO_LABEL = MISSING - {"none", "-"}  # since those two may name a class

AMOUNT = re.compile(r"-?[$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%$€£]")

_SIGNS = str.maketrans(dict.fromkeys("−–‐‑﹣－", "-") | dict.fromkeys("\u00a0\u202f\u2009'’", " "))
_DATE = re.compile(r"\d{1,4}([-/.])(\d{1,2}|[A-Za-z]{3})\1\d{1,4}(\D.*)?|\d{4}-\d\d|(\d+ days )?\d{1,2}:\d\d.*")
_WHOLE = r"(?:[0-9]+|[1-9][0-9]{0,2}(?:[%s ][0-9]{3})+)"  # with or without a separator of thousands
_EXPONENT = r"(?:[eEdD][+-]?[0-9]+)?"
_NUMBERS = {
    mark: re.compile(rf"[+-]?(?:{_WHOLE % other}(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}")
    for mark, other in (".,", ",.")
}


class UncalculatedFormula(str):
    """A formula of a workbook that was saved without its value."""


def _with_plain_signs(cell: str) -> str:
    return cell if cell.isascii() and "'" not in cell else cell.translate(_SIGNS)


def number(cell: str, mark: str) -> float:
    """Return NaN for anything but a finite number. Thousands may be grouped by the other mark or by spaces."""
    text = _with_plain_signs(cell)
    if not _NUMBERS[mark].fullmatch(text):
        return math.nan
    ungrouped = text.replace(" ", "").replace("." if mark == "," else ",", "")
    value = float(ungrouped.replace(mark, ".").lower().replace("d", "e"))  # Fortran writes 1d5
    return value if math.isfinite(value) else math.nan


@functools.lru_cache(maxsize=2**15)  # the search for the layout asks about each cell of its sample many times
def is_number(cell: str) -> bool:
    text = _with_plain_signs(cell)
    return bool(_NUMBERS["."].fullmatch(text) or _NUMBERS[","].fullmatch(text))


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def evidence(cells: Iterable[str]) -> tuple[set[str], str | None]:
    """Return the decimal marks that some cell can only be read with, and a cell that can be read with both."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    has_commas = "," in "".join(marked)
    marks: set[str] = set()
    unsure = None
    for cell in marked:
        fits = [mark for mark in ".," if not math.isnan(number(cell, mark))]
        if len(fits) == 1:
            marks.update(fits)
        elif fits and unsure is None:
            unsure = cell
        if "." in marks and not has_commas:
            break
    return marks, unsure


def likely_mark(shown: set[str], delimiter: str | None) -> str:
    """Return the decimal mark with which a file is first read, from those that its sample has shown."""
    return "," if shown == {","} and delimiter != "," else "."


def describe(cell: str) -> str:
    if isinstance(cell, UncalculatedFormula):
        return f"the formula {cell[:40]!r}, which was never calculated"
    if cell.lower() in MISSING:
        return f"the missing value {cell!r}" if cell else "an empty cell"
    return f"the {'date or time' if is_date(cell) else 'text'} {cell[:40]!r}"


class Cells:
    """A column that is not plain numbers, held as its distinct values. Nothing is done until it is used.

    A value is a float if it was stored as a number, and otherwise text, which is empty for a gap.
    """

    def __init__(self, column: Any) -> None:
        self._column = column
        self.is_category = str(column.dtype) == "category"

    def __len__(self) -> int:
        return len(self._column)

    @functools.cached_property
    def _distinct(self) -> tuple[Indices, list[float | str]]:
        import pandas as pd

        column = self._column
        may_hold_lists = column.dtype == object or re.match(r"(large_)?list|fixed_size|struct|map", str(column.dtype))
        if may_hold_lists:  # which cannot be compared
            column = np.array([_typed(cell) for cell in column], dtype=object)
        which, values = pd.factorize(column, use_na_sentinel=False)
        return np.asarray(which), ["" if pd.isna(value) else _typed(value) for value in values]

    @property
    def which(self) -> Indices:
        """The index into ``values`` of each row."""
        return self._distinct[0]

    @property
    def values(self) -> list[float | str]:
        return self._distinct[1]

    @property
    def texts(self) -> list[str]:
        return [value for value in self.values if isinstance(value, str)]

    @property
    def last(self) -> str:
        return str(getattr(self._column, "array", self._column)[-1]).strip()

    def numbers(self, mark: str) -> Array:
        """Return each distinct value as a number, or NaN."""
        return np.array([number(value, mark) if isinstance(value, str) else value for value in self.values])


def _typed(cell: Any) -> float | str:
    if isinstance(cell, UncalculatedFormula):
        return cell
    if isinstance(cell, numbers.Real | Decimal) and not isinstance(cell, bool):
        size: Any = abs(cell)  # a huge int cannot be made a float
        is_finite = size == size and size <= sys.float_info.max
        return float(cell) if is_finite else str(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    return "" if cell is None else str(cell).strip()
