"""Follow random neurons under the leading-order equations, to see which line takes how many."""

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.orientations.solvers._climb import affordable, settle
from condensation.analysis.run import ADAM_STEPS, KINK_STEPS, SHRUNK, Clock, adam_rates
from condensation.core import Array

_GROWN, _GROWN_ON_KINKS = 300.0, 1e5
_MOST_STEPS = 1500
_TRAVELLED = 0.1  # under Adam a neuron has grown if it went this part of the way that its steps allow
_BETAS = 0.9, 0.999  # Adam's usual decay rates


def destinations(landscape: Landscape, rng: np.random.Generator) -> tuple[Array, int]:
    """Return the maxima that the growing neurons reach, a row per neuron, and how many neurons set out."""
    quick = landscape.compact
    form = quick.form
    count = affordable(form, 32, 1000, cost=40) if form.sharp_kink or quick.on_cube else affordable(form, 100, 2000)
    w, a = rng.standard_normal((count, form.dim)), rng.standard_normal((count, form.outputs))
    if quick.on_cube:
        return settle(quick, _adam(quick, w, a)), count
    return settle(quick, _gradient_flow(quick, w, np.ones_like(a) if quick.one_sided else a)), count


def _gradient_flow(landscape: Landscape, w: Array, a: Array) -> Array:
    """Integrate da/dt = F(w), dw/dt = ∇(a·F), and return the weights of the neurons that grow."""
    form = landscape.form
    clock, start, finished = Clock(w, form.order, sharp_kink=form.sharp_kink), length(w), []
    grown = _GROWN_ON_KINKS if form.sharp_kink else _GROWN
    for _ in range(KINK_STEPS if form.sharp_kink else _MOST_STEPS):
        da, dw = form.field(w, a)
        if landscape.one_sided:  # fitting the mean has made the output weights far larger than any later change
            da[:] = 0
        steps = clock.steps(w, a, dw, da)
        steps[np.isinf(steps)] = 0
        w, a = w + steps[:, None] * dw, a + steps[:, None] * da
        growth = length(w) / start
        going = (growth < grown) & ((growth > SHRUNK) | (clock.least > 0)) & (steps > 0)
        if not going.all():
            finished.append(w[growth >= grown])
            w, a, start = w[going], a[going], start[going]
            clock.keep(going)
        if not len(w):
            break
    growing = ((a * form.values(w)).sum(axis=1) > 0) & (length(w) > start)
    return np.vstack([*finished, w[growing]])


def _adam(landscape: Landscape, w: Array, a: Array) -> Array:
    """Run Adam's own updates on a·F, and return the weights of the neurons that grow.

    Plain sign descent has the same maxima, but shares them out differently.
    """
    form, state = landscape.form, np.hstack([w, a])
    w, a = state[:, : form.dim], state[:, form.dim :]
    mean, square = np.zeros_like(state), np.zeros_like(state)
    rates = adam_rates(ADAM_STEPS)[: ADAM_STEPS if form.sharp_kink or form.outputs > 1 else ADAM_STEPS // 3]
    for step, rate in enumerate(rates, start=1):
        size = max(float(np.abs(w).max()), 1.0) if form.order > 20 else 1.0  # keeps high powers within float64
        da, dw = form.field(w / size, a)
        gradient = np.hstack([dw * ~landscape.undetermined, np.ones_like(da) if landscape.one_sided else da])
        mean += (1 - _BETAS[0]) * (gradient - mean)
        square += (1 - _BETAS[1]) * (gradient * gradient - square)
        state += rate * np.sqrt(1 - _BETAS[1] ** step) / (1 - _BETAS[0] ** step) * mean / (np.sqrt(square) + 1e-300)
    return np.asarray(w[np.abs(w * ~landscape.undetermined).max(axis=1) > _TRAVELLED * rates.sum()])
