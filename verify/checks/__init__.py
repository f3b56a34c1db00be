"""Check predicted orientations by training."""

from condensation.verify.checks._claim import Claim, Verdict
from condensation.verify.checks._closest import (
    WhatHappened,
    agreement_in_words,
    angles_by_step,
    verdict_in_words,
    what_happened,
    what_happened_at,
)
from condensation.verify.checks._criteria import CRITERIA
from condensation.verify.checks._further_runs import FurtherRuns, decide
from condensation.verify.checks._judge import Judgement
from condensation.verify.checks._judge_growth import FRESH_GROWTH, Grown, judge_count, judge_lines
from condensation.verify.checks._observed import followed_neurons, median_alignment
from condensation.verify.checks._read_claim import read_claim, read_lines
from condensation.verify.checks._verification import Verification
from condensation.verify.checks._verify import verify_orientations
from condensation.verify.checks._verify_forecast import ForecastVerification, Trainee, verify_forecast

__all__ = [
    "CRITERIA",
    "FRESH_GROWTH",
    "Claim",
    "ForecastVerification",
    "FurtherRuns",
    "Grown",
    "Judgement",
    "Trainee",
    "Verdict",
    "Verification",
    "WhatHappened",
    "agreement_in_words",
    "angles_by_step",
    "decide",
    "followed_neurons",
    "judge_count",
    "judge_lines",
    "median_alignment",
    "read_claim",
    "read_lines",
    "verdict_in_words",
    "verify_forecast",
    "verify_orientations",
    "what_happened",
    "what_happened_at",
]
