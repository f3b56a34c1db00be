"""Check predicted orientations by training."""

from condensation.verify.checks._claim import Claim
from condensation.verify.checks._closest import (
    WhatHappened,
    agreement_in_words,
    angles_by_step,
    verdict_in_words,
    what_happened,
)
from condensation.verify.checks._criteria import CRITERIA
from condensation.verify.checks._further_runs import FurtherRuns, decide
from condensation.verify.checks._judge import Verdict
from condensation.verify.checks._observed import followed_neurons, median_alignment
from condensation.verify.checks._read_claim import read_claim
from condensation.verify.checks._verification import Verification
from condensation.verify.checks._verify import verify_orientations
from condensation.verify.checks._verify_forecast import ForecastVerification, verify_forecast

__all__ = [
    "CRITERIA",
    "Claim",
    "ForecastVerification",
    "FurtherRuns",
    "Verdict",
    "Verification",
    "WhatHappened",
    "agreement_in_words",
    "angles_by_step",
    "decide",
    "followed_neurons",
    "median_alignment",
    "read_claim",
    "verdict_in_words",
    "verify_forecast",
    "verify_orientations",
    "what_happened",
]
