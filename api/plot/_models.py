"""Pictures of inspected models."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from condensation.plot._style import (
    axes,
    colour,
    explain,
    layer_styles,
    legend_outside,
    require,
    short_label,
    size_in_letters,
)

if TYPE_CHECKING:
    from condensation.verify import Inspection

_NAME_HEIGHT = 1.4  # in sizes of the font, with room for what the title and the legend will take


def layer_sizes(result: Inspection, *, ax: Axes | None = None) -> Axes:
    """Draw each layer's width, its ε-rank, and how many of its neurons lie on condensed lines.

    >>> import torch
    >>> import condensation as c
    >>> model = torch.nn.Sequential(torch.nn.Linear(1, 20), torch.nn.Tanh(), torch.nn.Linear(20, 1))
    >>> report = c.inspect_model(model, torch.linspace(-1, 1, 100)[:, None])
    >>> ax = c.plot.layer_sizes(report)
    """
    require(result, "Inspection")
    ax, reports, at = axes(ax), result.layers.values(), np.arange(len(result.layers))
    ax.barh(at, [report.width for report in reports], 0.8, color="0.88", label="width")
    ax.barh(at - 0.2, [report.epsilon_rank or 0 for report in reports], 0.4, color=colour(0), label="ε-rank")
    ax.barh(at + 0.2, [sum(report.line_sizes or ()) for report in reports], 0.4, color=colour(1), label="on lines")
    step = int(_NAME_HEIGHT * len(at) / size_in_letters(ax)[1]) + 1
    for k, report in enumerate(reports):
        if report.epsilon_rank is None:
            ax.text(0, k, " not measured", va="center", fontsize="small")
    ax.set_yticks(at[::step], [short_label(name) for name in result.layers][::step], fontsize="small")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel="neurons", ylabel="layer", ylim=(len(at) - 0.5, -0.5))
    ax.set_title("Neurons that count", wrap=True)
    legend_outside(ax, flush_right=True)  # long names push the axes to the right
    return ax


def layer_spectra(result: Inspection, *, ax: Axes | None = None) -> Axes:
    """Draw each layer's Gram eigenvalues against ε.

    >>> import torch
    >>> import condensation as c
    >>> model = torch.nn.Sequential(torch.nn.Linear(1, 20), torch.nn.Tanh(), torch.nn.Linear(20, 1))
    >>> report = c.inspect_model(model, torch.linspace(-1, 1, 100)[:, None])
    >>> ax = c.plot.layer_spectra(report)
    """
    require(result, "Inspection")
    ax = axes(ax)
    spectra = {name: report.spectrum for name, report in result.layers.items() if report.spectrum is not None}
    if not spectra:
        return explain(ax, "No layer could be measured. Print the result to see why.")
    styles = layer_styles(spectra)
    for spectrum, style in zip(spectra.values(), styles, strict=True):
        values = np.maximum(spectrum.eigenvalues, max(spectrum.precision_floor, 1e-300))
        ax.semilogy(np.arange(1, len(values) + 1), values, **style)
    ax.axhline(result.eps, color="black", linestyle=":", linewidth=1, label=f"ε = {result.eps:g}")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel="number of the eigenvalue", ylabel="eigenvalue", title="Spectra of the layers")
    legend_outside(ax)
    return ax
