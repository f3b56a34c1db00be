"""What the leading-order theory says of a model's layers, from a snapshot of its first weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from condensation.analysis.orientations import (
    Prediction,
    decay_doubts,
    full_batch_remarks,
    predict,
    with_order_of,
    with_orders_weighed,
)
from condensation.analysis.run import Setup
from condensation.core import CondensationError, Doubt
from condensation.verify.models.predicting._covered import is_covered
from condensation.verify.models.predicting._hidden_layers import HiddenLayer, hidden_layers
from condensation.verify.models.predicting._layer_stage import LayerStage
from condensation.verify.models.predicting._signals import LastLayer, last_layer_problem, signals_of
from condensation.verify.models.predicting._stand_in import stand_in
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Layer, evaluate

_UNEQUAL = 10.0  # the ratio of a readout to its layer's weights, from which they follow it before the mean is fitted
_NO_CONSTANT = (
    "No constant from the last layer fits the targets best, as when they lie outside the range of a squashing "
    "function. The residuals will keep changing, which the theory does not cover. Rescale the targets."
)
_IN_THE_LIMIT = "These lines are for small steps and a tiny `eps`. `verify_layers` trains with your optimiser's own."


@dataclass(frozen=True, eq=False)
class Theory:
    """By the name of each layer whose lines it may fix."""

    predictions: dict[str, Prediction] = field(default_factory=dict)
    setups: dict[str, Setup] = field(default_factory=dict)  # of the two-layer network that stands for the layer
    signal_shares: dict[str, float] = field(default_factory=dict)
    # The rest is set only if the model is that very network, so that no run has to bear the theory out.
    stage: LayerStage | None = None
    small: bool = False
    notes: tuple[str, ...] = ()


def theory_for(copy: WorkingCopy, layers: Mapping[str, HiddenLayer], rng: np.random.Generator) -> Theory:
    covered = {name: one.traced for name, one in layers.items() if one.traced and is_covered(copy, one.traced)}
    if not covered:
        return Theory()
    last = last_layer_problem(copy)
    signals, stage = signals_of(copy, list(covered), last), LayerStage(copy, last)
    small = not stage.is_over()
    theory = Theory()
    if small and not last.is_smooth:  # what drives the layers hinges on the signs of their tiny outputs
        return theory
    for name in signals.inputs:
        layer = covered[name]
        try:
            twin = stand_in(copy, layer, last, signals, is_small=small)
            is_whole = twin.is_own and _is_whole_model(copy, layer)
            found = with_orders_weighed(predict(twin.setup, rng, with_race=small), rng)
        except CondensationError:  # the run is followed instead
            continue
        theory.predictions[name] = replace(
            found,
            activation=layer.activation,
            loss=copy.loss.name,
            _training=copy.training_in_words,
            batch_size=copy.batch_size,
            strengths=found.strengths * twin.pace,
        )
        theory.setups[name], theory.signal_shares[name] = with_order_of(found, twin.setup), twin.signal_share
        if is_whole:
            if theory.setups[name].is_coupled:
                stage = LayerStage(copy, last, is_coupled=True)
                small = not stage.is_over()
            return replace(theory, stage=stage, small=small, notes=_notes(copy, name, theory, last))
    return theory


def _is_whole_model(copy: WorkingCopy, layer: Layer) -> bool:
    """Tell whether nothing is trained but this layer and the last, which reads it alone and starts no larger."""
    reader = copy.last_layer
    if len(hidden_layers(copy, None)[0]) > 1 or set(layer.parameters) & set(reader.parameters):  # by tied weights
        return False
    own = {id(parameter) for parameter in (*layer.parameters, *reader.parameters)}
    readout = evaluate(reader.use.weight)
    if not own.issuperset(map(id, copy.trained)) or readout.numel() != reader.use.width * layer.use.width:
        return False
    sizes = float(readout.square().mean().sqrt()), float(evaluate(layer.use.weight).square().mean().sqrt())
    return sizes[0] <= _UNEQUAL * sizes[1]


def _notes(copy: WorkingCopy, name: str, theory: Theory, last: LastLayer) -> tuple[str, ...]:
    as_trained = replace(theory.setups[name], optimizer=copy.optimizer, init_std=None)
    of_decay = decay_doubts(as_trained, theory.predictions[name], copy.loss, "Call `verify_layers`")
    notes: list[str] = [Doubt(f"Layer {name!r}: {doubt}") for doubt in of_decay]
    if copy.has_dropout:
        notes.append("Dropout is turned off here. In training it adds noise, which can shift the lines.")
    if copy.batch_size is None:
        notes += full_batch_remarks(copy.optimizer)
    if copy.optimizer.is_users_own:
        notes.append(_IN_THE_LIMIT)
    if not last.is_fitted:
        notes.append(Doubt(_NO_CONSTANT))
    return tuple(notes)
