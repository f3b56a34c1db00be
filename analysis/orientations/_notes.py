"""What a prediction says about itself: doubts, which are also warned of, and plain remarks."""

import math

from condensation.analysis.data import scale_doubts
from condensation.analysis.orientations._landscape import Maxima
from condensation.analysis.orientations._order import MOST_FURTHER_ORDERS
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.run import (
    MOST_ORDER,
    ORDINARY_INIT_STD,
    Loss,
    Optimizer,
    Setup,
    is_one_sided,
    largest_start,
    readout_shift,
)
from condensation.core import Doubt, counted, some_of

_NOTICEABLE_ERROR = 1e-7
_SLOW_GAP = 0.05
_SLOW_GAP_WITH_BATCHES = 0.25  # Adam grows only linearly, so even 10,000 steps then leave about 5°
_SMALL_OFFSET = 0.05  # of the leading coefficient


def full_batch_remarks(optimizer: Optimizer) -> list[str]:
    if not optimizer.on_cube:
        return []
    return [f"These lines are for full batches. With minibatches {optimizer.title} takes others: give `batch_size`."]


def quadrature_doubts(setup: Setup) -> list[str]:
    """Say why the rows that stand for a population may give lines of their own."""
    exact_order, error = setup.data._exact_order, setup.cancelled_part
    reasons = []
    if exact_order < math.inf and setup.driving_term.kind == "kink":
        reasons.append("integrate a kink only roughly")
    elif setup.order > exact_order:
        reasons.append(f"integrate powers only up to x^{exact_order:g}")
    if setup.later_term and error > _NOTICEABLE_ERROR:
        reasons.append(f"cannot tell the lower orders from 0, within their error of {error:.0e}")
    remedy = "Lines may be off, or belong to those rows alone. Compare with `Population.sample`."
    return [f"This is an estimate: the rows that stand for the population {reason}. {remedy}" for reason in reasons]


def estimate_doubts(setup: Setup) -> list[str]:
    """Say why the lines are only an estimate, however small the start."""
    found = []
    if setup.is_coupled:
        found.append(
            f"These lines and their shares are an estimate. The network's own output in x^{setup.leading.order} pulls "
            f"the neurons as hard as the data does in x^{setup.order}, so some may grow elsewhere, to cancel it."
        )
    found += quadrature_doubts(setup)
    if setup.later_term and setup.has_minibatches:
        found.append(
            "These lines are an estimate. A minibatch does not cancel the lower powers, and their noise can drown a "
            "small neuron's pull. Use full batches, or a larger start."
        )
    if setup.batch_noise and not setup.optimizer.knows_batch_noise:
        found.append(
            f"We have no law for {setup.optimizer.title} with minibatches, so these lines are an estimate: they allow "
            "for the batches' noise as Adam does. Give `init_std` and `lr` to see how close neurons come."
        )
    if not setup.data_loss.is_smooth:
        fit = setup.data_loss.constant_fit
        # The fit of the mean settles the residual of one such row.
        count = fit.rows_on_kinks(fit.constant if setup.fits_mean else 0 * setup.mean)
        if count > setup.fits_mean:
            found.append(
                f"These lines are an estimate: {setup.loss.title} has a kink at the early output for "
                f"{counted(count, 'row')}, as where a target equals it. The pull of such rows depends on the random "
                "start. A smooth loss, such as 'huber', avoids that."
            )
    return found


def no_order_doubt(setup: Setup) -> str:
    last = min(setup.order + MOST_FURTHER_ORDERS, MOST_ORDER)
    return (
        f"The problem is degenerate: the data cancels every power of the activation up to x^{last}, so it pulls small "
        "neurons in no direction. Constant targets do that, and so do even ones for an odd activation without a bias."
    )


def doubts(setup: Setup, prediction: Prediction, maxima: Maxima, vanishes: bool) -> list[str]:
    gap = prediction.gaps
    found = list(maxima.doubts)
    if vanishes:  # a higher order is tried next
        return found
    if prediction.families:
        found.append(
            "The problem is degenerate: whole families of directions pull equally hard, as a symmetry of the data "
            "makes them. Where a neuron ends on its family depends on its start. `families` describes them."
        )
    elif prediction.status == "degenerate":
        found.append(
            "The problem is degenerate: a whole range of directions pulls equally hard, so neurons spread over it, "
            "and it is not listed. A symmetry of the data does this; other data or another activation may break it."
        )
    elif not len(gap) and setup.batch_noise and not is_one_sided(setup):
        found.append("Simulated neurons came to rest on no line. Try larger batches, or another activation.")
    elif not len(gap):
        found.append(
            "No neuron grows. The activation is not 0 at 0, so fitting the targets' mean gives all output weights "
            "one sign, and with that sign no direction lowers the loss. Try an activation that is 0 at 0."
        )
    if prediction.undetermined:
        names = [setup.coordinates[k] for k in prediction.undetermined]
        on_some = " on some lines" if prediction.lines[:, list(prediction.undetermined)].any() else ""
        found.append(
            f"The early gradient does not depend on {some_of(names, 5)}{on_some}, so the theory does not say how "
            f"{setup.optimizer.title} moves those weights. They are given as 0, and each line may split along them."
        )
    found += scale_doubts(setup.data)
    found += decay_doubts(setup, prediction, setup.loss, "Give `init_std`")
    slow_gap = _SLOW_GAP_WITH_BATCHES if setup.batch_noise else 0.0 if setup.optimizer.on_cube else _SLOW_GAP
    is_rehearsed = setup.batch_noise and setup.init_std  # which tells more exactly
    if len(gap) and gap.min() < slow_gap and not is_rehearsed:
        found.append(
            f"Line {gap.argmin() + 1} has a small gap ({gap.min():.2g}), so neurons align with it slowly: a tenfold "
            f"growth takes only {1 - 10 ** -gap.min():.0%} off their angle. Expect it only from tiny weights."
        )
    if readout_shift(setup).any() and setup.width is None and abs(setup.offset) < _SMALL_OFFSET * setup.size:
        found.append(
            f"The activation's value at 0, {setup.offset:.1g}, is small but not 0. These lines assume that the network "
            "uses it to fit the targets' mean before the neurons turn, which takes a very wide layer. If it was meant "
            "to be 0, write the formula's constants exactly."
        )
    return found


def decay_doubts(setup: Setup, prediction: Prediction, loss: Loss, how_to_test: str) -> list[str]:
    """Weight decay pulls in proportion to w. Only for p = 1 does the gradient keep pace with it as w shrinks."""
    decay = setup.optimizer.decay_in_gradient
    if not (decay and prediction.n_lines):
        return []
    if setup.optimizer.on_cube:
        return [
            f"The theory does not cover {setup.optimizer.title} with weight decay in its gradient: the decay is "
            "rescaled too, and takes neurons off these lines unless it is far below their strength. Use 'adamw'."
        ]
    if is_one_sided(setup) or setup.order > 1:
        doubt = (
            "With this activation, weight decay stops small neurons from growing, which these lines ignore. "
            f"{how_to_test} to see whether they grow, or leave out `weight_decay`."
        )
        return [doubt] if setup.init_std is None else []  # a rehearsal will show it
    stopped = [str(k + 1) for k, strength in enumerate(prediction.strengths) if strength <= decay]
    if not stopped:
        return []
    doubt = f"No neuron grows on line {some_of(stopped, 5)}: `weight_decay` is above its strength. Lower it."
    return [doubt + loss.scale_remark]


def unused_setting_notes(setup: Setup) -> list[str]:
    """Name the settings whose effect depends on the size of the weights, if that is not given."""
    optimizer = setup.optimizer
    has_own_decay = optimizer.has_own_decay and not optimizer.decay_in_gradient
    settings = {"lr": setup.lr, "adam_eps": optimizer.has_own_eps, "weight_decay": has_own_decay}
    given = [f"`{name}`" for name, value in settings.items() if value]
    if setup.init_std is not None or not (given and optimizer.condenses):
        return []
    if optimizer.is_users_own:  # it brings these settings whether or not the user wants them counted
        return ["These lines are for tiny weights. Give `init_std` to see whether they hold at your optimiser's rate."]
    doubt = f"These lines take no account of {' or '.join(given)}. Give `init_std` too, to see whether they hold."
    return [Doubt(doubt)]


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
    optimizer = setup.optimizer
    if optimizer.on_cube:
        above_eps = f", and the gradients exceed {optimizer.title}'s eps" if optimizer.eps else ""
        found.append(f"This holds if `lr` is about the size of the initial weights{above_eps}.")
    found += _batch_remarks(setup)
    if optimizer.on_cube and setup.sharp_kink:
        found.append("A neuron can be held on the activation's kink, so these lines are simulated, to about 1°.")
    if setup.fits_mean and setup.unfitted_mean is None:
        found.append(
            "The network fits the mean of the targets first, so the neurons see the targets less their mean."
            if setup.loss.is_squared
            else "The network first fits the constant with the least loss, so the neurons see what that leaves."
        )
    if is_one_sided(setup):
        found.append("As the activation is not 0 at 0, neurons may take only some lines, or one side of a line.")
    elif readout_shift(setup).any():
        found.append("At this width and start, output weights keep both signs, though the activation is not 0 at 0.")
    if count > setup.order and setup.term.kind == "smooth" and not setup.later_term:
        found.append(
            f"Zhou et al. suggest at most {counted(setup.order, 'line')} for this multiplicity (their 2p rule), "
            "but that holds only in special cases."
        )
    return found


def _batch_remarks(setup: Setup) -> list[str]:
    rows = len(setup.data.x)
    if setup.batch_size is None:
        return full_batch_remarks(setup.optimizer)
    if setup.batch_size >= rows:
        return [f"A batch holds all {rows} rows, so there is no batch noise."]
    if setup.optimizer.has_flow:
        return ["Minibatches leave the lines of gradient descent as they are, and add a jitter about them."]
    if setup.drop_last and rows % setup.batch_size:
        return [
            f"The last {rows % setup.batch_size} rows of each epoch are taken to be dropped. If they form a smaller "
            "batch, which is noisier, pass `drop_last=False`."
        ]
    return []
