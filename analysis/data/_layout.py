"""Find the table in the first rows of a file: past any title, with or without a header."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from condensation.analysis.data._cells import AMOUNT, MISSING, is_number, number
from condensation.analysis.data._table import option
from condensation.core import DataError

Rows: TypeAlias = Sequence[tuple[int, list[str]]]  # each with its line of the file

_UNIT = (
    r"(?:[nµμumckMG]?(?:m|g|s|Hz|N|Pa|J|W|V|A|K|L|mol|eV)|°[CF]?|%|min|h|deg|rad|bar|rpm|ppm|dB|[$€£])(?:\^?-?\d|[²³])?"
)
_UNITS = re.compile(r"\(.*\)|\[.*\]|[-=_:]*")
_BARE_UNITS = re.compile(rf"{_UNITS.pattern}|(?:1/)?{_UNIT}(?:[/·*]{_UNIT})*")
_GAP = re.compile(r"#\S+[!?]|[<>] ?[\d.,]+|[+-]?inf\w*|n\.[ad]\.|" + AMOUNT.pattern)
_YEARS, _YEARS_APART = range(1800, 2101), 25
_ENOUGH_ROWS = 5  # to show the range of a column
SAMPLE = 200  # rows from which the layout is judged
_FEW_COLUMNS = 2  # with no more than these, a single cell is half of a row


def usual_width(rows: Rows) -> int:
    """Return the commonest length of the rows that hold a number; of two as common, the greater."""
    counts = Counter(len(cells) for _, cells in rows if any(map(is_number, cells)))
    if not counts and _holds_only_categories(rows):
        return len(rows[0][1])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _holds_only_categories(rows: Rows) -> bool:
    """Tell a table without any number from prose: its rows have one length, and its values come again."""
    if len(rows) < 3 or {len(cells) for _, cells in rows} != {max(len(rows[0][1]), 2)}:
        return False
    return any(len(set(column)) < len(column) for column in zip(*(cells for _, cells in rows), strict=True))


@dataclass(frozen=True)
class Layout:
    """Where a table stands in its file."""

    names: list[str]
    body: Rows  # the rows of the sample that are data
    has_header: bool  # among the rows, and not in a comment
    notes: list[str]

    def used(self, is_filled: Sequence[bool]) -> list[int]:
        """Return the positions of the columns that have a header or a cell."""
        return [k for k, name in enumerate(self.names) if is_filled[k] or (name and self.has_header)]


def lay_out(source: str, rows: Rows, header: bool | None, comments: Rows = (), *, quoted: bool = False) -> Layout:
    """Judge a sample. ``comments`` may hold the header. ``quoted`` says that the rows begin with a quote."""
    width = usual_width(rows)
    if not width:
        raise DataError(f"{source} has no rows of numbers. Give one row for each sample, or set {option('delimiter')}.")
    top, start = _top(source, _Sample(rows, width), header)
    body, notes = rows[start:], []
    if not body:
        raise DataError(f"{source} has a header, but no rows of data. Give one row for each sample.")
    if skipped := [line for line, _ in rows[: start if top is None else top]]:
        lines = f"lines {skipped[0]} to {skipped[-1]}" if len(skipped) > 1 else f"line {skipped[0]}"
        notes.append(f"What stands above the table was left out: {lines}.")
    if top is not None and start > top + 1:
        notes.append(f"Line {rows[top + 1][0]} holds units or a rule, and was left out.")
    numbered = [str(k) for k in range(width)]
    names = None if top is None else rows[top][1]
    if names == numbered:
        notes.append(f"Line {rows[start - 1][0]} counts from 0, so it was taken for the header that pandas writes.")
    if names is None and header is not False:
        above = [(line, cells) for line, cells in comments if line < body[0][0]]
        fitting = [(line, cells) for line, cells in above if len(cells) == width and not any(map(is_number, cells))]
        if fitting:
            line, names = max(fitting, key=lambda row: row[0])
            if line < max(above)[0] or _may_be_prose(names):
                notes.append(f"The names of the columns were taken from the comment in line {line}.")
    if names is None:
        names = numbered
        notes.append("There is no header, so the columns are numbered from 0.")
    elif len(names) == width - 1 and any(cells[-1] for _, cells in body):
        first = [cells[0] for _, cells in body]
        may_be_row_names = quoted or header or not any(map(is_number, first))
        if len(set(first)) < len(first) or not may_be_row_names:
            raise DataError(
                f"{source}, line {body[0][0]}, column {width}: {width} cells under {len(names)} names. Quote numbers "
                f"that hold a comma. If the first column holds row names, set {option('header=True')}; if the line "
                "above is a title, `header=False`."
            )
        names = ["", *names]  # R gives its row names no header cell
    return Layout(names + [""] * (width - len(names)), body, top is not None, notes)


def _may_be_prose(names: list[str]) -> bool:
    """Tell names that are mostly plain words, as those of a sentence are, from ones such as x, x1 or speed_ms."""
    return 2 * sum(len(name) > 1 and name.isalpha() for name in names) > len(names)


def too_long(source: str, line: int, cells: int, width: int) -> DataError:
    return DataError(
        f"{source}, line {line}, column {width + 1}: {cells} cells, not {width}. Make all rows one length, quote "
        f"numbers that hold a comma, or set {option('delimiter')}."
    )


def _is_gap(cell: str) -> bool:
    """Tell a cell of data that cannot be read as a number: a missing value, an error, a limit, or an amount."""
    return cell.lower() in MISSING or bool(_GAP.fullmatch(cell.lower()))


class _Sample:
    """The first rows of a file, beside the width of its table. A method's ``row`` is an index into them."""

    def __init__(self, rows: Rows, width: int) -> None:
        self.rows = rows
        self.width = width
        self.cells = [(cells + [""] * width)[:width] for _, cells in rows]
        self.n_numbers = [sum(map(is_number, cells)) for cells in self.cells]
        typical = [cells for row, cells in enumerate(self.cells) if self.n_numbers[row] and self.length(row) == width]
        self.has_numbers = bool(typical)

        def columns_that_mostly(holds: Callable[[str], bool]) -> list[int]:
            return [k for k in range(width) if 2 * sum(holds(cells[k]) for cells in typical) >= len(typical)]

        self.numeric = columns_that_mostly(is_number) if typical else []
        self.filled = columns_that_mostly(bool) or [0]

    def length(self, row: int) -> int:
        """Return how many cells the row has in the file."""
        return len(self.rows[row][1])

    def begins_with_categories(self) -> bool:
        """Tell whether the words of the first row are data, since most of them stand below it too."""
        first = self.cells[0]
        worded = [k for k in range(self.width) if k not in self.numeric]
        has_names = not all(is_number(first[k]) or _is_gap(first[k]) for k in self.numeric)
        if has_names and len(worded) <= _FEW_COLUMNS:
            return False
        others = [cells for cells in self.cells if cells != first]
        repeated = [k for k in worded if first[k] and any(cells[k] == first[k] for cells in others)]
        return 2 * len(repeated) > len(worded)

    def first_of_numbers(self) -> int:
        """Return the first row that is plainly data, or else the first that holds a number."""
        for row, cells in enumerate(self.cells):
            others = [cells[k] for k in self.numeric if not is_number(cells[k])]
            if 2 * len(others) < len(self.numeric) and all(cell.lower() in MISSING for cell in others):
                return row
        return next(row for row, count in enumerate(self.n_numbers) if count)

    def spans_table(self, row: int) -> bool:
        """Tell whether a row fills all columns but one, or all but those of an index. A title does not."""
        if any(self.rows[row][1][self.width :]):
            return False
        named = [bool(self.cells[row][k]) for k in self.filled]
        follows_index = not named[0] and named == sorted(named)
        if follows_index and sum(named) >= (1 if len(named) <= _FEW_COLUMNS else 2):
            return True
        least = 2 if named[0] else 1  # a first cell alone is a title
        return sum(map(bool, self.cells[row])) >= max(len(self.filled) - 1, least)

    def is_unit(self, row: int, cell: str) -> bool:
        """Units without brackets count only right under a row that names the same columns."""
        follows_row = row > 0 and self.rows[row][0] == self.rows[row - 1][0] + 1
        follows_names = follows_row and all(self.cells[row - 1][k] for k in self.numeric)
        return bool((_BARE_UNITS if follows_names else _UNITS).fullmatch(cell))

    def names_above(self, first: int) -> int | None:
        """Return the last row of words alone that names the columns, of those above the row ``first``."""
        without_numbers = [row for row in range(first) if not self.n_numbers[row]]
        worded = [row for row in without_numbers if any(cell.lower() not in MISSING for cell in self.cells[row])]
        candidates = [row for row in worded if self.spans_table(row)]
        # Under a header, a row of words may be units, or data whose numbers are all missing.
        for row in reversed(candidates[1:]):
            cells = [self.cells[row][k] for k in self.numeric]
            if not all(self.is_unit(row, cell) or _is_gap(cell) for cell in cells):
                return row
        return candidates[0] if candidates else None

    def end_of_title(self, first: int) -> int:
        """Return the first row with a number that looks like a part of the table, which is ``first`` at the latest."""
        for row, count in enumerate(self.n_numbers[:first]):
            if count and (self.spans_table(row) or self.length(row) in (self.width, count)):
                return row
        return first


def _top(source: str, sample: _Sample, header: bool | None) -> tuple[int | None, int]:
    """Return the index of the header, if there is one, and that of the first row of data."""
    if header is None and sample.begins_with_categories():
        return None, 0
    if not sample.has_numbers:
        return (None, 0) if header is False else (0, 1)
    first = sample.first_of_numbers()
    names = None if header is False else sample.names_above(first)
    has_all_names = names is not None and sample.length(names) == sample.width
    may_follow_header_with_numbers = first > 0 and sample.n_numbers[first - 1] > 0 and sample.spans_table(first - 1)
    if header and may_follow_header_with_numbers and not has_all_names:
        return first - 1, first
    if names is not None:
        below = names + 1
        has_units = below < first and all(sample.is_unit(below, cell) for cell in sample.cells[below])
        return names, below + 1 if has_units else below
    # No row of words alone names the columns. What follows the title is data, or a header with numbers in it.
    start = sample.end_of_title(first)
    if header is None:
        line = sample.rows[start][0]
        header = _is_numbered_header(source, line, sample.cells[start], sample.cells[start + 1 :], sample.numeric)
    return (start, start + 1) if header else (None, start)


def _value(cell: str) -> float:
    """Read a cell under either decimal mark, since the file's own is not known yet."""
    return number(cell.replace(",", "."), ".")


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdigit()


def _is_axis(rows: list[list[str]]) -> bool:
    """Tell whether the first column rises from its first row on, as a time does."""
    return all(_value(earlier[0]) < _value(later[0]) for earlier, later in itertools.pairwise(rows))


def _stands_apart(cells: list[str], below: list[list[str]], numeric: list[int]) -> bool:
    """Tell a first row of numbers that are of another kind than those below it."""
    values = np.array([[_value(row[k]) for k in numeric] for row in (cells, *below)])
    first, others = values[0], values[1:]
    if min(values.shape) < 2 or np.isnan(first).any() or np.isnan(others).all(axis=0).any():
        return False

    are_years = np.isin(values, _YEARS).all(axis=1) & (np.ptp(values, axis=1) <= _YEARS_APART * len(numeric))
    if are_years[0] and not are_years[1:].any():
        return True
    # Whole numbers that rise along the row may be a scale, as the wavelengths of a spectrum are.
    is_scale = len(numeric) > 2 and all(cells[k].isdecimal() for k in numeric) and (np.diff(first) > 0).all()
    if is_scale and not any(_is_whole(row[k]) for row in below for k in numeric):
        return True
    # Each lies outside its column's range by more than the width of that. Alone, this could be an outlier.
    low, high = np.nanmin(others, axis=0), np.nanmax(others, axis=0)
    is_far = len(below) >= _ENOUGH_ROWS and ((first > 2 * high - low) | (first < 2 * low - high)).all()
    has_column_of_words = len(numeric) < len(cells)
    return bool(is_far and (is_scale or has_column_of_words))


def _is_numbered_header(source: str, line: int, cells: list[str], below: list[list[str]], numeric: list[int]) -> bool:
    """Tell whether a first row that holds numbers is a header, and refuse to guess where it may be either."""
    numbers = [k for k, cell in enumerate(cells) if is_number(cell)]
    words = [k for k in numeric if not is_number(cells[k]) and cells[k].lower() not in MISSING]  # above numbers
    counts_from_zero = [cells[k] for k in numbers] == [str(k) for k in range(len(numbers))]
    is_over_fractions = any(not _is_whole(row[k]) for row in below for k in numbers if is_number(row[k]))

    # Pandas numbers the columns that have no name: 0,1,y, or ,0,1 with an index, or 0,1,2.
    if counts_from_zero and (words or not cells[0]):
        return True
    if counts_from_zero and is_over_fractions and len(numbers) > 2 and not _is_axis([cells, *below]):
        return True
    if words and len(words) >= len(numbers) and all(cells[k].isdigit() for k in numbers):  # as in age,2020,y
        return True

    may_be_from_pandas = counts_from_zero and len(numbers) == len(cells) and (is_over_fractions or len(cells) > 2)
    if words or may_be_from_pandas or _stands_apart(cells, below, numeric):
        raise DataError(
            f"{source}, line {line}, column {words[0] + 1 if words else 1}: the row {cells[:8]} may be a header or "
            f"data. Set {option('header=True')}, or `header=False`."
        )
    return False
