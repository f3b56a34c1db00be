"""The one engine: it follows an objective under an optimiser. With it, the one two-layer network in numpy."""

from condensation.analysis.engine._flow import PRECISE, ROUGH
from condensation.analysis.engine._follow import FITTED, SETTLED, Course, Goal, Stop, follow
from condensation.analysis.engine._lanczos import largest_curvature
from condensation.analysis.engine._motion import Motion
from condensation.analysis.engine._network import Network
from condensation.analysis.engine._objective import Objective, Point
from condensation.analysis.engine._rehearsal import Moment, rehearse
from condensation.analysis.engine._together import losses_together, n_together

__all__ = [
    "FITTED",
    "PRECISE",
    "ROUGH",
    "SETTLED",
    "Course",
    "Goal",
    "Moment",
    "Motion",
    "Network",
    "Objective",
    "Point",
    "Stop",
    "follow",
    "largest_curvature",
    "losses_together",
    "n_together",
    "rehearse",
]
