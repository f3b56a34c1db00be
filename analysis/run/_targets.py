"""The ways in which a loss takes its targets."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from condensation.analysis.data import Dataset, read_data
from condensation.core import DataError


class DataReader(Protocol):
    """``read_data``, with the user's data and options filled in."""

    def __call__(self, *, labels: bool) -> Dataset: ...


def as_numbers(reader: DataReader) -> Dataset:
    return reader(labels=False)


def as_classes(reader: DataReader) -> Dataset:
    return reader(labels=True)


def as_numbers_or_classes(reader: DataReader) -> Dataset:
    """Read numbers as they are, and text as the names of classes."""
    try:
        return reader(labels=False)
    except DataError:
        return reader(labels=True)


def as_two_classes(reader: DataReader) -> Dataset:
    """Read probabilities of "yes", with a column for each question, or else the labels of two classes."""
    data = as_numbers_or_classes(reader)
    if not has_labels(data) and 0 <= data.y.min() <= data.y.max() <= 1:
        return data
    if not has_labels(data) and data.y.shape[1] == 1 and len(np.unique(data.y)) == 2:
        data = read_data(data, labels=True)
    if not (has_labels(data) and data.y.shape[1] == 2):
        raise DataError(
            "Binary cross-entropy needs the labels of two classes, or numbers from 0 to 1. For more classes use "
            "`loss='cross_entropy'`, and for other numbers `loss='mse'`."
        )
    return second_class(data)


def has_labels(data: Dataset) -> bool:
    """Tell whether the columns of the targets stand for one column of class labels."""
    return data._has_one_target and data.y.shape[1] > 1


def second_class(data: Dataset) -> Dataset:
    """Turn the labels of two classes into one column, which is 1 for the second."""
    first, second = data.outputs
    notes = [] if data.outputs == ("0", "1") else [f"The class {second!r} counts as 1, and {first!r} as 0."]
    return replace(data, y=data.y[:, 1:], outputs=(second,), notes=(*data.notes, *notes))
