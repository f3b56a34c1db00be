"""Follow random neurons under the leading-order equations, to see which line takes how many."""

import numpy as np

from condensation.analysis.geometry import degrees, length, unit
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.orientations.solvers._climb import affordable, settle
from condensation.analysis.orientations.solvers._fixed_steps import fixed_directions
from condensation.analysis.run import (
    ADAM_BETAS,
    ADAM_STEPS,
    KINK_STEPS,
    MINIBATCH_RATE,
    SHRUNK,
    Clock,
    adam_rates,
    batch_mean_square,
)
from condensation.core import Array, Mask

_GROWN, _GROWN_ON_KINKS = 300.0, 1e5
_MOST_STEPS = 1500
_ARRIVING = 0.8  # of the growth that is aimed at
_LAST_STEPS = 0.2  # of a full step
_TRAVELLED = 0.1  # under Adam a neuron has grown if it went this part of the way that its steps allow
_MOST_WITH_BATCHES = 400  # neurons, as each costs three times as much
_SMALL_TURN = np.radians(0.2)  # of a step that is to stay in a shallow maximum
_TRIAL_GROWTH = 4.0  # three quarters of a neuron's weight are then new
_STAYED = 0.7  # degrees; Adam rests this close beside a maximum on a kink


def destinations(landscape: Landscape, rng: np.random.Generator) -> tuple[Array, int]:
    """Return the maxima that the growing neurons reach, a row per neuron, and how many neurons set out."""
    quick = landscape.compact
    form = quick.form
    count = affordable(form, 32, 1000, cost=40) if form.sharp_kink or quick.on_cube else affordable(form, 100, 2000)
    if quick.batch_noise:
        count = min(count, affordable(landscape.form.thinned, 32, _MOST_WITH_BATCHES, cost=200))
    w, a = rng.standard_normal((count, form.dim)), rng.standard_normal((count, form.outputs))
    if quick.batch_noise:
        return _minibatch_destinations(landscape, w, a), count
    if quick.on_cube:
        rates = adam_rates(ADAM_STEPS)[: ADAM_STEPS if form.sharp_kink or form.outputs > 1 else ADAM_STEPS // 3]
        w = _adam(quick, w, a, rates)
        return settle(quick, w[np.abs(w * ~quick.undetermined).max(axis=1) > _TRAVELLED * rates.sum()]), count
    w, grew = _gradient_flow(quick, w, a, _GROWN_ON_KINKS if form.sharp_kink else _GROWN)
    return settle(quick, w[grew]), count


def _minibatch_destinations(landscape: Landscape, w: Array, a: Array) -> Array:
    """Noise slows Adam by a factor that is not known beforehand, so neurons are measured against the fastest."""
    ends = _adam(landscape.compact, w, a, MINIBATCH_RATE * adam_rates(ADAM_STEPS))
    sizes = np.abs(ends).max(axis=1)
    ends = ends[sizes > max(_TRAVELLED * sizes.max(), _GROWN)]
    return landscape.place(ends if landscape.form.sharp_kink else fixed_directions(landscape, ends))


def holds_neurons(landscape: Landscape, directions: Array) -> Mask:
    """Tell whether a neuron that is set on each direction stays there as it grows, in small steps."""
    quick = landscape.compact
    a = np.zeros((len(directions), quick.form.outputs))
    if quick.on_cube:
        steps = int((_TRIAL_GROWTH - 1) / _SMALL_TURN)
        start = quick.place(directions)
        speed = np.abs(landscape.damped_steps(start)).max(axis=1, keepdims=True) if quick.batch_noise else 1.0
        ends = _adam(quick, start * speed / _SMALL_TURN, a, np.ones(steps))
    else:
        ends = _gradient_flow(quick, unit(directions), a, _TRIAL_GROWTH, _SMALL_TURN / 4)[0]
    return np.asarray(degrees((unit(ends) * unit(directions)).sum(axis=1)) < _STAYED)


def _gradient_flow(
    landscape: Landscape, w: Array, a: Array, goal: float, most_turn: float = np.inf
) -> tuple[Array, Mask]:
    """Integrate da/dt = F(w), dw/dt = ∇(a·F) until each neuron has grown ``goal``-fold.

    Return where all neurons ended, and which of them grow.
    """
    form = landscape.form
    clock = Clock(w, form.order, sharp_kink=form.sharp_kink, most_turn=most_turn)
    if landscape.one_sided:  # fitting the mean has made the output weights far larger than any later change
        a = np.ones_like(a)
    ends = w.copy()
    grew = np.zeros(len(w), dtype=bool)
    start = length(w)
    moving = np.arange(len(w))
    for _ in range(KINK_STEPS if form.sharp_kink else _MOST_STEPS):
        da, dw = form.field(w, a)
        if landscape.one_sided:
            da[:] = 0
        # A neuron may swing across a narrow valley, so its last steps are short, to bring it to the middle.
        arriving = (length(w) > _ARRIVING * goal * start) & (not form.sharp_kink)
        steps = clock.steps(w, a, dw, da, slowed=np.where(arriving, _LAST_STEPS, 1.0))
        steps[np.isinf(steps)] = 0
        w = w + steps[:, None] * dw
        a = a + steps[:, None] * da
        growth = length(w) / start
        going = (growth < goal) & ((growth > SHRUNK) | (clock.least > 0)) & (steps > 0)
        if not going.all():
            ends[moving] = w
            grew[moving] = growth >= goal
            w, a, start, moving = w[going], a[going], start[going], moving[going]
            clock.keep(going)
        if not len(w):
            break
    ends[moving] = w
    grew[moving] = ((a * form.values(w)).sum(axis=1) > 0) & (length(w) > start)
    return ends, grew


def _adam(landscape: Landscape, w: Array, a: Array, rates: Array) -> Array:
    """Run Adam's own updates on a·F, with the mean effect of any minibatches, and return the input weights.

    Plain sign descent has the same maxima, but shares them out differently.
    """
    form, state = landscape.form, np.hstack([w, a])
    w, a = state[:, : form.dim], state[:, form.dim :]
    mean, square = np.zeros_like(state), np.zeros_like(state)
    for step, rate in enumerate(rates, start=1):
        size = max(float(np.abs(w).max()), 1.0) if form.order > 20 else 1.0  # keeps high powers within float64
        da, dw = form.field(w / size, a)
        gradient = np.hstack([dw * ~landscape.undetermined, np.ones_like(da) if landscape.one_sided else da])
        new_square = gradient * gradient
        if landscape.batch_noise:
            of_a, of_w = (landscape.full or landscape).form.thinned.row_mean_squares(w / size, a)
            row_squares = np.hstack([of_w, np.ones_like(of_a) if landscape.one_sided else of_a])
            new_square = batch_mean_square(gradient, row_squares, landscape.batch_noise)
        mean += (1 - ADAM_BETAS[0]) * (gradient - mean)
        square += (1 - ADAM_BETAS[1]) * (new_square - square)
        correction = np.sqrt(1 - ADAM_BETAS[1] ** step) / (1 - ADAM_BETAS[0] ** step)
        state += rate * correction * mean / (np.sqrt(square) + 1e-300)
    return w
