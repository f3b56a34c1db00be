"""Choose the decimal mark of numbers that are stored as text."""

import re

from condensation.analysis.data._cells import Cells, evidence
from condensation.analysis.data._table import Table, option
from condensation.core import DataError


def decimal_marks(table: Table, wanted: list[int], decimal: str | None) -> dict[int, str]:
    """Choose each column's mark: from its own cells, else from the other columns', else from the delimiter."""
    texts = {k: column for k in wanted if isinstance(column := table.columns[k], Cells)}
    if decimal:
        return dict.fromkeys(texts, decimal)
    seen = {k: evidence(column.texts) for k, column in texts.items()}
    anywhere = table.marks.union(*(own for own, _ in seen.values()))
    if any(unsure and not own for own, unsure in seen.values()):
        anywhere = anywhere.union(*(evidence(one.texts)[0] for one in table.columns if isinstance(one, Cells)))
    marks = {}
    for k, (own, unsure) in seen.items():
        choice = own or anywhere
        if unsure is not None and not own:
            if len(choice) != 1:
                choice = {_by_custom(table, k, texts[k], unsure)}
            elif min(choice) not in unsure:
                table.notes.append(f"{unsure!r} was read as thousands, to match the other columns.")
        marks[k] = "," if choice == {","} else "."
    return marks


def _by_custom(table: Table, k: int, column: Cells, unsure: str) -> str:
    """Settle a cell such as 1,234 where nothing in the table shows the mark, or refuse it."""
    has_comma = "," in unsure
    if table.delimiter == ",":
        mark = "."
    elif any(map(str.isdigit, column.texts)) and any(re.search(r"[.,]..0$", text) for text in column.texts):
        mark = ""  # no program writes 950 beside 1.200 unless the point groups thousands
    elif table.delimiter == ";":
        mark = "," if has_comma else ""
    else:
        mark = "" if has_comma else "."
    if not mark:
        row = int((column.which == column.values.index(unsure)).argmax())
        raise DataError(
            f"{table.source}, {table.place(row, k)}: {unsure!r} may have a decimal mark or a thousands separator. "
            f"Set {option('decimal')} to '.' or ','."
        )
    if has_comma:
        table.notes.append(f"{unsure!r} was read with the decimal mark {mark!r}.")
    return mark
