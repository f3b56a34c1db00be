"""What ``diagnose`` and ``revive_`` both need to know of a model, and what both can do to it."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from condensation.analysis.data import DataLike, Target
from condensation.analysis.run import Loss
from condensation.core import Indices, SettingError
from condensation.verify.models.loss import ModelLoss, Residual, leaves_of
from condensation.verify.models.pruning import CannotCut
from condensation.verify.models.reviving._fresh_neurons import Renewable, Slope
from condensation.verify.models.reviving._live_state import Mending, Saved, parameters_of, saved_weights, twin_of
from condensation.verify.models.reviving._readout import Readout
from condensation.verify.models.reviving._run_loss import Arithmetic, RunLoss
from condensation.verify.models.reviving._trial import TRIAL_PASSES, Trial, run_trial, scale_rate_, usual_adam
from condensation.verify.models.tracing import Forward

MOST_SAMPLES = 10_000  # on which a model is studied
_LONG_TRIAL = 5 * TRIAL_PASSES
_MOST_PASSES = 620  # of a diagnosis, which then costs less than 1,000 steps of training


@dataclass(eq=False)
class LossRecipe:
    """The user's data and loss. It can be set to a model many times, even if the batches can be read only once."""

    data: DataLike
    loss: Loss
    residual: Residual | None
    objective: Residual | None
    target: Target
    forward: Forward | None

    def read_data(self) -> DataLike:
        if not isinstance(self.data, Iterator):
            return self.data
        self.data = itertools.tee(self.data, 1)[0]
        return copy.copy(self.data)

    def loss_of(self, model: nn.Module, most: float = MOST_SAMPLES) -> ModelLoss:
        given: dict[str, Any] = {"objective": self.objective, "target": self.target, "forward": self.forward}
        return ModelLoss(model, self.read_data(), self.loss, equation=self.residual, most=most, **given)


class StuckModel:
    """A model with its readout, the layers that can be renewed, and the optimiser that will go on with it."""

    def __init__(
        self, model: nn.Module, recipe: LossRecipe, arithmetic: Arithmetic, optimizer: Optimizer | None
    ) -> None:
        self.recipe, self.optimizer = recipe, optimizer
        self.loss = recipe.loss_of(model)
        self.model, self.traced = self.loss.model, self.loss.traced
        self.run = RunLoss(self.loss, arithmetic)
        self.readout = Readout(self.run)
        last = {layer.name for layer in self.readout.layers}
        self.hidden = {name: layer for name, layer in self.traced.layers.items() if name not in last}
        self.skipped = dict(self.traced.skipped)
        self.renewable: dict[str, Renewable] = {}  # in the order in which they run
        for name, layer in self.hidden.items():
            try:
                if layer.doubt:
                    raise CannotCut(layer.doubt)
                self.renewable[name] = Renewable(self.loss, layer)
            except CannotCut as reason:
                self.skipped[name] = str(reason)
        self._carried_on: dict[tuple[float, int], Trial] = {}

    @contextlib.contextmanager
    def studied(self) -> Iterator[None]:
        """Within this anything may be tried. Afterwards the model is as it was."""
        before = self.saved()
        try:
            self.loss.settle_batch_norms()
            self.start = self.saved()
            with self.run.running():
                self.leaves = leaves_of(self.run.see().loss)
                if not self.loss.has_targets and self.leaves.isdisjoint(self.model.parameters()):
                    raise SettingError(
                        "The loss does not depend on the model's weights. Compute it from the model that `residual` or "
                        "`objective` is given, without `detach` or `no_grad`."
                    )
                self.start.restore()
                self.first_loss, self.first_score = self.run.whole(), self.run.score()
                yield
        finally:
            before.restore()

    def saved(self) -> Saved:
        return saved_weights(self.model, self.optimizer)

    @property
    def trained(self) -> list[Tensor]:
        return [one for one in parameters_of(self.optimizer) or self.model.parameters() if one.requires_grad]

    @property
    def uses_lbfgs(self) -> bool:
        return isinstance(self.optimizer, LBFGS)

    def followed_by(self, optimizer: Optimizer) -> "StuckModel":
        other = copy.copy(self)
        other.optimizer, other._carried_on = optimizer, {}
        return other

    def follower(self, factor: float = 1.0, *, is_changed: bool = False) -> Optimizer:
        """Return an optimiser that steps as the user's will from the present weights, at a multiple of its rate."""
        if self.optimizer is None:
            return usual_adam(self.trained)
        twin = scale_rate_(twin_of(self.optimizer), factor)
        if is_changed:
            Mending(twin, self.start, self.run).apply(twin)
        return twin

    def carried_on(self, factor: float = 1.0, passes: int = TRIAL_PASSES) -> Trial:
        """Return the trial of changing nothing, but perhaps the rate. At its own, the run keeps all its samples."""
        if (factor, passes) not in self._carried_on:
            self.start.restore()
            with self.run.on_all_samples() if factor == 1 else contextlib.nullcontext():
                self._carried_on[factor, passes] = run_trial(self.run, self.follower(factor), passes)
        return self._carried_on[factor, passes]

    @property
    def long_trial(self) -> int:
        """The passes for a change that is likely, but has not shown in a short trial. It is 0 if too few are left."""
        passes = min(_LONG_TRIAL, _MOST_PASSES - self.run.n_passes)
        return passes if passes >= 2 * TRIAL_PASSES else 0

    def free(self) -> dict[str, Indices]:
        """Return the redundant neurons of each layer that can be renewed. Where it can be done, they are folded."""
        folded: dict[str, Indices] = {}
        return {name: one.free(folded) for name, one in self.renewable.items()}

    def redraw(self, slots: dict[str, Indices], slope: float, rng: np.random.Generator) -> None:
        """Go from the first layer to the last, so that new neurons can read the new neurons before them."""
        new = 0  # a bit for each call of a layer with new neurons
        for name, one in self.renewable.items():
            if len(slots[name]):
                use = one.layer.use
                one.redraw(slots[name], Slope(slope, leads=not use.input.layers & new), rng)
                new |= use.output.layers & ~use.input.layers
        self.loss.settle_batch_norms()

    def constant_loss(self) -> float:
        """Return the loss with constant outputs of the last layers, which is that of having learnt nothing."""
        self.start.restore()
        levels: list[float | Tensor | None] = [None]
        if self.loss.has_targets:  # the model's own mean can be far from the best constant
            y = self.loss.targets.y
            is_one_for_each = [one.shape[0] for one in self.readout.weights] == [y.shape[1]]
            levels += [0.0, *([y.mean(dim=0).cpu()] if is_one_for_each else [])]
        loss = math.inf
        for level in levels:
            self.readout.make_constant(level)
            loss = min(loss, self.run.whole())
        self.start.restore()
        return loss if math.isfinite(loss) else self.first_loss


@contextlib.contextmanager
def unfrozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    try:
        for parameter in parameters:
            parameter.requires_grad_()
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(False)
