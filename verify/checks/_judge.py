"""Turn a training run into observed lines, and compare them with a prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from condensation.analysis.geometry import angles_between, unit
from condensation.analysis.orientations import Measurement, Prediction, measure_orientations
from condensation.core import Array, Mask, counted
from condensation.verify.checks._plan import Plan
from condensation.verify.checks._record import Record

Verdict: TypeAlias = Literal["confirmed", "refuted", "inconclusive"]

AGREE, DISAGREE = 1.0, 2.0  # degrees; between them nothing is concluded
LEAST_GROWTH = 30.0
_SETTLED, _STILL = 0.5, 0.01  # degrees of late movement
_QUORUM = 0.9
_FEW = 8  # neurons


@dataclass(frozen=True, eq=False)
class Neurons:
    """The neurons of all networks, pooled. Nothing here has seen a prediction."""

    w: Array
    growth: Array
    movement: Array
    grown: Mask

    @staticmethod
    def of(record: Record, *, sharp_kink: bool) -> "Neurons":
        w, growth = record.final.reshape(-1, record.final.shape[-1]), record.growth(record.final).ravel()
        # Shrinking neurons align too, and laggards have not yet. On sharp kinks the pace varies too widely to compare.
        least = LEAST_GROWTH if sharp_kink or record.least_size else max(LEAST_GROWTH, growth.max() ** 0.7)
        grown = (growth >= least) & (np.abs(w).max(axis=1) >= record.least_size)
        return Neurons(w, growth, record.movement().ravel(), grown)

    def __getitem__(self, rows: slice) -> "Neurons":
        return Neurons(self.w[rows], self.growth[rows], self.movement[rows], self.grown[rows])

    def measure(self) -> Measurement:
        """Cluster the neurons that grew and settled, at 0.1° if they have all but stopped, else at 1°."""
        still = np.mean(self.movement[self.grown] < _STILL) > _QUORUM if self.grown.any() else False
        angle = 0.1 if still else 1.0
        counts = self.grown & (self.movement <= angle * _SETTLED)
        return measure_orientations(np.where(counts[:, None], self.w, 0.0), angle=angle)

    def elsewhere(self, angles: Array) -> Mask:
        """Tell which neurons came to rest far from a target, given their angles to it."""
        return np.asarray(self.grown & (angles > DISAGREE) & (self.movement < np.minimum(_SETTLED, angles / 30)))


@dataclass(frozen=True, eq=False)
class Claim:
    """The directions under test."""

    directions: Array
    signed: bool
    undetermined: tuple[int, ...]

    def angles(self, w: Array) -> Array:
        """Return the angles from each row to each direction, and a last column of 180° for 'none'."""
        u, v = (unit(np.delete(rows, self.undetermined, axis=1)) for rows in (w, self.directions))
        return np.column_stack([angles_between(u, v, signed=self.signed), np.full(len(w), 180.0)])


def obstacle(plan: Plan, record: Record, neurons: Neurons, own: Prediction) -> str | None:
    """Say why this run can test no prediction at all, if that is so."""
    if record.interrupted:
        return "Training was interrupted."
    if own.status == "degenerate":
        return "The problem is degenerate, so the leading order predicts no isolated lines to test."
    if plan.init_std < plan.stage.floor / 2:
        return f"Rounding spoils the leading term at this scale. Use an `init_std` above {plan.stage.floor:.1g}."
    if neurons.grown.sum() >= 2 or (not own.n_lines and record.ended.min() > 10 and not record.diverged):
        return None
    if record.diverged:
        return "Training diverged. Lower `lr` or `init_std`, or leave them unset."
    return _too_little_growth(plan, record, neurons)


def _too_little_growth(plan: Plan, record: Record, neurons: Neurons) -> str:
    if neurons.growth.max() > 1e4 and neurons.grown.sum() < _FEW:
        return "Too few neurons grew to show a line. Raise `width` or `n_networks`."
    if neurons.growth.max() > 1e4 and plan.lr and not record.exhausted:
        return f"Neurons grew but did not settle, as happens in unstable steps. Lower `lr` ({plan.lr:g})."
    growth = f"Neurons grew at most {neurons.growth.max():.3g}-fold, too little to align,"
    if neurons.growth.max() ** plan.gap > 1e4:
        growth = f"Neurons grew {neurons.growth.max():.3g}-fold, but had not settled"
    if record.exhausted and neurons.growth.max() > 1e4:
        return f"Neurons grew, but some had not settled after {plan.most_steps} steps. Raise `steps`."
    if record.exhausted:
        return f"{growth} in {plan.most_steps} steps. Raise `steps` or `lr`, or leave both unset."
    if plan.init_std <= plan.stage.floor:
        return (
            f"{growth} for a gap of {plan.gap:.2g}, and rounding allows no smaller start. Try another σ of the same p."
        )
    return f"{growth} before the initial stage ended. Lower `init_std` ({plan.init_std:.2g}), or `lr` if you set it."


def judge(
    claim: Claim,
    neurons: Neurons,
    observed: Measurement,
    own: Prediction,
    plan: Plan,
    record: Record,
    probe: Callable[[Array], list[Neurons]],
) -> tuple[Verdict, str]:
    """Compare. ``own`` gives only the gap and the shares; ``probe`` trains neurons set near directions."""
    from scipy.special import bdtrc

    angles, grown = claim.angles(neurons.w), neurons.grown
    nearest, total = angles.min(axis=1), int(grown.sum())
    if not total:
        if len(claim.directions):
            return "refuted", "No neuron grew, though lines were predicted."
        return "confirmed", "No neuron grew, as predicted."
    # A slow drift across a nearly flat landscape looks like rest, so refuting takes growth to match the gap.
    decisive = np.median(neurons.growth[grown]) ** plan.gap >= LEAST_GROWTH
    strays, problem = neurons.elsewhere(nearest), plan.stage.problem
    # At a maximum the turning dies out as growth^(−gap). One that goes on may be the crossing of a flat shoulder.
    died_out = neurons.movement < np.maximum(_STILL, 90 * np.maximum(neurons.growth, 1) ** (-2 * plan.gap / 3))
    resting = strays & (died_out | problem.adam | problem.sharp_kink)
    unlisted = 0.0 if own.complete or not (nearest[grown] > AGREE).any() else own.unlisted_share
    chance = min(1.0, 1.5 * unlisted / max(unlisted + own.shares.sum(), 1e-9) + 0.003) if unlisted else 0.0
    excused = bdtrc(strays.sum() - 1, total, chance) > 1e-4
    if decisive and strays.sum() >= 2 and not excused:
        if resting.sum() < 2:
            return "inconclusive", (
                f"{strays.sum()} of the {total} neurons that grew linger where nothing was predicted, still turning."
            )
        return "refuted", (
            f"{strays.sum()} of the {total} neurons that grew came to rest where nothing was predicted, "
            f"typically {np.median(nearest[strays]):.3g}° from the nearest prediction."
        )

    listed = grown & ~(resting & excused)
    agree = listed & (nearest <= AGREE)
    on_lines = observed.labels[listed & (observed.labels >= 0)]
    errors = [np.median(nearest[listed & (observed.labels == k)]) for k in np.unique(on_lines)]
    if not errors or agree.sum() < _QUORUM * listed.sum() or not decisive:
        if np.mean(neurons.movement[grown] <= _SETTLED) < _QUORUM or not decisive or total < _FEW:
            return "inconclusive", _too_little_growth(plan, record, neurons)
        return (
            "inconclusive",
            f"Only {agree.sum()} of the {total} neurons that grew are within {AGREE:g}° of the prediction.",
        )
    if max(errors) > AGREE:
        return ("inconclusive", f"A trained line is {max(errors):.3g}° from the prediction, and may still be moving.")

    seen = np.unique(angles[agree].argmin(axis=1))
    between = claim.angles(claim.directions)[:, :-1] + 180 * np.eye(len(claim.directions))
    if between.min() < 2 * observed.angle and not problem.sharp_kink:
        return "inconclusive", f"Two predicted lines are {between.min():.2g}° apart, too close to tell apart."
    unseen = np.setdiff1d(np.arange(len(claim.directions)), seen)
    rare = 0
    if len(unseen) and (problem.sharp_kink or problem.adam):
        # Finite steps hop out of a shallow maximum, so a probe cannot test one that takes next to no neurons.
        same = claim.angles(own.orientations)[:, unseen] < 0.1
        known, expected = same.any(axis=0), own._tally[:-1] @ same * len(neurons.w)
        rare, unseen = int(np.sum(known & (expected < _FEW))), unseen[~known | (expected >= _FEW)]
    undecided = 0
    for k, probes in zip(unseen, probe(claim.directions[unseen]) if len(unseen) else [], strict=True):
        away = claim.angles(probes.w)
        if (probes.grown & (away[:, k] <= AGREE) & (away.argmin(axis=1) == k)).any():
            continue
        if (probes.elsewhere(away[:, k]) | (probes.growth < 0.01) | (problem.sharp_kink & (probes.growth < 2))).all():
            return ("refuted", f"No neuron found predicted direction {k + 1}, and neurons set beside it left it.")
        undecided += 1
    if undecided:
        return ("inconclusive", f"No neuron found {counted(undecided, 'predicted direction')}, nor did probes settle.")
    reason = (
        f"{agree.sum()} of the {total} neurons that grew lie on the prediction, every line within {max(errors):.1g}°."
    )
    if len(unseen):
        reason += f" No random neuron found {counted(len(unseen), 'direction')}, but neurons set nearby stayed."
    if rare:
        reason += f" Too few neurons were due on {counted(rare, 'further direction')} for a test."
    if claim.undetermined:
        reason += " Undetermined coordinates were left out, so the count of lines is not tested."
    return "confirmed", reason
