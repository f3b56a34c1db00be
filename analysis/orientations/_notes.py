"""What a prediction says about itself: doubts, which are also warned of, and plain remarks."""

from condensation.analysis.data import scale_doubts
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.analysis.run import Setup, adam_fits_mean_early, drift_while_fitting_mean, is_one_sided, readout_shift
from condensation.core import Array, some_of

_SLOW_GAP = 0.05
_SMALL_OFFSET = 0.05  # of the leading coefficient


def doubts(setup: Setup, landscape: Landscape, maxima: Maxima, vanishes: bool, gap: Array) -> list[str]:
    found = list(maxima.doubts)
    if vanishes:
        found.append(
            "The problem is degenerate: F is zero up to rounding, so the leading term picks no direction. "
            "Constant or symmetric data does this; try an activation of another multiplicity."
        )
    elif maxima.degenerate:
        found.append(
            "The problem is degenerate: F has maxima that are not isolated (tied eigenvalues, or a circle of "
            "maxima). Neurons spread over them, and they are not listed. A symmetry of the data does this."
        )
    elif not len(gap):
        found.append("No neuron grows: the offset gives all output weights a sign for which a·F is never positive.")
    if landscape.undetermined.any() and not vanishes:
        names = [name for name, unused in zip(setup.coordinates, landscape.undetermined, strict=True) if unused]
        found.append(
            f"F does not depend on {some_of(names, 5)}, so the leading order "
            "does not decide how Adam moves there. Such coordinates are given as 0, and each line may split along them."
        )
    found += scale_doubts(setup.data)
    if adam_fits_mean_early(setup):
        found.append("At this `init_std` Adam fits the mean before the neurons have turned, which changes F. Lower it.")
    if len(gap) and gap.min() < _SLOW_GAP and not setup.adam:
        found.append(
            f"Line {gap.argmin() + 1} has a small gap ({gap.min():.2g}), so neurons align with it slowly: "
            "their angle to it falls only as growth^(−gap)."
        )
    if drift_while_fitting_mean(setup) > 0.01:
        found.append(
            f"At width {setup.width}, fitting the mean in small steps moves the pre-activations by about "
            f"{drift_while_fitting_mean(setup):.1g}, which bends the lines. "
            "Centre or scale down the targets, or widen the layer."
        )
    elif readout_shift(setup).any() and setup.width is None and abs(setup.offset) < _SMALL_OFFSET * setup.size:
        found.append(
            f"σ(0) = {setup.offset:.1g} is small but not 0. These lines assume that it fits the mean before the "
            "neurons turn, which takes a very wide layer. If σ(0) was meant to be 0, write its constants exactly."
        )
    return found


def remarks(setup: Setup, maxima: Maxima, count: int) -> list[str]:
    found = list(setup.data.notes)
    if not maxima.complete and not maxima.doubts:
        found.append("These lines come from a search, so one that attracts very few neurons may be missing.")
    if setup.adam:
        found.append("This holds for steps about as long as the initial scale, and Adam's `eps` below the gradients.")
    if setup.adam and setup.sharp_kink:
        found.append("Adam can rest on a kink that is no maximum of F. Such lines are simulated, to about 1°.")
    if setup.fits_mean:
        found.append("The network fits the mean of the targets first, so the residuals are centred.")
    if is_one_sided(setup):
        found.append("σ(0) ≠ 0, so fitting the mean gives all output weights one sign, and only that side grows.")
    elif readout_shift(setup).any():
        found.append("At this width and initial scale, output weights of both signs occur in spite of σ(0) ≠ 0.")
    if count > setup.order and setup.term.kind == "smooth":
        found.append("There are more lines than the 2p rule allows. That rule is no bound in this case.")
    return found
