"""Named columns from any source, and the choice of inputs and targets among them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.data._cells import Cells, evidence
from condensation.core import DataError, some_of

Target: TypeAlias = str | int | Sequence[str | int] | None
Column: TypeAlias = Cells | NDArray[Any]  # an array holds numbers, with NaN for a gap

_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average|all):?", re.IGNORECASE)
_UNNAMED = re.compile(r"(Unnamed: 0(\.\d+)?)?")
_ARROW_INDEX = re.compile(r"__index_level_\d+__")
_MOST_NAMED = 30


def option(setting: str) -> str:
    """Name a keyword of ``read_data`` in a message. The command shows its flag instead."""
    return f"`{setting}` of `read_data`"


def listed(wanted: Any) -> list[Any]:
    if wanted is None:
        return []
    return [wanted] if isinstance(wanted, str) or not np.iterable(wanted) else list(wanted)


def _by_number(row: int) -> tuple[str, list[str]]:
    return f"row {row}", []


@dataclass(eq=False)
class Table:
    source: str
    names: list[str]
    columns: list[Column]
    notes: list[str] = field(default_factory=list)
    locate: Callable[[int], tuple[str, list[str]]] = _by_number  # a row's place, and its cells if it was text
    delimiter: str | None = None
    marks: set[str] = field(default_factory=set)  # the decimal marks that its text has shown
    groups: dict[str, list[int]] = field(default_factory=dict)  # the columns of each named array
    blocks: dict[int, NDArray[Any]] = field(default_factory=dict)  # those arrays, each by its first column
    as_written: Callable[[list[int]], list[Column]] | None = None  # the text of columns that were parsed as numbers
    usual_target: list[int] | None = None  # if it is not the last column

    def name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def place(self, row: int, column: int) -> str:
        return f"{self.locate(row)[0]}, column {self.names[column] or column + 1!r}"

    def split(self, target: Target, columns: Target, exclude: Target) -> tuple[list[int], list[int]]:
        """Return the positions of the input columns and of the target columns."""
        if not self.names or not len(self.columns[0]):
            raise DataError(f"{self.source} is empty. Give it rows and columns.")
        excluded = set(self.positions(exclude, "exclude"))
        others = [k for k in range(len(self.names)) if k not in excluded]
        if target is None:
            last = [k for k in others if not _ARROW_INDEX.fullmatch(self.names[k])][-1:]
            outputs = [k for k in self.usual_target or last if k not in excluded]
        else:
            outputs = self.positions(target, "target")
        if both := excluded.intersection(outputs):
            raise DataError(f"{self.name(min(both))!r} is both the `target` and in `exclude`. Name it only once.")
        if columns is None:
            taken = set(outputs)
            inputs = [k for k in others if k not in taken and not self._is_index(k)]
        else:
            named = self.positions(columns, "columns")
            inputs = [k for k in named if k not in excluded]
            if named and not inputs:
                raise DataError(f"{self.name(named[0])!r} is both in `columns` and in `exclude`. Name it only once.")
        if both := set(inputs).intersection(outputs):
            raise DataError(f"{self.name(min(both))!r} is both an input and the target. Set `target`, or drop it.")
        if not inputs or not outputs:
            remedy = "Leave fewer out."
            if not excluded:
                remedy = (
                    f"If its cells were not told apart, set {option('delimiter')}." if self.delimiter else "Add one."
                )
            has = some_of([repr(self.name(k)) for k in others], _MOST_NAMED) or "no column"
            raise DataError(f"{self.source} needs an input column and a target column, but has only {has}. {remedy}")
        self._note_a_total(outputs)
        return inputs, outputs

    def positions(self, wanted: Any, setting: str) -> list[int]:
        # A name may hold a comma. If it does not, commas part several names.
        names = [
            part
            for one in listed(wanted)
            for part in (one.split(",") if isinstance(one, str) and one not in self.names else [one])
        ]
        found = (self._group(name, setting) for name in names)
        return list(dict.fromkeys(k for group in found for k in group))

    def handle(self, column: int) -> str | int:
        """Return what picks this column in an option: its name if that is its own, or else its position."""
        name = self.names[column]
        if name and self.names.count(name) == 1 and not name.startswith("-"):
            return name
        return column if str(column) not in self.names else column - len(self.names)

    def _group(self, name: object, setting: str) -> list[int]:
        group = self.groups.get(str(name).strip().casefold())
        return [self._find(name, setting)] if group is None else group

    def _find(self, wanted: object, setting: str) -> int:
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
            choices = some_of(list(map(repr, self.groups if len(self.groups) > 1 else self.names)), _MOST_NAMED)
            raise DataError(f"{problem} named {wanted!r}. Choose `{setting}` from {choices}, or by position from 0.")
        return matches[0]

    def _is_index(self, k: int) -> bool:
        if _ARROW_INDEX.fullmatch(self.names[k]):
            self.notes.append(f"Column {self.names[k]!r} is the row index that Arrow adds, and was left out.")
            return True
        if not all(_UNNAMED.fullmatch(name) for name in self.names[: k + 1]):
            return False
        column = self.columns[k]
        values = column.numbers(".") if isinstance(column, Cells) else column
        has_fractions = (np.nan_to_num(values) % 1).any()
        if has_fractions or (isinstance(column, Cells) and "," in evidence(column.texts)[0]):
            raise DataError(
                f"{self.source}, {self.place(0, k)} has no name, like an index, but holds fractions. Choose the inputs "
                f"with {option('columns')}, or leave it out with `exclude={self.handle(k)!r}`."
            )
        self.notes.append(f"Column {k + 1} has no name, so it was taken for a row index and left out.")
        return True

    def _note_a_total(self, outputs: list[int]) -> None:
        for k, column in enumerate(self.columns):
            if isinstance(column, Cells) and k not in outputs and _TOTAL.fullmatch(column.last):
                self.notes.append(
                    f"The last row is labelled {column.last!r}, and was read as a sample like the others."
                )


def from_frame(frame: Any, source: str = "The table") -> Table:
    names = [str(name).strip() for name in frame.columns]
    return Table(source, names, [as_column(series) for _, series in frame.items()])


def as_column(values: Any) -> Column:
    """Keep the numbers of a Series or an array in the type that they came in."""
    if values.dtype.kind not in "fiub":
        return Cells(values)
    if isinstance(values.dtype, np.dtype):
        return np.asarray(values)
    own_type = (
        getattr(values.dtype, "numpy_dtype", getattr(values.dtype, "subtype", float))
        if values.dtype.kind == "f"
        else float
    )
    return np.asarray(values.to_numpy(dtype=own_type, na_value=np.nan))
