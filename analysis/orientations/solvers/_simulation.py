"""Follow random neurons under the leading-order equations, to see which line takes how many."""

import math

import numpy as np

from condensation.analysis.geometry import degrees, length, unit
from condensation.analysis.orientations._landscape import Destinations, Landscape
from condensation.analysis.orientations.solvers._climb import KINK_ANGLE, affordable, settle
from condensation.analysis.orientations.solvers._fixed_steps import fixed_directions
from condensation.analysis.orientations.solvers._slide import slide
from condensation.analysis.run import (
    CUBE_STEPS,
    KINK_STEPS,
    MINIBATCH_RATE,
    SHRUNK,
    STALLED,
    TINY_GRADIENT,
    Clock,
    batch_variance,
    choosing_steps,
    rising_rates,
    soaring_rates,
)
from condensation.core import Array, Mask, progress

_GROWN, _GROWN_ON_KINKS = 300.0, 1e5
# In high dimension there are few neurons, so their sampling error is far above what longer steps add. They have
# chosen their lines by this growth, and a climb takes them the rest of the way.
_GROWN_IF_WIDE, _PACE_IF_WIDE = 10.0, 4.0
_MANY_KINKS = 500  # rows, with which each sharp kink is so slight that neurons slide on for long after they have grown
_CLOSE_KINKS = 2000  # rows, with which not even long steps pass by a maximum on the kinks
_FIRST_TURN = 0.3  # radians, of such a step
_SLOW_NEURONS = 0.9  # the quantile of their times by which the pace of sliding is told
_USUAL_STEPS, _USUAL_STEPS_IF_WIDE, _MOST_STEPS = 300, 160, 1500  # of gradient descent
_ROW_COST, _COORDINATE_COST = 30, 300  # of one neuron's step, in multiplications
_MOST_COORDINATES = 120_000  # of all neurons together
_QUICK_WORK = 4e9
# A neuron that is active on a row or two may hardly grow. So few are given up, after so many times the others' steps.
_STRAGGLERS, _PATIENCE = 0.005, 1.5
_ARRIVING = 0.8  # of the growth that is aimed at
_LAST_STEPS = 0.2  # of a full step
_TRAVELLED = 0.1  # on the cube a neuron has grown if it went this part of the way that its steps allow
_MOST_WITH_BATCHES = 400  # neurons, as each costs three times as much
_SMALL_TURN = np.radians(0.2)  # of a step that is to stay in a shallow maximum
_TRIAL_GROWTH = 4.0  # three quarters of a neuron's weight are then new
_STAYED = 0.7  # degrees; Adam rests this close beside a maximum on a kink


def destinations(landscape: Landscape, rng: np.random.Generator, *, roughly: bool = False) -> Destinations:
    """Return the maxima that the growing neurons reach, a row per neuron, and how many neurons set out."""
    rough, count = landscape.rough, _n_neurons(landscape)
    form = rough.form
    w, a = rng.standard_normal((count, form.dim)), rng.standard_normal((count, form.outputs))
    if rough.batch_noise:
        return Destinations(_minibatch_destinations(landscape, w, a), count)
    if rough.on_cube:
        may_wander = form.order == 1 and not form.kink and form.outputs > 1
        rates = (soaring_rates if may_wander else rising_rates)(_n_steps(landscape))
        w = _stepped(rough, w, a, rates)
        grew = np.abs(w * ~rough.undetermined).max(axis=1) > _TRAVELLED * (rates @ rough.optimizer.paces(len(rates)))
        gap = 1.0
    else:
        w, grew, gap = _descended(rough, w, a)
    ends = settle(landscape if form.is_wide else landscape.compact, w[grew], roughly=roughly)
    return Destinations(ends, count, gap)


def _descended(landscape: Landscape, w: Array, a: Array) -> tuple[Array, Mask, float]:
    """Return where gradient descent takes the neurons, which of them grow, and the gap that sharp kinks showed."""
    form = landscape.form
    is_hasty = form.is_wide and (len(form.x) >= _CLOSE_KINKS or not form.sharp_kink)
    growth = _GROWN_IF_WIDE if is_hasty else _GROWN_ON_KINKS if form.sharp_kink else _GROWN
    w, grew = _gradient_flow(landscape, w, a, growth, pace=_PACE_IF_WIDE if is_hasty else 1.0)
    if not (form.sharp_kink and len(form.x) >= _MANY_KINKS and grew.any()):
        return w, grew, 1.0
    w[grew], e_folds = slide(landscape, w[grew], first_turn=_FIRST_TURN if is_hasty else 0.0)
    if not (slow := float(np.quantile(e_folds, _SLOW_NEURONS))):
        return w, grew, 1.0
    # By the gap's definition, the angle has fallen from 90° to KINK_ANGLE as growth^(−gap).
    return w, grew, min(1.0, math.log(math.pi / 2 / KINK_ANGLE) / (math.log(growth) + slow))


def simulation_is_long(landscape: Landscape) -> bool:
    """Tell whether ``destinations`` takes more than about half a second."""
    landscape = landscape if landscape.span is None else landscape.span[0]
    form = landscape.compact.form
    numbers = len(form.x) * (form.dim + form.outputs + _ROW_COST) + _COORDINATE_COST * form.dim
    return _n_neurons(landscape) * _n_steps(landscape) * numbers > _QUICK_WORK


def _n_neurons(landscape: Landscape) -> int:
    form = landscape.compact.form
    if form.sharp_kink or landscape.on_cube:
        count = affordable(form, 32, 1000, cost=15 if form.is_wide and landscape.on_cube else 40)
    else:
        count = affordable(form, 32, 500, cost=0.8) if form.is_wide else affordable(form, 100, 2000)
    count = min(count, max(32, _MOST_COORDINATES // form.dim))
    if landscape.batch_noise:
        return min(count, affordable(landscape.form.thinned, 32, _MOST_WITH_BATCHES, cost=200))
    return count


def _n_steps(landscape: Landscape) -> int:
    """Return the steps on the cube, or about as many as gradient descent takes."""
    form = landscape.form
    if form.sharp_kink or landscape.batch_noise:
        return CUBE_STEPS
    if landscape.on_cube:
        return choosing_steps(form.outputs, form.dim)
    return _USUAL_STEPS_IF_WIDE if form.is_wide else _USUAL_STEPS


def _minibatch_destinations(landscape: Landscape, w: Array, a: Array) -> Array:
    """Noise slows Adam by a factor that is not known beforehand, so neurons are measured against the fastest."""
    ends = _stepped(landscape.rough, w, a, MINIBATCH_RATE * rising_rates(CUBE_STEPS))
    sizes = np.abs(ends).max(axis=1)
    ends = ends[sizes > max(_TRAVELLED * sizes.max(), _GROWN)]
    return landscape.place(ends if landscape.form.sharp_kink else fixed_directions(landscape, ends))


def holds_neurons(landscape: Landscape, directions: Array) -> Mask:
    """Tell whether a neuron that is set on each direction stays there as it grows, in small steps."""
    quick = landscape.rough
    a = np.zeros((len(directions), quick.form.outputs))
    if quick.on_cube:
        steps = int((_TRIAL_GROWTH - 1) / _SMALL_TURN)
        start = quick.place(directions)
        speed = np.abs(landscape.damped_steps(start)).max(axis=1, keepdims=True) if quick.batch_noise else 1.0
        ends = _stepped(quick, start * speed / _SMALL_TURN, a, quick.optimizer.even_rates(steps))
    else:
        ends = _gradient_flow(quick, unit(directions), a, _TRIAL_GROWTH, _SMALL_TURN / 4)[0]
    return np.asarray(degrees((unit(ends) * unit(directions)).sum(axis=1)) < _STAYED)


def _gradient_flow(
    landscape: Landscape, w: Array, a: Array, goal: float, most_turn: float = np.inf, pace: float = 1.0
) -> tuple[Array, Mask]:
    """Integrate da/dt = F(w), dw/dt = ∇(a·F) until each neuron has grown ``goal``-fold.

    Return where all neurons ended, and which of them grow.
    """
    form = landscape.form
    clock = Clock(w, form.order, sharp_kink=form.sharp_kink, most_turn=most_turn)
    clock.rate *= pace
    if landscape.one_sided:  # fitting the mean has made the output weights far larger than any later change
        a = np.ones_like(a)
    ends = w.copy()
    grew = np.zeros(len(w), dtype=bool)
    start = length(w)
    moving = np.arange(len(w))
    first_pull: Array | None = None
    ended_at = 0  # the step by which all but the stragglers had ended
    for step in progress(KINK_STEPS if form.sharp_kink else _MOST_STEPS, "simulating neurons"):
        da, dw = form.field(w, a)
        if landscape.one_sided:
            da[:] = 0
        pull = np.hypot(length(dw), length(da))
        first_pull = pull if first_pull is None else first_pull
        # A neuron may swing across a narrow valley, so its last steps are short, to bring it to the middle.
        arriving = (length(w) > _ARRIVING * goal * start) & (not form.sharp_kink)
        steps = clock.steps(w, a, dw, da, slowed=np.where(arriving, _LAST_STEPS, 1.0))
        steps[np.isinf(steps) | (pull < STALLED * first_pull[moving])] = 0
        w = w + steps[:, None] * dw
        a = a + steps[:, None] * da
        growth = length(w) / start
        going = (growth < goal) & ((growth > SHRUNK) | (clock.least > 0)) & (steps > 0)
        ended_at = step if len(w) > _STRAGGLERS * len(ends) else ended_at
        if not going.all():
            ends[moving] = w
            grew[moving] = growth >= goal
            w, a, start, moving = w[going], a[going], start[going], moving[going]
            clock.keep(going)
        if len(w) <= _STRAGGLERS * len(ends) and form.sharp_kink and step > _PATIENCE * ended_at:
            return ends, grew
        if not len(w):
            break
    ends[moving] = w
    grew[moving] = ((a * form.values(w)).sum(axis=1) > 0) & (length(w) > start)
    return ends, grew


def _stepped(landscape: Landscape, w: Array, a: Array, rates: Array) -> Array:
    """Run the optimiser's own updates on a·F, with the mean effect of any minibatches, and return the input weights.

    All optimisers on the cube have the same maxima, but each shares them out in its own way.
    """
    form, state = landscape.form, np.hstack([w, a])
    w, a = state[:, : form.dim], state[:, form.dim :]
    memory, gradient, variance = landscape.optimizer.start(), np.zeros(state.shape), None
    scales = TINY_GRADIENT * ~landscape.undetermined  # the weights are in units of a tiny start
    for step in progress(len(rates), "simulating neurons"):
        size = max(float(np.abs(w).max()), 1.0) if form.order > 20 else 1.0  # keeps high powers within float64
        da, dw = form.field(w / size if size > 1 else w, a)
        np.multiply(dw, scales, out=gradient[:, : form.dim])
        gradient[:, form.dim :] = TINY_GRADIENT * (1 if landscape.one_sided else da)
        if landscape.batch_noise:
            of_a, of_w = (landscape.full or landscape).form.thinned.row_mean_squares(w / size, a)
            row_squares = TINY_GRADIENT**2 * np.hstack([of_w, np.ones_like(of_a) if landscape.one_sided else of_a])
            variance = batch_variance(gradient, row_squares, landscape.batch_noise)
        state += rates[step] * landscape.optimizer.direction(memory, gradient, variance)
    return w
