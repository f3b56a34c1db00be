"""Everything torch: networks, training, and comparing them with the theory."""

from condensation.verify.orientations._verification import Verification
from condensation.verify.orientations._verify import verify_orientations

__all__ = ["Verification", "verify_orientations"]
