"""Read delimited text in any usual encoding, with any usual delimiter."""

import codecs
import csv
import re

from condensation.analysis.data._cells import is_number
from condensation.analysis.data._layout import SAMPLE, Rows, lay_out, usual_width
from condensation.analysis.data._table import Table, option
from condensation.core import DataError

_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_COMMENT = re.compile(r"\s*#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?|NULL!|##)|\s*#+\s*$|%+ ")
_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " "}


def read_text(source: str, raw: bytes, delimiter: str | None, header: bool | None, encoding: str | None) -> Table:
    text, notes = _decode(source, raw, encoding)
    lines = re.split(r"\r\n|\r|\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # Excel's hint
        delimiter, lines[0] = delimiter or declared[1], ""
    remarks = [line.lstrip().lstrip("#%") if _COMMENT.match(line) else "" for line in lines]
    lines = ["" if _COMMENT.match(line) else line for line in lines]
    delimiter = _NAMES.get(delimiter, delimiter) if delimiter else _sniff(source, lines)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise DataError(f"`delimiter` must be one character, 'tab' or 'space', not {delimiter!r}.")
    rows = _rows(source, lines, delimiter)
    above = [remark.replace('"', "") for remark in remarks[: rows[:SAMPLE][-1][0]]] if rows else []
    comments = [row for mark in dict.fromkeys((" ", ",", delimiter)) for row in _rows(source, above, mark)]
    table = lay_out(source, rows, header, comments, quoted=bool(rows) and lines[rows[-1][0] - 1].startswith('"'))
    first = min(table.lines or [0])
    if inside := [k + 1 for k, remark in enumerate(remarks) if remark and (k >= first or _is_row(remark, delimiter))]:
        notes.append(f"Lines that begin as comments were left out, first line {inside[0]}.")
    table.notes, table.delimiter = notes + table.notes, delimiter
    return table


def _is_row(remark: str, delimiter: str) -> bool:
    return 2 * sum(is_number(cell.strip()) for cell in remark.split(delimiter)) > remark.count(delimiter) + 1


def _decode(source: str, raw: bytes, encoding: str | None) -> tuple[str, list[str]]:
    marked = next((name for name, marks in _MARKS.items() if raw.startswith(marks)), None)
    if not marked and b"\0" in raw[:200]:
        marked = "utf-16-le" if raw[1:200:2].count(0) > raw[:200:2].count(0) else "utf-16-be"
    for name in [encoding] if encoding else [marked] if marked else ["utf-8", "cp1252", "latin-1"]:
        try:
            text = raw.decode(name)
        except (ValueError, LookupError):
            continue
        if not re.search(r"[\x00-\x08\x0e-\x19]", text):
            if not encoding and name in ("cp1252", "latin-1"):
                return text, [f"The file is not UTF-8, so its names were read as {name}."]
            return text, []
    kind = f"text in {encoding}" if encoding else "text"
    raise DataError(f"{source} is not {kind}. Save it as CSV, or set {option('encoding')}.")


def _rows(source: str, lines: list[str], delimiter: str) -> Rows:
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    rows: Rows = []
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                if reader.line_num > start and "".join(lines[start - 1 : reader.line_num]).count('"') % 2:
                    raise csv.Error("a quote is not closed")
                rows.append((start, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{source}, line {start}: {error}. Correct the line.") from error
    return rows


def _sniff(source: str, lines: list[str]) -> str:
    """Choose the delimiter that gives rows of one length, with the most numbers in them.

    A tab or a semicolon wins whenever it works, since a comma beside them is a decimal mark.
    """
    sample, scores = [line for line in lines[: 50 * SAMPLE] if line.strip()][:SAMPLE], {}
    commas = {line.count(",") for line in sample}
    for delimiter in "\t;|, ":
        try:
            rows = _rows(source, sample, delimiter)
        except DataError:
            continue
        width = usual_width(rows)
        cells = [cell for _, row in rows if len(row) == width for cell in row]
        numeric = sum(map(is_number, cells))
        with_digits = sum(any(map(str.isdigit, line)) for line in sample)
        regular = width > 1 and 2 * len(cells) >= width * with_digits
        # Columns that were lined up with several tabs, or with a tab after each comma, are not tab-separated.
        padded = delimiter == "\t" and (
            any(cell.endswith((",", ";")) for cell in cells)
            or any(re.fullmatch(r"\S+\.\d+ +\S+\.\d+", c) for c in cells)
        )
        # A header that only commas divide, into as many cells as the rows have, settles it for them.
        padded |= delimiter in "\t;|" and len(commas) == 1 and min(commas) > 0 and delimiter not in "".join(sample[:1])
        if delimiter in "\t;|" and regular and not padded:
            return delimiter
        body = sum(len(row) == width and any(map(is_number, row)) for _, row in rows)
        scores[delimiter] = (width > 1 and not padded) * (numeric / max(width, 1)) ** 2 / max(body, 1)
        if any(" " in cell and is_number(cell) for cell in cells):  # "1,5 100,5" is two numbers, not three
            scores[delimiter] *= 0.99
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","
