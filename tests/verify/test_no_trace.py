"""What a call leaves behind: no change to torch or the model, no worker, and no tie to the caller's arrays."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import condensation as c

X = torch.linspace(-1, 1, 40)[:, None]


def network():
    torch.manual_seed(0)
    return c.init_small_(nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 1)), std=1e-4)


def test_ctrl_c_at_any_line_of_a_record_leaves_the_modes_as_they_were():
    model = network()
    monitor = c.Monitor(model, X, every=1)

    def interrupted_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and "_preserve" in frame.f_code.co_filename and next(lines) == line:
                signal.raise_signal(signal.SIGINT)
            return trace if "_preserve" in frame.f_code.co_filename else None

        handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
        sys.settrace(trace)
        try:
            monitor.step(1.0)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
            signal.signal(signal.SIGINT, handler)
        return False

    n_interrupted = 0
    while interrupted_at(3 * n_interrupted):
        n_interrupted += 1
        assert all(part.training for part in model.modules())
        assert torch.is_grad_enabled()
    assert n_interrupted > 20


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has these switches from 2.9")
def test_precision_switches_still_follow_their_parents():
    backends = torch.backends
    before = backends.cudnn.fp32_precision
    try:
        backends.cudnn.fp32_precision, backends.cuda.matmul.fp32_precision = "tf32", "none"
        c.inspect_model(network(), X)
        assert backends.cuda.matmul.fp32_precision == "tf32"
        backends.cudnn.fp32_precision = "ieee"
        assert backends.cuda.matmul.fp32_precision == "ieee"
    finally:
        backends.cudnn.fp32_precision = before


def test_a_loaders_draws_are_undone():
    loader, before = DataLoader(TensorDataset(X, X + 1), 8, shuffle=True), torch.get_rng_state()
    c.read_data(loader)
    assert torch.get_rng_state().equal(before)


def test_a_record_inside_autocast_leaves_the_gradients():
    model = network()
    with torch.autocast("cpu", torch.bfloat16):
        c.Monitor(model, X)
        model(X).sum().backward()
    assert model[0].weight.grad is not None


class Named(nn.Sequential):
    def forward(self, x, unused=None):
        return super().forward(x)


@pytest.mark.parametrize(
    ("data", "forward", "n_nodes"),
    [
        (torch.rand(500, 3, 1), None, 30),
        ({"x": torch.rand(500, 1)}, None, 10),
        ((torch.rand(500, 1), torch.rand(500)), lambda model, batch: model(batch[0]), 10),
    ],
    ids=["sequences", "a dict", "with forward"],
)
def test_max_samples_holds_for_whole_arrays_of_any_shape(data, forward, n_nodes):
    model, seen = Named(*network()), []
    model[0].register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    assert "10 of the 500 samples" in c.Monitor(model, data, max_samples=10, forward=forward).history.notes[0]
    assert set(seen) == {n_nodes}


def test_a_model_that_needs_all_its_samples_gets_them():
    monitor = c.Monitor(network(), torch.rand(64, 1), max_samples=10, forward=lambda model, x: model(x).view(8, 8))
    assert "all are read" in monitor.history.notes[0]


def test_returned_inputs_do_not_end_the_initial_stage():
    class WithInputs(nn.Sequential):
        def forward(self, x):
            return x, super().forward(x)

    monitor = c.Monitor(WithInputs(*network()), X, every=1)
    monitor.step(1.0)
    assert monitor.history.stage_end is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: c.Monitor(network(), X, path=3), "`path` must be"),
        (lambda: c.Monitor.load(None), "`path` must be"),
        (lambda: c.Monitor(network(), X, start_step=2**70), "`start_step`"),
        (lambda: c.prune(network(), X, width={}), "`width`"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(c.SettingError, match=message):
        call()


def arrays_in(thing, seen):
    if id(thing) in seen or isinstance(thing, type | str) or callable(thing):
        return
    seen.add(id(thing))
    if isinstance(thing, np.ndarray | torch.Tensor):
        yield thing if isinstance(thing, np.ndarray) else thing.detach().numpy()
    parts = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, tuple | list) else ()
    for part in (*parts, *getattr(thing, "__dict__", {}).values()):
        yield from arrays_in(part, seen)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: c.read_data((x, y), sample_weight=y),
        lambda x, y: c.predict_orientations("tanh", (x, y)),
        lambda x, y: c.forecast("tanh", (x, y), lr=0.1, width=3, init_std=0.01, steps=20, n_runs=1),
        lambda x, y: c.fixed_points("x^2", (x, y)),
        lambda x, y: c.measure_orientations(x),
        lambda x, y: c.gram_spectrum(x),
        lambda x, y: c.staircase("tanh", (x, y), width=3, steps=5),
        lambda x, y: c.forecast_model(network().eval()[:2].append(nn.Linear(6, 1)), (x[:, :1], y), lr=0.1, steps=5),
    ],
)
def test_a_result_shares_no_memory_with_the_callers_arrays(call):
    x = np.random.default_rng(0).random((20, 2))
    y = x[:, 0] + 1
    kept = list(arrays_in(call(x, y), set()))
    assert kept
    assert not any(np.shares_memory(one, given) for one in kept for given in (x, y))


@pytest.mark.skipif(os.name != "posix", reason="elsewhere a worker ends once it has been idle")
def test_a_worker_ends_when_its_sweep_is_killed(tmp_path):
    script = (
        "import os, time\n"
        "from condensation.verify.sweeps._executors import opened\n"
        "with opened(None, 1) as workers:\n"
        "    print(workers.submit(os.getpid).result(), flush=True)\n"
        "    workers.submit(time.sleep, 60).result()\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as sweep:
        assert json.loads(sweep.stdout.readline()) != sweep.pid
        sweep.kill()
        start = time.monotonic()
        sweep.stdout.read()  # it ends once no process holds the pipe
    assert time.monotonic() - start < 50
