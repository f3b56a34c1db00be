"""Turn an exact expression into the torch function that gets trained."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import sympy as sp
import torch
from torch import Tensor

from condensation.core import ActivationError
from condensation.multiplicity._functions import X
from condensation.multiplicity._nesting import Nested

_Node: TypeAlias = Callable[[Tensor], Any]

_FOLDS: dict[type, Callable[[Any, Any], Any]] = {
    sp.Add: operator.add,
    sp.Mul: operator.mul,
    sp.Pow: operator.pow,
    sp.And: operator.and_,
    sp.Or: operator.or_,
    sp.Lt: operator.lt,
    sp.Le: operator.le,
    sp.Gt: operator.gt,
    sp.Ge: operator.ge,
    sp.Eq: operator.eq,
    sp.Ne: operator.ne,
    sp.Max: lambda a, b: torch.maximum(a, b) if isinstance(a, Tensor) else b.clamp(min=a) if a else b.relu(),
    sp.Min: lambda a, b: torch.minimum(a, b) if isinstance(a, Tensor) else b.clamp(max=a),
}


def _tanh(z: Tensor) -> Tensor:
    """Use numpy's tanh where it can be. On one core torch's takes up to five times as long, a third of a whole step."""
    if z.is_cpu and z.ndim and z.dtype in (torch.float32, torch.float64):
        return torch.from_numpy(np.tanh(z.numpy(force=True)))
    return z.tanh()


_TAME: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {  # out of place, and in place
    sp.Add: (operator.add, operator.iadd),
    sp.Mul: (operator.mul, operator.imul),
    sp.Pow: (torch.pow, Tensor.pow_),
    sp.tanh: (_tanh, _tanh),
    sp.sin: (torch.sin, torch.sin_),
    sp.cos: (torch.cos, torch.cos_),
    sp.erf: (torch.erf, torch.erf_),
    sp.exp: (torch.exp, torch.exp_),  # only in the slope of erf, where its argument is never positive
}
_TORCH_NAMES = {"Abs": "abs", "ceiling": "ceil", "Not": "logical_not"}


def compile_to_torch(expression: sp.Expr) -> Callable[[Tensor], Tensor]:
    """Return a differentiable elementwise function that keeps its argument's dtype and device."""
    node = _as_tensor(_node(expression))
    if not node(torch.zeros(1, dtype=torch.float64, device="cpu")).isnan():
        return node
    # A hole at 0, as in sin(x)/x, takes the value just beside it.
    return lambda z: node(torch.where(z == 0, torch.finfo(z.dtype).eps ** 2, z))


def compile_with_slope(expression: sp.Expr) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Return a function that gives σ and σ′, outside any graph.

    Autograd costs as much as σ itself, so σ′ is written out where no term can overflow or has a kink.
    """
    slope = expression.diff(X) if all(map(_is_tame, sp.preorder_traversal(expression))) else sp.S.Zero
    if slope.has(X):
        return _straight_line(expression, slope)
    function = compile_to_torch(expression)

    def by_autograd(z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            value = function(z := z.detach().requires_grad_())
        return value.detach(), torch.autograd.grad(value, z, z.new_ones(()).expand_as(z))[0]

    return by_autograd


def _is_tame(part: sp.Basic) -> bool:
    if part == X or (isinstance(part, sp.Expr) and part.is_number):
        return True
    if part.is_Pow:
        return bool(part.exp.is_Integer and part.exp > 0)
    return type(part) in _TAME and not isinstance(part, sp.exp)


def _straight_line(value: sp.Expr, slope: sp.Expr) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Compute each subexpression of the two once, and in the place of one that is no longer needed."""
    parts = [*dict.fromkeys([X, *sp.postorder_traversal(value), *sp.postorder_traversal(slope)])]
    constants = [None if part.has(X) else float(part) for part in parts]
    last_use = {arg: part for part in parts for arg in part.args if arg.has(X) and arg not in (X, value, slope)}
    steps = []
    for k, part in enumerate(parts):
        if part.args and constants[k] is None:
            args = sorted(part.args, key=lambda arg: (last_use.get(arg) != part, not arg.has(X)))
            fresh, in_place = _TAME[type(part)]
            first = in_place if last_use.get(args[0]) == part else fresh
            steps.append((k, first, in_place, [*map(parts.index, args)]))
    results = parts.index(value), parts.index(slope)

    def evaluate(z: Tensor) -> tuple[Tensor, Tensor]:
        known: list[Any] = [z, *constants[1:]]
        for k, first, in_place, args in steps:
            values = [known[j] for j in args]
            known[k] = functools.reduce(in_place, values[2:], first(*values[:2]))
        return known[results[0]], known[results[1]]

    return evaluate


def _as_tensor(node: _Node) -> Callable[[Tensor], Tensor]:
    def evaluate(z: Tensor) -> Tensor:
        value = node(z)
        return value if isinstance(value, Tensor) else z * 0 + value

    return evaluate


def _logistic_argument(expr: sp.Expr) -> sp.Expr | None:
    """Return u if the expression is 1 + exp(u)."""
    one, rest = expr.as_coeff_Add()
    return rest.args[0] if one == 1 and isinstance(rest, sp.exp) else None


def _node(expr: sp.Basic) -> _Node:
    if expr == X:
        return lambda z: z
    if not expr.has(X):
        constant = float(expr)
        return lambda z: constant
    if isinstance(expr, Nested):
        outer, inner = expr.args
        return _unary(_node(outer(X)), inner)
    if isinstance(expr, sp.Piecewise):
        return _piecewise(expr)
    if isinstance(expr, sp.Heaviside):
        return _piecewise(sp.Piecewise((0, expr.args[0] < 0), (1, expr.args[0] > 0), (expr.args[1], True)))
    if isinstance(expr, sp.ITE):
        return _node(expr.to_nnf())
    # Written out, the sigmoid and the softplus overflow; torch's own kernels do not.
    if expr.is_Pow and expr.exp == -1 and (u := _logistic_argument(expr.base)) is not None:
        return _unary(torch.sigmoid, -u)
    if isinstance(expr, sp.log) and (u := _logistic_argument(expr.args[0])) is not None:
        return _unary(functools.partial(torch.nn.functional.softplus, threshold=40), u)
    if type(expr) in _FOLDS:
        fold, parts = _FOLDS[type(expr)], [_node(arg) for arg in sorted(expr.args, key=_rank(expr))]
        return lambda z: functools.reduce(fold, [part(z) for part in parts])
    name = type(expr).__name__
    function = getattr(torch, _TORCH_NAMES.get(name, name), None)
    if function is None or len(expr.args) != 1:
        raise ActivationError(f"`{name}` has no torch form. Write it with elementary functions.")
    return _unary(function, expr.args[0])


def _rank(expr: sp.Basic) -> Callable[[sp.Basic], bool]:
    """Order the constants of Max and Min first, and leave other arguments as they are."""
    return lambda arg: isinstance(expr, sp.Max | sp.Min) and arg.has(X)


def _unary(function: Callable[[Tensor], Tensor], argument: sp.Basic) -> _Node:
    inner = _node(argument)
    return lambda z: function(inner(z))


def _piecewise(expr: sp.Piecewise) -> _Node:
    branches = [(_as_tensor(_node(value)), None if test == sp.true else _node(test)) for value, test in expr.args]

    def evaluate(z: Tensor) -> Tensor:
        result, free = torch.full_like(z, torch.nan), torch.ones_like(z, dtype=torch.bool)
        for value, test in branches:
            chosen = free if test is None else free & test(z)
            # Detaching keeps an overflow in a branch that is not taken out of the gradient.
            result = torch.where(chosen, value(torch.where(chosen, z, z.detach())), result)
            free = free & ~chosen
        return result

    return evaluate
