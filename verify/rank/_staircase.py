"""Train a network, and record its loss, its ε-ranks and the bound on its loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from condensation.analysis.data import DataLike, Target
from condensation.analysis.rank import (
    DEFAULT_EPS,
    Stretch,
    count_above,
    find_jumps,
    loss_bound,
    plateau_stretches,
    rank_doubts,
    spectrum_for,
)
from condensation.analysis.run import (
    SUM,
    LossLike,
    OptimizerLike,
    Trajectory,
    is_instance,
    read_loss,
    read_losses,
    read_optimizer,
)
from condensation.core import (
    Array,
    Doubt,
    Indices,
    Interrupted,
    Result,
    Seed,
    SettingError,
    Summary,
    as_frame,
    check_count,
    check_positive,
    counted,
    generator,
    shows_progress,
    warns_of_doubts,
    without_warnings,
)
from condensation.multiplicity import ActivationLike
from condensation.verify._mlp import MLP
from condensation.verify.training import (
    MOST_STEPS,
    AutogradLoss,
    RunSoFar,
    Task,
    as_device,
    as_task,
    build_mlp,
    initialise_mlp,
    node_doubts,
    optimizer_rule,
    torch_optimizer,
    train,
)

_RECORDS = 100
_USUAL_LR = 1e-3
_DIVERGED = 1e100  # a loss whose gradients and Gram matrices would soon overflow


@dataclass(frozen=True, eq=False, repr=False)
class Staircase(Result):
    """A training run, recorded at t steps."""

    activation: str
    eps: float
    steps: Indices  #: (t,)
    loss: Array  #: (t,); for "mse", the squared norm of the misfit
    lower: Array  #: (t,), a bound on the loss for that step's neurons and size of readout; NaN but for "mse"
    relative_error: Array  #: (t,), ‖u − u*‖/‖u*‖ where u* is known
    ranks: Indices  #: (t, depth), the ε-rank of each hidden layer
    eigenvalues: Array  #: (t, width), of the last hidden layer
    plateaus: tuple[Stretch, ...]  #: of the loss
    jumps: tuple[Stretch, ...]  #: of the last hidden layer's rank
    notes: tuple[str, ...]
    _model: MLP
    _early_end: str = ""  # the note that says why training stopped before its last step, if it did

    @property
    def model(self) -> torch.nn.Module:
        """The trained network, in float64."""
        return self._model

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each recorded step, and the ε-rank of each hidden layer."""
        columns = {"step": self.steps, "loss": self.loss, "lower": self.lower, "relative_error": self.relative_error}
        ranks = {f"epsilon_rank_{k + 1}": column for k, column in enumerate(self.ranks.T)}
        return as_frame(columns | ranks, index="step")

    def _summary(self) -> Summary:
        answer = (
            f"In {self.steps[-1]:,} steps the loss went from {self.loss[0]:.3g} to {self.loss[-1]:.3g}, with "
            f"{counted(len(self.plateaus), 'plateau')}. Meanwhile the number of neurons that act independently in the "
            f"last hidden layer (its ε-rank) went from {self.ranks[0, -1]} to {self.ranks[-1, -1]}."
        )
        if self._early_end:
            answer = f"{self._early_end} {answer}"
        facts = {
            "loss": f"{self.loss[0]:.4g} → {self.loss[-1]:.4g}",
            "lower bound, at this size of last layer": self.lower[-1],
            "ε-rank": f"{self.ranks[0, -1]} → {self.ranks[-1, -1]} of {self.eigenvalues.shape[1]} at ε = {self.eps:g}",
            "ε-rank by layer": self.ranks[-1],
            "error over the target's size": self.relative_error[-1],
        }
        events = sorted(
            [*(("plateau", s) for s in self.plateaus), *(("rank jump", s) for s in self.jumps)],
            key=lambda e: e[1].start,
        )
        table = {
            "event": [name for name, _ in events],
            "steps": [f"{s.start} to {s.end}" for _, s in events],
            "loss": [f"{s.loss_before:.3g} → {s.loss_after:.3g}" for _, s in events],
            "ε-rank": [f"{s.rank_before} → {s.rank_after}" for _, s in events],
        }
        title = f"Staircase of {self.activation} over {self.steps[-1]:,} steps"
        return Summary(answer, title, facts, table, [note for note in self.notes if note != self._early_end])


@shows_progress("following the rank")
@warns_of_doubts
def staircase(
    act: ActivationLike | Sequence[ActivationLike],
    data: DataLike,
    *,
    target: Target = None,
    quadrature: Any = None,
    depth: int | None = None,
    width: int | Sequence[int] = 50,
    residual: bool = False,
    output_bias: bool = False,
    init: str | None = None,
    init_std: float | None = None,
    gamma: float = 2.0,
    optimizer: OptimizerLike = "adam",
    loss: LossLike = "mse",
    lr: float = _USUAL_LR,
    steps: int = 10_000,
    every: int | None = None,
    eps: float = DEFAULT_EPS,
    callback: Callable[[int, torch.nn.Module], object] | None = None,
    device: str | torch.device | None = None,
    rng: Seed = 0,
) -> Staircase:
    """Train an MLP or a ResNet by full batches, and follow its ε-rank (Yang et al., Section 2.2).

    ``data`` is data to fit, or a ``Poisson`` problem. ``act`` and ``width`` may be lists, one for each of
    ``depth`` hidden layers (default 2). ``init`` is ``"default"`` (torch's), ``"small"`` (implied by ``init_std``), or,
    for the first layer, ``"grid"`` or ``"uniform_density"`` (with ``gamma``). A record is taken, and
    ``callback(step, model)`` is called, after each ``every`` steps: 100 times by default.

    ``loss`` and ``optimizer`` are as in ``predict_orientations``. Here the name "mse" is the mean over the rows of the
    sum over the outputs, with no factor ½, and it alone has a lower bound.

    >>> run = staircase("tanh", "sample:three-cosines", init="grid", steps=100)
    >>> bool(run.ranks[0, -1] > 30 and (run.lower <= run.loss).all())
    True
    """
    check_positive("lr", lr)
    trainer = read_optimizer(optimizer, lr=None if is_instance(optimizer) and lr == _USUAL_LR else lr)
    criterion = read_loss(loss, mse=SUM)
    check_count("steps", steps, least=0, most=MOST_STEPS)
    check_count("every", every, optional=True)
    check_positive("eps", eps, or_zero=True)
    if callback is not None and not callable(callback):
        raise SettingError(f"`callback` must be a function of the step and the model, not {callback!r}.")
    place, random = as_device(device), generator(rng)
    task = as_task(data, target, quadrature, place, criterion)
    model = build_mlp(act, task, random, depth=depth, width=width, residual=residual, output_bias=output_bias)
    initialise_mlp(model, task, random, init=init, init_std=init_std, gamma=gamma)
    model.to(place)
    interval = every or max(1, steps // _RECORDS)

    def observe(run: RunSoFar) -> None:
        if run.step % interval == 0 or run.step == steps:
            run.record(**_measurements(model, task, eps))
            if callback:
                callback(run.step, model)

    def finite_loss(_step: int) -> torch.Tensor:
        value = task.loss(model)
        if value > _DIVERGED:
            raise FloatingPointError
        return value

    objective = AutogradLoss(finite_loss)
    rule = optimizer_rule(torch_optimizer(list(model.parameters()), trainer, fused=True), objective)
    trajectory = train(objective, rule, steps, [observe], keep_partial=True)
    if trajectory.ending == "interrupted":
        raise Interrupted(_result(trajectory, model, task, eps)) if trajectory.records else KeyboardInterrupt
    if not trajectory.records:
        raise SettingError("The loss is not finite at the start. Standardise the data, or start smaller.")
    if trajectory.ending != "diverged":
        task = replace(task, notes=(*map(Doubt, node_doubts(data, task, model)), *task.notes))
    return _result(trajectory, model, task, eps)


@torch.no_grad()
def _measurements(model: MLP, task: Task, eps: float) -> dict[str, Any]:
    weights = task.weights[: task.inside]
    spectra = [spectrum_for(layer, weights, eps) for layer in model.layers(task.x[: task.inside])]
    error = task.relative_error(model)
    return {
        "lower": _lower_bound(model, task) if task.criterion.is_squared else np.nan,
        "relative_error": error if math.isfinite(error) else np.nan,
        "ranks": [count_above(spectrum, eps) for spectrum in spectra],
        "eigenvalues": spectra[-1].eigenvalues,
        "doubts": rank_doubts(spectra[-1], eps),
    }


def _lower_bound(model: MLP, task: Task) -> float:
    features, beta = task.features(model), model.readout.weight.T
    if model.readout.bias is not None:
        features = torch.nn.functional.pad(features, (0, 1), value=1.0)
        beta = torch.cat([beta, model.readout.bias[None]])
    with without_warnings():  # its doubts are those of the rank, which are given once at the end
        return loss_bound(features, beta, task.target, quadrature=task.weights).lower


def _result(trajectory: Trajectory, model: MLP, task: Task, eps: float) -> Staircase:
    early_end = ""
    if trajectory.ending == "diverged":
        early_end = Doubt(f"Training diverged at step {len(trajectory.loss)}. Lower `lr`, or standardise the data.")
    elif trajectory.ending == "interrupted":
        early_end = "Training was interrupted."
    notes = [early_end] if early_end else []
    doubts = [record["doubts"] for record in trajectory.records if record["doubts"]]
    if doubts:
        notes += map(Doubt, doubts[-1].values())
    steps = trajectory.series("step")
    loss = trajectory.loss[steps]
    ranks = trajectory.series("ranks")
    return Staircase(
        activation=", ".join(dict.fromkeys(act.name for act in model.acts)),
        eps=eps,
        steps=steps,
        loss=loss,
        lower=trajectory.series("lower"),
        relative_error=trajectory.series("relative_error"),
        ranks=ranks,
        eigenvalues=trajectory.series("eigenvalues"),
        plateaus=plateau_stretches(read_losses(trajectory.steps, trajectory.loss), steps, ranks[:, -1]),
        jumps=find_jumps(steps, loss, ranks[:, -1]),
        notes=(*notes, *task.notes),
        _model=model,
        _early_end=early_end,
    )
