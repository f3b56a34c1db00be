"""Read delimited text: settle its layout on a sample, and hand the body to pandas."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from condensation.analysis.data._body import Body
from condensation.analysis.data._cells import MISSING, NO_LABEL, Cells
from condensation.analysis.data._comments import COMMENT, comments_in, headers_in, is_row, with_hashes_quoted
from condensation.analysis.data._delimiter import find_delimiter, named_delimiter, rows_of
from condensation.analysis.data._layout import SAMPLE, Rows, lay_out
from condensation.analysis.data._table import Table, option
from condensation.core import DataError

# Where several fit, the lowest is taken: any UTF-8 text also reads as Windows-1252, but garbled.
_ENCODINGS = {"utf_32": 0, "utf_16": 0, "utf_8": 1, "cp1252": 2, "latin_1": 3, "utf_16_le": 4, "utf_16_be": 4}
_GAP_OR_CLASS = MISSING - NO_LABEL
_LONG_LINE, _MOST_LONG_LINES = 500, 16  # a wide table shows its layout in fewer rows


def read_text(
    source: str, file: IO[bytes], delimiter: str | None, decimal: str | None, header: bool | None, encoding: str | None
) -> Table:
    content, notes = _as_utf8(source, file, encoding)
    if declared := re.match(rb'"?sep=(.)"?(?=\r?\n|$)', content):  # Excel's hint
        delimiter, content = delimiter or declared[1].decode(), content[declared.end() :]
    head = _sample(content)
    has_hashes = content.startswith(b"#") or b"\n#" in content
    if not delimiter:
        has_rows = sum(any(map(str.isdigit, line)) for line in head) > 2
        delimiter = find_delimiter(head if has_rows or not has_hashes else _sample(re.sub(rb"(?m)^#\b", b"", content)))
    delimiter = named_delimiter(delimiter)
    if not delimiter.isascii():  # pandas' quick parser takes one byte
        content, delimiter = content.replace(delimiter.encode(), b"\1"), "\1"
    is_quoted = bool(head) and head[-1].startswith('"')
    doubts: list[str] = []
    if has_hashes:
        content, doubts = with_hashes_quoted(content, _first_rows(source, content, head, delimiter), delimiter)
        head = _sample(content)
    rows = _first_rows(source, content, head, delimiter)
    comments = dict(comments_in(itertools.islice(io.BytesIO(content), len(head))))
    layout = lay_out(source, rows, header, headers_in(comments, delimiter), quoted=is_quoted)
    body = Body(source, content, layout, delimiter)
    if body.has_skipped_lines or comments:
        among_rows = comments_in(io.BytesIO(content)) if body.has_skipped_lines else comments.items()
        inside = (line for line, words in among_rows if line > layout.body[0][0] or is_row(words, delimiter))
        if first := next(inside, None):
            notes += [f"Lines that begin as comments were left out, first line {first}.", *doubts]
    del content
    columns, marks = body.columns(decimal)
    dashed = {k for _, cells in layout.body for k, cell in enumerate(cells) if cell.lower() in _GAP_OR_CLASS}
    used = layout.used(
        [k in dashed or isinstance(one, Cells) or not np.isnan(one).all() for k, one in enumerate(columns)]
    )

    def locate(row: int) -> tuple[str, list[str]]:
        line, cells = next(itertools.islice(body.rows(), row, None))
        return f"line {line}", [cells[k] if k < len(cells) else "" for k in used]

    names = [layout.names[k] for k in used]
    table = Table(source, names, [columns[k] for k in used], notes + layout.notes, locate, delimiter, marks)
    table.as_written = lambda wanted: body.as_written([used[k] for k in wanted])
    return table


def _first_rows(source: str, content: bytes, head: list[str], delimiter: str) -> Rows:
    n_filled = sum(bool(line.strip()) for line in head)
    return list(itertools.islice(rows_of(source, _lines(content), delimiter), n_filled))


def _as_utf8(source: str, file: IO[bytes], encoding: str | None) -> tuple[bytes, list[str]]:
    """Return the text with lines that end in LF or CR LF, and a note if its encoding was a guess."""
    text, found = _decoded(source, file.read(), encoding)
    if "\0" in text:
        raise DataError(
            f"{source} is not text, nor any format that is read. Save it as CSV, or set {option('encoding')}."
        )
    content = text.lstrip("\ufeff").rstrip("\x1a").encode()
    if b"\r" in content:
        content = re.sub(rb"\r(?!\n)", b"\n", content)
    if encoding or found.startswith("utf") or text.isascii():
        return content, []
    return content, [
        f"The file is not UTF-8, and was read as {found}. If its names look wrong, set {option('encoding')}."
    ]


def _decoded(source: str, raw: bytes, encoding: str | None) -> tuple[str, str]:
    import charset_normalizer

    try:
        if encoding:
            return raw.decode(encoding), encoding
        # A table is mostly digits and punctuation, which the default threshold takes for a mess.
        # UTF-16 that is read as UTF-8 scores 4.
        matches = charset_normalizer.from_bytes(raw, cp_isolation=list(_ENCODINGS), threshold=3.5)
        match = min(matches, key=lambda one: _ENCODINGS[one.encoding])
    except (ValueError, LookupError) as error:
        kind = f"text in {encoding}" if encoding else "text, nor any format that is read"
        raise DataError(f"{source} is not {kind}. Save it as CSV, or set {option('encoding')}.") from error
    return str(match), match.encoding


def _lines(content: bytes) -> Iterator[str]:
    """Yield each line, and an empty one for a comment."""
    is_in_quotes = False
    for line in io.BytesIO(content):
        is_comment = not is_in_quotes and re.match(COMMENT, line)
        is_in_quotes ^= not is_comment and line.count(b'"') % 2 == 1
        yield "" if is_comment else line.decode().rstrip("\r\n")


def _sample(content: bytes) -> list[str]:
    """Return the first lines, up to the last one that the layout is judged from."""
    lines: list[str] = []
    filled = long = end = 0
    for line in _lines(content):
        lines.append(line)
        if line.strip(" \t,;"):
            filled, end = filled + 1, len(lines)
            long += len(line) > _LONG_LINE
        if filled == SAMPLE or long == _MOST_LONG_LINES:
            break
    return lines[:end]
