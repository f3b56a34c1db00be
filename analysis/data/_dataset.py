"""Data intake: pairs, tables, files, datasets and loaders become one checked ``Dataset``."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from condensation.analysis.data._formats import read_table
from condensation.analysis.data._samples import SAMPLES
from condensation.analysis.data._table import Table, Target, from_frame
from condensation.core import (
    BLOCK,
    Array,
    DataError,
    Mask,
    NotANumberError,
    Result,
    Summary,
    as_floats,
    as_inputs,
    check_choice,
    counted,
    precision_of,
    sample_stride,
    to_numpy,
)

DataLike: TypeAlias = Any

IGNORED_LABEL = -100  # torch's cross-entropy leaves out the rows that have it
_ILL_SCALED = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Result):
    """Checked inputs and targets, which every function takes as ``data``."""

    x: Array  # (n, d); a large array keeps the number type that it came in
    y: Array  # (n, K)
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    precision: float  # relative rounding of the numbers as they arrived
    notes: tuple[str, ...] = ()  # whatever was left out or changed in reading

    def _summary(self) -> Summary:
        return Summary(counted(len(self.x), "row"), {"inputs": self.inputs, "target": self.outputs}, notes=self.notes)

    @functools.cached_property
    def _ranges(self) -> Array:
        """(2, d), the least and the greatest value of each input, on an even sample if there are many."""
        rows = self.x[:: sample_stride(len(self.x), self.x.shape[1] + 1)]
        return np.array([rows.min(axis=0), rows.max(axis=0)], dtype=float)

    def _doubts(self) -> list[str]:
        sizes, spreads = np.abs(self._ranges).max(axis=0), np.ptp(self._ranges / 2, axis=0)
        large, small = sizes.argmax(), np.where(spreads > 0, spreads, np.inf).argmin()
        if not (0 < spreads[small] < sizes[large] / 2 / _ILL_SCALED or sizes[large] > 10 * _ILL_SCALED):
            return []
        return [
            f"The problem is ill-conditioned: {self.inputs[large]!r} reaches {sizes[large]:.2g}, while "
            f"{self.inputs[small]!r} varies by {2 * float(spreads[small]):.2g} and the bias input is 1. Standardise "
            "the inputs, as `read_data(..., standardize=True)` and --standardize do."
        ]


def scale_doubts(data: Dataset) -> list[str]:
    """Say whether the inputs differ so much in scale that results on them are hard to trust."""
    return data._doubts()


def largest_inputs(data: Dataset) -> Array:
    """Return the largest absolute value of each input, (d,), from an even sample if there are many rows."""
    return np.asarray(np.abs(data._ranges).max(axis=0))


def input_matrix(x: Array, *, bias: bool) -> Array:
    """Return the (n, D) inputs in float64, ending in a column of ones if there is a bias."""
    return np.column_stack([x, np.ones(len(x))]) if bias else x.astype(np.float64, copy=False)


def read_data(
    data: DataLike,
    *,
    target: Target = None,
    columns: Target = None,
    labels: bool = False,
    drop_incomplete: bool = False,
    standardize: bool = False,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
) -> Dataset:
    """Read and check data, with the options that settle what a file leaves open.

    ``target`` (default: the last column) and ``columns`` (default: the others) hold names or positions.
    With ``labels`` the target holds classes. ``standardize`` gives each input mean 0 and variance 1, and
    leaves the target alone. The last five are found from the file unless they are given.

    >>> read_data("sample:fig5", standardize=True).x.std().round(6).item()
    1.0
    """
    for name, text in (("delimiter", delimiter), ("encoding", encoding)):
        if not isinstance(text, str | None):
            raise DataError(f"`{name}` must be text, not {text!r}.")
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    if isinstance(data, str) and data.startswith("sample:"):
        if data[7:] not in SAMPLES:
            raise DataError(f"There is no {data}. Choose from {', '.join(f'sample:{name}' for name in SAMPLES)}.")
        data = SAMPLES[data[7:]]()
    if isinstance(data, str | os.PathLike):
        table = read_table(Path(os.path.expanduser(data)), delimiter, header, encoding, sheet)
        found = _chosen(table, target, columns, labels, decimal, drop_incomplete)
    elif hasattr(data, "columns") and hasattr(data, "iloc"):
        found = _chosen(from_frame(data), target, columns, labels, decimal, drop_incomplete)
    elif target is not None or columns is not None or drop_incomplete:
        raise DataError("`target`, `columns` and `drop_incomplete` suit a table or a file, but `data` is neither.")
    elif isinstance(data, Dataset):
        found = data
        if labels and len(data.outputs) == 1:
            found = _pair(data.x, data.y, True, data.inputs)
            found = replace(found, notes=(*data.notes, *found.notes))
        found = replace(found, y=_classes(found.y)[0]) if labels else found
    elif any(kind.__module__.startswith("torch.utils.data") for kind in type(data).__mro__):
        found = _pair(*_drain(data), labels)
    elif isinstance(data, tuple) and len(data) == 2:
        found = _pair(data[0], data[1], labels)
    else:
        kind = f"a tuple of {len(data)}" if isinstance(data, tuple) else type(data).__name__
        raise DataError(f"`data` must be a tuple (X, y), a DataFrame, a file path or a torch Dataset, not {kind}.")
    return _standardised(found) if standardize else found


def _chosen(table: Table, target: Target, columns: Target, labels: bool, decimal: str | None, drop: bool) -> Dataset:
    inputs, outputs = table.split(target, columns)
    names = [[table.names[k] or f"column {k + 1}" for k in part] for part in (inputs, outputs)]
    if table.matrix is not None and table.matrix.size > BLOCK and not drop and (np.diff(inputs) == 1).all():
        x, y = table.matrix[:, inputs[0] : inputs[-1] + 1], table.matrix[:, outputs]  # a view, so a large file streams
    else:
        values = table.values(inputs + outputs, outputs if labels and len(outputs) == 1 else [], decimal, drop)
        x, y = np.column_stack(values[: len(inputs)]), np.column_stack(values[len(inputs) :])
    found = _pair(x, y, labels, *names)
    return replace(found, precision=table.precision, notes=(*table.notes, *found.notes))


def _standardised(data: Dataset) -> Dataset:
    x = input_matrix(data.x, bias=False)
    x = x / np.maximum(np.abs(x).max(axis=0), 1e-300)  # so that no square overflows
    constant, notes = (
        np.ptp(x, axis=0) == 0,
        [*data.notes, "The inputs were standardised, and directions refer to those."],
    )
    if constant.any():
        notes.append(f"Constant inputs became 0: {', '.join(np.array(data.inputs)[constant][:5])}.")
    return replace(data, x=~constant * (x - x.mean(axis=0)) / np.where(constant, 1, x.std(axis=0)), notes=tuple(notes))


def _drain(source: Any) -> tuple[Any, Any]:
    """Collect the (x, y) items of a torch Dataset, or the batches of a DataLoader."""
    batched = getattr(source, "batch_sampler", None) is not None
    items = list(source) if hasattr(source, "__iter__") else [source[k] for k in range(len(source))]
    if not items or any(not isinstance(item, tuple | list) or len(item) != 2 for item in items):
        raise DataError("A Dataset or DataLoader must yield pairs (x, y), and at least one.")
    join = np.concatenate if batched else np.stack
    try:
        x, y = (join([to_numpy("the data", item[k]) for item in items]) for k in (0, 1))
    except ValueError as error:
        raise DataError(f"The samples differ in shape ({error}). Pad or crop them to one shape.") from error
    return x, y


def _classes(y: Any) -> tuple[Array, tuple[str, ...]]:
    """Return one-hot rows and, if labels were given, the names of the classes."""
    array = to_numpy("y", y)
    if array.ndim == 2 and array.shape[1] > 1:
        rows = as_floats("y", y)
        if rows.min(initial=0) < 0 or not np.allclose(rows.sum(axis=1), 1, atol=1e-4):
            raise DataError("For cross-entropy each row of y must be non-negative and sum to 1. Give labels instead.")
        return rows / rows.sum(axis=1, keepdims=True), ()
    if array.ndim not in (1, 2):
        raise DataError(f"Give one label for each row, not y of shape {array.shape}.")
    array = array.ravel()
    if array.dtype.kind == "O" and not all(isinstance(label, str) for label in array):
        missing = [k for k, label in enumerate(array) if str(label) in ("None", "nan", "<NA>", "NaT")]
        if missing:
            raise DataError(f"y has no label in row {missing[0]}. Drop or fill such rows.")
        array = np.array(array.tolist())
    if array.dtype.kind == "f" and (as_floats("y", array) % 1).any():
        raise DataError("For cross-entropy y must hold class labels, but it holds fractions. Use loss='mse'.")
    names, which = np.unique(array.astype(int) if array.dtype.kind == "f" else array, return_inverse=True)
    if len(names) < 2 or len(names) * len(array) > 100 * BLOCK:
        raise DataError(
            f"y has {len(names)} different labels in {len(array)} rows. Cross-entropy needs two classes or more, and "
            f"at most {100 * BLOCK:,} rows × classes. Check `target`."
        )
    return (which[:, None] == np.arange(len(names))).astype(float), tuple(map(str, names))


def _pair(x: Any, y: Any, labels: bool, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Dataset:
    features = as_inputs("X", x)
    notes: tuple[str, ...] = ()
    if labels and (ignored := _ignored_rows(y, features)).any():
        features, y = features[~ignored], to_numpy("y", y)[~ignored]
        notes = (
            f"{counted(int(ignored.sum()), 'row')} with the label {IGNORED_LABEL} left out, as torch's loss does.",
        )
    if labels:
        targets, classes = _classes(y)
        outputs = classes or outputs
    else:
        try:
            targets = as_floats("y", y)
        except NotANumberError as error:
            raise DataError(f"{error} For class labels, use loss='cross_entropy'.") from None
    if features.size == 0 or targets.size == 0:
        raise DataError(f"The data is empty: X has shape {features.shape} and y {targets.shape}. Give it rows.")
    if features.ndim == 0 or targets.ndim not in (1, 2) or len(targets) != len(features):
        raise DataError(
            f"X needs a row for each target: shapes (n, d) and (n,), not {features.shape} and {targets.shape}."
        )
    features, targets = features.reshape(len(features), -1), targets.reshape(len(targets), -1)
    return Dataset(
        features,
        targets,
        tuple(inputs) or _names(x, "x", features.shape[1]),
        tuple(outputs) or _names(y, "y", targets.shape[1]),
        max(precision_of(x), precision_of(y)),
        notes,
    )


def _ignored_rows(y: Any, features: Array) -> Mask:
    labels = to_numpy("y", y)
    if not features.ndim or labels.shape not in ((len(features),), (len(features), 1)):
        return np.zeros(0, dtype=bool)
    if labels.dtype.kind in "iuf":
        return np.asarray(labels.ravel() == IGNORED_LABEL)
    return np.asarray(labels.ravel().astype(str) == str(IGNORED_LABEL))  # a file's labels are read as text


def _names(source: Any, letter: str, count: int) -> tuple[str, ...]:
    if hasattr(source, "columns"):
        return tuple(map(str, source.columns))
    if count == 1:
        return (str(getattr(source, "name", None) or letter),)
    return tuple(f"{letter}{k}" for k in range(count))
