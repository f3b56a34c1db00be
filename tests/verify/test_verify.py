import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from stored_runs import StoredRun

from condensation import (
    CondensationWarning,
    DataError,
    SettingError,
    TheoryError,
    as_activation,
    predict_orientations,
    verify_orientations,
)


@pytest.mark.parametrize(("act", "count"), [("tanh", 1), ("x tanh x", 2), ("x^2 tanh x", 3)])
@pytest.mark.parametrize("protocol", ["plain", "clock"])
def test_fig5(fig5, act, count, protocol):
    check = verify_orientations(act, fig5, protocol=protocol)
    assert (check.verdict, check.observed.n_lines, check.protocol) == ("confirmed", count, protocol)
    assert check.angles.max() < 1
    assert (check.coverage, check.untested) == (1, ())


@pytest.mark.parametrize("act", ["tanh", "x tanh x", "x^2 tanh x", "sigmoid", "softplus", "cos"])
def test_a_real_table(diabetes, act):
    assert verify_orientations(act, diabetes).verdict == "confirmed"


@pytest.mark.parametrize("keywords", [{"output_bias": True}, {"bias": False}])
def test_biases(fig5, keywords):
    assert verify_orientations("x tanh x", (fig5[0], fig5[1] + 1), **keywords).verdict == "confirmed"


def test_wrong_predictions_are_refuted(fig5):
    lines, run = predict_orientations("x^3", fig5).lines, StoredRun("x^2 tanh x", fig5)
    for wrong in (lines[:2], [*lines, [0, 1]], lines @ [[1, 0.06], [-0.06, 1]]):
        assert run.judge(wrong).verdict == "refuted"
    shifted = (fig5[0], fig5[1] + 1)
    assert verify_orientations("softplus", shifted, prediction=predict_orientations("x", shifted)).verdict == "refuted"


@pytest.mark.parametrize(
    ("act", "keywords", "reason"),
    [
        ("tanh", {"init_std": 1.0}, "init_std"),
        ("x tanh x", {"steps": 5}, "steps"),
        ("tanhshrink", {"init_std": 1e-10}, "Rounding"),
        ("softplus", {"lr": 1e3, "steps": 200}, "lr"),
    ],
)
def test_unsound_settings_are_inconclusive(fig5, act, keywords, reason):
    check = verify_orientations(act, fig5, **keywords)
    assert check.verdict == "inconclusive"
    assert reason in check.reason


def test_plain_is_torchs_own_gradient_descent(fig5):
    settings = {"width": 5, "n_networks": 1, "init_std": 1e-4, "steps": 30}
    start = StoredRun("tanh", fig5, lr=0.3, **settings)
    w, a = (torch.tensor(part[0], requires_grad=True) for part in (start.w, start.a))
    x, y = torch.tensor(np.column_stack([fig5[0], np.ones(40)])), torch.tensor(fig5[1])[:, None]
    optimizer = torch.optim.SGD([w, a], lr=0.3)
    for _ in range(30):
        optimizer.zero_grad()
        (((torch.tanh(x @ w.T) @ a - y) ** 2).mean() / 2).backward()
        optimizer.step()
    trained = verify_orientations("tanh", fig5, lr=0.3, **settings).weights[0]
    assert trained == pytest.approx(w.detach().numpy(), rel=1e-10)


def test_given_steps_run_in_full_and_meet_the_70_percent_rule(fig5):
    check = verify_orientations("tanh", (fig5[0], fig5[0]), lr=0.1, steps=600, n_networks=1)
    assert (check.verdict, check.steps) == ("confirmed", 600)
    assert check.stage_end < check.seventy_percent_step


def test_the_seed_decides_and_global_state_is_left_alone(fig5):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    before = state()
    first, again, other = (verify_orientations("tanh", fig5, rng=k, steps=20).weights for k in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert state() == before


def test_refusals(fig5):
    with pytest.raises(TheoryError, match="couples"):
        verify_orientations("sigmoid", fig5, protocol="clock")
    with pytest.raises(SettingError, match="limit"):
        verify_orientations("tanh", fig5, width=10**9)
    with pytest.raises(SettingError, match="device"):
        verify_orientations("tanh", fig5, device="abacus")


@pytest.mark.parametrize(
    ("act", "data", "optimizer"),
    [
        ("x tanh x", "sample:fig3", "adam"),
        ("sigmoid", "sample:fig3", "adam"),
        ("relu", "sample:fig5", "gd"),
        ("selu", "sample:fig5", "adam"),
        ("relu(x)^2", "sample:fig3", "gd"),
        ("tanhshrink", "sample:fig3", "adam"),
    ],
)
def test_adam_and_kinks(act, data, optimizer):
    check = verify_orientations(act, data, optimizer=optimizer)
    assert check.verdict == "confirmed"
    assert 0 < check.observed.n_lines <= check.predicted.n_lines


@pytest.mark.parametrize(("act", "optimizer"), [("tanh", "adam"), ("x tanh x", "gd"), ("softplus", "gd")])
def test_a_classifier(act, optimizer):
    x, labels = load_wine(return_X_y=True)
    data = (x[:, :4] - x[:, :4].mean(axis=0)) / x[:, :4].std(axis=0), labels
    assert verify_orientations(act, data, optimizer=optimizer, loss="cross_entropy").verdict == "confirmed"


def test_adam_refutes_the_formula_for_gradient_descent():
    formula = predict_orientations("tanh", "sample:fig3")
    assert verify_orientations("tanh", "sample:fig3", optimizer="adam", prediction=formula).verdict == "refuted"


def test_an_undetermined_coordinate_is_left_out(diabetes):
    with pytest.warns(CondensationWarning, match="does not depend on bias"):
        check = verify_orientations("gelu", (diabetes[0], diabetes[1] - diabetes[1].mean()), optimizer="adam")
    assert check.verdict == "confirmed"
    assert "not tested" in check.reason


@pytest.mark.parametrize("act", ["x tanh x", "relu", "softplus"])
@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_adam_is_torchs_own_on_autograds_gradients(act, loss):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((20, 2)), np.eye(3)[rng.integers(3, size=20)]
    settings = {"width": 4, "n_networks": 1, "init_std": 1e-6, "steps": 20, "optimizer": "adam", "loss": loss}
    run = StoredRun(act, (x, y), lr=1e-6, output_bias=True, **settings)
    w, a, b = (torch.tensor(p, requires_grad=True) for p in (run.w[0], run.a[0], np.zeros(3)))
    optimizer, inputs = torch.optim.Adam([w, a, b], lr=1e-6, eps=1e-300), torch.tensor(np.c_[x, np.ones(20)])
    for _ in range(20):
        optimizer.zero_grad()
        getattr(torch.nn.functional, loss.replace("mse", "mse_loss"))(
            as_activation(act)(inputs @ w.T) @ a + b, torch.tensor(y)
        ).backward()
        optimizer.step()
    assert run.trained[0] == pytest.approx(w.detach().numpy(), rel=1e-7, abs=0)


@pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
@pytest.mark.parametrize(
    ("number", "verdict", "words"),
    [
        (857, "confirmed", "lie on the 7 predicted lines"),
        (1031, "inconclusive", "had not settled"),
        (909, "inconclusive", "hardly move"),
        (1425, "confirmed", "set beside it stayed"),
        (18, "confirmed", "set beside it stayed"),
    ],
    ids=[
        "a shallow maximum on a kink",
        "neurons that linger at a saddle",
        "neurons that cross a flat shoulder",
        "a narrow lobe",
        "a corner that holds only in tiny steps",
    ],
)
def test_hard_problems_of_the_agreement_study_are_not_refuted(number, verdict, words):
    facts, data = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/agreement.py"))["draw"](number)
    check = verify_orientations(facts["act"], data, optimizer=facts["optimizer"], loss=facts["loss"])
    assert check.verdict == verdict, check.reason
    assert words in check.reason
    assert check.verdict == "inconclusive" or (check.coverage >= 0.9 and not check.untested)


def test_a_prediction_as_a_dict_is_checked_at_the_door(fig5):
    stored = predict_orientations("x tanh x", fig5).to_dict()
    for change, words in [
        ({"shares": [1.0]}, "2 lines but 1 share"),
        ({"shares": [60, 40]}, "from 0 to 1"),
        ({"lines": [[1, 0, 0]]}, "2 coordinates"),
        ({"lines": [[1, None]]}, "lines"),
    ]:
        with pytest.raises(DataError, match=words):
            verify_orientations("x tanh x", fig5, prediction=stored | change)
    with pytest.raises(DataError, match="no 'lines'"):
        verify_orientations("x tanh x", fig5, prediction={"shares": [1]})
    check = verify_orientations("x tanh x", fig5, prediction=stored)
    assert (check.verdict, check.predicted.shares.tolist()) == ("confirmed", stored["shares"])
