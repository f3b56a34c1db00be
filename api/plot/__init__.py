"""Pictures of finished results. Each function draws on ``ax`` and returns it; none shows or saves."""

from condensation.plot._alignment import alignment
from condensation.plot._forecast import forecast_loss, forecast_rank
from condensation.plot._kernels import kernels
from condensation.plot._models import layer_sizes, layer_spectra
from condensation.plot._orientations import activation, cosine_map, direction_field, lines, output_fit
from condensation.plot._overview import overview
from condensation.plot._rank import layer_ranks, loss_and_rank, spectrum, spectrum_history
from condensation.plot._scan import scan
from condensation.plot._studies import phase_diagram

__all__ = [
    "activation",
    "alignment",
    "cosine_map",
    "direction_field",
    "forecast_loss",
    "forecast_rank",
    "kernels",
    "layer_ranks",
    "layer_sizes",
    "layer_spectra",
    "lines",
    "loss_and_rank",
    "output_fit",
    "overview",
    "phase_diagram",
    "scan",
    "spectrum",
    "spectrum_history",
]
