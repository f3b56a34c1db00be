import itertools

import numpy as np
import pytest
import torch
from scipy.stats import kstest

import condensation as c
from condensation.analysis.data._samples import SAMPLES
from condensation.analysis.rank import find_jumps, plateau_stretches
from condensation.analysis.run import read_losses


@pytest.fixture(scope="module")
def three_cosines_run():
    return c.staircase("tanh", "sample:three-cosines")


def test_example_2_1(three_cosines_run):
    run = three_cosines_run
    assert run.ranks[0, -1] <= 7
    assert 30 <= run.ranks[-1, -1] < 50
    assert run.loss[-1] < 2e-3
    assert (run.lower <= run.loss).all()
    assert np.median(np.sqrt(run.lower / run.loss)) >= 0.95
    longest = max(run.plateaus, key=lambda plateau: plateau.end - plateau.start)
    assert longest.end - longest.start > 1500
    level = np.interp((longest.start + longest.end) / 2, run.steps, run.loss)
    assert level == pytest.approx(0.5, abs=0.06)  # the mean square of cos 30x
    assert len(c.plot.overview(run).axes) >= 3


def test_example_2_1_keeps_its_loss_when_pruned(three_cosines_run):
    x, y = (torch.tensor(part)[:, None] for part in SAMPLES["three-cosines"]())
    result = c.prune(three_cosines_run.model, x)
    assert (result.model(x) - y).square().mean().item() <= 1.05 * three_cosines_run.loss[-1]
    assert len(result.layers["hidden.1"].kept) <= three_cosines_run.ranks[-1, -1]


def test_grid_and_shortcuts_start_at_a_higher_rank():
    plain, residual, grid = (
        c.staircase("tanh", "sample:three-cosines", depth=4, steps=0, **keywords).ranks[0, -1]
        for keywords in ({}, {"residual": True}, {"init": "grid"})
    )
    assert plain < residual < 30 < grid


@pytest.mark.parametrize("residual", [False, True])
def test_the_poisson_loss_matches_autograd(residual):
    run = c.staircase("tanh", c.Poisson([(0, 1), (0, 2)], lambda x: x[:, 0]), width=6, steps=3, residual=residual)
    inside, across, along = (c.quadrature_rule(box, 20) for box in ([(0, 1), (0, 2)], (0, 1), (0, 2)))
    x = torch.tensor(inside.nodes)
    hessian = torch.func.jacrev(torch.func.grad(lambda point: run.model(point)[0]))
    laplacian = torch.vmap(hessian)(x).diagonal(0, 1, 2).sum(dim=1)
    loss = inside.weights @ ((laplacian + x[:, 0]) ** 2).detach().numpy()
    for rule, axis, end in [(along, 0, 0), (along, 0, 1), (across, 1, 0), (across, 1, 2)]:
        loss += (
            rule.weights @ run.model(torch.tensor(np.insert(rule.nodes, axis, end, axis=1))).detach().numpy()[:, 0] ** 2
        )
    assert run.loss[-1] == pytest.approx(loss)
    assert run.lower[-1] <= loss


def test_relu_distances_match_a_search_over_all_breaks():
    x, y = np.arange(12.0), np.random.default_rng(0).standard_normal(12)

    def squares(part):
        return np.polyfit(x[part], y[part], 1, full=True)[1].sum() if len(part) > 2 else 0

    least = min(sum(map(squares, np.split(np.arange(12), cuts))) for cuts in itertools.combinations(range(1, 12), 2))
    distances = c.rank_distances("relu", (x, y))
    assert distances.rigorous
    assert distances(2) == pytest.approx(np.sqrt(least / 12))


def test_polynomial_distances_and_estimates_are_labelled(fig5):
    x, y = fig5
    exact, fitted = c.rank_distances("x^2", fig5, depth=2), c.rank_distances("tanh", fig5, max_rank=2)
    assert exact(9) == pytest.approx(np.sqrt(np.polyfit(x, y, 4, full=True)[1][0] / 40))
    found = [c.loss_bound(x[:, None], [1], y, distance=d).bounds[-1].kind for d in (exact, fitted, 0.1)]
    assert found == ["bound", "estimate", "conditional"]


def test_a_partition_raises_the_rank():
    elm, rfm = (c.random_features("tanh", "sample:ripples", width=180, partition=k) for k in (1, 3))
    assert rfm.rank > 2 * elm.rank


def test_planted_stairs_are_found():
    steps = np.arange(100)
    loss, rank = np.where(steps < 40, 1, 0.1), np.where(steps < 40, 2, 7)
    plateaus = plateau_stretches(read_losses(steps, loss), steps, rank)
    assert [(s.start, s.end, s.rank_before) for s in plateaus] == [(0, 40, 2), (40, 99, 7)]
    assert [(s.end, s.rank_after) for s in find_jumps(steps, loss, rank)] == [(40, 7)]


def test_divergence_and_ctrl_c_keep_the_records(fig5):
    with (
        pytest.warns(c.CondensationWarning, match="diverged"),
        pytest.warns(c.CondensationWarning, match="below the precision floor"),
    ):
        assert np.isfinite(c.staircase("relu", fig5, optimizer="gd", lr=1e3, steps=100, width=5).loss).all()

    def press(step, model):
        if step == 20:
            raise KeyboardInterrupt

    with pytest.raises(c.Interrupted) as stop:
        c.staircase("tanh", fig5, every=10, callback=press)
    assert stop.value.partial.steps.tolist() == [0, 10, 20]


def test_the_cross_entropy_is_torchs_own():
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((30, 2)), rng.integers(3, size=30)
    settings = {"loss": "cross_entropy", "optimizer": "gd", "lr": 0.5, "width": 5}
    model = c.staircase("tanh", (x, labels), steps=0, **settings).model
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(11):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    run = c.staircase("tanh", (x, labels), steps=10, **settings)
    assert run.loss == pytest.approx(losses)
    assert np.isnan(run.lower).all()


def test_uniform_density_spreads_hyperplanes_evenly_about_the_box():
    layer = c.init_uniform_density_(torch.nn.Linear(2, 2000), domain=[(0, 6), (2, 10)], gamma=3, rng=0)
    w, b = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    assert np.linalg.norm(w, axis=1) == pytest.approx(3, rel=1e-5)
    assert kstest((w @ [3, 6] + b) / 3, "uniform", (0, 5)).pvalue > 1e-3  # from the centre, up to half the diagonal
    assert kstest(np.arctan2(*w.T), "uniform", (-np.pi, 2 * np.pi)).pvalue > 1e-3
