import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from condensation import CondensationWarning, SettingError, fixed_points, predict_orientations


def test_kolda_and_mayo_example_3_6():
    entries = [-0.1281, 0.0516, -0.0954, -0.1958, -0.1790, -0.2676, 0.3251, 0.2513, 0.1773, 0.0338]
    x = np.random.default_rng(0).standard_normal((10, 3))
    products = [x[:, index].prod(axis=1) / 10 for index in itertools.combinations_with_replacement(range(3), 3)]
    found = fixed_points("x^3", (x, np.linalg.solve(products, entries)), bias=False)
    assert found.values == pytest.approx(
        [0.872985, 0.430586, 0.229419, 0.017981, 0.003264, 0.001834, 0.000565], abs=1e-6
    )
    assert found.stability == ("max", "max", "saddle", "max", "saddle", "saddle", "min")
    assert found.attracting.tolist() == [kind == "max" for kind in found.stability]
    assert found.complete


def test_a_diagonal_quartic():
    found = fixed_points("x^4", (np.eye(3), [3.0, 6.0, 9.0]), bias=False)
    assert found.values == pytest.approx([3, 2, 6 / 5, 6 / 5, 1, 3 / 4, 3 / 4, 2 / 3, 2 / 3, *[6 / 11] * 4])
    assert found.stability == ("max", "max", "saddle", "saddle", "max", *["saddle"] * 4, *["min"] * 4)
    assert found.complete


@pytest.mark.filterwarnings("ignore:Line . has a small gap")
@given(st.integers(0, 10**6), st.sampled_from([(3, 2), (3, 3), (3, 5), (4, 2), (4, 4), (5, 3)]), st.booleans())
def test_the_search_misses_no_attracting_root(same_lines, seed, shape, offset):
    rng, (p, inputs) = np.random.default_rng(seed), shape
    data, act = (rng.standard_normal((40, inputs)), rng.standard_normal(40)), f"x^{p} + {int(offset)}"
    roots = fixed_points(act, data)
    assert roots.complete
    same_lines(predict_orientations(act, data).lines, roots.directions[roots.attracting])


def test_a_continuum_is_flagged():
    with pytest.warns(CondensationWarning, match="continuum"):
        found = fixed_points("x^3", (np.eye(4)[:2], [1.0, 2.0]), bias=False)
    assert not found.complete
    assert found.values[found.attracting] == pytest.approx([1, 0.5])


def test_a_repeated_root_is_flagged():
    with pytest.warns(CondensationWarning, match="repeated"):
        found = fixed_points("x^3", (np.eye(3)[:2], [1.0, 2.0]), bias=False)
    assert found.stability[-1] == "degenerate"
    assert np.abs(found.directions[-1]) == pytest.approx([0, 0, 1], abs=1e-3)


def test_too_many_paths_are_refused_with_their_count():
    with pytest.raises(SettingError, match="2097151"):
        fixed_points("x^3", (np.eye(20), np.ones(20)))
