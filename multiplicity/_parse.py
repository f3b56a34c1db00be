"""Read a formula as people type it. Only allow-listed names are known, and nothing is executed."""

import difflib
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import sympy as sp
from sympy.logic.boolalg import Boolean

from condensation.core import ActivationError, DataError
from condensation.multiplicity._functions import FUNCTIONS, X, apply, canonical, parameters, power, within_range

MOST_LENGTH = 2000
MOST_NESTING = 30

_VARIABLES = ("x", "z")
_INPUT_OR_LETTER = re.compile(r"x(?:0|[1-9][0-9]{0,5})|(?![xzeXZE])[^\W\d_]")
_CONSTANTS = {"pi": sp.pi, "e": sp.E, "true": sp.true, "false": sp.false}
_RELATIONS = {"<": sp.Lt, "<=": sp.Le, ">": sp.Gt, ">=": sp.Ge, "==": sp.Eq, "!=": sp.Ne}
_NOT_ELEMENTWISE = ("softmax", "softmin", "logsoftmax", "softmax2d", "glu", "multiheadattention")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SIGNS = str.maketrans(
    {**dict.fromkeys("·⋅×∗", "*"), **dict.fromkeys("−–", "-"), "÷": "/", "≥": ">=", "≤": "<="}
    | {"π": " pi ", "√": " sqrt ", "{": "(", "}": ")", "[": "(", "]": ")", "\\": " ", "$": " "}
)
_PREFIX = re.compile(r"\b(?:(?:torch|nn|functional|special|F|np|numpy|math|sympy|sp)\.)+")
_HEAD = re.compile(r"^\s*(?:lambda\s+[xz]\s*:|(?:\w+\s*\(\s*[xz]\s*\)|y)\s*=(?!=))")
_TOKEN = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[^\W\d]\w*|'\w*'|\"\w*\"|[<>=!]=|\S")


def parse(text: str, symbols: Mapping[str, sp.Symbol] | None = None) -> sp.Expr:
    """Turn a name or a formula into an exact expression in ``X``, and in the given free parameters.

    >>> parse("x² tanh x + 0.1|x|")
    x**2*tanh(x) + Abs(x)/10
    """
    _check_length(text)
    if key := canonical(_PREFIX.sub("", text.strip())):
        return apply(key, X)
    return _Parser(text, symbols or {}).formula()


def parse_target(text: str) -> sp.Expr:
    """Read a formula in x1, x2, …, or in x alone, which is x1. Any other single letter is a free parameter.

    >>> parse_target("x1x2 + a sin(x3)")
    a*sin(x3) + x1*x2
    """
    try:
        _check_length(text)
        spaced = re.sub(r"\b(x\d+)+\b", lambda match: match[0].replace("x", " x"), text)
        names = {name for name in _tokens(spaced) if _INPUT_OR_LETTER.fullmatch(name)}
        symbols = {name: sp.Symbol(name, real=True) for name in names}
        formula = _Parser(spaced.strip(), symbols, "target").formula()
    except ActivationError as error:
        raise DataError(str(error).replace("The activation", "The target")) from None
    if formula.has(X) and any(name[1:] for name in names):
        raise DataError(f"The target {text[:80]!r} mixes x or z with numbered inputs. Write x1, x2, … throughout.")
    return formula.xreplace({X: sp.Symbol("x1", real=True)})


def _check_length(text: str) -> None:
    if len(text) > MOST_LENGTH:
        raise ActivationError(f"The formula has {len(text)} characters; the limit is {MOST_LENGTH}.")


def _tokens(text: str) -> list[str]:
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda m: f"^{m[0].translate(_SUPERSCRIPTS)} ", text)
    text = _PREFIX.sub("", _HEAD.sub("", text)).replace("\\cdot", "*").replace("**", "^")
    tokens = []
    for token in _TOKEN.findall(text.translate(_SIGNS)):
        # "xtanh(x)" is a product.
        joined = token[0] in _VARIABLES and (canonical(token[1:]) or token[1:] == "e")
        tokens += [token[0], token[1:]] if joined else [token]
    return tokens


def _is_number(token: str) -> bool:
    return bool(re.match(r"\.?[0-9]", token))


class _Parser:
    """Recursive descent, from the loosest binding (comparisons) to the tightest (atoms)."""

    def __init__(self, text: str, symbols: Mapping[str, sp.Symbol], kind: str = "activation") -> None:
        self.text = text
        self.symbols = symbols
        self.kind = kind
        self.tokens = _tokens(text)
        self.at = 0
        self.depth = 0
        self.in_bars = False
        self.variable: str | None = None

    def fail(self, problem: str) -> NoReturn:
        shown = self.text if len(self.text) <= 80 else self.text[:77] + "..."
        raise ActivationError(f"Cannot read the {self.kind} {shown!r}: {problem}.")

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead] if self.at + ahead < len(self.tokens) else ""

    def take(self, *wanted: str) -> str:
        """Consume the next token if it is one of those wanted, or any token if none is named."""
        token = self.peek()
        if wanted and token not in wanted:
            return ""
        self.at += 1
        return token

    def unexpected(self, token: str, wanted: str) -> NoReturn:
        self.fail(f"expected {wanted}, found {repr(token) if token else 'the end'}. Try 'tanh' or 'x^2 tanh(x)'")

    def expect(self, wanted: str) -> None:
        if not self.take(wanted):
            self.unexpected(self.peek(), repr(wanted))

    def formula(self) -> sp.Expr:
        try:
            expr = self.number(self.condition())
        except ActivationError:
            raise
        except (TypeError, ValueError, AttributeError, NotImplementedError) as error:  # SymPy refusing to compare
            self.fail(f"{error}. Check its conditions")
        if self.peek():
            self.unexpected(self.peek(), "an operator")
        return expr

    def number(self, value: Any) -> sp.Expr:
        """Let a condition count as 0 or 1, as in ``x*(x > 0)``."""
        if isinstance(value, sp.Expr):
            return value
        if not isinstance(value, Boolean):
            self.fail("a pair such as (x, x > 0) belongs inside Piecewise(...)")
        return sp.Piecewise((1, value), (0, True))

    def condition(self) -> Any:
        left = self.sum()
        clauses = []
        while relation := self.take(*_RELATIONS):
            right = self.sum()
            if any(self.number(side).has(sp.Piecewise) for side in (left, right)):  # SymPy may never finish that
                self.fail("a comparison cannot hold another one, or a piecewise function. Compare x itself")
            clauses.append(_RELATIONS[relation](left, right))
            left = right
        left = sp.And(*clauses) if clauses else left
        if self.take("&"):
            return sp.And(left, self.nested(self.condition))
        if not self.in_bars and self.take("|"):
            return sp.Or(left, self.nested(self.condition))
        return left

    def sum(self) -> Any:
        total = self.product()
        while sign := self.take("+", "-"):
            combine = operator.add if sign == "+" else operator.sub
            total = combine(self.number(total), self.number(self.product()))
        return total

    def product(self) -> Any:
        value = self.signed()
        while (sign := self.take("*", "/")) or self.starts_factor(value):
            factor = self.number(self.signed())
            value = within_range(self.number(value) * (1 / factor if sign == "/" else factor))
        return value

    def starts_factor(self, before: Any) -> bool:
        token = self.peek()
        if token == "|":
            return not self.in_bars and isinstance(before, sp.Expr)
        return token == "(" or token.isidentifier()

    def nested(self, rule: Callable[[], Any]) -> Any:
        self.depth += 1
        if self.depth > MOST_NESTING:
            self.fail(f"it nests deeper than {MOST_NESTING} levels. Simplify it")
        value = rule()
        self.depth -= 1
        return value

    def signed(self) -> Any:
        if sign := self.take("+", "-"):
            return self.number(self.nested(self.signed)) * (-1 if sign == "-" else 1)
        base = self.nested(self.atom)
        if not self.take("^"):
            return base
        bare, exponent = self.peek() != "(", self.exponent()
        if base == sp.E and bare and exponent.is_number and self.peek().lower() in (*_VARIABLES, "pi"):
            self.fail(f"e^{exponent}{self.peek()} is ambiguous. Write e^({exponent}x) or e^({exponent})*x")
        return power(self.number(base), exponent)

    def exponent(self) -> sp.Expr:
        return self.number(self.nested(self.signed))

    def enclosed(self, rule: Callable[[], Any], closing: str) -> Any:
        outer, self.in_bars = self.in_bars, closing == "|"
        value = rule()
        self.expect(closing)
        self.in_bars = outer
        return value

    def atom(self) -> Any:
        token = self.take()
        if token == "(":
            items, keywords = self.enclosed(self.arguments, ")")
            if keywords or not items:
                self.unexpected(")", "a value")
            return items[0] if len(items) == 1 else tuple(items)
        if token == "|":
            return sp.Abs(self.number(self.enclosed(self.sum, "|")))
        if _is_number(token):
            if len(token.lower().partition("e")[2].lstrip("+-0")) > 3:
                self.fail(f"{token} is outside 1e-300 to 1e300. Rescale it")
            return within_range(sp.Rational(token))
        if not token.isidentifier():
            self.unexpected(token, "a number, x or a function")
        if token in self.symbols:
            return self.symbols[token]
        if token.lower() in _VARIABLES:
            if self.variable not in (None, token):
                self.fail(f"it uses both `{self.variable}` and `{token}`. Give one of them a value")
            self.variable = token
            return X
        if token.lower() in _CONSTANTS:
            return _CONSTANTS[token.lower()]
        return self.call(token)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        items, keywords = [], {}
        while self.peek() != ")":
            if self.peek(1) == "=":
                name, _ = self.take(), self.take()
                quoted = self.peek()[:1] in ("'", '"')
                keywords[name] = self.take()[1:-1] if quoted else self.condition()
            else:
                items.append(self.condition())
            if not self.take(","):
                break
        keywords.pop("inplace", None)
        return items, keywords

    def call(self, name: str) -> sp.Expr:
        if name.lower() == "piecewise":
            self.expect("(")
            branches = self.enclosed(self.arguments, ")")[0]
            if not branches or any(not isinstance(pair, tuple) or len(pair) != 2 for pair in branches):
                self.fail("write Piecewise((value, condition), ..., (value, True))")
            return sp.Piecewise(*((self.number(value), condition) for value, condition in branches))
        key = canonical(name) or self.unknown(name)
        first = self.at == 1
        exponent = self.exponent() if self.take("^") else sp.S.One
        if exponent == -1:
            self.fail(f"{name}^-1 is ambiguous. Write 1/{name}(x), or name the inverse, as in atan(x)")
        if self.take("("):
            items, keywords = self.enclosed(self.arguments, ")")
            # "LeakyReLU(0.2)" and "GELU()" name a module and its parameters.
            module = (
                first and not self.peek() and self.variable is None and parameters(key) and self.kind == "activation"
            )
            if module or not items:
                items.insert(0, X)
        else:
            items, keywords = [self.bare_argument()], {}
            if items[0].is_number and self.peek() in ("*", "/", "(") and key not in ("sqrt", "log"):
                self.fail(f"it is unclear how far the argument of `{name}` reaches. Put it in brackets")
        if any(isinstance(item, tuple) for item in items):
            self.fail(f"`{name}` takes no pairs")
        items = [item if (key, k) == ("where", 0) else self.number(item) for k, item in enumerate(items)]
        return power(apply(key, *items, **keywords), exponent)

    def bare_argument(self) -> sp.Expr:
        """Read the ``3x`` of ``sin 3x``. A function with nothing after it, as in ``relu^2``, takes x."""
        token = self.peek()
        if not (_is_number(token) or self.starts_factor(X)):
            return X
        value = self.number(self.signed())
        while self.peek().lower() in (*_VARIABLES, "pi") or self.peek() in self.symbols:
            value *= self.signed()
        return value

    def unknown(self, name: str) -> NoReturn:
        if name.lower().replace("_", "") in _NOT_ELEMENTWISE:
            self.fail(f"`{name}` mixes neurons, and the theory needs an elementwise activation such as tanh")
        close = difflib.get_close_matches(name.lower(), FUNCTIONS, n=1, cutoff=0.7)
        hint = f"Did you mean `{close[0]}`? " if close else ""
        variables = "The variable is x or z" if self.kind == "activation" else "The inputs are x1, x2, …"
        self.fail(f"`{name}` is unknown. {hint}{variables}, and a free parameter needs a value")
