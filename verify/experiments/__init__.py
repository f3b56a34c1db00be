"""The experiments of both papers."""

from condensation.verify.experiments._outcome import Finding, Outcome, Panel, Reproduction, panels_of
from condensation.verify.experiments._reproduce import EXPERIMENTS, reproduce, seed_count

__all__ = ["EXPERIMENTS", "Finding", "Outcome", "Panel", "Reproduction", "panels_of", "reproduce", "seed_count"]
