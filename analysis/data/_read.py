"""Data intake: pairs, tables, files, datasets and loaders become one checked ``Dataset``."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from condensation.analysis.data._dataset import DataLike, Dataset, as_sample_weight, class_rows, from_pair, names_of
from condensation.analysis.data._formats import Options, read_table
from condensation.analysis.data._from_table import from_table
from condensation.analysis.data._population import Population, rows_of_population
from condensation.analysis.data._samples import SAMPLES
from condensation.analysis.data._table import Table, Target, as_column, from_frame
from condensation.core import Array, DataError, check_choice, random_state_kept, shows_progress, some_of, to_numpy


@shows_progress("reading data")
def read_data(
    data: DataLike,
    *,
    target: Target = None,
    columns: Target = None,
    exclude: Target = None,
    one_hot: Target | bool = None,
    labels: bool = False,
    sample_weight: Any = None,
    drop_incomplete: bool = False,
    standardize: bool = False,
    standardize_target: bool = False,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
) -> Dataset:
    """Read and check data, with the options that settle what a file leaves open.

    ``target`` (default: the last column), ``columns`` (default: the others) and ``exclude`` hold names or
    positions. ``one_hot`` names columns that become one input for each of their values; ``True`` takes every
    column of text. With ``labels`` the target holds classes. ``standardize`` gives each input mean 0 and
    variance 1, and ``standardize_target`` each target. ``sample_weight`` is a column, or an array, by which each
    row counts in a loss. The last five are found from the file unless given.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"id": [7, 8, 9], "sex": ["f", "m", "f"], "age": [31, 45, 27], "y": [1.0, 0.5, 2.0]})
    >>> read_data(frame, exclude="id", one_hot=True).inputs
    ('sex=f', 'sex=m', 'age')
    """
    for name, text in (("delimiter", delimiter), ("encoding", encoding)):
        if not isinstance(text, str | None):
            raise DataError(f"`{name}` must be text, not {text!r}.")
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    if labels and standardize_target:
        raise DataError("A target of classes cannot be standardised. Leave out `standardize_target`.")
    target, columns, exclude, one_hot = (_plain(wanted) for wanted in (target, columns, exclude, one_hot))
    options = Options(
        target=target,
        columns=columns,
        exclude=exclude,
        one_hot=one_hot,
        labels=labels,
        sample_weight=sample_weight,
        drop_incomplete=drop_incomplete,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
        encoding=encoding,
        sheet=sheet,
    )
    keywords = vars(options) | {"standardize": standardize, "standardize_target": standardize_target}
    # For `header`, False says something, and is not the default.
    given = {name: one for name, one in keywords.items() if one is not None and (one is not False or name == "header")}
    if not isinstance(sample_weight, str | int):  # an array is too long for the call that an error suggests
        given.pop("sample_weight", None)
    if (population := as_population(data)) is not None:
        if unsuited := [name for name in given if name != "labels"]:
            raise DataError(f"`{unsuited[0]}` does not suit a population. Leave it out, and write it into the formula.")
        data = rows_of_population(population)
    found = _read(data, options, given)
    if standardize:
        x, notes = _standardised(found.x, found.inputs)
        notes.insert(0, "The inputs were standardised, and directions refer to those.")
        found = dataclasses.replace(found, x=x, notes=(*found.notes, *notes))
    if standardize_target:
        y, notes = _standardised(found.y, found.outputs)
        notes.insert(0, "The target was standardised, and losses refer to that.")
        found = dataclasses.replace(found, y=y, notes=(*found.notes, *notes))
    return found


def as_population(data: DataLike, **settings: Any) -> Population | None:
    """Return the population that ``data`` is, or that it spells as "population:FORMULA"."""
    if isinstance(data, str) and data.startswith("population:"):
        return Population(data.removeprefix("population:"), **settings)
    return data if isinstance(data, Population) else None


def _plain(wanted: Any) -> Any:
    """Turn an array, a pandas Index or a generator of names into a list."""
    if hasattr(wanted, "tolist"):
        return wanted.tolist()
    return list(wanted) if np.iterable(wanted) and not isinstance(wanted, str) else wanted


def _read(data: DataLike, options: Options, given: dict[str, Any]) -> Dataset:
    if isinstance(data, str) and data.startswith("sample:"):
        if data[7:] not in SAMPLES:
            raise DataError(f"There is no {data}. Choose from {', '.join(f'sample:{name}' for name in SAMPLES)}.")
        data = SAMPLES[data[7:]]()
    if isinstance(data, str | os.PathLike):
        return from_table(read_table(Path(os.path.expanduser(data)), options), options, given, repr(os.fspath(data)))
    if _is_frame(data):
        return from_table(from_frame(data), options, given, "data")
    is_pair = isinstance(data, tuple) and len(data) == 2
    for_tables = [
        name
        for name in ("target", "columns", "exclude", "one_hot", "drop_incomplete", "sample_weight")
        if name in given
    ]
    if is_pair and _is_frame(data[0]) and "target" not in given and (for_tables or _has_text(data[0])):
        return from_table(_with_target(*data), options, given, "data")
    if for_tables:
        raise DataError(f"`{for_tables[0]}` suits a table or a file, but the data is neither. Leave it out.")
    if is_pair:
        return from_pair(data[0], data[1], options.labels, weights=options.sample_weight)
    if isinstance(data, Dataset):
        if options.sample_weight is not None:
            data = dataclasses.replace(data, sample_weight=as_sample_weight(options.sample_weight, len(data.x)))
        return _with_classes(data) if options.labels else data
    if any(kind.__module__.startswith("torch.utils.data") for kind in type(data).__mro__):
        return from_pair(*_drain(data), options.labels, weights=options.sample_weight)
    kind = f"a tuple of {len(data)}" if isinstance(data, tuple) else type(data).__name__
    raise DataError(
        f"`data` must be a tuple (X, y), a DataFrame, a file path, a Population or a torch Dataset, not {kind}."
    )


def _is_frame(data: object) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def _has_text(frame: Any) -> bool:
    return any(kind.kind not in "fiub" for kind in frame.dtypes)


def _with_target(frame: Any, y: Any) -> Table:
    """Make one table of a frame of inputs and its targets."""
    targets = to_numpy("y", y)
    if targets.ndim not in (1, 2) or len(targets) != len(frame) or not targets.size:
        raise DataError(
            f"X needs a row for each target: shapes (n, d) and (n,), not {frame.shape} and {targets.shape}."
        )
    targets = targets.reshape(len(targets), -1)
    table = from_frame(frame)
    table.usual_target = list(range(len(table.names), len(table.names) + targets.shape[1]))
    table.names += names_of(y, "y", targets.shape[1])
    table.columns += [as_column(column) for column in targets.T]
    return table


def _with_classes(data: Dataset) -> Dataset:
    if len(data.outputs) == 1:
        found = from_pair(data.x, data.y, True, data.inputs, weights=data.sample_weight)
        of_population = {"_population": data._population, "_exact_order": data._exact_order}
        data = dataclasses.replace(found, notes=(*data.notes, *found.notes), **of_population)
    return dataclasses.replace(data, y=class_rows(data.y)[0])


def _standardised(values: Array, names: tuple[str, ...]) -> tuple[Array, list[str]]:
    values = values.astype(float, copy=False)
    values = values / np.maximum(np.abs(values).max(axis=0), 1e-300)  # so that no square overflows
    is_constant = np.ptp(values, axis=0) == 0
    scaled = np.where(is_constant, 0, values - values.mean(axis=0)) / np.where(is_constant, 1, values.std(axis=0))
    constant = [name for name, is_so in zip(names, is_constant, strict=True) if is_so]
    return scaled, [f"Constant columns became 0: {some_of(constant)}."] if constant else []


def _drain(source: Any) -> tuple[Any, Any]:
    """Collect the (x, y) items of a torch Dataset, or the batches of a DataLoader."""
    batched = getattr(source, "batch_sampler", None) is not None
    with random_state_kept(loader=source):
        items = list(source) if hasattr(source, "__iter__") else [source[k] for k in range(len(source))]
    if not items or any(not isinstance(item, tuple | list) or len(item) != 2 for item in items):
        raise DataError("A Dataset or DataLoader must yield pairs (x, y), and at least one.")
    join = np.concatenate if batched else np.stack
    try:
        x, y = (join([to_numpy("the data", item[k]) for item in items]) for k in (0, 1))
    except ValueError as error:
        raise DataError(f"The samples differ in shape ({error}). Pad or crop them to one shape.") from error
    return x, y
