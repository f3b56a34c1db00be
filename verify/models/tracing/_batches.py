"""Turn data in any usual form into calls of a model."""

import contextlib
import copy
import inspect
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from condensation.analysis.data import Dataset, Target, read_data
from condensation.core import CondensationError, DataError, as_floats, to_numpy, warned
from condensation.verify.models.tracing._preserve import random_state_kept, undisturbed

Forward: TypeAlias = Callable[[nn.Module, Any], Any]

_LABELS = ("labels", "label", "y", "target", "targets")
_REMEDY = (
    "Check that `data` suits it in shape and type, or pass `forward=lambda model, batch: ...`. Predictions use a "
    "float64 copy, so drop any cast of the input. If it differentiates inside `forward`, pass "
    "`forward=torch.enable_grad()(lambda model, x: model(x.requires_grad_()))`."
)
_SQUARE = "A batch has as many samples as positions, so some of its padding counts as nodes. Use another batch size."
_NUMBERS = 2**19  # of the input in one batch, where the data comes whole


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def unpadded(values: Tensor, mask: Any) -> Tensor:
    """Return a row for each position that the mask keeps, with the samples along either of the first two axes."""
    rows = values if values.ndim == 2 else values.reshape(-1, values.shape[-1])
    if not isinstance(mask, Tensor) or mask.numel() != len(rows):
        return rows
    swapped = mask.ndim == 2 and mask.shape != values.shape[:2] == mask.T.shape
    return rows[(mask.T if swapped else mask).flatten() != 0]


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any = None
    forward: Forward | None = None
    mask: Any = None  # 0 at the positions that are padding

    def __len__(self) -> int:
        return next((len(tensor) for tensor in tensors_in([self.args, self.keywords]) if tensor.ndim), 1)

    def run(self, model: nn.Module) -> Any:
        try:
            return self.forward(model, *self.args) if self.forward else model(*self.args, **self.keywords)
        except CondensationError:
            raise
        except Exception as error:  # the user's own code ran, and may raise anything
            shapes = [tuple(tensor.shape) for tensor in tensors_in([self.args, self.keywords])]
            raise DataError(
                f"The model failed on inputs of shape {shapes}: {type(error).__name__}: {error}. {_REMEDY}"
            ) from error


class Batches:
    """The data as batches on the model's device and in its number type. It can be read many times.

    With ``most``, only the first batches that hold so many samples are read, or a fixed draw from whole arrays.
    """

    def __init__(
        self, model: nn.Module, data: Any, target: Target = None, forward: Forward | None = None, most: float = math.inf
    ) -> None:
        self.most, self.notes = most, list[str]()
        self.sequence_first = any(getattr(module, "batch_first", True) is False for module in model.modules())
        self.like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(0))
        self.takes_dict: bool | None = None
        self.model, self.forward, self.parameters = model, forward, inspect.signature(model.forward).parameters
        first = next((module for module in model.modules() if isinstance(module, nn.Linear)), None)
        self.takes_numbers = first is not None and first.in_features == 1
        is_table = hasattr(data, "iloc") and hasattr(data, "columns")
        extra_column = is_table and first is not None and data.shape[1] == first.in_features + 1
        if isinstance(data, str | os.PathLike | Dataset) or target is not None or extra_column:
            try:
                found = read_data(data, target=target)
            except DataError:  # the target may hold the names of classes
                found = read_data(data, target=target, labels=True)
            data = found.x, found.y
        if isinstance(data, torch.utils.data.Dataset):
            data = DataLoader(data, batch_size=256)
        if getattr(data, "persistent_workers", False):  # such a loader has one iterator, which may be in use
            data = copy.copy(data)
            data.__dict__.update(persistent_workers=False, _iterator=None)
        self.embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
        if isinstance(data, list) and data and all(map(np.isscalar, _entries(data[0]))):
            data = to_numpy("X", data)
        if isinstance(data, tuple | Mapping) or hasattr(data, "shape"):
            data = self._cut(data)
        if not isinstance(data, Iterable):
            raise DataError(f"`data` must be inputs, a tuple (X, y), a Dataset or batches, not {type(data).__name__}.")
        self.source: Iterable[Any] = data
        if isinstance(data, Iterator):
            self.source = [item for item, _ in self._read()]

    def __iter__(self) -> Iterator[Batch]:
        with contextlib.closing(self._read()) as pairs:
            yield from (batch for _, batch in pairs)

    def first(self) -> Batch:
        with contextlib.closing(self._read()) as pairs:
            return next(pairs)[1]

    def _read(self) -> Generator[tuple[Any, Batch], None, None]:
        count = 0
        with random_state_kept(self.source):
            for item in self.source:
                if len(batch := self._unambiguous(self._batch(item))):
                    yield item, batch
                if (count := count + len(batch)) >= self.most:
                    break
        if not count:
            raise DataError("The data is empty. Give it rows.")

    def _unambiguous(self, batch: Batch) -> Batch:
        """A square mask fits either layout, so where both occur, only what is padding in both is left out."""
        mask = batch.mask
        if not (self.sequence_first and isinstance(mask, Tensor) and mask.shape == (len(mask),) * 2) or mask.all():
            return batch
        if _SQUARE not in self.notes:
            self.notes.append(warned(_SQUARE))
        return replace(batch, mask=(mask != 0) | (mask.T != 0))

    def _cut(self, data: Any) -> list[Any]:
        """Cut whole arrays, alone or as a pair, into batches."""
        parts = data if isinstance(data, tuple) else (data,)
        if self.forward or any(isinstance(part, Mapping | tuple) or part is None for part in parts) or not parts:
            return [data]
        parts = tuple(part.to_dense() if isinstance(part, Tensor) else to_numpy("the data", part) for part in parts)
        if any(part.ndim == 0 or len(part) != len(parts[0]) for part in parts):
            raise DataError(f"The parts of `data` need the same rows, not shapes {[tuple(p.shape) for p in parts]}.")
        if len(parts[0]) > self.most and parts[0].ndim != 3:
            self.notes.append(f"A fixed draw of {self.most:,} of the {len(parts[0]):,} samples is read: `max_samples`.")
            rows = np.sort(np.random.default_rng(0).choice(len(parts[0]), int(self.most), replace=False))
            parts = tuple(part[rows] for part in parts)
        # Sequences may have their samples along the second axis, so three axes stay whole.
        step = len(parts[0]) if parts[0].ndim == 3 else min(8192, _NUMBERS // max(int(np.prod(parts[0].shape[1:])), 1))
        return [tuple(part[k : k + max(step, 1)] for part in parts) for k in range(0, len(parts[0]), max(step, 1))]

    def _batch(self, item: Any) -> Batch:
        if self.forward:
            item = self._placed(item)
            masks = (part.get("attention_mask") for part in _entries(item) if isinstance(part, Mapping))
            return Batch((item,), {}, _target_of(item, 1), self.forward, next(masks, None))
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        needed = sum(p.default is p.empty and p.kind in kinds for p in self.parameters.values())
        # All entries before the last, which is the target, fill the optional arguments too.
        count = max(1, needed, min(len(_entries(item)) - 1, sum(p.kind in kinds for p in self.parameters.values())))
        inputs = _entries(item)[:count] or [item]
        target = _target_of(item, len(inputs))
        if not isinstance(inputs[0], Mapping):
            args = tuple(map(self._placed, inputs))
            return Batch(args, {}, target, mask=dict(zip(self.parameters, args, strict=False)).get("attention_mask"))
        entries = self._placed(inputs[0])
        required = list(self.parameters)[:needed]
        open_ended = not needed and all(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in self.parameters.values())
        accepted = [key for key in entries if open_ended or key in self.parameters]
        named = {key: entries[key] for key in accepted if key in required or key not in _LABELS}
        rest = [value for key, value in entries.items() if key not in _LABELS and isinstance(value, Tensor)]
        if named or not rest:
            return Batch((), named, target, mask=entries.get("attention_mask"))
        if self.takes_dict is None:  # nothing but a try tells whether it wants the dict or its one input
            try:
                with undisturbed(list(self.model.modules()), self.like.device):
                    self.model(entries)
                self.takes_dict = True
            except Exception:
                self.takes_dict = len(rest) > 1
        return Batch((entries if self.takes_dict else rest[0],), {}, target, mask=entries.get("attention_mask"))

    def _placed(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._placed(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return [self._placed(item) for item in value]
        if isinstance(value, np.ndarray):
            value = torch.tensor(
                np.ascontiguousarray(
                    value if value.dtype.kind in ("fiub" if self.embeds else "f") else as_floats("X", value)
                )
            )
        if not isinstance(value, Tensor):
            return value
        value = value.to_dense()
        if not value.is_floating_point():
            return value.to(self.like.device)
        if not value.isfinite().all():
            as_floats("The input", value)
        value = value[:, None] if value.ndim == 1 and self.takes_numbers else value
        return value.detach().to(self.like.device, self.like.dtype, copy=True)


def _entries(item: Any) -> list[Any]:
    return list(item) if isinstance(item, tuple | list) else [item]


def _target_of(item: Any, inputs: int) -> Any:
    if isinstance(item, Mapping):
        return next((item[key] for key in _LABELS if key in item), None)
    return item[inputs] if isinstance(item, tuple | list) and len(item) > inputs else None


def joined_targets(batches: Iterable[Batch]) -> Any:
    targets = [batch.target for batch in batches]
    if any(target is None for target in targets):
        raise DataError("A prediction needs targets. Give `data` as a tuple (X, y), or as batches of pairs.")
    return np.array(list(itertools.chain.from_iterable(to_numpy("y", target) for target in targets)))
