"""Cut lines of text into cells, and find the delimiter that does so."""

import csv
import re
from collections.abc import Iterable, Iterator

from condensation.analysis.data._cells import is_number
from condensation.analysis.data._layout import usual_width
from condensation.core import DataError

_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " "}
_SPACED_PENALTY = 0.99  # breaks a tie, so that "1,5 100,5" is two numbers and not three


def rows_of(source: str, lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, each with its line of the file."""
    quotes = 0

    def prepared() -> Iterator[str]:
        nonlocal quotes
        for line in lines:
            quotes += line.count('"')
            yield line.replace("\t", " ").strip() if delimiter == " " else line

    reader = csv.reader(prepared(), delimiter=delimiter, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            if reader.line_num > start and quotes % 2:
                raise csv.Error("a quote is not closed")
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield start, stripped
            start, quotes = reader.line_num + 1, 0
    except csv.Error as error:
        raise DataError(f"{source}, line {start}: {error}. Correct the line.") from error


def named_delimiter(given: str) -> str:
    delimiter = _NAMES.get(given, given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise DataError(f"`delimiter` must be one character, 'tab' or 'space', not {given!r}.")
    return delimiter


def find_delimiter(lines: list[str]) -> str:
    """Choose the delimiter that gives rows of one length, with the most numbers in them.

    A tab, a semicolon or a bar wins whenever it works, since a comma beside them is a decimal mark.
    """
    lines = [line for line in lines if line.strip()]
    commas = {line.count(",") for line in lines}
    with_digits = sum(bool(re.search(r"\d", line)) for line in lines)
    scores = {}
    for delimiter in "\t;|, ":
        try:
            rows = list(rows_of("", lines, delimiter))
        except DataError:
            continue
        width = usual_width(rows)
        full = [row for _, row in rows if len(row) == width]
        cells = [cell for row in full for cell in row]
        # A header that only commas divide, into as many cells as the rows have, settles it for them.
        is_comma_table = len(commas) == 1 and min(commas) > 0 and delimiter not in lines[0]
        if width < 2 or (delimiter in "\t;|" and is_comma_table) or (delimiter == "\t" and _are_lined_up(cells)):
            continue
        if delimiter in "\t;|" and 2 * len(full) >= with_digits:
            return delimiter
        numeric_rows = sum(any(map(is_number, row)) for row in full)
        scores[delimiter] = (sum(map(is_number, cells)) / width) ** 2 / max(numeric_rows, 1)
        if any(" " in cell and is_number(cell) for cell in cells):
            scores[delimiter] *= _SPACED_PENALTY
    return max(scores, key=scores.__getitem__, default=",")


def _are_lined_up(cells: list[str]) -> bool:
    """Tell cells between tabs that only line up the columns: after each comma, or mixed with spaces."""
    return any(cell.endswith((",", ";")) or re.fullmatch(r"\S+\.\d+ +\S+\.\d+", cell) for cell in cells)
