"""Populations, exact formulas, scans over a parameter, and the bootstrap."""

import json
import pickle
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp
from torch import nn

import condensation as c
from condensation._cli import main

A, U, X = sp.symbols("a u x")


@pytest.mark.parametrize(
    ("inputs", "second", "fourth"), [("normal", 1, 3), ("uniform", 1 / 3, 1 / 5), ((0, 2), 4 / 3, 16 / 5)]
)
@pytest.mark.parametrize("dim", [2, 5, 100])
def test_a_polynomial_target_has_exact_moments(inputs, second, fourth, dim):
    data = c.read_data(c.Population("x1^2", dim=dim, inputs=inputs))
    weighted = data.sample_weight * data.y[:, 0]
    assert weighted @ data.x**2 == pytest.approx([fourth, *[second**2] * (dim - 1)], rel=1e-12)
    assert len(data.x) <= 4096
    assert "exact" in data.notes[0]


def test_a_target_of_two_inputs_among_a_hundred(same_lines):
    found = c.predict_orientations("gelu", c.Population("x1x100", dim=100), bias=False)
    same_lines(found.lines, [np.eye(100)[0] + sign * np.eye(100)[99] for sign in (1, -1)])
    with pytest.warns(c.CondensationWarning, match="powers only up to x\\^3"):
        c.predict_orientations("x^4", c.Population("x1^4", dim=9), bias=False)


def test_the_stated_error_of_other_targets_covers_the_real_one():
    for target, known in (("sin(x1)", np.exp(-0.5)), ("sign(x1)", (2 / np.pi) ** 0.5)):
        data = c.read_data(c.Population(target))
        assert abs(data.sample_weight * data.y[:, 0] @ data.x[:, 0] / known - 1) <= max(3 * data.precision, 1e-14)
    with pytest.warns(c.CondensationWarning, match="estimated error"):
        c.predict_orientations("tanh", c.Population("sign(x1)"))


def test_the_error_of_the_quadrature_is_not_taken_for_a_pull(same_lines):
    target = "tanh(x1) - 0.605705509602159*x1 + x2^2 - 1"  # the number is the mean of x·tanh x
    with pytest.warns(c.CondensationWarning, match="cannot tell the lower orders from 0"):
        found = c.predict_orientations("gelu", c.Population(target))
    assert (found.order, np.abs(found.lines[0]).argmax()) == (2, 1)


def test_a_hermite_teacher_is_exact_among_many_inputs(same_lines, recwarn):
    same_lines(
        c.predict_orientations("gelu", c.Population("x1^4 - 6*x1^2 + 3", dim=7), bias=False).lines, np.eye(7)[0], 1e-3
    )
    assert not [one for one in recwarn if "stand for the population" in str(one.message)]


def test_fixed_points_and_scans_pass_on_the_doubts_about_a_population():
    with pytest.warns(c.CondensationWarning, match="powers only up to"):
        assert not c.fixed_points("x^4", c.Population("x1^2", dim=5), bias=False).complete
    with pytest.warns(c.CondensationWarning, match="At a = 1, 2: .*families"):
        c.scan_lines("x^2", "population:a*(x1^2 + x2^2)", "a", (1, 2), bias=False, n_values=2)


def test_a_prediction_pickles_whatever_function_it_was_made_with(fig5):
    own_loss = c.predict_orientations("tanh", fig5, loss=lambda output, y: ((output - y) ** 2).mean())
    for found in (own_loss, c.predict_orientations("tanh", c.Population(lambda x: x[:, 0], dim=1))):
        assert str(pickle.loads(pickle.dumps(found))) == str(found)


def test_a_function_and_a_quadrature_serve_too(same_lines):
    for population in (
        c.Population(lambda x: x[:, 0] + 2 * x[:, 1], dim=2),
        c.Population("x1 + 2x2", inputs=c.quadrature_rule([(-1, 1)] * 2, 4)),
    ):
        same_lines(c.predict_orientations("tanh", population).lines, [1, 2, 0])


def test_every_kind_of_call_takes_a_population(capsys):
    population, model = c.Population("sin(x1) + x1*x2"), nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
    power = (1 - np.exp(-2)) / 2 + 1  # the target's mean square
    assert c.verify_orientations("x^2", population).verdict == "confirmed"
    assert c.forecast("tanh", population, lr=0.1, width=3, init_std=1e-6, steps=5).loss[0] == pytest.approx(power)
    assert c.staircase("tanh", population, init_std=1e-6, steps=1).loss[0] == pytest.approx(power)
    assert c.inspect_model(model, population).layers["0"].epsilon_rank == 6
    assert c.forecast_model(c.init_small_(model, std=1e-9), population, lr=0.1, steps=2).loss[0] == pytest.approx(power)
    assert main(["predict", "gelu", "population:x1*x2", "--dim", "4", "--inputs", "uniform", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["order"], len(printed["coordinates"])) == (2, 5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: c.Population("sinn(x1)"), "Did you mean `sin`"),
        (lambda: c.Population("__import__('os')"), "Cannot read the target"),
        (lambda: c.Population("x1 + z"), "mixes"),
        (lambda: c.Population("x3", dim=2), "x1 to x2"),
        (lambda: c.Population(np.sin), "Give `dim`"),
        (lambda: c.Population("x1", inputs="cauchy"), "`inputs` must be"),
        (lambda: c.read_data(c.Population("a*x1")), "free parameter `a`"),
        (lambda: c.read_data(c.Population("log(x1)")), "not a finite real"),
        (lambda: c.read_data(c.Population("x1"), standardize=True), "does not suit"),
        (lambda: c.read_data(c.Population("+".join(f"x{k}" for k in range(1, 60)))), "past the limit"),
        (lambda: c.predict_orientations("tanh", "population:x1", batch_size=4), "no minibatches"),
        (lambda: c.predict_orientations("tanh", "population:x1").bootstrap(), "no sampling error"),
        (lambda: c.fixed_point_polynomial("x^2", c.Population("u*x1"), parameters="u"), "own variable"),
        (lambda: c.Population("x1").sample(10**12), "`n_rows`"),
        (lambda: c.scan_lines("tanh", "sample:fig5", "a", (0, 1)), "holds `a`"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(c.CondensationError, match=words):
        call()


def test_the_polynomial_keeps_fractions_and_parameters():
    x, y = [Fraction(1, 3), 2, -1], [1, A, sp.Rational(1, 7)]
    found = c.fixed_point_polynomial("x^3", (x, y), parameters=[A])
    assert sp.expand(found.as_expr() - sum(r * (U * v + 1) ** 2 * (v - U) for v, r in zip(x, y, strict=True)) / 3) == 0
    assert c.fixed_point_polynomial("x", ([1, 2], [True, False])).all_coeffs() == [-0.5, 0.5]
    assert found._repr_latex_().startswith("$")


def test_the_polynomial_of_a_population_is_its_integral():
    found = c.fixed_point_polynomial("x^2 + b", c.Population("x1^3 + a*x1^2", inputs=(0, 1)), parameters="a b")
    y = X**3 + A * X**2
    known = sp.integrate((y - sp.integrate(y, (X, 0, 1))) * (U * X + 1) * (X - U), (X, 0, 1))
    assert sp.expand(found.as_expr() - known) == 0
    assert c.fixed_point_polynomial("tanh", "population:x1^2 - 1").degree() == 3


def test_lines_have_a_closed_form_only_where_it_is_exact(fig5):
    golden = c.predict_orientations("x^2", c.Population("x1^2/2 + x1")).closed_form()
    assert golden.tolist() == [[1, (sp.sqrt(5) - 1) / 2], [(1 - sp.sqrt(5)) / 2, 1]]
    with (
        pytest.warns(c.CondensationWarning, match="are an estimate"),
        pytest.warns(c.CondensationWarning, match="In one rehearsal"),
    ):
        xor = c.predict_orientations("tanh", ([[1, 1], [1, -1], [-1, 1], [-1, -1]], [1, -1, -1, 1])).closed_form()
    assert (xor.shape, set(map(abs, xor))) == ((4, 3), {1})
    assert c.predict_orientations("tanh", ([0.1, 0.7], [3, 1])).closed_form().tolist() == [[sp.Rational(1, 4), 1]]
    assert c.predict_orientations("tanh", c.Population("x1 + 2*x2", dim=1000)).closed_form()[:3] == [sp.S.Half, 1, 0]
    assert c.predict_orientations("x^3", fig5).closed_form() is None
    assert c.predict_orientations("x^3", ([1, 2, -3, 5], [3, -1, 4, 2])).closed_form() is None  # roots of a cubic


def test_a_scan_finds_where_the_number_of_lines_changes():
    """F = w·b·a + (3w² + b²)·1 has two lines once its determinant, 3 − a², is negative."""
    found = c.scan_lines("x^2", c.Population("x1^2 + a*x1"), "a", (0, 3), n_values=7)
    assert found.changes == pytest.approx([3**0.5], abs=1e-4)
    assert list(found.to_frame().columns) == ["a", "x1", "bias"]
    ax = c.plot.overview(found).axes[0]
    assert ax.lines[1].get_xdata()[0] == found.changes[0]


def test_the_bootstrap_matches_resamples_made_by_hand(fig5):
    x, y = fig5
    found = c.predict_orientations("x^2 tanh(x)", fig5).bootstrap()
    draws = np.random.default_rng(1).integers(40, size=(200, 40))
    counts = [c.fixed_points("x^3", (x[rows], y[rows])).attracting.sum() for rows in draws]
    assert found.line_counts[2] == pytest.approx(np.mean(np.equal(counts, 2)), abs=0.12)
    assert found.recurrence[0] > 0.9 > found.recurrence[2]
    assert sum(found.line_counts.values()) == pytest.approx(1)


def test_the_bootstraps_angle_is_that_of_the_central_limit():
    data = c.Population("x1 + x2^2 - 1").sample(4000)
    found = c.predict_orientations("tanh", data, bias=False).bootstrap(n_resamples=400)
    across = (data.y[:, 0] * data.x[:, 1]).std() / 4000**0.5
    assert found.angles == pytest.approx([np.degrees(1.645 * across)], rel=0.15)


def test_the_command_has_a_flag_for_the_bootstrap(capsys, tmp_path):
    assert main(["predict", "x^3", "sample:fig5", "--bootstrap", "20", "--plot", str(tmp_path / "lines.png")]) == 0
    assert "of 20 resamples" in capsys.readouterr().out
