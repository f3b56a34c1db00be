"""Predict where a network's neurons condense early in training, and how many of them count.

Names that need torch or matplotlib load on first use, so importing this package loads neither.
"""

import importlib
from typing import TYPE_CHECKING, Any

from condensation._report import write_report
from condensation.analysis import (
    Bound,
    Compression,
    Dataset,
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
    read_data,
)
from condensation.analysis.forecast import Forecast, Plateau, Spread, forecast
from condensation.core import (
    ActivationError,
    CondensationError,
    CondensationWarning,
    DataError,
    Interrupted,
    SettingError,
    TheoryError,
)
from condensation.multiplicity import (
    Activation,
    LeadingTerm,
    activation_multiplicity,
    as_activation,
    leading_term,
    taylor,
)

if TYPE_CHECKING:
    from condensation import plot
    from condensation.verify import (
        Finding,
        ForecastVerification,
        Inspection,
        LayerCheck,
        LayerCut,
        LayerPredictions,
        LayerReport,
        LayerVerification,
        Monitor,
        MonitorHistory,
        Outcome,
        Poisson,
        Pruning,
        RandomFeatures,
        Reproduction,
        Staircase,
        Verification,
        init_grid_,
        init_small_,
        init_uniform_density_,
        inspect_model,
        load_sweep,
        predict_layers,
        prune,
        random_features,
        rank_distances,
        reproduce,
        staircase,
        sweep,
        verify_forecast,
        verify_layers,
        verify_orientations,
    )

__all__ = [
    "Activation",
    "ActivationError",
    "Bound",
    "Compression",
    "CondensationError",
    "CondensationWarning",
    "DataError",
    "Dataset",
    "Dependence",
    "Distances",
    "Finding",
    "FixedPoints",
    "Forecast",
    "ForecastVerification",
    "GramAccumulator",
    "Inspection",
    "Interrupted",
    "LayerCheck",
    "LayerCut",
    "LayerPredictions",
    "LayerReport",
    "LayerVerification",
    "LeadingTerm",
    "LossBound",
    "Measurement",
    "Monitor",
    "MonitorHistory",
    "Outcome",
    "Plateau",
    "Poisson",
    "Prediction",
    "Pruning",
    "Quadrature",
    "RandomFeatures",
    "Reproduction",
    "SettingError",
    "Spectrum",
    "Spread",
    "Staircase",
    "TheoryError",
    "Verification",
    "activation_multiplicity",
    "as_activation",
    "compress",
    "epsilon_rank",
    "fixed_point_polynomial",
    "fixed_points",
    "forecast",
    "gram_spectrum",
    "init_grid_",
    "init_small_",
    "init_uniform_density_",
    "inspect_model",
    "leading_term",
    "linear_dependence",
    "load_sweep",
    "loss_bound",
    "measure_orientations",
    "plot",
    "poisson_stability_constant",
    "predict_layers",
    "predict_orientations",
    "prune",
    "quadrature_rule",
    "random_features",
    "rank_distances",
    "read_data",
    "reproduce",
    "staircase",
    "sweep",
    "taylor",
    "verify_forecast",
    "verify_layers",
    "verify_orientations",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("condensation.plot")
    if name in __all__:
        return getattr(importlib.import_module("condensation.verify"), name)
    raise AttributeError(f"module 'condensation' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
