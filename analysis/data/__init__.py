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
from condensation.analysis.data._read import read_data
from condensation.analysis.data._samples import SAMPLES
from condensation.analysis.data._table import Target

__all__ = [
    "MOST_ENCODED",
    "SAMPLES",
    "ColumnsError",
    "DataLike",
    "Dataset",
    "Target",
    "input_matrix",
    "largest_inputs",
    "read_data",
    "row_weights",
    "rows_of_data",
    "scale_doubts",
]
