"""Climb from many directions at once to local maxima of a landscape."""

from dataclasses import replace

import numpy as np

from condensation.analysis.geometry import length, representatives
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.orientations.solvers._curvature import curvature_at
from condensation.core import Array, Mask, progress

_NEWTON_DIM = 32  # above this, gradient steps do most of a climb
KINK_ANGLE = 0.01  # radians within which the maxima that crowd on sharp kinks count as one
_SOFTNESS = (1e-4, 1e-5, 1e-6, 1e-7, 1e-8)  # radians; any wider, and many maxima melt into their neighbours

_MOST_TURNS = 100
_MET = 1e-3  # radians within which climbs have met, so that one can finish for all
# The longest first step, in radians.
_FAR_RADIUS = 0.3  # from a random start
_NEAR_RADIUS = 0.03  # for a neuron that has all but arrived, and must not jump to another maximum
_WIDE_RADIUS = 0.1  # in high dimension
_LEAST_STEP = 1e-3  # of a coordinate on the cube, from which Newton's method takes over
_STEPS_ON_FACES = 30
# In high dimension a climb has stages. Each ends at a slope, as a part of the height, and joins neurons
# within an angle.
_STAGES = ((1e-2, 0.05), (1e-3, 0.02))
_FEW_DIM = 12  # above this, Newton's method for each of many neurons costs more than gradient steps that join them

_BUDGET = 2e8  # directions × the cost of one step


def affordable(form: Form, least: int, most: int, *, cost: float = 1) -> int:
    """Return how many directions can be followed at once within a few seconds."""
    newton_step = min(form.dim, _NEWTON_DIM) ** 3 * 10
    return int(np.clip(_BUDGET / (cost * len(form.x) * max(form.dim, form.outputs) + newton_step), least, most))


def settle(landscape: Landscape, w: Array, *, roughly: bool = False) -> Array:
    """Move neurons that have all but arrived onto their maxima, or ``roughly`` so near that it is clear which.

    On sharp kinks Newton's method follows a kink that is rounded off less and less. Adam is left where it
    is there: its moments average over both sides of a kink, so it rests beside the cube's maximum.
    """
    form = landscape.form
    if form.order == 1 and not form.kink and landscape.on_cube:
        return _alternate(landscape, w)
    if not form.sharp_kink:
        return _settle_wide(landscape, w, roughly) if form.is_wide else _finish_climb(landscape, w)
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


def _alternate(landscape: Landscape, w: Array) -> Array:
    """Where F is linear, the best corner for a readout is the signs of its gradient. Take those, and that readout."""
    for _ in range(_MOST_TURNS):
        gradient = landscape.compact.form.field_at_best(w, landscape.readout)[2]
        signs = np.sign(gradient) * (np.abs(gradient) > landscape.form.column_noise)
        w, before = landscape.place(np.where(signs.any(axis=1, keepdims=True), signs, w)), w
        if np.array_equal(w, before):
            break
    return w


def _settle_wide(landscape: Landscape, w: Array, roughly: bool) -> Array:
    """Climb on the rough form until neurons have met, and finish one of each group on the exact one."""
    w, which = landscape.place(w), np.arange(len(w))
    if landscape.on_cube:
        return newton(landscape, _follow_signs(landscape.rough, w), radius=_WIDE_RADIUS, steps=_STEPS_ON_FACES)[0]
    for tolerance, angle in _STAGES:
        w = _ascend(landscape.rough, w, _WIDE_RADIUS, tolerance=tolerance)
        twins = representatives(landscape.form.fingerprint(w), angle, signed=not landscape.symmetric)
        kept, inverse = np.unique(twins, return_inverse=True)
        w, which = w[kept], inverse[which]
    return (w if roughly else newton(landscape, w, radius=_WIDE_RADIUS)[0])[which]


def _follow_signs(landscape: Landscape, w: Array) -> Array:
    """Climb on the cube with a step for each coordinate, which grows while its slope keeps its sign (Rprop)."""
    w, steps, before = w.copy(), np.full(w.shape, _WIDE_RADIUS / 10), np.zeros(w.shape)
    i = np.arange(len(w))
    for _ in progress(400 if len(w) else 0, "climbing"):
        signs = np.sign(landscape.slope(w[i])[2])
        agreement = signs * before[i]
        steps[i] = np.minimum(steps[i] * np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1), _WIDE_RADIUS)
        w[i], before[i] = np.clip(w[i] + signs * steps[i], -1, 1), signs
        i = i[(np.abs(signs) * steps[i]).max(axis=1) > _LEAST_STEP]
        if not len(i):
            break
    return landscape.place(w)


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


def climb(landscape: Landscape, starts: Array) -> tuple[Array, Mask]:
    """Return where each start ends, however far from a maximum it is, and whether it converged."""
    w = landscape.place(starts)
    if landscape.form.dim > _NEWTON_DIM:
        w = _ascend(landscape, w, _FAR_RADIUS)
    else:  # a few cheap steps bring most starts together, and Newton's method takes the rest
        w = _ascend(landscape, w, _FAR_RADIUS, steps=40, tolerance=1e-3)
    return _newton_on_distinct(landscape, w, _FAR_RADIUS)


def _finish_climb(landscape: Landscape, w: Array) -> Array:
    """Return the maxima that these neurons are near."""
    w = landscape.place(w)
    most_for_newton_alone = _NEWTON_DIM if landscape.on_cube else _FEW_DIM
    if landscape.form.dim > most_for_newton_alone:
        w = _ascend(landscape, w, _NEAR_RADIUS)
    return _newton_on_distinct(landscape, w, _NEAR_RADIUS)[0]


def _newton_on_distinct(landscape: Landscape, w: Array, radius: float) -> tuple[Array, Mask]:
    first = representatives(landscape.form.fingerprint(w), _MET, signed=True)
    distinct, which = np.unique(first, return_inverse=True)
    ends, converged = newton(landscape, w[distinct], radius=radius)
    return ends[which], converged[which]


def _ascend(landscape: Landscape, w: Array, radius: float, *, steps: int = 400, tolerance: float = 1e-6) -> Array:
    """Take gradient steps of Barzilai–Borwein length that lose no height, until slope ≤ ``tolerance`` × height."""
    ends, moving = w.copy(), np.arange(len(w))
    a, height, slope = landscape.slope(w)
    size = length(slope)
    step = radius / np.maximum(size, 1e-300)
    for _ in progress(steps, "climbing"):
        going = (size > tolerance * np.abs(height)) & (step * size > 1e-12)
        if not going.all():
            ends[moving] = w
            kept = np.flatnonzero(going)
            moving = moving[kept]
            w, a, height, slope, size, step = (part.take(kept, axis=0) for part in (w, a, height, slope, size, step))
        if not len(moving):
            break
        trial = landscape.retract(w + step[:, None] * slope)
        new_a, new_height, new_slope = landscape.slope(trial)
        new_size = length(new_slope)
        new_step = np.minimum(step * size / (length(new_slope - slope) + 1e-300), radius / (new_size + 1e-300))
        is_better = new_height >= height
        if landscape.form.outputs == 1:
            is_better &= (new_a * a)[:, 0] > 0
        if not is_better.all():
            i = np.flatnonzero(~is_better)
            trial[i], new_a[i], new_slope[i] = w[i], a[i], slope[i]
            new_height[i], new_size[i], new_step[i] = height[i], size[i], step[i] / 4
        w, a, height, slope, size, step = trial, new_a, new_height, new_slope, new_size, new_step
    ends[moving] = w
    return ends


def newton(landscape: Landscape, w: Array, *, radius: float, steps: int = 150) -> tuple[Array, Mask]:
    """Take trust-region Newton steps that go uphill along every axis of the Hessian, to machine precision."""
    form, w = landscape.form, w.copy()
    converged = np.zeros(len(w), dtype=bool)
    reach = np.full(len(w), radius)
    held = landscape.on_cube or form.outputs == 1  # so that a long step cannot cross to a lobe of the other sign
    for part in _batches(form, len(w)):
        i = np.arange(len(w))[part]
        for _ in progress(steps, "polishing"):
            if not len(i):
                break
            a, height, slope = landscape.slope(w[i])
            if landscape.on_cube and not (moving := slope.any(axis=1)).all():  # a corner needs no Hessian
                converged[i[~moving]] = True
                i, a, height, slope = i[moving], a[moving], height[moving], slope[moving]
                if not len(i):
                    break
            curvature, axes = curvature_at(landscape, w[i], a, height, slope, for_step=True)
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


def _batches(form: Form, count: int) -> list[slice]:
    """Cut directions into batches whose curvatures fit in memory."""
    return form.blocks(count, max(len(form.x) // 4, 40 * form.dim) if form.is_wide else form.dim**2)


def gaps(landscape: Landscape, w: Array) -> tuple[Array, Array]:
    """Return how fast each maximum attracts, and its softest direction.

    Near the maximum a neuron's angle to it falls as growth^(−gap).
    """
    form, (a, height, slope) = landscape.form, landscape.slope(w)
    gap, softest = np.ones(len(w)), np.zeros_like(w)
    curved = np.flatnonzero(landscape.free(w, slope).any(axis=1)) if landscape.on_cube else np.arange(len(w))
    for part in _batches(form, len(curved)) if len(curved) else ():
        i = curved[part]
        curvature, axes = curvature_at(landscape, w[i], a[i], height[i], slope[i], for_step=False)
        gap[i], softest[i] = -curvature[:, -1] / (form.order * height[i]), axes[:, :, -1]
    # A readout that has to turn as well slows the approach, by half at most.
    return gap / (2 if form.outputs > 1 and not landscape.on_cube else 1), softest
