"""Open a file of any supported format as a ``Table``. The content decides the format, and nothing is unpickled."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from condensation.analysis.data._named_arrays import from_arrays, matlab_arrays, npz_arrays
from condensation.analysis.data._table import Table, Target, from_frame
from condensation.analysis.data._text import read_text
from condensation.analysis.data._workbook import read_workbook
from condensation.core import CondensationError, DataError, some_of

MOST_TEXT_BYTES = 500_000_000  # also for a workbook or a compressed file, once unpacked
MOST_ARCHIVE_BYTES = 8_000_000_000
_START = 512  # bytes that tell the format
_SAVE_AS = "Save it as CSV, xlsx, Parquet, .npy or .npz."
_REFUSED = {
    rb"\x80[\2-\5]": f"a pickle, which could run code. {_SAVE_AS}",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as xlsx without a password, or as CSV.",
    rb"MATLAB 7\.3": "a MATLAB file of version 7.3. Save it with save(..., '-v7').",
    rb"\x89HDF": f"an HDF5 file. {_SAVE_AS}",
    rb"CDF[\1\2]": f"a NetCDF file. {_SAVE_AS}",
    rb"SQLite format": f"an SQLite database. {_SAVE_AS}",
    rb"RD[XA][23]\n|X\n\0\0\0": "a file of R. Save it with write.csv.",
    rb"%PDF-": f"a PDF. {_SAVE_AS}",
    rb'\s*(\[\s*\{|\[\s*\[\s*[-\d"\[]|\{\s*")': f"JSON. {_SAVE_AS}",
    rb"(?i)\s*<(!doctype|html|\?xml)": f"a web page or XML, as a failed download may be. {_SAVE_AS}",
    rb"(?s).{257}ustar|7z\xbc\xaf|Rar!\x1a": "an archive. Unpack it, and name the table in it.",
}


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_COMPRESSED: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\(\xb5/\xfd": _open_zstd,
}


@dataclass(frozen=True)
class Options:
    """The keywords of ``read_data`` that bear on a table."""

    target: Target
    columns: Target
    exclude: Target
    one_hot: Target
    sample_weight: Any
    labels: bool
    drop_incomplete: bool
    delimiter: str | None
    decimal: str | None
    header: bool | None
    encoding: str | None
    sheet: str | int | None


def read_table(path: Path, options: Options) -> Table:
    if "\0" in str(path):
        raise DataError(f"The path {str(path)!r} holds a null character. Remove it.")
    try:
        file = path.open("rb")
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path, or try sample:fig5.") from error
    with file:
        try:
            return _read(str(path), file if file.seekable() else _in_memory(str(path), file), options)
        except (CondensationError, MemoryError):
            raise
        except Exception as error:  # each library has its own errors for a damaged file
            raise DataError(
                f"Cannot read {path}: {str(error).rstrip('.')}. If it is damaged or cut short, fetch it again. If it "
                "holds Python objects, save it with plain numbers: nothing is unpickled."
            ) from error


def _read(source: str, file: IO[bytes], options: Options, *, is_unpacked: bool = False) -> Table:
    start = file.read(_START)
    file.seek(0)
    for pattern, kind in _REFUSED.items():
        if re.match(pattern, start):
            raise DataError(f"{source} is {kind}")
    for pattern, unpack in _COMPRESSED.items():
        if re.match(pattern, start) and not is_unpacked:
            return _read(source, _in_memory(source, unpack(file)), options, is_unpacked=True)
    if start.startswith(b"PK\x03\x04"):
        return _read_archive(source, file, options, is_unpacked)
    if start.startswith((b"PAR1", b"ARROW1", b"FEA1")) and b"\0" in start:  # a column of a text may be called PAR1
        import pandas as pd

        frame = pd.read_parquet(file) if start.startswith(b"PAR1") else pd.read_feather(file)
        table = from_frame(frame, source)
        table.notes += [f"The index {name!r} is no column, and was left out." for name in frame.index.names if name]
        return table
    if start.startswith(b"\x93NUMPY"):
        array = np.load(file) if isinstance(file, io.BytesIO) else np.load(source, mmap_mode="r")
        return _laid_out(source, {"": array}, options)
    if start.startswith(b"MATLAB 5") or (source.lower().endswith(".mat") and b"\0" in start):
        return _laid_out(source, matlab_arrays(source, file), options)
    _check_size(source, file.seek(0, io.SEEK_END), MOST_TEXT_BYTES)
    file.seek(0)
    return read_text(source, file, options.delimiter, options.decimal, options.header, options.encoding)


def _read_archive(source: str, file: IO[bytes], options: Options, is_unpacked: bool) -> Table:
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
        # macOS adds hidden files to an archive.
        members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX|(^|/)\.", name)]
        if "xl/workbook.xml" in members:
            _check_size(source, size, MOST_TEXT_BYTES)
            return read_workbook(source, file, options.header, options.sheet)
        if all(name.endswith(".npy") for name in members):
            _check_size(source, size, MOST_ARCHIVE_BYTES)
            file.seek(0)
            return _laid_out(source, npz_arrays(source, file), options)
        if len(members) == 1 and not is_unpacked:
            return _read(source, _in_memory(source, archive.open(members[0])), options, is_unpacked=True)
    if "content.xml" in members or any(name.endswith("data.pkl") for name in members):
        kind = "an OpenDocument file" if "content.xml" in members else "a pickle of torch, which could run code"
        raise DataError(f"{source} is {kind}. {_SAVE_AS}")
    raise DataError(f"{source} is an archive of {some_of(members)}. Unpack it, and name the table in it.")


def _laid_out(source: str, arrays: dict[str, Any], options: Options) -> Table:
    return from_arrays(source, arrays, options.target, options.columns, options.exclude)


def _in_memory(source: str, stream: IO[bytes]) -> io.BytesIO:
    held = io.BytesIO()
    while piece := stream.read(2**22):
        held.write(piece)
        _check_size(source, held.tell(), MOST_TEXT_BYTES)
    held.seek(0)
    return held


def _check_size(source: str, size: int, most: int) -> None:
    if size > most:
        raise DataError(f"{source} passes the limit of {most:,} bytes. Save it as .npy, which is streamed.")
