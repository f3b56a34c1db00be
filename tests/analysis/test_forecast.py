"""Forecasts against closed forms and derivatives by autograd. Those beside real training are in tests/verify."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.integrate import quad

import condensation
from condensation import CondensationWarning, Interrupted, SettingError, forecast
from condensation.analysis.engine import Network, largest_curvature
from condensation.analysis.engine._stride import Stride
from condensation.analysis.run import MEAN, find_stairs, read_loss, read_setup
from condensation.multiplicity import ArrayActivation

X = np.linspace(-1, 1, 20)


def start(scale, width=4, columns=2):
    rng = np.random.default_rng(0)
    return scale * rng.standard_normal((width, columns)), scale * rng.standard_normal(width)


@pytest.mark.parametrize(
    ("act", "loss", "outputs", "output_bias"),
    [
        ("x tanh x", "mse", 1, False),
        ("softplus", "mse", 2, True),
        ("gelu", "cross_entropy", 3, True),
        ("leaky_relu", "cross_entropy", 2, False),
    ],
)
def test_derivatives_are_those_of_autograd(act, loss, outputs, output_bias):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((12, 2))
    y = rng.standard_normal((12, outputs)) if loss == "mse" else np.eye(outputs)[np.arange(12) % outputs]
    setup = read_setup(act, (x, y), loss=read_loss(loss, mse=MEAN), output_bias=output_bias, width=3, lr=0.1)
    network, function = Network(setup), condensation.as_activation(act)
    weights = rng.standard_normal(network.size)

    def objective(flat):
        rows = flat[: 3 * (3 + outputs)].reshape(3, -1)
        output = function(torch.tensor(x) @ rows[:, :2].T + rows[:, 2]) @ rows[:, 3:]
        output = output + flat[-outputs:] if output_bias else output
        criterion = torch.nn.functional.mse_loss if loss == "mse" else torch.nn.functional.cross_entropy
        return criterion(output, torch.tensor(y))

    hessian = torch.autograd.functional.hessian(objective, torch.tensor(weights)).numpy()
    gradient = torch.autograd.functional.jacobian(objective, torch.tensor(weights)).numpy()
    expansion = network.expansion(weights)
    assert network.loss_and_gradient(weights)[1] == pytest.approx(gradient)
    assert expansion.gradient == pytest.approx(gradient)
    assert expansion.times(weights) == pytest.approx(hessian @ weights)
    assert largest_curvature(expansion.times, network.size) == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=0.01)


@pytest.mark.parametrize(
    ("act", "z", "rise", "slope"),
    [
        ("x - tanh x", 1e-9, 1e-27 / 3, 1e-18),
        ("sigmoid", 1e-20, 2.5e-21, 0.25),
        ("sin(x)/x", 0.0, 0.0, 0.0),
        ("tanh", 0.0, 0.0, 1.0),
        ("relu", 0.0, 0.0, 0.0),
        ("softplus", 1000.0, 1000 - np.log(2), 1.0),
        ("silu", -1000.0, 0.0, 0.0),
        ("mish", 1000.0, 1000.0, 1.0),
    ],
)
def test_an_activation_keeps_its_digits_beside_an_ordinary_value(act, z, rise, slope):
    with np.errstate(all="ignore"):
        found = ArrayActivation(condensation.leading_term(act)).rise_and_slope(np.array([z, 1.0]))
    assert (found[0][0], found[1][0]) == pytest.approx((rise, slope), rel=1e-6, abs=1e-40)


def test_a_linear_network_follows_saxes_closed_form_even_where_its_modes_share_neurons():
    strengths, size, rate = np.array([3.0, 1.5, 0.5]), 1e-7, 1e-4
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0]
    x = np.sqrt(3) * np.eye(3)
    run = forecast("x", (x, x * strengths), lr=rate * 3 / 2, initial=(size * turn, size * turn), bias=False)
    modes = strengths / (1 + (strengths / size**2 - 1) * np.exp(-2 * strengths * rate * run.steps[:, None]))
    assert run.loss == pytest.approx(((strengths - modes) ** 2).mean(axis=1), abs=0.005 * run.loss[0])
    assert [one.level for one in run.plateaus] == pytest.approx([11.5 / 3, 2.5 / 3, 0.25 / 3], rel=1e-3)
    assert np.abs([one.direction for one in run.plateaus]) == pytest.approx(np.eye(3), abs=0.01)
    assert np.abs([one.lines[0] for one in run.plateaus]) == pytest.approx(np.eye(3), abs=0.01)
    assert run.ranks[[0, -1]].tolist() == [0, 3]
    assert (run.stop, run.n_stepped < 1000) == ("fitted", True)


@pytest.mark.parametrize(("order", "size"), [(1, 1e-30), (2, 1e-3), (3, 1e-4), (3, 1e-12)])
def test_one_neuron_escapes_when_the_integral_of_its_speed_says(order, size):
    """With w = √p·a the network is c·a^(p+1) times the target, and the flow has one variable."""
    x, lr, c = X / np.mean(X ** (2 * order)) ** (0.5 / order), 1e-3, order ** (order / 2)
    last = ((1 - np.sqrt(0.98)) / c) ** (1 / (order + 1))

    def steps_per_e_fold(log_a):
        a = np.exp(log_a)
        return a / (2 * lr * c * a**order * (1 - c * a ** (order + 1)))

    expected = quad(steps_per_e_fold, np.log(size), np.log(last))[0]
    initial = [[np.sqrt(order) * size]], [size]
    with pytest.warns(CondensationWarning, match="outlast") if expected > 1e8 else np.errstate():
        run = forecast(f"x^{order}", (x, x**order), lr=lr, initial=initial, bias=False)
    assert run.escape_step == pytest.approx(expected, rel=0.005)
    assert run.plateaus[0].end == run.escape_step
    assert (np.diff(run.steps) > 0).all()
    assert any("float32" in note for note in run.notes) == (expected > 1e7)
    json.dumps(run.to_dict(), allow_nan=False)


def test_modular_addition_learns_its_larger_frequency_first():
    template = np.cos(4 * np.pi * np.arange(5) / 5) + 0.5 * np.cos(2 * np.pi * np.arange(5) / 5)
    code = np.array([np.roll(template, shift) for shift in range(5)])
    first, second = np.divmod(np.arange(25), 5)
    data = np.hstack([code[first], code[second]]), code[(first + second) % 5]
    run = forecast("x^2", data, lr=2e-3, width=10, init_std=3e-3, bias=False, n_runs=1, steps=2_000_000)
    woken = [one.direction.reshape(2, 5) for one in run.plateaus if len(one.woken)]
    frequencies = [int(np.abs(np.fft.rfft(w)).sum(axis=0).argmax()) for w in woken]
    assert list(dict.fromkeys(frequencies)) == [2, 1]


def test_plateaus_of_very_different_lengths_are_found_and_a_steady_fall_has_none():
    steps = np.concatenate([[0], np.geomspace(1, 1e9, 20_000)])
    loss = 0.1 + sum(height * (1 - np.tanh((steps / at - 1) * 20)) / 2 for height, at in ((0.6, 100), (0.3, 1e8)))
    stairs = find_stairs(steps, loss)
    assert [stair.level for stair in stairs] == pytest.approx([1, 0.4, 0.1], rel=0.01)
    assert [stair.drop_level for stair in stairs[:2]] == pytest.approx([0.7, 0.25], rel=0.02)
    assert stairs[2].drop_level is None
    for last in range(300, 1000, 50):  # a loss that creeps ever more slowly has no drop, wherever the run ends
        creeping = np.arange(float(last))
        assert [stair.drop_level for stair in find_stairs(creeping, 0.1 + 1 / (1 + creeping))] == [None]
    steady = np.arange(1000.0)
    assert find_stairs(steady, np.exp(-steady / 100)) == []


def test_it_says_why_it_stopped():
    settled = forecast("x", (X, X + X**2), lr=0.1, initial=start(1e-3))
    assert (settled.stop, settled.plateaus[-1].drop_step) == ("settled", None)
    assert settled.loss[-1] == pytest.approx(np.var(X**2))
    assert "No further drop is in sight" in str(settled)
    asked = forecast("x", (X, X), lr=0.1, initial=start(1e-3), steps=1e4)
    assert (asked.stop, asked.steps[-1], asked.to_frame().shape[1]) == ("steps", 10_000, 2)
    for initial, decay in ((start(0), 0), (start(1e-3), 0.1)):
        stuck = forecast("x^2", (X, X), lr=0.1, initial=initial, weight_decay=decay)
        assert (stuck.stop, stuck.escape_step) == ("stuck", None)
        assert ("weight_decay" in stuck.reason) == bool(decay)


def test_ctrl_c_keeps_what_was_reached(monkeypatch):
    whole = forecast("tanh", (X, X), lr=0.1, initial=start(1e-6), steps=400)
    honest = Network.loss_and_gradient

    def impatient(network, weights):
        if network.n_passes == 25:
            network.n_passes += 1
            raise KeyboardInterrupt
        return honest(network, weights)

    monkeypatch.setattr(Network, "loss_and_gradient", impatient)
    for settings in ({"width": 4, "init_std": 1e-6}, {"initial": start(1e-6)}):
        with pytest.raises(Interrupted) as stop:
            forecast("tanh", (X, X), lr=0.1, **settings)
    partial = stop.value.partial
    assert 10 <= partial.steps[-1] < 25  # some passes go to the curvature
    assert partial.loss == pytest.approx(whole.loss[: len(partial.loss)])
    assert "interrupted" in partial.reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 3}, "both `width` and `init_std`"),
        ({"initial": start(1), "width": 4}, "Leave out `width`"),
        ({"initial": start(1), "lr": 0}, "`lr` must be"),
        ({"initial": start(1), "steps": 2.5}, "`steps` must be a whole number"),
        ({"initial": start(1, columns=1)}, r"shape \(width, 2\)"),
        ({"initial": (start(1)[0], np.ones((1, 4)))}, "transposed"),
        ({"initial": (*start(1), [1, 2])}, "one number for each"),
        ({"initial": np.ones((4, 2))}, "torch model"),
        ({"initial": start(1e200)}, "not finite"),
        ({"width": 10**6, "init_std": 1}, "limit of 100,000 weights"),
        ({"width": 3, "init_std": 1, "n_runs": 4}, "9 runs or more"),
        ({"initial": start(1), "optimizer": "adam", "momentum": 0.9}, "own momentum"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(SettingError, match=message):
        forecast("x^2", (X, X), **{"lr": 0.1} | settings)


def test_a_run_that_has_come_to_rest_says_so_however_long_its_plateaus_were(fig5):
    floor = forecast("x^2", fig5, lr=0.05, initial=start(1e-2)).loss[-1]
    with pytest.warns(CondensationWarning, match="outlast"):
        late = forecast("x^2", fig5, lr=0.05, initial=start(1e-7))
    assert (late.stop, late.loss[-1]) == ("settled", pytest.approx(floor))
    decayed = forecast("tanh", (fig5[0], fig5[1] + 2), lr=0.05, initial=(*start(1e-2), [0.0]), weight_decay=0.5)
    assert (decayed.stop, decayed.steps[-1] < 10_000) == ("settled", True)
    even = forecast("x^2", (X, np.sin(3 * X)), lr=0.05, initial=start(1e-2, columns=1), bias=False)
    assert (even.stop, even.escape_step) == ("stuck", None)


@pytest.mark.parametrize("width", [6, 17_000])
def test_the_first_rank_counts_singular_values_at_any_width(width):
    x = np.linspace(-1, 1, 12)
    run = forecast("tanh", (x, x**2), lr=1e-6, width=width, init_std=1.0, steps=1, n_runs=1, eps=1e-3)
    features = np.tanh(np.column_stack([x, np.ones(12)]) @ run.initial[0].T)
    assert run.ranks[0] == np.sum(np.linalg.svd(features, compute_uv=False) ** 2 / 12 > 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_stride_leaves_no_rounding_of_large_weights_in_tiny_ones(seed):
    """Ten output biases fit the mean of nearly balanced classes, beside weights that are 37 decades smaller."""
    rng = np.random.default_rng(seed)
    curvatures = np.r_[0.1 + 3e-4 * rng.standard_normal(10), np.linspace(-0.6, 0.6, 50)]
    weights = np.r_[np.full(10, 1e-3), np.full(50, 1e-40)]
    here = SimpleNamespace(weights=weights, gradient=curvatures * weights, times=lambda change: curvatures * change)
    stride = Stride(None, here, 0.0)
    stride.plan(1.0, 1e-4 * weights)
    assert stride.weights() == pytest.approx(weights * np.exp(-stride.time * curvatures), rel=1e-3, abs=0)
