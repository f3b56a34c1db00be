"""Read the text of a cell as a number, under either decimal mark."""

import math
import re
from collections.abc import Sequence

import numpy as np

from condensation.core import Array

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "?", "-"))
_SIGNS = str.maketrans(dict.fromkeys("−–‐‑﹣－", "-") | dict.fromkeys("\u00a0\u202f\u2009'’", " "))
_PLAIN = re.compile(r"[0-9eE+\-.\n]*")
_TYPED = re.compile(r"-?[0-9]\.[0-9]{17}e[+-][0-9]{2,3}")  # a workbook's own numbers, as we spell them
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(\D.*)?|\d{1,2}:\d\d.*")
_WHOLE, _EXPONENT = r"(?:[0-9]+|[1-9][0-9]{0,2}(?:[%s ][0-9]{3})+)", r"(?:[eEdD][+-]?[0-9]+)?"
_NUMBERS = {
    mark: re.compile(rf"[+-]?(?:{_WHOLE % other}(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}")
    for mark, other in (".,", ",.")
}


def number(cell: str, mark: str) -> float:
    """Return NaN for anything but a finite number. Thousands may be grouped by the other mark or by spaces."""
    text, mark = cell.translate(_SIGNS), "." if _TYPED.fullmatch(cell) else mark
    if not _NUMBERS[mark].fullmatch(text):
        return math.nan
    value = float(re.sub(f"[^0-9e+\\-{mark}]", "", text.lower().replace("d", "e")).replace(mark, "."))
    return value if math.isfinite(value) else math.nan


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.translate(_SIGNS)) for pattern in _NUMBERS.values())


def numbers(cells: Sequence[str], mark: str) -> Array:
    plain = "\n".join(cells)
    if _PLAIN.fullmatch(plain) and (mark == "." or "." not in plain):
        try:
            values = np.array(list(map(float, cells)))
            return np.where(np.isfinite(values), values, np.nan)
        except ValueError:
            pass
    return np.array([number(cell, mark) for cell in cells])


def evidence(cells: Sequence[str]) -> tuple[set[str], int | None]:
    """Return the decimal marks that some cell can only be read with, and a row that can be read with both."""
    marks, unsure = set(), None
    no_commas = "," not in "".join(cells)
    for row, cell in enumerate(cells):
        if ("," in cell or "." in cell) and not _TYPED.fullmatch(cell):
            fits = [mark for mark in ".," if not math.isnan(number(cell, mark))]
            marks |= set(fits) if len(fits) == 1 else set()
            unsure = row if len(fits) == 2 and unsure is None else unsure
            if no_commas and "." in marks:
                break
    return marks, unsure


def describe(cell: str) -> str:
    if cell.lower() in MISSING:
        return "an empty cell" if not cell else f"the missing value {cell!r}"
    return f"the {'date or time' if _DATE.fullmatch(cell) else 'text'} {cell[:40]!r}"
