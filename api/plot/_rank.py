"""Pictures of spectra and of ranks over training."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from condensation.analysis import Spectrum
from condensation.analysis.rank import DEFAULT_EPS
from condensation.plot._style import (
    GREY,
    WIDE_RANGE,
    axes,
    colour,
    layer_styles,
    legend_outside,
    require,
    steps_along_x,
)

if TYPE_CHECKING:
    from condensation.verify import MonitorHistory, Staircase


def spectrum(result: Spectrum, *, eps: float = DEFAULT_EPS, ax: Axes | None = None) -> Axes:
    """Draw the eigenvalues of a Gram matrix against ε and the floor below which they mean nothing.

    >>> import condensation as c
    >>> ax = c.plot.spectrum(c.gram_spectrum([[1, 2], [2, 4], [3, 6.001]]))
    """
    require(result, "Spectrum")
    ax, floor = axes(ax), max(result.precision_floor, result.noise_floor, 1e-300)
    ax.semilogy(np.arange(1, len(result.eigenvalues) + 1), np.maximum(result.eigenvalues, floor / 10), ".-")
    ax.axhline(eps, color=colour(1), linestyle="--", label=f"ε = {eps:g}")
    ax.axhline(floor, color=GREY, linestyle=":", label="rounding")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel="number of the eigenvalue", ylabel="eigenvalue", title="Spectrum of the neurons")
    legend_outside(ax)
    return ax


def loss_and_rank(result: Staircase | MonitorHistory, *, ax: Axes | None = None) -> Axes:
    """Draw the loss with its bound and its plateaus, and the last hidden layer's ε-rank on a second axis.

    >>> import condensation as c
    >>> run = c.staircase("tanh", "sample:three-cosines", steps=50)
    >>> ax = c.plot.loss_and_rank(run)
    """
    from condensation.verify import Staircase

    require(result, "Staircase", "MonitorHistory")
    ax = axes(ax)
    ax.plot(result.steps, result.loss, color="black", label="loss")
    positive = result.loss[result.loss > 0]
    if len(positive) and positive.max() > WIDE_RANGE * positive.min() and not (result.loss < 0).any():
        ax.set_yscale("log")
    limits = ax.get_ylim()
    if isinstance(result, Staircase):
        if np.isfinite(result.lower).any():
            bound = np.where(result.lower > 0, result.lower, np.nan)
            ax.plot(result.steps, bound, "--", color=colour(1), label="lower bound")
    elif result.stage_end:
        ax.axvline(result.stage_end, color=colour(2), linestyle=":", label="initial stage ends")
    for k, plateau in enumerate(result.plateaus):
        ax.axvspan(plateau.start, plateau.end, color="0.92", label=None if k else "plateau")
    ax.plot([], [], color=colour(0), label="ε-rank")
    steps_along_x(ax)
    ax.set(ylabel="loss", ylim=limits, title="Loss and ε-rank")
    second = ax.twinx()
    second.step(result.steps, result.ranks[:, -1], where="post", color=colour(0))
    second.set_ylabel("ε-rank", color=colour(0))
    _scale_for_ranks(second, result.ranks[:, -1])
    legend_outside(ax)
    return ax


def layer_ranks(result: Staircase | MonitorHistory, *, ax: Axes | None = None) -> Axes:
    """Draw the ε-rank of every hidden layer over the steps.

    >>> import condensation as c
    >>> run = c.staircase("tanh", "sample:three-cosines", steps=50)
    >>> ax = c.plot.layer_ranks(run)
    """
    from condensation.verify import Staircase

    require(result, "Staircase", "MonitorHistory")
    ax = axes(ax)
    names = range(1, result.ranks.shape[1] + 1) if isinstance(result, Staircase) else result.layers
    styles = layer_styles(names)
    for ranks, style in zip(result.ranks.T, styles, strict=True):
        ax.step(result.steps, np.where(ranks < 0, np.nan, ranks), where="post", **style)
    _scale_for_ranks(ax, result.ranks)
    steps_along_x(ax)
    ax.set(ylabel="ε-rank", title="ε-rank by layer")
    legend_outside(ax)
    return ax


def spectrum_history(result: Staircase | MonitorHistory, *, ax: Axes | None = None) -> Axes:
    """Draw the last hidden layer's eigenvalues over the steps, with the ε-rank as a line.

    >>> import condensation as c
    >>> run = c.staircase("tanh", "sample:three-cosines", steps=50)
    >>> ax = c.plot.spectrum_history(run)
    """
    require(result, "Staircase", "MonitorHistory")
    ax, top = axes(ax), max(np.nan_to_num(result.eigenvalues).max(), result.eps * 10, 1e-290)
    bottom = max(result.eps * 1e-4, top * 1e-16)
    k, values = np.arange(1, result.eigenvalues.shape[1] + 1), np.maximum(result.eigenvalues.T, bottom)
    mesh = ax.pcolormesh(result.steps, k, values, norm=LogNorm(bottom, top), shading="nearest", rasterized=True)
    ax.step(result.steps, result.ranks[:, -1] + 0.5, where="mid", color="white", linewidth=1)
    ax.figure.colorbar(mesh, ax=ax, label="eigenvalue")
    steps_along_x(ax)
    ax.set(ylabel="number of the eigenvalue", title="Spectrum (white: ε-rank)")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return ax


def _scale_for_ranks(ax: Axes, ranks: np.ndarray) -> None:
    """Count in whole numbers from 0, and leave room above the highest rank."""
    ax.set_ylim(0, 1.08 * ranks.max(initial=1))
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
