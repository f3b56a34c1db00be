"""Forecast a whole run of a two-layer network: its plateaus, its drops and its ε-rank."""

from condensation.analysis.forecast._forecast import forecast
from condensation.analysis.forecast._plateaus import Plateau
from condensation.analysis.forecast._result import Forecast, setup_of
from condensation.analysis.forecast._seeds import Spread
from condensation.analysis.forecast._words import range_text, step_text

__all__ = ["Forecast", "Plateau", "Spread", "forecast", "range_text", "setup_of", "step_text"]
