"""What gradient descent fits in a model before its small neurons grow, beyond what a layer's stand-in allows for."""

import math
from collections.abc import Sequence

import torch

from condensation.analysis.geometry import length
from condensation.verify.models.predicting._covered import makes_output
from condensation.verify.models.predicting._signals import LastLayer, Signals, take_pulls
from condensation.verify.models.predicting._working_copy import WorkingCopy

_NEGLIGIBLE_PULL = math.tan(math.radians(1))  # of the mean, as a part of the pull of the centred residuals
_LAST_SIZE = 0.03  # of a typical weight: about where the initial stage is over


def shortcut_doubts(copy: WorkingCopy) -> list[str]:
    """Name each trained layer that takes the inputs straight to the output."""
    if not copy.optimizer.fits_mean_first:  # it moves that layer no faster than the rest
        return []
    return [
        f"Layer {name!r} takes the inputs straight to the output. Gradient descent fits that linear part first, "
        "which these lines ignore. Predict without it, on targets less their best linear fit."
        for name, layer in copy.traced.layers.items()
        if makes_output(layer)
        and layer.use.output.live
        and not layer.use.input.layers
        and any(copy.is_trained(layer.use.weight))
    ]


def mean_race_doubts(copy: WorkingCopy, names: Sequence[str], last: LastLayer, signals: Signals) -> list[str]:
    """Name each of these layers whose neurons may grow up before the mean is fitted, judging by its present pace."""
    if not (names and copy.fits_mean):
        return []
    with torch.enable_grad():
        output = copy.output()
    torch.autograd.backward(output, copy.targets.residual(output))
    first_pulls = take_pulls(copy, names)
    fitting_time = 1 / last.curvature
    if copy.ends_plainly and copy.loss.takes_classes and copy.loss.function is None:
        fitting_time *= copy.targets.y.shape[1]  # at the start a softmax curves so many times less than it can
    doubts = []
    for name in names:
        w = copy.neuron_weights(name)
        typical = float(length(w.ravel())) / math.sqrt(w.size)
        centred, of_mean = float(signals.pulls[name].norm()), float((first_pulls[name] - signals.pulls[name]).norm())
        if not typical or of_mean <= _NEGLIGIBLE_PULL * centred:
            continue
        fitting_times = math.log(of_mean / (_NEGLIGIBLE_PULL * centred)) if centred else 0.0
        # A pull on weights and readouts of one size makes both grow e-fold in the time size/pull.
        e_folds = fitting_time * (of_mean + fitting_times * centred) / (typical * math.sqrt(len(w)))
        if e_folds > max(1.0, math.log(_LAST_SIZE / typical)):
            doubts.append(
                f"Layer {name!r} may grow up before the mean of the targets is fitted, and then goes elsewhere than "
                "these lines. Centre the targets, or start the last bias at their mean."
            )
    return doubts
