"""One figure with every picture that suits a result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from condensation.core import summary_of
from condensation.plot import _models as models
from condensation.plot import _orientations as orientations
from condensation.plot import _rank as rank
from condensation.plot._alignment import alignment
from condensation.plot._forecast import forecast_loss, forecast_rank
from condensation.plot._kernels import kernels
from condensation.plot._scan import scan
from condensation.plot._studies import draw_panel, phase_diagram
from condensation.plot._style import explain, kind_among, require, short_label, with_formula

_Picture = Callable[..., Axes]
_MOST_LAYERS = 7
_NARROWEST = 3.0  # inches that a picture needs
_FORECAST_PICTURES: list[_Picture] = [forecast_loss, forecast_rank]


def _directions(prediction: Any) -> _Picture:
    has_field = len(prediction.coordinates) == 2 and prediction.status != "followed"
    return orientations.direction_field if has_field else orientations.lines


def _experiment_panels(outcome: Any) -> list[_Picture]:
    from condensation.verify.experiments import panels_of

    return [lambda _, ax, panel=panel: draw_panel(panel, ax) for panel in panels_of(outcome)]


def _check_pictures(check: Any) -> list[_Picture]:
    pictures: list[_Picture] = [_directions(check.predicted), orientations.cosine_map]
    if check.predicted.n_lines:
        pictures.append(alignment)
    if check.curve is not None:
        pictures.append(orientations.output_fit)
    return pictures


def _history_pictures(history: Any) -> list[_Picture]:
    if not len(history.steps):
        return []
    pictures: list[_Picture] = [rank.layer_ranks, rank.spectrum_history]
    if np.isfinite(history.loss).any():
        pictures.insert(0, rank.loss_and_rank)
    return [*pictures, alignment] if np.isfinite(history.angles).any() else pictures


def _layer_pictures(result: Any) -> list[_Picture]:
    predicted = getattr(result, "predicted", result)

    def draw(name: str, _: Any, ax: Axes) -> Axes:
        if name in predicted.kernel_shapes:
            return kernels(result, name, ax=ax)
        picture = _directions(predicted[name]) if predicted is result else orientations.cosine_map
        picture(result.layers[name], ax=ax).set_title(f"Layer {short_label(name)}\n{ax.get_title()}")
        return ax

    return [functools.partial(draw, name) for name in list(predicted)[:_MOST_LAYERS]]


PICTURES: dict[str, Callable[[Any], list[_Picture]]] = {
    "LeadingTerm": lambda _: [orientations.activation],
    "Spectrum": lambda _: [rank.spectrum],
    "Staircase": lambda _: [rank.loss_and_rank, rank.layer_ranks, rank.spectrum_history],
    "MonitorHistory": _history_pictures,
    "LayerPredictions": _layer_pictures,
    "LayerVerification": lambda check: [*_layer_pictures(check), alignment],
    "Inspection": lambda _: [models.layer_sizes, models.layer_spectra],
    "Outcome": _experiment_panels,
    "DataFrame": lambda frame: [
        lambda _, ax, rows=rows: phase_diagram(rows, ax=ax)
        for _, rows in frame.groupby(["data", "optimizer", "activation"], sort=False)
    ],
    "Forecast": lambda _: _FORECAST_PICTURES,
    "ModelForecast": lambda _: _FORECAST_PICTURES,
    "ForecastVerification": lambda _: _FORECAST_PICTURES,
    "Measurement": lambda _: [orientations.cosine_map],
    "Prediction": lambda result: [_directions(result)],
    "Bootstrap": lambda result: [lambda _, ax: _directions(result.predicted)(result.predicted, ax=ax)],
    "LineScan": lambda _: [scan],
    "Verification": _check_pictures,
}


def pictures_of(result: Any) -> list[_Picture]:
    kind = kind_among(result, PICTURES)
    return [] if kind is None else PICTURES[kind](result)


def overview(result: Any, *, figure: Figure | None = None) -> Figure:
    """Draw all the pictures of a result on one figure, and return it.

    A ``figure`` that was given a size keeps it, and a narrow one gets the pictures one above the other.

    >>> import condensation as c
    >>> figure = c.plot.overview(c.predict_orientations("x tanh(x)", "sample:fig5"))
    """
    require(result, *PICTURES)
    pictures = pictures_of(result)
    if figure is None:
        import matplotlib.pyplot as plt

        figure = plt.figure()
    figure.set_layout_engine("constrained")
    if pictures is _FORECAST_PICTURES:
        _one_above_the_other(result, pictures, figure)
    else:
        _in_a_grid(result, pictures, figure)
    if not hasattr(result, "columns"):
        figure.suptitle(with_formula(summary_of(result).title, _activation(result)))
    return figure


def _activation(result: Any) -> str:
    subject = getattr(result, "predicted", None) or getattr(result, "forecast", result)
    return str(getattr(subject, "activation", ""))


def _size_unless_chosen(figure: Figure, width: float, height: float) -> None:
    if np.allclose(figure.get_size_inches(), rcParams["figure.figsize"]):
        figure.set_size_inches(width, height)


def _one_above_the_other(result: Any, pictures: list[_Picture], figure: Figure) -> None:
    _size_unless_chosen(figure, 8, 5.2)
    for picture, ax in zip(pictures, figure.subplots(2, sharex=True, height_ratios=(2.3, 1)), strict=True):
        picture(result, ax=ax).label_outer()


def _in_a_grid(result: Any, pictures: list[_Picture], figure: Figure) -> None:
    pictures = pictures or [lambda _, ax: explain(ax, "There is nothing to draw. Print the result to see why.")]
    count = len(pictures)
    columns = 2 if count == 4 else count if count <= 3 else next((k for k in (4, 5, 3) if count % k == 0), 4)
    scale = 1.0 if count <= 4 else 0.7
    _size_unless_chosen(figure, 0.6 + 5 * scale * columns, 0.3 + 4.3 * scale * math.ceil(count / columns))
    columns = min(columns, max(1, int(figure.get_figwidth() / _NARROWEST)))
    rows = math.ceil(count / columns)
    if columns == 1 < rows:  # shared margins would leave no room between one's labels and another's legend
        places = [part.add_subplot() for part in figure.subfigures(rows, squeeze=False)[:, 0]]
    else:
        places = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
    for picture, ax in zip(pictures, places, strict=True):
        picture(result, ax=ax)
