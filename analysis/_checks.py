"""Checks at the door: settings and arrays, with messages that say what was expected."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from condensation.multiplicity._errors import DataError, SettingError

Array: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]
Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None

EPS = float(np.finfo(np.float64).eps)
BLOCK = 2_000_000  # numbers in the largest temporary array


def sample_stride(rows: int, columns: int) -> int:
    """Every so many rows make a sample that fits one block."""
    return -(-rows // max(BLOCK // columns, 256))


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: object, *, least: int = 1, most: float = math.inf, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"`{name}` must be a whole number, {least} or more, not {value!r}.")
    if int(value) > most:
        raise SettingError(f"`{name}` is {int(value):,}, past the limit of {most:,}. Lower it.")


def check_positive(name: str, value: object, *, or_zero: bool = False, optional: bool = False) -> None:
    if value is None and optional:
        return
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        raise SettingError(f"`{name}` must be a finite number, {'0 or more' if or_zero else 'above 0'}, not {value!r}.")


def generator(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise SettingError(f"`rng` must be a whole number from 0, a Generator or None, not {rng!r}.") from error


def precision_of(value: Any) -> float:
    """Return the relative rounding of the number type that an array, a tensor or a table came in."""
    kinds = str(list(value.dtypes)) if hasattr(value, "columns") else str(getattr(value, "dtype", ""))
    known = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
    return next((eps for name, eps in known.items() if name in kinds.lower()), EPS)


def to_numpy(name: str, value: Any) -> NDArray[Any]:
    """Unwrap tensors, pandas objects, sparse matrices and nested lists, keeping their number type."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().to_dense()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    elif hasattr(value, "toarray"):
        value = value.toarray()
    elif isinstance(value, np.ma.MaskedArray):
        value = np.where(value.mask, np.nan, value.data)
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [to_numpy(name, row) for row in value]
    try:
        return np.asarray(value)
    except ValueError as error:
        raise DataError(f"The rows of {name} differ in length. Give every row the same length.") from error


def as_inputs(name: str, value: Any) -> NDArray[Any]:
    """Check like ``as_floats``, but leave a large array in its own number type, and so uncopied."""
    array = to_numpy(name, value)
    if array.size <= BLOCK or array.dtype.kind not in "fiub":
        return as_floats(name, value)
    step = max(1, 4 * BLOCK * len(array) // array.size)
    for start in range(0, len(array) if array.dtype.kind == "f" else 0, step):
        flat = array[start : start + step].ravel("K")
        with np.errstate(all="ignore"):
            if array.itemsize < 4 or not np.isfinite(flat @ flat):  # the quickest pass over the numbers
                as_floats(name, array[start : start + step], first_row=start)
    return array


def as_floats(name: str, value: Any, *, first_row: int = 0) -> Array:
    """Return finite float64 numbers, or say which entry is not one. Rows count from ``first_row``."""
    array = to_numpy(name, value)
    if array.dtype.kind in "cmM":
        raise DataError(f"{name} holds {array.dtype} values. Convert them to real numbers.")
    try:
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        where = next(i for i, entry in np.ndenumerate(array) if not _is_float(entry))
        entry = array[where].item() if array.dtype.kind in "US" else array[where]
        raise DataError(
            f"{name} holds {entry!r}{_place(value, where, first_row)}, which is not a number. Encode or drop it."
        ) from error
    if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        where = tuple(np.argwhere(~np.isfinite(array))[0])
        raise DataError(f"{name} holds {array[where]}{_place(value, where, first_row)}. Drop or fill such entries.")
    return array


def _is_float(entry: Any) -> bool:
    try:
        float(entry)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _place(value: Any, where: tuple[int, ...], first_row: int) -> str:
    if len(where) < 2:
        return f" in row {first_row + where[0]}" if where else ""
    column = repr(value.columns[where[1]]) if hasattr(value, "columns") else where[1]
    return f" in row {first_row + where[0]}, column {column}"
