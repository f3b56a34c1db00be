"""Data too large for one block gives the dense answer, without a copy."""

import tracemalloc

import numpy as np
import pytest

from condensation import DataError, predict_orientations


@pytest.fixture(scope="module", params=[np.float64, np.float32])
def path(request, tmp_path_factory):
    table = np.random.default_rng(0).standard_normal((150_000, 41)).astype(request.param)
    table[:, -1] += table[:, 0] + table[:, 1] * table[:, 2] + table[:, 3] ** 3
    np.save(path := tmp_path_factory.mktemp("large") / "table.npy", table)
    return path


@pytest.mark.parametrize("p", [1, 2])
def test_a_memory_mapped_file(path, same_lines, p):
    table = np.load(path).astype(float)
    x, y = np.column_stack([table[:, :-1], np.ones(len(table))]), table[:, -1]
    same_lines(
        predict_orientations(f"x^{p}", path).lines, y @ x if p == 1 else np.linalg.eigh((x.T * y) @ x)[1].T[[0, -1]]
    )


def test_memory_does_not_hold_a_copy():
    x = np.random.default_rng(0).integers(256, size=(60_000, 400), dtype=np.uint8)
    tracemalloc.start()
    predict_orientations("x^2", (x, x[:, 0] - 127.5))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * x.size / 2


def test_a_late_nan_is_placed(path):
    table = np.load(path)
    table[140_000, 7] = np.nan
    with pytest.raises(DataError, match="row 140000, column 7"):
        predict_orientations("tanh", (table[:, :-1], table[:, -1]))
