"""Past a limit the answer is an error, before any allocation; and a run that is stopped ends cleanly."""

import itertools
import json
import subprocess
import sys

import pytest
import torch

from condensation import Interrupted, init_small_, staircase, verify_layers, verify_orientations
from condensation._cli import main

MODEL = torch.nn.Sequential(torch.nn.Linear(1, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))

CAPPED = """
import resource, numpy as np, condensation as c
c.verify_orientations("tanh", "sample:fig5", steps=1)
wide, tall = np.zeros((2, 200_000)), (np.zeros((100_000, 1)), np.ones(100_000))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 500_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for call in (
    lambda: c.leading_term("x+" * 5000 + "x"),
    lambda: c.leading_term("(" * 200 + "x" + ")" * 200),
    lambda: c.leading_term("x^(9^9^9)"),
    lambda: c.taylor("tanh", 10**6),
    lambda: c.predict_orientations("x^100", "sample:fig5"),
    lambda: c.predict_orientations("x^2", (wide, [1, 2])),
    lambda: c.fixed_points("x^4", (wide[:, :5000], [1, 2])),
    lambda: c.epsilon_rank(wide),
    lambda: c.measure_orientations(wide.T),
    lambda: c.verify_orientations("relu", tall, width=5000),
    lambda: c.verify_orientations("tanh", "sample:fig5", n_networks=10**9),
    lambda: c.verify_orientations("tanh", "sample:fig5", optimizer="adam", steps=10**12),
    lambda: c.staircase("tanh", "sample:fig5", depth=10**9),
    lambda: c.sweep(activations="tanh", data="sample:fig5", repeats=10**9),
):
    try:
        call()
    except c.CondensationError:
        print("refused")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space through /proc")
def test_limits_refuse_under_a_cap_on_memory_and_time():
    done = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * CAPPED.count("lambda"), done.stderr


def test_ctrl_c_keeps_what_was_finished(monkeypatch, capsys):
    def stop(step, _):
        if step == 20:
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as caught:
        staircase("tanh", "sample:fig5", every=10, callback=stop)
    assert caught.value.partial.steps.tolist() == [0, 10, 20]

    steps = itertools.cycle(range(21))
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: stop(next(steps), None))
    with pytest.raises(Interrupted) as caught:
        verify_orientations("tanh", "sample:fig5", optimizer="adam")
    assert caught.value.partial.verdict == "inconclusive"
    with pytest.raises(Interrupted) as caught:
        verify_layers(init_small_(MODEL, std=1e-8, rng=0), "sample:fig5", optimizer="adam")
    assert (caught.value.partial.verdict, caught.value.partial.steps) == ("inconclusive", 20)
    assert main(["verify", "tanh", "sample:fig5", "--optimizer", "adam", "--json"]) == 130
    assert json.loads(capsys.readouterr().out)["steps"] == 20


def test_an_unwritable_picture_keeps_the_result_and_leaves_no_file(tmp_path, capsys):
    (tmp_path / "taken.png").mkdir()
    assert main(["predict", "tanh", "sample:fig5", "--plot", str(tmp_path / "taken.png")]) == 2
    assert "1 line" in capsys.readouterr().out
    assert [path.name for path in tmp_path.rglob("*")] == ["taken.png"]
