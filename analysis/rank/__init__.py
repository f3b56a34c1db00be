"""The ε-rank of a layer, and what it bounds."""

from condensation.analysis.rank._accumulator import (
    MOST_WIDTH,
    GramAccumulator,
    added_up,
    check_width,
    eigenvalue_spectrum,
    gram_matrix,
)
from condensation.analysis.rank._best_readout import best_squares
from condensation.analysis.rank._bound import Bound, LossBound, loss_bound, poisson_stability_constant
from condensation.analysis.rank._compress import Compression, compress
from condensation.analysis.rank._distances import Distances, rigorous_distances
from condensation.analysis.rank._least_squares import least_squares, least_squares_from_gram
from condensation.analysis.rank._quadrature import Quadrature, data_weights, quadrature_rule
from condensation.analysis.rank._rank import (
    Dependence,
    epsilon_rank,
    gram_spectrum,
    linear_dependence,
    rank_of_rows,
    spectrum_for,
)
from condensation.analysis.rank._selection import Ranking, rank_neurons
from condensation.analysis.rank._spectrum import (
    DEFAULT_EPS,
    Spectrum,
    count_above,
    decides,
    gram_factor,
    rank_doubts,
    rank_notes,
    squared_norm,
)
from condensation.analysis.rank._stairs import Stretch, find_jumps, plateau_stretches

__all__ = [
    "DEFAULT_EPS",
    "MOST_WIDTH",
    "Bound",
    "Compression",
    "Dependence",
    "Distances",
    "GramAccumulator",
    "LossBound",
    "Quadrature",
    "Ranking",
    "Spectrum",
    "Stretch",
    "added_up",
    "best_squares",
    "check_width",
    "compress",
    "count_above",
    "data_weights",
    "decides",
    "eigenvalue_spectrum",
    "epsilon_rank",
    "find_jumps",
    "gram_factor",
    "gram_matrix",
    "gram_spectrum",
    "least_squares",
    "least_squares_from_gram",
    "linear_dependence",
    "loss_bound",
    "plateau_stretches",
    "poisson_stability_constant",
    "quadrature_rule",
    "rank_doubts",
    "rank_neurons",
    "rank_notes",
    "rank_of_rows",
    "rigorous_distances",
    "spectrum_for",
    "squared_norm",
]
