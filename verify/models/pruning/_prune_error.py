"""Measure how far a smaller model's output is from the original's."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from condensation.core import BLOCK, DataError
from condensation.verify.models.tracing import Batch, TracedModel, tensors_in

_CONSTANT = 1e-10  # an output whose variance is below this part of its mean square varies only by rounding


@dataclass(frozen=True)
class OutputError:
    """Sums of squares over everything that the model returns but padding, as means over the samples."""

    error: float  # of the change
    size: float  # of the original's output
    worst_part: float  # the largest ratio, among the output's tensors, of the change to the variance

    @property
    def relative(self) -> float:
        return self.error / self.size if self.size else math.inf if self.error else 0.0


class _Sums:
    """Those of one of the output's tensors."""

    def __init__(self) -> None:
        self.error = 0.0
        self.size = 0.0
        self._columns = torch.zeros((), dtype=torch.float64, device="cpu")
        self._n_rows = 0

    def add(self, old: Tensor, new: Tensor) -> None:
        step = max(1, BLOCK // old.shape[1])
        for old_rows, new_rows in zip(torch.split(old, step), torch.split(new, step), strict=True):
            exact = old_rows.cpu().double()
            self.error += float((new_rows.to(exact) - exact).square().sum())
            self.size += float(exact.square().sum())
            self._columns = self._columns + exact.sum(dim=0)
        self._n_rows += len(old)

    def part_of_variance(self) -> float:
        variance = self.size - float(self._columns.square().sum()) / self._n_rows
        reference = variance if variance > _CONSTANT * self.size else self.size
        return self.error / reference if reference else 0.0


def output_error(original: TracedModel, smaller: TracedModel, batches: Iterable[Batch]) -> OutputError:
    sums: dict[tuple[int, int], _Sums] = defaultdict(_Sums)
    n_samples = 0
    for batch in batches:
        padding = original.output_padding(batch)
        pairs = zip(_outputs(original, batch, padding), _outputs(smaller, batch, padding), strict=True)
        for k, (old, new) in enumerate(pairs):
            if old.shape != new.shape:
                raise DataError("The smaller model's output has another shape. Pass `forward` to pick a part of it.")
            sums[k, old.shape[1]].add(old, new)
        n_samples += len(batch)
    parts = sums.values()
    return OutputError(
        error=sum(part.error for part in parts) / n_samples,
        size=sum(part.size for part in parts) / n_samples,
        worst_part=max((part.part_of_variance() for part in parts), default=0.0),
    )


def _outputs(traced: TracedModel, batch: Batch, padding: list[Tensor | None]) -> list[Tensor]:
    """Return each tensor of numbers as rows. A loss that comes beside other outputs is a function of those."""
    pairs = itertools.zip_longest(tensors_in(traced.output(batch)), padding)
    numbers = [(tensor, marks) for tensor, marks in pairs if tensor.is_floating_point() or tensor.is_complex()]
    if not numbers:
        raise DataError("The model returns no floating-point tensor to compare. Pass `forward` to pick one.")
    found = []
    for tensor, marks in [pair for pair in numbers if pair[0].ndim] or numbers:
        tensor = tensor.detach()
        if marks is not None and marks.shape[-1] > 1:  # the positions lie along the last axis
            tensor = tensor[~marks.expand(tensor.shape).to(tensor.device)]
        elif marks is not None:
            tensor = tensor[~marks[..., 0].expand(tensor.shape[:-1]).to(tensor.device)]
        rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(-1, 1)
        if rows.numel():
            found.append(torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows)
    return found
