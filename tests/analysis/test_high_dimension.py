"""Many inputs, few rows and wide layers, against dense linear algebra and autograd."""

import contextlib
import tracemalloc

import numpy as np
import pytest
import torch

import condensation as c
from condensation.analysis.orientations import _shares


def clouds(count, dim, n_classes=4):
    rng = np.random.default_rng(0)
    labels = np.arange(count) % n_classes
    return 0.4 * rng.standard_normal((n_classes, dim))[labels] + rng.standard_normal((count, dim)), labels


def height(w, x, labels, power, norm):
    residuals = torch.tensor(np.eye(labels.max() + 1)[labels] - 1 / (labels.max() + 1))
    return (residuals.T @ (torch.tensor(x) @ w[:-1] + w[-1]) ** power).norm(p=norm)


@pytest.mark.parametrize(("count", "dim"), [(600, 70), (40, 120)])
@pytest.mark.parametrize("power", [2, 3])
def test_each_line_of_a_classifier_is_a_maximum_with_the_gap_of_its_whole_hessian(count, dim, power):
    x, labels = clouds(count, dim)
    prediction = c.predict_orientations(f"x^{power}", (x, labels), loss="cross_entropy")
    assert prediction.n_lines

    def on_sphere(w):
        return height(w / w.norm(), x, labels, power, 2)

    for line, gap in zip(torch.tensor(prediction.lines[:3]), prediction.gaps, strict=False):
        size = float(on_sphere(line))
        assert torch.autograd.functional.jacobian(on_sphere, line).norm() < 1e-6 * size
        curvatures = torch.linalg.eigvalsh(torch.autograd.functional.hessian(on_sphere, line))
        assert gap == pytest.approx(-float(curvatures[-2]) / (2 * power * size), rel=0.05)  # the last is along the line


def test_adam_ends_on_corners_that_the_signs_of_the_gradient_keep():
    x, labels = clouds(600, 70, n_classes=14)
    with pytest.warns(c.CondensationWarning, match="a whole range of directions"):
        prediction = c.predict_orientations("tanh", (x, labels), optimizer="adam", loss="cross_entropy")
    assert prediction.n_lines
    for line in prediction.lines:
        gradient = torch.autograd.functional.jacobian(lambda w: height(w, x, labels, 1, 1), torch.tensor(line))
        assert np.sign(gradient.numpy()[:-1]) == pytest.approx(np.sign(line[:-1]))


def test_the_lines_of_few_rows_are_eigenvectors_and_need_no_square_matrix(same_lines):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((20, 6000)), rng.standard_normal(20)
    tracemalloc.start()
    prediction = c.predict_orientations("x^2", (x, y), bias=False)
    with pytest.warns(c.CondensationWarning, match="capped by"):
        rank = c.epsilon_rank(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    values, vectors = np.linalg.eig(y[:, None] * (x @ x.T))  # XᵀYX has the same eigenvalues, but for zeros
    same_lines(prediction.lines, vectors.real.T[[values.argmax(), values.argmin()]] @ x)
    assert rank == 20
    assert peak < 6000**2


def test_printing_a_large_prediction_simulates_nothing(monkeypatch):
    x, labels = clouds(3000, 200)
    with (
        pytest.warns(c.CondensationWarning, match="small gap"),
        pytest.warns(c.CondensationWarning, match="does not depend on bias"),
    ):
        predictions = [
            c.predict_orientations(act, (x, labels), optimizer=optimizer, loss="cross_entropy")
            for act, optimizer in [("tanh", "gd"), ("tanh", "adam"), ("x^2", "gd")]
        ]
    monkeypatch.setattr(_shares, "destinations", lambda *_, **__: pytest.fail("simulated"))
    for prediction in predictions:
        assert "line" in str(prediction)
        assert len(prediction.to_dict()["shares"]) == prediction.n_lines
    assert (predictions[0].shares.tolist(), predictions[0].n_simulated) == ([1.0], 0)


@pytest.mark.parametrize("cuts", [[], [4], [4, 9, 25]])
@pytest.mark.parametrize("count", [12, 50])
def test_chunks_with_fewer_rows_than_neurons_give_the_singular_values(cuts, count):
    features = np.random.default_rng(0).standard_normal((count, 40))
    gram = c.GramAccumulator(precise=False)
    for chunk in np.split(features.copy(), [cut for cut in cuts if cut < count]):
        gram.add(chunk)
        chunk[:] = 0  # a caller may use its buffer again
    sizes = np.linalg.svd(features, compute_uv=False)
    assert gram.spectrum().eigenvalues == pytest.approx(np.r_[sizes**2 / count, np.zeros(40 - len(sizes))], abs=1e-12)


@pytest.mark.parametrize("rank", [None, 3, 8, 30])
def test_few_rows_can_be_compressed_to_any_rank(rank):
    rng = np.random.default_rng(0)
    features, beta = rng.standard_normal((5, 30)), rng.standard_normal(30)
    with pytest.warns(c.CondensationWarning, match="capped by") if rank is None else contextlib.nullcontext():
        found = c.compress(features, beta, rank=rank)
    error = np.mean((features[:, found.kept] @ found.coefficients - features @ beta) ** 2)
    assert len(found.kept) == (rank or 5)
    assert found.error == pytest.approx(error, rel=1e-9, abs=1e-20)
    assert error <= found.bound + 1e-25
    with pytest.warns(c.CondensationWarning, match="capped by"):
        combination = c.linear_dependence(features).combination
    assert (np.linalg.norm(combination), np.linalg.norm(features @ combination)) == pytest.approx((1, 0))


@pytest.mark.parametrize("signs", [[1, -1], [1], [-1]])
def test_the_fixed_points_of_few_rows_are_the_eigenvectors_in_their_span(same_lines, signs):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((6, 200)), np.resize(signs, 6) * rng.uniform(1, 2, 6)
    with pytest.warns(c.CondensationWarning, match="at right angles to all rows"):
        points = c.fixed_points("x^2", (x, y), bias=False)
    values, vectors = np.linalg.eigh(x.T @ (y[:, None] * x) / 6)
    same_lines(points.directions, vectors.T[np.abs(values) > 1e-9])
    same_lines(points.directions[points.attracting], [vectors.T[-1 if sign > 0 else 0] for sign in signs])
    assert not points.complete
