"""One object per activation, however it was given."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import sympy as sp

from condensation.core import ActivationError
from condensation.multiplicity._functions import X, cancelled, exact
from condensation.multiplicity._parse import parse

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Activation:
    """An exact expression in one real variable. Calling it on a tensor evaluates that same expression.

    >>> as_activation("x tanh(x)").expression
    x*tanh(x)
    """

    name: str
    expression: sp.Expr

    def __call__(self, z: Tensor) -> Tensor:
        return _compiled(self.expression)(z)


def with_slope(act: Activation, z: Tensor) -> tuple[Tensor, Tensor]:
    """Return σ(z) and σ′(z), for training that writes out the chain rule."""
    return _compiled_with_slope(act.expression)(z)


ActivationLike: TypeAlias = str | sp.Expr | Activation | Callable[..., Any]


def as_activation(act: ActivationLike) -> Activation:
    """Accept a name, a formula, a SymPy expression, a ``torch.nn`` module or a function on tensors.

    >>> as_activation("Swish").expression
    x/(1 + exp(-x))
    """
    if isinstance(act, Activation):
        return act
    if isinstance(act, str):
        return Activation(act.strip(), _parsed(act))
    if isinstance(act, sp.FunctionClass | sp.Lambda):
        act = act(X)
    if isinstance(act, sp.Expr):
        return Activation(str(act), _adopt(act))
    if type(act).__name__ == "ufunc" or getattr(act, "__module__", "") == "math":
        return as_activation(act.__name__)
    if not callable(act):
        raise ActivationError(
            "`act` must be a name, a formula, a SymPy expression, a torch.nn module or a function on "
            f"tensors, not {type(act).__name__}."
        )
    from condensation.multiplicity.tracing import trace

    return Activation(*trace(act))


_parsed = functools.lru_cache(maxsize=256)(parse)


@functools.lru_cache(maxsize=256)
def _compiled(expression: sp.Expr) -> Callable[[Tensor], Tensor]:
    from condensation.multiplicity._compile import compile_to_torch

    return compile_to_torch(expression)


@functools.lru_cache(maxsize=256)
def _compiled_with_slope(expression: sp.Expr) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    from condensation.multiplicity._compile import compile_with_slope

    return compile_with_slope(expression)


def _adopt(expr: sp.Expr) -> sp.Expr:
    """Rename the expression's one symbol to the real ``X``, and read its decimals as rationals."""
    names = sorted({str(symbol) for symbol in expr.free_symbols})
    if len(names) > 1:
        variable = next((name for name in ("x", "z") if name in names), names[-1])
        free = ", ".join(f"`{name}`" for name in names if name != variable)
        raise ActivationError(f"{expr} has the free parameter {free}. Give it a value with `.subs`.")
    expr = without_floats(expr.xreplace(dict.fromkeys(expr.free_symbols, X)))
    for function in (sp.sec, sp.csc, sp.cot, sp.sinc):
        expr = expr.rewrite(function, "sincos" if function is not sp.sinc else sp.sin)
    for function in (sp.sech, sp.csch, sp.coth):
        expr = expr.rewrite(function, sp.exp)
    return expr


def without_floats(expr: sp.Expr) -> sp.Expr:
    """Put in the place of each float the exact number that it stands for."""
    floats = expr.atoms(sp.Float)
    return cancelled(expr.xreplace({number: exact(number) for number in floats})) if floats else expr
