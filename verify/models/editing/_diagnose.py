"""Say why a model's loss is stuck."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.rank import DEFAULT_EPS, count_above
from condensation.core import Result, Seed, Summary, check_positive, generator, progress
from condensation.verify.models._spectra import read_spectra
from condensation.verify.models.editing._fresh_neurons import Slope
from condensation.verify.models.editing._readout import Linearised
from condensation.verify.models.editing._stuck_model import MOST_SAMPLES, StuckModel
from condensation.verify.models.editing._user_loss import Residual, UserLoss
from condensation.verify.models.tracing._calling import Forward
from condensation.verify.models.tracing._preserve import unwrap
from condensation.verify.models.tracing._selection import skipped_notes

Cause: TypeAlias = Literal["rank", "readout", "other"]

_REACH = 30.0  # times the size of the outputs: about as far as long training moves a readout
_MUCH_LOWER, _FAR_LOWER = 0.4, 0.1  # parts of a loss
_SLOPES = 0.4, 1.0, 2.0  # of new neurons; no one slope suits every target
_FEWEST_FRESH = 96  # neurons that are tried beside the present ones
_LINEAR = 1e-3  # the relative error up to which the loss's errors count as linear in the readout
_FITTED = 1e-10  # of the squared size of the outputs; below it, rounding decides


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """Why a loss is no lower, and what to do next."""

    cause: Cause
    explanation: str
    advice: str
    loss: float
    floor: float  # the least loss that the present neurons allow, if the readout changes by at most ``reach``
    floor_is_estimate: bool  # the loss is not a sum of squares linear in the readout, so the floor was searched for
    reach: float
    fresh_floor: float  # with new, independent neurons beside the present ones; NaN if no layer can take any
    layer: str | None  # that has too few independent neurons, if the cause is "rank"
    ranks: dict[str, int]  # the ε-rank of each hidden layer
    widths: dict[str, int]
    eps: float
    skipped: dict[str, str]  # layers that cannot be given new neurons, and why
    notes: tuple[str, ...]

    def _summary(self) -> Summary:
        kind = "an estimate of the least loss" if self.floor_is_estimate else "the least loss"
        facts = {
            "why": self.explanation,
            "next": self.advice,
            "loss": self.loss,
            "floor": f"{self.floor:.4g}, {kind} that these neurons allow",
        }
        table = {"layer": list(self.ranks), "width": list(self.widths.values()), "ε-rank": list(self.ranks.values())}
        title = {"rank": "too few independent neurons", "readout": "the last layer is not fitted"}
        notes = *skipped_notes(self.skipped), *self.notes
        return Summary(f"Diagnosis: {title.get(self.cause, 'rank is not the trouble')}", facts, table, notes)


def diagnose(
    model: nn.Module,
    data: DataLike,
    *,
    residual: Residual | None = None,
    loss: str = "mse",
    eps: float = DEFAULT_EPS,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> Diagnosis:
    """Tell whether a loss is held up by too few independent neurons, by its last layer, or by neither.

    The floor is the least loss that the present neurons allow (Yang et al., Theorem 3.2). The cause is "rank" if new
    neurons beside them would lower it much, and "readout" if it lies far below the loss already.

    The loss is torch's ``mse_loss`` or ``cross_entropy`` on ``data``. For an equation, ``residual(model)`` returns a
    tensor, or several, whose mean squares sum to the loss; ``data`` is then the inputs alone. The model is left as it
    was. The other arguments are ``inspect_model``'s.

    >>> from condensation import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 30), nn.Tanh(), nn.Linear(30, 1)), std=0.01, rng=0)
    >>> x = torch.linspace(-1, 1, 200)[:, None]
    >>> diagnose(model, (x, torch.cos(10 * x))).cause
    'rank'
    """
    check_positive("eps", eps, or_zero=True)
    random = generator(rng)
    with torch.inference_mode(False), _all_trainable(unwrap(model)):
        stuck = StuckModel(UserLoss(model, data, residual, loss, target, forward, MOST_SAMPLES))
        saved = stuck.saved()
        try:
            return _diagnosis(stuck, eps, random)
        finally:
            saved.restore()


@contextlib.contextmanager
def _all_trainable(model: nn.Module) -> Iterator[None]:
    """A model that was loaded for inference may be frozen throughout, and still has a floor."""
    parameters = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    is_frozen = not any(parameter.requires_grad for parameter in parameters)
    try:
        for parameter in parameters if is_frozen else ():
            parameter.requires_grad_()
        yield
    finally:
        for parameter in parameters if is_frozen else ():
            parameter.requires_grad_(False)


def _diagnosis(stuck: StuckModel, eps: float, rng: np.random.Generator) -> Diagnosis:
    spectra = read_spectra(stuck.traced, stuck.loss.batches, stuck.layers, eps, None).spectra
    ranks = {name: count_above(spectrum, eps) for name, spectrum in spectra.items()}
    widths = {name: stuck.layers[name].width for name in ranks}
    readout, saved = stuck.readout, stuck.saved()
    reach = _REACH * readout.output_size + 2 * readout.norm()
    problem = readout.linearised()
    is_linear = not stuck.loss.classifies and _is_linear(stuck, problem, rng)
    saved.restore()
    linear_fit = problem.best(reach)
    present = linear_fit if is_linear else readout.refit(reach)
    saved.restore()
    fresh_floor, fair_fresh_floor = _floor_with_fresh_neurons(stuck, problem, reach, rng)

    loss, floor = stuck.first_loss, min(present.loss, stuck.first_loss)
    is_fitted = loss <= _FITTED * readout.output_size**2
    # A floor that was linearised in a nonlinear equation is too hopeful, so it has to fall further to count.
    needed = _MUCH_LOWER if is_linear or stuck.loss.classifies else _FAR_LOWER
    lacks_rank = fair_fresh_floor < needed * min(linear_fit.fair_loss, loss)
    cause: Cause = "rank" if lacks_rank else "other"
    if present.fair_loss < (_FAR_LOWER if lacks_rank else _MUCH_LOWER) * loss:
        cause = "readout"
    if is_fitted:
        cause = "other"
    layer = min(ranks, key=ranks.__getitem__) if cause == "rank" else None
    n_samples = sum(map(len, stuck.loss.batches))
    found = Diagnosis(
        cause=cause,
        explanation="",
        advice="",
        loss=loss,
        floor=floor,
        floor_is_estimate=not is_linear,
        reach=reach,
        fresh_floor=fresh_floor,
        layer=layer,
        ranks=ranks,
        widths=widths,
        eps=eps,
        skipped=stuck.skipped,
        notes=(f"Only {n_samples:,} samples were read.",) if n_samples >= MOST_SAMPLES else (),
    )
    explanation, advice = _in_words(found, is_fitted)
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


def _floor_with_fresh_neurons(
    stuck: StuckModel, present: Linearised, reach: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the floor with new neurons beside the present ones, as it is and with noise allowed for.

    A layer without redundant neurons lends all its slots for that, since the present columns are already known.
    """
    if not stuck.groups:
        return np.nan, np.nan
    slots = {name: free if len(free) else np.arange(stuck.groups[name].width) for name, free in stuck.fold().items()}
    n_draws = max(1, round(_FEWEST_FRESH / len(list(slots.values())[-1])))
    fits = []
    for k in progress(len(_SLOPES), "trying new neurons", "try"):
        columns = [present.columns]
        for _ in range(n_draws):
            stuck.redraw(slots, Slope(_SLOPES[k]), rng)
            columns.append(np.nan_to_num(stuck.readout.linearised().columns, posinf=0, neginf=0))
        fits.append(replace(present, columns=np.hstack(columns)).best(reach))
    best = min(fits, key=lambda fit: fit.fair_loss)
    return best.loss, best.fair_loss


def _in_words(found: Diagnosis, is_fitted: bool) -> tuple[str, str]:
    if is_fitted:
        return "The loss is down to rounding.", "Nothing is stuck. Check the error on held-out points."
    if found.cause == "readout":
        return (
            f"The neurons allow a loss of {found.floor:.3g}, but the last layer has not been fitted to them.",
            "Call `revive_`, which refits it, or train on.",
        )
    if found.layer is not None:
        rank, width = found.ranks[found.layer], found.widths[found.layer]
        is_mendable = rank < width and found.layer not in found.skipped
        return (
            f"Layer {found.layer!r} has {rank} independent neurons of {width}. With the present neurons the loss stays "
            f"above {found.floor:.3g}, and new ones would allow {found.fresh_floor:.3g}.",
            "Call `revive_`, which turns redundant neurons into new ones." if is_mendable else "Make that layer wider.",
        )
    tried = "no layer can be tried with new neurons" if np.isnan(found.fresh_floor) else "new neurons would add little"
    return (
        f"The last layer is about as good as these neurons allow, and {tried}.",
        "Look at noise in the targets, the learning rate and the weights of the loss's terms. For an equation in time, "
        "try a shorter interval first. Longer training may still help.",
    )
