"""Data intake: arrays, tables and files."""

from condensation.analysis.data._dataset import (
    IGNORED_LABEL,
    DataLike,
    Dataset,
    input_matrix,
    largest_inputs,
    scale_doubts,
)
from condensation.analysis.data._faults import ColumnsError
from condensation.analysis.data._read import read_data
from condensation.analysis.data._samples import SAMPLES
from condensation.analysis.data._table import Target

__all__ = [
    "IGNORED_LABEL",
    "SAMPLES",
    "ColumnsError",
    "DataLike",
    "Dataset",
    "Target",
    "input_matrix",
    "largest_inputs",
    "read_data",
    "scale_doubts",
]
