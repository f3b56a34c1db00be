"""Read one sheet of an xlsx workbook. Its numbers stay numbers."""

import contextlib
import re
import zipfile
from typing import IO, Any

import numpy as np

from condensation.analysis.data._cells import Cells, UncalculatedFormula
from condensation.analysis.data._layout import SAMPLE, Rows, lay_out, usual_width
from condensation.analysis.data._table import Column, Table, option
from condensation.core import DataError, Progress

_Sheet = dict[int, list[Any]]  # the rows that are not empty, by their number


def read_workbook(source: str, file: IO[bytes], header: bool | None, sheet: str | int | None) -> Table:
    sheets = _sheets(source, file, sheet)
    samples = {title: _sample(rows) for title, rows in sheets.items()}
    tables = [title for title, sample in samples.items() if usual_width(sample) > 1 and len(sample) > 1]
    if not tables:
        raise DataError(
            f"{source} has no rows of numbers in {', '.join(map(repr, sheets))}. Give one row for each sample, with a "
            "column for each input and one for the target."
        )
    if len(tables) > 1:
        raise DataError(f"{source} has {len(tables)} sheets of numbers. Choose {option('sheet')} from {tables}.")
    source = f"{source}, sheet {tables[0]!r}"
    layout = lay_out(source, samples[tables[0]], header)
    body = {line: cells for line, cells in sheets[tables[0]].items() if line >= layout.body[0][0]}
    lines, width = list(body), len(layout.names)
    columns = [[cells[k] if k < len(cells) else None for cells in body.values()] for k in range(width)]
    used = layout.used([any(map(_text, cells)) for cells in columns])
    names = [layout.names[k] for k in used]
    return Table(
        source, names, [_column(columns[k]) for k in used], layout.notes, lambda row: (f"line {lines[row]}", [])
    )


def _column(cells: list[Any]) -> Column:
    is_numeric = set(map(type, cells)) <= {int, float}
    return np.array(cells, dtype=float) if is_numeric else Cells(np.array(cells, dtype=object))


def _sheets(source: str, file: IO[bytes], wanted: str | int | None) -> dict[str, _Sheet]:
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        pages = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
        has_formulas = any(re.search(rb"[<:]f[ >/]", page) for page in pages)
        # A program that cannot calculate asks the spreadsheet to do so on opening.
        is_uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))
    with contextlib.closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        titles = [page.title for page in book.worksheets]
        chosen = [title for title in titles if wanted is None or title.casefold() == str(wanted).casefold()]
        chosen = chosen or [title for k, title in enumerate(titles) if str(k) == str(wanted)]
        if not chosen:
            raise DataError(f"{source} has no sheet {wanted!r}. Choose {option('sheet')} from {titles}.")
        sheets = {title: _values(book[title]) for title in chosen}
    if has_formulas:
        with contextlib.closing(openpyxl.load_workbook(file, read_only=True)) as book:
            for title, rows in sheets.items():
                _mark_formulas(rows, book[title], is_uncalculated)
    return {title: {k: cells for k, cells in rows.items() if any(map(_text, cells))} for title, rows in sheets.items()}


def _values(page: Any) -> _Sheet:
    """Return every row. A formula that gave empty text is "", and one without a value is ``None``."""
    rows = {}
    page.reset_dimensions()
    with Progress("reading", "row") as work:
        for line, cells in enumerate(page.iter_rows(), start=1):
            rows[line] = ["" if cell.value is None and cell.data_type == "str" else cell.value for cell in cells]
            work.count = line
    return rows


def _mark_formulas(rows: _Sheet, page: Any, is_uncalculated: bool) -> None:
    """Put each formula that has no value in its cell. XlsxWriter stores 0 for all of those in a column."""
    page.reset_dimensions()
    formulas = [
        (line, k, UncalculatedFormula(getattr(cell.value, "text", cell.value)))
        for line, cells in enumerate(page.iter_rows(), start=1)
        for k, cell in enumerate(cells)
        if cell.data_type == "f"
    ]
    with_values = {k for line, k, _ in formulas if rows[line][k]}
    for line, k, formula in formulas:
        if rows[line][k] is None or (is_uncalculated and k not in with_values):
            rows[line][k] = formula


def _sample(rows: _Sheet) -> Rows:
    """Spell out the first rows, only to find the layout. A formula stands for a number there."""
    width = max(map(len, rows.values()), default=0)
    sample = []
    for line in list(rows)[:SAMPLE]:
        texts = ["0.5" if isinstance(cell, UncalculatedFormula) else _text(cell) for cell in rows[line]]
        sample.append((line, texts + [""] * (width - len(texts))))
    return sample


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()
