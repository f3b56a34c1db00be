"""Adam, kinks, several outputs and cross-entropy, against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris, load_wine

from condensation import CondensationWarning, DataError, TheoryError, fixed_points, predict_orientations
from condensation.analysis.data._samples import SAMPLES

ACTS = {
    "relu": lambda z: np.maximum(z, 0),
    "leaky_relu": lambda z: np.maximum(z, 0.01 * z),
    "|x|": np.abs,
    "relu(x)^2": lambda z: np.maximum(z, 0) ** 2,
    "x^2": np.square,
    "x^3": lambda z: z * z * z,
}


def design(x):
    return np.column_stack([x, np.ones(len(x))])


@pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
@given(st.integers(0, 10**6), st.sampled_from(sorted(ACTS)), st.sampled_from(["gd", "adam"]), st.integers(1, 2))
def test_one_input_matches_a_fine_grid(seed, act, optimizer, outputs):
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal(7), rng.standard_normal((7, outputs))
    theta = np.arange(80_000) * 2 * np.pi / 80_000
    u = np.column_stack([np.cos(theta), np.sin(theta)])
    w = u / np.abs(u).max(axis=1, keepdims=True) if optimizer == "adam" else u
    height = np.linalg.norm(ACTS[act](w @ design(x).T) @ y, ord=1 if optimizer == "adam" else 2, axis=1)
    peaks = u[(height > np.roll(height, 1)) & (height > np.roll(height, -1))]
    found = predict_orientations(act, (x, y), optimizer=optimizer)
    cosines = found.orientations @ peaks.T
    assert cosines.max(axis=0).min() > 1 - 1e-7
    assert not found.complete or cosines.max(axis=1).min() > 1 - 1e-7


def test_adam_with_p_1_takes_the_signs(same_lines):
    x, y = SAMPLES["fig3"]()
    same_lines(predict_orientations("tanh", (x, y), optimizer="adam").lines, np.sign(y @ design(x)))


def test_adam_finds_the_maxima_of_the_cube_inside_faces_too(same_lines):
    x, y = SAMPLES["fig3"]()
    matrix, ends = (design(x).T * y) @ design(x), []
    for face, m in itertools.product(itertools.product((1.0, 0.0, -1.0), repeat=6), (matrix, -matrix)):
        w, free = np.array(face), np.equal(face, 0)
        w[free] = np.linalg.solve(m[np.ix_(free, free)], -(m @ w)[free])
        concave = (np.linalg.eigvalsh(m[np.ix_(free, free)]) < 0).all()
        if face > (0,) * 6 and concave and np.abs(w).max() <= 1 and (w * (m @ w) > 0)[~free].all():
            ends.append(w)
    found = predict_orientations("x tanh x", (x, y), optimizer="adam")
    same_lines(found.lines, ends)
    assert (np.abs(ends) < 0.99).any()
    assert found.shares.sum() == pytest.approx(1, abs=0.02)


def test_adam_marks_a_coordinate_that_f_ignores(diabetes):
    with pytest.warns(CondensationWarning, match="does not depend on bias"):
        found = predict_orientations("tanh", (diabetes[0], diabetes[1] - diabetes[1].mean()), optimizer="adam")
    assert (found.undetermined, found.lines[0, -1]) == ((10,), 0)


@pytest.mark.filterwarnings("ignore:The search was still")
def test_adam_in_high_dimension_says_what_is_unlisted():
    rng = np.random.default_rng(0)
    found = predict_orientations("x^3", (rng.standard_normal((60, 24)), rng.standard_normal(60)), optimizer="adam")
    assert not found.complete
    assert 0 < found.unlisted_share < found.shares.sum()


def test_cross_entropy_takes_the_top_singular_vector_whatever_the_labels(same_lines):
    x, labels = load_wine(return_X_y=True)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    expected = np.linalg.svd((np.eye(3)[labels] - 1 / 3).T @ design(x))[2][0]
    for y in (labels, np.array(["b", "c", "a"])[labels], np.eye(3)[labels], labels * 5.0 - 1):
        same_lines(predict_orientations("tanh", (x, y), loss="cross_entropy").lines, expected)


def test_an_offset_with_several_outputs_uses_the_residual_along_the_shift(same_lines):
    x, labels = load_wine(return_X_y=True)
    prior = np.bincount(labels) / len(labels)
    r = (np.eye(3)[labels] - prior) @ (np.log(prior) - np.log(prior).mean())
    with (
        pytest.warns(CondensationWarning, match="ill-conditioned"),
        pytest.warns(CondensationWarning, match="assume that the mean of the targets is fitted"),
    ):
        found = predict_orientations("softplus", (x, labels), loss="cross_entropy")
    same_lines(found.lines, r @ design(x))


def test_relu_lines_are_local_maxima_and_some_neurons_die():
    x, y = SAMPLES["fig3"]()
    found, nudges = predict_orientations("relu", (x, y)), 1e-5 * np.random.default_rng(0).standard_normal((500, 6))
    for line, strength in zip(found.lines, found.strengths, strict=True):
        near = (line + nudges) / np.linalg.norm(line + nudges, axis=1, keepdims=True)
        assert np.abs(ACTS["relu"](near @ design(x).T) @ y).max() / len(y) <= strength * (1 + 1e-7)
    # For y = 1 at x = ±1, a neuron dies if it is off at both, or if its weights reach 0 before its readout does.
    assert 0.25 < predict_orientations("relu", ([-1.0, 1.0], [1.0, 1.0])).dead_share < 0.625
    assert found.paper_max_orientations is None


@pytest.mark.parametrize(
    ("act", "y", "keywords", "error", "words"),
    [
        ("sqrt(|x|)", [1, 2, 4], {}, TheoryError, "whole power"),
        ("sign(x)", [1, 2, 4], {}, TheoryError, "whole power"),
        ("cos", [1, 2, -3], {"optimizer": "adam"}, TheoryError, "jitter"),
        ("tanh", [0.5, 1, 2], {"loss": "cross_entropy"}, DataError, "fractions"),
        ("tanh", [1, 1, 1], {"loss": "cross_entropy"}, DataError, "two classes"),
        ("tanh", ["a", None, "b"], {"loss": "cross_entropy"}, DataError, "row 1"),
        ("tanh", [[1, 1], [0, 1], [1, 0]], {"loss": "cross_entropy"}, DataError, "sum to 1"),
        ("tanh", ["a", "b", "a"], {}, DataError, "cross_entropy"),
    ],
)
def test_what_is_not_covered_is_refused(act, y, keywords, error, words):
    with pytest.raises(error, match=words):
        predict_orientations(act, ([0.0, 1.0, 3.0], y), **keywords)


def test_fixed_points_need_one_smooth_form():
    x = load_iris().data
    for act, y in (("relu", x[:, 0]), ("x^3", x[:, :2])):
        with pytest.raises(TheoryError, match="cannot all be listed"):
            fixed_points(act, (x, y))


@pytest.mark.filterwarnings("ignore:The search was still")
def test_adam_lists_every_corner_that_is_a_maximum():
    rng = np.random.default_rng(0)
    x, y, corners = (
        rng.standard_normal((60, 8)),
        rng.standard_normal(60),
        np.array([*itertools.product((1, -1), repeat=9)]),
    )
    maxima = corners[(corners * ((y * (corners @ design(x).T) ** 2) @ design(x)) > 0).all(axis=1)]
    found = predict_orientations("x^3", (x, y), optimizer="adam")
    assert np.abs(maxima @ found.lines.T).max(axis=1) == pytest.approx(3)


@pytest.mark.parametrize("p", [3, 4])
def test_centred_targets_keep_the_maxima_inside_the_squares_edges(same_lines, p):
    t = np.linspace(-1, 1, 20_000, endpoint=False)
    half = np.r_[np.column_stack([np.ones_like(t), t]), np.column_stack([-t, np.ones_like(t)])]
    for seed in range(25):
        x, y = np.random.default_rng(seed).standard_normal((2, 12))
        x, y = x - x.mean(), y - y.mean()
        height = np.abs((half @ [x, np.ones(12)]) ** p @ y)
        tops = half[(height > np.roll(height, 1)) & (height > np.roll(height, -1))]
        same_lines(predict_orientations(f"x^{p}", (x, y), optimizer="adam").lines, tops, 1e-3)
