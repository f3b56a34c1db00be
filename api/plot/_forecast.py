"""Pictures of a forecast, alone or beside the trained run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from condensation.analysis.forecast import Forecast, LossForecast, Plateau
from condensation.core import Indices
from condensation.plot._style import (
    WIDE_RANGE,
    axes,
    colour,
    layer_styles,
    legend_columns,
    legend_outside,
    require,
    size_in_letters,
    steps_along_x,
)

if TYPE_CHECKING:
    from condensation.verify import ForecastVerification, ModelForecast

_LABEL_WIDTH, _LABEL_HEIGHT = 4.5, 3.5  # of a plateau's label, in sizes of the font; a narrower one gets its number
_MOST_SHIFT, _FEW_LAYERS = 0.6, 4  # of a rank, between the first layer and the last, from so many layers on
_TRAINED: dict[str, Any] = {"color": colour(4), "linewidth": 5, "alpha": 0.6, "label": "trained"}
_FORECAST: dict[str, Any] = {"color": "black", "linewidth": 1.3, "label": "forecast"}


def forecast_loss(result: Forecast | ModelForecast | ForecastVerification, *, ax: Axes | None = None) -> Axes:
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
    room = _LABEL_HEIGHT / max(size_in_letters(ax)[1] - 2 * _LABEL_HEIGHT, _LABEL_HEIGHT)  # over the curve's height
    if ax.get_yscale() == "log":
        ax.set_ylim(shown.min() / 2, shown.max() * (shown.max() / shown.min()) ** room)
    else:
        lowest = min(0, 1.05 * shown.min())
        ax.set_ylim(lowest, lowest + ((1 + room) * (shown.max() - lowest) or 1))
    if isinstance(forecast, Forecast) and forecast.spread is not None:
        for k, (plateau, ends) in enumerate(zip(forecast.plateaus, forecast.spread.drop_steps, strict=False)):
            label = None if k else "80% of starts"
            within = np.minimum(ends, 2 * ax.get_xlim()[1])
            ax.plot(within, np.full(2, plateau.drop_loss), "|-", color=colour(0), label=label)
    _label_plateaus(forecast, ax)
    ax.set(ylabel="loss")
    ax.legend(fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=legend_columns(ax), frameon=False)
    return ax


def forecast_rank(result: Forecast | ModelForecast | ForecastVerification, *, ax: Axes | None = None) -> Axes:
    """Draw each hidden layer's forecast ε-rank, over the trained one if there is one.

    >>> import condensation as c
    >>> run = c.forecast("x^2", "sample:fig5", lr=0.1, width=4, init_std=0.03, steps=1000, n_runs=1)
    >>> ax = c.plot.forecast_rank(run)
    """
    forecast, check = _parts(result)
    ax = _frame(forecast, check, ax)
    ranks, trained = _by_layer(forecast), {} if check is None else _by_layer(check)
    highest = max((one[forecast.steps <= ax.get_xlim()[1]].max() for one in ranks.values()), default=0)
    styles = [_FORECAST] if isinstance(forecast, Forecast) else layer_styles(ranks)
    # Layers of equal rank would hide each other, so each is drawn a little higher than the one before.
    shifts = _MOST_SHIFT * (np.arange(len(ranks)) - (len(ranks) - 1) / 2) / max(len(ranks), _FEW_LAYERS)
    for (name, own), style, shift in zip(ranks.items(), styles, shifts, strict=True):
        if check is not None:
            faint: dict[str, Any] = _TRAINED | {"color": style["color"], "alpha": 0.2, "label": None}
            ax.step(check.steps, trained[name] + shift, where="post", **_TRAINED if style is _FORECAST else faint)
            highest = max(highest, trained[name].max())
        ax.step(forecast.steps, own + shift, where="post", **style)
    if not isinstance(forecast, Forecast):
        legend_outside(ax)
    ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.set(
        ylabel=f"ε-rank\nε = {forecast.eps:g}",
        ylim=(-0.08 * max(highest, 1), 1.1 * max(highest, 1) + shifts.max(initial=0)),
    )
    return ax


def _parts(result: Any) -> tuple[LossForecast, ForecastVerification | None]:
    require(result, "Forecast", "ModelForecast", "ForecastVerification")
    if isinstance(result, LossForecast):
        return result, None
    return result.forecast, result if len(result.steps) > 1 else None


def _by_layer(result: Any) -> dict[str, Indices]:
    return result.ranks if isinstance(result.ranks, dict) else {"hidden": result.ranks}


def _frame(forecast: LossForecast, check: ForecastVerification | None, ax: Axes | None) -> Axes:
    """Set the axis of steps, shade the plateaus, and mark where the rate is too large."""
    ax = axes(ax)
    last = max(float((check or forecast).steps[-1]), 1.0)
    first_end = float(forecast.plateaus[0].end) if forecast.plateaus else 10.0
    if last > WIDE_RANGE * first_end:
        ax.set_xscale("log")
    steps_along_x(ax)
    ax.set(xlim=(max(1.0, first_end / 10) if ax.get_xscale() == "log" else 0, last))
    for plateau in forecast.plateaus:
        ax.axvspan(float(plateau.start), float(plateau.end), facecolor="0.92", edgecolor="white", linewidth=2)
    if forecast.unstable_step is not None and forecast.unstable_step < last:
        start = float(forecast.unstable_step)
        ax.axvspan(start, last, facecolor="none", edgecolor=colour(3), hatch="//", linewidth=0, label="lr too large")
    return ax


def _label_plateaus(forecast: LossForecast, ax: Axes) -> None:
    to_axis = ax.transData + ax.transAxes.inverted()
    for number, plateau in enumerate(forecast.plateaus, 1):
        ends = np.clip([float(plateau.start), float(plateau.end)], *ax.get_xlim())
        left, right = to_axis.transform(np.column_stack([ends, np.ones(2)]))[:, 0]
        if right > left:
            active = f"\n{len(plateau.active)} active" if isinstance(plateau, Plateau) else ""
            text = f"plateau {number}{active}" if (right - left) * size_in_letters(ax)[0] > _LABEL_WIDTH else number
            ax.text((left + right) / 2, 0.98, str(text), transform=ax.transAxes, ha="center", va="top", size="small")
