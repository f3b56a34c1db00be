import contextlib
import copy
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from condensation import (
    CondensationWarning,
    DataError,
    Monitor,
    SettingError,
    init_small_,
    inspect_model,
    plot,
    write_report,
)
from condensation.analysis.run import read_losses

X = torch.linspace(-1, 1, 64)[:, None]


def small():
    return init_small_(nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1)), std=1e-4, rng=0)


def train(model, monitor, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := (model(X) - X).square().mean()).backward()
        optimizer.step()
        monitor.step(loss)


def test_training_is_bit_for_bit_the_same():
    def run(watched):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 9), nn.BatchNorm1d(9), nn.ReLU(True), nn.Dropout(), nn.Linear(9, 1))
        loader = DataLoader(TensorDataset(X, X**2), 16, shuffle=True, generator=torch.Generator().manual_seed(1))
        optimizer = torch.optim.Adam(model.parameters())
        with Monitor(model, loader, every=1) if watched else contextlib.nullcontext() as monitor:
            for x, y in (batch for _ in range(3) for batch in loader):
                optimizer.zero_grad()
                (loss := (model(x) - y).square().mean()).backward()
                optimizer.step()
                if watched:
                    monitor.step(loss)
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_a_model_that_draws_random_numbers_leaves_them_undrawn():
    class Noisy(nn.Sequential):
        def forward(self, x):
            return super().forward(x + random.random() + torch.rand(1))

    model, before = Noisy(*small()), (random.getstate(), torch.get_rng_state().tolist())
    Monitor(model, X, every=1).step(1.0)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_events_callback_tensorboard_and_file(tmp_path):
    model, seen = small(), {}
    keywords = {"callback": seen.__setitem__, "tensorboard": tmp_path / "tb", "path": tmp_path / "run.jsonl"}
    with Monitor(model, X, every=10, **keywords) as monitor:
        train(model, monitor, 400)
    history, final = monitor.history, inspect_model(model, X).layers["0"]
    assert (history.ranks[0, 0], history.ranks[-1, 0], history.n_lines[-1, 0]) == (0, final.epsilon_rank, final.n_lines)
    assert history.plateaus[0].start < history.jumps["0"][0].end <= history.stage_end < history.plateaus[0].end + 50
    assert seen[400]["epsilon_rank/0"] == final.epsilon_rank
    events = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("epsilon_rank/0")
    assert [event.value for event in events] == history.ranks[:, 0].tolist()
    monitor.save(tmp_path / "saved.jsonl")
    for name in ("run.jsonl", "saved.jsonl"):
        pd.testing.assert_frame_equal(Monitor.load(tmp_path / name).to_frame(), monitor.to_frame())
    assert len(plot.overview(history).axes) >= 3
    with pytest.raises(SettingError, match="exists"):
        Monitor(model, X, path=tmp_path / "run.jsonl")


def test_an_interrupted_run_keeps_its_records(tmp_path):
    model, path = small(), tmp_path / "run.jsonl"
    with contextlib.suppress(KeyboardInterrupt), Monitor(model, X, every=2, path=path) as monitor:
        train(model, monitor, 5)
        raise KeyboardInterrupt
    assert Monitor.load(path).steps.tolist() == [0, 2, 4]
    path.write_text(path.read_text()[:-30])
    with pytest.warns(CondensationWarning, match="cut off"):
        assert Monitor.load(path).steps.tolist() == [0, 2]
    for text, words in (("x,y\n", "no Monitor file"), (path.read_text().replace('"version": 1', '"version": 9'), "9")):
        path.write_text(text)
        with pytest.raises(DataError, match=words):
            Monitor.load(path)


def test_a_file_of_format_1_opens():
    history = Monitor.load(Path(__file__).with_name("monitor-v1.jsonl"))
    assert (history.layers, history.steps.tolist(), history.spectra("0").shape) == (("0",), [0, 1, 2], (3, 2))


def test_a_diverged_model_does_not_stop_the_loop():
    monitor = Monitor(model := small(), X, every=1)
    model[0].weight.data[0] = torch.nan
    with pytest.warns(CondensationWarning, match="not finite"):
        monitor.step(torch.nan)
    assert monitor.history.ranks[-1, 0] == -1


def test_a_path_in_the_home_folder_is_kept_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model, x = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), torch.linspace(-1, 1, 9)
    monitor = Monitor(model, x, path="log.jsonl")
    monkeypatch.chdir(tmp_path.parent)
    monitor.step(1.0)
    monitor.close()
    with pytest.raises(SettingError, match="exists"):
        Monitor(model, x, path="~/log.jsonl")
    assert Monitor.load("~/log.jsonl").steps.tolist() == [0, 1]


def test_max_samples_spans_a_sorted_array_and_ends_a_generator():
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU(), nn.Linear(1, 1)), torch.linspace(-1, 1, 40_000)
    nn.init.ones_(model[0].weight)
    history = Monitor(model, x).history
    assert history.eigenvalues.item() == pytest.approx(1 / 6, rel=0.05)
    assert "max_samples" in history.notes[0]
    assert Monitor(model, (torch.ones(7, 1) for _ in iter(int, 1))).history.eigenvalues.item() == 1


def test_a_steady_fall_has_no_plateau():
    with Monitor(nn.Sequential(nn.Linear(1, 2), nn.Tanh()), torch.ones(3, 1), every=1) as monitor:
        for step in range(100):
            monitor.step(-1.0 - step)
    assert monitor.history.plateaus == ()


def test_a_run_resumes_in_its_file_as_if_it_had_never_stopped(tmp_path):
    whole = small()
    with Monitor(whole, X, every=10) as uninterrupted:
        train(whole, uninterrupted, 60)

    model, path = small(), tmp_path / "run.jsonl"
    killed = Monitor(model, X, every=10, path=path, resume=True)
    train(model, killed, 20)
    checkpoint = copy.deepcopy(model.state_dict())
    train(model, killed, 25)
    path.write_text(path.read_text()[:-30])
    model.load_state_dict(checkpoint)
    with pytest.warns(CondensationWarning, match="cut off"):
        resumed = Monitor(model, X, every=10, path=path, resume=True, start_step=20)
    train(model, resumed, 20)
    with pytest.warns(CondensationWarning, match="damaged"):
        again = Monitor(model, X, every=10, path=path, resume=True)
    train(model, again, 20)
    pd.testing.assert_frame_equal(again.to_frame(), uninterrupted.to_frame())
    with pytest.warns(CondensationWarning, match="damaged"):
        pd.testing.assert_frame_equal(Monitor.load(path).to_frame(), uninterrupted.to_frame())
    assert Monitor.load(tmp_path / "run.replaced-1.jsonl").steps.tolist() == [30]


def test_a_released_file_resumes_and_another_model_is_refused(tmp_path):
    path = shutil.copy(Path(__file__).with_name("monitor-v1.jsonl"), tmp_path / "run.jsonl")
    before = path.read_bytes()
    with pytest.raises(SettingError, match="widths"):
        Monitor(small(), X, path=path, resume=True)
    assert path.read_bytes() == before
    Monitor(nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1)), X, every=1, path=path, resume=True).step(1.0)
    assert Monitor.load(path).steps.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("damage", [b"\xff\x00{", b'{"step": 3}', b"[1, 2]"])
@pytest.mark.parametrize("line", range(5))
def test_one_damaged_line_loses_only_itself(tmp_path, line, damage):
    path = tmp_path / "run.jsonl"
    train(model := small(), Monitor(model, X, every=1, path=path), 3)
    lines = path.read_bytes().split(b"\n")
    lines[line] = damage
    path.write_bytes(b"\n".join(lines))
    with pytest.warns(CondensationWarning, match=f"line {line + 1}"):
        assert Monitor.load(path).steps.tolist() == [step for step in range(4) if step != line - 1]


def plateaus(losses):
    return read_losses(np.arange(len(losses)), losses).plateaus


@pytest.mark.parametrize(("noise", "memory"), [(0.002, 0), (0.01, 0), (0.05, 0), (0.3, 0), (1, 0), (0.3, 0.8)])
def test_noise_makes_no_plateau_and_hides_none(noise, memory):
    steps = np.arange(5000)
    stairs = np.interp(steps, [0, 1500, 2000, 3500, 5000], [0, 0, -3, -3, -7])
    for seed in range(10):
        shocks = np.random.default_rng(seed).standard_normal(5000)
        jitter = noise * lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks)
        assert plateaus(np.exp(-3 * steps / 5000 + jitter)) == []
        found = plateaus(np.exp(stairs + jitter))
        on_plateau = sum((steps >= start) & (steps <= end) for start, end in found) > 0
        assert on_plateau[:1500].mean() > 0.5 < on_plateau[2000:3500].mean()
        assert not on_plateau[[1750, *range(3900, 5000)]].any()


def test_the_monitor_uses_every_loss_and_says_what_it_lacked():
    model, rng = small(), np.random.default_rng(0)
    with Monitor(model, X, every=100) as noisy, Monitor(model, X, every=1000) as blind:
        for step in range(5000):
            noisy.step(np.exp(-3 * step / 5000 + 0.3 * rng.normal()))
            blind.step()
    assert (noisy.history.plateaus, noisy.history.notes) == ((), ())
    assert "no loss was given" in str(blind.history)
    monitor = Monitor(model, X, every=3)
    monitor.step(1.0)
    monitor.step(float("inf"))
    with pytest.warns(CondensationWarning, match="not finite at step 2"):
        monitor.step(1.0)


def test_a_trainer_may_convert_the_model_later(tmp_path):
    model = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
    monitor = Monitor(model, X.double() / 3, every=1, path=tmp_path / "run.jsonl")
    model.double()
    monitor.step(1.0)
    expected = torch.linalg.svdvals(model[:2](X.double() / 3).detach()) ** 2 / 64
    assert monitor.history.eigenvalues[-1][:4] == pytest.approx(expected[:4].numpy(), rel=1e-6)
    (tmp_path / "empty.jsonl").write_text((tmp_path / "run.jsonl").read_text().splitlines()[0])
    write_report(Monitor.load(tmp_path / "empty.jsonl"), tmp_path / "report.html")
    assert "0 records" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_step_with_a_wrong_digit_is_left_out(tmp_path):
    path = tmp_path / "run.jsonl"
    train(model := small(), Monitor(model, X, every=1, path=path), 3)
    path.write_text(path.read_text().replace('"step": 1,', '"step": 91,'))
    with pytest.warns(CondensationWarning, match="line 3"):
        assert Monitor.load(path).steps.tolist() == [0, 2, 3]
