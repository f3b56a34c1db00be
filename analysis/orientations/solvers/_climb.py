"""Climb from many directions at once to local maxima of a landscape."""

from dataclasses import replace

import numpy as np

from condensation.analysis.geometry import length, representatives
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._landscape import Landscape
from condensation.core import Array, Mask

_NEWTON_DIM = 32  # above this, Hessians cost too much to form for every start
KINK_ANGLE = 0.01  # radians within which the maxima that crowd on sharp kinks count as one
_SOFTNESS = (1e-4, 1e-5, 1e-6, 1e-7, 1e-8)  # radians; any wider, and many maxima melt into their neighbours

_BUDGET = 2e8  # directions × the cost of one step


def affordable(form: Form, least: int, most: int, *, cost: float = 1) -> int:
    """Return how many directions can be followed at once within a few seconds."""
    newton_step = min(form.dim, _NEWTON_DIM) ** 3 * 10
    return int(np.clip(_BUDGET / (cost * len(form.x) * max(form.dim, form.outputs) + newton_step), least, most))


def settle(landscape: Landscape, w: Array) -> Array:
    """Move neurons that have all but arrived onto their maxima.

    On sharp kinks Newton's method follows a kink that is rounded off less and less. Adam is left where it
    is there: its moments average over both sides of a kink, so it rests beside the cube's maximum.
    """
    form = landscape.form
    if not form.sharp_kink:
        return climb(landscape, w, radius=0.03)[0]
    w = landscape.place(w)
    if landscape.on_cube or form.dim > _NEWTON_DIM:
        return w
    ends = _sharpen(landscape, w, _SOFTNESS, 3200)[0]  # enough steps for half a turn
    # A neuron that moved far was still on its way, or sat on a maximum so shallow that the rounded kinks no longer
    # have it. A climb with the kinks rounded less tells which.
    far = np.flatnonzero(length(ends - w) > KINK_ANGLE)
    near, converged = _sharpen(landscape, w[far], _SOFTNESS[2:], 100)
    stays = converged & (length(near - w[far]) < KINK_ANGLE)
    ends[far[stays]] = near[stays]
    return ends


def _sharpen(landscape: Landscape, w: Array, angles: tuple[float, ...], steps: int) -> tuple[Array, Mask]:
    """Climb with the kinks rounded off over each angle in turn. The first climb, of ``steps``, does the travelling."""
    which, arrived = np.arange(len(w)), np.ones(len(w), dtype=bool)
    for k, angle in enumerate(angles):
        kept, inverse = np.unique(representatives(w, angle, signed=True), return_inverse=True)
        soft = replace(landscape, form=landscape.form.softened(angle))
        w, converged = newton(soft, w[kept], radius=10 * angle if k else 1e-3, steps=60 if k else steps)
        which = inverse[which]
        arrived = arrived if k else converged[which]
    return w[which], arrived


def climb(landscape: Landscape, starts: Array, *, radius: float) -> tuple[Array, Mask]:
    """Return where each start ends, and whether it converged. No first step is longer than ``radius``."""
    w = landscape.place(starts)
    if landscape.form.dim > _NEWTON_DIM:
        w = _ascend(landscape, w, radius, 400, 1e-6)
    elif radius > 0.1:  # cheap steps bring most starts together, and Newton's method takes the rest
        w = _ascend(landscape, w, radius, 40, 1e-3)
    first = representatives(landscape.form.fingerprint(w), 1e-3, signed=True)
    distinct, which = np.unique(first, return_inverse=True)
    ends, converged = newton(landscape, w[distinct], radius=radius)
    return ends[which], converged[which]


def _ascend(landscape: Landscape, w: Array, radius: float, steps: int, tolerance: float) -> Array:
    """Take gradient steps of Barzilai–Borwein length, refusing any that loses height."""
    form, w = landscape.form, w.copy()
    a, height, slope = landscape.slope(w)
    size = length(slope)
    step = radius / np.maximum(size, 1e-300)
    for _ in range(steps):
        i = np.flatnonzero((size > tolerance * np.abs(height)) & (step * size > 1e-12))
        if not len(i):
            break
        trial = landscape.retract(w[i] + step[i, None] * slope[i])
        new_a, new_height, new_slope = landscape.slope(trial)
        better = (new_height >= height[i]) & ((new_a * a[i])[:, 0] > 0 if form.outputs == 1 else True)
        moved, new_size, change = step[i] * size[i], length(new_slope), length(new_slope - slope[i])
        step[i] = np.where(better, np.minimum(moved / (change + 1e-300), radius / (new_size + 1e-300)), step[i] / 4)
        i = i[better]
        w[i], a[i], height[i], slope[i] = trial[better], new_a[better], new_height[better], new_slope[better]
        size[i] = new_size[better]
    return w


def newton(landscape: Landscape, w: Array, *, radius: float, steps: int = 150) -> tuple[Array, Mask]:
    """Take trust-region Newton steps that go uphill along every axis of the Hessian, to machine precision."""
    form, w = landscape.form, w.copy()
    converged = np.zeros(len(w), dtype=bool)
    reach = np.full(len(w), radius)
    held = landscape.on_cube or form.outputs == 1  # so that a long step cannot cross to a lobe of the other sign
    for part in form.blocks(len(w), form.dim**2):
        i = np.arange(len(w))[part]
        for _ in range(steps):
            if not len(i):
                break
            a, height, slope = landscape.slope(w[i])
            if landscape.on_cube and not (moving := slope.any(axis=1)).all():  # a corner needs no Hessian
                converged[i[~moving]] = True
                i, a, height, slope = i[moving], a[moving], height[moving], slope[moving]
            curvature, axes = landscape.curvature(w[i], a, height, slope)
            pull = np.einsum("mij,mi->mj", axes, slope)
            stiffness = np.abs(curvature) + np.abs(pull) / reach[i, None] + 1e-13 * np.abs(height[:, None])
            move = pull / np.maximum(stiffness, 1e-300)
            trial = landscape.retract(w[i] + np.einsum("mij,mj->mi", axes, move))
            gain = ((a * form.values(trial)).sum(axis=1) if held else landscape.height(trial)) - height
            promised = (pull * move).sum(axis=1)
            done = promised <= 1e-15 * form.magnitude(w[i])
            better = (gain > 0) | (done & (length(move) < 1e-4))
            w[i[better]] = trial[better]
            grown = np.where(gain > promised / 4, np.minimum(2 * reach[i], radius), reach[i])
            reach[i] = np.where(better, grown, np.minimum(reach[i], np.abs(move).max(axis=1)) / 4)
            converged[i] = done
            i = i[~done]
    if landscape.on_cube and (faint := length(form.sample.T) < 1e-6 * length(form.sample.T).max()).any():
        slope = landscape.slope(w)[2]  # such inputs do not show in the height, but Adam follows their signs too
        w = np.where(faint & (slope != 0), np.sign(slope), w)
    return w, converged


def gaps(landscape: Landscape, w: Array) -> tuple[Array, Array]:
    """Return how fast each maximum attracts, and its softest direction.

    Near the maximum a neuron's angle to it falls as growth^(−gap).
    """
    form, (a, height, slope) = landscape.form, landscape.slope(w)
    gap, softest = np.ones(len(w)), np.zeros_like(w)
    curved = np.flatnonzero(landscape.free(w, slope).any(axis=1)) if landscape.on_cube else np.arange(len(w))
    for part in form.blocks(len(curved), form.dim**2):
        i = curved[part]
        curvature, axes = landscape.curvature(w[i], a[i], height[i], slope[i])
        gap[i], softest[i] = -curvature[:, -1] / (form.order * height[i]), axes[:, :, -1]
    # A readout that has to turn as well slows the approach, by half at most.
    return gap / (2 if form.outputs > 1 and not landscape.on_cube else 1), softest
