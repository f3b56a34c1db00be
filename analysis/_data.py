"""Data intake: pairs, tables, files, datasets and loaders become one checked ``Dataset``."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from condensation.analysis._checks import BLOCK, Array, as_floats, as_inputs, precision_of, to_numpy
from condensation.analysis._samples import SAMPLES
from condensation.analysis._tables import read_table
from condensation.multiplicity._errors import DataError

DataLike: TypeAlias = Any
Target: TypeAlias = str | int | Sequence[str | int] | None


@dataclass(frozen=True, eq=False)
class Dataset:
    x: Array  # (n, d); a large array keeps the number type that it came in
    y: Array  # (n, K)
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    precision: float  # relative rounding of the numbers as they arrived

    def design(self, *, bias: bool) -> Array:
        """Return the (n, D) inputs, ending in a column of ones if there is a bias."""
        return np.column_stack([self.x, np.ones(len(self.x))]) if bias else self.x.astype(np.float64, copy=False)


def as_dataset(data: DataLike, *, target: Target = None, labels: bool = False) -> Dataset:
    """Check the data. With ``labels``, y holds classes, and becomes one-hot rows."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str) and data.startswith("sample:"):
        if data[7:] not in SAMPLES:
            raise DataError(f"There is no {data}. Choose from {', '.join(f'sample:{name}' for name in SAMPLES)}.")
        data = SAMPLES[data[7:]]()
    if isinstance(data, str | os.PathLike):
        table = read_table(Path(data).expanduser())
        inputs, outputs = _split(table.names, target)
        x = np.column_stack([table.numbers(k) for k in inputs])
        y = (
            table.labels(outputs[0])
            if labels and len(outputs) == 1
            else np.column_stack([*map(table.numbers, outputs)])
        )
        return _pair(x, y, labels, [table.names[k] for k in inputs], [table.names[k] for k in outputs])
    if hasattr(data, "columns") and hasattr(data, "iloc"):
        inputs, outputs = _split(list(data.columns), target)
        return _pair(data.iloc[:, inputs], data.iloc[:, outputs], labels)
    if target is not None:
        raise DataError("`target` picks a column of a table or a file, but `data` is neither. Leave it out.")
    if any(kind.__module__.startswith("torch.utils.data") for kind in type(data).__mro__):
        return _pair(*_drain(data), labels)
    if not isinstance(data, tuple) or len(data) != 2:
        found = f"a tuple of {len(data)}" if isinstance(data, tuple) else type(data).__name__
        raise DataError(f"`data` must be a tuple (X, y), a DataFrame, a file path or a torch Dataset, not {found}.")
    return _pair(data[0], data[1], labels)


def _split(names: list[Any], target: Target) -> tuple[list[int], list[int]]:
    """Return the positions of the input columns and of the target columns."""
    wanted = [target] if isinstance(target, str) or not isinstance(target, Sequence) else target
    outputs = [len(names) - 1] if target is None else [_column(names, name) for name in wanted]
    inputs = [k for k in range(len(names)) if k not in outputs]
    if not inputs or not outputs:
        raise DataError(
            f"The table needs an input column and a target column, but has only {names}. "
            "In a file, separate the columns with commas."
        )
    return inputs, outputs


def _column(names: list[Any], wanted: object) -> int:
    matches = [k for k, name in enumerate(names) if name == wanted]
    matches = matches or [k for k, name in enumerate(names) if str(name).lower() == str(wanted).strip().lower()]
    if not matches and isinstance(wanted, int) and -len(names) <= wanted < len(names):
        return wanted % len(names)
    if len(matches) != 1:
        problem = "Several columns are" if matches else "No column is"
        raise DataError(f"{problem} named {wanted!r}. Choose `target` from {names[:30]}.")
    return matches[0]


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
    if labels:
        targets, classes = _classes(y)
        outputs = classes or outputs
    else:
        try:
            targets = as_floats("y", y)
        except DataError as error:
            if "not a number" not in str(error):
                raise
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
    )


def _names(source: Any, letter: str, count: int) -> tuple[str, ...]:
    if hasattr(source, "columns"):
        return tuple(map(str, source.columns))
    if count == 1:
        return (str(getattr(source, "name", None) or letter),)
    return tuple(f"{letter}{k}" for k in range(count))
