"""The picture of a convolution's predicted kernels, beside trained ones."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from condensation.analysis.orientations import neuron_directions
from condensation.core import Array, SettingError
from condensation.plot._style import axes, explain, require, short_label

if TYPE_CHECKING:
    from condensation.verify import LayerPredictions, LayerVerification

_MOST_LINES, _MOST_TRAINED, _MOST_CHANNELS = 4, 5, 3


def kernels(result: LayerPredictions | LayerVerification, layer: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a row for each of the strongest lines: its kernel, and then the trained kernels that are nearest to it.

    ``layer`` is the first convolution by default. The first three input channels stand one above the other.
    Trained kernels are turned to the line's sign, and each is scaled to its largest entry.

    >>> import torch
    >>> from torch import nn
    >>> import condensation as c
    >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1))
    >>> images = torch.randn(50, 1, 6, 6)
    >>> predicted = c.predict_layers(c.init_small_(model, std=1e-8), (images, images[:, 0, 0, 0]))
    >>> ax = c.plot.kernels(predicted)
    """
    require(result, "LayerPredictions", "LayerVerification")
    predicted: Any = getattr(result, "predicted", result)
    shapes = predicted.kernel_shapes
    name = next(iter(shapes), "") if layer is None else layer
    if name not in shapes:
        raise SettingError(f"`layer` must be one of the predicted convolutions, which are {list(shapes)}.")
    lines = predicted[name].lines[:_MOST_LINES]
    lines = lines[np.isfinite(lines).all(axis=1)]
    check: Any = None if predicted is result else result.layers[name]
    trained = np.zeros((0, lines.shape[1])) if check is None else neuron_directions(check.observed)
    trained = trained[trained.any(axis=1)]
    nearest = np.abs(trained @ predicted[name].lines.T).argmax(axis=1) if len(lines) else np.zeros(0)
    ax = axes(ax)
    if not len(lines):
        return explain(ax, f"No kernel is predicted for layer {name}.")
    height, width = _tile(np.ones(math.prod(shapes[name])), shapes[name]).shape
    n_channels = shapes[name][0]
    row_height = height + (1 if n_channels == 1 else 2)
    n_columns = 1
    for row, line in enumerate(lines):
        members = trained[nearest == row][:_MOST_TRAINED]
        n_columns = max(n_columns, len(members) + 1)
        for column, w in enumerate([line, *members]):
            tile = _tile(w * np.copysign(1, w @ line), shapes[name])
            left, top = column * (width + 1), row * row_height
            ax.imshow(tile, cmap="RdBu_r", vmin=-1, vmax=1, extent=(left, left + width, top + height, top))
    ax.set(xlim=(-0.5, n_columns * (width + 1) - 0.5), ylim=(len(lines) * row_height - 0.5, -0.5))
    columns = {"predicted": 0.0, "trained": n_columns / 2} if n_columns > 1 else {"predicted": 0.0}
    ax.set_xticks([column * (width + 1) + width / 2 for column in columns.values()], list(columns))
    if n_columns > 1:
        ax.axvline(width + 0.5, color="black", linewidth=0.8)
    ax.set_yticks(np.arange(len(lines)) * row_height + height / 2, [f"line {k + 1}" for k in range(len(lines))])
    if n_channels > 1:
        ax.set_ylabel(f"{min(n_channels, _MOST_CHANNELS)} of {n_channels} channels")
    ax.tick_params(length=0, labelsize="small")
    ax.set_frame_on(False)
    moment = "" if check is None else f" at step {check.observed_step}"
    ax.set(title=f"Kernels of layer {short_label(name)}{moment}", xlabel="red: positive, blue: negative")
    return ax


def _tile(w: Array, shape: tuple[int, ...]) -> Array:
    kernel = w[: math.prod(shape)].reshape(shape)
    channels = kernel[:_MOST_CHANNELS].reshape(min(shape[0], _MOST_CHANNELS), -1, shape[-1])
    with_gaps = np.pad(channels, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, shape[-1])[:-1]
    return np.asarray(with_gaps / (np.abs(kernel).max() or 1))
