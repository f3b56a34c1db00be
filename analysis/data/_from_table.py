"""Make a ``Dataset`` of the chosen columns of a table."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.data._cells import Cells, likely_mark
from condensation.analysis.data._columns import MOST_ENCODED, ColumnReading, one_hot_columns, read_column
from condensation.analysis.data._dataset import Dataset, as_sample_weight, from_pair
from condensation.analysis.data._decimal_marks import decimal_marks
from condensation.analysis.data._faults import columns_error
from condensation.analysis.data._formats import Options
from condensation.analysis.data._table import Table, listed
from condensation.core import BLOCK, EPS, DataError, Mask, counted, precision_of


def from_table(table: Table, options: Options, given: Mapping[str, Any], shown_as: str) -> Dataset:
    """``given`` and ``shown_as`` are the user's keywords and data, for the call that an error suggests."""
    weighing = _weight_column(table, options)
    excluded = [*listed(options.exclude), *map(table.handle, weighing)]
    inputs, outputs = table.split(options.target, options.columns, excluded)
    weights = None
    if options.sample_weight is not None and not weighing:
        weights = as_sample_weight(options.sample_weight, len(table.columns[0]))
    is_plain = not options.drop_incomplete and isinstance(options.one_hot, bool | None)
    view = _as_view(table, inputs) if is_plain else None
    wanted = (outputs if view is not None else inputs + outputs) + weighing
    marks = decimal_marks(table, wanted, options.decimal)
    readings = {k: read_column(table.columns[k], marks.get(k, ".")) for k in wanted}
    encoded = _to_encode(table, options, inputs, readings) if view is None else []
    as_classes = {*encoded, *(outputs if options.labels and len(outputs) == 1 else ())}
    decimals = [
        k for k in as_classes if not isinstance(table.columns[k], Cells) and (readings[k].numbers % 1 > 0).any()
    ]
    if decimals and table.as_written:
        mark = options.decimal or likely_mark(table.marks, table.delimiter)
        readings |= {k: read_column(one, mark) for k, one in zip(decimals, table.as_written(decimals), strict=True)}

    values: dict[int, NDArray[Any]] = {}
    gaps: dict[int, Mask] = {}
    for k, reading in readings.items():
        if k in as_classes and reading.kind != "formulas":
            values[k], gaps[k] = reading.classes()
            table.notes += reading.doubts(table.name(k))
        elif reading.kind == "numbers":
            values[k], gaps[k] = reading.numbers, reading.is_gap
            if reading.were_truths:
                table.notes.append(f"True and false in column {table.names[k]!r} were read as 1 and 0.")
    gaps = {k: rows for k, rows in gaps.items() if rows.any()}
    incomplete = np.any(list(gaps.values()), axis=0) if gaps else None
    may_drop = options.drop_incomplete and not (incomplete is not None and incomplete.all())
    if faulty := sorted(k for k in wanted if k not in values or (k in gaps and not may_drop)):
        if weighing and weighing[0] in faulty:
            name = table.name(weighing[0])
            raise DataError(f"`sample_weight` needs a number in every row of {name!r}. Correct that column.")
        everything = {k: readings.get(k) or read_column(table.columns[k]) for k in inputs + outputs}
        raise columns_error(table, everything, faulty, gaps, outputs, given, shown_as)
    if incomplete is not None:
        first = table.locate(int(incomplete.argmax()))[0]
        table.notes.append(f"Left out {counted(int(incomplete.sum()), 'incomplete row')}, first {first}.")
        values = {k: column[~incomplete] for k, column in values.items()}
        weights = None if weights is None else weights[~incomplete]

    if view is None:
        names, x = _input_matrix(table, inputs, values, encoded)
    else:
        names, x = [table.name(k) for k in inputs], view
    y = np.column_stack([values[k] for k in outputs]) if len(outputs) > 1 else values[outputs[0]]
    weights = values[weighing[0]] if weighing else weights
    found = from_pair(x, y, options.labels, names, [table.name(k) for k in outputs], weights)
    used = (table.columns[k] for k in inputs + outputs)
    of_each_type = {column.dtype: column for column in used if not isinstance(column, Cells)}
    precision = max(map(precision_of, of_each_type.values()), default=EPS)
    return dataclasses.replace(found, precision=precision, notes=(*table.notes, *found.notes))


def _weight_column(table: Table, options: Options) -> list[int]:
    """Return the position of the column that `sample_weight` names, in a list that is empty if it names none."""
    if not isinstance(options.sample_weight, str | int):
        return []
    found = table.positions(options.sample_weight, "sample_weight")
    if len(found) != 1 or found[0] in table.positions(options.target, "target"):
        raise DataError("`sample_weight` must name one column, which is not the `target`.")
    return found


def _as_view(table: Table, inputs: list[int]) -> NDArray[Any] | None:
    """Return adjacent columns of one large array without a copy, so that a large file streams."""
    for first, block in table.blocks.items():
        is_inside = first <= inputs[0] and inputs[-1] < first + block.shape[1]
        if is_inside and block.size > BLOCK and block.dtype.kind in "fiub" and (np.diff(inputs) == 1).all():
            return block[:, inputs[0] - first : inputs[-1] - first + 1]
    return None


def _to_encode(table: Table, options: Options, inputs: list[int], readings: Mapping[int, ColumnReading]) -> list[int]:
    named = [] if isinstance(options.one_hot, bool) else table.positions(options.one_hot, "one_hot")
    excluded = table.positions(options.exclude, "exclude") if named else []
    if strays := [k for k in named if k not in inputs and k not in excluded]:
        raise DataError(
            f"`one_hot` names {table.name(strays[0])!r}, which is not among the inputs. Take it out. "
            "A target of classes needs only `loss='cross_entropy'`."
        )
    encoded = []
    for k in inputs:
        column, kind = table.columns[k], readings[k].kind
        is_category = isinstance(column, Cells) and column.is_category
        is_among_all = options.one_hot is True and (is_category or kind == "text")
        if k in named or is_among_all or (is_category and kind != "numbers"):
            encoded.append(k)
        elif is_category:
            table.notes.append(
                f"The categories of {table.name(k)!r} were read as numbers. `one_hot` would encode them."
            )
    return encoded


def _input_matrix(
    table: Table, inputs: list[int], values: Mapping[int, NDArray[Any]], encoded: list[int]
) -> tuple[list[str], NDArray[Any]]:
    names, columns = [], []
    for k in inputs:
        if k not in encoded:
            names.append(table.name(k))
            columns.append(values[k])
            continue
        count, rows = len(np.unique(values[k])), len(values[k])
        if count * rows > MOST_ENCODED:
            raise DataError(
                f"{table.name(k)!r} has {count:,} different values in {rows:,} rows, past the limit of "
                f"{MOST_ENCODED:,} rows × classes. Leave it out with `exclude={table.handle(k)!r}`."
            )
        parts = one_hot_columns(table.name(k), values[k])
        names += parts
        columns += parts.values()
        remark = " No two rows share one, so it may be an id." if count == rows else ""
        table.notes.append(f"{table.name(k)!r} became {counted(count, 'input')}, one for each value.{remark}")
    return names, _side_by_side(columns)


def _side_by_side(columns: list[NDArray[Any]]) -> NDArray[Any]:
    """Stack columns a few rows at a time, which keeps the writing within the cache."""
    kind = np.result_type(*{column.dtype for column in columns})
    matrix = np.empty((len(columns[0]), len(columns)), dtype=kind if kind.itemsize < 8 else float)
    step = max(1024, BLOCK // 16 // len(columns))
    for start in range(0, len(matrix), step):
        matrix[start : start + step] = np.array([column[start : start + step] for column in columns]).T
    return matrix
