"""An activation and its slope on numpy arrays, for theory that does not load torch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from condensation.core import Array
from condensation.multiplicity._functions import X
from condensation.multiplicity._leading import LeadingTerm, activation_of, leading_part

_LOST_DIGITS = 1e-10  # a rise below this would keep under six digits where terms of size 1 cancel


def rise_and_slope(term: LeadingTerm, z: Array) -> tuple[Array, Array]:
    """Return σ(z) − σ(0) and σ′(z). Where all of z is tiny, they are those of the leading term."""
    sides = [side for side in (term.left, term.right) if side is not None]
    order = float(min(side.order for side in sides))
    largest = np.abs(z).max()
    with np.errstate(all="ignore"):
        if np.abs(leading_part(term, np.array([-largest, largest]))).max() < _LOST_DIGITS:
            rise = leading_part(term, z)
            return rise, order * rise / np.where(z == 0, 1, z)
        value, slope = _compiled(activation_of(term).expression)(z)
    # A formula may have a hole at 0, as sin(x)/x does.
    return np.where(z == 0, 0, value - float(term.value)), np.where(z == 0, 0, slope)


@functools.lru_cache(maxsize=32)
def _compiled(expression: sp.Expr) -> Callable[[Array], Any]:
    # The slope of a step, as in sign or ceiling, is 0 wherever it has one.
    slope = expression.diff(X).replace(
        lambda part: isinstance(part, sp.DiracDelta | sp.Derivative), lambda _: sp.S.Zero
    )
    function: Callable[[Array], Any] = sp.lambdify(X, (expression, slope.doit()), ["scipy", "numpy"], cse=True)
    return function
