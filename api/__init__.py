"""Predict where a network's neurons condense early in training, and how many of them count.

Names that need torch or matplotlib load on first use, so importing this package loads neither.
"""

import importlib
from typing import TYPE_CHECKING, Any

from condensation.analysis import (
    FixedPoints,
    Measurement,
    Prediction,
    fixed_point_polynomial,
    fixed_points,
    measure_orientations,
    predict_orientations,
)
from condensation.multiplicity import (
    Activation,
    LeadingTerm,
    activation_multiplicity,
    as_activation,
    leading_term,
    taylor,
)
from condensation.multiplicity._errors import (
    ActivationError,
    CondensationError,
    CondensationWarning,
    DataError,
    SettingError,
    TheoryError,
)

if TYPE_CHECKING:
    from condensation import plot
    from condensation.verify import Verification, verify_orientations

__all__ = [
    "Activation",
    "ActivationError",
    "CondensationError",
    "CondensationWarning",
    "DataError",
    "FixedPoints",
    "LeadingTerm",
    "Measurement",
    "Prediction",
    "SettingError",
    "TheoryError",
    "Verification",
    "activation_multiplicity",
    "as_activation",
    "fixed_point_polynomial",
    "fixed_points",
    "leading_term",
    "measure_orientations",
    "plot",
    "predict_orientations",
    "taylor",
    "verify_orientations",
]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("condensation.plot")
    if name in __all__:
        return getattr(importlib.import_module("condensation.verify"), name)
    raise AttributeError(f"module 'condensation' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
