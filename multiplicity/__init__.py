"""An activation, however given, becomes one exact SymPy object and its leading term."""

from condensation.multiplicity._activation import Activation, as_activation
from condensation.multiplicity._leading import LeadingTerm, activation_multiplicity, leading_term, taylor

__all__ = ["Activation", "LeadingTerm", "activation_multiplicity", "as_activation", "leading_term", "taylor"]
