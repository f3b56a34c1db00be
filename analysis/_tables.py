"""Read a CSV file into named columns."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from condensation.analysis._checks import Array
from condensation.multiplicity._errors import DataError


@dataclass(frozen=True)
class Table:
    """The cells of a file, as text, with the line that each row stands on."""

    path: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]

    def numbers(self, column: int) -> Array:
        values = np.array([_number(row[column]) for row in self.rows])
        for bad in np.flatnonzero(~np.isfinite(values))[:1]:
            cell = self.rows[bad][column]
            raise DataError(
                f"{self.path}, line {self.lines[bad]}, column {self.names[column]!r}: expected a number, found "
                f"{repr(cell) if cell else 'an empty cell'}. Correct the cell, or remove its row or column."
            )
        return values

    def labels(self, column: int) -> Array:
        cells = [row[column] for row in self.rows]
        return self.numbers(column) if all(math.isfinite(_number(c)) or not c for c in cells) else np.array(cells)


def _number(cell: str) -> float:
    try:
        return float(cell.replace("−", "-"))
    except ValueError:
        return math.nan


def read_table(path: Path) -> Table:
    """Read comma-separated text. The first row is a header unless it holds a number."""
    try:
        reader = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")), skipinitialspace=True)
        found = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path, or try sample:fig5.") from error
    except (UnicodeError, csv.Error) as error:
        raise DataError(f"{path} is not UTF-8 CSV text. Save it as such.") from error
    names = found[0][1] if found else []
    if any(math.isfinite(_number(cell)) for cell in names):
        names = [str(k) for k in range(len(names))]
    else:
        found = found[1:]
    if not found:
        raise DataError(f"{path} has no rows of data. Give one row for each sample.")
    for line, row in found:
        if len(row) != len(names):
            raise DataError(f"{path}, line {line}: {len(row)} cells, not {len(names)}. Make all rows one length.")
    return Table(path, names, [row for _, row in found], [line for line, _ in found])
