"""What a result shows of the trained neurons, beside the verdict."""

import numpy as np

from condensation.analysis.orientations import Measurement, measure_orientations
from condensation.analysis.run import ALIGNED, NeuronPaths
from condensation.core import Array, Mask
from condensation.verify.checks._claim import Claim
from condensation.verify.checks._criteria import CRITERIA, Criteria
from condensation.verify.checks._neurons import neurons_of


def observed_lines(paths: NeuronPaths, criteria: Criteria = CRITERIA) -> Measurement:
    """Cluster the neurons that grew, with no sight of a prediction, at an angle that a picture can show.

    Neurons that still turn far more than the typical one are left out, or a trail of them would count as lines.
    """
    neurons = neurons_of(paths, criteria)
    typical_turning = float(np.median(neurons.turning[neurons.grown])) if neurons.n_grown else 0.0
    counts = neurons.grown & (neurons.turning <= max(criteria.on_line, 2 * typical_turning))
    angle = min(max(criteria.off_line, 2 * typical_turning), ALIGNED)
    return measure_orientations(np.where(counts[:, None], neurons.w, 0.0), angle=angle)


def median_alignment(claim: Claim, w: Array) -> float:
    """Return the median |cos| of these rows to the nearest claimed line."""
    angles = claim.angles_to_lines(w).min(axis=1, initial=90.0)
    return float(np.cos(np.radians(np.median(angles))))


def followed_neurons(claim: Claim, paths: NeuronPaths) -> Mask:
    """Return the neurons that grew, or all if none did."""
    grown = neurons_of(paths, CRITERIA, claim.left_out).grown
    return grown if grown.any() else ~grown
