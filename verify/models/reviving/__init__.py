"""Say why a loss is stuck, and get it moving."""

from condensation.verify.models.reviving._diagnose import diagnose
from condensation.verify.models.reviving._diagnosis import Diagnosis
from condensation.verify.models.reviving._revive import Revival, revive_

__all__ = ["Diagnosis", "Revival", "diagnose", "revive_"]
