"""Check the predictions for a user's model by training a copy of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.run import LossLike, OptimizerLike
from condensation.core import Interrupted, Seed, SettingError, check_count, generator, shows_progress, warns_of_doubts
from condensation.verify.checks import Verdict
from condensation.verify.models.loss import Residual
from condensation.verify.models.predicting._check_followed import check_followed
from condensation.verify.models.predicting._check_theory import check_theory
from condensation.verify.models.predicting._layer_checks import LayerVerification
from condensation.verify.models.predicting._predict_layers import LayerPredictions, predicted
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Forward, Selection, skipped_notes
from condensation.verify.training import MOST_STEPS


@shows_progress("checking")
@warns_of_doubts
def verify_layers(
    model: nn.Module,
    data: DataLike,
    *,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    residual: Residual | None = None,
    objective: Residual | None = None,
    prediction: Mapping[str, Any] | None = None,
    lr: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    adam_eps: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    drop_last: bool = True,
    layers: Selection = None,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> LayerVerification:
    """Train a float64 copy of the model, and judge what ``predict_layers`` returns for the same arguments.

    A model with one plain hidden layer is judged as ``verify_orientations`` judges its networks. In any other, a layer
    is confirmed if its long neurons are on the lines at the end of the initial stage, and refuted if some rest on
    another line. Lines that were found by following must also hold while the layer grows by half past that point.
    ``prediction`` maps layer names to predictions, their ``to_dict()``, or lines to test instead.

    Given ``steps`` are run in full. Without ``lr``, gradient descent takes the longest steps that keep to its path, and
    the rate of Adam and its like starts at the size of the weights. With one plain hidden layer or without ``lr``, an
    optimiser that is given by name has a tiny ``eps``. The name "mse" has a factor ½. Pass your own loss and optimiser
    to train just as you do.

    >>> from condensation.verify import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1)), std=1e-8, rng=0)
    >>> check = verify_layers(model, "sample:fig5").layers["0"]
    >>> check.verdict, check.coverage, check.predicted_at
    ('confirmed', 1.0, 0)
    """
    check_count("steps", steps, most=MOST_STEPS, optional=True)
    with torch.inference_mode(False):
        copy = WorkingCopy(
            model,
            data,
            optimizer=optimizer,
            settings={"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "adam_eps": adam_eps},
            loss=loss,
            residual=residual,
            objective=objective,
            target=target,
            forward=forward,
            batch_size=batch_size,
            drop_last=drop_last,
        )
        return _check_copy(copy, prediction, steps, layers, generator(rng))


def _check_copy(
    copy: WorkingCopy, prediction: Any, steps: int | None, layers: Selection, rng: np.random.Generator
) -> LayerVerification:
    found = predicted(copy, layers, rng)
    own, given = found.result, _given_predictions(prediction, found.result)
    checked = (check_followed if found.runs else check_theory)(copy, found, given, steps, rng)
    # A layer without lines claims nothing that could be confirmed, so it does not hold the others back.
    verdicts = [check.verdict for check in checked.layers.values()]
    of_lines = [check.verdict for name, check in checked.layers.items() if checked.tested[name].n_lines]
    result = LayerVerification(
        verdict=_overall(verdicts if "refuted" in verdicts else of_lines or verdicts),
        layers=checked.layers,
        predicted=replace(own, layers=checked.tested),
        steps=int(checked.trajectory.steps[-1]),
        notes=(*skipped_notes(own.skipped), *checked.advice, *own.notes),
    )
    if checked.trajectory.ending == "interrupted":
        raise Interrupted(result)
    return result


def _given_predictions(prediction: Any, own: LayerPredictions) -> Mapping[str, Any]:
    if prediction is None:
        return {}
    if isinstance(prediction, Mapping) and {"layers", "signal_shares"} <= prediction.keys():
        prediction = prediction["layers"]  # the ``to_dict()`` of ``predict_layers``
    if not isinstance(prediction, Mapping):
        raise SettingError(
            f"`prediction` must map layer names to predictions, as in {{{next(iter(own))!r}: lines}}, "
            f"not {type(prediction).__name__}."
        )
    for name in prediction:
        if name not in own:
            raise SettingError(f"`prediction` names {name!r}, which is not checked. Choose from {list(own)[:30]}.")
    return prediction


def _overall(verdicts: list[Verdict]) -> Verdict:
    if "refuted" in verdicts:
        return "refuted"
    return "confirmed" if set(verdicts) == {"confirmed"} else "inconclusive"
