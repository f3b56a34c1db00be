"""Check predicted orientations by training."""

from condensation.verify.checks._adam import TINY_EPS
from condensation.verify.checks._judge import LEAST_GROWTH, Claim, Verdict
from condensation.verify.checks._plan import PROTOCOLS
from condensation.verify.checks._verification import Verification
from condensation.verify.checks._verify import verify_orientations

__all__ = ["LEAST_GROWTH", "PROTOCOLS", "TINY_EPS", "Claim", "Verdict", "Verification", "verify_orientations"]
