"""The errors and the warning of the whole package."""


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
