"""Count which line takes how many neurons."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.geometry import unit
from condensation.analysis.orientations._landscape import Destinations, Landscape
from condensation.analysis.orientations.solvers._climb import KINK_ANGLE
from condensation.analysis.orientations.solvers._simulation import destinations
from condensation.core import Array

_SAME_END = 0.005  # radians within which a simulated neuron has ended on a listed direction


@dataclass(frozen=True, eq=False)
class Tally:
    """Where neurons end, as parts of all that set out."""

    shares: Array  # (k,), on each listed line
    unlisted: float
    count: int  # of simulated neurons; 0 if the shares are exact


def exact_tally(landscape: Landscape, n_lines: int, complete: bool) -> Tally | None:
    """Where F is linear in w and has one line, every neuron ends on it. Where there is none, no neuron grows."""
    is_linear = landscape.form.order == 1 and not landscape.form.kink
    takes_all = is_linear and not landscape.optimizer.traps_neurons
    return Tally(np.ones(n_lines), 0.0, 0) if complete and n_lines <= takes_all else None


def counted_tally(
    landscape: Landscape, lines: Array, orientations: Array, complete: bool, neurons: Destinations | int
) -> Tally:
    """Count the neurons that found the lines, or else simulate some from a seed.

    A line that one neuron alone has found would not be listed without it. That neuron counts as unlisted, which is
    Good and Turing's estimate of the share of all the lines that were missed.
    """
    if landscape.span is not None:
        inner, axes = landscape.span
        return counted_tally(inner, lines @ axes.T, orientations @ axes.T, complete, neurons)
    if isinstance(neurons, int):
        ends, count, _ = destinations(landscape, np.random.default_rng(neurons), roughly=complete)
    else:
        ends, count, _ = neurons
    if not len(lines):
        return Tally(np.zeros(0), len(ends) / count, count)
    form = landscape.compact.form
    mark, near = (unit, KINK_ANGLE) if form.sharp_kink else (form.fingerprint, _SAME_END)
    cosines = mark(ends) @ mark(orientations).T
    # With every maximum listed, a neuron that has not quite arrived still belongs to one.
    listed = complete | (cosines.max(axis=1) >= np.cos(near))
    line_of_orientation = np.abs(orientations @ lines.T).argmax(axis=1)
    counts = np.bincount(line_of_orientation[cosines[listed].argmax(axis=1)], minlength=len(lines))
    if not isinstance(neurons, int):
        counts[counts == 1] = 0
    return Tally(counts / count, float(len(ends) - counts.sum()) / count, count)
