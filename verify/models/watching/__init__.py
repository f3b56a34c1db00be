"""Look at a model without changing it: inspect it once, or monitor it through training."""

from condensation.verify.models.watching._history import MonitorHistory
from condensation.verify.models.watching._inspect import Inspection, LayerReport, inspect_model
from condensation.verify.models.watching._monitor import Monitor
from condensation.verify.models.watching._processes import Meeting, Processes
from condensation.verify.models.watching._spectra import read_spectra

__all__ = [
    "Inspection",
    "LayerReport",
    "Meeting",
    "Monitor",
    "MonitorHistory",
    "Processes",
    "inspect_model",
    "read_spectra",
]
