"""The rows of a text file, read by pandas once the layout is known."""

import io
import itertools
import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from condensation.analysis.data._cells import MISSING, NO_LABEL, Cells, evidence, is_number, likely_mark
from condensation.analysis.data._comments import COMMENT
from condensation.analysis.data._delimiter import rows_of
from condensation.analysis.data._layout import Layout, too_long
from condensation.analysis.data._table import Column
from condensation.core import DataError, progress

_PIECE = 2**22  # bytes that one thread parses at a time
_LEAST_BYTES_PER_COLUMN = 10_000  # in a piece, since each of its columns has a cost of its own
_MOST_THREADS = 4
# What pandas may read as a gap. In a column of text, "-" or "none" may name a class.
_NO_NUMBER, _NO_LABEL = (
    {spelling for gap in gaps for spelling in (gap, gap.upper(), gap.title())} | {"NaN"} for gaps in (MISSING, NO_LABEL)
)
_SPACE = rb"[ \t\r\f\v]|\xc2\xa0|\xe2\x80[\x80-\x8a\xaf]|\xe3\x80\x80"  # Unicode's too, in UTF-8


def _is_text(cells: Collection[str]) -> bool:
    return any(cell.lower() not in MISSING for cell in cells) and not any(map(is_number, cells))


def _without_comments(content: bytes, delimiter: str) -> bytes:
    """Make comments and rows of empty cells blank lines, unless they lie within a quoted cell."""
    empty_row = rb'(?:%s|" *"|%s)++(?=\n|$)' % (_SPACE, re.escape(delimiter.encode()))
    counted_to = content.find(b"\n") if re.match(COMMENT, content) else 0
    n_quotes = 0

    def blanked(line: re.Match[bytes]) -> bytes:
        nonlocal counted_to, n_quotes
        n_quotes += content.count(b'"', counted_to, line.start())
        counted_to = line.start() if n_quotes % 2 else line.end()
        return line[0] if n_quotes % 2 else b"\n"

    return re.sub(rb"\n(?![0-9-])(?:%s|%s)" % (COMMENT, empty_row), blanked, content)  # digits, for speed


class Body:
    def __init__(self, source: str, content: bytes, layout: Layout, delimiter: str) -> None:
        self._source, self._delimiter, self._width = source, delimiter, len(layout.names)
        self._first_line = layout.body[0][0]
        self._sample = list(itertools.zip_longest(*(cells for _, cells in layout.body), fillvalue=""))
        self._own_marks = [evidence(cells)[0] for cells in self._sample]  # the decimal marks that each column shows
        self._content = _without_comments(content, delimiter)
        self.has_skipped_lines = len(self._content) < len(content)

    def _stream(self) -> IO[bytes]:
        stream = io.BytesIO(self._content)
        for _ in range(self._first_line - 1):
            stream.readline()
        return stream

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Go through the rows slowly, to find the line of a fault."""
        lines = itertools.chain([""] * (self._first_line - 1), map(bytes.decode, self._stream()))
        return rows_of(self._source, lines, self._delimiter)

    def columns(self, decimal: str | None) -> tuple[list[Column], set[str]]:
        """Return the columns, and the decimal marks that the sample shows.

        A column stays text if pandas does not read it as numbers, or might do so with the wrong mark.
        """
        sample_marks = set().union(*self._own_marks)
        mark = decimal or likely_mark(sample_marks, self._delimiter)
        worded = {k for k, cells in enumerate(self._sample[: self._width]) if _is_text(cells)}
        frame = self._frame(mark, worded)
        unread = {k for k, kind in enumerate(frame.dtypes) if kind.kind not in "fiu"} - worded
        if not decimal:
            all_marks = sample_marks.union(*(evidence(Cells(frame[k]).texts)[0] for k in unread))
            unread |= self._maybe_misread(frame, mark, all_marks)
        as_text = worded | unread
        if unread:
            frame = self._frame(mark, as_text)
        return [Cells(cells) if k in as_text else cells.to_numpy() for k, cells in frame.items()], sample_marks

    def as_written(self, wanted: list[int]) -> list[Column]:
        """Read these columns again, as text."""
        frame = self._frame(".", wanted)
        return [Cells(frame[k]) for k in wanted]

    def _maybe_misread(self, frame: Any, mark: str, shown: set[str]) -> set[int]:
        """Return the columns of decimals for which ``mark`` may be wrong, given the marks that the file shows."""
        if shown == {mark} or (not shown and self._delimiter == ","):
            return set()
        if shown or self._delimiter == ";":
            certain = {k for k, own in enumerate(self._own_marks) if own == {mark}}
        else:  # 1.234 is then a decimal, unless it stands beside 950
            certain = {k for k, cells in enumerate(self._sample) if all("." in cell for cell in cells)}
        decimals = {k for k, kind in enumerate(frame.dtypes) if kind.kind == "f" and frame[k].notna().any()}
        return decimals - certain

    def _frame(self, mark: str, as_text: Collection[int]) -> Any:
        import pandas as pd

        longest = max(len(self._sample), self._width)
        try:
            frame = self._parsed(mark, as_text, longest)
        except pd.errors.ParserError:  # a later row is longer, or a quote is open
            longest = max(len(cells) for _, cells in self.rows())
            try:
                frame = self._parsed(mark, as_text, longest)
            except pd.errors.ParserError as error:
                raise DataError(f"{self._source}: a quote is not closed in its last line. Correct it.") from error
        if frame.iloc[:, self._width :].notna().any(axis=None):
            for line, cells in self.rows():
                if any(cells[self._width :]):
                    raise too_long(self._source, line, len(cells), self._width)
        return frame.iloc[:, : self._width]

    def _parsed(self, mark: str, as_text: Collection[int], width: int) -> Any:
        import pandas as pd

        is_exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)  # before that, only on request

        gaps: Any = _NO_LABEL  # one set is much quicker in a wide table, and a column with other gaps is read as text
        if as_text:
            gaps = {k: _NO_LABEL if k in as_text or k >= self._width else _NO_NUMBER for k in range(width + 1)}
        has_spaces = self._content.find(b" ", self._stream().tell()) >= 0  # without any, pandas has a quicker parser

        def parse(piece: slice) -> Any:
            return pd.read_csv(
                io.BytesIO(self._content[piece]),
                sep=r"\s+" if self._delimiter == " " else self._delimiter,
                names=range(width + 1),  # the spare column shows a row that is too long
                dtype=dict.fromkeys(as_text, "string") or None,
                decimal=mark,
                skipinitialspace=has_spaces,
                keep_default_na=False,
                na_values=gaps,
                low_memory=False,
                **({} if is_exact else {"float_precision": "round_trip"}),
            )

        pieces, parts = list(self._pieces()), []
        threads = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
        try:
            for _, part in zip(progress(len(pieces), "reading", "piece"), threads.map(parse, pieces), strict=True):
                # pandas takes the extra cells of a first row for an index.
                if not isinstance(part.index, pd.RangeIndex):
                    raise pd.errors.ParserError
                parts += [part] if len(part) else []
        finally:
            threads.shutdown(cancel_futures=True)
        return pd.concat(parts, ignore_index=True)

    def _pieces(self) -> Iterator[slice]:
        """Cut the rows at line ends. A quoted cell may hold one, so there is no cut after a quote."""
        start, size = self._stream().tell(), max(_PIECE, _LEAST_BYTES_PER_COLUMN * self._width)
        while start < len(self._content):
            end = self._content.find(b"\n", start + size) + 1
            if not end or self._content.find(b'"', start, end) >= 0:
                end = len(self._content)
            yield slice(start, end)
            start = end
