"""Under minibatch Adam a line is a direction along which the mean step points. Solve for such directions."""

import numpy as np

from condensation.analysis.geometry import length, representatives, unit
from condensation.analysis.orientations._landscape import Landscape
from condensation.core import Array

FIXED = 1e-7  # radians between a direction and its step, below which it is a line
_MOST_STEPS = 400
_LONGEST_TURN = 0.03  # radians in one step, so that a neuron stays with the line that it has all but reached
_NUDGE = 1e-6  # of a difference quotient
_MOST_DIM = 64  # above this, a Jacobian by differences costs too much


def turning(landscape: Landscape, w: Array) -> Array:
    """Return how unit rows turn while their neurons grow e-fold."""
    return unit(landscape.damped_steps(w)) - w


def fixed_directions(landscape: Landscape, w: Array) -> Array:
    """Let directions turn until they rest. A step is no longer than the inverse of the last change that it met."""
    distinct, which = np.unique(representatives(unit(w), 1e-3, signed=True), return_inverse=True)
    w = unit(w[distinct])
    turn = turning(landscape, w)
    step = np.full(len(w), 0.1)
    for _ in range(_MOST_STEPS):
        i = np.flatnonzero(length(turn) > FIXED / 100)
        if not len(i):
            break
        step[i] = np.minimum(step[i], _LONGEST_TURN / length(turn[i]))
        moved = unit(w[i] + step[i, None] * turn[i])
        new_turn = turning(landscape, moved)
        step[i] = length(moved - w[i]) / np.maximum(length(new_turn - turn[i]), 1e-300)
        w[i], turn[i] = moved, new_turn
    return w[which]


def fixed_step_gaps(landscape: Landscape, lines: Array) -> Array:
    """Return the slowest rate at which each line draws neurons in, which is negative if it repels; NaN in large D."""
    dim = landscape.form.dim
    if dim > _MOST_DIM:
        return np.full(len(lines), np.nan)
    gaps = []
    for line in unit(lines):
        steps = unit(landscape.damped_steps(np.vstack([line, line + _NUDGE * np.eye(dim)])))
        gaps.append(1 - np.linalg.eigvals((steps[1:] - steps[0]) / _NUDGE).real.max())
    return np.array(gaps)
