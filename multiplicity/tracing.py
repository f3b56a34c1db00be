"""Find the exact expression of a torch module or a function on tensors, by watching it run.

It imports torch, so the package's ``__init__`` does not load it.
"""

import copy
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy as sp
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from condensation.core import ActivationError, rewound
from condensation.multiplicity._compile import compile_to_torch
from condensation.multiplicity._functions import X, apply, cancelled, canonical, exact, parameters, power

_UNCHANGED = {"clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16", "positive"}
_LOGIC = {"gt": sp.Gt, "ge": sp.Ge, "lt": sp.Lt, "le": sp.Le, "eq": sp.Eq, "ne": sp.Ne}
_LOGIC |= {"and": sp.And, "or": sp.Or, "invert": sp.Not, "not": sp.Not}
_ARITHMETIC: dict[str, Any] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b: b - a,
    "rdiv": lambda a, b: b / a,
    "rpow": lambda a, b: power(b, a),
    "clamp_min": lambda a, min: sp.Max(a, min),
    "clamp_max": lambda a, max: sp.Min(a, max),
}
_ARITHMETIC |= dict.fromkeys(("mul", "multiply"), operator.mul)
_ARITHMETIC |= dict.fromkeys(("div", "divide", "true_divide", "truediv"), operator.truediv)
_ARITHMETIC |= dict.fromkeys(("neg", "negative"), operator.neg)


def _number(value: Any) -> Any:
    """Let a mask count as 0 or 1."""
    is_mask = isinstance(value, sp.Basic) and not isinstance(value, sp.Expr)
    return sp.Piecewise((1, value), (0, True)) if is_mask else value


def constant_of(value: Any) -> Any:
    """Make a Python number or a tensor that holds one value exact, and pass anything else through."""
    if isinstance(value, Tensor):
        flat = value.detach().flatten()
        if len(flat) == 0 or not (flat == flat[0]).all():
            raise ActivationError("it differs from neuron to neuron")
        single = flat[0].cpu()
        value = single.item()
        if single.dtype == torch.float32 and (typed := float(f"{value:.6g}")) == single:
            value = typed  # a short decimal that gives this float32 is what was typed
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool | sp.Basic)
    return exact(value) if is_number else value


def call_expression(func: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> sp.Basic:
    """Return the expression of one torch call whose arguments are already symbolic."""
    name = getattr(func, "__name__", "").strip("_").removeprefix("special_").removeprefix("logical_")
    keywords = {key: value for key, value in keywords.items() if key != "inplace"}
    if "input" in keywords:
        args = [keywords.pop("input"), *args]
    args = [*args, *(keywords.pop(key) for key in ("other", "exponent") if key in keywords)]
    if name in _UNCHANGED:
        return _number(args[0])
    if name in _LOGIC:
        return _LOGIC[name](*args)
    if name == "where":
        first, second, other = args
        return apply(name, *((second, first) if isinstance(first, sp.Expr) else (first, second)), other)
    if name == "masked_fill":
        return apply("where", args[1], args[2], args[0])
    args = [_number(arg) for arg in args]
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*args, **keywords)
    key = canonical(name)
    if key is None or name == "linear" or (key in ("max", "min") and len(args) != 2):
        raise ActivationError(f"`{name}` is not an elementwise function that is known here")
    return apply(key, *(args[: 1 + len(parameters(key))] if parameters(key) else args), **keywords)


class _Tracer(TorchFunctionMode):
    """Keep, for each tensor computed from the input, its expression or the reason why it has none."""

    def __init__(self, z: Tensor) -> None:
        super().__init__()
        self.seen: dict[int, tuple[Tensor, sp.Basic | Exception]] = {id(z): (z, X)}

    def expression(self, value: Any) -> Any:
        if id(value) not in self.seen:
            return constant_of(value)
        found = self.seen[id(value)][1]
        if isinstance(found, Exception):
            raise found
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        follows = any(id(value) in self.seen for value in (*args, *kwargs.values()))
        if follows and isinstance(output, Tensor) and not func.__name__.endswith("_like"):
            try:
                keywords = {key: self.expression(value) for key, value in kwargs.items()}
                self.seen[id(output)] = output, call_expression(func, [*map(self.expression, args)], keywords)
            except (ValueError, TypeError) as error:
                self.seen[id(output)] = output, error
        return output


def trace(act: Callable[..., Any]) -> tuple[str, sp.Expr]:
    """Return a name and the expression, after checking it against the callable on a grid."""
    sizes = torch.logspace(-3, 1.3, 150, dtype=torch.float64, device="cpu")
    grid = torch.cat([-sizes, sizes])[:, None]
    name = getattr(act, "__name__", None) or " ".join(repr(act).split())
    try:
        with torch.no_grad(), torch.device("cpu"), rewound([(torch.get_rng_state, torch.set_rng_state)]):
            function = act() if isinstance(act, type) else act
            if isinstance(function, torch.nn.Module):
                function = copy.deepcopy(function).cpu().eval()
                grid = grid.to(next(function.parameters(), grid).dtype)
                grid = grid.expand(-1, max([1, *(p.numel() for p in function.parameters())]))
            z = grid.clone()
            with _Tracer(z) as tracer:
                output = function(z)
            if not isinstance(output, Tensor) or output.shape != grid.shape:
                raise ActivationError("it does not return a tensor of its argument's shape")
            expression = cancelled(_number(tracer.expression(output)))
            traced = compile_to_torch(expression)(grid.double())
            tolerance = max(1e-6, 50 * torch.finfo(output.dtype).eps) if output.is_floating_point() else 0
            if not torch.allclose(traced, output.double(), rtol=tolerance, atol=tolerance, equal_nan=True):
                raise ActivationError("its values are not those of the calls that it makes")
    except Exception as error:  # the user's own code ran, and may raise anything
        raise ActivationError(
            f"Cannot turn {name} into a formula: {str(error).rstrip('.')}. Give the formula as text, such as "
            "'x^2 tanh(x)', or use elementwise torch functions without in-place indexing."
        ) from error
    return (str(expression) if name == "<lambda>" else name), expression
