"""Named columns from any source, and the choice of inputs and targets among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.data._cells import MISSING, describe, evidence, numbers
from condensation.core import EPS, DataError, counted, precision_of

Target: TypeAlias = str | int | Sequence[str | int] | None
Column: TypeAlias = list[str] | NDArray[Any]

_TRUTHS = ({"true"}, {"false"}, {"true", "false"})
_NO_LABEL = MISSING - {"none", "-"}  # which may name a class
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average|all):?", re.IGNORECASE)
_UNNAMED = re.compile(r"(Unnamed: 0(\.\d+)?|__index_level_\d+__)?")


def option(name: str) -> str:
    return f"`{name}` of `read_data` (--{name.replace('_', '-')})"


def names_a_target(array: str) -> bool:
    return array.lower().split("_")[0] == "y"


@dataclass(eq=False)
class Table:
    source: str
    names: list[str]
    columns: list[Column]  # text, or numbers with NaN for a missing one
    lines: Sequence[int] | None = None  # of the file, for each row
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None
    precision: float = EPS
    matrix: NDArray[Any] | None = None  # all the columns, if they came as one array
    groups: dict[str, list[int]] = field(default_factory=dict)  # the columns of each named array

    def row_name(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def place(self, row: int, column: int) -> str:
        return f"{self.source}, {self.row_name(row)}, column {self.names[column] or column + 1!r}"

    def find(self, wanted: object, setting: str) -> int:
        """Match a name exactly, then in any letter case, then as a position."""
        text = str(wanted).strip()
        matches = [k for k, name in enumerate(self.names) if name == text]
        matches = matches or [k for k, name in enumerate(self.names) if name.casefold() == text.casefold()]
        # A header that begins with # or % has lost that mark, like a commented one.
        matches = matches or [k for k, name in enumerate(self.names) if name and name == text.lstrip("#% ")]
        if not matches and re.fullmatch(r"-?[0-9]{1,9}", text) and -len(self.names) <= int(text) < len(self.names):
            return int(text) % len(self.names)
        if len(matches) != 1:
            problem = "Several columns are" if matches else "No column is"
            raise DataError(
                f"{problem} named {wanted!r}. Choose `{setting}` from {self.names[:30]}, or by position from 0."
            )
        return matches[0]

    def split(self, target: Target, columns: Target) -> tuple[list[int], list[int]]:
        """Return the positions of the input columns and of the target columns."""
        if not self.names or not len(self.columns[0]):
            raise DataError(f"{self.source} is empty. Give it rows and columns.")
        last = [*self.groups.values()][-1] if len(self.groups) > 1 else [len(self.names) - 1]
        outputs = last if target is None else self._positions(target, "target")
        candidates = [name for name in self.groups if names_a_target(name)]
        left_over = any(self.groups[name][0] not in outputs for name in candidates)
        if len(candidates) > 1 and left_over and (columns is None or (target is None and "y" not in candidates)):
            raise DataError(
                f"{self.source} holds several arrays that may be the target: {candidates}. Choose the `target`, and "
                f"the inputs with {option('columns')}."
            )
        if columns is not None:
            inputs = self._positions(columns, "columns")
            if both := set(inputs) & set(outputs):
                raise DataError(f"{self.names[min(both)]!r} is both an input and the target. Set `target`, or drop it.")
        else:
            inputs = [k for k in range(len(self.names)) if k not in outputs and not self._is_index(k)]
        if not inputs or not outputs:
            raise DataError(
                f"{self.source} needs an input column and a target column, but has only {self.names[:30]}. "
                f"If its columns were not told apart, set {option('delimiter')}."
            )
        for k, cells in enumerate(self.columns):
            if isinstance(cells, list) and k not in outputs and _TOTAL.fullmatch(cells[-1]):
                self.notes.append(f"The last row is labelled {cells[-1]!r}, and was read as a sample like the others.")
        return inputs, outputs

    def _positions(self, wanted: Any, setting: str) -> list[int]:
        if isinstance(wanted, str) or not np.iterable(wanted):
            wanted = [wanted]
        # A name may hold a comma. If it does not, commas part several names.
        names = [
            part
            for one in wanted
            for part in (one.split(",") if isinstance(one, str) and one not in self.names else [one])
        ]
        found = (self.groups.get(str(name).casefold()) or [self.find(name, setting)] for name in names)
        return list(dict.fromkeys(k for group in found for k in group))

    def _is_index(self, k: int) -> bool:
        if not all(_UNNAMED.fullmatch(name) for name in self.names[: k + 1]):
            return False
        cells = self.columns[k]
        values = numbers(cells, ".") if isinstance(cells, list) else cells
        if (np.nan_to_num(values) % 1).any() or (isinstance(cells, list) and "," in evidence(cells)[0]):
            raise DataError(
                f"{self.place(0, k)} has no name, like an index, but holds fractions. Choose the inputs with "
                f"{option('columns')}."
            )
        self.notes.append(f"Column {k + 1} has no name, so it was taken for a row index and left out.")
        return True

    def values(self, wanted: list[int], as_labels: list[int], decimal: str | None, drop: bool) -> list[NDArray[Any]]:
        """Return these columns as numbers or labels, without the incomplete rows if ``drop``."""
        marks, found = self._marks(wanted, decimal), []
        incomplete = np.zeros(len(self.columns[0]), dtype=bool)
        for k in wanted:
            cells = self.columns[k]
            if isinstance(cells, list) and k not in as_labels and {cell.lower() for cell in cells} - MISSING in _TRUTHS:
                cells = [{"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in cells]
                self.notes.append(f"True and false in column {self.names[k]!r} were read as 1 and 0.")
            values = numbers(cells, marks[k]) if isinstance(cells, list) else cells
            bad = np.flatnonzero(~np.isfinite(values))
            texts = [cells[row] if isinstance(cells, list) else str(cells[row]) for row in bad]
            absent = np.array([text.lower() in MISSING for text in texts], dtype=bool)
            if k in as_labels and isinstance(cells, list) and not absent.all():
                values, absent = np.array(cells), np.array([text.lower() in _NO_LABEL for text in texts], dtype=bool)
                bad, texts, absent = bad[absent], [cells[row] for row in bad[absent]], absent[absent]
            for i in np.flatnonzero(~absent)[:1]:
                raise DataError(
                    f"{self.place(bad[i], k)}: {describe(texts[i])} is not a number. Correct it, or choose the inputs "
                    f"with {option('columns')} and the `target`. For class labels, use loss='cross_entropy'."
                )
            if len(bad) and not drop:
                raise DataError(
                    f"{self.place(bad[0], k)}: found {describe(texts[0])}. Fill it, leave such rows out with "
                    f"{option('drop_incomplete')}, or choose other `columns`."
                )
            incomplete[bad] = True
            found.append(values)
        if incomplete.any():
            first = self.row_name(int(incomplete.argmax()))
            self.notes.append(f"Left out {counted(int(incomplete.sum()), 'incomplete row')}, first {first}.")
        return [values[~incomplete] for values in found] if incomplete.any() else found

    def _marks(self, wanted: list[int], decimal: str | None) -> dict[int, str]:
        """Choose each column's decimal mark: from its own cells, else from the others', else from the delimiter."""
        if decimal:
            return dict.fromkeys(wanted, decimal)
        seen = {k: evidence(cells) for k, cells in enumerate(self.columns) if isinstance(cells, list)}
        anywhere, marks = set().union(*(found for found, _ in seen.values())), dict.fromkeys(wanted, ".")
        for k, (own, unsure) in ((k, seen[k]) for k in wanted if k in seen):
            choice = own or anywhere
            if len(choice) != 1 and unsure is not None and not own:
                comma = "," in self.columns[k][unsure]
                choice = {";": {","} if comma else set(), ",": {"."}}.get(
                    self.delimiter or "", set() if comma else {"."}
                )
                # No program writes 950 beside 1.200 unless the point groups thousands.
                mixed = any(map(str.isdigit, self.columns[k])) and any(
                    re.search(r"[.,]..0$", c) for c in self.columns[k]
                )
                if not choice or (mixed and self.delimiter != ","):
                    raise DataError(
                        f"{self.place(unsure, k)}: {self.columns[k][unsure]!r} may have a decimal mark or a thousands "
                        f"separator. Set {option('decimal')} to '.' or ','."
                    )
                if comma:
                    self.notes.append(f"{self.columns[k][unsure]!r} was read with the decimal mark {min(choice)!r}.")
            elif unsure is not None and not own and min(choice) not in self.columns[k][unsure]:
                self.notes.append(f"{self.columns[k][unsure]!r} was read as thousands, to match the other columns.")
            marks[k] = "," if choice == {","} else "."
        return marks


def from_frame(frame: Any, source: str = "The table") -> Table:
    def column(series: Any) -> Column:
        if series.dtype.kind in "fiub":
            return np.asarray(series.to_numpy(dtype=float, na_value=np.nan))
        return ["" if missing else str(cell).strip() for cell, missing in zip(series, series.isna(), strict=True)]

    columns = [column(frame.iloc[:, k]) for k in range(frame.shape[1])]
    return Table(source, [str(name).strip() for name in frame.columns], columns, precision=precision_of(frame))
