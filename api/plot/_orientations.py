"""Pictures of activations, predictions and checks by training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from condensation.analysis import Measurement, Prediction
from condensation.analysis.orientations import neuron_directions
from condensation.core import Array, SettingError, counted
from condensation.multiplicity import LeadingTerm, activation_of, leading_part
from condensation.plot._style import COLOURS, GREY, axes, colour, explain, legend_outside, require, short_label, typeset

if TYPE_CHECKING:
    from condensation.verify import LayerCheck, Verification

_MOST_NEURONS = 600
_MOST_NAMED = 16  # coordinates along an axis
_LONGEST_NAME = 20  # of one of those, in letters
_MOST_SPANNING = 12  # rows of a family
_MOST_NAMED_ON_STRIPS = 10


def activation(term: LeadingTerm, *, ax: Axes | None = None) -> Axes:
    """Draw an activation beside its leading term on each side of 0.

    >>> import condensation as c
    >>> ax = c.plot.activation(c.leading_term("x tanh(x)"))
    """
    import torch

    require(term, "LeadingTerm")
    ax, z = axes(ax), np.linspace(-2, 2, 401)
    ax.plot(z, activation_of(term)(torch.from_numpy(z)).numpy(), color=colour(0), label=typeset(term.activation))
    limits = ax.get_ylim()
    ax.plot(z, float(term.value) + leading_part(term, z), "--", color=colour(1), label=_leading_label(term))
    ax.set(xlabel="$x$", ylim=limits, title="Activation")
    legend_outside(ax)
    return ax


def _leading_label(term: LeadingTerm) -> str:
    if term.multiplicity is None:
        return "leading term"
    return "leading term, in " + typeset(f"x^{term.multiplicity}") if term.multiplicity > 1 else "tangent"


def cosine_map(result: Measurement | Verification | LayerCheck, *, ax: Axes | None = None) -> Axes:
    """Draw the cosines between neurons, sorted by line and side. Unassigned neurons come last.

    >>> import condensation as c
    >>> ax = c.plot.cosine_map(c.measure_orientations([[1, 2], [-2, -4], [1, 0], [5, 0]]))
    """
    require(result, "Measurement", "Verification", "LayerCheck")
    found = result if isinstance(result, Measurement) else result.observed
    u, labels = neuron_directions(found), np.where(found.labels < 0, found.n_lines, found.labels)
    along = (u * np.vstack([found.lines, u[:1]])[labels]).sum(axis=1)
    order = np.lexsort((-along, labels))[:: len(u) // _MOST_NEURONS + 1]
    order = order[u[order].any(axis=1)] if u[order].any() else order
    ax = axes(ax)
    image = ax.imshow(u[order] @ u[order].T, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="cosine", shrink=0.8)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    moment = "" if isinstance(result, Measurement) else f" at step {result.observed_step}"
    ax.set(xlabel="neuron, sorted by line", ylabel="neuron", title=f"Cosines{moment}")
    return ax


def _sides(result: Prediction | Verification) -> tuple[Prediction, Measurement | None]:
    require(result, "Prediction", "Verification")
    return (result, None) if isinstance(result, Prediction) else (result.predicted, result.observed)


def direction_field(result: Prediction | Verification, *, ax: Axes | None = None) -> Axes:
    """For one input, draw the field that moves growing neurons, the predicted lines, and trained neurons.

    >>> import condensation as c
    >>> ax = c.plot.direction_field(c.predict_orientations("x tanh(x)", "sample:fig5"))
    """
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
            ax.plot(*rest.T, ".", color=GREY, label="on no line")
    names = [short_label(name if name == "bias" else f"weight of {name}") for name in predicted.coordinates]
    ax.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), aspect="equal", xlabel=names[0], ylabel=names[1])
    ax.set_title("Pull on neurons")
    legend_outside(ax)
    return ax


def lines(result: Prediction | Verification, *, ax: Axes | None = None) -> Axes:
    """Draw the coordinates of the strongest predicted lines, with the trained lines as rings.

    With many coordinates, each line is a strip of colours instead, with the trained one below it.

    >>> import condensation as c
    >>> ax = c.plot.lines(c.predict_orientations("x tanh(x)", "sample:fig3"))
    """
    predicted, observed = _sides(result)
    ax = axes(ax)
    if predicted.families and not predicted.n_lines:
        return _families(ax, predicted)
    if not predicted.n_lines:
        return explain(ax, "No line is predicted. Print the result to see why.")
    if np.isnan(predicted.lines).any():
        return explain(
            ax, f"{counted(predicted.n_lines, 'line')}, in an unknown direction. Print the result to see why."
        )
    shown = predicted.lines[: len(COLOURS)]
    trained = []
    if observed is not None and observed.n_lines:
        nearest = observed.lines[np.abs(shown @ observed.lines.T).argmax(axis=1)]
        trained = list(nearest * np.sign((nearest * shown).sum(axis=1, keepdims=True)))
    if len(predicted.coordinates) <= _MOST_NAMED:
        _lines_as_curves(ax, shown, trained, predicted.coordinates)
    else:
        _lines_as_strips(ax, shown, trained, predicted.coordinates)
    is_all = len(shown) == predicted.n_lines
    ax.set_title("Predicted lines" if is_all else f"The {len(shown)} strongest of {predicted.n_lines} lines")
    return ax


def _families(ax: Axes, predicted: Prediction) -> Axes:
    """Draw the rows that span each family's subspace."""
    shown = predicted.families[: len(COLOURS)]
    rows = np.vstack([family.subspace[:_MOST_SPANNING] for family in shown])
    _lines_as_strips(ax, rows, [], predicted.coordinates)
    starts = np.cumsum([0, *(len(family.subspace[:_MOST_SPANNING]) for family in shown)])
    names = [f"family {k + 1}\ndimension {family.dimension}" for k, family in enumerate(shown)]
    ax.set_yticks((starts[:-1] + starts[1:] - 1) / 2, names)
    ax.hlines(starts[1:-1] - 0.5, *ax.get_xlim(), color="black")
    ax.set_title("Directions that span each family")
    return ax


def _lines_as_curves(ax: Axes, shown: Array, trained: list[Array], coordinates: tuple[str, ...]) -> None:
    for k, line in enumerate(shown):
        ax.plot(line, ".-", color=colour(k), linewidth=1, label=f"line {k + 1}")
    for k, line in enumerate(trained):
        ax.plot(line, "o", color="black", fillstyle="none", label=None if k else "trained")
    ax.axhline(0, color=GREY, linewidth=0.5)
    _name_coordinates(ax, range(len(coordinates)), coordinates)
    ax.set_ylabel("weight")
    ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _lines_as_strips(ax: Axes, shown: Array, trained: list[Array], coordinates: tuple[str, ...]) -> None:
    strips = []
    for k, line in enumerate(shown):
        strips.append((f"line {k + 1}", line))
        if trained:
            strips.append(("trained", trained[k]))
    names, rows = zip(*strips, strict=True)
    largest = np.abs(rows).max()
    image = ax.imshow(rows, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="weight")
    ax.set_yticks(range(len(names)), names)
    # Name the largest entries, as far as their labels stay apart.
    named: list[int] = []
    for k in np.argsort(-np.abs(shown).max(axis=0).round(9), kind="stable").tolist():
        if all(abs(k - other) >= len(coordinates) / _MOST_NAMED_ON_STRIPS for other in named):
            named.append(k)
    _name_coordinates(ax, named, coordinates)
    ax.set_xlabel(f"{len(named)} of {len(coordinates):,} coordinates named")


def _name_coordinates(ax: Axes, places: Sequence[int], coordinates: tuple[str, ...]) -> None:
    names = [short_label(coordinates[k], _LONGEST_NAME) for k in places]
    ax.set_xticks(places, names, rotation=45, ha="right", rotation_mode="anchor", fontsize="small")


def output_fit(result: Verification, *, ax: Axes | None = None) -> Axes:
    """For one input, draw a trained network's output beside its best polynomial of degree p.

    >>> import condensation as c
    >>> check = c.verify_orientations("x tanh(x)", "sample:fig5")
    >>> ax = c.plot.output_fit(check)
    """
    require(result, "Verification")
    if result.curve is None:
        raise SettingError("The output curve needs a finite run on one input. Use `plot.lines`.")
    ax = axes(ax)
    ax.plot(result.curve.x, result.curve.output, color=colour(0), linewidth=3, label="network")
    ax.plot(result.curve.x, result.curve.fit, "--", color=colour(1), label=f"degree-{result.curve.degree} fit")
    ax.set(xlabel=short_label(result.predicted.coordinates[0]), ylabel="output", title="The network's early output")
    legend_outside(ax)
    return ax
