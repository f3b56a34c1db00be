"""Forecasts beside real training, and the check of them beside planted faults."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from plain_training import TwoLayers, steps, tensors
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import condensation
from condensation import CondensationWarning, SettingError, forecast, verify_forecast
from condensation._cli import main
from condensation.analysis.engine import Network, losses_together
from condensation.analysis.run import read_setup

X = np.linspace(-1, 1.5, 30)
Y = np.sin(3 * X) + np.sin(6 * X) / 2


def losses_of(model, optimizer, x, y, count, loss=mse_loss):
    first = loss(model(x), y).item()
    return np.array([first, *(loss(model(x), y).item() for _ in steps(model, optimizer, x, y, count, loss=loss))])


def x_tanh_x(z):
    return z * z.tanh()


@pytest.mark.parametrize(
    ("act", "std", "loss", "output_bias", "settings"),
    [
        (torch.tanh, 1e-5, "mse", False, {"lr": 0.1}),
        (torch.relu, 1e-3, "mse", True, {"lr": 0.05, "weight_decay": 1e-3}),
        (x_tanh_x, 3e-2, "mse", False, {"lr": 0.005, "momentum": 0.9}),
        (x_tanh_x, 3e-2, "cross_entropy", True, {"lr": 0.15}),
        (nn.Softplus(), 1e-3, "mse", False, {"lr": 0.1}),
    ],
)
def test_a_models_own_run_is_forecast(act, std, loss, output_bias, settings):
    x, y = tensors(X, Y)
    if loss == "cross_entropy":
        y = torch.bucketize(y[:, 0], torch.tensor([-0.5, 0.5]))
    model = TwoLayers(act, 1, 1 if loss == "mse" else 3, width=6, std=std, output_bias=output_bias)
    run = forecast(act, (x, y), initial=model, loss=loss, steps=1500, **settings)
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    real = losses_of(model, optimizer, x, y, 1500, mse_loss if loss == "mse" else cross_entropy)
    drops = [one for one in run.plateaus if one.drop_step]
    assert drops
    assert [one.drop_step for one in drops] == pytest.approx([(real <= one.drop_loss).argmax() for one in drops], 0.01)
    assert run.escape_step == pytest.approx((real <= 0.98 * real[0]).argmax(), rel=0.01)
    assert run.loss[-1] == pytest.approx(real[-1], abs=0.002 * real[0])
    assert run.ranks[-1] == condensation.epsilon_rank(act(model.hidden(x)))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_is_forecast_to_the_end_of_the_first_plateau(kind):
    model = TwoLayers(x_tanh_x, 1, width=6, std=1e-4)
    run = forecast(x_tanh_x, (X, Y), initial=model, lr=1e-3, optimizer=kind.__name__.lower())
    real = losses_of(model, kind(model.parameters(), 1e-3), *tensors(X, Y), int(run.steps[-1]))
    assert run.loss == pytest.approx(real[run.steps], rel=1e-9)
    assert real[-2] > 0.98 * real[0] >= real[-1]
    assert "end of the first plateau" in run.reason
    assert verify_forecast(run).verdict == "confirmed"


def test_the_step_from_which_the_rate_is_too_large_is_where_training_starts_to_oscillate():
    model = TwoLayers(torch.tanh, 1, width=6, std=1e-3)
    with pytest.warns(CondensationWarning, match="`lr` is too large") as caught:
        run = forecast("tanh", (X, Y), initial=model, lr=0.5, steps=600)
    advised = float(str(caught[0].message).split("below ")[1].split()[0])
    calm = forecast("tanh", (X, Y), initial=model, lr=0.95 * advised, steps=int(300 / advised))
    real = losses_of(model, torch.optim.SGD(model.parameters(), 0.5), *tensors(X, Y), 600)
    first_rise = (np.diff(real) > 0).argmax()
    assert 0.6 * first_rise < run.unstable_step <= first_rise
    assert calm.unstable_step is None
    check = verify_forecast(run)
    assert check.verdict == "inconclusive"
    assert f"`lr` is too large from step {run.unstable_step} on" in check.reason


def test_float32_stalls_where_the_forecast_warns_of_it():
    model = TwoLayers(x_tanh_x, 1, width=6, std=1e-7).float()
    with pytest.warns(CondensationWarning) as caught:
        forecast(x_tanh_x, (X, Y), initial=model, lr=0.1, steps=10**9)
    assert any("float32" in str(one.message) for one in caught)
    before = model.hidden.weight.detach().clone()
    losses_of(model, torch.optim.SGD(model.parameters(), 0.1), *(part.float() for part in tensors(X, Y)), 50)
    assert (model.hidden.weight == before).float().mean() > 0.5


def test_the_range_over_starts_holds_most_real_runs():
    run = forecast("x^2", (X, Y), lr=0.1, width=4, init_std=0.03, steps=3000)
    generator = torch.Generator().manual_seed(0)
    w, a = (nn.Parameter(0.03 * torch.randn(400, 4, k, generator=generator).double()) for k in (2, 1))
    x, y = tensors(np.column_stack([X, np.ones(30)]), Y)
    optimizer, losses = torch.optim.SGD([w, a], 0.1), []
    for _ in range(int(run.spread.escape_step[1]) + 1):
        loss = ((x @ w.mT).square() @ a - y).square().mean(dim=(1, 2))
        losses.append(loss.detach().numpy())
        optimizer.zero_grad()
        loss.sum().backward()
        optimizer.step()
    escaped = (np.array(losses) <= 0.98 * losses[0]).mean(axis=1)
    assert 0.7 <= escaped[-1] - escaped[int(run.spread.escape_step[0])] <= 0.9
    assert 0.35 <= escaped[run.escape_step] <= 0.65
    again = forecast("x^2", (X, Y), lr=0.1, initial=run.initial, steps=3000)
    assert (again.escape_step, again.spread) == (run.escape_step, None)


def frozen():
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    model[2].weight.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (TwoLayers(lambda z: z, 1, std=1e-9), "own activation"),
        (TwoLayers(torch.tanh, 1, std=1e-3, after=lambda x, y: y + x), "skip connection"),
        (TwoLayers(torch.tanh, 2, std=1e-3), "2 → 30"),
        (nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 4), nn.Linear(4, 1)), "3 linear layers"),
        (nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 1)), "Dropout"),
        (frozen(), "'2.weight' is frozen"),
    ],
)
def test_a_model_that_is_another_network_is_refused(model, message):
    with pytest.raises(SettingError, match=message):
        forecast("tanh", (X, Y), initial=model, lr=0.1)


@pytest.fixture(scope="module")
def short():
    return forecast("tanh", (X, Y), lr=0.1, width=6, init_std=1e-3, steps=700, n_runs=1)


def test_a_true_forecast_is_confirmed_and_drawn(short):
    check = verify_forecast(short)
    assert (check.verdict, check.escape_step, check.ranks[-1]) == ("confirmed", short.escape_step, short.ranks[-1])
    assert np.nanmax(np.abs(check.step_errors)) < 0.01
    json.dumps(check.to_dict(), allow_nan=False)
    top, bottom = condensation.plot.overview(check, figure=Figure()).axes
    assert [line.get_label() for line in top.lines] == ["trained", "forecast"]
    assert len(top.patches) == len(bottom.patches) == len(short.plateaus)
    assert verify_forecast(short, steps=20).verdict == "inconclusive"


def with_first_plateau(run, **changes):
    return replace(run, plateaus=(replace(run.plateaus[0], **changes), *run.plateaus[1:]))


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (lambda run: with_first_plateau(run, drop_step=int(1.06 * run.plateaus[0].drop_step)), "came at step"),
        (lambda run: replace(run, escape_step=int(1.06 * run.escape_step)), "first fall by 2% came"),
        (lambda run: with_first_plateau(run, drop_loss=1e-9), "had not come"),
        (lambda run: with_first_plateau(run, level=1.03 * run.loss[0]), "lay at"),
        (
            lambda run: replace(run, plateaus=(), escape_step=None, loss=np.full(len(run.loss), run.loss[0])),
            "the loss was",
        ),
    ],
)
def test_a_planted_fault_is_refuted(short, fault, symptom):
    check = verify_forecast(fault(short))
    assert check.verdict == "refuted"
    assert symptom in check.reason


def test_a_fault_in_the_forecasts_own_gradient_is_refuted(monkeypatch):
    honest = Network._pulled_back
    monkeypatch.setattr(Network, "_pulled_back", lambda *arguments: honest(*arguments) * 1.1)
    run = forecast("tanh", (X, Y), lr=0.1, width=6, init_std=1e-3, steps=300, n_runs=1)
    assert verify_forecast(run).verdict == "refuted"


def test_the_command_checks_and_draws(tmp_path, capsys):
    words = ["forecast", "tanh", "sample:fig5", "--lr", "0.1", "--width", "5", "--init-std", "1e-3", "--n-runs", "1"]
    assert main([*words, "--steps", "3e2", "--check", "--json", "--plot", str(tmp_path / "run.png")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["verdict"], printed["forecast"]["steps"][-1]) == ("confirmed", 300)
    assert (tmp_path / "run.png").stat().st_size > 10_000


def test_single_steps_keep_their_momentum_across_tries_of_the_flow():
    model = TwoLayers(torch.relu, 1, width=6, std=1e-2)
    run = forecast("relu", (X, Y), initial=model, lr=0.02, momentum=0.5, steps=700)
    real = losses_of(model, torch.optim.SGD(model.parameters(), 0.02, 0.5), *tensors(X, Y), 700)
    assert run.n_stepped == 700
    assert run.loss == pytest.approx(real[run.steps], rel=1e-9)


def test_a_run_in_which_nothing_happens_confirms_nothing():
    flat = forecast("x^2", (X, Y), lr=0.05, width=4, init_std=1e-6, steps=100, n_runs=1)
    assert verify_forecast(flat).verdict == "inconclusive"


@pytest.mark.parametrize("act", ["relu", "tanh"])
def test_starts_that_step_together_have_the_losses_of_their_own_runs(act, fig5):
    setup = read_setup(act, fig5, lr=0.05, momentum=0.5, width=3, init_std=0.3, loss=nn.MSELoss())
    network = Network(setup)
    starts = np.random.default_rng(0).normal(0, 0.3, (3, network.size))
    found = losses_together(network, setup.optimizer, starts, np.array([0.0, np.inf, 0.0]), 30)
    assert [len(losses) for losses in found] == [31, 1, 31]
    x, y = torch.tensor(np.column_stack([fig5[0], np.ones(40)])), torch.tensor(fig5[1])[:, None]
    w, a = (torch.tensor(part, requires_grad=True) for part in network.parts(starts[2])[:2])
    optimizer = torch.optim.SGD([w, a], 0.05, 0.5)
    for expected in found[2]:
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(getattr(torch, act)(x @ w.T) @ a, y)).backward()
        optimizer.step()
        assert loss.item() == pytest.approx(expected, rel=1e-10)
