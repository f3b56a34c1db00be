"""Take out the neurons that do not count."""

from condensation.verify.models.pruning._choice import by_rank
from condensation.verify.models.pruning._groups import CannotCut, Group, group_of
from condensation.verify.models.pruning._prune import prune
from condensation.verify.models.pruning._pruning import LayerCut, Pruning
from condensation.verify.models.pruning._received import read_received
from condensation.verify.models.pruning._surgery import fold, readouts, widen

__all__ = [
    "CannotCut",
    "Group",
    "LayerCut",
    "Pruning",
    "by_rank",
    "fold",
    "group_of",
    "prune",
    "read_received",
    "readouts",
    "widen",
]
