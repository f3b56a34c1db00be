"""Functions that name their argument twice, nested as deep as the limit allows."""

import math
import pickle

import numpy as np
import pytest
import sympy
import torch

import condensation as c
from condensation.multiplicity import ArrayActivation


def nested(name, depth, inner="x"):
    return f"{name}(" * depth + inner + ")" * depth


def repeated(name, depth, z):
    for _ in range(depth):
        z = getattr(torch.nn.functional, name)(z)
    return z


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "elu", "hardswish"])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_leading_term_is_the_slope_that_autograd_finds(name, shift):
    term = c.leading_term(nested(name, 29, f"x + {shift}"))
    z = torch.tensor(float(shift), dtype=torch.float64, requires_grad=True)
    slope = torch.autograd.grad(repeated(name, 29, z), z)[0]
    assert term.multiplicity == 1
    assert float(term.coefficient) == pytest.approx(float(slope), rel=1e-5)
    assert len(str(term)) < 20_000


@pytest.mark.parametrize(("name", "depth"), [("gelu", 7), ("elu", 2), ("elu", 7)])
def test_values_and_slopes_are_those_of_torch(name, depth):
    act = pickle.loads(pickle.dumps(c.as_activation(nested(name, depth))))
    z = torch.linspace(-2.1, 4, 9, dtype=torch.float64, requires_grad=True)
    expected = repeated(name, depth, z)
    slopes = torch.autograd.grad(expected.sum(), z)[0]
    assert torch.allclose(act(z), expected)
    found = ArrayActivation(c.leading_term(act)).by_formula(z.detach().numpy())
    assert np.array(found) == pytest.approx(np.array([expected.detach(), slopes]))


def test_taylor_coefficients_of_nested_gelu_are_autograds_derivatives():
    polynomial = c.taylor(nested("gelu", 5), 3).as_poly(sympy.Symbol("x"))
    z = torch.zeros((), dtype=torch.float64, requires_grad=True)
    derivative = repeated("gelu", 5, z)
    for order in (1, 2, 3):
        derivative = torch.autograd.grad(derivative, z, create_graph=True)[0]
        assert float(polynomial.nth(order)) * math.factorial(order) == pytest.approx(derivative.item())
