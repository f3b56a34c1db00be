"""Everything torch: networks, training, and comparing them with the theory."""

from condensation.verify.orientations._verification import Verification
from condensation.verify.orientations._verify import verify_orientations
from condensation.verify.rank._distances import rank_distances
from condensation.verify.rank._initialisers import init_grid_, init_small_, init_uniform_density_
from condensation.verify.rank._random_features import RandomFeatures, random_features
from condensation.verify.rank._staircase import Staircase, staircase
from condensation.verify.rank._tasks import Poisson

__all__ = [
    "Poisson",
    "RandomFeatures",
    "Staircase",
    "Verification",
    "init_grid_",
    "init_small_",
    "init_uniform_density_",
    "random_features",
    "rank_distances",
    "staircase",
    "verify_orientations",
]
