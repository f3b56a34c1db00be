"""Find local maxima by climbing from many starts, where no closed form lists them."""

from dataclasses import replace

import numpy as np

from condensation.analysis.geometry import angles_between, length, representatives, unit
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.analysis.orientations.solvers._climb import KINK_ANGLE, affordable, climb, gaps, newton
from condensation.analysis.orientations.solvers._fixed_steps import FIXED, fixed_step_gaps, turning
from condensation.analysis.orientations.solvers._simulation import destinations, holds_neurons
from condensation.analysis.run import damped_step
from condensation.core import Array, Indices, Mask

SAME = 1e-5  # radians within which two ends of a climb are one maximum
_FLAT_GAP = 1e-5
_NUDGE = 0.03
_HITS = 4
_AT_REST = 1e-6  # the slope at the end of a climb, as a part of the height
_MANY_ALONE = 0.2  # of the neurons, each on a line of its own
_WEAK_PULL = 1e-3  # of the largest entry of the gradient
_RARE = 0.02  # of the simulated neurons
_CORNER_BUDGET = 4_000_000  # corners × rows
_MOST_STARTS = 4096
MOST_LINES = 200


def distinct(landscape: Landscape, w: Array, tolerance: float = SAME) -> Array:
    first = representatives(landscape.form.fingerprint(w), tolerance, signed=not landscape.symmetric)
    return w[np.unique(first)]


def search_maxima(landscape: Landscape, rng: np.random.Generator) -> Maxima:
    """Double the number of starts until every new maximum was reached several times, then polish on the full data."""
    if landscape.form.is_wide:
        return _wide_maxima(landscape, rng)
    quick = landscape.compact
    most = affordable(quick.form, 32, _MOST_STARTS)
    crowded = MOST_LINES if landscape.on_cube else np.inf
    found, used, settled = _corners(quick), 0, False
    while used < most and not settled and len(found) < crowded:
        count = min(max(used, 256), most - used)
        climbs = [climb(side, _starts(landscape.form, count, rng)) for side in _sides(quick)]
        both = np.vstack([found, *(_above_noise(landscape, ends[converged]) for ends, converged in climbs)])
        which = representatives(landscape.form.fingerprint(both), SAME, signed=not landscape.symmetric)
        first, hits = np.unique(which, return_counts=True)
        settled, found, used = bool((hits[first >= len(found)] >= _HITS).all()), both[first], used + count
    neurons = None
    if landscape.on_cube and not settled:  # too many corners to list, so those that take neurons come first
        neurons = destinations(landscape, rng)
        taken = _fullest(neurons.ends, SAME, landscape)[0]
        found = distinct(landscape, np.vstack([taken, found[np.argsort(-quick.height(found))]]))[:MOST_LINES]
    found, converged = newton(landscape, found, radius=0.01)
    found = distinct(landscape, _above_noise(landscape, found[converged]), 100 * SAME if landscape.on_cube else SAME)
    found, gap, degenerate = _isolated(landscape, found)
    if landscape.on_cube and len(found):
        held = _adam_holds(landscape, found)
        found, gap = found[held], gap[held]
    doubts = []
    if not (settled or degenerate) and len(found) > used / 16:
        doubts = [f"The search was still finding new lines after {used} starts, so some are missing."]
    return Maxima(found, f"a search from {used} starts", False, degenerate, doubts, gap, neurons=neurons)


def _wide_maxima(landscape: Landscape, rng: np.random.Generator) -> Maxima:
    """In high dimension a climb costs about as much as a simulated neuron, which gives the shares too."""
    neurons = destinations(landscape, rng)
    found, counts = _fullest(neurons.ends, 100 * SAME, landscape)
    found = _above_noise(landscape, found[:MOST_LINES])
    _, heights, slopes = landscape.slope(found)
    found, gap, degenerate = _isolated(landscape, found[length(slopes) < _AT_REST * heights])
    doubts = []
    if not degenerate and np.sum(counts == 1) > _MANY_ALONE * neurons.n_neurons:
        doubts = [f"The search was still finding new lines after {neurons.n_neurons} starts, so some are missing."]
    method = f"a search by {neurons.n_neurons} simulated neurons"
    return Maxima(found, method, False, degenerate, doubts, gap, neurons=neurons)


def simulated_maxima(landscape: Landscape, rng: np.random.Generator, known: Maxima | None = None) -> Maxima:
    """On sharp kinks maxima are many and mostly shallow, so list those on which simulated neurons end.

    Adam can also rest on a kink that is no maximum: a gradient that jumps there shortens its steps in that
    coordinate. Such ends are added to the ``known`` maxima.
    """
    ends, count, _ = neurons = destinations(landscape, rng)
    found, counts = _fullest(ends, KINK_ANGLE, landscape)
    # Where only a few neurons ended, they may just have been passing by when the steps ran out.
    rare = np.flatnonzero(counts[:MOST_LINES] < _RARE * count)
    if len(rare):
        found = np.delete(found[:MOST_LINES], rare[~holds_neurons(landscape, found[rare])], axis=0)
    found = _above_noise(landscape, found)
    method = f"a search by {count} simulated neurons"
    if known is None:
        return Maxima(found[:MOST_LINES], method, complete=False, neurons=neurons)
    new = angles_between(unit(found), unit(known.points), signed=not landscape.symmetric) > np.degrees(KINK_ANGLE)
    points = np.vstack([known.points, found[new.all(axis=1)]])
    return Maxima(points, f"{known.method} and {method}", False, known.degenerate, neurons=neurons)


def minibatch_lines(landscape: Landscape, rng: np.random.Generator) -> Maxima:
    """List the directions that draw neurons in under minibatch Adam. They are the maxima of nothing."""
    form = landscape.form
    if form.sharp_kink:
        return simulated_maxima(landscape, rng)
    if form.order == 1 and form.outputs == 1:  # the step does not depend on w
        step = damped_step(form.moments, form.row_mean_squares(form.moments, np.ones((1, 1)))[1], landscape.batch_noise)
        points = landscape.place(step[step.any(axis=1)])
        return Maxima(
            points,
            "the mean of target × input, over its noise",
            True,
            gaps=np.ones(len(points)),
            residuals=0 * points[:, 0],
        )
    ends, count, _ = neurons = destinations(landscape, rng)
    found = _above_noise(landscape, _fullest(ends, 100 * SAME, landscape)[0][:MOST_LINES])
    residuals = length(turning(landscape, unit(found)))
    gap = fixed_step_gaps(landscape, found)
    attracts = (residuals < FIXED) & ~(gap <= _FLAT_GAP)
    is_flat = bool(((residuals < FIXED) & (np.abs(gap) <= _FLAT_GAP)).any())
    method = f"a search by {count} simulated neurons"
    return Maxima(
        found[attracts], method, False, is_flat, gaps=gap[attracts], residuals=residuals[attracts], neurons=neurons
    )


def _fullest(ends: Array, tolerance: float, landscape: Landscape) -> tuple[Array, Indices]:
    """Return the distinct ends and how many neurons each has, the fullest first."""
    cosines = unit(ends) @ unit(ends).T
    near = (np.abs(cosines) if landscape.symmetric else cosines) >= 1 - (tolerance / 2) ** 2 / 2
    ends = ends[np.argsort(-near.sum(axis=1), kind="stable")]
    first, counts = np.unique(
        representatives(unit(ends), tolerance, signed=not landscape.symmetric), return_counts=True
    )
    order = np.argsort(-counts, kind="stable")
    return ends[first[order]], counts[order]


def _adam_holds(landscape: Landscape, w: Array) -> Mask:
    """Try the maxima that Adam's jitter in two or more free coordinates may shake off a face that barely holds."""
    pull = np.abs(landscape.form.field(w, landscape.readout(landscape.form.values(w)))[1])
    on_face = np.abs(w) == 1
    barely = (on_face & (pull < _WEAK_PULL * pull.max(axis=1, keepdims=True))).any(axis=1)
    doubtful = barely & ((~on_face & ~landscape.undetermined).sum(axis=1) >= 2)
    held = np.ones(len(w), dtype=bool)
    if doubtful.any():
        held[doubtful] = holds_neurons(landscape, w[doubtful])
    return held


def _corners(landscape: Landscape) -> Array:
    """Try every corner of a small cube, since some that are maxima draw next to no starts."""
    form = landscape.form
    if not landscape.on_cube or 2**form.dim * len(form.x) > _CORNER_BUDGET:
        return np.empty((0, form.dim))
    w = landscape.place(1.0 - 2 * (np.arange(2**form.dim)[:, None] >> np.arange(form.dim) & 1))
    return _above_noise(landscape, w[~landscape.slope(w)[2].any(axis=1)])


def _sides(landscape: Landscape) -> list[Landscape]:
    """Climb F and −F apart, so that a small lobe of one sign draws starts from outside itself too."""
    form = landscape.form
    if landscape.one_sided or form.outputs > 1:
        return [landscape]
    forms = [form] if form.parity == -1 else [form, replace(form, r=-form.r)]
    return [landscape.on(one, one_sided=True) for one in forms]


def _starts(form: Form, count: int, rng: np.random.Generator) -> Array:
    """Draw half the starts evenly, and half evenly in whitened coordinates, where weak lines have room."""
    sizes, axes = form.whitening
    white = rng.standard_normal((count // 2, len(sizes))) / sizes @ axes
    return unit(np.vstack([rng.standard_normal((count - len(white), form.dim)), white]))


def _above_noise(landscape: Landscape, w: Array) -> Array:
    return w[landscape.height(w) > landscape.form.noise(w)]


def _isolated(landscape: Landscape, w: Array) -> tuple[Array, Array, bool]:
    """Keep the strict maxima and their gaps. Where the Hessian cannot tell, step aside and see where the climb ends."""
    gap, softest = gaps(landscape, w)
    # One coordinate of a large cube is a small part of its size.
    flat_gap = _FLAT_GAP / landscape.form.dim if landscape.on_cube and landscape.form.is_wide else _FLAT_GAP
    tolerance = flat_gap + 10 * landscape.form.noise(w) / landscape.height(w)
    flat = np.abs(gap) <= tolerance
    strict = w[gap > tolerance]
    gap = gap[gap > tolerance]
    w, softest = w[flat], softest[flat]
    if not len(w):
        return strict, gap, False
    returns: Mask = np.ones(len(w), dtype=bool)
    level: Mask = np.ones(len(w), dtype=bool)
    for side in (-1, 1):
        ends = newton(landscape, landscape.retract(w + side * _NUDGE * softest), radius=_NUDGE)[0]
        rise = landscape.height(ends) - landscape.height(w)
        stays = np.abs(rise) <= 10 * landscape.form.noise(w)
        level &= stays
        returns &= stays & (length(ends - w) < _NUDGE / 2)
    w = distinct(landscape, w[returns], _NUDGE)
    return np.vstack([strict, w]), np.r_[gap, np.zeros(len(w))], bool((level & ~returns).any())
