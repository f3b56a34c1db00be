"""An activation, however given, becomes one exact SymPy object and its leading term."""

from condensation.multiplicity._activation import Activation, ActivationLike, as_activation, with_slope
from condensation.multiplicity._arrays import ArrayActivation, array_function
from condensation.multiplicity._cases import Case, leading_cases
from condensation.multiplicity._functions import X, cancelled, canonical
from condensation.multiplicity._leading import (
    LeadingTerm,
    activation_multiplicity,
    activation_of,
    has_sharp_kink,
    later_terms,
    leading_part,
    leading_term,
)
from condensation.multiplicity._nesting import degree_bound
from condensation.multiplicity._parameters import Formula, Parameters
from condensation.multiplicity._parse import parse_target
from condensation.multiplicity._taylor import taylor

__all__ = [
    "Activation",
    "ActivationLike",
    "ArrayActivation",
    "Case",
    "Formula",
    "LeadingTerm",
    "Parameters",
    "X",
    "activation_multiplicity",
    "activation_of",
    "array_function",
    "as_activation",
    "cancelled",
    "canonical",
    "degree_bound",
    "has_sharp_kink",
    "later_terms",
    "leading_cases",
    "leading_part",
    "leading_term",
    "parse_target",
    "taylor",
    "with_slope",
]
