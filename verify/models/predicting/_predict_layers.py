"""Predict where the neurons of each hidden layer of any model condense, from a snapshot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import Prediction, decay_doubts, full_batch_remarks, predict
from condensation.analysis.run import LossLike, OptimizerLike, Setup
from condensation.core import (
    CondensationError,
    Doubt,
    Result,
    Seed,
    Summary,
    TheoryError,
    as_frame,
    counted,
    generator,
    shows_progress,
    some_of,
    warns_of_doubts,
)
from condensation.verify.models.predicting._covered import why_uncovered
from condensation.verify.models.predicting._early_fits import mean_race_doubts, shortcut_doubts
from condensation.verify.models.predicting._layer_stage import LayerStage
from condensation.verify.models.predicting._positions import kernel_shape
from condensation.verify.models.predicting._signals import last_layer_problem, signals_of
from condensation.verify.models.predicting._stand_in import stand_in
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Forward, Selection, select, skipped_notes

_RANK_ONE = 0.99
_NO_GRADIENT = "it runs without gradients. If it is inside a checkpoint, give that `use_reentrant=False`"
_MIXED_SIGNAL = (
    "Layer {!r}: later layers pull its neurons in different ways, and these lines account for only {:.0%} of that "
    "signal. Predict again after some training, or test them with `verify_layers`."
)
_NO_CONSTANT = (
    "No constant from the last layer fits the targets best, as when they lie outside the range of a squashing "
    "function. The residuals will keep changing, which the theory does not cover. Rescale the targets."
)
_NOT_SMOOTH = (
    "A maximum or a kink follows the last layer, so the residuals hinge on the random start, which the theory does "
    "not cover. Use a mean or a smooth function there."
)
_IN_THE_LIMIT = "These lines are for small steps and a tiny `eps`. `verify_layers` trains with your optimiser's own."
_SNAPSHOT = "This is a snapshot: each layer's inputs and signal change as the others train, so predict again later."


@dataclass(frozen=True, eq=False, repr=False)
class LayerPredictions(Result, Mapping[str, Prediction]):
    """A ``Prediction`` for each hidden layer, by its name."""

    layers: dict[str, Prediction]
    signal_shares: dict[str, float]  #: of the signal from above, the part that the prediction used
    small: bool  #: the weights are small enough for the theory
    skipped: dict[str, str]
    notes: tuple[str, ...]
    # Of each convolution: its input channels, then its kernel's size. A line holds a kernel row by row, then the bias.
    kernel_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Prediction:
        return self.layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each layer."""
        return as_frame(self._columns(), index="layer")

    def _all_notes(self) -> tuple[str, ...]:
        return (*(note for prediction in self.values() for note in prediction.notes), *self.notes)

    def _columns(self) -> dict[str, list[Any]]:
        fields = ("activation", "n_lines", "status")
        columns = {name: [getattr(prediction, name) for prediction in self.values()] for name in fields}
        return {"layer": list(self), **columns, "signal_share": list(self.signal_shares.values())}

    def _summary(self) -> Summary:
        each = [f"{counted(found.n_lines, 'line')} in layer {name!r}" for name, found in self.items()]
        answer = f"Early in training, the neurons will turn onto {some_of(each, 3)}."
        if not any(found._landscape.optimizer.condenses for found in self.values()):
            answer = next(iter(self.values()))._answer().replace("verify_orientations", "verify_layers")
        elif without := [name for name, found in self.items() if not found.n_lines]:
            answer += f" Print `result[{without[0]!r}]` to see why that layer has none, and what to try."
        elif self.small:
            answer += " Index this result by a layer's name to see its lines."
        if not self.small:
            answer += " But that needs smaller weights than this model has: `init_small_` gives them."
        facts = {"signal share": "the part of the gradient from later layers that the prediction accounts for"}
        headings = ("layer", "activation", "lines", "found by", "signal share")
        table = dict(zip(headings, self._columns().values(), strict=True))
        title = f"Predictions for {counted(len(self), 'layer')}"
        return Summary(answer, title, facts, table, (*skipped_notes(self.skipped), *self.notes))


def snapshot(
    copy: WorkingCopy, selection: Selection, rng: np.random.Generator
) -> tuple[LayerPredictions, dict[str, Setup], LayerStage]:
    """Predict at the present weights. Also return the two-layer setup that stands for each layer."""
    chosen, skipped = select(copy.traced, selection)
    skipped |= {name: reason for name, layer in chosen.items() if (reason := why_uncovered(copy, layer))}
    names = [name for name in chosen if name not in skipped]
    last = last_layer_problem(copy)
    signals = signals_of(copy, names, last)
    skipped |= {name: _NO_GRADIENT for name in names if name not in signals.inputs}
    stage = LayerStage(copy, last)
    small = not stage.is_over()
    if small and not last.is_smooth:
        raise TheoryError(_NOT_SMOOTH)
    predictions, setups, shares, notes, centred = {}, {}, {}, list(copy.notes), []
    for name in signals.inputs:
        try:
            twin = stand_in(copy, chosen[name], last, signals, is_small=small)
            found = predict(twin.setup, rng, with_race=small)
        except CondensationError as error:
            skipped[name] = str(error)
            continue
        predictions[name] = replace(
            found,
            activation=chosen[name].activation,
            loss=copy.loss.name,
            _training=f"{copy.optimizer.title} on {copy.loss.title}",
            batch_size=copy.batch_size,
            strengths=found.strengths * twin.pace,
        )
        as_trained = replace(twin.setup, optimizer=copy.optimizer, init_std=None)
        of_decay = decay_doubts(as_trained, predictions[name], copy.loss, "Call `verify_layers`")
        notes += [Doubt(f"Layer {name!r}: {doubt}") for doubt in of_decay]
        setups[name] = twin.setup
        shares[name] = twin.signal_share
        if small and not twin.fits_own_mean:
            centred.append(name)
        if twin.signal_share < _RANK_ONE:
            notes.append(Doubt(_MIXED_SIGNAL.format(name, twin.signal_share)))
    if not predictions:
        raise TheoryError(" ".join(["No layer can be predicted.", *skipped_notes(skipped)]))
    notes += map(Doubt, shortcut_doubts(copy) + mean_race_doubts(copy, centred, last, signals))
    if copy.batch_size is None:
        notes += full_batch_remarks(copy.optimizer)
    if copy.optimizer.is_users_own:
        notes.append(_IN_THE_LIMIT)
    if not last.is_fitted:
        notes.append(Doubt(_NO_CONSTANT))
    if not small:
        notes.append(Doubt("The weights are too large for the theory. Start smaller: `init_small_`."))
    shapes = {name: kernel_shape(chosen[name].use) for name in predictions if chosen[name].use.is_convolution}
    return LayerPredictions(predictions, shares, small, skipped, (*notes, _SNAPSHOT), shapes), setups, stage


@shows_progress("predicting")
@warns_of_doubts
def predict_layers(
    model: nn.Module,
    data: DataLike,
    *,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    batch_size: int | None = None,
    drop_last: bool = True,
    layers: Selection = None,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> LayerPredictions:
    """Predict each hidden layer's lines, with its inputs as x and minus the loss gradient at its neurons as r.

    It is a snapshot at the present weights, which must be small; a warning says if they are not. A convolution's
    inputs are its patches. ``skipped`` names each layer that the theory does not cover, and why. ``batch_size`` is
    that of training, as in ``predict_orientations``, whatever the size of the batches in ``data``.

    ``loss`` and ``optimizer`` are as there too. Parameters that the model's own optimiser lacks count as frozen.

    >>> from condensation.verify import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 1)))
    >>> {name: found.n_lines for name, found in predict_layers(model, "sample:fig5").items()}
    {'0': 1, '2': 1}
    """
    with torch.inference_mode(False):
        copy = WorkingCopy(
            model,
            data,
            optimizer=optimizer,
            loss=loss,
            target=target,
            forward=forward,
            batch_size=batch_size,
            drop_last=drop_last,
        )
        return snapshot(copy, layers, generator(rng))[0]
