import numpy as np
import pytest
from scipy.optimize import minimize

from condensation import loss_bound
from condensation.analysis.rank import best_squares, least_squares, least_squares_from_gram


def planted(singular_values):
    """Return columns with these singular values, and their left and right singular vectors."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((rows, len(singular_values))))[0] for rows in (40, 6))
    return left * singular_values @ right.T, left, right


def from_gram(columns, target):
    return least_squares_from_gram(columns.T @ columns, columns.T @ target)


@pytest.mark.parametrize(
    ("fit", "singular_values", "n_resolved"),
    [
        (least_squares, [3, 2, 1, 0.5, 0.2, 0.1], 6),
        (least_squares, [1, 1e-2, 1e-5], 3),
        (from_gram, [3, 2, 1, 0.5, 0.2, 0.1], 6),
        (from_gram, [1, 1e-2, 1e-5], 3),
        (from_gram, [1, 1e-2, 1e-10], 2),
        (lambda columns, target: least_squares(columns, target, cutoff=1e-6), [1, 1e-2, 1e-10], 2),
    ],
)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_fit_is_the_shortest_one_along_what_can_be_resolved(fit, singular_values, n_resolved, scale):
    columns, left, right = planted(scale * np.array(singular_values))
    target = np.random.default_rng(1).standard_normal((40, 2))
    expected = right[:, :n_resolved] / singular_values[:n_resolved] @ left[:, :n_resolved].T @ target
    assert np.linalg.norm(scale * fit(columns, target) - expected) < 1e-4 * np.linalg.norm(expected)


def test_columns_resolve_what_their_gram_matrix_cannot():
    columns, left, _ = planted([1, 1e-2, 1e-13])
    target = left[:, 2:]
    assert np.linalg.norm(columns @ least_squares(columns, target) - target) < 1e-2
    assert np.linalg.norm(columns @ from_gram(columns, target) - target) == pytest.approx(1)


@pytest.mark.parametrize("fit", [least_squares, from_gram])
@pytest.mark.parametrize("width", [0, 3])
def test_nothing_to_fit_with_gives_no_weights(fit, width):
    assert np.array_equal(fit(np.zeros((5, width)), np.ones((5, 2))), np.zeros((width, 2)))


@pytest.mark.parametrize("norm", [0.01, 1, 5, 1000])
def test_the_best_fit_within_a_norm_is_what_a_general_optimiser_finds(norm):
    columns = planted([3, 1, 0.3, 0.1])[0]
    target = np.random.default_rng(1).standard_normal(40)
    within = {"type": "ineq", "fun": lambda b: 1 - b @ b / norm**2}
    best = minimize(lambda b: np.sum((columns @ b - target) ** 2), np.zeros(6), constraints=within, tol=1e-12).fun
    fit = best_squares(columns, -target[:, None], norm)
    assert np.linalg.norm(fit.change) <= norm * (1 + 1e-9)
    assert fit.loss == pytest.approx(best, rel=1e-7)
    bound = loss_bound(columns, norm * np.eye(6)[0], target, quadrature=np.ones(40)).lower
    assert best * (1 - 1e-7) <= bound <= fit.loss
