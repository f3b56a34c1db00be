"""Lines that begin with # or %: most are comments, one may be the header, and some are rows."""

import csv
import re
from collections.abc import Iterable, Iterator

from condensation.analysis.data._cells import is_number
from condensation.analysis.data._delimiter import rows_of
from condensation.analysis.data._layout import Rows, usual_width

# A line that begins with # is a comment, unless it begins with one of Excel's errors.
COMMENT = rb"(?:[ \t]*#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?|NULL!|##+[^#\s])|%+ )(.*)"
_METADATA = re.compile(r"[\w ]*:(\s.*)?|\w+ ?=.*")  # such as "Length unit: m"
_COMSOL_METADATA = re.compile(
    r"(Model|Version|Date|Dimension|Nodes|Elements|Expressions|Description|Length unit|Table),"
)
_MOST_WORDS = 3  # in a name that only a comment's own commas set apart; more is prose


def with_hashes_quoted(content: bytes, plain: Rows, delimiter: str) -> bytes:
    """Quote first cells such as #1001, which pandas and Excel do not. ``plain`` samples the rows without a hash.

    A row that was only commented out looks like the others once its hash is gone, and stays a comment.
    """
    width = usual_width(plain) or (len(plain[0][1]) if plain else 0)
    others = [cells[0] for _, cells in plain if len(cells) == width and any(map(is_number, cells[1:]))]
    kinds = {_kind(cell) for cell in others if cell}
    separator = rb"\s" if delimiter == " " else re.escape(delimiter.encode())
    has_header = bool(plain) and not any(map(is_number, plain[0][1]))
    lines = content.split(b"\n", plain[0][0] if has_header else 0)

    def quoted(line: re.Match[bytes]) -> bytes:
        [(_, cells)] = rows_of(
            "", [line[0].decode().replace('"', "") if line[0].count(b'"') % 2 else line[0].decode()], delimiter
        )
        is_row = len(cells) == (width or len(cells)) and any(map(is_number, cells[1:]))
        return b'"%s"%s' % line.groups() if is_row and _kind(cells[0][1:]) not in kinds else line[0]

    lines[-1] = re.sub(rb'(?m)^(#\w[^"\n%s]*)(%s.*)' % (separator, separator), quoted, lines[-1])
    return b"\n".join(lines)


def _kind(cell: str) -> str:
    if re.fullmatch(r"(?=.*\d)(?=.*[a-f])[\da-f]{6}", cell.lower()):
        return "colour"
    return "number" if re.match(r"[-+.]?\d", cell) else "word"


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
