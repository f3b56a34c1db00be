"""Results reach links, pipes and devices, and a broken stream costs neither the picture nor the exit status."""

import os
import shlex
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from condensation import Monitor
from condensation._cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs named pipes and /dev/full")
COMMAND = [sys.executable, "-c", "import sys; from condensation._cli import main; sys.exit(main())"]


def draw(path):
    assert main(["predict", "tanh", "sample:fig5", "--plot", str(path)]) == 0


def test_a_link_stays_a_link_and_a_file_keeps_its_permissions(tmp_path):
    real = tmp_path / "real.svg"
    real.touch(mode=0o600)
    (tmp_path / "soft.svg").symlink_to(real)
    draw(tmp_path / "soft.svg")
    assert (tmp_path / "soft.svg").is_symlink()
    assert ("<svg" in real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o600)
    real.write_text("")
    (tmp_path / "hard.svg").hardlink_to(real)
    draw(tmp_path / "hard.svg")
    assert "<svg" in real.read_text()


def test_a_monitor_writes_to_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    model = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))
    with ThreadPoolExecutor(1) as reader:
        history = reader.submit(Monitor.load, pipe)
        with Monitor(model, torch.linspace(-1, 1, 9), every=1, path=pipe) as monitor:
            monitor.step(1.0)
    assert (history.result().steps.tolist(), pipe.is_fifo()) == ([0, 1], True)


def test_help_in_ascii():
    result = subprocess.run([*COMMAND, "staircase", "-h"], capture_output=True, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, b"--one-hot" in result.stdout) == (0, True)


@pytest.mark.parametrize(("is_full", "status"), [(False, 0), (True, 2)])
def test_a_closed_pipe_and_a_full_disk(tmp_path, is_full, status):
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full" if is_full else writing, "w") as out:
        words = ["predict", "tanh", "sample:fig5", "--plot", tmp_path / "p.svg"]
        result = subprocess.run([*COMMAND, *words], stdout=out, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, "No space" in result.stderr, "Traceback" in result.stderr) == (status, is_full, False)
    assert "<svg" in (tmp_path / "p.svg").read_text()


def test_the_command_that_an_error_gives_works(tmp_path, capsys):
    path = tmp_path / "my cars.csv"
    path.write_text("car name,fuel type,hp,mpg\na,gas,1,3\nb,oil,2,1\nc,gas,,4\nd,oil,4,2\ne,gas,3,5\n")
    assert main(["predict", "tanh", str(path)]) == 2
    message = capsys.readouterr().err
    assert "read_data" not in message
    assert main(shlex.split(message.splitlines()[-1])[1:]) == 0
    assert "fuel type=oil" in capsys.readouterr().out
