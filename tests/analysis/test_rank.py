import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import condensation as c
from condensation.analysis.rank._compress import well_conditioned_rows
from condensation.strategies import planted_ranks

seeds = st.integers(0, 10**6)


def orthonormal(rng, rows, columns):
    return np.linalg.qr(rng.standard_normal((rows, columns)))[0]


def planted(rng, values, rows=200):
    n = len(values)
    return np.sqrt(rows) * orthonormal(rng, rows, n) * np.sqrt(values) @ orthonormal(rng, n, n)


def random_case(seed):
    rng = np.random.default_rng(seed)
    n, outputs = rng.integers(1, 16), rng.integers(1, 4)
    features = planted(rng, 10 ** rng.uniform(-12, 1, n), 40)
    return rng, features, rng.standard_normal((n, outputs)), rng.random(40), 10 ** rng.uniform(-13, 2)


@pytest.mark.parametrize("power", range(2, 16))
def test_planted_spectra(power):
    features = planted(np.random.default_rng(power), 3 * 10.0 ** -np.arange(20))
    assert c.epsilon_rank(features, eps=10.0**-power) == c.gram_spectrum(features).rank(10.0**-power) == power + 1


@given(planted_ranks())
def test_planted_ranks_are_found(problem):
    assert c.epsilon_rank(problem.features, eps=problem.eps) == problem.rank


@given(seeds)
def test_rank_is_monotone_and_ignores_mixing(seed):
    rng, features, _, weights, eps = random_case(seed)
    mixed = features @ orthonormal(rng, *[features.shape[1]] * 2)
    rank = c.epsilon_rank(features, quadrature=weights, eps=eps)
    assert rank == c.epsilon_rank(mixed, quadrature=weights, eps=eps)
    assert rank >= c.epsilon_rank(features, quadrature=weights, eps=3 * eps)


@given(planted_ranks(), st.integers(1, 39), st.booleans())
def test_chunked_equals_whole(problem, cut, precise):
    features = problem.features
    first, second = (c.GramAccumulator(precise=precise).add(part) for part in np.split(features, [cut]))
    expected = np.linalg.svd(features, compute_uv=False) ** 2 / 40
    assert first.merge(second).spectrum().eigenvalues == pytest.approx(expected, abs=1e-13 * expected[0])


@given(seeds)
def test_compression_error_is_bounded(seed):
    _, features, beta, weights, eps = random_case(seed)
    found = c.compress(features, beta, quadrature=weights, eps=eps)
    measured = (weights @ (features[:, found.kept] @ found.coefficients - features @ beta) ** 2).sum()
    assert found.error == pytest.approx(measured, rel=1e-5, abs=1e-25)
    assert found.error <= found.bound <= found.paper_bound
    assert len(found.kept) == c.epsilon_rank(features, quadrature=weights, eps=eps)


@given(seeds)
def test_lower_is_below_the_loss_of_every_readout_of_that_norm(seed):
    rng, features, beta, weights, eps = random_case(seed)
    y, roots = rng.standard_normal((40, beta.shape[1])), np.sqrt(weights)[:, None]
    gram = features.T @ (weights[:, None] * features)
    best = np.linalg.solve(gram + 1e-3 * np.eye(len(gram)), features.T @ (roots**2 * y))
    found = c.loss_bound(features, best, y, quadrature=weights, eps=eps)
    assert found.loss == pytest.approx(((roots * (features @ best - y)) ** 2).sum())
    assert found.loss * (1 - 1e-6) <= found.lower <= found.loss  # a ridge fit is the best of its norm
    other = c.loss_bound(features, beta, y, quadrature=weights, eps=eps)
    assert other.lower <= other.loss


def test_a_kahan_matrix_meets_the_lemma():
    from scipy.linalg import qr

    p, cosine = 16, 0.5
    sine = np.sqrt(1 - cosine**2)
    kahan = sine ** np.arange(p)[:, None] * (np.eye(p) - cosine * np.triu(np.ones((p, p)), 1))
    kahan *= (1 - 1e-7) ** np.arange(p) / np.linalg.norm(kahan, 2) * 0.999
    rest = np.linalg.cholesky(np.eye(p) - kahan @ kahan.T) @ orthonormal(np.random.default_rng(0), 40_000, p).T
    basis = np.hstack([kahan, rest]).T
    lemma = 1 / np.sqrt(1 + p * (len(basis) - p))
    pivoted = qr(basis.T, mode="r", pivoting=True)[1][:p]
    assert np.linalg.svd(basis[pivoted])[1][-1] < lemma <= np.linalg.svd(basis[well_conditioned_rows(basis)])[1][-1]


@pytest.mark.parametrize(
    ("rule", "count", "rel"),
    [("gauss", 4, 1e-12), ("trapezoid", 99, 1e-3), ("sobol", 4096, 1e-3), ("monte_carlo", 10**5, 0.02)],
)
def test_rules_integrate(rule, count, rel):
    found = c.quadrature_rule([(0, 2), (1, 4)], count, rule=rule)
    spectrum = c.gram_spectrum(found.nodes.prod(axis=1, keepdims=True), quadrature=found)
    assert spectrum.eigenvalues[0] == pytest.approx(8 / 3 * 21, rel=rel)


def test_doubts_are_warned_of():
    features = planted(np.random.default_rng(0), np.r_[100.0, np.zeros(30)])
    with pytest.warns(c.CondensationWarning, match="Rounding in the features"):
        c.epsilon_rank(torch.tensor(features).bfloat16())
    with pytest.warns(c.CondensationWarning, match="capped"):
        c.epsilon_rank(np.eye(3, 8))
    with pytest.warns(c.CondensationWarning, match="precision floor"):
        assert c.epsilon_rank(features, eps=0) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: c.epsilon_rank([[1, np.nan]]), "row 0, column 1"),
        (lambda: c.epsilon_rank(np.eye(2), quadrature=[1, -1]), "negative weight"),
        (lambda: c.epsilon_rank(np.eye(2), quadrature=[1]), "one weight for each"),
        (lambda: c.epsilon_rank(np.eye(2), eps=-1), "`eps`"),
        (lambda: c.compress(np.eye(2), [1, 2, 3]), "a row for each neuron"),
        (lambda: c.loss_bound(np.eye(2), [1, 2], [1]), "`target`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(c.CondensationError, match=message):
        call()


def test_the_poisson_constant_covers_every_polynomial():
    from numpy.polynomial import legendre
    from scipy.linalg import eigh

    t, w = legendre.leggauss(20)
    half = np.pi / 2
    value, ends = legendre.legvander(t, 10), legendre.legvander([-1, 1], 10)
    bend = legendre.legval(t, legendre.legder(np.eye(11), 2)).T / half**2
    mass, edge = value.T * w @ value * half, ends.T @ ends
    laplacian = np.kron(bend, value) + np.kron(value, bend)
    loss = laplacian.T * np.kron(w, w) @ laplacian * half**2 + np.kron(mass, edge) + np.kron(edge, mass)
    sharp_kink = np.sqrt(eigh(np.kron(mass, mass), loss)[0][-1])
    assert sharp_kink == pytest.approx(1.046, abs=2e-3)
    assert sharp_kink < c.poisson_stability_constant([(-half, half)] * 2) < 1.1 * sharp_kink
