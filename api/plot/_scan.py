"""The picture of lines against a parameter."""

import numpy as np
from matplotlib.axes import Axes

from condensation.analysis import LineScan
from condensation.plot._style import GREY, axes, colour, explain, legend_outside, require, short_label


def scan(result: LineScan, *, ax: Axes | None = None) -> Axes:
    """Draw the angle of each line against the parameter, and mark where their number changes.

    With over two coordinates, the angle is that in the plane of the two which the lines use most.

    >>> import condensation as c
    >>> ax = c.plot.scan(c.scan_lines("x^3", c.Population("x1^3 + a*x1"), "a", (-5, 1), n_values=5))
    """
    require(result, "LineScan")
    ax, lines = axes(ax), np.vstack(result.lines)
    if not len(lines) or lines.shape[1] < 2:
        return explain(ax, "There are no angles to draw. Print the result to see why.")
    first, second = np.sort(np.argsort(-(lines**2).sum(axis=0), kind="stable")[:2])
    angles = (np.degrees(np.arctan2(lines[:, second], lines[:, first])).round(9) + 90) % 180 - 90
    values = np.repeat(result.values, [len(one) for one in result.lines])
    ax.plot(values, angles, ".", color=colour(0), label="line")
    for k, value in enumerate(result.changes):
        ax.axvline(value, color=GREY, linestyle="--", zorder=0, label=None if k else "their number changes")
    names = (short_label(result.coordinates[k], 12) for k in (first, second))
    ax.set(xlabel=result.parameter, ylabel="degrees from {}\ntowards {}".format(*names))
    ax.set(ylim=(-95, 95), yticks=range(-90, 91, 45), title="Predicted lines")
    legend_outside(ax)
    return ax
