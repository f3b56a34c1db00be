"""Activations with free parameters, against the expansion at given values."""

import itertools

import pytest
import sympy as sp
from hypothesis import find
from hypothesis.errors import InvalidArgument

import condensation as c
from condensation import strategies

A, B, X = sp.symbols("a b x")
VALUES = (-1, 0, sp.Rational(1, 2), 1, 2)


@pytest.mark.parametrize(
    "act",
    [
        "x - a*tanh(x)",
        "x + sin(a*x)^2 - b*x",
        "a*x + b*x^2 + x^3",
        "a*b*x + x^2",
        "(a*b - 1)*x + (a - 1)*x^2 + x^4",
        "leaky_relu(x, a)",
        "elu(x, alpha=a)",
        "tanh(x + a)",
        "gelu(x) - a*x - b*x^2",
        "(a^2 - 2)*x + (a^2 + 1)*x^3",
        "x*sigmoid(a*x) - x/2",
        "x^3/(a + x^2)",
        "sqrt(a^2 + x^2)",
    ],
)
def test_each_value_meets_one_case_and_that_is_right(act):
    names = [symbol for symbol in (A, B) if symbol in sp.sympify(act.replace("alpha=", "")).free_symbols]
    cases = c.leading_cases(act, parameters=names)
    for values in itertools.product(VALUES, repeat=len(names)):
        given = dict(zip(names, values, strict=True))
        (case,) = [one for one in cases if one.condition.subs(given) == sp.true]
        text = act.replace("alpha=", "")
        for symbol, value in given.items():
            text = sp.sympify(text).subs(symbol, value)
        term = c.leading_term(str(text))
        assert case.multiplicity == term.multiplicity
        assert term.multiplicity is None or sp.simplify(case.coefficient.subs(given) - term.coefficient) == 0


def test_the_cases_print_as_text_and_as_mathematics():
    general, special = cases = c.leading_cases(X - A * sp.tanh(X), parameters=[A])
    assert (general.condition, special.condition) == (sp.Ne(A, 1), sp.Eq(A, 1))
    assert r"\frac{x^{3}}{3} & \text{if } a = 1" in cases._repr_latex_()
    assert "not worked out" in str(c.leading_cases("sin(x + a)", parameters="a"))


def test_taylor_keeps_parameters():
    known = sp.series(sp.exp(A * X) * sp.cos(X + B), X, 0, 4).removeO()
    assert sp.expand(c.taylor("exp(a*x) cos(x + b)", 3, parameters=["a", "b"]) - known) == 0
    with pytest.raises(c.ActivationError, match="no derivative of order 1"):
        c.taylor("leaky_relu(x, a)", 2, parameters=["a"])


@pytest.mark.parametrize(
    ("act", "parameters", "words"),
    [
        ("x - aa*tanh(x)", ["a"], "`aa` is unknown"),
        ("tanh(x)", ["a"], "does not hold"),
        ("x*pi", ["pi"], "another name"),
        ("relu(x - a)", ["a"], "depends on a parameter"),
        ("sin(a*x)/x", ["a"], "plain derivatives"),
        ("(a + b + 1)^900 * x", ["a", "b"], "too large"),
        ("a*x", ["a; import os"], "must hold names"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(act, parameters, words):
    with pytest.raises(c.CondensationError, match=words):
        c.leading_cases(act, parameters=parameters)


def test_strategies_keep_to_their_bounds_and_refuse_others():
    longest = find(strategies.activations(min_multiplicity=6), lambda act: "(" in act)
    assert c.activation_multiplicity(longest) == 6
    assert find(strategies.datasets(min_rows=3, min_inputs=2, n_outputs=2), lambda _: True)[1].shape == (3, 2)
    for call in (lambda: strategies.activations(max_multiplicity=0), lambda: strategies.datasets(min_rows=1.5)):
        with pytest.raises(InvalidArgument):
            call()


def test_a_float_beside_a_parameter_is_read_as_it_is_without_one():
    act = A * X + sp.cos(X + 3.141592653589793 / 2) + X**2
    at_one = c.leading_term(act.subs(A, 1))
    assert [case.multiplicity for case in c.leading_cases(act, parameters=[A])] == [1, at_one.multiplicity] == [1, 2]
