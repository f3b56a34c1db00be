"""Our own prediction for the networks of Zhou et al.'s experiments."""

from dataclasses import dataclass

import torch

from condensation.analysis.orientations import Prediction, predict_orientations
from condensation.core import CondensationError
from condensation.verify.experiments._nets import Net, Trained
from condensation.verify.experiments._outcome import NO_PREDICTION, Context
from condensation.verify.experiments._resnet import Classifier
from condensation.verify.models import predict_layers

_COMMON = 0.05  # the least share of a line that is counted
_RULE = f"Predicted: the lines under Adam that take {_COMMON:.0%} of the neurons, for the first seed."
_MOST_IMAGES = 500  # the shares cost a pass over them for each simulated step
_FOLLOWED = (
    "Deep networks are followed from their first weights through the initial stage, which may end before or after the "
    "paper's step. From these starts the predicted lines are loose, by up to 15°. 0 means that none had formed."
)
_NOT_FOLLOWED = "There is no prediction: the layer reads features that batch norm and minibatches keep changing."


@dataclass(frozen=True)
class Predicted:
    counts: list[str]  # of the lines in each hidden layer
    remarks: list[str]  # how they were counted, and why one is missing


def predicted_lines(context: Context, net: Net | Classifier) -> Predicted:
    """Predict once for each declaration, since several experiments show the same run."""
    if isinstance(net, Classifier):
        return Predicted([NO_PREDICTION], [_NOT_FOLLOWED])
    if (net, "predicted") not in context.runs:
        try:
            found = (_of_one_layer if len(net.acts) == 1 else _of_deep_net)(net, context.each(net)[0])
        except CondensationError as error:
            reason = f"There is no prediction for {', '.join(net.acts)}. {error}"
            found = Predicted([NO_PREDICTION] * len(net.acts), [reason])
        context.runs[net, "predicted"] = found
    kept: Predicted = context.runs[net, "predicted"]
    return kept


def _of_one_layer(net: Net, run: Trained) -> Predicted:
    data, remarks = run.data, [_RULE]
    if net.data == "MNIST":
        data = tuple(part[:_MOST_IMAGES] for part in data)
        remarks.append(f"The prediction is made from the first {_MOST_IMAGES} images at most.")
    return Predicted([_count(predict_orientations(net.acts[0], data, optimizer="adam"))], remarks)


def _of_deep_net(net: Net, run: Trained) -> Predicted:
    assert run.start is not None
    optimizer = torch.optim.Adam(run.start.parameters(), run.lr)
    found = predict_layers(run.start, run.data, optimizer=optimizer, loss=torch.nn.MSELoss())
    return Predicted([_count(found[f"hidden.{k}"]) for k in range(len(net.acts))], [_RULE, _FOLLOWED])


def _count(prediction: Prediction) -> str:
    return str(int((prediction.shares >= _COMMON).sum()))
