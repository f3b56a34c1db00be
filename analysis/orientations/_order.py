"""The Taylor order that decides the lines: the lowest that the data does not cancel.

On XOR, on a parity or on an even target, F vanishes at the activation's leading order. A higher one then takes over.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length, unit
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.orientations._scaling import landscape_of
from condensation.analysis.run import MOST_ORDER, Setup, driving_residual, is_one_sided
from condensation.core import Array, CondensationError, percent
from condensation.multiplicity import later_terms

MOST_FURTHER_ORDERS = 12  # past the multiplicity
_TRIALS = 16  # random directions
_LITTLE = 0.1  # of what there is to fit
_FAR_MORE, _BEYOND_CHANCE = 8.0, 4.0  # times what the leading order fits, and times coordinates/rows
_ORDERS_TRIED = 3  # past a leading order that fits little
_MOST_ENTRIES, _TURNS = 200_000, 25  # of the rows on which those are tried, and steps of the power method


class Stronger(NamedTuple):
    """A higher order that fits far more than the deciding one. Fits are parts of what there is to fit."""

    setup: Setup
    fit: float
    leading_fit: float

    def in_words(self) -> str:
        little = percent(max(0.01, self.leading_fit + 0.005))
        return (
            f"Neurons on these lines fit under {little} of what there is to fit, so the loss will hardly fall. Order "
            f"{self.setup.order} of the activation fits {percent(self.fit)} or more, and will bring the first real "
            "drop. From a start that is not tiny, the neurons may go straight to its lines."
        )


def is_cancelled(setup: Setup) -> bool:
    """Tell whether F is 0 in every direction, but for rounding."""
    landscape = landscape_of(setup, is_checked=False)[0]
    w = unit(np.random.default_rng(0).standard_normal((_TRIALS, landscape.form.dim)))
    return is_rounding(setup, landscape, w, length(landscape.form.values(w)))


def is_rounding(setup: Setup, landscape: Landscape, w: Array, heights: Array) -> bool:
    return bool((heights <= landscape.form.noise(w) + setup.cancelled_part * landscape.form.magnitude(w)).all())


def _higher_setups(setup: Setup, count: int) -> list[Setup]:
    terms = later_terms(setup.term, min(setup.order + count, MOST_ORDER))
    higher = (replace(setup, later_term=term) for term in terms)
    return [one for one in higher if one.order > setup.order]


def at_deciding_order(setup: Setup) -> Setup | None:
    """Take a setup whose leading order is cancelled to the first order that is not, if there is one."""
    higher = _higher_setups(setup, MOST_FURTHER_ORDERS)
    return next((one for one in higher if not is_cancelled(one)), None)


def stronger_order(setup: Setup, lines: Array) -> Stronger | None:
    """Look for the order that will lower the loss, where the deciding one is little more than the sample's noise."""
    stride = 1 + len(setup.data.x) * len(setup.coordinates) // _MOST_ENTRIES
    chance = len(setup.coordinates) / len(setup.data.x[::stride])
    if not len(lines) or _BEYOND_CHANCE * chance > 1 or setup.unfitted_mean is not None:
        return None
    leading_fit = _best_fit(setup, stride, np.vstack([lines, -lines]), turns=0)
    if leading_fit > _LITTLE:
        return None
    starts = unit(np.random.default_rng(0).standard_normal((2 * _TRIALS, len(setup.coordinates))))
    try:
        higher = _higher_setups(setup, _ORDERS_TRIED)
    except CondensationError:  # the activation has no further terms that can be found
        return None
    for one in higher:
        fit = _best_fit(one, stride, starts, _TURNS)
        if fit > max(_FAR_MORE * leading_fit, _BEYOND_CHANCE * chance):
            return Stronger(one, fit, leading_fit)
    return None


def _best_fit(setup: Setup, stride: int, w: Array, turns: int) -> float:
    """Return the most that one neuron can fit, from these directions and so many steps of the power method."""
    x, r = input_matrix(setup.data.x[::stride], bias=setup.bias), driving_residual(setup)[::stride]
    x, r = x / (np.abs(x).max() or 1), r / (np.abs(r).max() or 1)
    weights = np.ones(len(x)) if setup.data_loss.weights is None else setup.data_loss.weights[::stride]
    left, right = setup.factors
    for _ in range(turns + 1):
        z = w @ x.T
        slopes = np.where(z > 0, right, left) * z ** (setup.order - 1)
        values = (slopes * z) @ r
        w = unit((slopes * (unit(values) @ r.T)) @ x)
    counts = weights > 0
    sizes = ((slopes * z) ** 2 @ weights) * (length(r[counts]) ** 2 / weights[counts]).sum()
    # A neuron has one readout, so it can fit at most about one of several outputs.
    return min(1.0, float((r.shape[1] * length(values) ** 2 / np.where(sizes > 0, sizes, np.inf)).max()))


def order_in_words(setup: Setup) -> str:
    """Say what follows from a cancelled leading order."""
    first = setup.leading.order
    words = (
        f"The data cancels every power of the activation below x^{setup.order}, so that power decides the lines, and "
        f"not the lowest one, x^{first}."
    )
    if setup.optimizer.has_flow:
        exponent = setup.order - 1 - is_one_sided(setup)
        lasts = "should last" if setup.is_coupled else "lasts"
        words += f" The first plateau {lasts} as {f'std^−{exponent}' if exponent else 'ln(1/std)'}."
    return words
