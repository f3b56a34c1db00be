"""Checks on pixels: lines that attract slowly over many kinks, and whole numbers whose pulls cancel."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from stored_runs import StoredRun

import condensation as c

PIXELS, LABELS = load_digits(return_X_y=True)


def turned(lines, degrees):
    across = np.random.default_rng(0).standard_normal(lines.shape)
    across -= lines * (across * lines).sum(axis=1, keepdims=True)
    return lines + np.tan(np.radians(degrees)) * across / np.linalg.norm(across, axis=1, keepdims=True)


def test_relu_on_digits_is_confirmed_and_a_turned_line_is_not():
    run = StoredRun("relu", (PIXELS[:600] / 16, LABELS[:600]), loss="cross_entropy")
    assert run.judge(run.predicted).verdict == "confirmed"
    assert run.judge(turned(run.predicted.lines, 3)).verdict != "confirmed"


def test_long_steps_reach_the_top_singular_vector(same_lines):
    x, labels = PIXELS[:300] / 16, LABELS[:300]
    check = c.verify_orientations("tanh", (x, labels), loss="cross_entropy")
    moments = (np.eye(10)[labels] - 0.1).T @ np.column_stack([x, np.ones(300)])
    same_lines(check.observed.lines, np.linalg.svd(moments)[2][0], tolerance=1e-4)
    assert check.verdict == "confirmed"


@pytest.fixture(scope="module")
def tied():
    """The last input is 1 in one row of class 0 and one of class 1, so it cancels where their readouts differ."""
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 4
    x = np.column_stack([rng.standard_normal((40, 4)) + 2 * np.eye(4)[labels], np.arange(40) < 2])
    with pytest.warns(c.CondensationWarning, match="does not depend on"):
        c.predict_orientations("tanh", (x, labels), loss="cross_entropy", optimizer="adam")
    return StoredRun("tanh", (x, labels), loss="cross_entropy", optimizer="adam"), x, labels


def test_a_coordinate_is_open_only_on_the_lines_where_its_gradient_cancels(tied):
    run, x, labels = tied
    lines, residuals = run.predicted.lines, torch.tensor(np.eye(4)[labels] - 0.25)
    for line in lines:
        w = torch.tensor(line, requires_grad=True)
        (residuals.T @ (torch.tensor(x) @ w[:-1] + w[-1])).abs().sum().backward()
        assert np.array_equal(line == 0, w.grad.abs().numpy() < 1e-12)
    assert 0 < (lines[:, 4] == 0).sum() < len(lines)
    assert run.judge(run.predicted).verdict == "confirmed"


def test_a_claim_cannot_call_a_driven_coordinate_tied(tied):
    lines = tied[0].predicted.lines.copy()
    lines[:, 4] = 0
    assert tied[0].judge(lines).verdict == "refuted"


def test_a_claim_cannot_choose_the_readout_under_which_its_zeros_cancel():
    run = StoredRun("tanh", (np.eye(3), [[2, 0.25], [2, 0.25], [1, -1]]), optimizer="adam", bias=False)
    assert run.judge(run.predicted).verdict == "confirmed"
    assert run.judge([[1, 1, 0]]).verdict == "refuted"


def test_a_list_that_leaves_many_neurons_out_is_not_sent_to_train_longer():
    rng = np.random.default_rng(0)
    run = StoredRun("x^3", (rng.standard_normal((60, 40)), rng.standard_normal(60)), optimizer="adam")
    judgement = run.judge(run.predicted)
    assert judgement.verdict != "confirmed"
    assert "`steps`" not in judgement.reason
    assert "too rare to list" in judgement.reason
