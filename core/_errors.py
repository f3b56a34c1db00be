"""The errors and the warning of the whole package."""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Iterator

_IS_SILENT = contextvars.ContextVar("is_silent", default=False)


class CondensationError(ValueError):
    """Bad input. The message names the cause and a remedy."""


class ActivationError(CondensationError):
    """The activation cannot be read, or lacks the property that was asked for."""


class DataError(CondensationError):
    """The data cannot be read or used."""


class NotANumberError(DataError):
    """An entry is text, or something else that cannot be read as a number."""


class SettingError(CondensationError):
    """A keyword has a value that makes no sense, or that passes a stated limit."""


class TheoryError(CondensationError):
    """The input is sound, but the theory does not cover it."""


class CondensationWarning(UserWarning):
    """A doubt about a result. The same text stands in the result's ``notes``."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a long run. ``partial`` is the result of what was finished."""

    def __init__(self, partial: object) -> None:
        super().__init__("interrupted; `.partial` holds what was finished")
        self.partial = partial


def warned(message: str) -> str:
    """Warn at the first line outside this package, and return the message for the result's notes."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("condensation."):
        frame, level = frame.f_back, level + 1
    if not _IS_SILENT.get():
        warnings.warn(message, CondensationWarning, stacklevel=level)
    return message


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Keep doubts to the notes, in this thread alone. Python's own filters are shared by all threads."""
    token = _IS_SILENT.set(True)
    try:
        yield
    finally:
        _IS_SILENT.reset(token)
