"""Pictures of sweeps and of the papers' experiments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes

from condensation.core import SettingError
from condensation.plot import _orientations, _rank
from condensation.plot._style import axes, colour, literal

if TYPE_CHECKING:
    from condensation.verify.experiments import Panel


def phase_diagram(frame: Any, *, value: str = "share_on_lines", ax: Axes | None = None) -> Axes:
    """Draw the mean of a column of a sweep's table over width and initial scale. Select the rows first."""
    if not {"trained_width", "trained_init_std", value} <= set(getattr(frame, "columns", ())):
        raise SettingError(f"The phase diagram needs the table of a sweep, with the column {value!r}.")
    ax, done = axes(ax), frame[frame.verdict != "error"]
    names = [", ".join(map(str, frame[column].unique())) for column in ("activation", "optimizer")]
    ax.set(xlabel="width", ylabel="initial scale", title=literal(" under ".join(names)))
    if len(done):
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
        for k, (name, (x, y)) in enumerate(panel.curves.items()):
            ax.plot(x, y, {"data": ".", "fit": "--"}.get(name, "-"), color=colour(k), label=name)
        ax.set(xlabel=panel.labels[0], ylabel=panel.labels[1], xscale=panel.scales[0], yscale=panel.scales[1])
        if len(panel.curves) > 1:
            ax.legend(fontsize="small")
    ax.set_title(literal(panel.title))
    return ax
