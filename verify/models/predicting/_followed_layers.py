"""Turn followed runs into a prediction for each layer, and say how far each can be trusted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from condensation.analysis.forecast import step_text
from condensation.analysis.geometry import angles_between, without_coordinates
from condensation.analysis.orientations import FollowedPrediction, Prediction, formed_lines, full_batch_remarks
from condensation.core import Doubt, some_of
from condensation.verify.models.predicting._following import LEAST_GROWTH, FollowedRun, LayerEnd, is_determined
from condensation.verify.models.predicting._hidden_layers import HiddenLayer
from condensation.verify.models.predicting._working_copy import WorkingCopy

_LOOSE = 4.0  # degrees of scatter, from which a real run may well end over 5° from the lines
_SAME_LINE = 2.0  # degrees


def followed_layers(
    copy: WorkingCopy, layers: Mapping[str, HiddenLayer], runs: Sequence[FollowedRun], theory: Mapping[str, Prediction]
) -> dict[str, Prediction]:
    """Keep the ``theory`` for a layer where every run bears it out. The others get what the runs agree on."""
    found, doubted = {}, defaultdict(list)
    for name, layer in layers.items():
        ends = [run.layers[name] for run in runs]
        if name in theory and _is_borne_out(theory[name], ends):
            found[name], doubt = theory[name], ""
        elif name in theory and holds_only_early(theory[name], ends):
            found[name] = theory[name]
            doubt = f"the neurons may leave these lines before the stage ends. That {_what_is_open(copy)}"
        elif name in theory and runs[0].ending == "work" and not runs[0].decides(name):
            found[name], doubt = theory[name], f"these lines are the theory's alone, since {_why_unfinished(runs[0])}"
        else:
            found[name], doubt = _followed(copy, name, layer, runs)
        if doubt:
            doubted[doubt].append(name)
    for doubt, names in doubted.items():
        who = f"{'Layers' if len(names) > 1 else 'Layer'} {some_of([repr(name) for name in names])}"
        found |= {name: replace(found[name], notes=(Doubt(f"{who}: {doubt}"), *found[name].notes)) for name in names}
    return found


def notes_on_following(copy: WorkingCopy, run: FollowedRun) -> list[str]:
    notes, optimizer = list(copy.run_doubts), copy.optimizer
    if optimizer.lr is not None and run.optimizer.eps < optimizer.eps:
        notes.append(
            Doubt(
                f"With its default `eps` of {optimizer.eps:g}, {optimizer.title} hardly moves from this start. These "
                "lines are for a tiny `eps`. Train with that, or pass your own as `adam_eps`."
            )
        )
    if copy.has_dropout:
        notes.append(Doubt("These lines are those of a run without dropout, whose noise can move them far."))
    if copy.has_minibatches and optimizer.has_flow:
        notes.append(Doubt("These lines are those of full batches. The noise of minibatches can move them far."))
    if copy.batch_size is None:
        notes += full_batch_remarks(optimizer)
    if is_determined(copy):
        notes.append("Followed lines hold for these very weights and settings. Another start gives other lines.")
    return notes


def holds_only_early(theory: Prediction, ends: Sequence[LayerEnd]) -> bool:
    """Tell whether only the first of two trials bears the theory out, as when the mean is fitted within the stage."""
    return len(ends) > 1 and _are_listed(theory, ends[0]) and not _are_listed(theory, ends[1])


def _is_borne_out(theory: Prediction, ends: Sequence[LayerEnd]) -> bool:
    """The user's own run knows better if it fixes coordinates that the theory leaves open, or leaves a line empty."""
    if len(ends) == 1 and (theory.undetermined or len(ends[0].formed.lines) != theory.n_lines):
        return False
    return all(_are_listed(theory, end) for end in ends)


def _are_listed(theory: Prediction, end: LayerEnd) -> bool:
    if not (theory.n_lines and len(end.formed.lines)) or end.formed.lines.shape[1] != theory.lines.shape[1]:
        return False
    formed, lines = (without_coordinates(one, theory.undetermined) for one in (end.formed.lines, theory.lines))
    angles = angles_between(formed, lines, signed=False).min(axis=1)
    return bool(angles.max() <= _SAME_LINE and end.formed.scatter <= _LOOSE)


def _followed(copy: WorkingCopy, name: str, layer: HiddenLayer, runs: Sequence[FollowedRun]) -> tuple[Prediction, str]:
    ends = [run.layers[name] for run in runs]
    counts = {len(one.formed.lines) for one in ends}
    # Trials that agree are as sure as the looser one. Of two that do not, the tighter has the likelier number.
    end = (max if len(counts) == 1 else min)(ends, key=lambda one: one.formed.scatter)
    is_finished = all(run.decides(name) for run in runs)
    is_decided = is_finished and len(counts) == 1
    prediction = FollowedPrediction.of(
        end.formed if is_finished else formed_lines(np.zeros_like(end.weights)),
        has_coordinates=is_determined(copy),
        activation=layer.activation,
        multiplicity=layer.multiplicity,
        optimizer=copy.optimizer.name,
        loss=copy.loss.name,
        coordinates=layer.coordinates,
        outputs=(),
        method=_method(runs),
        notes=(),
        batch_size=copy.batch_size,
        _training=copy.training_in_words,
        _size=min(one.size for one in ends),
        _is_decided=is_decided,
    )
    if unfinished := [run for run in runs if not run.decides(name)]:
        return prediction, _why_unfinished(unfinished[0])
    if len(runs) > 1 and max(counts):
        what = "where the lines lie" if is_decided else "even the number of lines"
        return prediction, f"{what} {_what_is_open(copy)}"
    return prediction, _doubt(end, runs[0])


def _method(runs: Sequence[FollowedRun]) -> str:
    if len(runs) > 1:
        return "following two trial runs"
    run = runs[0]
    until = "to the end of the initial stage" if run.ending == "stage" else "for a part of the initial stage"
    if run.optimizer.lr is None or run.ending == "rest":
        return f"following gradient flow {until}"
    return f"following the run {until}, to step {step_text(run.step)}"


def _why_unfinished(run: FollowedRun) -> str:
    if run.ending == "diverged":
        return f"training diverges at step {step_text(run.step)}. Lower `lr`."
    if run.ending == "rest":
        lower = ", or lower `weight_decay`" if run.optimizer.decay else ""
        return f"the weights only shrink, or come to rest within the precision of float64. Start larger{lower}."
    remedy = "Start from larger weights" if run.optimizer.has_flow else "Raise `lr`, or lower `adam_eps`"
    return f"the neurons had not gathered on lines when the following reached its limit on work. {remedy}."


def _what_is_open(copy: WorkingCopy) -> str:
    if copy.has_minibatches:
        return "depends on the order of the minibatches. Leave out `batch_size` and pass `lr`, for full batches."
    eps = " and `adam_eps` if it is not the default," if copy.optimizer.eps else ""
    remedy = f"Pass the `lr` that you train with,{eps} or pass your own optimiser"
    return f"depends on {copy.optimizer.title}'s first steps. {remedy}."


def _doubt(end: LayerEnd, run: FollowedRun) -> str:
    remedy = "`init_small_` gives smaller weights"
    if end.growth < LEAST_GROWTH:
        further = "`forecast_model` looks past the first drop"
        return f"no condensation, as the neurons hardly grow in the initial stage. {remedy}, and {further}."
    if not len(end.formed.lines):
        return f"no condensation, as the neurons grow but do not gather on a few lines. {remedy}, which may help."
    if end.formed.scatter > _LOOSE:
        return f"no close condensation, as the neurons stay about {end.formed.scatter:.0f}° from the lines. {remedy}."
    if run.ending != "stage" and not end.is_settled:
        return "the lines were still turning when the following reached its limit on work. Start larger, or raise `lr`."
    return ""
