import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group

from condensation import CondensationWarning, DataError, SettingError, TheoryError, predict_orientations
from condensation.strategies import datasets, planted_lines

SEEDS, ORDERS = st.integers(0, 10**6), st.integers(1, 4)


def problem(seed, d, n=15):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)), rng.normal(size=n)


def design(x):
    return np.column_stack([x, np.ones(len(x))])


def test_fig5_reference(fig5):
    found = predict_orientations("x^2 tanh(x)", fig5)
    assert found.lines == pytest.approx(np.array([[0.6035, -0.7974], [0.9669, 0.2550], [0.4095, 0.9123]]), abs=1e-4)
    assert found.strengths == pytest.approx([0.2468, 0.1336, 0.0433], abs=1e-4)
    assert found.shares == pytest.approx([0.43, 0.32, 0.25], abs=0.04)
    assert (found.complete, found.n_orientations, found.paper_max_orientations) == (True, 6, 6)


def test_six_orthogonal_rows_break_the_2p_rule(same_lines):
    rows = np.linalg.qr(np.column_stack([np.ones(6), problem(0, 5, 6)[0]]))[0] * np.sqrt(6)
    found = predict_orientations("x^2 tanh(x)", (rows[:, 1:], np.ones(6)))
    same_lines(found.lines, design(rows[:, 1:]))
    assert (found.status, found.complete, found.n_orientations) == ("search", False, 12)


@given(SEEDS, st.integers(1, 8))
def test_one_input_lists_the_peaks_of_a_dense_scan(same_lines, seed, p):
    x, y = problem(seed, 1)
    theta = np.linspace(0, np.pi, 20_000, endpoint=False)
    u = np.column_stack([np.cos(theta), np.sin(theta)])
    height = np.abs(np.power(u @ design(x).T, p) @ y)
    found = predict_orientations(f"x^{p}", (x, y))
    same_lines(found.lines, u[(height > np.roll(height, 1)) & (height > np.roll(height, -1))], 3e-4)
    assert found.n_orientations <= 2 * p


@given(planted_lines())
def test_planted_lines_are_found(same_lines, planted):
    same_lines(predict_orientations(planted.activation, planted.data, bias=False).lines, planted.lines)


@pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
@given(ORDERS, datasets(min_rows=6))
def test_lines_solve_the_fixed_point_equation(p, data):
    x, y = data
    found, rows = predict_orientations(f"x^{p}", data), design(x)
    for line, strength in zip(found.lines, found.strengths, strict=True):
        field = rows.T @ (y * (rows @ line) ** (p - 1)) / len(y)
        assert field == pytest.approx(np.sign(field @ line) * strength * line, abs=1e-10 * found.strengths[0])
    assert found.n_lines >= 1 or found.status == "degenerate"
    assert p > 2 or found.n_orientations <= 2 * p


@given(SEEDS, ORDERS, st.integers(2, 3), st.floats(-100, 100))
def test_rotation_row_order_and_scale_of_y(same_lines, seed, p, d, decades):
    x, y = problem(seed, d)
    turn, lines = ortho_group.rvs(d, random_state=seed), predict_orientations(f"x^{p}", (x, y)).lines
    moved = predict_orientations(f"x^{p}", (x[::-1] @ turn, y[::-1] * 10**decades)).lines
    same_lines(moved, np.column_stack([lines[:, :-1] @ turn, lines[:, -1]]))


@pytest.mark.parametrize("p", [1, 2, 3])
def test_extreme_input_scales(same_lines, p):
    x, y = problem(1, 3)
    usual = predict_orientations(f"x^{p}", (x, y), bias=False).lines
    same_lines(predict_orientations(f"x^{p}", (x * 1e-100, y), bias=False).lines, usual)
    with pytest.warns(CondensationWarning, match="ill-conditioned"):
        same_lines(predict_orientations(f"x^{p}", (x * 1e100, y), bias=False).lines, usual)


def test_an_offset_centres_the_targets_and_picks_a_side():
    x, y = problem(2, 3)
    direction = design(x).T @ (y - y.mean())
    for sign in (1, -1):
        found = predict_orientations("sigmoid", (x, y + 5 * sign))
        assert found.orientations == pytest.approx(sign * direction[None] / np.linalg.norm(direction))
    with pytest.warns(CondensationWarning, match="assume that the mean of the targets is fitted"):
        assert predict_orientations("tanh", (x, y + 5), output_bias=True).n_orientations == 2
    with pytest.warns(CondensationWarning, match="The weights are too large"):
        assert predict_orientations("sigmoid", (x, y + 5), width=10_000, init_std=0.01).n_orientations == 2


def test_an_even_offset_keeps_the_line_with_the_sign_of_the_shift(same_lines):
    x, y = problem(3, 3)
    vectors = np.linalg.eigh(design(x).T * (y - y.mean()) @ design(x))[1]
    same_lines(predict_orientations("cos", (x, y + 5)).lines, vectors[:, 0])
    same_lines(predict_orientations("cos", (x, y - 5)).lines, vectors[:, -1])


EVEN, RING = np.linspace(-1, 1, 21), np.exp(2j * np.pi * np.arange(12) / 12).view(float).reshape(-1, 2)


@pytest.mark.parametrize(
    ("act", "data", "bias"),
    [
        ("tanh", (EVEN, EVEN**2), False),
        ("x^3", (EVEN, 0 * EVEN), True),
        ("sigmoid", (EVEN, 0 * EVEN + 0.3), True),
        ("x^2", (np.eye(3), [1, 1, 0.5]), False),
        ("x^4", (RING, np.ones(12)), False),
        ("x^3", (3 * RING, np.ones(12)), True),
    ],
)
def test_degenerate_problems_give_no_line(act, data, bias):
    with pytest.warns(CondensationWarning, match="degenerate"):
        found = predict_orientations(act, data, bias=bias)
    assert (found.status, found.n_lines, found.complete) == ("degenerate", 0, False)


def test_refusals(fig5):
    with pytest.raises(TheoryError, match="flat"):
        predict_orientations("hardshrink", fig5)
    with pytest.raises(SettingError, match="optimizer"):
        predict_orientations("tanh", fig5, optimizer="lbfgs")
    with pytest.raises(DataError, match="Standardise"):
        predict_orientations("x^2", (fig5[0] * 1e100, fig5[1]))


def test_an_offset_too_small_to_fit_the_mean_is_warned_of():
    with (
        pytest.warns(CondensationWarning, match="small but not 0"),
        pytest.warns(CondensationWarning, match="No start is small enough"),
    ):
        predict_orientations("softplus(x) - 0.6931", ([-1, 0, 1], [0, 1, 2]))
