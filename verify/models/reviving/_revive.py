"""Get a stuck model moving: try a few renewals of its redundant neurons, and keep the one that helps most."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.run import MEAN, LossLike, read_loss
from condensation.core import (
    Indices,
    Result,
    Seed,
    SettingError,
    Summary,
    as_frame,
    counted,
    doubts_among,
    generator,
    progress,
    shows_progress,
    warns_of_doubts,
)
from condensation.verify.models.loss import ModelLoss, Residual
from condensation.verify.models.reviving._fresh_neurons import Slope
from condensation.verify.models.reviving._live_state import (
    Saved,
    check_optimizer,
    mended_state,
    parameters_of,
    trial_optimizer,
)
from condensation.verify.models.reviving._stuck_model import MOST_SAMPLES, StuckModel, saved_weights
from condensation.verify.models.tracing import Forward, skipped_notes
from condensation.verify.models.watching import Processes
from condensation.verify.training import AutogradLoss, train

_NOTHING, _REFIT = "change nothing", "refit the last layer"
# A refit may change the readout by so many times the size of the outputs. A large readout fits best, but can make the
# loss too steep to train on, so the trial decides between the two.
_REACH, _LONG_REACH = 5.0, 25.0
_WORTH_LARGER = 0.25  # the larger one is a candidate only if it lowers the loss to this part
_MOST_SLOPES = 5
_TRIAL_STEPS = 60
_JUDGED_STEPS = 15  # the last of a trial
_ON_TRIAL = 2  # candidates with the lowest losses, beside changing nothing
_WORTH_IT = 0.9  # a change must bring the loss after the trial below this part of that without it


@dataclass(frozen=True, eq=False, repr=False)
class Revival(Result):
    """What ``revive_`` tried, and what it did."""

    loss_before: float
    loss_after: float
    chosen: str  #: a key of ``tried``
    renewed: dict[str, Indices]  #: for each layer that it covers, the neurons that have new directions
    widths: dict[str, int]
    tried: dict[str, float]  #: the loss of each candidate
    after_trial: dict[str, float]  #: that of the best ones, after a short trial of training
    skipped: dict[str, str]  #: layers that were left alone, and why
    notes: tuple[str, ...]

    _derived = ("changed",)

    @property
    def changed(self) -> bool:
        return self.chosen != _NOTHING

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each change that was tried."""
        after_trial = [self.after_trial.get(name, np.nan) for name in self.tried]
        columns = {"tried": list(self.tried), "loss": self.tried.values(), "after_trial": after_trial}
        return as_frame(columns, index="tried")

    def _answer(self) -> str:
        if not self.changed:
            advice = " ".join(self.notes) or "Train on, with a lower rate or L-BFGS, or start again with a wider model."
            return (
                f"Not revived: nothing beat training on from a loss of {self.loss_before:.3g}, so the model is as it "
                f"was. {advice}"
            )
        n_renewed = sum(len(slots) for slots in self.renewed.values())
        renewed = f"renewing {counted(n_renewed, 'redundant neuron')} and " if n_renewed else ""
        return (
            f"Revived: the loss went from {self.loss_before:.3g} to {self.loss_after:.3g}, by {renewed}refitting the "
            "last layer. Train on, and check the error on held-out points."
        )

    def _summary(self) -> Summary:
        facts = {}
        for name, slots in self.renewed.items():
            facts[f"layer {name}"] = f"{len(slots)} of {counted(self.widths[name], 'neuron')} renewed"
        table = {
            "tried": list(self.tried),
            "loss": list(self.tried.values()),
            f"after {_TRIAL_STEPS} steps": [self.after_trial.get(name) for name in self.tried],
        }
        notes = [*skipped_notes(self.skipped), *(self.notes if self.changed else ())]
        return Summary(self._answer(), f"Chosen: {self.chosen}", facts, table, notes)


@dataclass(frozen=True, eq=False)
class _Candidate:
    name: str
    weights: Saved
    loss: float
    optimism: float  # the factor by which its refit has lowered the loss by fitting noise
    slots: dict[str, Indices]

    @property
    def fair_loss(self) -> float:
        return self.loss * self.optimism


@shows_progress("reviving")
@warns_of_doubts
def revive_(
    model: nn.Module,
    data: DataLike,
    *,
    residual: Residual | None = None,
    loss: LossLike = "mse",
    optimizer: torch.optim.Optimizer | None = None,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> Revival:
    """Fold redundant neurons into the others, give their slots new directions, and refit the last layer, in place.

    A few slopes of new neurons are tried, beside a refit alone and changing nothing. The best are trained for a short
    trial, which is then undone, and the loss after it decides. The loss never ends higher than it was.

    Pass the ``optimizer`` of a live run. The trial then uses a copy of it, and its state is mended for the weights that
    changed. Frozen weights and the random state are left alone, and after an error or Ctrl-C so is everything. On an
    untrained model this is an initialiser fitted to the data. The other arguments are ``diagnose``'s.

    >>> from condensation import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 30), nn.Tanh(), nn.Linear(30, 1)), std=0.01, rng=0)
    >>> x = torch.linspace(-1, 1, 200)[:, None]
    >>> revival = revive_(model, (x, torch.cos(10 * x)))
    >>> revival.loss_after < revival.loss_before / 100
    True
    """
    random = generator(rng)
    if Processes(model).count > 1:
        raise SettingError(
            "Under DistributedDataParallel each process would choose other weights. Revive `model.module` on rank 0, "
            "then send its state dict, and the optimiser's, to the others."
        )
    with torch.inference_mode(False):
        loss_on = functools.partial(
            ModelLoss, model, loss=read_loss(loss, mse=MEAN), equation=residual, target=target, forward=forward
        )
        data, again = itertools.tee(data) if isinstance(data, Iterator) else (data, data)
        whole = loss_on(data)
        check_optimizer(optimizer, whole.model)
        if not any(parameter.requires_grad for parameter in whole.model.parameters()):
            raise SettingError("Every weight of the model is frozen, so none may change. Call `requires_grad_()`.")
        is_large = sum(map(len, whole.batches)) > MOST_SAMPLES
        sample = loss_on(again, most=MOST_SAMPLES) if is_large else whole
        before = Saved([*saved_weights(whole.model).values, *parameters_of(optimizer)])
        state = None if optimizer is None else dict(optimizer.state)
        try:
            sample.settle_batch_norms()
            return _revive(StuckModel(sample), whole, before, optimizer, random)
        except BaseException:
            before.restore()
            if optimizer is not None and state is not None:
                optimizer.state.update(state)
            raise


def _revive(
    stuck: StuckModel,
    whole: ModelLoss,
    before: Saved,
    optimizer: torch.optim.Optimizer | None,
    rng: np.random.Generator,
) -> Revival:
    loss_before = whole()
    nothing, *others = _candidates(stuck, rng)
    hopeful = sorted((one for one in others if one.loss < nothing.loss), key=lambda one: one.fair_loss)
    on_trial = [nothing, *hopeful[:_ON_TRIAL]] if hopeful else []
    after_trial = {one.name: _after_trial(stuck, one, before, optimizer) for one in on_trial}

    def score(one: _Candidate) -> float:
        # Without the run's optimiser, a trial that goes badly may only show that its rate does not suit.
        reached = min(after_trial[one.name], one.loss) if optimizer is None else after_trial[one.name]
        return reached * (_WORTH_IT if one is nothing else one.optimism)

    chosen = min(on_trial, key=score, default=nothing)
    before.restore()
    chosen.weights.restore()
    loss_after = whole() if chosen is not nothing else loss_before
    if chosen is nothing or not loss_after <= loss_before:  # a change may have helped on the sample alone
        before.restore()
        chosen, loss_after = nothing, loss_before
    if optimizer is not None and chosen is not nothing:
        state = mended_state(optimizer, before, stuck.loss)
        optimizer.state.clear()
        optimizer.state.update(state)
    for parameter in whole.model.parameters():
        if parameter.grad is not None and not parameter.grad.is_sparse:  # a step that is still to come must not use it
            parameter.grad[parameter != before.values[parameter]] = 0
    notes = []
    if optimizer is None and chosen is not nothing:
        notes.append("If an optimiser has trained this model, pass it as `optimizer` next time, or start a new one.")
    if chosen is nothing and hopeful and hopeful[0].fair_loss < _WORTH_LARGER * nothing.loss and optimizer is not None:
        notes.append(
            f"A loss of {hopeful[0].loss:.3g} was within reach, but your optimiser undid the gain. Lower its rate or "
            "standardise the inputs. At the end of training, leave out `optimizer`."
        )
    members = {member: name for name, group in stuck.groups.items() for member in group.members}
    return Revival(
        loss_before=loss_before,
        loss_after=loss_after,
        chosen=chosen.name,
        renewed={member: chosen.slots.get(name, np.zeros(0, dtype=np.intp)) for member, name in members.items()},
        widths={member: stuck.groups[name].width for member, name in members.items()},
        tried={one.name: one.loss for one in (nothing, *others)},
        after_trial=after_trial,
        skipped=stuck.skipped,
        notes=(*notes, *doubts_among(whole.notes)),
    )


def _candidates(stuck: StuckModel, rng: np.random.Generator) -> list[_Candidate]:
    """Return each candidate's weights. The first changes nothing."""

    def refitted(name: str, slots: dict[str, Indices], reach: float = _REACH) -> _Candidate:
        fit = stuck.readout.refit(reach, has_new_neurons=bool(slots))
        return _Candidate(name, stuck.saved(), fit.loss, fit.fair_loss / fit.loss if fit.loss else 1.0, slots)

    as_it_is = stuck.saved()
    found = [_Candidate(_NOTHING, as_it_is, stuck.first_loss, 1.0, {}), refitted(_REFIT, {})]
    as_it_is.restore()
    slots = stuck.fold()
    folded = stuck.saved()
    by_slope: dict[float, _Candidate] = {}
    for _ in progress(_MOST_SLOPES if any(map(len, slots.values())) else 0, "trying new neurons", "try"):
        slope = _next_slope(by_slope)
        if slope is None:
            break
        folded.restore()
        stuck.redraw(slots, Slope(slope), rng)
        by_slope[slope] = refitted(f"new neurons of slope {slope:g}", slots)
    found += by_slope.values()
    best = min(found[1:], key=lambda one: one.fair_loss)
    best.weights.restore()
    larger = refitted(f"{best.name}, with larger output weights", best.slots, _LONG_REACH)
    return [*found, larger] if larger.fair_loss < _WORTH_LARGER * best.fair_loss else found


def _next_slope(tried: dict[float, _Candidate]) -> float | None:
    """Halve or double the slope for as long as the best one is the least or the greatest that was tried."""
    if not tried:
        return 1.0
    best = min(tried, key=lambda slope: tried[slope].fair_loss)
    return best / 2 if best == min(tried) else best * 2 if best == max(tried) else None


def _after_trial(
    stuck: StuckModel, candidate: _Candidate, before: Saved, optimizer: torch.optim.Optimizer | None
) -> float:
    """Train from a candidate, and return its typical loss at the end. A refit that training undoes is no gain."""
    before.restore()
    candidate.weights.restore()
    trial = trial_optimizer(optimizer, before, stuck.loss)
    gradients = {parameter: parameter.grad for parameter in parameters_of(trial)}
    try:
        with stuck.loss.quietly():
            objective = AutogradLoss(lambda _: stuck.loss.tensor())

            def step(_: int) -> None:
                objective.set_gradients([parameter for parameter in gradients if parameter.requires_grad])
                trial.step()

            run = train(objective, step, _TRIAL_STEPS)
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    return math.inf if run.ending == "diverged" else float(np.median(run.loss[-_JUDGED_STEPS:]))
