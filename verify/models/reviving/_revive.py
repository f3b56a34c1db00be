"""Get a stuck model moving: try a few renewals of its neurons, and keep the one that helps its optimiser most."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from condensation.analysis.data import DataLike, Target
from condensation.analysis.run import MEAN, LossLike, read_loss
from condensation.core import (
    Doubt,
    Indices,
    Result,
    Seed,
    SettingError,
    Summary,
    as_frame,
    counted,
    doubts_among,
    generator,
    shows_progress,
    warns_of_doubts,
)
from condensation.verify.models.loss import Residual
from condensation.verify.models.reviving._decision import NOTHING, REACH, Candidate, Decision, decide
from condensation.verify.models.reviving._live_state import AVERAGES, Mending, Saved, read_live_optimizer
from condensation.verify.models.reviving._run_loss import RunLoss, without_autocast
from condensation.verify.models.reviving._stuck_model import MOST_SAMPLES, LossRecipe, StuckModel
from condensation.verify.models.reviving._trial import rate_of
from condensation.verify.models.reviving._wiring import misread_residual
from condensation.verify.models.tracing import Forward, skipped_notes, tensors_in, unwrap
from condensation.verify.models.watching import Processes

_AVERAGES_NOTE = "If you keep an average of the weights (EMA, SWA), start it again: it would mix old and new neurons."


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
    lr: float | None = None  #: the rate at which a revival pays, if it does not at the optimiser's own
    forced: bool = False  #: the change was made although the trial spoke against it

    _derived = ("changed",)

    @property
    def changed(self) -> bool:
        return self.chosen != NOTHING

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each change that was tried."""
        after_trial = [self.after_trial.get(name, np.nan) for name in self.tried]
        columns = {"tried": list(self.tried), "loss": self.tried.values(), "after_trial": after_trial}
        return as_frame(columns, index="tried")

    def _answer(self) -> str:
        if not self.changed and self.lr is not None:
            return (
                f"Not revived: a revival pays only at a rate of {self.lr:.2g}, since at its own your optimiser undoes "
                "the gain. Lower the rate and call again, or pass `force=True`."
            )
        if not self.changed:
            return (
                f"Not revived: no change was clearly better than training on from a loss of {self.loss_before:.3g}, so "
                "the model is as it was. `diagnose` looks for other causes, and `force=True` overrides the trial."
            )
        n_renewed = sum(len(slots) for slots in self.renewed.values())
        renewed = f"renewing {counted(n_renewed, 'neuron')} and " if n_renewed else ""
        lower = "" if self.lr is None else f" at a rate of {self.lr:.2g}, since a higher one undoes the gain"
        return (
            f"Revived{' by force, against the trial' if self.forced else ''}: the loss went from "
            f"{self.loss_before:.3g} to {self.loss_after:.3g}, by {renewed}refitting the last layer. Train on{lower}, "
            "and check the error on held-out points."
        )

    def _summary(self) -> Summary:
        facts = {}
        for name, slots in self.renewed.items():
            facts[f"layer {name}"] = f"{len(slots)} of {counted(self.widths[name], 'neuron')} renewed"
        table = {
            "tried": list(self.tried),
            "loss": list(self.tried.values()),
            "after the trial": [self.after_trial.get(name) for name in self.tried],
        }
        notes = [*skipped_notes(self.skipped), *self.notes]
        return Summary(self._answer(), f"Chosen: {self.chosen}", facts, table, notes)


@shows_progress("reviving")
@warns_of_doubts
def revive_(
    model: nn.Module,
    data: DataLike,
    *,
    residual: Residual | None = None,
    objective: Residual | None = None,
    loss: LossLike = "mse",
    optimizer: Optimizer | None = None,
    force: bool = False,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> Revival:
    """Give redundant neurons new directions, and refit the last layer, in place.

    A few slopes of new neurons are tried, beside a refit alone. The best are trained for a short trial, which is then
    undone, and so is the model as it was. A change is made if it ends clearly lower, and the loss then never ends
    higher than it was. ``force`` takes the best candidate whatever the trial says.

    ``optimizer`` is the one that will follow, L-BFGS too. The trial steps a copy of it, and its state is then mended
    for the weights that changed. Frozen weights and the random state are left alone, and after an error or Ctrl-C so
    is everything. On an untrained model this is an initialiser fitted to the data. The other arguments are
    ``diagnose``'s.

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
    optimizer = read_live_optimizer(optimizer, unwrap(model))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError("Every weight of the model is frozen, so none may change. Call `requires_grad_()`.")
    recipe = LossRecipe(data, read_loss(loss, mse=MEAN), residual, objective, target, forward)
    with torch.inference_mode(False), without_autocast(model) as arithmetic:
        stuck = StuckModel(model, recipe, arithmetic, optimizer)
        is_large = sum(map(len, stuck.loss.batches)) >= MOST_SAMPLES
        whole = RunLoss(recipe.loss_of(model, math.inf), arithmetic) if is_large else stuck.run
        with stuck.studied():
            loss_before, doubts = whole.whole(), misread_residual(stuck)
            decision = decide(stuck, random)
            chosen = decision.candidates[0]
            if force or decision.pays_at_own_rate:
                chosen = decision.chosen or decision.best
            _load(stuck, chosen)
            loss_after = whole.whole()
            if not (force or loss_after <= loss_before):  # a change may have helped on the sample alone
                chosen, loss_after = decision.candidates[0], loss_before
            after = stuck.saved()
            mending = None if optimizer is None else Mending(optimizer, stuck.start, stuck.run)
        if chosen.name != NOTHING:
            _commit(stuck, after, mending)
    return _revival(stuck, decision, chosen, (loss_before, loss_after), doubts)


def _load(stuck: StuckModel, chosen: Candidate) -> None:
    """Give the model a candidate's weights. The samples that have judged it may now be fitted too."""
    chosen.weights.restore()
    if chosen.name != NOTHING:
        if stuck.run.fitted is not None:
            with stuck.run.on_all_samples():
                stuck.readout.refit(REACH)
        stuck.loss.settle_batch_norms()


def _commit(stuck: StuckModel, after: Saved, mending: Mending | None) -> None:
    before, optimizer = stuck.saved(), stuck.optimizer
    state = {} if optimizer is None else dict(optimizer.state)
    memory = Saved(tensors_in(list(state.values())))
    try:
        after.restore()
        if optimizer is not None and mending is not None:
            mending.apply(optimizer)
    except BaseException:
        before.restore()
        memory.restore()
        if optimizer is not None:
            optimizer.state.update(state)
        raise
    for parameter in stuck.model.parameters():
        if parameter.grad is not None and not parameter.grad.is_sparse:  # a step that is still to come must not use it
            parameter.grad[parameter != before.values[parameter]] = 0


def _revival(
    stuck: StuckModel, decision: Decision, chosen: Candidate, losses: tuple[float, float], doubts: list[str]
) -> Revival:
    optimizer, is_changed = stuck.optimizer, chosen.name != NOTHING
    notes = [*doubts, *doubts_among(stuck.loss.notes)]
    if not stuck.readout.weights:
        notes.append("No last layer can be refitted, so there was nothing to try. Is it frozen?")
    if is_changed and optimizer is None:
        notes.append("If an optimiser has trained this model, pass it as `optimizer` next time, or start a new one.")
    if is_changed and optimizer and any(name in own for own in optimizer.state.values() for name in AVERAGES):
        notes.append(
            Doubt("Your optimiser's average of the weights now starts from the revived ones where they differ.")
        )
    if is_changed:
        notes.append(_AVERAGES_NOTE)
    rate = rate_of(optimizer)
    return Revival(
        loss_before=losses[0],
        loss_after=losses[1] if is_changed else losses[0],
        chosen=chosen.name,
        renewed={name: chosen.slots.get(name, np.zeros(0, dtype=np.intp)) for name in stuck.renewable},
        widths={name: one.width for name, one in stuck.renewable.items()},
        tried={one.name: one.loss for one in decision.candidates},
        after_trial={name: trial.loss for name, trial in decision.trials.items()},
        skipped=stuck.skipped,
        notes=tuple(notes),
        lr=None if rate is None or decision.factor == 1 else rate * decision.factor,
        forced=is_changed and not decision.pays_at_own_rate,
    )
