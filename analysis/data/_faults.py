"""One error for all the columns that cannot be read, with the options that would read the table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from condensation.analysis.data._cells import describe
from condensation.analysis.data._columns import ColumnReading
from condensation.analysis.data._table import Table
from condensation.core import DataError, Mask, counted

_FEW_CLASSES = 30  # a text column with more is an id or free text rather than a category
_MOST_LISTED = 60


class ColumnsError(DataError):
    """``problems`` describes the columns. ``remedy`` holds the settings that a command needs, or is empty."""

    problems: str
    remedy: dict[str, Any]


def columns_error(
    table: Table,
    readings: Mapping[int, ColumnReading],
    faulty: list[int],
    gaps: Mapping[int, Mask],
    outputs: list[int],
    given: Mapping[str, Any],
    shown_as: str,
) -> ColumnsError:
    """``gaps`` marks the missing cells of the columns that are otherwise sound. ``given`` is the user's keywords."""
    lines = {k: f"  {_problem(table, k, readings[k], gaps.get(k), k in outputs)}" for k in faulty}
    listed = list(lines.values())[:_MOST_LISTED]
    if len(faulty) > _MOST_LISTED:
        listed.append(f"  and {len(faulty) - _MOST_LISTED} more")
    problems = "\n".join([f"{table.source} has {counted(len(faulty), 'column')} that cannot be read:", *listed])
    remedy, effect = _remedy(table, readings, faulty, gaps, outputs)
    if "labels" in remedy and "standardize_target" in given:
        problems += "\nA target of classes cannot be standardised, so leave out `standardize_target`."
        remedy = {}
    if remedy:
        problems += f"\n{effect}"
        keywords = {**given, **{name: _joined(given.get(name), value, name) for name, value in remedy.items()}}
        call = ", ".join([shown_as, *(f"{name}={value!r}" for name, value in keywords.items())])
        error = ColumnsError(f"{problems}\n  read_data({call})")
        remedy = {name: keywords[name] for name in remedy}
        if remedy.pop("labels", False):
            remedy["loss"] = "cross_entropy"
    else:
        error = ColumnsError(problems := f"{problems}\nCorrect those cells, or choose another `target`.")
    error.problems, error.remedy = problems, remedy
    return error


def _joined(old: Any, new: Any, name: str) -> Any:
    if name not in ("exclude", "one_hot") or old is None or old is False:
        return new
    return old if old is True else [*([old] if isinstance(old, str) or not np.iterable(old) else old), *new]


def _problem(table: Table, k: int, reading: ColumnReading, gaps: Mask | None, is_target: bool) -> str:
    rows = reading.is_text if gaps is None else gaps
    row = int(rows.argmax())
    line, cells = table.locate(row)
    cell = describe(cells[k] if cells else reading.cell(row))
    where = f"{line}, column {table.names[k] or k + 1!r}{' (the target)' if is_target else ''}"
    if gaps is not None:
        return f"{where}: {cell}; {gaps.sum():,} of its {len(gaps):,} cells are missing."
    if reading.kind == "formulas":
        return f"{where}: {cell}. Open the workbook in a spreadsheet, and save it."
    if reading.kind == "typos" and not _is_category(reading):
        return f"{where}: {cell} among numbers. Correct it."
    if reading.kind == "amounts":
        return f"{where}: {cell}. Save the column as plain numbers, without the sign."
    if reading.kind == "dates" or _n_classes(reading) == 1:
        return f"{where}: {cell}."
    return f"{where}: {cell}, one of {counted(_n_classes(reading), 'different value')}."


def _n_classes(reading: ColumnReading) -> int:
    classes, has_none = reading.classes()
    return len(np.unique(classes[~has_none]))


def _is_category(reading: ColumnReading) -> bool:
    if reading.kind not in ("text", "typos"):
        return False
    count = _n_classes(reading)
    if reading.kind == "typos":  # a word that comes often among few numbers is a level, as in 2, 3, 4 and "more"
        return count <= _FEW_CLASSES and reading.is_text.sum() > 1 and reading.is_text.mean() > 1 / (2 * count)
    return count <= _FEW_CLASSES and count < len(reading.numbers)


def _remedy(
    table: Table, readings: Mapping[int, ColumnReading], faulty: list[int], gaps: Mapping[int, Mask], outputs: list[int]
) -> tuple[dict[str, Any], str]:
    """Return keywords that read the table, and a sentence on what they do. They are empty if none do."""
    remedy: dict[str, Any] = {}
    effects = []
    gaps = dict(gaps)
    unread = [k for k in faulty if k not in gaps]
    if bad_targets := [k for k in unread if k in outputs]:
        last = bad_targets[0]
        sound = [k for k, one in readings.items() if one.kind == "numbers" and not one.is_gap.all()]
        if len(outputs) == 1 and _is_category(readings[last]) and _n_classes(readings[last]) > 1:
            remedy["labels"] = True
            effects.append("takes the target as classes (for `loss='cross_entropy'`)")
            gaps[last] = readings[last].classes()[1]
            unread.remove(last)
        elif len(outputs) == 1 and readings[last].kind in ("text", "dates") and sound:
            outputs = sound[-1:]
            remedy["target"] = table.handle(sound[-1])
            effects.append(f"takes {table.name(sound[-1])!r} as the target")
        else:
            return {}, ""
    encoded = [k for k in unread if _is_category(readings[k])]
    excluded = [k for k in unread if k not in encoded]
    gaps |= {k: readings[k].classes()[1] for k in encoded}
    # The emptiest inputs go, until half of the rows that have a target are complete.
    lacks_target = np.any([gaps[k] for k in outputs if k in gaps], axis=0)
    for k in sorted(set(gaps) - set(outputs), key=lambda k: -int((gaps[k] & ~lacks_target).sum())):
        if np.mean(~np.any(list(gaps.values()), axis=0)) >= np.mean(~lacks_target) / 2:
            break
        excluded.append(k)
        del gaps[k]
    encoded = [k for k in encoded if k in gaps]
    incomplete = np.any(list(gaps.values()), axis=0) if gaps else np.array([False])
    if incomplete.all() or not set(readings) - {*outputs, *excluded}:
        return {}, ""
    if excluded:
        remedy["exclude"] = [table.handle(k) for k in sorted(excluded)]
        effects.append(f"leaves out {counted(len(excluded), 'column')}")
    if encoded:
        remedy["one_hot"] = [table.handle(k) for k in encoded]
        effects.append(f"turns {counted(len(encoded), 'text column')} into an input for each value")
    if incomplete.any():
        remedy["drop_incomplete"] = True
        effects.append(f"drops {counted(int(incomplete.sum()), 'incomplete row')} of {len(incomplete):,}")
    return remedy, f"This {', and '.join(effects)}:"
