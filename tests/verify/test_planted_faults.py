"""Faults are planted in the package's own solver, or in a claim, and the check has to catch each one."""

import dataclasses
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from stored_runs import StoredRun
from torch import nn

import condensation as c
from condensation._cli import main
from condensation.analysis.orientations import _predict, _shares
from condensation.analysis.orientations._landscape import Destinations

# A planted line may lie where F is 0, and the prediction divides by F.
pytestmark = pytest.mark.filterwarnings(
    "ignore::condensation.CondensationWarning", "ignore:invalid value:RuntimeWarning"
)


@pytest.fixture
def plant(monkeypatch):
    """Make the solver return ``change(points)`` in the place of the maxima that it found."""

    def plant(change, **fields):
        solve = _predict._solve

        def faulty(landscape, rng):
            found = solve(landscape, rng)
            strongest_first = found.points[np.argsort(-landscape.height(found.points))]
            return dataclasses.replace(found, points=landscape.place(change(strongest_first)), gaps=None, **fields)

        monkeypatch.setattr(_predict, "_solve", faulty)

    return plant


def first_only(points):
    return points[:1]


def five_more(points):
    return np.vstack([points, np.random.default_rng(0).standard_normal((5, points.shape[1]))])


def turned_by_7_degrees(points):
    cos, sin = np.cos(np.radians(7)), np.sin(np.radians(7))
    return points @ [[cos, sin], [-sin, cos]]


@pytest.mark.parametrize(
    ("act", "data", "optimizer", "complete"),
    [
        ("x tanh x", "sample:fig3", "adam", False),
        ("x^2 tanh x", "sample:six-lines", "gd", False),
        ("x^2 tanh x", "sample:fig5", "gd", True),
        ("relu", "sample:fig5", "gd", False),
    ],
)
def test_omitted_lines_are_refuted(plant, act, data, optimizer, complete):
    plant(first_only, complete=complete)
    check = c.verify_orientations(act, data, optimizer=optimizer)
    assert check.verdict == "refuted"
    assert check.coverage < 0.9
    assert check.observed.n_lines > check.predicted.n_lines == 1


@pytest.mark.parametrize(("act", "optimizer"), [("tanh", "adam"), ("tanh", "gd"), ("relu", "gd")])
def test_extra_lines_are_refuted(plant, act, optimizer):
    plant(five_more)
    data = "sample:fig3" if act == "tanh" else "sample:fig5"
    check = c.verify_orientations(act, data, optimizer=optimizer)
    assert (check.verdict, check.coverage > 0.9) == ("refuted", True)
    assert "set beside it left" in check.reason


@pytest.mark.parametrize("act", ["sigmoid", "relu"])
def test_flipped_signs_are_refuted(plant, act, fig5):
    data = fig5[0], fig5[1] + 1
    run = StoredRun(act, data)
    right = run.predicted
    flipped = run.judge(right.to_dict() | {"orientations": -right.orientations})
    assert (flipped.verdict, flipped.coverage) == ("refuted", 1)
    assert "side" in flipped.reason
    assert run.judge(-right.lines).verdict == "confirmed"  # an array has no signs
    both = right.to_dict() | {"orientations": [*right.orientations, *-right.orientations]}
    assert run.judge(both).verdict == "refuted"  # one side stays empty
    plant(np.negative)
    assert run.judge(c.predict_orientations(act, data)).verdict == "refuted"


@pytest.mark.parametrize("protocol", ["clock", "plain"])
def test_wrong_shares_are_refuted(monkeypatch, fig5, protocol):
    weakest = c.predict_orientations("x^2 tanh x", fig5).lines[-1:]
    all_on_it = Destinations(np.repeat(weakest, 2000, axis=0), 2000)
    monkeypatch.setattr(_shares, "destinations", lambda *_, **_options: all_on_it)
    check = c.verify_orientations("x^2 tanh x", fig5, protocol=protocol)
    assert check.predicted.shares.tolist() == [0, 0, 1]
    assert (check.verdict, check.coverage) == ("refuted", 1)
    assert "100% were predicted" in check.reason


def test_a_coordinate_cannot_be_hidden_as_undetermined(monkeypatch):
    from condensation.analysis.orientations._landscape import Landscape

    monkeypatch.setattr(Landscape, "undetermined", np.arange(6) == 0)
    honest = c.predict_orientations("tanh", "sample:fig3", optimizer="adam")
    claim = honest.to_dict() | {"lines": honest.lines * (np.arange(6) > 0), "orientations": None}
    assert claim["undetermined"] == [0]
    assert c.verify_orientations("tanh", "sample:fig3", optimizer="adam", prediction=claim).verdict == "refuted"


def test_own_and_given_predictions_get_one_verdict(plant, fig5):
    plant(lambda points: points[:2], complete=False)
    own = c.verify_orientations("x^2 tanh x", fig5)
    as_stored = json.loads(json.dumps(own.predicted.to_dict()))
    for prediction in (own.predicted, as_stored):
        given = c.verify_orientations("x^2 tanh x", fig5, prediction=prediction)
        assert (given.verdict, given.reason, given.coverage) == ("refuted", own.reason, own.coverage)


def test_a_refuted_prediction_gives_exit_status_4(plant, capsys):
    plant(turned_by_7_degrees)
    assert main(["verify", "tanh", "sample:fig5", "--json"]) == 4
    assert json.loads(capsys.readouterr().out)["coverage"] == 0


class Cube(nn.Module):
    def forward(self, z):
        return z**3


@pytest.fixture
def model():
    return c.init_small_(nn.Sequential(nn.Linear(1, 60), Cube(), nn.Linear(60, 1)).double(), std=1e-6, rng=0)


@pytest.mark.parametrize("fault", [lambda points: points[:-2], five_more, turned_by_7_degrees])
def test_faults_in_a_layers_prediction_are_refuted(plant, model, fig5, fault):
    plant(fault)
    assert c.verify_layers(model, fig5, optimizer="adam").verdict == "refuted"


def test_the_same_layer_is_confirmed_without_a_fault(model, fig5):
    before = c.predict_layers(model, fig5, optimizer="adam")
    check = c.verify_layers(model, fig5, optimizer="adam")
    assert (check.verdict, check.layers["0"].untested, check.layers["0"].predicted_at) == ("confirmed", (), 0)
    assert np.array_equal(check.predicted["0"].lines, before["0"].lines)


def noise(seed, rows, inputs, outputs):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, inputs)), rng.standard_normal((rows, outputs))


@pytest.fixture(scope="module")
def relu_run(fig5):
    return StoredRun("relu", fig5)


EDITS = {
    "flipped and rounded signs": lambda p: p.to_dict() | {"orientations": np.round(-p.orientations, 3)},
    "signs for some lines": lambda p: dataclasses.replace(p, orientations=-p.orientations[:2]),
    "every line five times": lambda p: np.vstack([p.lines] * 5),
    "its own sampling error": lambda p: p.to_dict() | {"shares": np.roll(p.shares, 1), "n_simulated": 1},
    "shares above 1": lambda p: p.to_dict() | {"unlisted_share": 0.9},
    "too many dying": lambda p: p.to_dict() | {"shares": 0.7 * p.shares},
}


@pytest.mark.parametrize(
    ("edit", "verdict", "words"),
    [
        ("flipped and rounded signs", "refuted", "said to stay empty"),
        ("signs for some lines", "inconclusive", "do not lie on its lines"),
        ("every line five times", "inconclusive", "are the same line"),
        ("its own sampling error", "refuted", "were predicted"),
        ("shares above 1", "refuted", "were predicted"),
        ("too many dying", "inconclusive", "were predicted"),
    ],
)
def test_a_claim_cannot_loosen_its_own_test(edit, verdict, words, relu_run):
    check = relu_run.judge(EDITS[edit](relu_run.predicted))
    assert check.verdict == verdict
    assert words in check.reason


def test_a_prediction_with_lists_for_arrays_is_tested(fig5):
    right = c.predict_orientations("tanh", fig5)
    as_lists = dataclasses.replace(right, lines=right.lines.tolist(), orientations=right.orientations.tolist())
    assert c.verify_orientations("tanh", fig5, prediction=as_lists).verdict == "confirmed"


def test_a_small_or_idle_run_confirms_no_short_list(fig5):
    lines = c.predict_orientations("x^2 tanh x", fig5).lines
    few = c.verify_orientations("x^2 tanh x", fig5, width=10, n_networks=1, rng=2, prediction=lines[:2])
    idle = c.verify_orientations("x^2 tanh x", fig5, lr=0.1, steps=200, prediction=[])
    assert (few.verdict, idle.verdict) == ("refuted", "inconclusive")


def test_a_weak_line_is_missed_even_before_its_neurons_have_grown():
    data = noise(1003, 10, 2, 1)
    found = c.predict_orientations("relu", data)
    common = found.lines[found.shares > 0.05]
    assert found.shares[found.shares <= 0.05].max() > 0.03
    assert c.verify_orientations("relu", data, prediction={"lines": common, "complete": True}).verdict == "refuted"


def test_a_layer_cannot_excuse_or_hide_a_wrong_line(fig5):
    def layer(act, inputs):
        return c.init_small_(nn.Sequential(nn.Linear(inputs, 16), act, nn.Linear(16, 1)), std=1e-10, rng=0)

    wrong = c.verify_layers(layer(nn.ReLU(), 3), noise(21, 20, 3, 1), optimizer="adam", prediction={"0": [1, 0, 0, 0]})
    assert wrong.verdict == "refuted"
    centred = fig5[0], fig5[1] - fig5[1].mean()
    for line, words in (([0.01, 1], "None of the 16 grown neurons"), ([1, 0.5], "only one weight of each neuron")):
        check = c.verify_layers(layer(nn.Tanh(), 1), centred, optimizer="adam", prediction={"0": line})
        assert check.verdict == "inconclusive"
        assert words in check.layers["0"].reason


@pytest.mark.parametrize(
    ("act", "data", "settings"),
    [
        ("abs(x)", noise(173, 10, 4, 1), {"lr": 0.3, "steps": 300}),  # steps that hold neurons off the line
        ("x^2 tanh x", noise(116, 10, 2, 2), {"output_bias": True, "init_std": 1e-12}),  # a slow way past a saddle
    ],
)
def test_a_second_run_saves_a_true_prediction_from_being_refuted(act, data, settings):
    check = c.verify_orientations(act, data, **settings)
    assert check.verdict == "inconclusive"
    assert "did not happen in a second run" in check.reason


def test_simulated_neurons_that_are_still_on_their_way_make_no_line():
    assert c.verify_orientations("leaky_relu", noise(1008, 10, 2, 2), optimizer="adam").verdict == "confirmed"


def test_a_line_in_a_narrow_valley_gets_its_whole_share():
    problem = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/agreement.py"))["draw"](356)[1]
    trained = c.verify_orientations("x^3", problem, n_networks=16).observed
    assert c.predict_orientations("x^3", problem).shares[2] == pytest.approx(trained.counts[2] / 1024, abs=0.04)


def test_probes_do_not_step_over_a_lobe_of_two_degrees():
    problem = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/agreement.py"))["draw"](10205)[1]
    check = c.verify_orientations("relu(x)^2", problem)
    assert (check.verdict, check.coverage, check.untested) == ("inconclusive", 1, (3,))
    assert "neither clearly stayed nor clearly left" in check.reason


def test_an_extra_line_is_refuted_under_adam_with_an_offset_and_centred_targets():
    x, y = noise(0, 30, 4, 1)
    run = StoredRun("exp", (x, y - y.mean()), optimizer="adam")
    assert run.judge(np.vstack([run.predicted.lines, [1, 0.2, 0, 0, 0]])).verdict == "refuted"
