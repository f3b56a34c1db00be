"""The sizes of weights at which training shows the leading order: above rounding, and below the higher orders."""

import math
from dataclasses import dataclass

import numpy as np
import sympy as sp
import torch

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length
from condensation.analysis.run import Setup, is_one_sided, least_mean, readout_shift, signal_size, speed_to_mean
from condensation.core import Array, CondensationError, Mask
from condensation.multiplicity import Activation, X, later_terms, leading_term, with_slope
from condensation.verify.training._runtime import dtype_of

_CLEAN_TAYLOR = 1e-4  # an error of the leading term that bends a line by under 0.01°
_CLEAN_OUTPUT = 1e-6  # of the signal: an output that leaves even a line 10,000 times weaker as it was
_CLEAN_SHIFT = 0.03  # of δ: weights so small that the readout, which changes about as much, keeps its sign
_CLEAN_MEAN = 1e-4  # of the mean: a constant output that leaves the signs of the mean residuals as they were
_ROUNDED_TERM = 1e-3  # a larger relative error at tiny arguments means that σ has lost its digits
_LEAST_DECADES = {torch.float64: -280, torch.float32: -30}  # they end at -308 and -38, and sums of products need room
_ABOVE_READOUT_NOISE = 1e4  # long steps add up the rounding in the readout's gradient about this often
_ABOVE_LEFTOVER_MEAN = 30  # weights must exceed the δ that the rounding of a zero mean causes by this factor
_ABOVE_CANCELLED, _TRIALS = 100, 16  # times that order's leftover pull, in so many random directions
_ONLY_ROUNDING = 1e-14
_SERIES_RADIUS = sp.Rational(1, 100)
_SERIES_TERMS = 8  # past the leading one, which leaves an error of 1e-16 at that radius


@dataclass(frozen=True)
class Scales:
    """Lengths |w| of a neuron's input weights."""

    least: float  # below this, rounding spoils the leading term
    most_clean: float  # up to this, the higher orders cannot bend a line measurably
    preactivation: float  # the root-mean-square pre-activation for |w| = 1, at most


def usable_scales(act: Activation, setup: Setup, signal: float) -> Scales:
    """Try sizes from the smallest that the number type can raise to the power p, up to pre-activations of 1.

    ``signal`` is the size of an output that would cancel what drives the neurons.
    """
    assert setup.width is not None
    x, width = input_matrix(setup.data.x, bias=setup.bias), setup.width
    preactivation = float(length(x.ravel())) / math.sqrt(len(x)) or 1.0
    z = 10 ** np.arange(_LEAST_DECADES[dtype_of(setup)] / setup.order, 0.01, 0.125)
    w = z / preactivation
    # The error falls with z until rounding makes it rise again. Between the two lies the usable window.
    error = _error_as_computed(act, setup.leading, z)
    top = np.flatnonzero(error <= max(_ROUNDED_TERM, error.min()))[-1]
    spoiled = np.flatnonzero(error[:top] > max(_ROUNDED_TERM, 2 * error[top]))
    bottom = spoiled[-1] + 1 if len(spoiled) else 0

    usable = (z >= z[bottom]) & _above_rounding(setup, z, preactivation, width, signal)
    usable &= _above_cancelled_order(setup, z, error, signal)
    least = w[usable][0] if usable.any() else w[top]
    clean = (z <= z[top]) & (error <= max(_CLEAN_TAYLOR, 2 * error[bottom : top + 1].min()))
    clean &= _output_is_negligible(setup, z, w, width, signal)
    return Scales(float(least), float(w[clean][-1] if clean.any() else least), preactivation)


def without_cancellation(act: Activation, order: int) -> Activation:
    """Return the same function, computed near 0 from its Taylor series on each side, if it has those."""
    try:
        terms = later_terms(leading_term(act), order + _SERIES_TERMS, whole=True)
    except CondensationError:
        return act
    left, right = (
        sp.horner(sp.Add(terms[0].value, *(side.coefficient * X**side.order for side in sides if side)))
        for sides in zip(*((term.left, term.right) for term in terms), strict=True)
    )
    near = right if left == right else sp.Piecewise((right, X > 0), (left, True))
    return Activation(act.name, sp.Piecewise((near, abs(X) < _SERIES_RADIUS), (act.expression, True)))


def _fixed_readout(setup: Setup) -> float:
    """Return |δ| where gradient descent keeps every readout at it, and otherwise 0."""
    return float(length(readout_shift(setup))) if is_one_sided(setup) and setup.optimizer.has_flow else 0.0


def _above_rounding(setup: Setup, z: Array, preactivation: float, width: int, signal: float) -> Mask:
    """Tell at which pre-activations the gradients neither underflow nor drown in the rounding of the mean."""
    with np.errstate(divide="ignore"):
        readout_gradient = np.log10(signal * setup.data_loss.curvature * setup.size) + setup.order * np.log10(z)
    least_gradient = np.minimum(readout_gradient, readout_gradient - np.log10(preactivation))
    least_decade = _LEAST_DECADES[dtype_of(setup)]
    eps = torch.finfo(dtype_of(setup)).eps
    usable = least_gradient > (least_decade if setup.optimizer.has_flow else least_decade / 2)  # others square them
    shift = _fixed_readout(setup)
    if shift and setup.order > 2:
        noise = _ABOVE_READOUT_NOISE * eps * abs(setup.offset) / (shift * preactivation) ** 2
        usable &= (setup.order - 2) * np.log10(z) > np.log10(noise)
    elif setup.offset and not readout_shift(setup).any():
        y = setup.first_residual / setup.data_loss.curvature
        leftover_mean = np.abs(y.mean(axis=0)).max() + eps * np.abs(y).max()
        usable &= z / preactivation > _ABOVE_LEFTOVER_MEAN * leftover_mean / abs(width * setup.offset)
    return np.asarray(usable)


def _above_cancelled_order(setup: Setup, z: Array, error: Array, signal: float) -> Mask:
    """Tell at which pre-activations the driving order outweighs what rounding leaves of the leading one."""
    if setup.later_term is None:
        return np.ones(len(z), dtype=bool)
    leading, x = setup.leading, input_matrix(setup.data.x, bias=setup.bias)
    trials = np.random.default_rng(0).standard_normal((_TRIALS, x.shape[1])) @ x.T
    features = np.where(trials > 0, *leading.factors[::-1]) * (trials / np.abs(trials).max()) ** leading.order
    rounding = torch.finfo(dtype_of(setup)).eps * float(np.sqrt(np.mean(setup.misfit**2)))
    left = leading.size * (signal_size(features, setup.misfit) + rounding) * z**leading.order
    # So far down, what is wrong with the leading term is rounding, as in exp(z) − 1.
    lost = (np.minimum(error, 1) * leading.size * z**leading.order)[z < _ONLY_ROUNDING].max(initial=0)
    left = left + lost * float(np.sqrt(np.mean(setup.misfit**2)))
    return np.asarray(setup.size * signal * z**setup.order > _ABOVE_CANCELLED * left)


def _output_is_negligible(setup: Setup, z: Array, w: Array, width: int, signal: float) -> Mask:
    """Tell at which sizes a whole layer of such neurons would leave the residuals as they were."""
    shift, leading = _fixed_readout(setup), setup.leading
    with np.errstate(divide="ignore", over="ignore"):
        output = np.log10(width * leading.size * np.maximum(w, shift)) + leading.order * np.log10(z)
    allowed = np.log10(_CLEAN_OUTPUT * signal)
    if setup.later_term and not setup.is_coupled:  # the output pulls through the leading order, and the data does not
        allowed = np.log10(_CLEAN_TAYLOR * signal * setup.size / leading.size) + (
            setup.order - leading.order
        ) * np.log10(z)
    negligible = output <= allowed
    if shift:
        negligible &= w <= _CLEAN_SHIFT * shift
    if not setup.optimizer.has_flow:
        negligible &= w * speed_to_mean(setup) <= _CLEAN_MEAN * least_mean(setup.mean)
    return np.asarray(negligible)


def _error_as_computed(act: Activation, setup: Setup, sizes: Array) -> Array:
    """Compare σ and σ′ at ±sizes, with all their rounding in torch, against the leading term."""
    z = np.array([-sizes, sizes])
    values, slopes = (part.double().numpy() for part in with_slope(act, torch.from_numpy(z).to(dtype_of(setup))))
    leading = np.array(setup.sides)[:, None] * sizes**setup.order
    misfit = np.abs(slopes * z / setup.order - leading)
    if not is_one_sided(setup):  # where δ fixes the readout, only σ′ moves the neurons
        misfit = np.maximum(misfit, np.abs(values - setup.offset - leading))
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(misfit.max(axis=0) / (setup.size * sizes**setup.order), nan=1e300))
