import numpy as np
import pytest
import torch

from condensation import DataError, measure_orientations


def test_planted_lines_are_found_among_noise(same_lines):
    rng = np.random.default_rng(0)
    lines = np.linalg.qr(rng.normal(size=(6, 2)))[0].T
    sizes = np.r_[rng.choice([-3, 2], 30), np.full(10, 5)][:, None]
    w = np.vstack([np.repeat(lines, [30, 10], axis=0) * sizes + rng.normal(0, 0.01, (40, 6)), rng.normal(size=(9, 6))])
    found = measure_orientations(w)
    same_lines(found.lines, lines, 0.01)
    assert (found.counts.tolist(), found.n_orientations, found.stable) == ([30, 10], 3, True)
    assert found.unassigned.tolist() == list(range(40, 49))


@pytest.mark.parametrize("dim", [2, 3, 10])
def test_random_neurons_have_no_line(dim):
    assert measure_orientations(np.random.default_rng(dim).normal(size=(300, dim))).n_lines == 0


def test_a_layer_brings_its_bias_and_only_grown_neurons_count(same_lines):
    layer = torch.nn.Linear(1, 6)
    layer.weight.data, layer.bias.data = torch.tensor([[3.0]] * 3 + [[1e-3]] * 3), torch.tensor([4.0] * 3 + [0] * 3)
    same_lines(measure_orientations(layer, initial=np.full((6, 2), 0.01)).lines, [3, 4])
    with pytest.raises(DataError, match="shape"):
        measure_orientations(layer, initial=np.ones((6, 1)))


@pytest.mark.parametrize("dim", [2, 3])
def test_the_corners_of_uniform_weights_are_no_lines(dim):
    assert measure_orientations(np.random.default_rng(0).uniform(-1, 1, (8192, dim))).n_lines == 0


@pytest.mark.parametrize("layer", [torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.LazyLinear(4)])
def test_a_layer_without_rows_of_neurons_is_refused(layer):
    with pytest.raises(DataError):
        measure_orientations(layer)
