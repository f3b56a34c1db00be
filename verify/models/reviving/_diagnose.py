"""Say why a model's loss is stuck."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.rank import DEFAULT_EPS, count_above
from condensation.analysis.run import MEAN, LossLike, read_loss
from condensation.core import (
    Indices,
    Result,
    Seed,
    Summary,
    as_frame,
    check_positive,
    generator,
    progress,
    shows_progress,
    some_of,
    warns_of_doubts,
)
from condensation.multiplicity import has_sharp_kink
from condensation.verify.models.loss import ModelLoss, Residual
from condensation.verify.models.reviving._fresh_neurons import Slope
from condensation.verify.models.reviving._readout import Linearised
from condensation.verify.models.reviving._stuck_model import MOST_SAMPLES, StuckModel, saved_weights
from condensation.verify.models.tracing import Forward, skipped_notes, unwrap
from condensation.verify.models.watching import Meeting, read_spectra

Cause: TypeAlias = Literal["rank", "readout", "other"]

_REACH = 30.0  # times the size of the outputs: about as far as long training moves a readout
_MUCH_LOWER, _FAR_LOWER = 0.4, 0.1  # parts of a loss
_SLOPES = 0.4, 1.0, 2.0  # of new neurons; no one slope suits every target
_FEWEST_FRESH = 96  # neurons that are tried beside the present ones
_LINEAR = 1e-3  # the relative error up to which the loss's errors count as linear in the readout
_ROUNDING = 1e-6  # of the terms that make up the output, in float32
_ROOM = 0.2  # the part of a layer's neurons that must be redundant for a revival to matter
_KINK_IN_EQUATION = (
    "An activation here has a kink, as ReLU has, which a second derivative cannot see: if your equation has one, "
    "switch to tanh or sin first."
)


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """Why a loss is no lower, and what to do next."""

    cause: Cause
    explanation: str
    advice: str
    loss: float
    floor: float  #: the least loss that the present neurons allow, if the readout changes by at most ``reach``
    floor_is_estimate: bool  #: the loss is not a sum of squares linear in the readout, so the floor was searched for
    reach: float
    fresh_floor: float  #: with new, independent neurons beside the present ones; NaN if no layer can take any
    layer: str | None  #: that has too few independent neurons, if the cause is "rank"
    ranks: dict[str, int]  #: the ε-rank of each hidden layer
    widths: dict[str, int]
    eps: float
    skipped: dict[str, str]  #: layers that cannot be given new neurons, and why
    notes: tuple[str, ...]

    def to_frame(self) -> Any:
        """Return a pandas DataFrame of each hidden layer's width and ε-rank."""
        columns = {"layer": list(self.ranks), "width": self.widths.values(), "epsilon_rank": self.ranks.values()}
        return as_frame(columns, index="layer")

    def _summary(self) -> Summary:
        kind = "an estimate of the least loss" if self.floor_is_estimate else "the least loss"
        facts = {"loss": self.loss, "floor": f"{self.floor:.4g}, {kind} that these neurons allow"}
        table = {"layer": list(self.ranks), "width": list(self.widths.values()), "ε-rank": list(self.ranks.values())}
        title = {"rank": "too few independent neurons", "readout": "the last layer is not fitted"}
        otherwise = "the rank could not be tested" if np.isnan(self.fresh_floor) else "rank is not the trouble"
        notes = *skipped_notes(self.skipped), *self.notes
        answer = f"{self.explanation} {self.advice}"
        return Summary(answer, f"Diagnosis: {title.get(self.cause, otherwise)}", facts, table, notes)


@shows_progress("diagnosing")
@warns_of_doubts
def diagnose(
    model: nn.Module,
    data: DataLike,
    *,
    residual: Residual | None = None,
    loss: LossLike = "mse",
    eps: float = DEFAULT_EPS,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> Diagnosis:
    """Tell whether a loss is held up by too few independent neurons, by its last layer, or by neither.

    The floor is the least loss that the present neurons allow (Yang et al., Theorem 3.2). The cause is "rank" if new
    neurons beside them would lower it much, and "readout" if it lies far below the loss already.

    ``loss`` is a name, a torch loss module, or a function of the output and the target, each at torch's own scale.
    With one logit, "cross_entropy" is the binary one. For an equation, ``residual(model)`` returns a tensor, or
    several, whose mean squares sum to the loss; ``data`` is then the inputs alone. The model is left as it was. The
    other arguments are ``inspect_model``'s.

    >>> from condensation import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 30), nn.Tanh(), nn.Linear(30, 1)), std=0.01, rng=0)
    >>> x = torch.linspace(-1, 1, 200)[:, None]
    >>> diagnose(model, (x, torch.cos(10 * x))).cause
    'rank'
    """
    check_positive("eps", eps, or_zero=True)
    random = generator(rng)
    with torch.inference_mode(False), _all_trainable(unwrap(model)) as frozen:
        user_loss = ModelLoss(
            model, data, read_loss(loss, mse=MEAN), equation=residual, target=target, forward=forward, most=MOST_SAMPLES
        )
        saved = saved_weights(user_loss.model)
        try:
            user_loss.settle_batch_norms()
            found = _diagnosis(StuckModel(user_loss), eps, random)
        finally:
            saved.restore()
    if frozen:
        note = f"Frozen weights count as trainable here, but `revive_` leaves them alone: {some_of(frozen, 4)}."
        found = replace(found, notes=(*found.notes, note))
    return found


@contextlib.contextmanager
def _all_trainable(model: nn.Module) -> Iterator[list[str]]:
    """Yield the names of the frozen weights. What neurons allow does not depend on whether they are being trained."""
    frozen = {name: p for name, p in model.named_parameters() if p.is_floating_point() and not p.requires_grad}
    try:
        for parameter in frozen.values():
            parameter.requires_grad_()
        yield list(frozen)
    finally:
        for parameter in frozen.values():
            parameter.requires_grad_(False)


def _diagnosis(stuck: StuckModel, eps: float, rng: np.random.Generator) -> Diagnosis:
    spectra = read_spectra(stuck.traced, stuck.loss.batches, stuck.layers, eps, Meeting()).spectra
    ranks = {name: count_above(spectrum, eps) for name, spectrum in spectra.items()}
    readout, saved, loss = stuck.readout, stuck.saved(), stuck.first_loss
    problem = readout.linearised()
    is_squares = stuck.loss.is_sum_of_squares
    is_fitted = is_squares and loss <= (_ROUNDING * readout.gain(problem) * readout.norm()) ** 2
    is_linear = is_squares and _is_linear(stuck, problem, rng)
    saved.restore()
    free = stuck.fold()
    with_fresh, size = _with_fresh_neurons(stuck, problem, free, rng)
    saved.restore()

    reach = _REACH * size + 2 * readout.norm()
    linear_fit = readout.best(problem, reach)
    present = linear_fit if is_linear else readout.refit(reach / readout.output_size)
    fresh = min((readout.best(one, reach) for one in with_fresh), key=lambda fit: fit.fair_loss, default=None)
    # A floor that was linearised in a nonlinear equation is too hopeful, so it has to fall further to count.
    needed = _MUCH_LOWER if is_linear or not is_squares else _FAR_LOWER
    lacks_rank = fresh is not None and fresh.fair_loss < needed * min(linear_fit.fair_loss, loss)
    cause: Cause = "rank" if lacks_rank else "other"
    if present.fair_loss < (_FAR_LOWER if lacks_rank else _MUCH_LOWER) * loss:
        cause = "readout"
    if is_fitted:
        cause = "other"

    with_room = [name for name in ranks if name in free and len(free[name]) >= _ROOM * stuck.groups[name].width]
    n_samples = sum(map(len, stuck.loss.batches))
    found = Diagnosis(
        cause=cause,
        explanation="",
        advice="",
        loss=loss,
        floor=min(present.loss, loss),
        floor_is_estimate=not is_linear,
        reach=reach,
        fresh_floor=np.nan if fresh is None else fresh.loss,
        layer=min(with_room or ranks, key=ranks.__getitem__) if cause == "rank" else None,
        ranks=ranks,
        widths={name: stuck.layers[name].width for name in ranks},
        eps=eps,
        skipped=stuck.skipped,
        notes=(*stuck.loss.notes, *([f"Only {n_samples:,} samples were read."] if n_samples >= MOST_SAMPLES else [])),
    )
    explanation, advice = _in_words(found, is_fitted=is_fitted, has_room=bool(with_room))
    terms = [layer.neurons.term for layer in stuck.layers.values() if layer.neurons.term is not None]
    if stuck.loss.equation is not None and not is_fitted and any(map(has_sharp_kink, terms)):
        advice = f"{_KINK_IN_EQUATION} {advice}"
    return replace(found, explanation=explanation, advice=advice)


def _is_linear(stuck: StuckModel, problem: Linearised, rng: np.random.Generator) -> bool:
    """Move the readout at random, and see whether the errors follow its columns."""
    if stuck.readout.is_direct or not problem.columns.any():
        return True
    sizes = np.linalg.norm(problem.columns, axis=0)
    change = rng.standard_normal(len(sizes)) * np.minimum(1, np.median(sizes) / (sizes + np.finfo(float).tiny))
    expected = problem.columns @ change
    stuck.readout.add(change[:, None])
    with stuck.loss.quietly(grad=False):
        found = stuck.loss.errors().detach().cpu().numpy() - problem.values[:, 0]
    return bool(np.linalg.norm(found - expected) <= _LINEAR * np.linalg.norm(expected))


def _with_fresh_neurons(
    stuck: StuckModel, present: Linearised, free: dict[str, Indices], rng: np.random.Generator
) -> tuple[list[Linearised], float]:
    """Return the present problem with new neurons' columns beside its own for each slope, and the outputs' size.

    A layer without redundant neurons lends all its slots for that, since the present columns are already known.
    """
    size = stuck.readout.output_size
    if not free:
        return [], size
    slots = {name: own if len(own) else np.arange(stuck.groups[name].width) for name, own in free.items()}
    n_draws = max(1, round(_FEWEST_FRESH / len(list(slots.values())[-1])))
    problems = []
    for k in progress(len(_SLOPES), "trying new neurons", "try"):
        columns = [present.columns]
        for _ in range(n_draws):
            stuck.redraw(slots, Slope(_SLOPES[k]), rng)
            columns.append(np.nan_to_num(stuck.readout.linearised().columns, posinf=0, neginf=0))
        if _SLOPES[k] == 1:
            size = stuck.readout.size_for(replace(present, columns=columns[-1]))
        problems.append(replace(present, columns=np.hstack(columns)))
    return problems, size


def _in_words(found: Diagnosis, *, is_fitted: bool, has_room: bool) -> tuple[str, str]:
    if is_fitted:
        return "The loss is down to rounding.", "Nothing is stuck. Check the error on held-out points."
    if found.cause == "readout":
        return (
            f"The neurons allow a loss of {found.floor:.3g}, but the last layer has not been fitted to them.",
            "Call `revive_`, which refits it, or train on.",
        )
    if found.layer is not None:
        rank, width = found.ranks[found.layer], found.widths[found.layer]
        return (
            f"Layer {found.layer!r} has {rank} independent neurons of {width}. The present neurons allow a loss of "
            f"about {found.floor:.3g}, and more of them would allow {found.fresh_floor:.3g}.",
            "Call `revive_`, which turns redundant neurons into new ones." if has_room else "Make that layer wider.",
        )
    if np.isnan(found.fresh_floor):
        return (
            "Refitting the last layer would gain little. No layer can take new neurons, so rank was not tested.",
            "If the ranks below are far under the widths, start again from larger or more spread-out weights.",
        )
    if found.fresh_floor < _MUCH_LOWER * found.floor:
        return (
            f"New neurons would lower the loss to {found.fresh_floor:.3g}, but not by much on points left out of the "
            "fit. So they may only fit noise, or the points are too few to tell.",
            "Look at noise in the targets, or diagnose again with more points.",
        )
    return (
        "Neither refitting the last layer nor new neurons would lower the loss by much, judged on points left out of "
        "the fit.",
        "Look at noise in the targets, the learning rate and the weights of the loss's terms. For an equation in time, "
        "try a shorter interval first. Longer training may still help.",
    )
