import math

import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from condensation import ActivationError, as_activation, leading_term
from condensation.multiplicity import with_slope

MODULES = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU RReLU ReLU "
    "ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
)
GRID = torch.linspace(-7.03, 7, 57, dtype=torch.float64)


@pytest.mark.parametrize("name", MODULES.split())
def test_name_and_module_both_give_torchs_function(name):
    module = getattr(nn, name)().double().eval()
    for act in (name, module):
        torch.testing.assert_close(as_activation(act)(GRID), module(GRID), rtol=1e-7, atol=1e-9)


@given(st.sampled_from([*MODULES.split(), "x^2 tanh x", "|x|^1.5", "erf(x) e^(-x²)"]), st.floats(-5, 5))
def test_symbolic_and_torch_forms_agree(act, z):
    activation = as_activation(act)
    symbolic = activation.expression.subs(activation.expression.free_symbols.pop(), sp.Rational(z))
    assert activation(torch.tensor(z, dtype=torch.float64)).item() == pytest.approx(float(symbolic.n(30)), abs=1e-12)


def in_place(z):
    z.mul_(z.tanh())
    return z


@pytest.mark.parametrize(
    ("act", "right"),
    [
        (nn.Softplus(beta=3), (1, sp.Rational(1, 2))),
        (nn.Sequential(nn.Tanh(), nn.Tanhshrink()), (3, sp.Rational(1, 3))),
        (lambda z: 0.1 * z**2 * torch.tanh(z), (3, sp.Rational(1, 10))),
        (in_place, (2, 1)),
        (sp.Symbol("t") * sp.sin(sp.Symbol("t")), (2, 1)),
        (torch.sin, (1, 1)),
        (lambda z: torch.sin(z + math.pi / 2), (2, -sp.S.Half)),
        (lambda z: torch.sin(2 * np.pi * z), (1, 2 * sp.pi)),
        (lambda z: z ** np.int64(3) * np.float64(0.123456789), (3, sp.Rational("0.123456789"))),
        (nn.PReLU(init=0.3), (1, 1)),
        (lambda z: z * torch.tensor(0.3), (1, sp.Rational(3, 10))),
        ("gelu - tanh", (1, -sp.S.Half)),
    ],
)
def test_objects_keep_their_parameters(act, right):
    assert leading_term(act).right == right


@pytest.mark.parametrize(
    ("act", "message"),
    [
        ("a x", "`a`"),
        ("frobnicate(x)", "frobnicate"),
        (sp.Symbol("alpha") * sp.Symbol("x"), "alpha"),
        ("9**9**9", "limited"),
        ("(" * 100 + "x" + ")" * 100, "nests"),
        ("x+" * 2000, "limit"),
        ("tanh(x", r"\)"),
        (nn.Softmax(dim=0), "elementwise"),
        ("(e^2x - 1)/(e^2x + 1)", "ambiguous"),
        ("sin pi*x", "brackets"),
        (3j, "must be a name"),
    ],
)
def test_errors_name_the_cause(act, message):
    with pytest.raises(ActivationError, match=message):
        leading_term(act)


def test_a_formula_is_not_executed(tmp_path):
    with pytest.raises(ActivationError):
        leading_term(f"open('{tmp_path / 'made'}', 'w')")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "act",
    [
        lambda z: nn.functional.softplus(z) - torch.log(torch.tensor(2.0)).item(),
        lambda z: nn.functional.softplus(z) - torch.log(torch.tensor(2.0)),
        lambda z: torch.tanh(z + 1) - math.tanh(1),
        lambda z: torch.cos(z - math.pi / 2),
        sp.tanh(sp.Symbol("x") + 1) - math.tanh(1),
    ],
)
def test_a_rounded_constant_leaves_no_offset(act):
    assert (leading_term(act).value, leading_term(act).multiplicity) == (0, 1)


@pytest.mark.parametrize(
    "act", ["x", "x^2", "tanh", "x^2 tanh(x)", "tanhshrink", "x + sin(pi x)^2/3", "cos(x^2)", "gelu"]
)
def test_the_written_out_slope_is_autograds(act):
    activation, z = as_activation(act), GRID.clone().requires_grad_()
    expected = activation(z).detach(), *torch.autograd.grad(activation(z).sum(), z)
    torch.testing.assert_close(with_slope(activation, GRID), expected, rtol=1e-12, atol=1e-14)
