"""Live beside other threads: put random generators back, let Ctrl-C through, and leave the cores to torch."""

import contextlib
import contextvars
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

_QUICK_OPERATIONS = 5e8  # rows × columns × the lesser of them; any factorisation of such a matrix takes under a second
_FACTORISING = "condensation-factorising"  # the name of such a thread
_Returned = TypeVar("_Returned")
_WAITING_IN = ("threading", "concurrent.futures.thread")  # a thread that is in these modules waits for another


@contextlib.contextmanager
def rewound(generators: Iterable[tuple[Callable[[], Any], Callable[[Any], object]]]) -> Iterator[None]:
    """Undo the block's draws from some generators, each given as the functions that get and set its state.

    All threads share a global generator, and going back hands another thread the same numbers twice. So work in the
    background goes back only if all other threads but daemons were waiting. The main thread always does, since the
    training that runs there must not change.
    """
    places = _places_of_other_threads()
    saved = [(set_state, get_state()) for get_state, set_state in generators]
    try:
        yield
    finally:
        places_now = _places_of_other_threads()
        are_waiting = all(place and place.f_globals.get("__name__") in _WAITING_IN for place in places)
        if threading.current_thread() is threading.main_thread() or (are_waiting and places_now == places):
            for set_state, state in saved:
                set_state(state)


def _places_of_other_threads() -> list[FrameType | None]:
    """Return the innermost call of each. Every new wait is a new call."""
    others = [one for one in threading.enumerate() if not one.daemon and one is not threading.current_thread()]
    frames = sys._current_frames() if others else {}
    return [frames.get(thread.ident or 0) for thread in others]


@contextlib.contextmanager
def interrupt_held() -> Iterator[None]:
    """Let Ctrl-C wait for the end of a short block, which would be left half done. A second Ctrl-C does not wait."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    was_pressed = False

    def hold(*_: object) -> None:
        nonlocal was_pressed
        was_pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if was_pressed:
        raise KeyboardInterrupt


def interruptible(function: Callable[..., _Returned], matrix: Any, *others: Any, **keywords: Any) -> _Returned:
    """Call a routine of linear algebra so that Ctrl-C does not have to wait for it.

    Python hears no signal inside compiled code. So a large matrix goes to a thread, and the caller waits for that.
    After Ctrl-C the routine runs on to its end, and its answer is dropped.
    """
    if matrix.size * min(matrix.shape) < _QUICK_OPERATIONS:
        return function(matrix, *others, **keywords)
    answer: Future[_Returned] = Future()

    def work() -> None:
        try:
            answer.set_result(function(matrix, *others, **keywords))
        except BaseException as error:
            answer.set_exception(error)

    # The context carries numpy's settings for overflow.
    threading.Thread(target=contextvars.copy_context().run, args=[work], name=_FACTORISING).start()
    return answer.result()


def is_still_factorising() -> bool:
    """Tell whether work that Ctrl-C left behind still runs. Python waits for it at exit, or LAPACK would crash."""
    return any(thread.name == _FACTORISING for thread in threading.enumerate())


class _OneBlasThread:
    """A ``with`` block in which numpy's products use one thread. Such blocks may overlap, in any threads.

    After a product, numpy's other threads spin for a tenth of a second. Where small products take turns with torch,
    that keeps torch's own threads from the cores, and can make training five times slower.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_inside = 0

    @functools.cached_property
    def _pools(self) -> ThreadpoolController:
        return ThreadpoolController().select(threading_layer="pthreads")  # torch's pool is OpenMP's

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._limit = self._pools.limit(limits=1)
            self._n_inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()
