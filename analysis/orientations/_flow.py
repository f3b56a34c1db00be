"""Follow random neurons under the leading-order equations, to see which line takes how many."""

import numpy as np

from condensation.analysis._checks import Array
from condensation.analysis.orientations._climb import climb
from condensation.analysis.orientations._clock import SHRUNK, Clock
from condensation.analysis.orientations._geometry import length
from condensation.analysis.orientations._landscape import Landscape
from condensation.analysis.orientations._search import affordable

_GROWN = 300.0
_MOST_STEPS = 1500


def destinations(landscape: Landscape, rng: np.random.Generator) -> tuple[Array, int]:
    """Return the maxima that the growing neurons reach, a row per neuron, and how many neurons set out."""
    quick = landscape.compact
    count = affordable(quick.form, 100, 2000)
    w = rng.standard_normal((count, quick.form.dim))
    a = rng.standard_normal((count, quick.form.outputs))
    grown = _gradient_flow(quick, w, np.ones_like(a) if landscape.one_sided else a)
    return climb(quick, grown, radius=0.03)[0], count


def _gradient_flow(landscape: Landscape, w: Array, a: Array) -> Array:
    """Integrate da/dt = F(w), dw/dt = ∇(a·F), and return the weights of the neurons that grow."""
    form = landscape.form
    clock, start, finished = Clock(w, form.order, linear=form.order == 1), length(w), []
    for _ in range(_MOST_STEPS):
        dw = form.gradient(w, a)
        da = np.zeros_like(a) if landscape.one_sided else form.values(w)  # δ is far larger than any change
        steps = clock.steps(w, a, dw, da)
        steps[np.isinf(steps)] = 0
        w, a = w + steps[:, None] * dw, a + steps[:, None] * da
        growth = length(w) / start
        finished.append(w[growth >= _GROWN])
        going = (growth < _GROWN) & ((growth > SHRUNK) | (clock.least > 0)) & (steps > 0)
        w, a, start = w[going], a[going], start[going]
        clock.keep(going)
        if not len(w):
            break
    return np.vstack([*finished, w[(a * form.values(w)).sum(axis=1) > 0]])
