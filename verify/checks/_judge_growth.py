"""Judge lines for a layer whose course depends on the whole run. Nothing here trains, or asks a predictor.

Such a layer has no two-layer network that stands for it, so there are no probes and no second runs. Only the long
neurons of the one run count.
"""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.geometry import LEAST_ANGLE, angles_between, degrees, representatives, unit
from condensation.analysis.run import ALIGNED, long_neurons
from condensation.core import Array, counted
from condensation.verify.checks._claim import Claim
from condensation.verify.checks._criteria import CRITERIA
from condensation.verify.checks._judge import Judgement

FRESH_GROWTH = 1.5  # past the size to which a prediction followed a layer. A third of its weights is then new
_TYPICAL = ALIGNED / 2  # the median angle of neurons that are on their lines
_SPARE = 1.25  # times the scatter that was foreseen, which is allowed up to twice that angle
_REST = 5.0  # a neuron rests if the nearest line is so many times as far as it turned in its last such growth
_APPROACHING = 0.85  # of its angle before that growth: a neuron that has come so much nearer is on its way
_FEW = 4  # long neurons, of which even one alone counts as a line


@dataclass(frozen=True, eq=False, kw_only=True)
class Grown:
    """What training showed of one layer. Weights are (m, D)."""

    end: Array  # at the end of the initial stage, or of training if that came first
    earlier: Array  # when it was smaller by the fresh growth
    later: Array | None  # once it had grown so much past the size to which the prediction followed it, if it did
    growth: float  # from the start to ``end``
    is_complete: bool  # training got as far as the prediction looked
    shortfall: str  # why it got no further, with a remedy


def judge_lines(claim: Claim, grown: Grown, scatter: float, unlisted: float) -> Judgement:
    """Refute if neurons rest on another line.

    The neurons were known to miss any line by the angle ``scatter``, and the part ``unlisted`` of them to be on none.
    """
    counts = long_neurons(grown.end)
    angles = claim.angles_to_lines(grown.end[counts])
    distance = angles.min(axis=1, initial=90.0)
    coverage = float(np.mean(distance <= ALIGNED)) if counts.any() else 0.0
    untested = tuple(np.setdiff1d(range(len(claim.lines)), angles.argmin(axis=1)[distance <= ALIGNED]).tolist())

    def inconclusive(reason: str) -> Judgement:
        return Judgement("inconclusive", reason, coverage, untested)

    if grown.growth < CRITERIA.clear_change or not grown.is_complete:
        return inconclusive(f"The layer grew {grown.growth:.3g}-fold, too little to judge. {grown.shortfall}")
    turning = degrees(np.abs((claim.compared(grown.end) * claim.compared(grown.earlier)).sum(axis=1)))[counts]
    strays = (distance > max(ALIGNED, 3 * scatter)) & (_REST * turning < distance)
    n_strays = sum(_groups(grown.end[counts][strays], len(distance)))
    if n_strays > round(unlisted * len(grown.end)):
        where = f"on another line, typically {np.median(distance[strays]):.3g}° from the nearest predicted one"
        return Judgement("refuted", f"{n_strays} of the {len(distance)} long neurons rest {where}.", coverage, untested)
    found = f"The {counted(len(distance), 'long neuron')} ended typically {max(np.median(distance), LEAST_ANGLE):.2g}°"
    found += f" from the {counted(len(claim.lines), 'predicted line')}."
    if claim.contradiction or claim.n_compared < 2:
        return inconclusive(claim.contradiction or "With one weight in each neuron, any neuron is on the line.")
    if np.median(distance) > np.clip(_SPARE * scatter, _TYPICAL, ALIGNED):
        return inconclusive(f"{found} That is not close enough to tell. From smaller weights they may come closer.")
    was = claim.angles_to_lines(grown.earlier[counts]).min(axis=1)
    stay_away = (distance > ALIGNED) & (distance > _APPROACHING * was)
    if np.mean(stay_away) > CRITERIA.most_astray:
        return inconclusive(f"{found} But {stay_away.sum()} of them stayed over {ALIGNED:g}° away.")
    if untested:
        return inconclusive(f"{found} But none came near line {untested[0] + 1}, so nothing shows that it attracts.")
    if grown.later is None:
        return inconclusive(
            f"{found} But the prediction followed the run that far, so that is no evidence. {grown.shortfall}"
        )
    beyond = np.median(claim.angles_to_lines(grown.later[long_neurons(grown.later)]).min(axis=1))
    if beyond > ALIGNED:
        return inconclusive(f"{found} But the prediction followed the run that far. Then they turned {beyond:.2g}°.")
    if grown.later is not grown.end:
        found += f" They stayed there while the layer grew {FRESH_GROWTH:g}-fold past what the prediction followed."
    return Judgement("confirmed", f"{found} Sides and shares are not tested.", coverage, untested)


def judge_count(n_lines: int, grown: Grown, *, is_decided: bool) -> Judgement:
    """Judge a claim without coordinates. One of no lines that ``is_decided`` denies that the layer condenses."""
    rows = grown.end[long_neurons(grown.end)]
    groups = _groups(rows, len(rows))
    has_grown = grown.growth >= CRITERIA.least_growth
    has_condensed = has_grown and sum(groups) >= (1 - CRITERIA.most_astray) * len(rows) > 0
    if not has_condensed:
        found = "The neurons did not gather on lines" if has_grown else f"The layer grew only {grown.growth:.3g}-fold"
        return Judgement("inconclusive", f"{found}. {grown.shortfall if n_lines else 'No line was predicted.'}")
    formed = f"{sum(groups)} of the {len(rows)} long neurons formed {counted(len(groups), 'line')}"
    if len(groups) == n_lines:
        only = "Only that number was predicted, and not where they lie."
        return Judgement("confirmed", f"{formed}. {only}", sum(groups) / len(rows))
    if not (is_decided and grown.is_complete):
        return Judgement("inconclusive", f"{formed}, which the prediction left open. `observed` has them.")
    return Judgement("refuted", f"{formed}, where {n_lines} were predicted.")


def _groups(rows: Array, n_long: int) -> list[int]:
    """Return the sizes of the groups of these rows that lie on one line, and are too large to leave out."""
    u = unit(rows)
    u = u[np.argsort(-(angles_between(u, u, signed=False) <= ALIGNED).sum(axis=1), kind="stable")]
    sizes = np.unique(representatives(u, np.radians(ALIGNED), signed=False), return_counts=True)[1]
    least = 1 if n_long <= _FEW else CRITERIA.smallest_group
    return [int(size) for size in sizes if size >= least and size > CRITERIA.most_astray * n_long]
