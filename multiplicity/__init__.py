"""An activation, however given, becomes one exact SymPy object and its leading term."""

from condensation.multiplicity._activation import Activation, ActivationLike, as_activation, with_slope
from condensation.multiplicity._arrays import ArrayActivation
from condensation.multiplicity._functions import X, cancelled, canonical
from condensation.multiplicity._leading import (
    LeadingTerm,
    activation_multiplicity,
    activation_of,
    has_sharp_kink,
    later_terms,
    leading_part,
    leading_term,
    taylor,
)

__all__ = [
    "Activation",
    "ActivationLike",
    "ArrayActivation",
    "LeadingTerm",
    "X",
    "activation_multiplicity",
    "activation_of",
    "as_activation",
    "cancelled",
    "canonical",
    "has_sharp_kink",
    "later_terms",
    "leading_part",
    "leading_term",
    "taylor",
    "with_slope",
]
