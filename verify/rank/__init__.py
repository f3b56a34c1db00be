"""Training runs that follow the ε-rank."""

from condensation.verify.rank._fitted_distances import rank_distances
from condensation.verify.rank._random_features import RandomFeatures, random_features
from condensation.verify.rank._staircase import Staircase, staircase

__all__ = ["RandomFeatures", "Staircase", "random_features", "rank_distances", "staircase"]
