"""Pictures of sweeps and of the papers' experiments."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes

from condensation.core import SettingError
from condensation.plot import _orientations, _rank
from condensation.plot._style import axes, colour, explain, legend_outside, literal, typeset, with_formula

if TYPE_CHECKING:
    from condensation.verify.experiments import Panel

_STYLES = {"data": ".", "best polynomial": "--", "best straight line": "--"}  # of curves, by name
_FEW_POINTS = 6  # up to this many each get a marker and a tick


def phase_diagram(frame: Any, *, value: str = "share_on_lines", ax: Axes | None = None) -> Axes:
    """Draw the mean of a column of a sweep's table over width and initial scale. Select the rows first.

    >>> import condensation as c
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> with ThreadPoolExecutor(1) as pool:
    ...     table = c.sweep(activations="tanh", data="sample:fig5", init_stds=[1e-10, 1e-8], executor=pool)
    >>> ax = c.plot.phase_diagram(table)
    """
    if not {"trained_width", "trained_init_std", value} <= set(getattr(frame, "columns", ())):
        raise SettingError(f"The phase diagram needs the table of a sweep, with the column {value!r}.")
    ax, done = axes(ax), frame[frame.verdict != "error"]
    activations = ", ".join(typeset(str(name)) for name in frame.activation.unique())
    optimizers = literal(", ".join(map(str, frame.optimizer.unique())))
    ax.set(xlabel="width", ylabel="size of the initial weights", title=f"{activations} under {optimizers}")
    if not len(done):
        explain(ax, "No run was finished. The column 'error' says why.")
    else:
        grid = done.pivot_table(value, "trained_init_std", "trained_width")
        limits = (0, 1) if value.endswith("on_lines") else (None, None)
        image = ax.imshow(grid.to_numpy(float), origin="lower", aspect="auto", vmin=limits[0], vmax=limits[1])
        ax.set_xticks(range(grid.shape[1]), [f"{width:g}" for width in grid.columns])
        ax.set_yticks(range(grid.shape[0]), [f"{std:.0e}" for std in grid.index])
        ax.figure.colorbar(image, ax=ax, label=literal(value.replace("_", " ")))
    return ax


def draw_panel(panel: Panel, ax: Axes) -> Axes:
    if panel.subject is not None:
        (getattr(_orientations, panel.picture, None) or getattr(_rank, panel.picture))(panel.subject, ax=ax)
    else:
        _draw_curves(panel, ax)
    ax.set_title(with_formula(panel.title, _formula_in(panel.title)))
    return ax


def _draw_curves(panel: Panel, ax: Axes) -> None:
    places = sorted({place for x, _ in panel.curves.values() for place in x})
    has_few_points = len(places) <= _FEW_POINTS
    for k, (name, (x, y)) in enumerate(panel.curves.items()):
        style = _STYLES.get(name, "o-" if has_few_points else "-")
        ax.plot(x, y, style, color=colour(k), label=with_formula(name, _formula_in(name)))
    ax.set(xlabel=panel.labels[0], ylabel=panel.labels[1], xscale=panel.scales[0], yscale=panel.scales[1])
    if has_few_points:
        ax.set_xticks(places, [f"{place:g}" for place in places])
        ax.set_xticks([], minor=True)
    if len(panel.curves) > 1:
        legend_outside(ax)


def _formula_in(title: str) -> str:
    """An experiment's titles begin with the activation, up to a comma. Return it if it is a formula in x."""
    start = title.partition(",")[0]
    return start if re.search(r"\bx\b", start) else ""
