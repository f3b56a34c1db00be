"""Train a network, and record its loss, its ε-ranks and the bound on its loss."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import LOSSES, OPTIMIZERS
from condensation.analysis.rank import (
    DEFAULT_EPS,
    Stretch,
    check_width,
    count_above,
    find_jumps,
    find_plateaus,
    loss_bound,
    rank_doubts,
    spectrum_for,
)
from condensation.core import (
    Array,
    CondensationWarning,
    Indices,
    Interrupted,
    Result,
    Seed,
    SettingError,
    Summary,
    check_choice,
    check_count,
    check_positive,
    generator,
    warned,
)
from condensation.multiplicity import ActivationLike, as_activation
from condensation.verify._mlp import MLP
from condensation.verify.training import (
    MOST_STEPS,
    Task,
    as_device,
    as_task,
    check_size,
    init_grid_,
    init_small_,
    init_uniform_density_,
    progress,
)

_RECORDS = 100
_DIVERGED = 1e100


@dataclass(frozen=True, eq=False, repr=False)
class Staircase(Result):
    """A training run, recorded at t steps."""

    activation: str
    eps: float
    steps: Indices  # (t,)
    loss: Array  # (t,), the squared norm of the misfit, or the cross-entropy
    lower: Array  # (t,), the bound on the loss for the neurons of that step; NaN for the cross-entropy
    relative_error: Array  # (t,), ‖u − u*‖/‖u*‖ where u* is known
    ranks: Indices  # (t, depth), the ε-rank of each hidden layer
    eigenvalues: Array  # (t, width), of the last hidden layer
    plateaus: tuple[Stretch, ...]  # of the loss
    jumps: tuple[Stretch, ...]  # of the last hidden layer's rank
    notes: tuple[str, ...]
    _model: MLP

    @property
    def model(self) -> torch.nn.Module:
        """The trained network, in float64."""
        return self._model

    def _summary(self) -> Summary:
        facts = {
            "loss": f"{self.loss[0]:.4g} → {self.loss[-1]:.4g}",
            "lower bound": self.lower[-1],
            "ε-rank": f"{self.ranks[0, -1]} → {self.ranks[-1, -1]} of {self.eigenvalues.shape[1]} at ε = {self.eps:g}",
            "by layer": self.ranks[-1],
            "relative error": self.relative_error[-1],
        }
        events = sorted(
            [*(("plateau", s) for s in self.plateaus), *(("jump", s) for s in self.jumps)], key=lambda e: e[1].start
        )
        table = {
            "event": [name for name, _ in events],
            "steps": [f"{s.start} to {s.end}" for _, s in events],
            "loss": [f"{s.loss_before:.3g} → {s.loss_after:.3g}" for _, s in events],
            "rank": [f"{s.rank_before} → {s.rank_after}" for _, s in events],
        }
        return Summary(f"Staircase of {self.activation} over {self.steps[-1]} steps", facts, table, self.notes)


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
    optimizer: str = "adam",
    loss: str = "mse",
    lr: float = 1e-3,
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

    >>> run = staircase("tanh", "sample:three-cosines", init="grid", steps=100)
    >>> bool(run.ranks[0, -1] > 30 and (run.lower <= run.loss).all())
    True
    """
    init = init or ("default" if init_std is None else "small")
    check_choice("init", init, ("default", "small", "grid", "uniform_density") if init_std is None else ("small",))
    check_positive("init_std", init_std, optional=True)
    check_choice("optimizer", optimizer, OPTIMIZERS)
    check_choice("loss", loss, LOSSES)
    width = width.tolist() if hasattr(width, "tolist") else width
    widths = list(width) if isinstance(width, Sequence) and len(width) else [width]
    for name, count in (*(("width", one) for one in widths), ("depth", depth), ("every", every)):
        check_count(name, count, optional=name != "width")
    sizes = [int(one) for one in widths]  # type: ignore[arg-type]
    check_count("steps", steps, least=0, most=MOST_STEPS)
    check_positive("lr", lr)
    if callback is not None and not callable(callback):
        raise SettingError(f"`callback` must be a function of the step and the model, not {callback!r}.")
    check_positive("eps", eps, or_zero=True)
    check_width(max(sizes))
    place, random = as_device(device), generator(rng)
    task = as_task(data, target, quadrature, place, labels=loss == "cross_entropy")
    listed = list(act) if isinstance(act, list | tuple) else None
    depth = depth or (len(listed) if listed else len(sizes) if isinstance(width, Sequence) else 2)
    check_size(max(sizes), depth, max(*task.x.shape, *sizes), "depth")
    sizes = sizes if isinstance(width, Sequence) else sizes * depth
    if len(sizes) != depth:
        raise SettingError(f"`width` lists {len(sizes)} widths for {depth} hidden layers. Give one for each.")
    if listed is not None and len(listed) != depth:
        raise SettingError(f"`act` lists {len(listed)} activations for {depth} hidden layers. Give one for each.")
    acts = [as_activation(one) for one in listed] if listed else [as_activation(act)] * depth
    if output_bias and task.is_poisson:
        raise SettingError("A Poisson problem is solved without an output bias. Leave out `output_bias`.")
    model = MLP(
        acts, [task.x.shape[1], *sizes, task.target.shape[1]], random, residual=residual, output_bias=output_bias
    )
    first = model.hidden[0]
    assert isinstance(first, torch.nn.Linear)
    box = task.box + np.outer(task.box[:, 0] == task.box[:, 1], [-0.5, 0.5])
    if init == "small":
        init_small_(model, std=init_std or 1e-4, rng=random)
    elif init == "grid":
        init_grid_(first, domain=box)
    elif init == "uniform_density":
        init_uniform_density_(first, domain=box, gamma=gamma, rng=random)
    model.to(place)
    trainer = (torch.optim.Adam if optimizer == "adam" else torch.optim.SGD)(model.parameters(), lr=lr, fused=True)

    log, every = _Log(model, task, eps), every or max(1, steps // _RECORDS)
    try:
        for step in progress(steps + 1, "training"):
            with torch.enable_grad():
                value = task.loss(model)
            if not value.item() < _DIVERGED:
                if step == 0:
                    raise SettingError("The loss is not finite at the start. Standardise the data, or start smaller.")
                return log.result(warned(f"Training diverged at step {step}. Lower `lr`, or standardise the data."))
            if step % every == 0 or step == steps:
                log.record(step, value.item())
                if callback:
                    callback(step, model)
            if step < steps:
                trainer.zero_grad()
                torch.autograd.backward(value)
                trainer.step()
    except KeyboardInterrupt:
        if not log.rows:
            raise
        raise Interrupted(log.result("Training was interrupted.")) from None
    return log.result()


class _Log:
    def __init__(self, model: MLP, task: Task, eps: float) -> None:
        self.model, self.task, self.eps = model, task, eps
        self.rows: list[tuple[Any, ...]] = []
        self.doubts: list[str] = []

    @torch.no_grad()
    def record(self, step: int, loss: float) -> None:
        task, model = self.task, self.model
        layers, weights = model.layers(task.x[: task.inside]), task.weights[: task.inside]
        spectra = [spectrum_for(layer, weights, self.eps) for layer in layers]
        features, beta = task.features(model), model.readout.weight.T
        if model.readout.bias is not None:
            features = torch.nn.functional.pad(features, (0, 1), value=1.0)
            beta = torch.cat([beta, model.readout.bias[None]])
        with warnings.catch_warnings():  # its doubts are those of the rank, which are given once at the end
            warnings.simplefilter("ignore", CondensationWarning)
            lower = loss_bound(features, beta, task.target, quadrature=task.weights).lower
        lower = np.nan if task.classifies else lower
        self.doubts = list(rank_doubts(spectra[-1], self.eps).values()) or self.doubts
        ranks = [count_above(spectrum, self.eps) for spectrum in spectra]
        error = task.relative_error(model)
        self.rows.append((step, loss, lower, error if math.isfinite(error) else np.nan, ranks, spectra[-1].eigenvalues))

    def result(self, *notes: str) -> Staircase:
        steps, loss, lower, error, ranks, eigenvalues = map(np.array, zip(*self.rows, strict=True))
        stairs = find_plateaus(steps, loss, ranks[:, -1]), find_jumps(steps, loss, ranks[:, -1])
        name = ", ".join(dict.fromkeys(act.name for act in self.model.acts))
        notes = (*notes, *map(warned, self.doubts), *self.task.notes)
        return Staircase(name, self.eps, steps, loss, lower, error, ranks, eigenvalues, *stairs, notes, self.model)
