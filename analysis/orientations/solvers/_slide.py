"""Take neurons the rest of their way over many sharp kinks.

With many rows each kink is slight, and F is nearly smooth. Its maxima may then attract so slowly that a neuron has to
grow by tens of decades. A climb would stall on the first kink, so the neurons take long steps that hop over them.
"""

import math
from dataclasses import replace

import numpy as np

from condensation.analysis.geometry import length, unit
from condensation.analysis.orientations._input_matrix import InputMatrix
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.orientations.solvers._climb import KINK_ANGLE
from condensation.analysis.run import KINK_STEPS, LONG_RATE
from condensation.core import Array, Progress

_FIRST_ROUND, _LENGTHENING = 4, 1.5  # steps, and the factor from each round to the next
_SMALL_SPAN = 4  # times fewer coordinates than the data has
_LEAST_GAP = 0.1  # a neuron has arrived once a line that attracts so slowly would be within a quarter of KINK_ANGLE
_ARRIVED = _LEAST_GAP * KINK_ANGLE / 4


def slide(landscape: Landscape, w: Array, *, first_turn: float) -> tuple[Array, Array]:
    """Return where growing neurons end, and by how many e-folds each grew until it had all but arrived.

    Most of their way lies in the span of their weights, their gradients and the means of residual × input. Where
    that span is small, they go that way first, on the rows' coordinates within it.
    """
    form, w = landscape.form, unit(w)
    if _SMALL_SPAN * (2 * len(w) + form.outputs) > form.dim:
        return _in_rounds(landscape, w, first_turn)
    gradients = form.field_at_best(w, landscape.readout)[2]
    axes = np.linalg.qr(np.vstack([w, gradients, form.moments]).T)[0].T
    rows = np.hstack([x.project(axes) for _, x in form.x.pieces(len(axes))]).T
    inner = landscape.on(replace(form, x=InputMatrix(rows, dtype=rows.dtype)), one_sided=landscape.one_sided)
    near, on_the_way = _in_rounds(inner, w @ axes.T, first_turn)
    ends, at_the_end = _in_rounds(landscape, near @ axes, first_turn)
    return ends, on_the_way + at_the_end


def _in_rounds(landscape: Landscape, w: Array, first_turn: float) -> tuple[Array, Array]:
    """Neurons chatter across the kinks, so their places are averaged over rounds of steps.

    A step may turn them by ``first_turn`` radians in the first round, and by half as much in each further one, down
    to half of KINK_ANGLE.
    """
    ends, a = w.copy(), landscape.readout(landscape.form.values(w))
    grown, grown_on_the_way = np.zeros(len(w)), np.zeros(len(w))
    moving, n_steps, most_turn = np.arange(len(w)), _FIRST_ROUND, first_turn
    with Progress("simulating neurons", "step") as work:
        while len(moving) and work.count < KINK_STEPS:
            total, e_folds = np.zeros_like(w), np.zeros(len(w))
            for _ in range(n_steps):
                w, a, step = _step(landscape, w, a, max(most_turn, KINK_ANGLE / 2))
                total += w
                e_folds += step
                work.count += 1
            moved = length(unit(total) - ends[moving])
            ends[moving] = unit(total)
            grown_on_the_way[moving] = np.where(moved > KINK_ANGLE, grown[moving], grown_on_the_way[moving])
            grown[moving] += e_folds
            going = moved > _ARRIVED * e_folds
            w, a, moving = w[going], a[going], moving[going]
            n_steps, most_turn = math.ceil(_LENGTHENING * n_steps), most_turn / 2
    return ends, grown_on_the_way


def _step(landscape: Landscape, w: Array, a: Array, most_turn: float) -> tuple[Array, Array, Array]:
    """Return the next unit rows, their readouts, and the e-folds of growth that the step stands for."""
    values, gradient = landscape.form.field(w, a)
    height = np.abs((gradient * w).sum(axis=1, keepdims=True))
    turn = gradient / np.where(height > 0, height, 1.0)
    turn -= w * (turn * w).sum(axis=1, keepdims=True)
    e_folds = most_turn / np.maximum(length(turn), most_turn / LONG_RATE)
    return unit(w + e_folds[:, None] * turn), landscape.readout(values), e_folds
