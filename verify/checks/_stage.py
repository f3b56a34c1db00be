"""The sizes of weights between which the initial stage can be simulated."""

from dataclasses import dataclass

import numpy as np
import sympy as sp
import torch

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length, unit
from condensation.analysis.orientations import Prediction, Problem
from condensation.core import EPS, Array, CondensationError, Mask
from condensation.multiplicity import Activation, X, taylor, with_slope

DRIFT = 0.02  # the initial stage ends when F, or σ, is this far from its leading-order form
_QUIET_TAYLOR, _QUIET_OUTPUT = 1e-4, 1e-6
_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class Stage:
    floor: float  # below this |w|, rounding spoils the leading term
    quiet: float  # up to this |w|, the higher orders cannot bend a line measurably
    reach: float  # root-mean-square pre-activation at which the leading term is off by DRIFT
    signal: float  # the output along the strongest line that would cancel F there
    problem: Problem
    axes: Array  # |axes @ w| is the root-mean-square pre-activation

    def over(self, w: Array, a: Array, *, per_neuron: bool) -> Mask:
        """Tell which neurons, (networks, width), have left the initial stage."""
        z = length(w @ self.axes.T)
        output = length(a) * self.problem.size * z**self.problem.order
        # Neurons on their own clocks each stop where a whole layer like them would.
        total = output * w.shape[1] if per_neuron else output.sum(axis=1, keepdims=True)
        over = (z > self.reach) | (total > DRIFT * self.signal)
        if self.problem.adam and self.problem.mean.any():  # the mean, still unfitted, is part of F
            constant = np.abs(self.problem.offset * a.sum(axis=1)) + self.problem.output_bias * np.abs(a).max(axis=1)
            over |= (constant.max(axis=1) > DRIFT * _least_mean(self.problem))[:, None]
        return np.asarray(over)


def _least_mean(problem: Problem) -> float:
    return float(np.abs(problem.mean[problem.mean != 0]).min())


def initial_stage(act: Activation, problem: Problem, own: Prediction, width: int) -> Stage:
    x, p = input_matrix(problem.data.x, bias=problem.bias), problem.order
    axes = np.linalg.qr(x, mode="r") / np.sqrt(len(x))
    scale = float(length(axes.ravel())) or 1.0  # pre-activation per unit of weight, at most
    signal = float(length(problem.residual.ravel())) / np.sqrt(len(x)) or 1.0
    if own.n_lines:
        z = x @ own.lines[0]
        form, peak = own._landscape.form, np.abs(z).max()
        feature = unit(form.phi(z / peak))
        signal = min(signal, float(length(feature @ problem.residual)) / np.sqrt(len(x)) or signal)

    delta = float(length(problem.shift)) if problem.one_sided and not problem.adam else 0.0
    z = 10 ** np.arange(-280 / p, 0.01, 0.125)
    error = _taylor_error(act, problem, z, values=not problem.one_sided)
    best = np.flatnonzero(error <= max(_ROUNDING, error.min()))[-1]
    spoiled = np.flatnonzero(error[:best] > max(_ROUNDING, 2 * error[best]))
    lowest = spoiled[-1] + 1 if len(spoiled) else 0
    reach = z[best + np.argmax(np.r_[error[best + 1 :], np.inf] > DRIFT)]

    w = z / scale
    with np.errstate(divide="ignore", over="ignore"):
        log_field = np.log10(signal * problem.size) + p * np.log10(z)  # of da/dt
        log_output = np.log10(width * problem.size * np.maximum(w, delta)) + p * np.log10(z)
    usable = (np.arange(len(z)) >= lowest) & (log_field > -280) & (log_field - np.log10(scale) > -290)
    if problem.adam:  # it squares the gradients
        usable &= np.minimum(log_field, log_field - np.log10(scale)) > -140
    if delta:  # da/dt is rounding noise, which long time steps must not add up to δ
        usable &= (
            (p - 2) * np.log10(z) > np.log10(1e4 * EPS * abs(problem.offset) / (delta * scale) ** 2) if p > 2 else True
        )
    elif problem.offset and not problem.shift.any():  # what is left of the mean must not act as a δ
        y = problem.first_residual
        usable &= w > 30 * (np.abs(y.mean(axis=0)).max() + EPS * np.abs(y).max()) / abs(width * problem.offset)
    calm = (error <= max(_QUIET_TAYLOR, 2 * error[lowest : best + 1].min())) & (z <= z[best])
    calm &= (log_output <= np.log10(_QUIET_OUTPUT * signal)) & (w <= (0.03 * delta or np.inf))
    if problem.adam and problem.mean.any() and (speed := width * abs(problem.offset) + problem.output_bias):
        calm &= w * speed <= 1e-4 * _least_mean(problem)
    floor = w[usable][0] if usable.any() else w[best]
    return Stage(float(floor), float(w[calm][-1] if calm.any() else floor), float(reach), signal, problem, axes)


def without_cancellation(act: Activation, order: int) -> Activation:
    """Return the same function, computed for |z| < 0.01 from its Taylor series if it has one."""
    try:
        series = taylor(act, order + 8).subs("x", X)
    except CondensationError:
        return act
    return Activation(act.name, sp.Piecewise((sp.horner(series), abs(X) < sp.Rational(1, 100)), (act.expression, True)))


def _taylor_error(act: Activation, problem: Problem, sizes: Array, *, values: bool) -> Array:
    """Compare σ′, and σ − σ(0) if ``values``, as torch computes them, with the leading term."""
    computed, slope = with_slope(act, z := torch.tensor(np.array([-sizes, sizes])))
    p, leading = problem.order, np.array(problem.sides)[:, None] * sizes**problem.order
    misfit = np.abs(slope.numpy() * z.numpy() / p - leading)
    if values:
        misfit = np.maximum(misfit, np.abs(computed.numpy() - problem.offset - leading))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.asarray(np.nan_to_num(misfit.max(axis=0) / (problem.size * sizes**p), nan=1e300))
