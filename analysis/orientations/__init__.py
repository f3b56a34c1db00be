"""The directions that neurons condense on."""

from condensation.analysis.orientations._bootstrap import Bootstrap
from condensation.analysis.orientations._families import Family
from condensation.analysis.orientations._fixed_points import FixedPoints, fixed_point_polynomial, fixed_points
from condensation.analysis.orientations._followed import FollowedPrediction
from condensation.analysis.orientations._formed import Formed, formed_lines
from condensation.analysis.orientations._measure import (
    MOST_PRINTED_LINES,
    Measurement,
    check_angle,
    line_sizes,
    measure_orientations,
    neuron_directions,
    with_names,
)
from condensation.analysis.orientations._neuron_rows import ATTENTION_PARTS, WeightLayout, neuron_rows
from condensation.analysis.orientations._notes import decay_doubts, full_batch_remarks
from condensation.analysis.orientations._order import stronger_order
from condensation.analysis.orientations._outlook import eps_stalls
from condensation.analysis.orientations._predict import (
    predict,
    predict_orientations,
    with_doubts,
    with_order_of,
    with_orders_weighed,
    with_outlook,
)
from condensation.analysis.orientations._prediction import Prediction, given_prediction, limit_strength, printed_order
from condensation.analysis.orientations._scan import LineScan, scan_lines
from condensation.analysis.orientations._shares import Tally

__all__ = [
    "ATTENTION_PARTS",
    "MOST_PRINTED_LINES",
    "Bootstrap",
    "Family",
    "FixedPoints",
    "FollowedPrediction",
    "Formed",
    "LineScan",
    "Measurement",
    "Prediction",
    "Tally",
    "WeightLayout",
    "check_angle",
    "decay_doubts",
    "eps_stalls",
    "fixed_point_polynomial",
    "fixed_points",
    "formed_lines",
    "full_batch_remarks",
    "given_prediction",
    "limit_strength",
    "line_sizes",
    "measure_orientations",
    "neuron_directions",
    "neuron_rows",
    "predict",
    "predict_orientations",
    "printed_order",
    "scan_lines",
    "stronger_order",
    "with_doubts",
    "with_names",
    "with_order_of",
    "with_orders_weighed",
    "with_outlook",
]
