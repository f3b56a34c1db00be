"""Our own prediction for the networks of Zhou et al.'s experiments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from condensation.analysis.orientations import Prediction, predict_orientations
from condensation.core import CondensationError
from condensation.verify.experiments._nets import Net
from condensation.verify.experiments._outcome import NO_PREDICTION, Context
from condensation.verify.experiments._resnet import BATCH, Classifier
from condensation.verify.models import LayerPredictions, predict_layers

_COMMON = 0.05  # the least share of a line that is counted
_RULE = f"Predicted: the lines under Adam that take {_COMMON:.0%} of the neurons, for the first seed."
_MOST_IMAGES = 500  # the shares cost a pass over them for each simulated step
_ONE_SIGNAL = 0.9  # the least part of the signal from above that must be common to a layer's neurons


@dataclass(frozen=True)
class Predicted:
    counts: list[str]  # of the lines in each hidden layer
    remarks: list[str]  # how they were counted, and why one is missing


def predicted_lines(context: Context, net: Net | Classifier) -> Predicted:
    """Predict once for each declaration, since several experiments show the same run."""
    if (net, "predicted") not in context.runs:
        context.runs[net, "predicted"] = _predicted(net, context.each(net)[0])
    found: Predicted = context.runs[net, "predicted"]
    return found


def _predicted(net: Net | Classifier, run: Any) -> Predicted:
    found: Mapping[str, Prediction]
    acts = {"0": net.act} if isinstance(net, Classifier) else {f"hidden.{k}": act for k, act in enumerate(net.acts)}
    try:
        if isinstance(net, Classifier):
            head, data = run.head_problem
            found = predict_layers(head, data, optimizer="adam", loss="cross_entropy", batch_size=BATCH, layers="0")
        elif len(net.acts) == 1:
            data = tuple(part[:_MOST_IMAGES] for part in run.data) if net.data == "MNIST" else run.data
            found = {"hidden.0": predict_orientations(net.acts[0], data, optimizer="adam")}
        else:
            found = predict_layers(run.run.model, run.data, optimizer="adam")
    except CondensationError as error:
        return Predicted(
            [NO_PREDICTION] * len(acts), [f"There is no prediction for {', '.join(acts.values())}. {error}"]
        )
    reasons = _reasons(found) if isinstance(found, LayerPredictions) else {}
    counts, remarks = [], [_RULE]
    if isinstance(net, Net) and net.data == "MNIST":
        remarks.append(f"The prediction is made from the first {_MOST_IMAGES} images at most.")
    for k, (name, act) in enumerate(acts.items()):
        if name in reasons:
            remarks.append(f"There is no prediction for {act}, layer {k + 1}: {reasons[name].rstrip('.')}.")
        counts.append(NO_PREDICTION if name in reasons else str(int((found[name].shares >= _COMMON).sum())))
    return Predicted(counts, remarks)


def _reasons(found: LayerPredictions) -> dict[str, str]:
    split = {
        name: f"only {share:.0%} of the signal from above is common to its neurons, so they share no lines"
        for name, share in found.signal_shares.items()
        if share < _ONE_SIGNAL
    }
    return found.skipped | split
