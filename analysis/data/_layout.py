"""Find the table in the first rows of a file: past any title, with or without a header."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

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
SAMPLE = 200  # rows from which the layout is judged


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


def _comes_again(sample: list[list[str]], columns: list[int]) -> bool:
    """Tell whether most cells of the first row in these columns are categories that stand below it too."""
    return 2 * sum(
        bool(sample[0][k]) and any(row[k] == sample[0][k] for row in sample if row != sample[0]) for k in columns
    ) > len(columns)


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
    top, start = _top(source, rows, width, header)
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
            if line < max(above)[0]:
                notes.append(f"The names of the columns were taken from the comment in line {line}.")
    if names is None:
        names = numbered
        notes.append("There is no header, so the columns are numbered from 0.")
    elif len(names) == width - 1 and any(cells[-1] for _, cells in body):
        first = [cells[0] for _, cells in body]
        if len(set(first)) < len(first) or not (quoted or header or not any(map(is_number, first))):
            raise DataError(
                f"{source}, line {body[0][0]}, column {width}: {width} cells under {len(names)} names. Quote numbers "
                f"that hold a comma. If the first column holds row names, set {option('header=True')}; if the line "
                "above is a title, `header=False`."
            )
        names = ["", *names]  # R gives its row names no header cell
    return Layout(names + [""] * (width - len(names)), body, top is not None, notes)


def too_long(source: str, line: int, cells: int, width: int) -> DataError:
    return DataError(
        f"{source}, line {line}, column {width + 1}: {cells} cells, not {width}. Make all rows one length, quote "
        f"numbers that hold a comma, or set {option('delimiter')}."
    )


def _is_gap(cell: str) -> bool:
    """Tell a cell of data that cannot be read as a number: a missing value, an error, a limit, or an amount."""
    return cell.lower() in MISSING or bool(_GAP.fullmatch(cell.lower()))


def _top(source: str, rows: Rows, width: int, header: bool | None) -> tuple[int | None, int]:
    """Return the index of the header, if there is one, and that of the first row of data."""
    sample = [(cells + [""] * width)[:width] for _, cells in rows]
    counts = [sum(map(is_number, cells)) for cells in sample]
    full = [cells for k, cells in enumerate(sample) if counts[k] and len(rows[k][1]) == width]
    numeric = [k for k in range(width) if 2 * sum(is_number(cells[k]) for cells in full) >= len(full)]
    filled = [k for k in range(width) if 2 * sum(bool(cells[k]) for cells in full) >= len(full)] or [0]

    worded_columns = [k for k in range(width) if k not in numeric or not full]
    has_no_names = all(is_number(cell) or _is_gap(cell) for k, cell in enumerate(sample[0]) if k not in worded_columns)
    if header is None and (has_no_names or len(worded_columns) > 2) and _comes_again(sample, worded_columns):
        return None, 0
    if not full:
        return (None, 0) if header is False else (0, 1)

    def is_data(cells: list[str]) -> bool:
        found = sum(is_number(cells[k]) for k in numeric)
        return 2 * found > len(numeric) and all(is_number(cells[k]) or cells[k].lower() in MISSING for k in numeric)

    def is_wide(k: int) -> bool:
        """Tell whether a row names all columns but one, or all but those of an index."""
        named = [bool(sample[k][column]) for column in filled]
        indexed = named == sorted(named) and sum(named) >= (1 if len(named) < 3 else 2)
        return not any(rows[k][1][width:]) and (
            (indexed and not named[0]) or sum(map(bool, sample[k])) >= max(len(filled) - 1, 1 + named[0])
        )

    def is_unit(k: int, cell: str) -> bool:
        """Units without brackets count only right under a row that names the same columns."""
        named = k > 0 and all(sample[k - 1][column] for column in numeric) and rows[k][0] == rows[k - 1][0] + 1
        return bool((_BARE_UNITS if named else _UNITS).fullmatch(cell))

    first = next((k for k, cells in enumerate(sample) if is_data(cells)), next(k for k, n in enumerate(counts) if n))
    worded = [k for k in range(first) if not counts[k] and any(cell.lower() not in MISSING for cell in sample[k])]
    wide = [k for k in worded if is_wide(k)]
    # Under a header, a row of words may be units, or data whose numbers are all missing.
    while len(wide) > 1 and all(is_unit(wide[-1], cell := sample[wide[-1]][k]) or _is_gap(cell) for k in numeric):
        wide.pop()
    if header and first and counts[first - 1] and is_wide(first - 1) and (not wide or len(rows[wide[-1]][1]) != width):
        return first - 1, first
    if header is not False and wide:
        start = wide[-1] + 1
        units = start < first and all(is_unit(start, cell) for cell in sample[start])
        return wide[-1], start + units
    # No row of words alone names the columns. What follows the title is data, or a header with numbers in it.
    start = next(
        (k for k in range(first) if counts[k] and (is_wide(k) or len(rows[k][1]) in (width, counts[k]))), first
    )
    if header is None:
        header = _is_numbered_header(source, rows[start][0], sample[start], sample[start + 1 :], numeric)
    return (start, start + 1) if header else (None, start)


def _is_axis(rows: list[list[str]]) -> bool:
    """Tell whether the first column rises from its first row on, as a time does."""
    values = [number(cells[0].replace(",", "."), ".") for cells in rows]
    return all(earlier < later for earlier, later in itertools.pairwise(values))


def _is_numbered_header(source: str, line: int, cells: list[str], below: list[list[str]], numeric: list[int]) -> bool:
    """Tell a first row such as 0,1,2,y, as pandas writes for unnamed columns, from data."""
    digits = [k for k, cell in enumerate(cells) if is_number(cell)]
    counting = [cells[k] for k in digits] == [str(k) for k in range(len(digits))]
    words = [k for k in numeric if not is_number(cells[k]) and cells[k].lower() not in MISSING]
    fractions = any(not row[k].lstrip("-").isdigit() for row in below for k in digits if is_number(row[k]))
    if counting and (words or not cells[0] or (fractions and len(digits) > 2 and not _is_axis([cells, *below]))):
        return True
    if words and len(words) >= len(digits) and all(cells[k].isdigit() for k in digits):
        return True
    # Years or wavelengths: rising whole numbers over nothing but fractions.
    rising = (
        len(cells) > 2
        and all(map(str.isdecimal, cells))
        and all(int(a[:9]) < int(b[:9]) for a, b in itertools.pairwise(cells))
    )
    apart = rising and bool(below) and not any(cell.lstrip("-").isdigit() for row in below for cell in row)
    if words or apart or (counting and (fractions or len(cells) > 2) and len(digits) == len(cells)):
        raise DataError(
            f"{source}, line {line}, column {words[0] + 1 if words else 1}: the row {cells[:8]} may be a header or "
            f"data. Set {option('header=True')}, or `header=False`."
        )
    return False
