"""Measure how far a smaller model's output is from the original's."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from condensation.core import DataError
from condensation.verify.models.tracing._calling import Batch
from condensation.verify.models.tracing._graph import tensors_in
from condensation.verify.models.tracing._traced_model import TracedModel

_CHUNK = 2**22  # numbers turned into float64 at a time


@dataclass(frozen=True)
class OutputError:
    """Sums of squares over everything that the model returns but padding, as means over the samples."""

    error: float  # of the change
    size: float  # of the original's output
    spread: float  # of that output less its mean in each batch

    @property
    def relative(self) -> float:
        return self.error / self.size if self.size else math.nan


def output_error(original: TracedModel, smaller: TracedModel, batches: Iterable[Batch]) -> OutputError:
    error, size, spread, n_samples = 0.0, 0.0, 0.0, 0
    for batch in batches:
        padding = original.output_padding(batch)
        for old, new in zip(_outputs(original, batch, padding), _outputs(smaller, batch, padding), strict=True):
            if old.shape != new.shape:
                raise DataError(
                    "The smaller model's output has another shape. Pass `forward` to pick a part to compare."
                )
            step = max(1, _CHUNK // old.shape[1])
            squares = 0.0
            sums = torch.zeros(old.shape[1], dtype=torch.float64, device="cpu")
            for old_rows, new_rows in zip(torch.split(old, step), torch.split(new, step), strict=True):
                exact = old_rows.to("cpu", torch.float64)
                error += float((new_rows.to(exact) - exact).square().sum())
                squares += float(exact.square().sum())
                sums += exact.sum(dim=0)
            size += squares
            spread += squares - float(sums.square().sum()) / len(old) if len(old) > 1 else squares
        n_samples += len(batch)
    return OutputError(error / n_samples, size / n_samples, spread / n_samples)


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
