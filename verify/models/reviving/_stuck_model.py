"""What ``diagnose`` and ``revive_`` both need to know of a model, and the renewal that both try on it."""

import itertools
import math
from dataclasses import replace

import numpy as np
from torch import nn

from condensation.core import DataError, Indices, SettingError
from condensation.verify.models.loss import ModelLoss
from condensation.verify.models.pruning import CannotCut, Group, group_of
from condensation.verify.models.reviving._fresh_neurons import Slope, fold_redundant, redraw
from condensation.verify.models.reviving._live_state import Saved
from condensation.verify.models.reviving._readout import Readout
from condensation.verify.models.tracing import select

MOST_SAMPLES = 10_000  # on which a model is studied
_REPEATABLE = 1e-4  # sums on an accelerator may differ by less
_REDUNDANT = 1e-5  # of a layer's largest eigenvalue. Folding such a neuron moves the layer's outputs by about 0.3%


def saved_weights(model: nn.Module) -> Saved:
    return Saved(itertools.chain(model.parameters(), model.buffers()))


class StuckModel:
    """A model with its readout, and the groups of neurons that can be renewed."""

    def __init__(self, loss: ModelLoss) -> None:
        self.loss = loss
        self.first_loss = loss()
        if not math.isfinite(self.first_loss):
            raise DataError(f"The loss is {self.first_loss}. Go back to a checkpoint from before training diverged.")
        if not math.isclose(self.first_loss, loss(), rel_tol=_REPEATABLE):
            raise SettingError(
                "The loss differs from call to call, so no two candidates can be compared. Draw random points once, "
                "outside `residual`, or from the global generator of torch or numpy."
            )
        self.traced = loss.traced
        last = [name for name, layer in self.traced.layers.items() if layer.is_last]
        if len(last) == len(self.traced.layers):
            raise SettingError("The model has no hidden layer that can be read. `inspect_model` says what it finds.")
        self.layers, skipped = select(self.traced, None, only_understood=True)
        self.skipped = {name: reason for name, reason in skipped.items() if name not in last}
        self.readout = Readout(self.traced, loss)
        self.groups: dict[str, Group] = {}  # by the name of a member, in the order in which they run
        for name in self.layers:
            try:
                if not any(name in group.members for group in self.groups.values()):
                    self.groups[name] = _renewable(group_of(self.traced.traces[name.partition(":head")[0]], name))
            except CannotCut as reason:
                self.skipped[name] = str(reason)

    def saved(self) -> Saved:
        return saved_weights(self.loss.model)

    def fold(self) -> dict[str, Indices]:
        """Free the redundant neurons of each group, and return their slots."""
        return {name: fold_redundant(self.traced, self.loss, group, _REDUNDANT) for name, group in self.groups.items()}

    def redraw(self, slots: dict[str, Indices], slope: Slope, rng: np.random.Generator) -> None:
        """Go from the first layer to the last, so that new neurons can read the new neurons before them."""
        for name, group in self.groups.items():
            if len(slots[name]):
                redraw(self.traced, self.loss, group, slots[name], slope, rng)
                slope = replace(slope, leads=False)


def _renewable(group: Group) -> Group:
    parts = (part.stored for part in group.slices.values())
    frozen = next((stored.name for stored in parts if stored.is_parameter and not stored.tensor.requires_grad), None)
    if frozen is not None:
        raise CannotCut(f"{frozen} is frozen")
    return group
