"""Forecast a whole run of a two-layer network: its plateaus, its drops and its ε-rank."""

from condensation.analysis.forecast._curve import (
    LossForecast,
    curve_fields,
    read_steps,
    require_rate,
    stairs_of,
    without_long_tail,
)
from condensation.analysis.forecast._forecast import forecast
from condensation.analysis.forecast._plateaus import LossPlateau, Plateau, last_stretch, plateau_fields
from condensation.analysis.forecast._result import Forecast, setup_of
from condensation.analysis.forecast._seeds import Spread
from condensation.analysis.forecast._words import course_notes, range_text, stall_doubt, step_text, training_in_words

__all__ = [
    "Forecast",
    "LossForecast",
    "LossPlateau",
    "Plateau",
    "Spread",
    "course_notes",
    "curve_fields",
    "forecast",
    "last_stretch",
    "plateau_fields",
    "range_text",
    "read_steps",
    "require_rate",
    "setup_of",
    "stairs_of",
    "stall_doubt",
    "step_text",
    "training_in_words",
    "without_long_tail",
]
