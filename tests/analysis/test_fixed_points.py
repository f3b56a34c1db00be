import numpy as np
import pytest

from condensation import CondensationWarning, fixed_point_polynomial, fixed_points


@pytest.mark.parametrize("p", [1, 2, 3, 5])
def test_real_roots_of_the_polynomial_are_the_fixed_lines(fig5, same_lines, p):
    roots = [float(root) for root in fixed_point_polynomial(f"x^{p}", fig5).nroots() if root.is_real]
    same_lines(fixed_points(f"x^{p}", fig5).directions, [[root, 1] for root in roots])


def test_the_root_at_infinity_is_listed():
    x = np.linspace(-2, 2, 9)
    assert fixed_point_polynomial("x^3", (x, x)).degree() == 2
    assert np.abs(fixed_points("x^3", (x, x)).directions[:, 1]).min() < 1e-12


def test_a_repeated_root_is_listed_once(same_lines):
    found = fixed_points("x^4", ([2.0, 2.0], [1.0, 1.0]))
    same_lines(found.directions, [[2, 1], [1, -2]])
    assert (found.stability, found.attracting.tolist()) == (("max", "degenerate"), [True, False])


def test_tied_eigenvalues_are_a_continuum():
    with pytest.warns(CondensationWarning, match="not all isolated"):
        assert not fixed_points("x^2", (np.eye(3), [1, 1, 2]), bias=False).complete
