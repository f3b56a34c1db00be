"""Lines that begin with # or %: most are comments, one may be the header, and some are rows."""

import csv
import re
from collections.abc import Iterable, Iterator

from condensation.analysis.data._cells import is_number
from condensation.analysis.data._delimiter import rows_of
from condensation.analysis.data._layout import Rows, usual_width
from condensation.core import Doubt, counted

# A line that begins with # is a comment, unless it begins with one of Excel's errors.
COMMENT = rb"(?:[ \t]*#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?|NULL!|##+[^#\s])|%+ )(.*)"
_ID = re.compile(r"#(\d+|[\da-fA-F]{6})")
_METADATA = re.compile(r"[\w ]*:(\s.*)?|\w+ ?=.*")  # such as "Length unit: m"
_COMSOL_METADATA = re.compile(
    r"(Model|Version|Date|Dimension|Nodes|Elements|Expressions|Description|Length unit|Table),"
)
_MOST_WORDS = 3  # in a name that only a comment's own commas set apart; more is prose


def with_hashes_quoted(content: bytes, plain: Rows, delimiter: str) -> tuple[bytes, list[str]]:
    """Quote first cells such as #1001, which pandas and Excel do not. ``plain`` samples the rows without a hash.

    A line with a row's cells is a row only in a column of names: if it is a number or a colour, or most are like it.
    Also return a doubt about the lines with a row's cells that stay comments.
    """
    separator = rb"\s" if delimiter == " " else re.escape(delimiter.encode())
    pattern = re.compile(rb'(?m)^(#\w[^"\n%s]*)(%s(?:[^"\n]|"[^"\n]*")*)$' % (separator, separator))
    texts = [found[0].decode() for found in pattern.finditer(content)]
    hashed = [cells for _, cells in rows_of("", texts, delimiter) if any(map(is_number, cells[1:]))]
    others = [cells for _, cells in plain if any(map(is_number, cells))]
    width = usual_width(list(enumerate(others or hashed)))
    firsts, names = ([cells[0] for cells in rows if len(cells) == width] for rows in (hashed, others))
    kept: set[str] = set()
    if not any(name[:1].isdigit() or is_number(name) for name in names):
        looks = {_look(name) for name in names}
        are_most = len(firsts) > 1 and len(firsts) >= len(names)
        kept = {one for one in firsts if are_most or (_ID.fullmatch(one) and _look(one[1:]) not in looks)}
    quoted = pattern.sub(lambda line: b'"%s"%s' % line.groups() if line[1].decode() in kept else line[0], content)
    if n_left := sum(one not in kept for one in firsts):
        left = counted(n_left, "line")
        return quoted, [Doubt(f"A # made a comment of {left} with a row's cells. To keep a row, quote its first cell.")]
    return quoted, []


def _look(cell: str) -> str:
    """Return the pattern of a cell's letters and digits, which a row that was commented out shares with the others."""
    return re.sub(r"\d", "0", re.sub(r"[^\W\d]", "a", cell))


def comments_in(lines: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the words of each comment, with its line."""
    for number, line in enumerate(lines, start=1):
        match = re.match(COMMENT, line)
        if match and (words := match[1].decode().lstrip("#%").strip()):
            yield number, words


def headers_in(comments: dict[int, str], delimiter: str) -> Rows:
    """Return each way to cut the comments at the top into names, the likeliest first."""
    found = []
    is_comsol = any("COMSOL" in words for words in comments.values())
    for line, quoted in comments.items():
        words = quoted.replace('"', "")
        if _METADATA.fullmatch(words) or (is_comsol and _COMSOL_METADATA.match(words)):
            continue
        by_commas = words.split(",")
        cuts = [] if delimiter == " " else [next(csv.reader([quoted], delimiter=delimiter)), words.split(delimiter)]
        cuts += [by_commas] if all(len(name.split()) <= _MOST_WORDS for name in by_commas) else []
        # A unit in brackets stays with its name, unless the columns are too many for that.
        cuts += [re.split(r"\s{2,}|\t", words), re.split(r"\s+(?![\s(\[])", words), words.split()]
        found += [(line, [name.strip() for name in cut]) for cut in cuts]
    return found


def is_row(words: str, delimiter: str) -> bool:
    cells = words.replace('"', "").split(delimiter)
    return 2 * sum(is_number(cell.strip()) for cell in cells) > len(cells)
