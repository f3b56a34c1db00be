"""Lengths, angles and duplicates among directions. Vectors lie along the last axis."""

import numpy as np

from condensation.core import Array, Indices

LEAST_ANGLE = 1e-6  # degrees; a cosine in float64 tells no smaller one from 0


def length(v: Array) -> Array:
    """Return Euclidean norms, without the overflow or underflow of squaring."""
    squares = np.einsum("...i,...i->...", v, v)
    if squares.size and squares.min() > 1e-280 and squares.max() < 1e280:
        return np.asarray(np.sqrt(squares))
    peak = np.abs(v).max(axis=-1, initial=0)
    scaled = v / np.where(peak > 0, peak, 1)[..., None]
    return np.asarray(peak * np.sqrt(np.einsum("...i,...i->...", scaled, scaled)))


def unit(v: Array) -> Array:
    """Scale to length 1; zero stays zero."""
    size = length(v)[..., None]
    return np.asarray(v / np.where(size > 0, size, 1))


def degrees(cosines: Array) -> Array:
    return np.asarray(np.degrees(np.arccos(np.clip(cosines, -1, 1))))


def angles_between(u: Array, v: Array, *, signed: bool) -> Array:
    """Return the (len(u), len(v)) angles in degrees between unit rows, as directions or as lines."""
    cosines = u @ v.T
    return degrees(cosines if signed else np.abs(cosines))


def upright(lines: Array) -> Array:
    """Choose the sign of each line so that its first coordinate that is not negligible is positive."""
    first = np.argmax(np.abs(lines) > 1e-8, axis=1)
    return np.asarray(lines * np.where(lines[np.arange(len(lines)), first] < 0, -1, 1)[:, None] + 0.0)


def representatives(rows: Array, tolerance: float, *, signed: bool) -> Indices:
    """For each unit row, return the index of the first row within ``tolerance`` radians of it."""
    first = np.arange(len(rows))
    waiting = first.copy()
    while len(waiting):
        cosines = rows[waiting] @ rows[waiting[0]]
        same = (cosines if signed else np.abs(cosines)) >= 1 - tolerance**2 / 2
        same[0] = True
        first[waiting[same]] = waiting[0]
        waiting = waiting[~same]
    return first


def without_coordinates(v: Array, coordinates: tuple[int, ...]) -> Array:
    """Set these coordinates to 0, and scale what is left to length 1."""
    kept = np.ones(v.shape[-1], dtype=bool)
    kept[list(coordinates)] = False
    return unit(v * kept)
