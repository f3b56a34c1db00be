"""Lay the arrays of an .npy, .npz or .mat file side by side, and tell the target from the inputs by their names."""

import math
import re
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.data._table import Table, Target, as_column, listed, option
from condensation.core import DataError, some_of

_TRAINING = {"train", "training", "trn", "tr"}
_HELD_OUT = {"test", "testing", "tst", "te", "val", "valid", "validation", "dev", "eval"}
_TARGET_WORDS = {
    "label",
    "labels",
    "lbl",
    "target",
    "targets",
    "output",
    "outputs",
    "response",
    "class",
    "classes",
    "ys",
    "gt",
}
_INPUT_WORDS = {"x", "xs", "data", "image", "images", "img", "imgs", "features", "input", "inputs"}
_PLAIN_Y = ("y", "Y")
_SPLIT = "|".join(sorted(_TRAINING | _HELD_OUT))
_MOST_UNPACKED = 1_000_000_000  # entries, which take 8 GB


def matlab_arrays(source: str, file: IO[bytes]) -> dict[str, NDArray[Any]]:
    """Return the variables of a .mat file, and the fields of its structs."""
    import scipy.io

    found = {}
    variables = scipy.io.loadmat(file, simplify_cells=True)
    n_structs = sum(isinstance(value, dict) for value in variables.values())
    for name, value in variables.items():
        if isinstance(value, scipy.io.matlab.MatlabOpaque):
            raise DataError(
                f"{source} holds a MATLAB table or object. Save it with writetable, or save table2array of it."
            )
        if name.startswith("__"):
            continue
        for field, array in value.items() if isinstance(value, dict) else [(name, value)]:
            is_taken = field != name and (n_structs > 1 or field in variables)
            found[f"{name}.{field}" if is_taken else field] = _dense(source, array)
    return found


def npz_arrays(source: str, file: IO[bytes]) -> dict[str, NDArray[Any]]:
    """Return the arrays of an .npz file, or the one matrix that ``scipy.sparse.save_npz`` has spread over several."""
    import scipy.sparse

    arrays = np.load(file)
    if not {"data", "format", "shape"} <= set(arrays):
        return dict(arrays)
    file.seek(0)
    return {"": _dense(source, scipy.sparse.load_npz(file))}


def _dense(source: str, array: Any) -> NDArray[Any]:
    if not hasattr(array, "toarray"):
        try:
            return np.asarray(array)
        except ValueError:  # cells of different shapes have no rows, and are left out as a single number is
            return np.array(None)
    if math.prod(array.shape) > _MOST_UNPACKED:
        raise DataError(
            f"{source} holds a sparse matrix of shape {array.shape}, past the limit of {_MOST_UNPACKED:,} entries for "
            "making one dense. Save fewer rows or columns."
        )
    return np.asarray(array.toarray())


def from_arrays(
    source: str, arrays: Mapping[str, NDArray[Any]], target: Target, columns: Target, exclude: Target
) -> Table:
    """Arrays of a test set, and those that have not a row for each sample, are left out with a note."""
    if len(arrays) == 1 and (fields := (only := next(iter(arrays.values()))).dtype.names):
        arrays = {name: only[name] for name in fields}
    shapes = {name: array.shape for name, array in arrays.items()}
    targets, inputs, excluded = (_arrays_named(shapes, wanted) for wanted in (target, columns, exclude))
    table = Table(source, [], [])
    usable = [name for name, shape in shapes.items() if shape and math.prod(shape) and name not in excluded]
    usable = _of_one_set(usable, targets + inputs)
    if not usable:
        raise DataError(f"{source} needs arrays with a row for each sample, such as X and y, not {shapes}.")
    usable.sort(key=lambda name: (_is_y(name), name in _PLAIN_Y))
    main = targets[0] if targets and targets[0] in usable else _target_among(source, usable, shapes, inputs)
    n_rows = _n_samples(shapes[main], [shapes[name] for name in usable if name != main])
    fitting = {name: _with_rows(name, arrays[name], n_rows, table.notes) for name in usable}
    kept = {name: array for name, array in fitting.items() if array is not None}
    if len(kept) == 1 < len(usable) and (len(shapes[main]) == 1 or _is_y(main) or _is_target(main)):
        kept = {}
    if not kept or not set(targets + inputs) - set(excluded) <= set(kept):
        raise DataError(
            f"{source} needs arrays with the same rows, such as X and y, not {shapes}. Choose or save those."
        )
    # Beside a target that is called just y, an array with other rows cannot be meant.
    rivals = [name for name in (kept if main in _PLAIN_Y else usable) if _is_y(name)]
    if len(rivals) > 1 and not set(rivals) <= {*targets, main}:
        _require_choice(source, rivals, target, columns)
    if left_out := [repr(name) for name in arrays if name not in kept and name not in excluded]:
        table.notes.append(f"Left out, as held-out data or for their rows: {some_of(left_out)}.")
    for name, array in kept.items():
        _append(table, name, array, has_prefix=len(kept) > 1)
    table.groups |= {name.casefold(): [] for name in excluded}
    if len(kept) > 1:
        table.usual_target = table.groups[main.casefold()]
        if target is None and not _is_y(main):
            table.notes.append(f"The array {main!r} was taken for the target.")
    return table


def _require_choice(source: str, rivals: list[str], target: Target, columns: Target) -> None:
    """Refuse to guess among several arrays that are named like y, or to take the spare ones for inputs."""
    if columns is not None and (target or "y" in rivals):
        return
    raise DataError(
        f"{source} holds several arrays that may be the target: {rivals}. Choose the `target`, and the inputs "
        f"with {option('columns')}."
    )


def _words(name: str) -> set[str]:
    """Cut x_train, trainX or Xtrain into x and train."""
    spaced = re.sub(rf"(?<=[a-z])(?=[A-Z])|(?<=^[xXyY])(?=(?:{_SPLIT})$)", " ", name).lower()
    return set(re.findall(r"[a-z]+", re.sub(rf"^({_SPLIT})([xy])$", r"\1 \2", spaced)))


def _is_y(name: str) -> bool:
    return name.lower().split("_")[0] == "y" or (_stem(name) == {"y"} != _words(name))


def _stem(name: str) -> set[str]:
    """Return the words of a name without those that name a set of samples."""
    return _words(name) - _TRAINING - _HELD_OUT


def _is_target(name: str) -> bool:
    return len(_stem(name)) == 1 and _stem(name) <= _TARGET_WORDS


def _n_samples(target: tuple[int, ...], others: list[tuple[int, ...]]) -> int:
    """Count the target's rows, or its columns if only those match another array's."""
    has_rows = any(target[0] in (shape[0], shape[-1]) for shape in others)
    return target[-1] if not has_rows and any(shape[-1] == target[-1] for shape in others) else target[0]


def _arrays_named(shapes: Mapping[str, object], wanted: Target) -> list[str]:
    parts = [part.strip() for one in listed(wanted) for part in str(one).split(",")]
    exact = [part for part in parts if part in shapes]
    return exact + [
        name for part in parts for name in shapes if part not in shapes and name.casefold() == part.casefold()
    ]


def _of_one_set(names: list[str], asked_for: list[str]) -> list[str]:
    """Keep the training set, or the held-out set that was asked for."""
    trained = [_stem(name) for name in names if not _words(name) & _HELD_OUT]
    # A name such as test_score marks no test set, unless it has a twin.
    held_out = {name: _words(name) & _HELD_OUT if _stem(name) in trained else set() for name in names}
    wanted = next((held_out[name] for name in asked_for if held_out.get(name)), set())
    chosen = [name for name in names if held_out[name] == wanted or name in asked_for]
    return chosen if len(chosen) > 1 else names


def _target_among(source: str, names: list[str], shapes: Mapping[str, tuple[int, ...]], inputs: list[str]) -> str:
    """Take y, or an array with a name such as labels, or else the last one that is not named as inputs are."""
    names = [name for name in names if name not in inputs] or names
    if _is_y(names[-1]):
        return names[-1]
    rows = max(shapes[name][0] for name in names)  # a shorter array lists something else, such as the features
    names = [name for name in names if shapes[name][0] == rows or _is_target(name)]
    named = [name for name in names if _is_target(name)]
    if len(named) > 1:
        raise DataError(f"{source} holds several arrays that may be the target: {named}. Choose the `target`.")
    return (named or [name for name in names if not (_stem(name) and _stem(name) <= _INPUT_WORDS)] or names)[-1]


def _with_rows(name: str, array: NDArray[Any], rows: int, notes: list[str]) -> NDArray[Any] | None:
    if len(array) == rows:
        return array
    if array.ndim > 1 and array.shape[-1] == rows:  # as MATLAB's networks have their samples
        notes.append(f"The array {name!r} has its samples along its last axis, and was turned.")
        return np.moveaxis(array, -1, 0)
    return None


def _append(table: Table, name: str, array: NDArray[Any], *, has_prefix: bool) -> None:
    block, first = array.reshape(len(array), -1), len(table.names)
    prefix = name if has_prefix else ""
    table.names += [name or "0"] if array.ndim == 1 else [f"{prefix}{k}" for k in range(block.shape[1])]
    table.columns += [as_column(block[:, k]) for k in range(block.shape[1])]
    table.groups[name.casefold()] = list(range(first, len(table.names)))
    table.blocks[first] = block
