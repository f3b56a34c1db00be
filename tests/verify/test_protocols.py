"""The check's protocols against gradient flow itself, integrated by SciPy from autograd's gradients."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from stored_runs import StoredRun
from torch import nn

import condensation as c


def unit(w):
    return w / np.linalg.norm(w, axis=-1, keepdims=True)


def angle(u, v):
    return np.degrees(np.linalg.norm(unit(u) - unit(v), axis=-1))


def gradient_flow(function, data, w, a, until, output_bias=False):
    """Integrate one network until its first neuron has the length ``until``, and return its input weights."""
    x, y = torch.tensor(np.column_stack([data[0], np.ones(len(data[1]))])), torch.tensor(data[1])

    def loss(flat):
        output = function(x @ flat[: w.size].reshape(w.shape).T) @ flat[w.size : -1] + output_bias * flat[-1]
        return (output - y).square().mean() / 2

    def velocity(_, flat):
        flat = torch.tensor(flat, requires_grad=True)
        return -torch.autograd.grad(loss(flat), flat)[0].numpy()

    def arrives(_, flat):
        return np.linalg.norm(flat[: w.size].reshape(w.shape), axis=1).max() - until

    arrives.terminal = True
    start = np.r_[w.ravel(), a.ravel(), 0]
    solution = solve_ivp(velocity, (0, 1e16), start, "LSODA", events=arrives, rtol=1e-8, atol=1e-14)
    assert solution.status == 1
    return solution.y[: w.size, -1].reshape(w.shape)


def start_and_end(act, data, steps, **settings):
    """Return the weights before any step, and after ``steps`` short ones, while they are still turning."""
    run = StoredRun(act, data, **settings, lr=0.002, steps=steps)
    return run.w[0], run.a[0], run.trained[0]


@pytest.mark.parametrize(
    ("act", "function"), [("x tanh x", lambda z: z * z.tanh()), ("x^2 tanh x", lambda z: z * z * z.tanh())]
)
@pytest.mark.parametrize("output_bias", [False, True])
def test_each_neuron_on_its_clock_follows_its_path_under_gradient_flow(fig5, act, function, output_bias):
    data = fig5[0], fig5[1] + 0.3
    settings = {"protocol": "clock", "width": 5, "n_networks": 1, "init_std": 1e-4, "output_bias": output_bias}
    w, a, trained = start_and_end(act, data, 1200, **settings)
    grown = np.flatnonzero(np.linalg.norm(trained, axis=1) > 2 * np.linalg.norm(w, axis=1))
    assert len(grown) >= 3
    assert angle(trained[grown], w[grown]).max() > 10
    for j in grown:
        flowed = gradient_flow(function, data, w[j : j + 1], a[j], np.linalg.norm(trained[j]), output_bias)
        assert angle(flowed[0], trained[j]) < 0.2


@pytest.mark.parametrize(("act", "function"), [("sigmoid", torch.sigmoid), ("cos", torch.cos)])
def test_flow_with_the_mean_solved_for_follows_gradient_flow(fig5, act, function):
    """It skips the time that fitting the mean takes, which matters less the more slowly the neurons grow."""

    def error(size):
        data = fig5[0], size * (fig5[1] - fig5[1].mean()) + 0.002
        w, a, trained = start_and_end(act, data, 1200, protocol="flow", width=5, n_networks=1, init_std=1e-3)
        flowed = gradient_flow(function, data, w, a, np.linalg.norm(trained, axis=1).max())
        assert angle(trained, w).max() > 10
        return np.linalg.norm(flowed - trained, axis=1).max() / np.linalg.norm(trained, axis=1).max()

    assert error(1) < 0.02
    assert error(0.1) < 0.004


@pytest.mark.parametrize(("act", "outputs"), [("x^2", 1), ("x^3", 1), ("tanh", 2)])
def test_the_angle_to_a_line_falls_as_growth_to_the_minus_gap(act, outputs):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((40, 3)), rng.standard_normal((40, outputs))
    settings = {"protocol": "clock", "width": 32, "n_networks": 1, "init_std": 1e-12, "lr": 0.01}
    early, late = (StoredRun(act, data, **settings, steps=steps) for steps in (900, 1300))
    lines, gaps = late.predicted.lines, late.predicted.gaps
    nearest = np.abs(late.trained[0] @ lines.T).argmax(axis=1)
    angles = [
        angle(run.trained[0], lines[nearest] * np.sign((late.trained[0] * lines[nearest]).sum(axis=1))[:, None])
        for run in (early, late)
    ]
    growth = np.linalg.norm(late.trained[0], axis=1) / np.linalg.norm(early.trained[0], axis=1)
    slowest = gaps.argmin()
    measured = (nearest == slowest) & (growth > 10) & (angles[0] < 10)
    assert measured.sum() >= 3
    assert gaps[slowest] < 0.9
    exponents = np.log(angles[0] / angles[1])[measured] / np.log(growth[measured])
    assert np.median(exponents) == pytest.approx(gaps[slowest], rel=0.1)


def test_predicted_shares_are_the_trained_counts(fig5):
    check = c.verify_orientations("x^2 tanh x", fig5, width=1000, n_networks=2)
    w = check.weights.reshape(-1, 2)
    on_lines = np.abs(unit(w) @ check.predicted.lines.T) > np.cos(np.radians(1))
    grown = np.linalg.norm(w, axis=1) > 1e3 * check.init_std
    # Two samples of 2000 differ by at most 0.016 as a standard deviation.
    assert (on_lines & grown[:, None]).mean(axis=0) == pytest.approx(check.predicted.shares, abs=0.05)


def test_the_initial_stage_ends_at_one_step_for_all_who_ask():
    x = np.linspace(-1, 1, 40)
    data, settings = (x, 2 * x), {"width": 20, "n_networks": 1, "init_std": 1e-4, "steps": 300}
    start = StoredRun("tanh", data, lr=0.05, **settings)
    model = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1, bias=False)).double()
    with torch.no_grad():
        model[0].weight[:, 0], model[0].bias[:] = torch.tensor(start.w[0].T)
        model[2].weight[:] = torch.tensor(start.a[0].T)
    ends = [
        c.verify_orientations("tanh", data, lr=0.05, **settings).stage_end,
        c.verify_layers(model, data, lr=0.05).steps,
    ]

    inputs, targets = (torch.tensor(part)[:, None] for part in data)
    optimizer, fitted = torch.optim.SGD(model.parameters(), lr=0.025), []
    with c.Monitor(model, inputs, every=1) as monitor:
        for _ in range(300):
            fitted.append(float(model(inputs).detach().norm() / targets.norm()))
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            monitor.step(loss)
    expected = np.argmax(np.array(fitted) > 0.02)
    assert expected > 100
    assert [ends[0], monitor.history.stage_end] == pytest.approx([expected] * 2, abs=1)
    assert 0 <= ends[1] - expected < 5  # it looks every five steps
