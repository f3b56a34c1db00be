"""Lay a result out for people, as text or as HTML."""

import dataclasses
import html
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import wcwidth

from condensation.core._words import UNBREAKABLE_SPACE

_WIDTH = 100  # columns of a terminal; a Chinese character takes two
_MOST_ENTRIES = 12  # of a list in one cell
_GAP = "  "  # before each column


@dataclasses.dataclass(frozen=True)
class Summary:
    """The answer in a sentence or two, and then the details: a title, named facts, a table by columns, and notes."""

    answer: str
    title: str
    facts: Mapping[str, object] = dataclasses.field(default_factory=dict)
    table: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    most_rows: int = 40

    def text(self) -> str:
        lines = [*_wrapped(self.answer), "", *_wrapped(self.title)]
        lines += _aligned([[name, _cell(value)] for name, value in self.facts.items()])
        rows, rest = self._rows(whole=False)
        if rows:
            lines += ["", *_aligned([list(self.table), *rows]), *_wrapped(rest, _GAP)]
        if self.notes:
            lines += ["", *(line for note in self.notes for line in _wrapped(note, f"{_GAP}- "))]
        return "\n".join(lines).replace(UNBREAKABLE_SPACE, " ")

    def reworded(self, reword: Callable[[str], str]) -> "Summary":
        """Return the summary with each of its sentences passed through a function."""
        facts = {name: reword(value) if isinstance(value, str) else value for name, value in self.facts.items()}
        return dataclasses.replace(self, answer=reword(self.answer), facts=facts, notes=[*map(reword, self.notes)])

    def html(self, *, whole: bool = False) -> str:
        def tags(name: str, texts: Sequence[str]) -> str:
            return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts if text or name == "td")

        rows, rest = self._rows(whole)
        facts = "".join(f"<tr>{tags('th', [k])}{tags('td', [_cell(v)])}</tr>" for k, v in self.facts.items())
        body = "".join(f"<tr>{tags('td', row)}</tr>" for row in rows)
        parts = [
            tags("p", [self.answer]),
            tags("h4", [self.title]),
            f"<table>{facts}</table>",
            f"<table><tr>{tags('th', list(self.table))}</tr>{body}</table>" if rows else "",
            tags("p", [rest]),
            f"<ul>{tags('li', self.notes)}</ul>",
        ]
        return f"<div>{''.join(parts)}</div>".replace(UNBREAKABLE_SPACE, " ")

    def _rows(self, whole: bool) -> tuple[list[list[str]], str]:
        """Return the rows to show, and a remark on any others."""
        rows = list(zip(*self.table.values(), strict=True))
        shown = [[_cell(value) for value in row] for row in (rows if whole else rows[: self.most_rows])]
        n_hidden = len(rows) - len(shown)
        return shown, f"… and {n_hidden:,} more. `to_frame()` and the JSON have them all." if n_hidden else ""


def _wrapped(text: str, lead: str = "", width: int = _WIDTH) -> list[str]:
    return wcwidth.wrap(
        text, width, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False, line_break="ascii"
    )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, whose cells wrap where it would be too wide."""
    widths = _column_widths(list(zip(*rows, strict=True)))
    lines = []
    for row in rows:
        cells = [_wrapped(cell, width=width) for cell, width in zip(row, widths, strict=True)]
        for pieces in itertools.zip_longest(*cells, fillvalue=""):
            lines.append((_GAP + _GAP.join(map(wcwidth.ljust, pieces, widths))).rstrip())
    return lines


def _column_widths(columns: Sequence[Sequence[str]]) -> list[int]:
    """Narrow the widest columns until all fit. A word is broken only if nothing else is left."""
    room = _WIDTH - len(_GAP) * len(columns)
    widths = [min(max(1, *map(wcwidth.width, column)), room) for column in columns]
    longest_words = [max(wcwidth.width(word) for cell in column for word in cell.split(" ")) for column in columns]
    while sum(widths) > room:
        can_wrap = [k for k, width in enumerate(widths) if width > longest_words[k]]
        widths[max(can_wrap or range(len(widths)), key=widths.__getitem__)] -= 1
    return widths


def _cell(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        entries = [f"({_cell(e)})" if isinstance(e, list | tuple) else _cell(e) for e in value[:_MOST_ENTRIES]]
        rest = f" and {len(value) - len(entries):,} more" if len(value) > len(entries) else ""
        return ", ".join(entries) + rest if entries else "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.4g}"
    return "-" if value is None else str(value)
