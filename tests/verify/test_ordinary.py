"""Predictions and checks at a user's own settings, against plain torch training."""

import shlex
import warnings

import numpy as np
import pytest
import torch
from plain_training import TwoLayers, angle, grown_to, half_squares, neurons, steps, tensors

import condensation as c
from condensation._cli import main
from condensation.analysis.run import Approach, read_setup
from condensation.verify.checks._verify import predict_and_plan
from condensation.verify.training import _networks, train_networks

X = np.linspace(-1, 1.5, 40)
Y = np.sin(3 * X) + np.sin(6 * X) / 2 + 0.3
FIG3 = c.read_data("sample:fig3")


def with_doubts(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **keywords)
    return result, " ".join(str(one.message) for one in caught if one.category is c.CondensationWarning)


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.01}, lambda p: torch.optim.SGD(p, 0.01, 0.9, 0, 0.01)),
        ({"optimizer": "adamw"}, lambda p: torch.optim.AdamW(p, 0.01)),
        ({"optimizer": "adam", "adam_eps": 1e-3}, lambda p: torch.optim.Adam(p, 0.01, eps=1e-3)),
        ({"optimizer": "adam", "dtype": "float32"}, lambda p: torch.optim.Adam(p, 0.01)),
    ],
)
def test_ordinary_training_takes_the_steps_of_a_plain_module(settings, make):
    model = TwoLayers(torch.tanh, 1, std=1e-3, output_bias=True)
    torch.nn.init.zeros_(model.out.bias)
    w, a = neurons(model.hidden), model.out.weight.detach().numpy().T.copy()
    setup = read_setup("tanh", (X, Y), output_bias=True, width=30, init_std=1e-3, lr=0.01, steps=40, **settings)
    plan = predict_and_plan(setup, np.random.default_rng(0))[1]
    ours = train_networks(plan, w[None], a[None], torch.device("cpu"))
    list(steps(model, make(model.parameters()), *tensors(X, Y), 40))
    tolerance = 1e-3 if "dtype" in settings else 1e-8
    # Rounding is a part of a neuron's size, also in a coordinate that happens to be near 0.
    errors = np.linalg.norm(ours.layers["hidden"].snapshots[40] - neurons(model.hidden), axis=1)
    assert (errors < tolerance * np.linalg.norm(neurons(model.hidden), axis=1)).all()
    assert (ours.layers["hidden"].snapshots[40].astype(np.float32) == ours.layers["hidden"].snapshots[40]).all() == (
        "dtype" in settings
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"momentum": 1}, "below 1"),
        ({"momentum": 0.9, "optimizer": "adam"}, "own momentum"),
        ({"adam_eps": 1e-8}, "no meaning"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"dtype": torch.float16}, "float32 or float64"),
        ({"optimizer": "sgd", "protocol": "clock"}, "torch's optimisers"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(c.SettingError, match=words):
        c.verify_orientations("tanh", (X, Y), **settings)


def test_an_inconclusive_check_tells_what_happened():
    check = c.verify_orientations("tanh", FIG3, optimizer="adam", lr=1e-3, init_std=1e-4, width=50, n_networks=1)
    first, last = check.aligned_steps
    assert (check.verdict, check.observed.n_lines) == ("inconclusive", 1)
    assert first <= check.closest_step == check.observed_step <= last
    moment = check.history.steps.tolist().index(check.closest_step)
    assert check.history.angle[moment] == check.closest_angle == check.history.angle.min()
    assert check.closest_loss_ratio == check.history.loss[moment] / check.history.loss[0] < 1
    assert angle(check.closest_lines.lines, check.predicted.lines) < 5
    assert c.plot.alignment(check).get_yscale() == "log"
    assert f"step {check.closest_step}" in c.plot.cosine_map(check).get_title()


def test_the_default_rate_and_start_suit_an_offset():
    check = c.verify_orientations("sigmoid", (X, Y), optimizer="sgd", width=16, n_networks=1)
    assert check.closest_angle < 5


def test_neurons_that_decay_do_not_count_as_aligned():
    settings = {"weight_decay": 5.0, "lr": 0.1, "init_std": 1e-3, "steps": 100, "n_networks": 1}
    with pytest.warns(c.CondensationWarning, match="`weight_decay`"):
        check = c.verify_orientations("tanh", (X, Y), optimizer="sgd", **settings)
    assert (check.aligned_steps, "Lower `weight_decay`" in check.reason) == (None, True)


def test_settings_that_are_not_taken_into_account_are_named():
    assert "`adam_eps`" in with_doubts(c.predict_orientations, "tanh", (X, Y), optimizer="adam", adam_eps=1.0)[1]
    check = c.verify_orientations("x^3", (X, Y), optimizer="adam", lr=1e-4, init_std=1e-5, steps=2)
    assert "Pass `adam_eps=1e-08`" in " ".join(check.notes)


def test_the_stretch_within_five_degrees_is_the_one_around_the_closest_step():
    approach = Approach(np.array([[1.0, 0]]))
    for step, turn in enumerate(np.radians([40, 4, 9, 3, 1, 2, 6, 4])):
        short = np.tile([0, 0.01], (20, 1))  # more than the long ones, but they do not count
        approach.observe(step, np.vstack([np.tile([-np.cos(turn), np.sin(turn)], (8, 1)), short]), 1.0)
    assert (approach.closest_angle, approach.closest_step, approach.aligned_steps) == (pytest.approx(1), 4, (3, 5))


@pytest.mark.parametrize(("act", "scale", "lr"), [("tanh", 100, 1e-3), ("sin(30x)", 3, 5e-4), ("sigmoid", 100, 1e-3)])
def test_neurons_that_outrun_the_mean_are_predicted(act, scale, lr):
    data = X, scale * Y
    limit, doubts = with_doubts(c.predict_orientations, act, data, output_bias=True)
    assert "Centre the targets" in doubts
    with pytest.warns(c.CondensationWarning, match="grow up before the mean"):
        found = c.predict_orientations(act, data, output_bias=True, width=30, init_std=1e-7)
    model = TwoLayers(c.as_activation(act), 1, std=1e-7, output_bias=True)
    x, y = tensors(*data)
    for _ in steps(model, torch.optim.SGD(model.parameters(), lr), x, y, 5000):
        z = model.hidden(x).detach().requires_grad_()
        slope, first_slope = (torch.autograd.grad(model.act(at).sum(), at)[0] for at in (z, 0 * z))
        if ((slope / first_slope - 1) * z).norm() > 0.02 * z.norm():  # the initial stage is over
            break
    w = neurons(model.hidden)
    assert (found.status, found.complete) == ("estimate", False)
    assert angle(w, found.lines) < 3
    assert angle(w, limit.lines) > 15


def test_the_start_that_a_warning_calls_small_enough_is_so():
    limit, doubts = with_doubts(c.predict_orientations, "tanh", (X, 30 * Y), output_bias=True)
    enough = float(doubts.split("below about ")[1].split(". ")[0])
    angles = []
    for std in (enough, enough * 1e6):
        model = TwoLayers(torch.tanh, 1, std=std, output_bias=True)
        angles.append(angle(grown_to(0.1, model, model.hidden, *tensors(X, 30 * Y), 5e-3), limit.lines))
    assert angles[0] < 2 < angles[1]
    assert with_doubts(c.predict_orientations, "tanh", (X, Y), output_bias=True)[1] == ""


@pytest.mark.parametrize("act", ["tanh", "sigmoid"])
def test_a_check_sees_that_the_mean_is_not_fitted_first(act):
    data = X, 1e4 * Y
    with pytest.warns(c.CondensationWarning, match="No start is small enough"):
        centred = c.predict_orientations(act, data, output_bias=True)
    with pytest.warns(c.CondensationWarning, match="mean of the targets is fitted"):
        check = c.verify_orientations(act, data, output_bias=True, prediction=centred, n_networks=1)
    assert (check.verdict, check.coverage) == ("inconclusive", 0)
    uncentred = np.array([np.mean(X * Y), Y.mean()])
    assert angle(check.observed.lines, [uncentred / np.linalg.norm(uncentred)]) < 1
    assert "before the mean" in check.reason


@pytest.mark.parametrize(
    ("act", "settings", "words"),
    [
        ("tanh", {"optimizer": "adam", "init_std": 1e-4}, None),
        ("x tanh(x)", {"optimizer": "adam", "init_std": 1e-3, "lr": 2e-4}, None),
        ("tanh", {"init_std": 1e-4, "lr": 0.01, "momentum": 0.9}, None),
        ("tanh", {"init_std": 0.2, "lr": 0.02}, "Lower `init_std`"),
        ("x^3", {"optimizer": "adam", "init_std": 1e-5}, "`eps`"),
        ("x tanh(x)", {"init_std": 1e-2, "lr": 0.02}, "run ahead"),
    ],
)
def test_how_close_neurons_will_come_is_said_in_advance(act, settings, words):
    found, doubts = with_doubts(c.predict_orientations, act, FIG3, width=30, **settings)
    model = TwoLayers(c.as_activation(act), 5, std=settings["init_std"])
    options = {name: settings[name] for name in ("lr", "momentum", "weight_decay") if name in settings}
    optimizer = (torch.optim.Adam if "optimizer" in settings else torch.optim.SGD)(model.parameters(), **options)
    path = [neurons(model.hidden) for _ in steps(model, optimizer, *tensors(FIG3.x, FIG3.y), 400)]
    closest = min(angle(w, found.lines) for w in path if np.sum(np.linalg.norm(w, axis=1) > np.abs(w).max() / 10) >= 8)
    if words is None:
        assert doubts == ""
        assert max(closest, found.expected_angle) < 5
    else:
        assert words in doubts
        assert min(closest, found.expected_angle) > 5


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_weight_decay_stops_a_line_that_is_weaker(factor):
    decay = factor * c.predict_orientations("tanh", (X, Y)).strengths[0]
    model = TwoLayers(torch.tanh, 1, std=1e-6)
    list(steps(model, torch.optim.SGD(model.parameters(), 0.5, weight_decay=decay), *tensors(X, Y), 200))
    doubts = with_doubts(c.predict_orientations, "tanh", (X, Y), weight_decay=decay)[1]
    assert (np.abs(neurons(model.hidden)).max() < 1e-6) == ("No neuron grows" in doubts) == (factor > 1)


def test_a_monitor_gives_the_angle_in_the_users_own_loop(tmp_path):
    x, y = tensors(FIG3.x, FIG3.y)
    model, seen = TwoLayers(torch.tanh, 5, std=1e-4), {}
    prediction = c.predict_orientations("tanh", FIG3, optimizer="adam")
    expected = [angle(neurons(model.hidden), prediction.lines)]
    with c.Monitor(
        model, x, every=1, prediction=prediction, path=tmp_path / "run.jsonl", callback=seen.__setitem__
    ) as monitor:
        for _ in steps(model, torch.optim.Adam(model.parameters()), x, y, 20):
            monitor.step(half_squares(model(x), y))
            expected.append(angle(neurons(model.hidden), prediction.lines))
    history = c.Monitor.load(tmp_path / "run.jsonl")
    assert history.angles[:, 0] == pytest.approx(expected)
    assert history.to_frame().query("layer == 'hidden'").angle.tolist() == pytest.approx(expected)
    assert seen[20]["angle/hidden"] == pytest.approx(expected[20])
    assert len(c.plot.overview(history).axes) >= 4
    for wrong, words in (({"nothing": prediction}, "not watched"), (np.ones((1, 3)), "3 coordinates")):
        with pytest.raises(c.SettingError, match=words):
            c.Monitor(model, x, prediction=wrong)


@pytest.mark.parametrize(("frequency", "n_nodes", "is_resolved"), [(20, 20, False), (2, 20, True), (20, 200, True)])
def test_too_few_nodes_for_a_poisson_problem_are_warned_of(frequency, n_nodes, is_resolved):
    problem = c.Poisson([(0, 1)], lambda x: 400 * np.sin(frequency * np.pi * x[:, 0]), n_nodes=n_nodes)
    doubts = with_doubts(c.staircase, "tanh", problem, steps=50, every=50)[1]
    assert ("Raise `n_nodes`" not in doubts) == is_resolved


def test_the_commands_take_the_settings(capsys):
    flags = shlex.split("tanh sample:fig3 --optimizer adamw --batch-size 32 --keep-last --init-std 1e-4 --lr 1e-3")
    assert main(["predict", *flags]) == 0
    assert "batches of 32" in capsys.readouterr().out
    assert main(["verify", *flags, "--dtype", "float32", "--steps", "30"]) == 3
    assert "adamw (lr 0.001, batch size 32" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("act", "settings"), [("gelu", {}), ("sigmoid", {}), ("tanh", {"optimizer": "adam", "batch_size": 8, "lr": 1e-3})]
)
def test_rows_in_blocks_train_as_all_rows_at_once(monkeypatch, act, settings):
    rng = np.random.default_rng(0)
    setup = read_setup(act, (X, Y), width=5, init_std=1e-3, steps=20, n_networks=2, **settings)
    plan = predict_and_plan(setup, rng)[1]
    w, a = 1e-3 * rng.standard_normal((2, 5, 2)), 1e-3 * rng.standard_normal((2, 5, 1))
    whole = train_networks(plan, w, a, torch.device("cpu"))
    monkeypatch.setattr(_networks, "_row_blocks", lambda *_: [slice(0, 7), slice(7, 33), slice(33, 59)])
    in_blocks = train_networks(plan, w, a, torch.device("cpu"))
    assert in_blocks.loss == pytest.approx(whole.loss, rel=1e-9)
    assert in_blocks.layers["hidden"].final == pytest.approx(whole.layers["hidden"].final, rel=1e-7)
