"""Predict where a network's neurons condense early in training, and how many of them count.

Names that need torch or matplotlib load on first use, so importing this package loads neither.
"""

import importlib
from typing import TYPE_CHECKING, Any

from condensation.analysis import (
    Compression,
    Dependence,
    Distances,
    FixedPoints,
    GramAccumulator,
    LossBound,
    Measurement,
    Prediction,
    Quadrature,
    Spectrum,
    compress,
    epsilon_rank,
    fixed_point_polynomial,
    fixed_points,
    gram_spectrum,
    linear_dependence,
    loss_bound,
    measure_orientations,
    poisson_stability_constant,
    predict_orientations,
    quadrature_rule,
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
    Interrupted,
    SettingError,
    TheoryError,
)

if TYPE_CHECKING:
    from condensation import plot
    from condensation.verify import (
        Poisson,
        RandomFeatures,
        Staircase,
        Verification,
        init_grid_,
        init_small_,
        init_uniform_density_,
        random_features,
        rank_distances,
        staircase,
        verify_orientations,
    )

__all__ = [
    "Activation",
    "ActivationError",
    "Compression",
    "CondensationError",
    "CondensationWarning",
    "DataError",
    "Dependence",
    "Distances",
    "FixedPoints",
    "GramAccumulator",
    "Interrupted",
    "LeadingTerm",
    "LossBound",
    "Measurement",
    "Poisson",
    "Prediction",
    "Quadrature",
    "RandomFeatures",
    "SettingError",
    "Spectrum",
    "Staircase",
    "TheoryError",
    "Verification",
    "activation_multiplicity",
    "as_activation",
    "compress",
    "epsilon_rank",
    "fixed_point_polynomial",
    "fixed_points",
    "gram_spectrum",
    "init_grid_",
    "init_small_",
    "init_uniform_density_",
    "leading_term",
    "linear_dependence",
    "loss_bound",
    "measure_orientations",
    "plot",
    "poisson_stability_constant",
    "predict_orientations",
    "quadrature_rule",
    "random_features",
    "rank_distances",
    "staircase",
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
