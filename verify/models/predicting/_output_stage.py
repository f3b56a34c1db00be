"""The end of the initial stage, for a model whose layers are not left to the leading-order theory.

The Taylor terms play no part then. The stage is over once the model has learnt something: its output, less a constant,
has changed by 2% of what there was to fit. Without targets, the loss has fallen by as much. An energy has no
scale to fall by, and its stage ends when some layer has changed by more than a small one's size.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from condensation.analysis.geometry import length
from condensation.analysis.run import STAGE_TOLERANCE, Growth
from condensation.verify.models.predicting._model_objective import SMALL_GAIN, gain
from condensation.verify.models.predicting._working_copy import WorkingCopy

_DORMANT_GAIN = 0.03  # layers that start below this add nothing to the output until they have grown
_WOKEN = 3.0  # times their first size
STEPS_BETWEEN_LOOKS = 5  # at the stage, since each look costs a forward pass
_ALL_LOOKED_AT = 100  # first steps


class OutputStage:
    """Whatever is fitted while all small layers are still dormant, as by a linear shortcut, comes before the stage."""

    def __init__(self, copy: WorkingCopy, layers: Iterable[Growth]) -> None:
        self._copy = copy
        layers = list(layers)
        self._small = [one for one in layers if gain(one.now) < SMALL_GAIN]
        self._dormant = [one for one in layers if gain(one.now) < _DORMANT_GAIN]
        self._before = self._look()
        self._first_loss = copy()

    @property
    def has_small_layers(self) -> bool:
        return bool(self._small)

    def is_due(self, step: int) -> bool:
        return step < _ALL_LOOKED_AT or step % STEPS_BETWEEN_LOOKS == 0

    def has_risen(self, loss: float) -> bool:
        """Tell whether the output has changed only because training diverges."""
        return not self._copy.is_energy and loss > self._first_loss + abs(self._first_loss)

    def progress(self) -> float:
        """Return a number that passes 1 at the end of the stage. The layers must have seen the present weights."""
        copy, before, now = self._copy, self._before, self._look()
        if self._dormant and max(one.factor for one in self._dormant) < _WOKEN:
            self._before = now
            return 0.0
        self._dormant = []
        if copy.has_targets:
            y, counts = copy.targets.y, copy.targets.counts
            left = _varying((y if copy.loss.takes_classes or copy.targets.are_labels else y - before)[counts])
            return float(_varying((now - before)[counts]) / (STAGE_TOLERANCE * (left or y.norm())))
        if not copy.is_energy:
            return float((1 - now / before) / STAGE_TOLERANCE)
        # It is cubed to rise as the output of three layers does.
        return max((float(length((one.now - one.start).ravel())) / SMALL_GAIN for one in self._small), default=2.0) ** 3

    def _look(self) -> Tensor:
        copy = self._copy
        with torch.set_grad_enabled(not copy.has_targets or copy.batches[0].differentiates):
            return (copy.output() if copy.has_targets else copy.tensor()).detach()


def _varying(rows: Tensor) -> Tensor:
    return torch.linalg.norm(rows - rows.mean(dim=0))  # type: ignore[no-any-return]
