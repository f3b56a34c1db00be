"""What users stored with a released version still opens whole, and calls keep their meaning."""

import importlib.metadata
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import condensation as c
from condensation.verify.sweeps import read_config

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
# Plateaus are derived when a history is opened. The stored run loses its first 2% by step 47 and drops until about
# step 110, which these releases read as one plateau from step 125. The file of 0.1.0 has only every 25th loss.
CORRECTED_PLATEAUS = {"0.1.0": [(24, 50), (102, 300)], "0.2.0": [(0, 47), (110, 300)]}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request):
    return request.param


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def sweep_folder(stored, tmp_path):
    return shutil.copytree(stored / "sweep", tmp_path / "sweep")


def test_a_monitor_history_opens_whole(stored, expected, tmp_path):
    history = c.Monitor.load(stored / "monitor.jsonl")
    found = history.to_dict()
    if stored.name in CORRECTED_PLATEAUS:
        assert [(one.start, one.end) for one in history.plateaus] == CORRECTED_PLATEAUS[stored.name]
        last_as_released = expected["monitor"].pop("plateaus")[-1]
        for name in ("end", "loss_after", "rank_before", "rank_after"):
            assert found["plateaus"][-1][name] == last_as_released[name]
    assert {name: found[name] for name in expected["monitor"]} == expected["monitor"]
    history.save(tmp_path / "again.jsonl")
    assert (tmp_path / "again.jsonl").read_text() == (stored / "monitor.jsonl").read_text()


def test_a_saved_staircase_model_opens(stored, expected, fig5):
    model = torch.load(stored / "staircase-model.pt", weights_only=False)
    assert model(torch.tensor(fig5[0])[:, None])[:, 0].tolist() == pytest.approx(expected["model_output"], rel=1e-12)


def test_a_saved_state_fits_a_new_staircase_model(stored, expected, fig5):
    activations = ["tanh", "gelu", "elu", "softplus", "relu"]
    model = c.staircase(activations, fig5, width=4, residual=True, output_bias=True, steps=0).model
    model.load_state_dict(torch.load(stored / "staircase-state.pt"))
    assert model(torch.tensor(fig5[0])[:, None])[:, 0].tolist() == pytest.approx(expected["model_output"], rel=1e-12)


def test_each_function_keeps_its_scale_of_lr(expected, fig5):
    check = c.verify_orientations("tanh", fig5, width=3, n_networks=1, init_std=1e-4, lr=0.3, steps=10)
    assert check.weights == pytest.approx(np.array(expected["verify_orientations_weights"]), rel=1e-10)

    run = c.staircase("tanh", fig5, depth=1, width=3, optimizer="gd", lr=0.1, steps=10, every=5)
    assert run.loss.tolist() == pytest.approx(expected["staircase_loss"], rel=1e-10)

    model = c.init_small_(nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)), std=1e-4, rng=0)
    growth = c.verify_layers(model, fig5, lr=0.3, steps=10).layers["0"].growth
    assert growth == pytest.approx(expected["verify_layers_growth"], rel=1e-10)


@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda folder: folder.name)
def test_ordinary_training_forecasts_and_diagnoses_keep_their_scale(expected, fig5):
    settings = {"lr": 0.05, "momentum": 0.5, "weight_decay": 0.01, "init_std": 1e-2, "width": 3, "steps": 10}
    check = c.verify_orientations("tanh", fig5, optimizer="sgd", n_networks=1, **settings)
    assert check.weights == pytest.approx(np.array(expected["ordinary_weights"]), rel=1e-10)
    assert c.forecast("tanh", fig5, n_runs=1, **settings).loss == pytest.approx(expected["forecast_loss"], rel=1e-10)
    model = c.init_small_(nn.Sequential(nn.Linear(1, 30), nn.Tanh(), nn.Linear(30, 1)), std=1e-4, rng=0)
    assert c.diagnose(model, fig5).loss == pytest.approx(expected["diagnose_loss"], rel=1e-3)


def test_a_sweep_folder_opens_whole(stored, sweep_folder):
    table = c.load_sweep(sweep_folder / "runs")
    written = pd.read_csv(sweep_folder / "runs/sweep.csv")
    assert table.release.tolist() == [stored.name] * 4
    assert [c.as_activation(name).expression for name in table.activation.unique()] == [
        c.as_activation(name).expression for name in written.activation.unique()
    ]
    written = written.sort_values(["activation", "optimizer"], ignore_index=True)
    same = [name for name in written.columns if name not in ("activation", "data")]
    reread = pd.read_csv(io.StringIO(table[same].to_csv(index=False)))
    pd.testing.assert_frame_equal(reread, written[same])


class Remembering(ThreadPoolExecutor):
    """The releases stored the same grid, so each of its runs is trained once."""

    def __init__(self):
        super().__init__(1)
        self.futures = {}

    def submit(self, function, act, data, keywords, seed):
        key = act.expression, data.x.tobytes(), data.y.tobytes(), repr(keywords), seed
        if key not in self.futures:
            self.futures[key] = super().submit(function, act, data, keywords, seed)
        return self.futures[key]


@pytest.fixture(scope="module")
def executor():
    with Remembering() as remembering:
        yield remembering


def test_a_resumed_sweep_reuses_no_old_verdict_and_loses_none(stored, sweep_folder, executor):
    before = {path: path.read_bytes() for path in sweep_folder.rglob("*.json")}
    frame = c.sweep(**read_config(sweep_folder / "grid.toml"), executor=executor)
    assert frame.verdict.tolist() == ["confirmed"] * 4
    assert {path: path.read_bytes() for path in before} == before
    table = c.load_sweep(sweep_folder)
    assert table.release.tolist() == [stored.name] * 4 + [importlib.metadata.version("condensation")] * 4
    new = table[table.release != stored.name]
    assert (set(new.activation), set(new.data)) == ({"tanh", "x tanh(x)"}, {"wave"})


def test_load_sweep_names_what_it_cannot_read(sweep_folder, tmp_path):
    first, second, *_ = sorted((sweep_folder / "runs").glob("*.json"))
    first.write_text("{")
    with pytest.warns(c.CondensationWarning, match=first.name):
        assert len(c.load_sweep(sweep_folder)) == 3
    first.unlink()
    second.write_text(second.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(c.DataError, match="version 2"):
        c.load_sweep(sweep_folder)
    (tmp_path / "empty").mkdir()
    for folder, words in ((tmp_path / "empty", "holds no run"), (tmp_path / "missing", "no folder")):
        with pytest.raises(c.DataError, match=words):
            c.load_sweep(folder)
