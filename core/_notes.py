"""What a result says about itself. Inner code only returns notes, and each public function warns of the doubts."""

import contextlib
import contextvars
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

from condensation.core._errors import CondensationWarning, Interrupted
from condensation.core._result import Result

_IS_SILENT = contextvars.ContextVar("is_silent", default=False)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", bound=Result)


class Doubt(str):
    """A note that gives a reason to distrust a result. Any other text among the notes is a plain remark."""


def doubts_among(notes: Iterable[str]) -> list[Doubt]:
    """Return each doubt once, in order."""
    return list(dict.fromkeys(note for note in notes if isinstance(note, Doubt)))


def warn_of(notes: Iterable[str]) -> None:
    """Warn of each doubt among these notes, at the first line outside this package."""
    if _IS_SILENT.get():
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("condensation."):
        frame, level = frame.f_back, level + 1
    for doubt in doubts_among(notes):
        warnings.warn(str(doubt), CondensationWarning, stacklevel=level)


def warns_of_doubts(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a public function warn of the doubts of its result, even of one that Ctrl-C has cut short."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            result = function(*arguments, **keywords)
        except Interrupted as stop:
            if isinstance(stop.partial, Result):
                warn_of(stop.partial._all_notes())
            raise
        warn_of(result._all_notes())
        return result

    return call


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Call public functions for their results alone. Python's own filters would silence other threads too."""
    token = _IS_SILENT.set(True)
    try:
        yield
    finally:
        _IS_SILENT.reset(token)
