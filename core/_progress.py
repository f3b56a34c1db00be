"""One line on standard error that shows long work going on, and how far it is.

Work nests: a call holds loops, which hold loops. The line appears once the outermost has lasted two seconds, however
short its parts are. A thread of its own draws it, so it also moves during one long step.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, Self, TypeVar

from tqdm import tqdm

_DELAY = 2.0  # seconds
_REFRESH = 0.25
_IDLE_REFRESHES = 8  # after which the drawing thread ends

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


class Progress:
    """A piece of work, as a ``with`` block. Add to ``count`` as it goes, or say where it is in ``detail``."""

    def __init__(self, label: str, unit: str = "", total: int | None = None) -> None:
        self.label, self.unit, self.total = label, unit, total
        self.count = 0
        self.detail = ""
        self.started = time.monotonic()

    def __enter__(self) -> Self:
        self._line = _LINES.setdefault(threading.get_ident(), _Line())
        self._line.work.append(self)
        _start_drawing()
        return self

    def __exit__(self, *_: object) -> None:
        self._line.remove(self)

    def __str__(self) -> str:
        of_total = f"/{self.total:,}" if self.total else ""
        count = f" {self.unit} {self.count:,}{of_total}" if self.unit else ""
        return f"{self.label}{':' if count else ''}{count}{self.detail and f' ({self.detail})'}"


def progress(count: int, label: str, unit: str = "step") -> Iterator[int]:
    """Count from 0, and show the count."""
    with Progress(label, unit, count) as work:
        for number in range(count):
            work.count = number
            yield number


def shows_progress(label: str) -> Callable[[Callable[_Arguments, _Returned]], Callable[_Arguments, _Returned]]:
    """Make each call of a function one piece of work."""

    def decorate(function: Callable[_Arguments, _Returned]) -> Callable[_Arguments, _Returned]:
        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Returned:
            with Progress(label):
                return function(*arguments, **keywords)

        return call

    return decorate


class _Line:
    """The work of one thread, from the outermost in."""

    def __init__(self) -> None:
        self.work: list[Progress] = []
        self._bar: Any = None
        self._lock = threading.Lock()

    def remove(self, work: Progress) -> None:
        with self._lock:
            self.work.remove(work)
            if not self.work and self._bar is not None:
                self._bar.close()
                self._bar = None

    def draw(self) -> None:
        with self._lock:
            if not self.work or (seconds := time.monotonic() - self.work[0].started) < _DELAY:
                return
            text = f"[{tqdm.format_interval(seconds)}] {', '.join(map(str, self.work))}"
            if self._bar is None:
                self._bar = tqdm(desc=text, bar_format="{desc}", leave=False)
            else:
                self._bar.set_description_str(text)


_LINES: dict[int, _Line] = {}
_DRAWER: list[threading.Thread] = []  # the one that is running, if any


def _start_drawing() -> None:
    if not any(thread.is_alive() for thread in _DRAWER):
        thread = threading.Thread(target=_draw, name="condensation progress", daemon=True)
        thread.start()
        _DRAWER[:] = [thread]


def _draw() -> None:
    idle = 0
    while idle < _IDLE_REFRESHES:
        time.sleep(_REFRESH)
        lines = [line for line in list(_LINES.values()) if line.work]
        idle = 0 if lines else idle + 1
        for line in lines:
            line.draw()
