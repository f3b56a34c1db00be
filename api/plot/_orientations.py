"""Pictures of activations, predictions and checks by training."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from condensation.analysis import Measurement, Prediction
from condensation.analysis.orientations import neuron_directions
from condensation.core import SettingError
from condensation.multiplicity import LeadingTerm, activation_of, leading_part
from condensation.plot._style import COLOURS, GREY, axes, colour, literal, require

if TYPE_CHECKING:
    from condensation.verify import LayerCheck, Verification

_MOST_NEURONS = 600


def activation(term: LeadingTerm, *, ax: Axes | None = None) -> Axes:
    """Draw an activation beside its leading term on each side of 0."""
    import torch

    require(term, "LeadingTerm")
    ax, z = axes(ax), np.linspace(-2, 2, 401)
    ax.plot(z, activation_of(term)(torch.from_numpy(z)).numpy(), color=colour(0), label=literal(term.activation))
    limits = ax.get_ylim()
    ax.plot(z, float(term.value) + leading_part(term, z), "--", color=colour(1), label="leading term")
    ax.set(xlabel="x", ylim=limits, title="Activation and leading term")
    ax.legend()
    return ax


def cosine_map(result: Measurement | Verification | LayerCheck, *, ax: Axes | None = None) -> Axes:
    """Draw the cosines between neurons, sorted by line and side. Unassigned neurons come last."""
    require(result, "Measurement", "Verification", "LayerCheck")
    found = result if isinstance(result, Measurement) else result.observed
    u, labels = neuron_directions(found), np.where(found.labels < 0, found.n_lines, found.labels)
    along = (u * np.vstack([found.lines, u[:1]])[labels]).sum(axis=1)
    order = np.lexsort((-along, labels))[:: len(u) // _MOST_NEURONS + 1]
    order = order[u[order].any(axis=1)] if u[order].any() else order
    ax = axes(ax)
    image = ax.imshow(u[order] @ u[order].T, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="cosine", shrink=0.8)
    moment = "" if isinstance(result, Measurement) else f" at step {result.observed_step}"
    ax.set(xlabel="neuron", ylabel="neuron", title=f"Cosines between neurons{moment}")
    return ax


def _sides(result: Prediction | Verification) -> tuple[Prediction, Measurement | None]:
    require(result, "Prediction", "Verification")
    return (result, None) if isinstance(result, Prediction) else (result.predicted, result.observed)


def direction_field(result: Prediction | Verification, *, ax: Axes | None = None) -> Axes:
    """For one input, draw the field that moves growing neurons, the predicted lines, and trained neurons."""
    predicted, observed = _sides(result)
    if len(predicted.coordinates) != 2:
        raise SettingError("The direction field needs weights with two coordinates. Use `plot.lines`.")
    ax = axes(ax)
    grid = np.stack(np.meshgrid(*[np.linspace(-1.15, 1.15, 18)] * 2), axis=-1).reshape(-1, 2)
    ax.quiver(*grid.T, *predicted.field(grid).T, color="0.75", pivot="mid", angles="xy", scale=26)
    for direction in predicted.orientations:
        k = int(np.abs(predicted.lines @ direction).argmax())
        named = k < len(COLOURS) and direction @ predicted.lines[k] > 0
        ax.plot(*np.outer(direction, [0, 2]), color=colour(k), label=f"line {k + 1}" if named else None)
    if observed is not None:
        # Neurons on one line would hide each other, so their distance from 0 is only their number.
        points = neuron_directions(observed) * np.linspace(0.25, 1.1, len(observed.labels))[:, None]
        ax.plot(*points[observed.labels >= 0].T, ".", color="black", label="neurons")
        if len(rest := points[(observed.labels < 0) & points.any(axis=1)]):
            ax.plot(*rest.T, ".", color=GREY, label="unassigned")
    names = [literal(name if name == "bias" else f"weight of {name}") for name in predicted.coordinates]
    ax.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), aspect="equal", xlabel=names[0], ylabel=names[1])
    ax.set_title("Direction field and predicted lines")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax


def lines(result: Prediction | Verification, *, ax: Axes | None = None) -> Axes:
    """Draw the coordinates of the strongest predicted lines, with the trained lines as rings."""
    predicted, observed = _sides(result)
    ax, at = axes(ax), np.arange(len(predicted.coordinates))
    for k, line in enumerate(predicted.lines[: len(COLOURS)]):
        ax.plot(at, line, ".-", color=colour(k), linewidth=1, label=f"line {k + 1}")
        if observed is not None and observed.n_lines:
            nearest = observed.lines[np.abs(observed.lines @ line).argmax()]
            ring = "trained" if k == 0 else None
            ax.plot(at, nearest * np.sign(nearest @ line), "o", color="black", fillstyle="none", label=ring)
    if len(at) <= 25:
        ax.set_xticks(at, [literal(name[:14]) for name in predicted.coordinates], rotation=45, ha="right")
    ax.axhline(0, color=GREY, linewidth=0.5)
    title = "Predicted lines" if predicted.n_lines else "No lines"
    if predicted.n_lines > len(COLOURS):
        title = f"The {len(COLOURS)} strongest of {predicted.n_lines} predicted lines"
    ax.set(ylabel="coordinate of the unit direction", title=title)
    if predicted.n_lines:
        ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax


def output_fit(result: Verification, *, ax: Axes | None = None) -> Axes:
    """For one input, draw a trained network's output beside its best polynomial of degree p."""
    require(result, "Verification")
    if result.curve is None:
        raise SettingError("The output curve needs a finite run on one input. Use `plot.lines`.")
    ax = axes(ax)
    ax.plot(result.curve.x, result.curve.output, color=colour(0), linewidth=3, label="network")
    ax.plot(result.curve.x, result.curve.fit, "--", color=colour(1), label=f"degree-{result.curve.degree} fit")
    ax.set(xlabel=literal(result.predicted.coordinates[0]), title="Output at the end of the stage")
    ax.legend(fontsize="small")
    return ax
