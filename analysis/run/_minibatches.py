"""Minibatches: which rows a step sees, and what their noise does to Adam's steps."""

from collections.abc import Iterator

import numpy as np

from condensation.core import Array, Indices


def batch_sizes(rows: int, batch_size: int | None, drop_last: bool) -> list[int]:
    """Return the sizes of the batches of one epoch."""
    size = min(batch_size or rows, rows)
    count, rest = divmod(rows, size)
    return [size] * count + ([rest] if rest and not drop_last else [])


def minibatches(rows: int, sizes: list[int], n_networks: int, rng: np.random.Generator) -> Iterator[Indices]:
    """Yield the rows of each step, (networks, batch). Every network shuffles its rows anew for each epoch."""
    in_order = np.tile(np.arange(rows), (n_networks, 1))
    while True:
        yield from np.split(rng.permuted(in_order, axis=1), np.cumsum(sizes), axis=1)[:-1]


def batch_variance(mean: Array, row_mean_square: Array, batch_noise: float) -> Array:
    """Return the variance of a batch's gradient, v·s², from the mean g and the mean square of one row's."""
    return np.asarray(batch_noise * np.maximum(row_mean_square - mean * mean, 0))


def damped_step(mean: Array, row_mean_square: Array, batch_noise: float) -> Array:
    """Return Adam's mean step in units of its rate, g/√(g² + v·s²). Without noise it is the sign of g."""
    size = np.sqrt(mean * mean + batch_variance(mean, row_mean_square, batch_noise))
    return np.asarray(mean / np.where(size > 0, size, 1))
