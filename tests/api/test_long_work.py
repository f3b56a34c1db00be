"""Long work shows itself, lets Ctrl-C through, and leaves the thread pools as they were."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from condensation.core import Progress, _progress, interruptible, one_blas_thread, progress

LARGE = np.broadcast_to(0.0, (2000, 2000))


def test_one_line_shows_nested_work_even_during_a_single_step(monkeypatch):
    shown = threading.Event()
    texts = []

    class Bar:
        format_interval = staticmethod(_progress.tqdm.format_interval)

        def __init__(self, desc, **_):
            self.set_description_str(desc)

        def set_description_str(self, text):
            texts.append(text)
            shown.set()

        def close(self):
            texts.append("closed")

    monkeypatch.setattr(_progress, "tqdm", Bar)
    with Progress("quick"):
        time.sleep(0.3)
    assert not texts
    with Progress("predicting"):
        for _ in progress(1, "climbing"):
            monkeypatch.setattr(_progress, "_DELAY", 0)
            assert shown.wait(30)
    assert texts[0].endswith("predicting, climbing: step 0/1")
    assert texts[-1] == "closed"


def test_ctrl_c_does_not_wait_for_a_large_factorisation():
    may_end, has_ended = threading.Event(), threading.Event()

    def factorise(_):
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_end.wait(30)
        has_ended.set()

    with pytest.raises(KeyboardInterrupt):
        interruptible(factorise, LARGE)
    assert not has_ended.is_set()
    may_end.set()


def test_an_error_in_a_large_factorisation_reaches_the_caller():
    with pytest.raises(np.linalg.LinAlgError):
        interruptible(np.linalg.cholesky, LARGE)


def test_overlapping_blocks_give_the_threads_back():
    def counts():
        return [pool["num_threads"] for pool in threadpool_info() if pool.get("threading_layer") == "pthreads"]

    with threadpool_limits(2, user_api="blas"):
        before = counts()
        with one_blas_thread:
            with one_blas_thread:
                pass
            assert not before or 1 in counts()
        assert counts() == before


STUCK_IN_LAPACK = """
import signal, sys, threading, time, numpy as np, condensation
from condensation import _cli, core

def factorise(_):
    time.sleep(0.1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(1)
    print("finished", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
condensation.leading_term = lambda act: core.interruptible(factorise, np.broadcast_to(0.0, (2000, 2000)))
sys.argv[1:] = ["activation", "tanh"]
sys.exit(_cli.main({}))
"""


@pytest.mark.parametrize(("argv", "printed"), [("", ""), ("sys.argv[1:]", "finished\n")], ids=["command", "library"])
def test_python_is_never_torn_down_under_a_factorisation(argv, printed):
    run = subprocess.run([sys.executable, "-c", STUCK_IN_LAPACK.format(argv)], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (130, printed, "interrupted\n")
