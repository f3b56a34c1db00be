"""Turn what users pass as arrays into checked numpy arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from condensation.core._errors import DataError, NotANumberError

Array: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]

EPS = float(np.finfo(np.float64).eps)
BLOCK = 2_000_000  # numbers in the largest temporary array

# Two ways to the same result differ by less than this part of it, through rounding alone.
FLOAT64_NOISE = 1e-12
FLOAT32_NOISE = 1e-6  # after a few operations
FLOAT32_SUM_NOISE = 1e-3  # after a whole model's sums, taken in another order
FLOAT16_NOISE = 0.02  # of bfloat16 too


def sample_stride(rows: int, columns: int) -> int:
    """Every so many rows make a sample that fits one block."""
    return -(-rows // max(BLOCK // columns, 256))


def precision_of(value: Any) -> float:
    """Return the relative rounding of the number type that an array, a tensor or a table came in."""
    kinds = set(value.dtypes) if hasattr(value, "columns") else {getattr(value, "dtype", "")}
    # Arrow's and pandas' own types name the numpy type behind them. A numpy type's name has no byte order.
    plain = (getattr(kind, "numpy_dtype", kind) for kind in kinds)
    names = str([kind.name if isinstance(kind, np.dtype) else str(kind) for kind in plain]).lower()
    known = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
    return next((eps for name, eps in known.items() if name in names), EPS)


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


def in_float64(tensor: Any) -> Any:
    """Convert a tensor on its own device, or on the CPU if that has no float64, as Apple's MPS has not."""
    try:
        return tensor.double()
    except TypeError:
        return tensor.cpu().double()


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
    """Return finite float64 numbers, or say which entry is not one. Rows count from ``first_row``.

    Unless it is large the array is a copy, so that no result changes when its caller's array does.
    """
    array = to_numpy(name, value)
    if array.dtype.kind in "cmM":
        raise DataError(f"{name} holds {array.dtype} values. Convert them to real numbers.")
    try:
        array = array.astype(np.float64, copy=array.size <= BLOCK)
    except (TypeError, ValueError, OverflowError) as error:
        where = next(i for i, entry in np.ndenumerate(array) if not _is_float(entry))
        entry = array[where].item() if array.dtype.kind in "US" else array[where]
        raise NotANumberError(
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
