"""Judge a claim that neurons end on families of directions. Heights are computed here, from the data alone."""

import math

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import degrees, length, representatives, unit
from condensation.analysis.run import NeuronPaths, Setup, driving_residual
from condensation.core import Array, counted
from condensation.verify.checks._claim import Claim, Verdict
from condensation.verify.checks._criteria import Criteria
from condensation.verify.checks._placement import Placement

_COINCIDE = 0.05  # degrees. Neurons on one line come closer than this, and few on a family do


def distances_to_families(claim: Claim, setup: Setup, w: Array) -> Array:
    """Return (m, k) angles in degrees: to each subspace, or if larger, the least that explains a wrong height."""
    u, distances = claim.compared(w), []
    heights = _heights(setup, u)
    for subspace, strength in claim.families:
        misfit = np.abs(heights / strength - 1) / setup.order
        by_height = np.degrees(misfit if setup.optimizer.on_cube else np.sqrt(2 * misfit))
        distances.append(np.maximum(degrees(length(u @ subspace.T)), by_height))
    return np.column_stack(distances)


def family_verdict(
    claim: Claim, paths: NeuronPaths, placement: Placement, criteria: Criteria
) -> tuple[Verdict, str, float]:
    """Return the verdict, its reason, and the part of the grown neurons that is on the claim."""
    neurons = placement.neurons
    w, turning = neurons.w[neurons.grown], neurons.turning[neurons.grown]
    to_families, to_lines = distances_to_families(claim, paths.setup, w), claim.angles_to_lines(w)
    distance = np.column_stack([to_families, to_lines]).min(axis=1)
    covered = float(np.mean(distance <= criteria.on_line))
    resting = (distance > criteria.off_line) & (turning < np.minimum(criteria.settled, distance / criteria.rest_ratio))
    if resting.mean() > criteria.most_astray and placement.decisive and paths.is_standard:
        where = f"at least {np.median(distance[resting]):.3g}° from every predicted family and line"
        return "refuted", f"{resting.sum()} of the {len(w)} neurons that grew came to rest {where}.", covered
    named = "predicted family" if len(claim.families) == 1 else f"{len(claim.families)} predicted families"
    named += f" and {counted(len(claim.lines), 'line')}" if len(claim.lines) else ""
    found = f"{round(covered * len(w))} of the {len(w)} neurons that grew lie on the {named}."
    if covered < 1 - criteria.most_astray:
        return "inconclusive", f"Only {found} Start smaller, or train longer.", covered
    off_lines = to_lines.min(axis=1, initial=90.0) > criteria.on_line
    for k, (subspace, _) in enumerate(claim.families):
        on_it = claim.compared(w[(to_families[:, k] <= criteria.on_line) & off_lines]) @ subspace.T
        spread = math.sin(math.radians(criteria.off_line)) * math.sqrt(len(on_it) / len(subspace))
        if not len(on_it) or np.linalg.matrix_rank(on_it, tol=spread) < len(subspace):
            return "inconclusive", f"{found} But they do not fill the subspace of family {k + 1}.", covered
        n_distinct = len(np.unique(representatives(unit(on_it), math.radians(_COINCIDE), signed=False)))
        if n_distinct < max(criteria.fewest_neurons, len(on_it) / 2):
            gather = f"they gather on {counted(n_distinct, 'direction')}, and do not spread over family {k + 1}"
            return "inconclusive", f"{found} But {gather}.", covered
    if (to_lines.min(axis=0, initial=90.0) > criteria.on_line).any():
        return "inconclusive", f"{found} But one of the lines has no neuron.", covered
    return "confirmed", f"{found} They spread over each. Dimensions, sides and shares are not tested.", covered


def _heights(setup: Setup, w: Array) -> Array:
    """Return the size of F, on the sphere or the cube."""
    on_cube = setup.optimizer.on_cube
    w = w / np.abs(w).max(axis=1, keepdims=True) if on_cube else unit(w)
    z = w @ input_matrix(setup.data.x, bias=setup.bias).T
    left, right = setup.factors
    values = (np.where(z > 0, right, left) * z**setup.order) @ driving_residual(setup) / z.shape[1]
    return np.asarray(np.abs(values).sum(axis=1) if on_cube else length(values))
