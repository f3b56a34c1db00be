"""Predict where the neurons of each hidden layer of any model condense: by theory, or by following the run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import Prediction
from condensation.analysis.run import ALIGNED, LossLike, OptimizerLike
from condensation.core import (
    Doubt,
    Result,
    Seed,
    Summary,
    TheoryError,
    as_frame,
    counted,
    doubts_among,
    generator,
    shows_progress,
    some_of,
    warns_of_doubts,
)
from condensation.verify.models.loss import Residual
from condensation.verify.models.predicting._followed_layers import followed_layers, notes_on_following
from condensation.verify.models.predicting._following import FollowedRun, follow_layers
from condensation.verify.models.predicting._hidden_layers import HiddenLayer, hidden_layers
from condensation.verify.models.predicting._theory import Theory, theory_for
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Forward, Selection, skipped_notes

_TOO_LARGE = "The weights are too large for the theory. Start smaller: `init_small_`."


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
        facts = {"found by": "'followed' is computed from this very run; the others are the leading-order theory"}
        headings = ("layer", "activation", "lines", "found by")
        table = dict(zip(headings, self._columns().values(), strict=False))
        title = f"Predictions for {counted(len(self), 'layer')}"
        notes = *doubts_among(self.notes), *doubts_among(self._all_notes()), *skipped_notes(self.skipped), *self.notes
        return Summary(self._answer(), title, facts, table, tuple(dict.fromkeys(notes)))

    def _answer(self) -> str:
        first = next(iter(self.values()))
        if first.status != "followed" and not first._landscape.optimizer.condenses:
            return first._answer().replace("verify_orientations", "verify_layers")
        close = {name: one for name, one in self.items() if one.n_lines and (one.expected_angle or 0) <= ALIGNED}
        each = [f"{counted(found.n_lines, 'line')} in layer {name!r}" for name, found in close.items()]
        counts = {found.n_lines for found in close.values()}
        if len(close) > 1 and len(counts) == 1:
            each = [f"{counted(min(counts), 'line')} in each of the layers {some_of(list(map(repr, close)), 6)}"]
        answer = f"Early in training, the neurons will turn onto {some_of(each, 4)}"
        if not self.small and close:
            return f"{answer}, but see the first note: the weights are too large."
        if not self.small:
            return "No layer will condense, as the weights are too large. `init_small_` gives smaller ones."
        if len(self) == 1 and first.families:
            return first._answer()
        if not close:
            return "No layer is predicted to condense from these weights. The notes below say why, and what to try."
        if any(np.isnan(found.lines).any() for found in close.values()):
            answer += ", but not every line's direction can be told from these settings"
        elif doubts_among([*self.notes, *(note for found in close.values() for note in found.notes)]):
            answer += ", but the first notes below say why that may not hold"
        if others := [repr(name) for name in self if name not in close]:
            answer += f". No close condensation is predicted in {some_of(others, 4)}"
        return f"{answer}. Index this result by a layer's name to see its lines."


@dataclass(frozen=True, eq=False)
class Derivation:
    """A result, with what a check needs to know of how it was found."""

    result: LayerPredictions
    hidden: dict[str, HiddenLayer]
    theory: Theory
    runs: list[FollowedRun]  # none, if the theory was enough


def predicted(copy: WorkingCopy, selection: Selection, rng: np.random.Generator) -> Derivation:
    hidden, skipped = hidden_layers(copy, selection)
    if not hidden:
        raise TheoryError(" ".join(["No layer can be predicted.", *skipped_notes(skipped)]))
    theory = theory_for(copy, hidden, rng)
    if theory.stage is not None:
        layers, runs, small, notes = theory.predictions, [], theory.small, list(theory.notes)
    else:
        runs = follow_layers(copy, hidden_layers(copy, None)[0], rng)
        layers = followed_layers(copy, hidden, runs, theory.predictions)
        small, notes = runs[0].has_small_layers, notes_on_following(copy, runs[0])
    shares = {name: 1.0 if one.status == "followed" else theory.signal_shares[name] for name, one in layers.items()}
    shapes = {name: layer.kernel_shape for name, layer in hidden.items() if layer.kernel_shape}
    notes = [*([] if small else [Doubt(_TOO_LARGE)]), *copy.notes, *notes]
    return Derivation(LayerPredictions(layers, shares, small, skipped, tuple(notes), shapes), hidden, theory, runs)


@shows_progress("predicting")
@warns_of_doubts
def predict_layers(
    model: nn.Module,
    data: DataLike,
    *,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    residual: Residual | None = None,
    objective: Residual | None = None,
    lr: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    adam_eps: float | None = None,
    batch_size: int | None = None,
    drop_last: bool = True,
    layers: Selection = None,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> LayerPredictions:
    """Predict the lines that each hidden layer's neurons lie on at the end of the initial stage, from small weights.

    Where the leading-order theory fixes a layer's lines, they are those of ``predict_orientations``. The lines of other
    layers depend on the very weights, so the run is followed from them, and their status is "followed". Under Adam and
    its like that needs ``lr``, and ``adam_eps`` unless it is torch's default. Without ``lr`` they get only their number
    of lines, with NaN for the coordinates. A layer that does not condense has no lines, or a warning.

    ``loss``, ``optimizer`` and ``batch_size`` are as in ``predict_orientations``, and ``residual`` and ``objective`` as
    in ``forecast_model``. Parameters that the model's own optimiser lacks count as frozen.

    >>> from condensation.verify import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 1)))
    >>> {name: (found.n_lines, found.status) for name, found in predict_layers(model, "sample:fig5").items()}
    {'0': (1, 'exact'), '2': (1, 'followed')}
    """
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
        return predicted(copy, layers, generator(rng)).result
