"""Data intake: arrays, tables and files."""

from condensation.analysis.data._columns import MOST_ENCODED
from condensation.analysis.data._dataset import (
    DataLike,
    Dataset,
    input_matrix,
    largest_inputs,
    row_weights,
    rows_of_data,
    scale_doubts,
)
from condensation.analysis.data._faults import ColumnsError
from condensation.analysis.data._input_law import as_box
from condensation.analysis.data._population import (
    Population,
    free_parameters,
    is_of_function,
    polynomial_of,
    with_values,
)
from condensation.analysis.data._read import as_population, read_data
from condensation.analysis.data._samples import SAMPLES
from condensation.analysis.data._table import Target

__all__ = [
    "MOST_ENCODED",
    "SAMPLES",
    "ColumnsError",
    "DataLike",
    "Dataset",
    "Population",
    "Target",
    "as_box",
    "as_population",
    "free_parameters",
    "input_matrix",
    "is_of_function",
    "largest_inputs",
    "polynomial_of",
    "read_data",
    "row_weights",
    "rows_of_data",
    "scale_doubts",
    "with_values",
]
