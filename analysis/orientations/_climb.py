"""Climb from many directions at once to local maxima of a landscape."""

import numpy as np

from condensation.analysis._checks import Array, Mask
from condensation.analysis.orientations._geometry import length, representatives, unit
from condensation.analysis.orientations._landscape import Landscape

_NEWTON_DIM = 32  # above this, Hessians cost too much to form for every start


def climb(landscape: Landscape, starts: Array, *, radius: float) -> tuple[Array, Mask]:
    """Return where each start ends, and whether it converged. No first step is longer than ``radius``."""
    w = landscape.retract(starts)
    if landscape.form.dim <= _NEWTON_DIM:
        return newton(landscape, w, radius=radius)
    w = _ascend(landscape, w, radius)
    first = representatives(landscape.form.fingerprint(w), 1e-3, signed=True)
    distinct, which = np.unique(first, return_inverse=True)
    ends, converged = newton(landscape, w[distinct], radius=radius)
    return ends[which], converged[which]


def _ascend(landscape: Landscape, w: Array, radius: float) -> Array:
    """Take gradient steps of Barzilai–Borwein length, refusing any that loses height."""
    form, w = landscape.form, w.copy()
    a, height, slope = landscape.slope(w)
    step = radius / np.maximum(length(slope), 1e-300)
    for _ in range(400):
        i = np.flatnonzero((length(slope) > 1e-6 * np.abs(height)) & (step * length(slope) > 1e-12))
        if not len(i):
            break
        trial = landscape.retract(w[i] + step[i, None] * slope[i])
        new_a, new_height, new_slope = landscape.slope(trial)
        better = (new_height >= height[i]) & ((new_a * a[i]).sum(axis=1) > 0 if form.outputs == 1 else True)
        secant = length(trial - w[i]) / np.maximum(length(new_slope - slope[i]), 1e-300)
        longest = radius / np.maximum(length(new_slope), 1e-300)
        step[i] = np.where(better, np.minimum(secant, longest), step[i] / 4)
        i = i[better]
        w[i], a[i], height[i], slope[i] = trial[better], new_a[better], new_height[better], new_slope[better]
    return w


def newton(landscape: Landscape, w: Array, *, radius: float, steps: int = 150) -> tuple[Array, Mask]:
    """Take trust-region Newton steps that go uphill along every axis of the Hessian, to machine precision."""
    form, w = landscape.form, w.copy()
    converged = np.zeros(len(w), dtype=bool)
    reach = np.full(len(w), radius)
    for part in form.blocks(len(w), 1 + form.dim**2 // len(form.x)):
        i = np.arange(len(w))[part]
        for _ in range(steps):
            if not len(i):
                break
            a, height, slope = landscape.slope(w[i])
            curvature, axes = landscape.curvature(w[i], a, height)
            pull = np.einsum("mij,mi->mj", axes, slope)
            stiffness = np.abs(curvature) + np.abs(pull) / reach[i, None] + 1e-13 * np.abs(height[:, None])
            move = pull / np.maximum(stiffness, 1e-300)
            trial = landscape.retract(w[i] + np.einsum("mij,mj->mi", axes, move))
            # The readout is held, so that a long step cannot cross to a lobe of the other sign.
            gain, promised = (a * form.values(trial)).sum(axis=1) - height, (pull * move).sum(axis=1)
            done = promised <= 1e-15 * (np.abs(form.phi(w[i] @ form.x.T)) @ length(form.r))
            better = (gain > 0) | (done & (length(move) < 1e-4))
            w[i[better]] = trial[better]
            grown = np.where(gain > promised / 4, np.minimum(2 * reach[i], radius), reach[i])
            reach[i] = np.where(better, grown, np.minimum(reach[i], np.abs(move).max(axis=1)) / 4)
            converged[i] = done
            i = i[~done]
    return w, converged


def gaps(landscape: Landscape, w: Array) -> tuple[Array, Array]:
    """Return how fast each maximum attracts, and its softest direction.

    Near the maximum a neuron's angle to it falls as growth^(−gap).
    """
    a, height, _ = landscape.slope(w)
    curvature, axes = landscape.curvature(w, a, height)
    return -curvature[:, -1] / (landscape.form.order * height), unit(axes[:, :, -1])
