"""Data intake: pairs, tables, files, datasets and loaders become one checked ``Dataset``."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from condensation.analysis._checks import Array, as_floats, precision_of, to_numpy
from condensation.analysis._samples import SAMPLES
from condensation.analysis._tables import read_table
from condensation.multiplicity._errors import DataError

DataLike: TypeAlias = Any
Target: TypeAlias = str | int | Sequence[str | int] | None


@dataclass(frozen=True, eq=False)
class Dataset:
    x: Array  # (n, d)
    y: Array  # (n, K)
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    precision: float  # relative rounding of the numbers as they arrived

    def design(self, *, bias: bool) -> Array:
        """Return the (n, D) inputs, ending in a column of ones if there is a bias."""
        return np.column_stack([self.x, np.ones(len(self.x))]) if bias else self.x


def as_dataset(data: DataLike, *, target: Target = None) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str) and data.startswith("sample:"):
        if data[7:] not in SAMPLES:
            raise DataError(f"There is no {data}. Choose from {', '.join(f'sample:{name}' for name in SAMPLES)}.")
        data = SAMPLES[data[7:]]()
    if isinstance(data, str | os.PathLike):
        table = read_table(Path(data).expanduser())
        inputs, outputs = _split(table.names, target)
        x, y = (np.column_stack([table.numbers(k) for k in part]) for part in (inputs, outputs))
        return _pair(x, y, [table.names[k] for k in inputs], [table.names[k] for k in outputs])
    if hasattr(data, "columns") and hasattr(data, "iloc"):
        inputs, outputs = _split(list(data.columns), target)
        return _pair(data.iloc[:, inputs], data.iloc[:, outputs])
    if target is not None:
        raise DataError("`target` picks a column of a table or a file, but `data` is neither. Leave it out.")
    if any(kind.__module__.startswith("torch.utils.data") for kind in type(data).__mro__):
        return _pair(*_drain(data))
    if not isinstance(data, tuple) or len(data) != 2:
        found = f"a tuple of {len(data)}" if isinstance(data, tuple) else type(data).__name__
        raise DataError(f"`data` must be a tuple (X, y), a DataFrame, a file path or a torch Dataset, not {found}.")
    return _pair(*data)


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


def _pair(x: Any, y: Any, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Dataset:
    features, targets = as_floats("X", x), as_floats("y", y)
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
