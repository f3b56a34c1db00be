"""Data that cancels the leading Taylor order, and maxima that form families."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_training import TwoLayers, angle, grown_to, tensors
from torch import nn

import condensation as c

pytestmark = pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
TEXTBOOK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "textbook.py"))
XOR = TEXTBOOK["parity"](2, 2)
DIAGONALS = [[1, 1, 0], [1, -1, 0]]
EVEN = np.linspace(-1, 1, 21)
TURNS = np.arange(12) * np.pi / 6
RING = np.column_stack([np.cos(TURNS), np.sin(TURNS), np.cos(3 * TURNS) / 2]), np.ones(12)


@pytest.mark.parametrize("study", TEXTBOOK["STUDIES"], ids=lambda study: study.__name__)
def test_known_answers(study):
    rows = list(study())
    assert len(rows) >= 2
    for what, known, found in rows:
        assert found == pytest.approx(known, abs=0.01), what


@pytest.mark.parametrize("optimizer", ["gd", "adam"])
def test_xor_is_decided_by_gelus_second_order(same_lines, optimizer):
    check = c.verify_orientations("gelu", XOR, optimizer=optimizer)
    found = check.predicted
    same_lines(found.lines, DIAGONALS)
    assert (found.multiplicity, found.order, check.verdict) == (1, 2, "confirmed")
    assert ("std^−1" in str(found)) == (optimizer == "gd")
    wrong = [[1, 1.2, 0], [1, -1, 0]]
    assert c.verify_orientations("gelu", XOR, optimizer=optimizer, prediction=wrong).verdict == "refuted"


def test_plain_torch_takes_those_lines_and_so_does_a_layer():
    model = TwoLayers(nn.functional.gelu, 2, width=2, std=3e-4)
    found = c.predict_layers(model, XOR)
    assert (found.small, found["hidden"].order) == (True, 2)
    assert angle(grown_to(0.03, model, model.hidden, *tensors(*XOR), 1.0)[[1]], found["hidden"].lines) < 3


def test_a_coupled_order_is_an_estimate_that_says_how_good_it_is():
    data = EVEN, np.cos(3 * EVEN)
    with pytest.warns(c.CondensationWarning, match="rehearsal"):
        found = c.predict_orientations("tanh", data, output_bias=True)
    assert (found.order, found.status, found.n_lines) == (3, "estimate", 2)
    assert np.abs(found.lines) == pytest.approx(np.sqrt([[2 / 3, 1 / 3]] * 2))  # the largest w²·b
    assert c.verify_orientations("tanh", data, output_bias=True).verdict == "inconclusive"
    assert c.predict_layers(TwoLayers(torch.tanh, 1, std=1e-5, output_bias=True), data).small


def test_what_a_linear_fit_leaves_is_cancelled_but_for_rounding(same_lines):
    x = np.column_stack([np.random.default_rng(0).standard_normal((40, 3)) + 5, np.ones(40)])
    y = 100 * x[:, 0] + np.sin(x[:, 1] * x[:, 2])
    left = y - x @ np.linalg.lstsq(x, y)[0]
    found = c.predict_orientations("silu", (x[:, :3], left))
    same_lines(found.lines, np.linalg.eigh(x.T * left @ x)[1].T[[0, -1]])


def test_neurons_that_keep_only_their_bias_count_as_dead():
    """For F = w², a² − w²/2 is conserved, so a neuron dies if a < −|w|/√2."""
    check = c.verify_orientations("silu", (EVEN, EVEN**2), output_bias=True)
    assert check.predicted.dead_share == pytest.approx(np.arctan(2**0.5) / np.pi, abs=0.04)
    assert check.verdict == "confirmed"
    assert c.verify_orientations("x^2", (EVEN, EVEN**2), output_bias=True).verdict == "confirmed"


def test_a_sample_of_a_parity_names_the_order_that_will_lower_the_loss():
    x = np.random.default_rng(0).choice([-1.0, 1.0], (500, 8))
    for act, size in (("gelu", 2), ("tanh", 3)):
        found = c.predict_orientations(act, (x, x[:, :size].prod(axis=1)))
        assert found.order == 1
        assert f"until order {size}" in " ".join(str(found).split())
    for y in (x[:, 0], np.random.default_rng(1).standard_normal(500)):
        assert "hardly" not in str(c.predict_orientations("gelu", (x, y)))


def test_only_data_that_no_order_sees_gets_no_condensation():
    assert "expect no condensation" in str(c.predict_orientations("tanh", (EVEN, EVEN**2), bias=False))
    uncovered = c.predict_orientations("sigmoid", XOR, optimizer="adam")
    assert (uncovered.order, "may condense" in str(uncovered)) == (3, True)


def test_a_forecasts_plateau_has_the_lines_of_the_deciding_order(same_lines):
    first = c.forecast("gelu", XOR, lr=0.1, width=6, init_std=1e-3, steps=30_000, n_runs=1).plateaus[0]
    same_lines(first.lines, DIAGONALS)
    assert first.angle < 3


def test_the_fixed_points_are_those_of_the_deciding_order():
    assert sorted(c.fixed_points("gelu", XOR).values.round(3)) == [-0.399, 0, 0.399]


@pytest.mark.parametrize("act", ["x^2", "gelu"])
def test_neurons_end_on_a_circle_and_a_wrong_circle_is_refuted(act):
    check = c.verify_orientations(act, RING, bias=False)
    (family,) = check.predicted.families
    assert (family.dimension, check.verdict) == (1, "confirmed")
    assert family.subspace.T @ family.subspace == pytest.approx(np.diag([1, 1, 0]), abs=1e-6)
    assert "no condensation" not in str(check.predicted)
    for fault in ({"subspace": np.array([[1, 0, 0], [0, 1, 0.3]])}, {"strength": 0.9 * family.strength}):
        wrong = dataclasses.replace(check.predicted, families=(dataclasses.replace(family, **fault),))
        assert c.verify_orientations(act, RING, bias=False, prediction=wrong.to_dict()).verdict == "refuted"


def test_a_subspace_that_is_too_large_is_not_confirmed():
    claim = c.predict_orientations("x^2", RING, bias=False).to_dict()
    claim["families"][0]["subspace"] = np.eye(3)
    assert c.verify_orientations("x^2", RING, bias=False, prediction=claim).verdict == "inconclusive"


def test_two_lines_are_not_confirmed_as_a_circle():
    circle = {"subspace": np.eye(3)[:2], "strength": c.predict_orientations("gelu", XOR).strengths[0]}
    for lines in ([], DIAGONALS):
        check = c.verify_orientations("gelu", XOR, prediction={"lines": lines, "families": [circle]})
        assert check.verdict == "inconclusive"


def test_a_family_in_more_dimensions_than_rows():
    x = np.eye(60)[:3]
    (family,) = c.predict_orientations("x^2", (x, [1, 1, 0.5]), bias=False).families
    assert np.abs(family.subspace[:, 2:]).max() < 1e-6
