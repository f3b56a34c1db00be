"""What every result shares: a text form, an HTML form and ``to_dict``."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import sympy

from condensation.core._summary import Summary


class Result:
    """Base of the frozen dataclasses that the package returns."""

    _derived: ClassVar[tuple[str, ...]] = ()  # properties that ``to_dict`` lists beside the fields

    def _summary(self) -> Summary:
        facts = {name.replace("_", " "): getattr(self, name) for name in self._names()}
        return Summary(self._answer(), type(self).__name__, facts)

    def _answer(self) -> str:
        """Return the sentence or two that a printed result opens with."""
        return (type(self).__doc__ or "").partition("\n")[0]

    def _all_notes(self) -> tuple[str, ...]:
        """Return this result's notes, and those of any results that it is made of."""
        return tuple(getattr(self, "notes", ()))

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


def as_frame(columns: Mapping[str, Any], *, index: str | None = None) -> Any:
    """Return a pandas DataFrame of these columns, of which ``index`` labels the rows."""
    import pandas as pd

    frame = pd.DataFrame(columns)
    return frame if index is None else frame.set_index(index)


def frame_of_lines(columns: Mapping[str, Any], lines: Any, coordinates: tuple[str, ...]) -> Any:
    """Return a DataFrame with a row for each line, numbered from 1: these columns, and then its coordinates.

    A column that has the name of one of the user's inputs gets an underscore.
    """
    import pandas as pd

    numbers = pd.RangeIndex(1, len(lines) + 1, name="line")
    own = {f"{name}_" if name in coordinates else name: column for name, column in columns.items()}
    return pd.concat([pd.DataFrame(own, numbers), pd.DataFrame(lines, numbers, list(coordinates))], axis=1)


def plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, sympy.Basic):
        return plain(float(value)) if value.is_number else str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and np.isfinite(value).all():
        return value.tolist()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
