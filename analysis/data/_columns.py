"""Turn the chosen columns of a table into numbers: as they are, as classes, or one-hot."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.data._cells import AMOUNT, MISSING, NO_LABEL, Cells, UncalculatedFormula, is_date
from condensation.analysis.data._table import Column
from condensation.core import BLOCK, Doubt, Mask

MOST_ENCODED = 100 * BLOCK  # rows × classes
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_TRUTHS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True, eq=False)
class ColumnReading:
    """What one column holds, row by row."""

    column: Column
    numbers: NDArray[Any]  # not finite where the cell is no number
    is_gap: Mask
    is_text: Mask  # neither a number nor a gap
    were_truths: bool = False

    def cell(self, row: int) -> str:
        value = self.column.values[self.column.which[row]] if isinstance(self.column, Cells) else self.column[row]
        return value if isinstance(value, str) else str(value)

    @property
    def kind(self) -> str:
        """Tell "numbers", "formulas", "dates", "amounts", "text", or "typos" for numbers with some text among them."""
        if not self.is_text.any():
            return "numbers"
        if not isinstance(self.column, Cells):
            return "typos"
        if any(isinstance(text, UncalculatedFormula) for text in self.column.texts):
            return "formulas"
        if AMOUNT.fullmatch(self.cell(int(self.is_text.argmax()))):
            return "amounts"
        if is_date(self.cell(int(self.is_text.argmax()))) and 2 * self.is_text.sum() >= (~self.is_gap).sum():
            return "dates"
        return "typos" if 2 * self.is_text.sum() < (~self.is_gap).sum() else "text"

    def classes(self) -> tuple[NDArray[Any], Mask]:
        """Return each row's class, as text if any is text, and which rows have none."""
        if not isinstance(self.column, Cells) or not (self.is_text.any() or self.were_truths or self.alike_numbers()):
            return self.numbers, ~np.isfinite(self.numbers)
        names = [class_name(value) for value in self.column.values]
        has_none = np.array([name.lower() in ({""} if self.column.is_category else NO_LABEL) for name in names])
        has_none = has_none[self.column.which] if self.is_text.any() or self.were_truths else self.is_gap
        return np.array(names)[self.column.which], has_none

    def alike_numbers(self) -> list[str]:
        """Return the spellings of one number that must be different codes, as the versions 1.1 and 1.10 are."""
        if not isinstance(self.column, Cells) or self.is_text.any():
            return []
        first_rows = np.unique(self.column.which, return_index=True)[1]
        spellings: dict[float, list[str]] = defaultdict(list)
        for value, number in zip(self.column.values, self.numbers[first_rows].tolist(), strict=True):
            if isinstance(value, str) and number % 1 > 0 and value not in spellings[number]:  # but 1.0 is just 1
                spellings[number].append(value)
        return next((own for own in spellings.values() if len(own) > 1), [])

    def doubts(self, name: str) -> list[str]:
        """Say which classes may have been meant as one."""
        alike: dict[str, set[str]] = defaultdict(set)
        texts = self.column.texts if isinstance(self.column, Cells) else []
        for text in map(class_name, texts):
            if text.lower() not in MISSING:
                alike[unicodedata.normalize("NFKC", text).casefold().rstrip(".")].add(text)
        pair = self.alike_numbers() or next((sorted(own) for own in alike.values() if len(own) > 1), [])
        if not pair:
            return []
        return [
            Doubt(f"In {name!r}, {pair[0]!r} and {pair[1]!r} count as different. If they are one, spell them alike.")
        ]


def read_column(column: Column, mark: str = ".") -> ColumnReading:
    if not isinstance(column, Cells):
        if column.dtype.kind != "f" or np.isfinite(column).all():
            nowhere = np.broadcast_to(False, len(column))
            return ColumnReading(column, column, nowhere, nowhere)
        return ColumnReading(column, column, np.isnan(column), np.isinf(column))
    words = [str(value).lower() for value in column.values]
    is_gap = np.array([word in MISSING for word in words])
    filled = set(words) - MISSING
    are_truths = bool(filled) and filled <= _TRUTHS.keys()
    values = np.array([_TRUTHS.get(word, np.nan) for word in words]) if are_truths else column.numbers(mark)
    rows = column.which
    return ColumnReading(column, values[rows], is_gap[rows], (np.isnan(values) & ~is_gap)[rows], are_truths)


def class_name(value: Any) -> str:
    """Texts that print alike are one class, whatever their spaces and however their accents are stored."""
    if not isinstance(value, str):
        return str(value).removesuffix(".0")
    return " ".join(unicodedata.normalize("NFC", value).translate(_INVISIBLE).split())


def one_hot_columns(name: str, classes: NDArray[Any]) -> dict[str, Mask]:
    """Return a column for each class, which is true in its rows."""
    levels, which = np.unique(classes, return_inverse=True)
    return {f"{name}={class_name(level)}": which == k for k, level in enumerate(levels.tolist())}
