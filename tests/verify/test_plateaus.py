"""Forecasts, monitors and staircases name the same plateaus, whatever else the losses of a real run do."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_training import TwoLayers, tensors
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import condensation as c
from condensation.analysis.run import read_losses

X = np.linspace(-1, 1.5, 40)
Y = np.sin(3 * X) + np.sin(6 * X) / 2
LABELS = np.digitize(Y, [-0.5, 0.5])
STEPS = 1500
ACCURACY = 0.01  # of a forecast's times


def spans(plateaus):
    return [(plateau.start, plateau.end) for plateau in plateaus]


def assert_same_plateaus(found, forecast):
    assert len(found) == len(forecast.plateaus) > 0
    assert np.array(spans(found)) == pytest.approx(np.array(spans(forecast.plateaus)), rel=ACCURACY, abs=1)


def watch(losses, every=20):
    """Return the history of a monitor that is given these losses, and the steps at which it found a plateau."""
    found = []
    with c.Monitor(nn.Sequential(nn.Linear(1, 2), nn.Tanh()), torch.ones(3, 1), every=every) as monitor:
        for step, loss in enumerate(losses, 1):
            monitor.step(loss)
            if monitor.found_plateau:
                found.append(step)
    return monitor.history, found


def plain_losses(act, forecast, labels, **settings):
    """Train with torch from the forecast's start, and return the loss before each step."""
    w, a = map(torch.tensor, forecast.initial)
    a = a.reshape(len(w), -1)
    model = TwoLayers(c.as_activation(act), 1, a.shape[1], width=len(w), std=1)
    model.load_state_dict({"hidden.weight": w[:, :1], "hidden.bias": w[:, 1], "out.weight": a.T})
    x, y = tensors(X, Y)
    optimizer, losses = torch.optim.SGD(model.parameters(), **settings), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), torch.tensor(LABELS)) if labels else mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("act", "start", "settings"),
    [
        pytest.param("x^2", {"width": 4, "init_std": 0.03, "n_runs": 9}, {"lr": 0.1}, id="README"),
        pytest.param("tanh", {"init_std": 1e-5}, {"lr": 0.1}, id="tanh"),
        pytest.param("relu", {"init_std": 1e-3}, {"lr": 0.05}, id="relu"),
        pytest.param("x tanh(x)", {"init_std": 0.03}, {"lr": 0.005, "momentum": 0.9}, id="momentum"),
        pytest.param("tanh", {"init_std": 1e-4}, {"lr": 0.005, "momentum": 0.97}, id="swinging momentum"),
        pytest.param("x tanh(x)", {"init_std": 0.03, "loss": "cross_entropy"}, {"lr": 0.15}, id="cross-entropy"),
    ],
)
def test_a_monitor_names_the_plateaus_of_the_forecast(act, start, settings):
    labels = "loss" in start
    start = {"width": 6, "n_runs": 1} | start
    forecast = c.forecast(act, (X, LABELS if labels else Y), steps=STEPS, **start, **settings)
    losses = plain_losses(act, forecast, labels, **settings)
    often, seldom = (watch(losses, every)[0].plateaus for every in (15, 700))
    assert spans(often) == spans(seldom)
    assert_same_plateaus(often, forecast)


def test_a_staircase_names_the_plateaus_of_the_forecast_and_of_a_monitor():
    network = {"depth": 1, "width": 6, "init_std": 1e-4, "optimizer": "gd", "lr": 0.1}
    start = c.staircase("tanh", (X, Y), steps=0, **network).model
    hidden, readout = (layer for layer in start.modules() if isinstance(layer, nn.Linear))
    initial = torch.column_stack([hidden.weight, hidden.bias]).detach(), readout.weight.detach().T
    forecast = c.forecast("tanh", (X, Y), initial=initial, lr=0.1, steps=STEPS)
    run = c.staircase("tanh", (X, Y), steps=STEPS, every=500, **network)
    assert_same_plateaus(run.plateaus, forecast)
    assert spans(run.plateaus) == spans(watch(plain_losses("tanh", forecast, False, lr=0.1), 500)[0].plateaus)


@pytest.mark.parametrize("levels", [(1, 0.1), (1, -1), (-1, -3)])
def test_a_loss_belongs_to_the_weights_before_its_step(levels):
    history, _ = watch(np.repeat(levels, [40, 60]))  # the weights after 40 steps are the first with the lower loss
    assert spans(history.plateaus) == [(0, 40), (40, 100)]
    assert history.plateaus[1].loss_after == levels[1]


def test_brief_spikes_change_no_plateau():
    steps = np.arange(2000)
    calm = np.exp(np.interp(steps, [0, 600, 700, 1500, 1600], [0, -0.01, -2, -2.03, -4]))
    expected = spans(watch(calm, 500)[0].plateaus)
    spiky = calm.copy()
    for start, end in expected:
        spiky[(start + end) // 2 - 4 :][:8] *= 30
    assert len(expected) == 3
    assert spans(watch(spiky, 500)[0].plateaus) == expected


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_loss_that_rises_a_millionfold_is_on_no_plateau(noise):
    logs = np.interp(np.arange(400), [0, 200, 399], [0, -4, 10])
    history, found = watch(np.exp(logs + noise * np.random.default_rng(0).standard_normal(400)), 50)
    assert (history.plateaus, found) == ((), [])
    assert "on a plateau" not in str(history)


def test_a_rise_ends_a_plateau_and_a_run_can_be_stuck_above_its_best():
    history, found = watch(np.repeat([1.0, 100.0], [100, 300]))
    assert spans(history.plateaus) == [(0, 99), (100, 400)]
    assert found[-1] > 200


@pytest.mark.parametrize("e_fold", [20, 50, 100])
def test_the_end_of_a_short_steady_fall_is_not_taken_for_a_stuck_run(e_fold):
    assert watch(0.1 + np.exp(-np.arange(2 * e_fold) / e_fold), 10)[1] == []


def test_a_noisy_run_is_found_stuck_only_once_it_is():
    logs = np.interp(np.arange(2000), [0, 600], [0, -6]) + 0.3 * np.random.default_rng(0).standard_normal(2000)
    found = watch(np.exp(logs), 50)[1]
    assert 800 <= found[0] <= 1000  # from step 800 on, the plateau is a quarter of the run


def test_a_run_whose_losses_have_stopped_coming_is_not_found_stuck():
    assert watch([1.0] * 50 + [None] * 100)[1] == []


def test_asking_whether_a_plateau_was_found_changes_nothing():
    with c.Monitor(nn.Sequential(nn.Linear(1, 2), nn.Tanh()), torch.ones(3, 1), every=20) as monitor:
        for _ in range(100):  # nothing is asked at step 60
            monitor.step(1.0)
    assert watch(np.ones(100))[1] == [60]
    assert not monitor.found_plateau


@settings(max_examples=200)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=60), st.integers(1, 9))
def test_any_losses_give_plateaus_in_order(losses, repeats):
    losses = np.repeat(losses, repeats)
    ends = np.ravel(read_losses(np.arange(len(losses)), losses).plateaus)
    assert (np.diff([0, *ends, len(losses) - 1]) >= 0).all()
