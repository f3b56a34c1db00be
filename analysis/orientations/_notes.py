"""What a prediction says about itself: doubts, which are also warned of, and plain remarks."""

import numpy as np

from condensation.analysis.data import scale_doubts
from condensation.analysis.orientations._landscape import Maxima
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.run import ORDINARY_INIT_STD, Setup, is_one_sided, largest_start, readout_shift
from condensation.core import some_of

FULL_BATCHES = "These lines are for full batches. With minibatches Adam takes others: give `batch_size`."
_SLOW_GAP = 0.05
_SLOW_GAP_WITH_BATCHES = 0.25  # Adam grows only linearly, so even 10,000 steps then leave about 5°
_SMALL_OFFSET = 0.05  # of the leading coefficient


def doubts(setup: Setup, prediction: Prediction, maxima: Maxima, vanishes: bool) -> list[str]:
    gap = prediction.gaps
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
    elif not len(gap) and setup.batch_noise and not is_one_sided(setup):
        found.append("Simulated neurons came to rest on no line. Try larger batches, or another activation.")
    elif not len(gap):
        found.append("No neuron grows: the offset gives all output weights a sign for which a·F is never positive.")
    if prediction.undetermined:
        names = [setup.coordinates[k] for k in prediction.undetermined]
        found.append(
            f"F does not depend on {some_of(names, 5)}, so the leading order "
            "does not decide how Adam moves there. Such coordinates are given as 0, and each line may split along them."
        )
    found += scale_doubts(setup.data)
    found += _decay_doubts(setup, prediction)
    slow_gap = _SLOW_GAP_WITH_BATCHES if setup.batch_noise else 0.0 if setup.adam else _SLOW_GAP
    is_rehearsed = setup.batch_noise and setup.init_std  # which tells more exactly
    if len(gap) and gap.min() < slow_gap and not is_rehearsed:
        found.append(
            f"Line {gap.argmin() + 1} has a small gap ({gap.min():.2g}), so neurons align with it slowly: "
            "their angle to it falls only as growth^(−gap)."
        )
    if readout_shift(setup).any() and setup.width is None and abs(setup.offset) < _SMALL_OFFSET * setup.size:
        found.append(
            f"σ(0) = {setup.offset:.1g} is small but not 0. These lines assume that it fits the mean before the "
            "neurons turn, which takes a very wide layer. If σ(0) was meant to be 0, write its constants exactly."
        )
    return found


def _decay_doubts(setup: Setup, prediction: Prediction) -> list[str]:
    """Weight decay pulls in proportion to w. Only for p = 1 does the gradient keep pace with it as w shrinks."""
    if not setup.decay or setup.optimizer == "adamw" or not prediction.n_lines:
        return []
    if setup.adam:
        return [
            "The theory does not cover Adam with weight decay in its gradient: the decay is rescaled too, and takes "
            "neurons off these lines unless it is far below their strength. Use 'adamw'."
        ]
    if is_one_sided(setup) or setup.order > 1:
        doubt = (
            "With this activation, weight decay stops small neurons from growing, which these lines ignore. "
            "Give `init_std` to see whether they grow, or leave out `weight_decay`."
        )
        return [doubt] if setup.init_std is None else []  # a rehearsal will show it
    stopped = [str(k + 1) for k, strength in enumerate(prediction.strengths) if strength <= setup.decay]
    if not stopped:
        return []
    return [f"No neuron grows on line {some_of(stopped, 5)}: `weight_decay` is above its strength. Lower it."]


def unused_setting_doubts(setup: Setup) -> list[str]:
    """Name the settings whose effect depends on the size of the weights, if that is not given."""
    settings = {"lr": setup.lr, "adam_eps": setup.adam_eps}
    if setup.optimizer == "adamw":
        settings["weight_decay"] = setup.weight_decay
    given = [f"`{name}`" for name, value in settings.items() if value]
    if setup.init_std is not None or not given:
        return []
    return [f"These lines take no account of {' or '.join(given)}. Give `init_std` too, to see whether they hold."]


def race_doubts(setup: Setup, strength: float) -> list[str]:
    """Warn if the mean would not be fitted in time from the given start, or else from an ordinary one."""
    limit = largest_start(setup, strength)
    if (setup.init_std or ORDINARY_INIT_STD) <= limit:
        return []
    enough = (
        f"That takes an `init_std` below about {limit:.0e}" if limit > 1e-300 else "No start is small enough for that"
    )
    return [
        f"These lines assume that the mean of the targets is fitted before the neurons grow. {enough}. From an "
        "ordinary start they go elsewhere. Centre the targets and scale them to size 1, as "
        "`standardize_target=True` of `read_data` does, or give `width` and `init_std` to have the lines "
        "predicted for your start."
    ]


def remarks(setup: Setup, maxima: Maxima, count: int) -> list[str]:
    found = list(setup.data.notes)
    if not maxima.complete and not maxima.doubts:
        found.append("These lines come from a search, so one that attracts very few neurons may be missing.")
    if setup.adam:
        found.append("This holds for steps about as long as the initial scale, and Adam's `eps` below the gradients.")
    found += _batch_remarks(setup)
    if setup.adam and setup.sharp_kink:
        found.append("Adam can rest on a kink that is no maximum of F. Such lines are simulated, to about 1°.")
    if setup.fits_mean and not np.any(setup.unfitted_mean):
        found.append("The network fits the mean of the targets first, so the residuals are centred.")
    if is_one_sided(setup):
        found.append("σ(0) ≠ 0, so fitting the mean gives all output weights one sign, and only that side grows.")
    elif readout_shift(setup).any():
        found.append("At this width and initial scale, output weights of both signs occur in spite of σ(0) ≠ 0.")
    if count > setup.order and setup.term.kind == "smooth":
        found.append("There are more lines than the 2p rule allows. That rule is no bound in this case.")
    return found


def _batch_remarks(setup: Setup) -> list[str]:
    rows = len(setup.data.x)
    if setup.batch_size is None:
        return [FULL_BATCHES] if setup.adam else []
    if setup.batch_size >= rows:
        return [f"A batch holds all {rows} rows, so there is no batch noise."]
    if not setup.adam:
        return ["Minibatches leave the lines of gradient descent as they are, and add a jitter about them."]
    if setup.drop_last and rows % setup.batch_size:
        return [
            f"The last {rows % setup.batch_size} rows of each epoch are taken to be dropped. If they form a smaller "
            "batch, which is noisier, pass `drop_last=False`."
        ]
    return []
