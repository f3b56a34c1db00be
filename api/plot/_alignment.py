"""The picture of how close neurons came to a prediction over a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from condensation.analysis.geometry import LEAST_ANGLE
from condensation.analysis.run import ALIGNED
from condensation.core import SettingError
from condensation.plot._style import GREY, axes, colour, layer_styles, legend_outside, require, steps_along_x

if TYPE_CHECKING:
    from condensation.verify import LayerVerification, MonitorHistory, Verification


def alignment(result: Verification | LayerVerification | MonitorHistory, *, ax: Axes | None = None) -> Axes:
    """Draw the neurons' median angle to the prediction over the steps, on a log axis, and mark where it is least.

    >>> import condensation as c
    >>> check = c.verify_orientations("x tanh(x)", "sample:fig5")
    >>> ax = c.plot.alignment(check)
    """
    require(result, "Verification", "LayerVerification", "MonitorHistory")
    curves = _curves(result)
    if not curves:
        raise SettingError("This history has no angles. Give the `Monitor` a `prediction`.")
    ax = axes(ax)
    styles = layer_styles(curves)
    for k, (steps, angles) in enumerate(curves.values()):
        closest = np.nanargmin(angles)
        angles = np.maximum(angles, LEAST_ANGLE)
        ax.semilogy(steps, angles, **styles[k])
        if angles[closest] < 90:  # which stands for no line at all
            ax.plot(
                steps[closest], angles[closest], "o", color="black", fillstyle="none", label=None if k else "closest"
            )
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))
    ax.axhline(ALIGNED, color=GREY, linestyle=":", label=f"{ALIGNED:g}°")
    steps_along_x(ax)
    ax.set(ylabel="median, in degrees", title="Angle to the prediction")
    legend_outside(ax, _add_loss(result, ax) if hasattr(result, "history") else [])
    return ax


def _curves(result: Any) -> dict[str, tuple[Any, Any]]:
    from condensation.verify.checks import angles_by_step

    if hasattr(result, "history"):
        return {"angle": angles_by_step(result)}
    if hasattr(result, "predicted"):
        curves = {name: angles_by_step(check) for name, check in result.layers.items()}
        return {name: curve for name, curve in curves.items() if result.layers[name].closest_angle < 90} or curves
    of_layers = zip(result.layers, result.angles.T, strict=True)
    return {name: (result.steps, angles) for name, angles in of_layers if np.isfinite(angles).any()}


def _add_loss(check: Any, ax: Axes) -> list[Any]:
    """Draw the loss on an axis of its own, and return its entry for the legend."""
    history = check.history
    if check.stage_end < check.steps:
        ax.axvline(check.stage_end, color="black", linewidth=0.8, label="initial stage ends")
    right = ax.twinx()
    right.set(ylim=(0, 1.05), ylabel="loss / first loss")
    return list(right.plot(history.steps, history.loss / (history.loss[0] or 1), "--", color=colour(1), label="loss"))
