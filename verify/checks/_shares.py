"""Compare the shares of a claim with the counts of trained neurons, allowing for the sampling error of both."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.core import Array, Indices
from condensation.verify.checks._claim import Claim, Shares
from condensation.verify.checks._criteria import Criteria
from condensation.verify.checks._placement import Placement


@dataclass(frozen=True, eq=False)
class Counts:
    """Where the neurons of a standard run ended."""

    on_lines: Indices  # (k,)
    elsewhere: int
    open: int  # neither placed nor failed, so that they may yet end anywhere
    total: int
    scatter: float  # degrees from their lines, within which nearly all of the placed neurons lie


@dataclass(frozen=True)
class Mismatch:
    """The line whose share agrees least."""

    line: int | None  # None for all lines together
    claimed: float
    trained: float
    chance: float  # of so large a difference on any line, if the claim were true


def count_neurons(claim: Claim, placement: Placement, criteria: Criteria) -> Counts:
    neurons = placement.neurons
    # A neuron that lags behind the others has its place all the same, once it has grown and is on a line.
    arrived = ~neurons.failed & (neurons.growth >= criteria.least_growth) & (placement.distance <= criteria.on_line)
    placed = arrived | (neurons.grown & (placement.distance <= criteria.off_line))
    lines = claim.line_of[placement.angles[placed].argmin(axis=1)] if placed.any() else claim.line_of[:0]
    return Counts(
        on_lines=np.bincount(lines, minlength=len(claim.lines)),
        elsewhere=int(placement.stray.sum()),
        open=int(np.sum(~(placed | placement.stray | neurons.failed))),
        total=len(placed),
        scatter=float(np.quantile(placement.distance[placed], 1 - criteria.most_astray)) if placed.any() else 0.0,
    )


def worst_mismatch(claim: Claim, shares: Shares, counts: Counts, criteria: Criteria) -> Mismatch:
    """Test each line, with a correction for their number. Lines too close to tell apart are tested together."""
    from scipy.sparse.csgraph import connected_components

    too_close = np.clip(2 * counts.scatter, criteria.settled, criteria.off_line)  # their groups of neurons overlap
    first, second = np.nonzero(claim.angles(claim.directions) <= too_close)
    together = np.zeros((len(claim.lines), len(claim.lines)), dtype=bool)
    together[claim.line_of[first], claim.line_of[second]] = True
    n_groups, group = connected_components(together)
    claimed = np.bincount(group, shares.on_lines)
    trained = np.bincount(group, counts.on_lines)
    too_many = chance_of_at_least(trained, counts.total, claimed, shares.n_simulated)
    not_there = counts.total - trained - counts.open
    too_few = chance_of_at_least(not_there, counts.total, 1 - claimed, shares.n_simulated)
    chances = 2 * n_groups * np.minimum(too_many, too_few)
    worst = int(chances.argmin())
    line = int(np.flatnonzero(group == worst)[0])
    return Mismatch(line, float(claimed[worst]), float(trained[worst] / counts.total), float(chances[worst]))


def growing_mismatch(shares: Shares, counts: Counts) -> Mismatch:
    """Test the part of all neurons that is said to grow, on listed lines or not."""
    claimed = float(shares.on_lines.sum() + shares.unlisted)
    trained = int(counts.on_lines.sum()) + counts.elsewhere
    too_many = chance_of_at_least(trained, counts.total, claimed, shares.n_simulated)
    too_few = chance_of_at_least(counts.total - trained - counts.open, counts.total, 1 - claimed, shares.n_simulated)
    return Mismatch(None, claimed, trained / counts.total, float(2 * min(too_many, too_few)))


def chance_of_at_least(count: Any, total: int, share: Any, n_simulated: int) -> Array:
    """Return the chance that ``count`` or more of ``total`` neurons do what this share of simulated ones did."""
    from scipy.stats import betabinom

    hits = np.clip(share, 0, 1) * n_simulated
    # Half a neuron on each side (Jeffreys' prior) allows for what the simulation happened not to see.
    return np.asarray(betabinom.cdf(total - count, total, n_simulated - hits + 0.5, hits + 0.5))
