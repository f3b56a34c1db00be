"""Pictures of finished results. Each function draws on ``ax`` and returns it; none shows or saves."""

from condensation.plot._orientations import activation, alignment, cosine_map, direction_field, lines, output_fit
from condensation.plot._overview import overview

__all__ = ["activation", "alignment", "cosine_map", "direction_field", "lines", "output_fit", "overview"]
