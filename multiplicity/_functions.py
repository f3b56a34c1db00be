"""The allow-list: every function that a formula or a traced torch call may use, as exact SymPy.

Parameter names and defaults are those of ``torch.nn.functional``.
"""

import inspect
import math
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy as sp

from condensation.core import ActivationError
from condensation.multiplicity._nesting import ARGUMENT, Nested, has_more_parts
from condensation.multiplicity._series import DIGITS

X = sp.Symbol("x", real=True)
MOST_EXPONENT = 1000

_MOST_PARTS = 100  # of an argument that is copied into a function which names it more than once
_HALF = sp.Rational(1, 2)
_SINGLE = 2.0**-23  # the rounding of float32
_FAMILIAR = (sp.log(2), sp.pi, sp.E, sp.sqrt(2), sp.sqrt(2 / sp.pi), sp.sqrt(2 * sp.pi), sp.sqrt(sp.pi))


def exact(number: float) -> sp.Expr:
    """Return the number that a float stands for: 0.1 is 1/10, 1/3 is a third, ``math.pi / 2`` is π/2."""
    if not math.isfinite(number := float(number)):
        raise ActivationError(f"The activation holds the constant {number}. Use finite numbers.")
    fraction = Fraction(number).limit_denominator(10_000)
    if float(fraction) == number:
        return sp.Rational(fraction)
    return _familiar(number) or sp.Rational(repr(number))


def _familiar(number: float) -> sp.Expr | None:
    """Recognise a simple multiple of a familiar constant, rounded to float64 or to float32."""
    if not 1e-3 < abs(number) < 1e3:
        return None
    single = struct.unpack("f", struct.pack("f", number))[0] == number
    for constant in (*_FAMILIAR, *(1 / one for one in _FAMILIAR)):
        ratio = Fraction(number / float(constant)).limit_denominator(6)
        if math.isclose(number, ratio * float(constant), rel_tol=_SINGLE if single else 4e-16):
            return sp.Rational(ratio) * constant
    return None


def at_zero(expr: sp.Expr) -> sp.Expr:
    """Return the value at 0, or NaN where SymPy refuses to compare an infinity on the way."""
    try:
        return expr.subs(X, 0)
    except (TypeError, ValueError):
        return sp.nan


def cancelled(expr: sp.Expr) -> sp.Expr:
    """Make a float exact where it was meant to cancel a value at 0, as in ``tanh(z + 1) - math.tanh(1)``."""

    def mend(total: sp.Expr) -> sp.Expr:
        constant, rest = total.as_coeff_Add()
        value = at_zero(rest)
        if not constant or value.is_Rational or not value.is_comparable:
            return total
        return rest - value if abs((value + constant).evalf(5)) <= _SINGLE * abs(constant) else total

    return expr.replace(lambda part: part.is_Add and part.has(X), mend)


def within_range(expr: sp.Expr) -> sp.Expr:
    """Refuse constants and exponents so large that exact arithmetic on them would never end."""
    factor, rest = expr.as_independent(X, as_Add=False)
    if factor != 0 and factor.is_number:
        size = abs(factor.evalf(5))
        if not size.is_finite or factor.is_extended_real is False:
            raise ActivationError(f"The activation holds {factor}, which is no real number. Check it.")
        if size > 1e300 or 0 < size < 1e-300:
            raise ActivationError("The activation holds a constant outside 1e-300 to 1e300. Rescale it.")
    for part in sp.Mul.make_args(rest):
        if part.is_Pow:
            _check_exponent(part.exp)
    return expr


def _check_exponent(exponent: sp.Expr) -> None:
    if exponent.is_number and abs(exponent) > MOST_EXPONENT:
        raise ActivationError(f"Exponents are limited to {MOST_EXPONENT}. Use a smaller one.")


def power(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    _check_exponent(exponent)
    factor = base.as_coeff_Mul()[0]
    if exponent.is_Rational and factor.is_Rational and exponent.q > 1 and max(abs(factor.p), factor.q) > 1e30:
        raise ActivationError("Roots are limited to constants of 30 digits. Round the constant.")
    return within_range(base**exponent)


def _where(condition: Any, chosen: sp.Expr, other: sp.Expr) -> sp.Expr:
    return sp.Piecewise((chosen, condition), (other, True))


def _sigmoid(x: sp.Expr) -> sp.Expr:
    return 1 / (1 + sp.exp(-x))


def _softplus(x: sp.Expr, beta: Any = 1, threshold: Any = 20) -> sp.Expr:
    smooth = sp.log(1 + sp.exp(beta * x)) / beta
    # From torch's default threshold on, the two branches agree to 2e-9.
    return smooth if threshold >= 20 else _where(beta * x > threshold, x, smooth)


def _gelu(x: sp.Expr, approximate: str = "none") -> sp.Expr:
    if approximate == "tanh":
        return x * (1 + sp.tanh(sp.sqrt(2 / sp.pi) * (x + sp.Rational("0.044715") * x**3))) / 2
    if approximate != "none":
        raise ActivationError(f"gelu's `approximate` is 'none' or 'tanh', not {approximate!r}.")
    return x * (1 + sp.erf(x / sp.sqrt(2))) / 2


def _elu(x: sp.Expr, alpha: Any = 1) -> sp.Expr:
    return _where(x > 0, x, alpha * (sp.exp(x) - 1))


def _leaky_relu(x: sp.Expr, negative_slope: Any = _HALF / 50) -> sp.Expr:
    return _where(x > 0, x, negative_slope * x)


def _clamp(x: sp.Expr, min: Any = None, max: Any = None) -> sp.Expr:
    x = x if min is None else sp.Max(x, min)
    return x if max is None else sp.Min(x, max)


def _log(x: sp.Expr, base: Any = sp.E) -> sp.Expr:
    return sp.log(x) / sp.log(base)


_SELU_ALPHA = sp.Rational("1.6732632423543772848170429916717")
_SELU_SCALE = sp.Rational("1.0507009873554804934193349852946")
_ELEMENTARY = "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh exp erf erfc sign floor"

FUNCTIONS: dict[str, Callable[..., sp.Expr]] = {
    **{name: getattr(sp, name) for name in _ELEMENTARY.split()},
    "abs": sp.Abs,
    "ceil": sp.ceiling,
    "max": sp.Max,
    "min": sp.Min,
    "log": _log,
    "pow": power,
    "where": _where,
    "clamp": _clamp,
    "sec": lambda x: 1 / sp.cos(x),
    "sech": lambda x: 1 / sp.cosh(x),
    "log1p": lambda x: sp.log(1 + x),
    "log2": lambda x: _log(x, 2),
    "log10": lambda x: _log(x, 10),
    "expm1": lambda x: sp.exp(x) - 1,
    "logaddexp": lambda x, other: sp.log(sp.exp(x) + sp.exp(other)),
    "sqrt": lambda x: power(x, _HALF),
    "rsqrt": lambda x: power(x, -_HALF),
    "cbrt": lambda x: sp.sign(x) * power(sp.Abs(x), sp.Rational(1, 3)),
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "sinc": lambda x: sp.sin(sp.pi * x) / (sp.pi * x),
    "heaviside": lambda x, values=_HALF: sp.Heaviside(x, values),
    "identity": lambda x: x,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "gelu": _gelu,
    "elu": _elu,
    "leakyrelu": _leaky_relu,
    "relu": lambda x: sp.Max(0, x),
    "relu6": lambda x: _clamp(x, 0, 6),
    "prelu": lambda x, weight=_HALF / 2: _leaky_relu(x, weight),
    # RReLU is random in training; this is its mean, which torch uses in eval mode.
    "rrelu": lambda x, lower=_HALF / 4, upper=sp.S.One / 3, training=False: _leaky_relu(x, (lower + upper) / 2),
    "celu": lambda x, alpha=1: _where(x > 0, x, alpha * (sp.exp(x / alpha) - 1)),
    "selu": lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * sp.tanh(_softplus(x)),
    "logsigmoid": lambda x: -_softplus(-x),
    "softsign": lambda x: x / (1 + sp.Abs(x)),
    "tanhshrink": lambda x: x - sp.tanh(x),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp(x / 6 + _HALF, 0, 1),
    "hardswish": lambda x: x * _clamp(x / 6 + _HALF, 0, 1),
    "hardshrink": lambda x, lambd=_HALF: _where(sp.Abs(x) > lambd, x, 0),
    "softshrink": lambda x, lambd=_HALF: x - _clamp(x, -lambd, lambd),
    "threshold": lambda x, threshold, value: _where(x > threshold, x, value),
    "gelutanh": lambda x: _gelu(x, "tanh"),
    "quickgelu": lambda x: x * _sigmoid(sp.Rational("1.702") * x),
    "relu2": lambda x: sp.Max(0, x) ** 2,
    "gaussian": lambda x: sp.exp(-(x**2)),
}

_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "swish": "silu",
    "hardsilu": "hardswish",
    "logistic": "sigmoid",
    "expit": "sigmoid",
    "linear": "identity",
    "lrelu": "leakyrelu",
    "gelunew": "gelutanh",
    "squaredrelu": "relu2",
    "relusquared": "relu2",
    "sine": "sin",
    "cosine": "cos",
    "ln": "log",
    "absolute": "abs",
    "sgn": "sign",
    "step": "heaviside",
    "ceiling": "ceil",
    "maximum": "max",
    "minimum": "min",
    "clip": "clamp",
    "power": "pow",
}


def canonical(name: str) -> str | None:
    """Return the allow-list's key for a name in any case or spelling, or ``None``."""
    if " -" in name or "- " in name:  # "gelu - tanh" is a difference
        return None
    key = "".join(letter for letter in name.lower() if letter not in "_- ")
    key = _ALIASES.get(key, key)
    return key if key in FUNCTIONS else None


def parameters(key: str) -> list[str]:
    """Name the parameters that follow the argument of an allowed function."""
    function = FUNCTIONS[key]
    return list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else []


def apply(key: str, *args: Any, **keywords: Any) -> sp.Expr:
    """Call an allowed function."""
    try:
        if keywords.keys() - set(parameters(key)):
            raise TypeError
        return within_range(_call(FUNCTIONS[key], *args, **keywords))
    except ActivationError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        usage = ", ".join(["x", *parameters(key)])
        raise ActivationError(f"`{key}` cannot take these arguments. Write {key}({usage}).") from error


def _call(function: Callable[..., sp.Expr], argument: Any, *others: Any, **keywords: Any) -> sp.Expr:
    """Write a call out, unless that would make several copies of a large argument."""
    if isinstance(argument, sp.Expr) and has_more_parts(argument, _MOST_PARTS):
        if argument.is_number:
            return function(argument.evalf(DIGITS), *others, **keywords)
        body = function(ARGUMENT, *others, **keywords)
        if body.count(ARGUMENT) > 1 and not body.has(X):
            return Nested(sp.Lambda(ARGUMENT, body), argument)
    return function(argument, *others, **keywords)
