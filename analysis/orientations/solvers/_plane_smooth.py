"""All fixed points of a smooth F with one output when weights have two coordinates, repeated roots too."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial as poly

from condensation.analysis.geometry import unit
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.core import EPS, Array, Indices, Mask


@dataclass(frozen=True, eq=False)
class PlaneRoots:
    directions: Array  # (k, 2)
    multiplicities: Indices
    peak: Mask  # F has a local maximum here
    pit: Mask  # F has a local minimum here


def _turning(form: Form, w: Array) -> tuple[Array, Array]:
    """Return dF/dθ at unit rows, and the rounding noise in it."""
    x = form.x.dense()
    z, across = w @ x.T, (w[:, ::-1] * [-1, 1]) @ x.T
    reach, reach_across = np.abs(w) @ np.abs(x).T, np.abs(w[:, ::-1]) @ np.abs(x).T
    slope = form.phi(z, 1)
    noise = np.abs(slope) * reach_across + np.abs(form.phi(z, 2) * across) * reach
    return (slope * across) @ form.r[:, 0], noise @ form.rounding


def _chart(form: Form) -> Array | None:
    """Choose rows (u, v), such that every root is u + t·v for a finite t; ``None`` if F is constant.

    They are taken in whitened coordinates, which keeps the polynomial in t well conditioned.
    """
    sizes, axes = form.whitening
    basis = axes / sizes[:, None] if len(sizes) == 2 else np.eye(2)
    theta = 0.1 + np.pi * np.arange(2 * form.order + 8) / (2 * form.order + 8)
    poles = np.column_stack([np.cos(theta), np.sin(theta)])
    turning, noise = _turning(form, unit(poles @ basis))
    if (np.abs(turning) <= noise).all():
        return None
    pole = poles[np.argmax(np.abs(turning) * (np.abs(turning) > noise) / np.maximum(noise, 1e-300))]
    chart = np.array([[pole[1], -pole[0]], pole]) @ basis
    return np.asarray(chart * [[np.sign(np.linalg.det(chart))], [1]] / np.abs(chart @ form.sample.T).max())


def plane_roots(form: Form) -> PlaneRoots | None:
    """Solve dF/dθ = 0, a polynomial of degree p; return ``None`` if every direction solves it.

    Rounding splits a root of multiplicity m into m roots, some complex. Those between which dF/dθ
    stays within its noise are one root again, at their mean, which rounding hardly moves.
    """
    chart = _chart(form) if form.sample.any() else None
    if chart is None:
        return None
    p, (alpha, beta), gram = form.order, form.x.project(chart), chart @ chart.T
    terms = np.array([math.comb(p, k) * form.r[:, 0] * alpha ** (p - k) * beta**k for k in range(p + 1)])
    q = np.array([gram[0, 0], 2 * gram[0, 1], gram[1, 1]])

    def numerator(f: Array, q: Array, sign: int) -> Array:
        return np.asarray(np.convolve(poly.polyder(f), q) + sign * p / 2 * np.convolve(f, poly.polyder(q)))[: p + 1]

    # d/dt (f / q^(p/2)) has the sign of f′q − (p/2) f q′, whose top coefficient cancels.
    g = numerator(terms.sum(axis=1), q, -1)
    g_noise = 4 * EPS * numerator(np.abs(terms).sum(axis=1), np.abs(q), 1)
    roots = np.sort_complex(poly.polyroots(g))

    def at(t: Array) -> Array:
        return unit(chart[0] + t[:, None] * chart[1])

    def level(t: Array) -> Mask:
        turning, noise = _turning(form, at(t))
        return np.asarray((np.abs(turning) <= noise) | (np.abs(poly.polyval(t, g)) <= poly.polyval(np.abs(t), g_noise)))

    t = np.sort(roots.real[(roots.imag == 0) | (level(roots.real) & level(roots.real + np.abs(roots.imag)))])
    groups = np.split(t, 1 + np.flatnonzero(~level((t[1:] + t[:-1]) / 2))) if len(t) else []
    t, multiplicities = np.array([group.mean() for group in groups]), np.array([len(g) for g in groups], int)
    fences = np.r_[t[:1] - 1 - np.abs(t[:1]), (t[1:] + t[:-1]) / 2, t[-1:] + 1 + np.abs(t[-1:])]
    for _ in range(3):  # Newton steps on the data itself
        norm = np.linalg.norm(chart[0] + t[:, None] * chart[1], axis=1)
        value = _turning(form, at(t))[0] * norm**p * np.linalg.det(chart)
        with np.errstate(divide="ignore", invalid="ignore"):
            better = t - value / poly.polyval(t, poly.polyder(g))
        t = np.where((multiplicities == 1) & (fences[:-1] < better) & (better < fences[1:]), better, t)
    rising = _turning(form, at(fences))[0] > 0
    return PlaneRoots(at(t), multiplicities, rising[:-1] & ~rising[1:], ~rising[:-1] & rising[1:])


def polynomial_maxima(landscape: Landscape) -> Maxima:
    form, method = landscape.form, "roots of one polynomial"
    roots = plane_roots(form)
    if roots is None:
        anywhere = np.array([[0.6, 0.8]])
        level = bool(landscape.height(anywhere)[0] > form.noise(anywhere)[0])
        return Maxima(np.empty((0, 2)), method, complete=True, degenerate=level)
    values, noise = form.values(roots.directions)[:, 0], form.noise(roots.directions)
    above, below = roots.peak & (values > noise), roots.pit & (values < -noise)
    opposite = -roots.directions[below] if form.order % 2 or not landscape.one_sided else np.empty((0, 2))
    return Maxima(np.vstack([roots.directions[above], opposite]), method, complete=True)
