"""Where a sweep's runs are done: in local processes, on a Dask cluster, or by the user's executor."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any, Self

from condensation.core import SettingError

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_IDLE_SECONDS = 20  # after which a worker ends, in case it cannot tell that the sweep was killed, as on Windows
_LOOK_EVERY = 0.5  # seconds


@contextlib.contextmanager
def opened(given: Any, n_runs: int) -> Iterator[Any]:
    """Yield something with the ``submit`` of an executor."""
    if given is None:
        with _LocalWorkers(n_runs) as workers:
            yield workers
    elif isinstance(given, str):
        with _dask_client(given) as client:
            yield client.get_executor(pure=False)
    elif (hasattr(given, "get_executor") or hasattr(given, "submit")) and not isinstance(given, type):
        yield given.get_executor(pure=False) if hasattr(given, "get_executor") else given
    else:
        raise SettingError(f"`executor` must be an Executor, a Dask client or an address, not {given!r}.")


def sent_once(executor: Any, data: Any) -> Any:
    """Return what stands for the data in a task. Dask would otherwise hold a copy for each.

    The data becomes a task of its own, which outlives the loss of a worker as scattered data does not.
    """
    if not type(executor).__module__.startswith("distributed."):
        return data
    return executor._client.submit(_unchanged, data, pure=False)


def _unchanged(data: Any) -> Any:
    return data


def _dask_client(address: str) -> Any:
    try:
        import distributed

        return distributed.Client(address, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
    except ImportError as error:
        raise SettingError("Dask is not installed. Install the extra `condensation[dask]`.") from error
    except (OSError, ValueError) as error:
        raise SettingError(f"No Dask scheduler answers at {address!r}: {error}. Check the address.") from error


def _end_with_parent(parent: int) -> None:
    """A worker whose sweep was killed has nobody to hand its run to."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_LOOK_EVERY)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


class _LocalWorkers:
    """A process for each core. Each is a pool of its own, since a killed process fails all the work of its pool."""

    def __init__(self, n_runs: int) -> None:
        import loky  # unlike the standard pool, it needs no `if __name__ == "__main__"` in the user's script

        environment = _ONE_THREAD | {"TQDM_DISABLE": "1"}
        watch = functools.partial(_end_with_parent, os.getpid())
        self._new_pool = functools.partial(
            loky.ProcessPoolExecutor, 1, timeout=_IDLE_SECONDS, env=environment, initializer=watch
        )
        self._pools = [self._new_pool() for _ in range(min(n_runs, loky.cpu_count()))]
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for place in range(len(self._pools)):
            self._free.put(place)
        self._threads = ThreadPoolExecutor(len(self._pools))

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._threads.submit(self._in_a_process, function, *arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools:
            pool.shutdown(kill_workers=error_type is not None)
        self._threads.shutdown()

    def _in_a_process(self, function: Callable[..., Any], *arguments: Any) -> Any:
        place = self._free.get()
        try:
            return self._pools[place].submit(function, *arguments).result()
        except BrokenExecutor:
            self._pools[place] = self._new_pool()
            raise
        finally:
            self._free.put(place)
