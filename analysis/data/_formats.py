"""Open a file of any supported format as a ``Table``. The content decides the format, and nothing is unpickled."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.data._layout import lay_out, usual_width
from condensation.analysis.data._table import Column, Table, from_frame, names_a_target, option
from condensation.analysis.data._text import read_text
from condensation.core import CondensationError, DataError, precision_of

MOST_TEXT_BYTES = 500_000_000  # also for a workbook, once unpacked
MOST_ARCHIVE_BYTES = 8_000_000_000
_REFUSED = {
    b"\x80": "a pickle, which could run code",
    b"\xd0\xcf\x11\xe0": "an old Excel file",
    b"\x1f\x8b": "compressed",
    b"\x89HDF": "an HDF5 file",
}


def read_table(
    path: Path, delimiter: str | None, header: bool | None, encoding: str | None, sheet: str | int | None
) -> Table:
    if "\0" in str(path):
        raise DataError(f"The path {str(path)!r} holds a null character. Remove it.")
    try:
        with path.open("rb") as file:
            start = file.read(6)
            if not start.startswith((b"PK\x03\x04", b"PAR1", b"\x93NUMPY")):
                _refuse_other_formats(path, start)
                _check_size(path, path.stat().st_size, MOST_TEXT_BYTES)
                raw = start + file.read(MOST_TEXT_BYTES)
                return read_text(str(path), raw, delimiter, header, encoding)
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path, or try sample:fig5.") from error
    try:
        return _binary(path, start, header, sheet)
    except CondensationError:
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        raise DataError(
            f"Cannot read {path}: {str(error).rstrip('.')}. "
            "Save it again with plain numbers; Python objects are never unpickled."
        ) from error


def _refuse_other_formats(path: Path, start: bytes) -> None:
    if start.startswith(b"\x80") and start[1:2] not in b"\2\3\4\5":
        return  # a pickle names its protocol in the second byte, so this is text that starts with a euro sign
    for magic, kind in _REFUSED.items():
        if start.startswith(magic):
            raise DataError(f"{path} is {kind}. Save it as CSV, xlsx, Parquet, .npy or .npz.")


def _check_size(path: Path, size: int, most: int) -> None:
    if size > most:
        raise DataError(f"{path} holds {size:,} bytes, past the limit of {most:,}. Save it as .npy, which is streamed.")


def _binary(path: Path, start: bytes, header: bool | None, sheet: str | int | None) -> Table:
    if start.startswith(b"PAR1"):
        import pandas as pd

        frame = pd.read_parquet(path)
        table = from_frame(frame, str(path))
        table.notes += [f"The index {name!r} is no column, and was left out." for name in frame.index.names if name]
        return table
    if start.startswith(b"\x93NUMPY"):
        return _from_arrays(str(path), {"": np.load(path, mmap_mode="r", allow_pickle=False)})
    with zipfile.ZipFile(path) as archive:
        members, size = archive.namelist(), sum(member.file_size for member in archive.infolist())
    if "xl/workbook.xml" in members:
        _check_size(path, size, MOST_TEXT_BYTES)
        return _from_workbook(path, header, sheet)
    if not all(member.endswith(".npy") for member in members):
        raise DataError(f"{path} is an archive, but neither xlsx nor .npz. Unpack it, or save it as one of those.")
    _check_size(path, size, MOST_ARCHIVE_BYTES)
    with np.load(path, allow_pickle=False) as arrays:
        return _from_arrays(str(path), dict(arrays))


def _from_workbook(path: Path, header: bool | None, sheet: str | int | None) -> Table:
    import openpyxl

    book, sheets = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True), {}
    titles = [page.title.casefold() for page in book.worksheets]
    for k, page in enumerate(book.worksheets):
        if sheet is None or str(sheet).casefold() in (titles[k], None if str(k) in titles else str(k)):
            page.reset_dimensions()
            rows = [(k, [_cell_text(cell) for cell in row]) for k, row in enumerate(page.values, start=1)]
            width = max((len(cells) for _, cells in rows), default=0)
            sheets[page.title] = [(k, cells + [""] * (width - len(cells))) for k, cells in rows if any(cells)]
    tables = [name for name, rows in sheets.items() if usual_width(rows) > 1 and len(rows) > 1]
    if len(tables) != 1:
        raise DataError(
            f"{path} has {len(tables)} such sheets of numbers. Choose {option('sheet')} from {book.sheetnames}."
        )
    return lay_out(f"{path}, sheet {tables[0]!r}", sheets[tables[0]], header)


def _cell_text(cell: object) -> str:
    """Write a fraction with an exponent, so that its point cannot pass for a thousands separator."""
    return "" if cell is None else f"{cell:.17e}" if isinstance(cell, float) and cell % 1 else str(cell).strip()


def _from_arrays(source: str, arrays: dict[str, NDArray[Any]]) -> Table:
    """Lay the arrays side by side. One named y comes last, as the target."""
    arrays = {
        name: arrays[name] for name in sorted(arrays, key=lambda name: (names_a_target(name), name in ("y", "Y")))
    }
    if len(arrays) == 1 and (fields := (only := next(iter(arrays.values()))).dtype.names):
        arrays = {name: only[name] for name in fields}
    shapes = {name: array.shape for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or any(not shape or 0 in shape for shape in shapes.values()):
        raise DataError(f"{source} needs arrays with the same rows, such as X and y, not {shapes}. Save only those.")
    table = Table(source, [], [], precision=max(map(precision_of, arrays.values())))
    for name, array in arrays.items():
        block = array.reshape(len(array), -1)
        prefix, first = name * (len(arrays) > 1), len(table.names)
        table.names += [name or "0"] if array.ndim == 1 else [f"{prefix}{k}" for k in range(block.shape[1])]
        table.columns += [_column(block[:, k]) for k in range(block.shape[1])]
        table.groups[name.casefold()] = list(range(first, len(table.names)))
        table.matrix = block if len(arrays) == 1 and block.dtype.kind in "fiub" else None
    return table


def _column(values: NDArray[Any]) -> Column:
    return values if values.dtype.kind in "fiub" else values.astype(str).tolist()
