"""A checked ``Dataset``, and how a pair of arrays becomes one."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from condensation.analysis.data._columns import MOST_ENCODED
from condensation.core import (
    IGNORED_LABEL,
    Array,
    DataError,
    Indices,
    Mask,
    NotANumberError,
    Result,
    Summary,
    as_floats,
    as_inputs,
    counted,
    precision_of,
    sample_stride,
    some_of,
    to_numpy,
)

DataLike: TypeAlias = Any

_ILL_SCALED = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Result):
    """Checked inputs and targets, which every function takes as ``data``."""

    x: Array  #: (n, d); a large array keeps the number type that it came in
    y: Array  #: (n, K)
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    precision: float  #: relative rounding of the numbers as they arrived
    notes: tuple[str, ...] = ()  #: whatever was left out or changed in reading
    sample_weight: Array | None = None  #: (n,), by which each row counts in a loss; None if all count alike
    _has_one_target: bool = False  # the targets came as a vector, or as one column of a table
    _is_derived: bool = False  # the user cannot standardise these inputs; a deeper layer's are tiny by design
    _population: Any = None  # for which the rows are a quadrature
    _exact_order: float = np.inf  # the highest power of a neuron that they then integrate well

    def to_frame(self) -> Any:
        """Return the inputs and then the targets as a pandas DataFrame."""
        import pandas as pd

        return pd.DataFrame(np.hstack([self.x, self.y]), columns=[*self.inputs, *self.outputs])

    def _summary(self) -> Summary:
        rows = counted(len(self.x), "row")
        answer = (
            f"The data has {rows}, with {counted(len(self.inputs), 'input')} to predict {some_of(self.outputs, 3)}."
        )
        title = rows if self.sample_weight is None else f"{rows}, with weights"
        return Summary(answer, title, {"inputs": self.inputs, "target": self.outputs}, notes=self.notes)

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
            f"{self.inputs[small]!r} varies by {2 * float(spreads[small]):.2g} and a bias has the input 1. Standardise "
            "the inputs, with `standardize=True` of `read_data`."
            + (" `standardize_target=True` does the same for the target." if np.abs(self.y).max() > _ILL_SCALED else "")
        ]


def scale_doubts(data: Dataset) -> list[str]:
    """Say whether the inputs differ so much in scale that results on them are hard to trust."""
    return [] if data._is_derived else data._doubts()


def largest_inputs(data: Dataset) -> Array:
    """Return the largest absolute value of each input, (d,), from an even sample if there are many rows."""
    return np.asarray(np.abs(data._ranges).max(axis=0))


def row_weights(data: Dataset) -> Array | None:
    """Return the sample weights, scaled to a mean of 1."""
    if data.sample_weight is None:
        return None
    weights = data.sample_weight / data.sample_weight.max()
    return np.asarray(weights / weights.mean())


def rows_of_data(data: Dataset, rows: Indices) -> Dataset:
    weights = None if data.sample_weight is None else data.sample_weight[rows]
    return replace(data, x=data.x[rows], y=data.y[rows], sample_weight=weights)


def as_sample_weight(given: Any, n_rows: int) -> Array:
    weights = as_floats("`sample_weight`", given)
    if weights.shape not in ((n_rows,), (n_rows, 1)):
        raise DataError(f"`sample_weight` needs a number for each of the {n_rows:,} rows, not shape {weights.shape}.")
    if weights.min(initial=0) < 0 or not weights.any():
        raise DataError("`sample_weight` must be 0 or more in each row, and above 0 in some. Correct it.")
    return weights.flatten()


def input_matrix(x: Array, *, bias: bool) -> Array:
    """Return the (n, D) inputs in float64, ending in a column of ones if there is a bias."""
    return np.column_stack([x, np.ones(len(x))]) if bias else x.astype(np.float64, copy=False)


def class_rows(y: Any) -> tuple[Array, tuple[str, ...]]:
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
        raise DataError("For cross-entropy y must hold class labels, but it holds fractions. Use `loss='mse'`.")
    names, which = np.unique(array.astype(int) if array.dtype.kind == "f" else array, return_inverse=True)
    if len(names) < 2 or len(names) * len(array) > MOST_ENCODED:
        raise DataError(
            f"y has {len(names)} different labels in {len(array)} rows. Cross-entropy needs two classes or more, and "
            f"at most {MOST_ENCODED:,} rows × classes. Check `target`."
        )
    return (which[:, None] == np.arange(len(names))).astype(float), tuple(map(str, names))


def from_pair(
    x: Any, y: Any, labels: bool, inputs: Sequence[str] = (), outputs: Sequence[str] = (), weights: Any = None
) -> Dataset:
    features = as_inputs("X", x)
    if weights is not None and features.ndim:
        weights = as_sample_weight(weights, len(features))
    notes: tuple[str, ...] = ()
    if labels and (ignored := _ignored_rows(y, features)).any():
        features, y = features[~ignored], to_numpy("y", y)[~ignored]
        weights = None if weights is None else weights[~ignored]
        notes = (
            f"{counted(int(ignored.sum()), 'row')} with the label {IGNORED_LABEL} left out, as torch's loss does.",
        )
    if labels:
        targets, classes = class_rows(y)
        outputs = classes or outputs
        has_one_target = bool(classes)
    else:
        try:
            targets = as_floats("y", y)
        except NotANumberError as error:
            raise DataError(f"{error} For class labels, use `loss='cross_entropy'`.") from None
        has_one_target = targets.ndim == 1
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
        tuple(inputs) or names_of(x, "x", features.shape[1]),
        tuple(outputs) or names_of(y, "y", targets.shape[1]),
        max(precision_of(x), precision_of(y)),
        notes,
        weights,
        has_one_target,
    )


def _ignored_rows(y: Any, features: Array) -> Mask:
    labels = to_numpy("y", y)
    if not features.ndim or labels.shape not in ((len(features),), (len(features), 1)):
        return np.zeros(0, dtype=bool)
    if labels.dtype.kind in "iuf":
        return np.asarray(labels.ravel() == IGNORED_LABEL)
    return np.asarray(labels.ravel().astype(str) == str(IGNORED_LABEL))  # a file's labels are read as text


def names_of(source: Any, letter: str, count: int) -> tuple[str, ...]:
    if hasattr(source, "columns"):
        return tuple(map(str, source.columns))
    if count == 1:
        return (str(getattr(source, "name", None) or letter),)
    return tuple(f"{letter}{k}" for k in range(count))
