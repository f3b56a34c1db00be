import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Future, LocalCluster

from condensation import CondensationWarning, SettingError, plot, sweep
from condensation._cli import main

PROBLEMS = {"activations": ["tanh", "x tanh x"], "data": "sample:fig5", "n_networks": 1}
# So few steps give no verdict, but they give each run figures of its own, which every executor must repeat.
GRID = PROBLEMS | {"widths": [16, 32], "repeats": 3, "steps": 30}


class Counting(ThreadPoolExecutor):
    submitted = 0

    def submit(self, *args):
        self.submitted += 1
        return super().submit(*args)


def wait_for_a_run(folder):
    deadline = time.monotonic() + 120
    while not list(folder.glob("*.json")) and time.monotonic() < deadline:
        time.sleep(0.01)


@pytest.fixture(scope="module")
def table():
    with ThreadPoolExecutor(1) as executor:
        return sweep(**GRID, executor=executor)


def test_a_row_for_each_run(table):
    assert (len(table), table.error.count()) == (12, 0)
    assert table.predicted_lines.tolist() == [1] * 6 + [2] * 6
    assert table.growth.nunique() == 12


def test_runs_of_full_length_are_confirmed_and_drawn():
    with ThreadPoolExecutor(1) as executor:
        frame = sweep(**PROBLEMS, widths=16, executor=executor)
    assert frame.verdict.tolist() == ["confirmed"] * 2
    assert len(plot.overview(frame).axes) == 4


def test_dask_with_a_worker_killed_midway_gives_the_same_table(table, tmp_path):
    """The only worker is killed, and the data with it. Dask starts another."""
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **settings) as cluster:
        finished_at_kill = []

        def kill():
            wait_for_a_run(tmp_path)
            os.kill(cluster.workers[0].pid, signal.SIGKILL)
            finished_at_kill.append(len(list(tmp_path.glob("*.json"))))

        (killer := threading.Thread(target=kill)).start()
        frame = sweep(**GRID, executor=cluster.scheduler_address, out=tmp_path)
        killer.join()
    assert 0 < finished_at_kill[0] < 12
    pd.testing.assert_frame_equal(frame, table)


def test_a_killed_sweep_resumes(table, tmp_path):
    script = (
        "import concurrent.futures, condensation\n"
        "executor = concurrent.futures.ThreadPoolExecutor(1)\n"
        f"condensation.sweep(**{GRID}, executor=executor, out={str(tmp_path)!r})\n"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        wait_for_a_run(tmp_path)
        process.kill()
    finished = len(list(tmp_path.glob("*.json")))
    with Counting(1) as executor:
        pd.testing.assert_frame_equal(sweep(**GRID, executor=executor, out=tmp_path), table)
    assert 0 < executor.submitted == 12 - finished < 12


def test_a_changed_setting_or_a_damaged_file_is_run_again(fig5, tmp_path):
    def submitted(**changes):
        with Counting(1) as executor:
            sweep(**{"activations": "tanh", "data": fig5, "steps": 5} | changes, executor=executor, out=tmp_path)
        return executor.submitted

    assert (submitted(), submitted(), submitted(activations="Tanh", widths=[None, np.int64(8)])) == (1, 0, 1)
    changes = {"steps": 6}, {"rng": 1}, {"data": (fig5[0], fig5[1] + 1e-9)}, {"activations": "sin"}, {"bias": False}
    assert [submitted(**change) for change in changes] == [1] * 5
    for path in tmp_path.glob("*.json"):
        path.write_text("{")
    with pytest.warns(CondensationWarning, match="damaged"):
        assert submitted() == 1


def test_failing_runs_become_rows():
    with ThreadPoolExecutor(1) as executor:
        frame = sweep(activations=["nonsense", "hardshrink", "tanh"], data="sample:fig5", executor=executor)
    assert frame.verdict.tolist() == ["error", "error", "confirmed"]
    assert "flat" in frame.error[1]
    with pytest.raises(SettingError, match="widths"):
        sweep(activations="tanh", data="sample:fig5", widths=[0])


def test_the_command_keeps_text_as_text_in_its_csv(tmp_path, capsys, sweeps_in_a_thread):
    config = tmp_path / "grid.toml"
    config.write_text(
        "activations = ['=cmd()', '-tanh(x)']\nsteps = 5\nout = 'runs'\n[data]\n'@home' = 'sample:fig5'\n"
    )
    assert main(["sweep", str(config)]) == 0
    table = pd.read_csv(tmp_path / "runs/sweep.csv")
    assert (table.activation.tolist(), table.data[0]) == (["'=cmd()", "'-tanh(x)"], "'@home")
    config.write_text("activation = 'tanh'")
    assert main(["sweep", str(config)]) == 2
    assert "no setting" in capsys.readouterr().err


def test_a_killed_local_worker_loses_only_its_own_run(table, tmp_path):
    def kill():
        wait_for_a_run(tmp_path)
        workers = [child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline())]
        workers[0].kill()

    (killer := threading.Thread(target=kill)).start()
    frame = sweep(**GRID, out=tmp_path)
    killer.join()
    assert (len(frame), frame.error.count()) == (12, 1)
    with Counting(1) as executor:
        pd.testing.assert_frame_equal(sweep(**GRID, executor=executor, out=tmp_path), table)
    assert executor.submitted == 1


def test_dask_holds_the_data_once_and_cancelled_runs_become_rows():
    x = np.random.default_rng(0).normal(size=(20_000, 5))
    settings = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": None}
    held = []
    with LocalCluster(scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **settings) as cluster:
        client, tasks = cluster.get_client(), cluster.scheduler.tasks

        def cancel():
            while sum("execute" in key for key in list(tasks)) < 8:
                time.sleep(0.01)
            held.extend(len(pickle.dumps(task.run_spec)) for task in tasks.values())
            client.cancel([Future(key, client) for key in tasks])

        with client, ThreadPoolExecutor(1) as other:
            other.submit(cancel)
            frame = sweep(activations="tanh", data=(x, x[:, 0]), repeats=8, executor=client)
    assert x.nbytes < sum(held) < 1.5 * x.nbytes
    assert frame.error.tolist() == ["CancelledError: the task was cancelled"] * 8


def test_an_executor_that_is_shut_down_midway_gives_the_table():
    class Quitting(Counting):
        def submit(self, *args):
            future = super().submit(*args)
            if self.submitted == 12:
                self.shutdown(wait=False, cancel_futures=True)
            return future

    frame = sweep(**GRID, executor=Quitting(1))
    assert len(frame) == 12
    assert frame.error.iloc[-1] == "CancelledError: the task was cancelled"
