"""Pictures of inspected models."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from condensation.plot._style import axes, colour, literal, require

if TYPE_CHECKING:
    from condensation.verify import Inspection


def layer_sizes(result: Inspection, *, ax: Axes | None = None) -> Axes:
    """Draw each layer's width, its ε-rank, and how many of its neurons lie on condensed lines."""
    require(result, "Inspection")
    ax, reports, at = axes(ax), result.layers.values(), np.arange(len(result.layers))
    ax.barh(at, [report.width for report in reports], 0.8, color="0.88", label="width")
    ax.barh(at - 0.2, [report.epsilon_rank or 0 for report in reports], 0.4, color=colour(0), label="ε-rank")
    ax.barh(at + 0.2, [sum(report.line_sizes or ()) for report in reports], 0.4, color=colour(1), label="on lines")
    step = len(at) // 25 + 1
    for k, report in enumerate(reports):
        if report.epsilon_rank is None:
            ax.text(0, k, " not measured", va="center", fontsize="small")
    ax.set_yticks(at[::step], [literal(name[-24:]) for name in result.layers][::step])
    ax.set(xlabel="neurons", ylim=(len(at) - 0.5, -0.5), title="Neurons that count")
    ax.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)
    return ax


def layer_spectra(result: Inspection, *, ax: Axes | None = None) -> Axes:
    """Draw each layer's Gram eigenvalues against ε."""
    require(result, "Inspection")
    ax = axes(ax)
    for k, (name, report) in enumerate(result.layers.items()):
        if report.spectrum is None:
            continue
        values = np.maximum(report.spectrum.eigenvalues, max(report.spectrum.precision_floor, 1e-300))
        label = literal(f" {name[-24:]}") if len(result.layers) <= 6 else None
        ax.semilogy(np.arange(1, len(values) + 1), values, color=colour(k), label=label)
    ax.axhline(result.eps, color="black", linestyle="--", linewidth=1, label=f"ε = {result.eps:g}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="k", ylabel="eigenvalue", title="Gram spectra")
    ax.legend(fontsize="small")
    return ax
