import itertools
import math

import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from condensation import ActivationError, SettingError, activation_multiplicity, as_activation, leading_term, taylor
from condensation.strategies import activations

SMOOTH = [  # activation, p, coefficient, σ(0)
    *[(name, 1, 1, 0) for name in ("elu", "tanh", "softsign", "hardtanh", "identity", "sin", "x + sin(x)^2")],
    *[(name, 1, 0.5, 0) for name in ("gelu", "Swish", "hardswish", "0.5*x*(1+tanh(sqrt(2/pi)*(x+0.044715*x^3)))")],
    *[(name, 2, 1, 0) for name in ("x*tanh(x)", "x tanh(x)", "z tanh z", "x²", "x**2.0", "sin^2(x)")],
    ("mish", 1, 0.6, 0),
    ("sigmoid", 1, 0.25, 0.5),
    ("e^x", 1, 1, 1),
    ("softplus", 1, 0.5, math.log(2)),
    ("max(x,0) + log(1+exp(-abs(x)))", 1, 0.5, math.log(2)),
    ("tanhshrink", 3, 1 / 3, 0),
    ("cos", 2, -0.5, 1),
    ("x^2*tanh(x)", 3, 1, 0),
    ("x^30*tanh(x)", 31, 1, 0),
    ("exp(-x^2)", 2, -1, 1),
    ("gelu(x) - x/2", 2, 1 / math.sqrt(2 * math.pi), 0),
    ("sin(x)/x", 2, -1 / 6, 1),
    ("tan(sin(x)) - sin(tan(x))", 7, 1 / 30, 0),
    ("tanh(x/49.0)*49 - x", 3, -1 / 7203, 0),
    ("1e-20*x + x^2", 1, 1e-20, 0),
    ("sin(x)^2 + cos(x)^2 - 1 + x^3", 3, 1, 0),
    ("x + exp(-1/x^2)", 1, 1, 0),
]
KINKS = [  # activation, left, right
    *[(name, None, (1, 1)) for name in ("relu", "ReLU6", "x*Heaviside(x)")],
    *[(name, (1, 0.01), (1, 1)) for name in ("leaky_relu", "Piecewise((x, x >= 0), (0.01*x, True))")],
    ("prelu", (1, 0.25), (1, 1)),
    ("rrelu", (1, 11 / 48), (1, 1)),
    ("selu", (1, 1.7580993408473768), (1, 1.0507009873554805)),
    ("relu(x)^2", None, (2, 1)),
    ("|x|", (1, -1), (1, 1)),
    ("abs(x)^3", (3, -1), (3, 1)),
    ("abs(x)^2.5", (2.5, 1), (2.5, 1)),
    ("min(x,0)", (1, 1), None),
    ("sqrt(1 - cos(x))", (1, -(0.5**0.5)), (1, 0.5**0.5)),
]
THROUGH_ZERO = st.one_of(st.tuples(activations(min_multiplicity=p, max_multiplicity=p), st.just(p)) for p in (1, 2, 3))


@pytest.mark.parametrize(("act", "p", "coefficient", "value"), SMOOTH)
def test_smooth(act, p, coefficient, value):
    term = leading_term(act)
    assert (term.kind, term.multiplicity) == ("smooth", p)
    assert (float(term.coefficient), float(term.value)) == pytest.approx((coefficient, value), rel=1e-13, abs=0)
    assert not term.coefficient.atoms(sp.Float)


@pytest.mark.parametrize(("act", "left", "right"), KINKS)
def test_kink(act, left, right):
    term = leading_term(act)
    assert (term.kind, term.multiplicity, term.coefficient) == ("kink", None, None)
    for found, expected in ((term.left, left), (term.right, right)):
        assert (found and tuple(map(float, found))) == pytest.approx(expected)
    with pytest.raises(ActivationError, match="kink"):
        activation_multiplicity(act)


@pytest.mark.parametrize("act", ["hardshrink", "0", "1", "sin(x)^2 + cos(x)^2 - 1", "exp(-1/x^2)", "relu(x - 1)"])
def test_flat(act):
    assert leading_term(act).kind == "flat"


@pytest.mark.parametrize("act", ["sqrt(x)", "x**2.5", "log(x)", "exp(-1/x)", "1/x"])
def test_undefined(act):
    with pytest.raises(ActivationError, match="left of 0"):
        leading_term(act)


@given(THROUGH_ZERO, THROUGH_ZERO)
def test_multiplicities_add_in_products_and_multiply_in_compositions(f, g):
    assert activation_multiplicity(f"({f[0]}) ({g[0]})") == f[1] + g[1]
    assert activation_multiplicity(f[0].replace("x", f"({g[0]})")) == f[1] * g[1]


@pytest.mark.parametrize("act", ["tanh", "sigmoid", "x^2 atan(x)", "exp(sin(x))", "gelu"])
def test_taylor_matches_derivatives(act):
    expression, x = as_activation(act).expression, sp.Symbol("x")
    expression = expression.subs(expression.free_symbols.pop(), x)
    expected = sum(expression.diff(x, k).subs(x, 0) * x**k / math.factorial(k) for k in range(6))
    assert sp.expand(taylor(act, 5) - expected) == 0


def test_taylor_stops_where_derivatives_do():
    assert taylor("elu", 1) == sp.Symbol("x")
    with pytest.raises(ActivationError, match="no derivative of order 2"):
        taylor("elu", 2)
    with pytest.raises(SettingError, match="0 to 100"):
        taylor("tanh", 10**6)


def test_formulas_that_fuzzing_found():
    with pytest.raises(ActivationError, match="constant"):
        leading_term("2^21^-2^21^--2^12^x")
    nested = leading_term("tanh(" * 8 + "x + 1" + ")" * 8)
    values = list(itertools.accumulate(range(8), lambda z, _: math.tanh(z), initial=1.0))
    assert float(nested.coefficient) == pytest.approx(math.prod(1 - z**2 for z in values[1:]))
    assert leading_term("exp(-1 < x < 1) x").coefficient == sp.E


TOKENS = [
    "x",
    "x",
    "(",
    ")",
    "+",
    "-",
    "*",
    "/",
    "^",
    "|",
    ",",
    "0",
    "2",
    ".5",
    "tanh(",
    "exp(",
    "log(",
    "relu(",
    "max(",
]


def test_any_text_gives_the_right_term_or_our_error():
    compared = set()
    tokens = st.lists(st.sampled_from(TOKENS), max_size=9).map("".join)
    formulas = st.recursive(
        st.sampled_from(["x", "2", ".5"]),
        lambda part: (
            st.builds("({}{}{})".format, part, st.sampled_from("+-*/"), part)
            | st.builds("{}({})".format, st.sampled_from(["tanh", "exp", "sin"]), part)
        ),
        max_leaves=4,
    )

    @settings(max_examples=500)
    @given(st.text(max_size=12) | tokens | formulas)
    def expand(text):
        try:
            term = leading_term(text)
        except ActivationError:
            return
        if term.kind == "smooth":
            expression, tiny = as_activation(text).expression, sp.Rational(1, 10**30)
            rise = expression.subs(dict.fromkeys(expression.free_symbols, tiny)) - term.value
            assert float((rise / tiny**term.multiplicity).evalf(30, maxn=2000)) == pytest.approx(
                float(term.coefficient)
            )
            compared.add(text)

    expand()
    assert len(compared) >= 20
