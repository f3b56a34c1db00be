"""The loss as training sees it, in two parts: one that a change may be fitted to, and one that judges it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from condensation.core import Array, DataError, Indices, SettingError, one_blas_thread, random_state_kept
from condensation.verify.models.loss import ModelLoss
from condensation.verify.models.tracing import device_of

Arithmetic: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]

HALF = 0.5  # a change counts if it leaves this part of the loss
LEARNT_NOTHING = 0.9  # training that leaves more of a loss has hardly got anywhere
FITTED = 1e-3  # of the loss of a constant output: the outputs are then right to 3%
_SMALLER_GAIN = 0.8  # this part of the loss counts too, if nearly all groups of the left-out samples gain
_GROUPS = 8  # by chance, 7 of 8 gain in one case of 28
_LEFT_OUT, _FEWEST_LEFT_OUT = 0.25, 8  # a part of the samples, and a number of them
_DRAWS = 4  # over which a loss with dropout or random points is averaged
_REPEATABLE = 1e-4  # sums on an accelerator may differ by less


def part_of(loss: float, other: float, least: float = math.inf) -> float:
    """Return the part of ``other`` that is left at ``loss``.

    An energy is not 0 at its best. Once one is negative, its best is taken to lie just below the lowest of the three.
    """
    if not math.isfinite(loss) or not math.isfinite(other):
        return 0.0 if math.isfinite(loss) else math.inf
    best = min(0.0, (1 + FITTED) * min(loss, other, least))
    if other == best:
        return 1.0 if loss == best else math.inf
    return (loss - best) / (other - best)


@dataclass(frozen=True, eq=False)
class Score:
    """A loss on the samples that were left out, or on all if none can be."""

    value: float
    groups: Array = field(default_factory=lambda: np.zeros(0))  # the same on each of a few groups of those

    def __lt__(self, other: "Score") -> bool:
        return self.value < other.value

    def beats(self, other: "Score") -> bool:
        part = part_of(self.value, other.value)
        has_groups = len(self.groups) == len(other.groups) == _GROUPS
        return part <= HALF or (part <= _SMALLER_GAIN and has_groups and sum(self.groups >= other.groups) <= 1)


class Seen(NamedTuple):
    """One pass of the model."""

    loss: Tensor  # on the samples that are fitted
    output: Tensor | None  # for all samples, if there are targets


@contextlib.contextmanager
def without_autocast(model: nn.Module) -> Iterator[Arithmetic]:
    """Yield what turns the caller's autocast on again for a while. Its cache would hide each change of a weight."""
    kind = device_of(model).type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        yield contextlib.nullcontext
        return
    own = functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), cache_enabled=False)
    try:
        with torch.autocast(kind, enabled=False, cache_enabled=False):
            yield own
    finally:
        torch.clear_autocast_cache()


class RunLoss:
    """It is used within ``running``. Unlike a ``ModelLoss``, it leaves dropout and batch norms as the user has them."""

    def __init__(self, loss: ModelLoss, arithmetic: Arithmetic) -> None:
        self.of_model = loss
        self.arithmetic = arithmetic
        self._training = [part for part in loss.model.modules() if part.training]
        self.left_out = _left_out(loss)
        self.fitted: Indices | None = None  # None for all samples
        if len(self.left_out):
            self.fitted = np.setdiff1d(np.arange(loss.targets.n_samples), self.left_out)
        self.n_passes = 0
        self.is_random = True  # until that is known
        in_evaluation = loss()
        with self.running():
            first, again = self._drawn(2, judged=False)
            if not math.isfinite(first):
                raise DataError(f"The loss is {first}. Go back to a checkpoint from before training diverged.")
            if not math.isclose(first, self._drawn(1, judged=False)[0], rel_tol=_REPEATABLE):
                raise SettingError(
                    "The loss differs from call to call, so no two candidates can be compared. Draw random points "
                    "once, outside `residual`, or from the global generator of torch or numpy."
                )
        self.is_random = first != again
        self.depends_on_mode = first != in_evaluation

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Buffers, gradients and the random state are put back afterwards, and weights are not."""
        with self.of_model.quietly(), one_blas_thread:
            for part in self._training:
                part.training = True
            yield

    def same_draws(self) -> contextlib.AbstractContextManager[None]:
        """The next such block gets the same dropout masks and random points as this one."""
        return random_state_kept(device_of(self.of_model.model)) if self.is_random else contextlib.nullcontext()

    @contextlib.contextmanager
    def on_all_samples(self) -> Iterator[None]:
        fitted, self.fitted = self.fitted, None
        try:
            yield
        finally:
            self.fitted = fitted

    def see(self) -> Seen:
        loss = self.of_model
        self.n_passes += 1
        if not loss.has_targets:
            return Seen(loss.tensor(), None)
        output = loss.output()
        return Seen(loss.targets.loss_at(output, self.fitted), output)

    def to_fit(self) -> float:
        """Return the loss that a refit lowers."""
        with self.same_draws():
            return self.see().loss.item()

    def score_of(self, seen: Seen) -> Score:
        if seen.output is None or not len(self.left_out):
            return Score(_finite_or_worst(seen.loss.item()))
        output, loss_at = seen.output.detach(), self.of_model.targets.loss_at
        groups = np.array_split(self.left_out, _GROUPS) if len(self.left_out) >= 2 * _GROUPS else []
        values = [_finite_or_worst(loss_at(output, samples).item()) for samples in (self.left_out, *groups)]
        return Score(values[0], np.array(values[1:]))

    def score(self) -> Score:
        """Judge the present weights. Of a random loss, the first draw is the one that was fitted."""
        with self.same_draws(), self.arithmetic():
            scores = [self.score_of(self.see()) for _ in range(1 + _DRAWS * self.is_random)][-_DRAWS:]
        return Score(float(np.mean([one.value for one in scores])), np.mean([one.groups for one in scores], axis=0))

    def whole(self) -> float:
        """Return the loss on all samples."""
        return float(np.mean(self._drawn(1 + _DRAWS * self.is_random, judged=True)[-_DRAWS:]))

    def _drawn(self, count: int, *, judged: bool) -> list[float]:
        with self.same_draws(), self.arithmetic() if judged else contextlib.nullcontext():
            return [self.of_model.tensor().item() for _ in range(count)]


def _finite_or_worst(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf


def inputs_by_sample(loss: ModelLoss) -> Tensor | None:
    """Return all of a sample's inputs as one row of numbers, if each batch has such a row for each sample."""
    parts = [[one for one in batch.inputs if one.ndim and len(one) == len(batch)] for batch in loss.batches]
    if not all(parts) or len({tuple(one.shape[1:] for one in own) for own in parts}) > 1:
        return None
    rows = torch.cat([torch.cat([one.reshape(len(one), -1).cpu().double() for one in own], dim=1) for own in parts])
    return rows if len(rows) == loss.targets.n_samples else None


def _left_out(loss: ModelLoss) -> Indices:
    """An equation chooses its own points. A truth table, such as XOR's, has none that the others could foretell."""
    count = loss.targets.n_samples if loss.has_targets else 0
    if count < _FEWEST_LEFT_OUT or (count.bit_count() == 1 and _is_truth_table(inputs_by_sample(loss))):
        return np.zeros(0, dtype=np.intp)
    n_left_out = max(round(_LEFT_OUT * count), min(_FEWEST_LEFT_OUT, count // 2))
    return np.random.default_rng(0).permutation(count)[:n_left_out]


def _is_truth_table(inputs: Tensor | None) -> bool:
    if inputs is None or len(inputs) != 2 ** inputs.shape[1]:
        return False
    are_bits = all(len(torch.unique(column)) == 2 for column in inputs.T)
    return are_bits and len(torch.unique(inputs, dim=0)) == len(inputs)
