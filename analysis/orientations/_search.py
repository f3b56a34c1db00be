"""Find local maxima by climbing from many starts, where no closed form lists them."""

import numpy as np

from condensation.analysis._checks import Array, Mask
from condensation.analysis.orientations._climb import climb, gaps, newton
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._geometry import length, representatives, unit
from condensation.analysis.orientations._landscape import Landscape, Maxima

SAME = 1e-5  # radians within which two ends of a climb are one maximum
_FLAT_GAP = 1e-5
_NUDGE = 0.03
_MOST_STARTS = 4096
_BUDGET = 2e8  # starts × the cost of one step


def affordable(form: Form, least: int, most: int) -> int:
    """Return how many directions can be followed at once within a few seconds."""
    cost = len(form.x) * form.dim + min(form.dim, 32) ** 3 * 10
    return int(np.clip(_BUDGET / cost, least, most))


def distinct(landscape: Landscape, w: Array, tolerance: float = SAME) -> Array:
    first = representatives(landscape.form.fingerprint(w), tolerance, signed=not landscape.symmetric)
    return w[np.unique(first)]


def search_maxima(landscape: Landscape, rng: np.random.Generator) -> Maxima:
    """Double the number of starts until a round finds nothing new, then polish on the full data."""
    quick = landscape.compact
    most = affordable(quick.form, 32, _MOST_STARTS)
    found, used, settled = np.empty((0, landscape.form.dim)), 0, False
    while used < most and not settled:
        count = min(max(used, 128), most - used)
        ends, converged = climb(quick, _starts(landscape.form, count, rng), radius=0.3)
        ends = distinct(landscape, ends[converged])
        before = len(found)
        found = distinct(landscape, np.vstack([found, _above_noise(landscape, ends)]))
        used += count
        settled = len(found) == before and used > count
    found, converged = newton(landscape, found, radius=0.01)
    found, degenerate = _isolated(landscape, distinct(landscape, _above_noise(landscape, found[converged])))
    doubts = []
    if not (settled or degenerate) and len(found) > used / 16:
        doubts = [f"The search was still finding new lines after {used} starts; see `unlisted_share`."]
    return Maxima(found, f"a search from {used} starts", False, degenerate, doubts)


def _starts(form: Form, count: int, rng: np.random.Generator) -> Array:
    """Draw half the starts evenly, and half evenly in whitened coordinates, where weak lines have room."""
    sizes, axes = form.whitening
    white = rng.standard_normal((count // 2, len(sizes))) / sizes @ axes
    return unit(np.vstack([rng.standard_normal((count - len(white), form.dim)), white]))


def _above_noise(landscape: Landscape, w: Array) -> Array:
    return w[landscape.height(w) > landscape.form.noise(w)]


def _isolated(landscape: Landscape, w: Array) -> tuple[Array, bool]:
    """Keep the strict maxima. Where the Hessian cannot tell, step aside and see where the climb ends."""
    gap, softest = gaps(landscape, w)
    doubt = _FLAT_GAP + 10 * landscape.form.noise(w) / landscape.height(w)
    flat = np.abs(gap) <= doubt
    strict, w, softest = w[gap > doubt], w[flat], softest[flat]
    returns: Mask = np.ones(len(w), dtype=bool)
    level: Mask = np.ones(len(w), dtype=bool)
    for side in (-1, 1):
        ends = newton(landscape, landscape.retract(w + side * _NUDGE * softest), radius=_NUDGE)[0]
        rise = landscape.height(ends) - landscape.height(w)
        stays = np.abs(rise) <= 10 * landscape.form.noise(w)
        level &= stays
        returns &= stays & (length(ends - w) < _NUDGE / 2)
    return np.vstack([strict, distinct(landscape, w[returns], _NUDGE)]), bool((level & ~returns).any())
