"""All maxima when weights have two coordinates, with kinks, several outputs or Adam.

Kinks and the corners of the square cut the directions into arcs, on each of which F is a polynomial.
Between the arcs' ends and the roots of a derivative the height is monotone, so those points hold every maximum.
"""

import itertools
import math

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.core import EPS, Array

# The edges of the square, in turn: w = centre + t·along for t from −1 to 1.
_EDGES = np.array([[[1, 0], [0, 1]], [[0, 1], [-1, 0]], [[-1, 0], [0, -1]], [[0, -1], [1, 0]]], dtype=float)
_POINT = 1e-4  # a level stretch shorter than this is one point
# Centred targets make a top coefficient vanish. Raising it to √EPS moves the roots as little as its rounding then does.
_LEAST_TOP = math.sqrt(EPS)


def arc_maxima(landscape: Landscape) -> Maxima:
    form, edges = landscape.form, [_candidates(landscape, *edge) for edge in _EDGES]
    w, height = (np.concatenate(part) for part in zip(*edges, strict=True))
    start = int(height.argmin())
    w, height = np.roll(w, -start, axis=0), np.roll(height, -start)
    tie = 8 * EPS * float(form.magnitude(landscape.place(_EDGES.sum(axis=1))).max())
    rise = np.diff(height, append=height[0])
    moves = np.flatnonzero(np.abs(rise) > tie)
    tops = [(up + 1, down + 1) for up, down in itertools.pairwise(moves.tolist()) if rise[up] > 0 > rise[down]]
    tops = tops if len(moves) else [(0, len(w))]
    best = np.array([first + height[first:end].argmax() for first, end in tops], dtype=int)
    wide = np.array([np.ptp(w[first:end], axis=0).max() > _POINT for first, end in tops], dtype=bool)
    points = landscape.place(w[best])
    real = landscape.height(points) > np.maximum(form.noise(points), tie)
    return Maxima(points[real & ~wide], "a walk over all arcs", True, bool((real & wide).any()))


def _candidates(landscape: Landscape, centre: Array, along: Array) -> tuple[Array, Array]:
    """Return the points of one edge that may be maxima or minima, in order, and their heights."""
    kinks, f = _polynomials(landscape.form, centre, along)
    p = landscape.form.order

    def arc(t: Array) -> Array:
        return f[np.searchsorted(kinks, t, side="right") - 1]

    def at(t: Array) -> Array:
        return np.asarray(np.einsum("mkj,mj->mk", arc(t), t[:, None] ** np.arange(p + 1)))

    t = np.unique(np.concatenate([_with_roots(kinks, f[:, k]) for k in range(f.shape[1])]))
    middle = (t + np.r_[t[1:], 1]) / 2
    g, powers = arc(middle), np.arange(p + 1)
    slope = np.roll(g * powers, -1, axis=2)
    if not landscape.on_cube:  # d/dt of F/(1 + t²)^(p/2) has the sign of F′·(1 + t²) − p·t·F
        slope += np.roll(g * (powers - p), 1, axis=2)
    if landscape.on_cube or g.shape[1] == 1:
        turning = np.einsum("mk,mkj->mj", landscape.readout(at(middle)), slope)
    else:
        turning = np.zeros((len(t), 2 * p + 1))
        for j in powers:
            turning[:, j : j + p + 1] += np.einsum("mk,mkj->mj", g[:, :, j], slope)
    t = _with_roots(t, turning[:, :-1] if landscape.on_cube else turning)
    values = at(t) / (1 if landscape.on_cube else np.hypot(1, t)[:, None] ** p)
    return centre + t[:, None] * along, (landscape.readout(values) * values).sum(axis=1)


def _polynomials(form: Form, centre: Array, along: Array) -> tuple[Array, Array]:
    """Return where each arc of an edge starts, and the coefficients of F in t on it, (arcs, K, p + 1)."""
    p, (alpha, beta) = form.order, np.array([centre, along]) @ form.x.dense().T
    powers = np.stack([math.comb(p, k) * alpha ** (p - k) * beta**k for k in range(p + 1)], axis=1)
    terms = form.r[:, :, None] * powers[:, None]
    left, right = form.kink or (1.0, 1.0)
    crosses = np.flatnonzero((np.abs(alpha) < np.abs(beta)) & (left != right))
    positive = np.where(np.abs(alpha) < np.abs(beta), -beta, alpha) > 0  # at the start of the edge
    first = np.einsum("n,nkj->kj", np.where(positive, right, left), terms)
    crosses = crosses[np.argsort(-alpha[crosses] / beta[crosses])]
    jumps = (np.sign(beta[crosses]) * (right - left))[:, None, None] * terms[crosses]
    f = np.cumsum(np.concatenate([first[None], jumps]), axis=0, dtype=np.longdouble).astype(float)
    starts = np.r_[-1.0, -alpha[crosses] / beta[crosses]]
    last = np.r_[np.diff(starts) > 0, True]
    return starts[last], f[last]


def _with_roots(starts: Array, coefficients: Array) -> Array:
    """Add to the arcs' starts the roots of each arc's polynomial that lie inside it."""
    degree = coefficients.shape[1] - 1
    if degree == 0:
        return starts
    c = coefficients / np.maximum(length(coefficients), 1e-300)[:, None]
    companion = np.tile(np.eye(degree, k=-1), (len(c), 1, 1))
    companion[:, :, -1] = -c[:, :-1] / np.where(np.abs(c[:, -1:]) > _LEAST_TOP, c[:, -1:], _LEAST_TOP)
    t = np.clip(np.linalg.eigvals(companion).real, -2, 2)
    for _ in range(2):  # a tiny top coefficient costs accuracy, which Newton steps restore
        powers = t[:, :, None] ** np.arange(degree + 1)
        value, slope = powers @ c[:, :, None], powers[:, :, :-1] @ (c[:, 1:] * np.arange(1, degree + 1))[:, :, None]
        t -= np.divide(value, slope, out=np.zeros_like(value), where=np.abs(value) < 1e-3 * np.abs(slope))[:, :, 0]
    inside = (t > starts[:, None]) & (t < np.r_[starts[1:], 1][:, None])
    return np.unique(np.r_[starts, t[inside]])
