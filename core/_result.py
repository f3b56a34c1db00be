"""What every result shares: a text form, an HTML form and ``to_dict``."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import sympy

_MOST_ROWS = 40
_MOST_ENTRIES = 12


@dataclasses.dataclass(frozen=True)
class Summary:
    """A result as people read it: a title, named facts, a table by columns, and notes."""

    title: str
    facts: Mapping[str, object] = dataclasses.field(default_factory=dict)
    table: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()

    def _rows(self, whole: bool = False) -> list[list[str]]:
        rows = list(zip(*self.table.values(), strict=True))
        shown = [[_cell(value) for value in row] for row in (rows if whole else rows[:_MOST_ROWS])]
        if len(rows) > len(shown):
            shown.append([f"+{len(rows) - _MOST_ROWS}"] + ["…"] * (len(self.table) - 1))
        return shown

    def text(self) -> str:
        lines = [self.title]
        pad = max(map(len, self.facts), default=0)
        lines += [_wrap(f"  {name:<{pad}}  ", _cell(value)) for name, value in self.facts.items()]
        if rows := self._rows():
            rows.insert(0, list(self.table))
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        if self.notes:
            lines += ["", *(_wrap("  - ", note) for note in self.notes)]
        return "\n".join(lines)

    def html(self, *, whole: bool = False) -> str:
        def tags(name: str, texts: Sequence[str]) -> str:
            return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)

        facts = "".join(f"<tr>{tags('th', [k])}{tags('td', [_cell(v)])}</tr>" for k, v in self.facts.items())
        rows = "".join(f"<tr>{tags('td', row)}</tr>" for row in self._rows(whole))
        table = f"<table><tr>{tags('th', list(self.table))}</tr>{rows}</table>" if rows else ""
        notes = f"<ul>{tags('li', self.notes)}</ul>"
        return f"<div>{tags('h4', [self.title])}<table>{facts}</table>{table}{notes}</div>"


class Result:
    """Base of the frozen dataclasses that the package returns."""

    _derived: ClassVar[tuple[str, ...]] = ()  # properties that ``to_dict`` lists beside the fields

    def _summary(self) -> Summary:
        return Summary(type(self).__name__, {name: getattr(self, name) for name in self._names()})

    def _names(self) -> list[str]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return [field.name for field in fields if not field.name.startswith("_")] + list(self._derived)

    def to_dict(self) -> dict[str, Any]:
        """Return the public fields as plain JSON values. Numbers that are not finite become ``None``."""
        return {name: plain(getattr(self, name)) for name in self._names()}

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def summary_of(result: Result) -> Summary:
    """Return what a result shows to people, for a report or the title of a picture."""
    return result._summary()


def counted(count: int, noun: str) -> str:
    """Return '1 line' or '2 lines'."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int) -> str:
    """Return 'a, b, c', or 'a, b and 7 more' if there are over ``most`` names."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def _wrap(lead: str, text: str) -> str:
    return textwrap.fill(text, 110, initial_indent=lead, subsequent_indent=" " * len(lead))


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, sympy.Basic):
        return plain(float(value)) if value.is_number else str(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        shown = value if len(value) <= _MOST_ENTRIES else [*value[: _MOST_ENTRIES - 2], "…", value[-1]]
        entries = [f"{v:+.4f}" if isinstance(v, float) and abs(v) <= 1 else _cell(v) for v in shown]
        return f"({', '.join(entries).replace('-0.0000', '+0.0000')})"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.4g}"
    return "-" if value is None else str(value)
