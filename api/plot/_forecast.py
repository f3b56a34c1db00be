"""Pictures of a forecast, alone or beside the trained run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from condensation.analysis.forecast import Forecast
from condensation.plot._style import WIDE_RANGE, axes, colour, legend_columns, require

if TYPE_CHECKING:
    from condensation.verify import ForecastVerification

_NARROWEST_LABELLED = 0.11  # of the axis; a narrower plateau gets only its number
_TRAINED: dict[str, Any] = {"color": colour(4), "linewidth": 5, "alpha": 0.6, "label": "trained"}
_FORECAST: dict[str, Any] = {"color": "black", "linewidth": 1.3, "label": "forecast"}


def forecast_loss(result: Forecast | ForecastVerification, *, ax: Axes | None = None) -> Axes:
    """Draw the forecast loss with its plateaus, the trained loss if there is one, and the range over starts.

    >>> import condensation as c
    >>> run = c.forecast("x^2", "sample:fig5", lr=0.1, width=4, init_std=0.03, steps=1000, n_runs=1)
    >>> ax = c.plot.forecast_loss(run)
    """
    forecast, check = _parts(result)
    ax = _frame(forecast, check, ax)
    shown = forecast.loss[forecast.steps <= ax.get_xlim()[1]]
    if shown.min() > 0 and shown.max() > WIDE_RANGE * shown.min():
        ax.set_yscale("log")
    if check is not None:
        ax.plot(check.steps, check.loss, **_TRAINED)
    ax.plot(forecast.steps, forecast.loss, **_FORECAST)
    if ax.get_yscale() == "log":
        ax.set_ylim(shown.min() / 2, shown.max() * (shown.max() / shown.min()) ** 0.18)
    else:
        ax.set_ylim(0, 1.2 * shown.max() or 1)
    if forecast.spread is not None:
        for k, (plateau, ends) in enumerate(zip(forecast.plateaus, forecast.spread.drop_steps, strict=False)):
            label = None if k else "80% of starts"
            within = np.minimum(ends, 2 * ax.get_xlim()[1])
            ax.plot(within, np.full(2, plateau.drop_loss), "|-", color=colour(0), label=label)
    _label_plateaus(forecast, ax)
    ax.set(ylabel="loss")
    ax.legend(fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=legend_columns(ax), frameon=False)
    return ax


def forecast_rank(result: Forecast | ForecastVerification, *, ax: Axes | None = None) -> Axes:
    """Draw the hidden layer's forecast ε-rank, and the trained one if there is one.

    >>> import condensation as c
    >>> run = c.forecast("x^2", "sample:fig5", lr=0.1, width=4, init_std=0.03, steps=1000, n_runs=1)
    >>> ax = c.plot.forecast_rank(run)
    """
    forecast, check = _parts(result)
    ax = _frame(forecast, check, ax)
    highest = forecast.ranks[forecast.steps <= ax.get_xlim()[1]].max()
    if check is not None:
        ax.step(check.steps, check.ranks, where="post", **_TRAINED)
        highest = max(highest, check.ranks.max())
    ax.step(forecast.steps, forecast.ranks, where="post", **_FORECAST)
    ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.set(ylabel=f"ε-rank\nε = {forecast.eps:g}", ylim=(-0.08 * max(highest, 1), 1.1 * max(highest, 1)))
    return ax


def _parts(result: Forecast | ForecastVerification) -> tuple[Forecast, ForecastVerification | None]:
    require(result, "Forecast", "ForecastVerification")
    if isinstance(result, Forecast):
        return result, None
    return result.forecast, result if len(result.steps) > 1 else None


def _frame(forecast: Forecast, check: ForecastVerification | None, ax: Axes | None) -> Axes:
    """Set the axis of steps, shade the plateaus, and mark where the rate is too large."""
    ax = axes(ax)
    last = max(float((check or forecast).steps[-1]), 1.0)
    first_end = float(forecast.plateaus[0].end) if forecast.plateaus else 10.0
    if last > WIDE_RANGE * first_end:
        ax.set_xscale("log")
    ax.set(xlabel="step", xlim=(max(1.0, first_end / 10) if ax.get_xscale() == "log" else 0, last))
    for plateau in forecast.plateaus:
        ax.axvspan(float(plateau.start), float(plateau.end), facecolor="0.92", edgecolor="white", linewidth=2)
    if forecast.unstable_step is not None and forecast.unstable_step < last:
        start = float(forecast.unstable_step)
        ax.axvspan(start, last, facecolor="none", edgecolor=colour(3), hatch="//", linewidth=0, label="lr too large")
    return ax


def _label_plateaus(forecast: Forecast, ax: Axes) -> None:
    to_axis = ax.transData + ax.transAxes.inverted()
    for number, plateau in enumerate(forecast.plateaus, 1):
        ends = np.clip([float(plateau.start), float(plateau.end)], *ax.get_xlim())
        left, right = to_axis.transform(np.column_stack([ends, np.ones(2)]))[:, 0]
        if right > left:
            text = f"plateau {number}\n{len(plateau.active)} active" if right - left > _NARROWEST_LABELLED else number
            ax.text((left + right) / 2, 0.98, str(text), transform=ax.transAxes, ha="center", va="top", size="small")
