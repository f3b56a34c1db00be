"""Each opening sentence is true of its result's numbers, in runs that fall, rise or diverge."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import condensation as c

pytestmark = pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
GRID = np.linspace(-1, 1.5, 20)
X = torch.tensor(GRID)[:, None]
NUMBER = r"(-?\d[\d,]*\.?\d*(?:e[+-]\d+)?)"
RATES = st.sampled_from([1e-4, 0.01, 0.1, 0.3, 1.0, 5.0])


def some(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def opening(result):
    text = " ".join(str(result).split("\n\n")[0].split())
    assert not re.search(r"\b(nan|inf|None)\b", text), text
    return text


def numbers(pattern, text):
    found = re.search(pattern.replace("#", NUMBER), text)
    return [float(one.replace(",", "").rstrip(".")) for one in found.groups()] if found else []


def network(std, seed=0):
    return c.init_small_(nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1)).double(), std=std, rng=seed)


def check_forecast(run):
    text, loss = opening(run), run.loss
    assert ("steps that were asked for" in run.reason) == (run.stop == "steps")
    if "too large from the first step" in text:
        assert run.unstable_step == 0
        return
    if pair := numbers("fall from # at step .*, and reach #", text):
        assert pair[1] < pair[0]
    if "not have begun to fall" in text:
        assert loss == pytest.approx(loss[0], rel=0.021)
    if peak := numbers("rise to # at step #", text):
        assert loss[run.steps == peak[1]] == pytest.approx(peak[0], rel=0.01)
    spikes = (loss > 2 * np.minimum.accumulate(loss)) & (loss > np.minimum.accumulate(loss) + 0.02 * loss[0])
    assert peak or not (spikes.any() or loss[-1] > 1.021 * loss[0]), text


@some(40)
@given(
    st.sampled_from(["tanh", "relu"]),
    st.sampled_from(["gd", "adam"]),
    RATES,
    st.sampled_from([1e-3, 0.3]),
    st.sampled_from([1, 1000]),
)
def test_a_forecast_and_its_check(act, optimizer, lr, std, size):
    run = c.forecast(
        act, (GRID, size * np.sin(3 * GRID)), optimizer=optimizer, lr=lr, width=6, init_std=std, steps=60, n_runs=1
    )
    check_forecast(run)
    text = opening(c.verify_forecast(run))
    assert run.unstable_step is None or "Forecast further" not in text


@some(12)
@given(st.sampled_from(["gd", "adam"]), RATES, st.sampled_from([1e-3, 0.3]))
def test_a_forecast_of_a_model(optimizer, lr, std):
    check_forecast(c.forecast_model(network(std), (X, torch.sin(3 * X)), optimizer=optimizer, lr=lr, steps=40))


def check_plateaus(plateaus, steps, losses):
    for plateau in plateaus:
        inside = losses[(steps > plateau.start) & (steps < plateau.end)]
        assert not len(inside) or np.median(inside[-3:]) < 2 * np.median(inside[:3])


@some(30)
@given(st.lists(st.sampled_from([0.0, 0.0, -0.05, 0.02, 0.2]), min_size=1, max_size=4))
def test_a_monitor(slopes):
    losses = np.exp(np.cumsum(np.repeat(slopes, 60)))
    with c.Monitor(network(0.1), X, every=30) as monitor:
        for loss in losses:
            monitor.step(loss)
    check_plateaus(monitor.history.plateaus, np.arange(len(losses)), losses)
    assert ("on a plateau" in opening(monitor.history)) == (slopes[-1] == 0)
    assert all(
        f"{one.start} to {one.end} (loss" in " ".join(str(monitor.history).split()) for one in monitor.history.plateaus
    )


@pytest.mark.parametrize(
    "losses", [np.linspace(1, 1.45, 300), np.linspace(-1, -0.6, 300), np.append(0, np.geomspace(1, 1e6, 299))]
)
def test_a_loss_that_rises_is_on_no_plateau(losses):
    with c.Monitor(network(0.1), X, every=100) as monitor:
        for loss in losses:
            monitor.step(loss)
    assert "on a plateau" not in opening(monitor.history)


@some(15)
@given(st.sampled_from(["sgd", "adam"]), RATES, st.sampled_from([1e-3, 0.3]))
def test_a_staircase(optimizer, lr, std):
    run = c.staircase("tanh", (GRID, np.sin(3 * GRID)), optimizer=optimizer, lr=lr, width=6, init_std=std, steps=80)
    if pair := numbers("(?:fell|falls?) from # to #", opening(run)):
        assert pair[1] <= pair[0]
    check_plateaus(run.plateaus, np.arange(len(run.loss)), run.loss)


@some(12)
@given(st.sampled_from([torch.optim.SGD, torch.optim.Adam]), RATES, st.sampled_from([1e-3, 0.3]))
def test_a_diagnosis_and_a_revival(kind, lr, std):
    model, data = network(std), (X, torch.sin(3 * X))
    optimizer = kind(model.parameters(), lr)
    text = opening(found := c.diagnose(model, data, optimizer=optimizer))
    if (
        pair := numbers("(?:reached|fell to) #[a-z ]*, against #", text)
        or numbers("from # to #, and it was still", text)[::-1]
    ):
        assert pair[0] < pair[1]
    assert not (found.reasons and "Nothing looks stuck" in text)
    revival = c.revive_(model, data, optimizer=optimizer)
    if pair := numbers("went from # to #", opening(revival)):
        assert pair[0] > pair[1] == pytest.approx(nn.functional.mse_loss(model(X), data[1]).item(), rel=0.01)


@some(8)
@given(st.sampled_from([0, 1e-3, 1]), st.sampled_from([0.3, 1.0]))
def test_an_inspection_and_a_pruning(size, keep):
    model = network(1)
    for parameter in model[2].parameters():
        parameter.data *= size
    report = c.inspect_model(model, X)
    assert numbers("# of # neurons", opening(report)) in ([report.layers["0"].epsilon_rank, 6], [])
    pruned = c.prune(model, X, keep=keep)
    if change := numbers("differs by # of", opening(pruned)):
        gap = (pruned.model(X) - model(X)).norm().item()
        assert (change[0] == 0) == (gap == 0)


@some(15)
@given(st.sampled_from(["tanh", "x tanh(x)", "relu"]), st.sampled_from([0, 1, 3]), st.sampled_from([0, 1]))
def test_a_prediction(act, frequency, shift):
    try:
        found = c.predict_orientations(act, (GRID, np.sin(frequency * GRID) + shift))
    except c.CondensationError:
        assert frequency == shift == 0
        return
    assert numbers("# (?:straight )?lines?", opening(found)) in ([found.n_lines], [])
