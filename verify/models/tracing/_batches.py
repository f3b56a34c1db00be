"""Read data in any usual form as batches for a model."""

import contextlib
import copy
import functools
import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from condensation.analysis.data import Dataset, Target, as_population, read_data
from condensation.analysis.run import as_numbers_or_classes
from condensation.core import DataError, as_floats, random_state_kept, to_numpy
from condensation.verify.models.tracing._calling import Batch, Caller, Forward
from condensation.verify.models.tracing._graph import tensors_in
from condensation.verify.models.tracing._preserve import device_of, undisturbed, unwrap

_NUMBERS = 2**19  # of the input in one batch, where the data comes whole
_POPULATION_ROWS = 4096
_EXAMPLES = 256  # in one batch, where it comes one by one


class Batches:
    """The data as calls of a model. It can be read many times.

    With ``most``, only the first batches that hold so many samples are read, or a fixed draw from whole arrays.
    """

    def __init__(
        self, model: nn.Module, data: Any, target: Target = None, forward: Forward | None = None, most: float = math.inf
    ) -> None:
        self.notes: list[str] = []
        self._model = unwrap(model)
        self._most = most
        self._has_forward = forward is not None
        self._caller = Caller(self._model, forward)
        self._way = 0
        self._differentiates = False
        self._embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
        first_matrix = next((p for p in model.parameters() if p.ndim > 1), None)
        first_linear = next((module for module in model.modules() if isinstance(module, nn.Linear)), None)
        self._n_inputs = None if first_linear is None else first_linear.in_features
        if first_matrix is not None and first_matrix.shape[1:] == (1,):
            self._n_inputs = 1
        data = self._read_table(data, target)
        self._may_draw, self._has_drawn = True, False
        try:
            self._start(data)
        except DataError:
            if not self._has_drawn:
                raise
            self.notes, self._may_draw = [], False  # the model may need them all, as on a grid or a graph
            self._start(data)

    def _start(self, data: Any) -> None:
        self._source = self._as_items(data)
        if isinstance(self._source, Iterator):
            self._source = [item for item, _ in self._read()]
        self._find_way(examples=data if isinstance(data, list) and self._source is data else None)

    def __iter__(self) -> Iterator[Batch]:
        with contextlib.closing(self._read()) as pairs:
            for _, batch in pairs:
                self.notes += [note for note in batch.notes if note not in self.notes]
                yield batch

    def _read(self) -> Generator[tuple[Any, Batch], None, None]:
        count = 0
        is_loader = not isinstance(self._source, list)
        with random_state_kept(device_of(self._model), loader=self._source) if is_loader else contextlib.nullcontext():
            for item in self._source:
                ways = list(itertools.islice(self._caller.ways(self._as_tensors(item)), self._way + 1))
                batch = replace(ways[-1], differentiates=self._differentiates)
                if len(batch):
                    yield item, batch
                count += len(batch)
                if count >= self._most:
                    break
        if not count:
            raise DataError("The data is empty. Give it rows.")

    def _find_way(self, examples: list[Any] | None) -> None:
        """Try the ways to call the model on the first batch, since nothing else tells which one it wants."""
        with contextlib.closing(self._read()) as pairs:
            ways = list(self._caller.ways(self._as_tensors(next(pairs)[0])))
        errors = []
        for differentiates in (False, True):
            working = []
            for way, batch in enumerate(ways):
                try:
                    output = self._try(replace(batch, differentiates=differentiates))
                except DataError as error:
                    errors.append(error)
                    continue
                working.append(way)
                if any(tensor.ndim for tensor in tensors_in(output)):  # with labels, a model may give only its loss
                    working = [way]
                    break
            if working:
                turns_autograd_on = any(tensor.grad_fn is not None for tensor in tensors_in(output))
                self._way, self._differentiates = working[0], differentiates or turns_autograd_on
                return None
        if examples is not None:  # the list may hold single examples, and not batches
            self._source = DataLoader(examples, batch_size=_EXAMPLES)  # type: ignore[arg-type]
            with contextlib.suppress(DataError, RuntimeError, TypeError):
                return self._find_way(None)
        raise errors[0]

    def _try(self, batch: Batch) -> Any:
        with undisturbed(list(self._model.modules()), device_of(self._model), grad=batch.differentiates):
            return batch.run(self._model)

    def _read_table(self, data: Any, target: Target) -> Any:
        if (population := as_population(data)) is not None:  # here all rows count alike, as its nodes do not
            data = population.sample(_POPULATION_ROWS)
        is_table = hasattr(data, "iloc") and hasattr(data, "columns")
        has_extra_column = is_table and self._n_inputs is not None and data.shape[1] == self._n_inputs + 1
        if not (isinstance(data, str | os.PathLike | Dataset) or target is not None or has_extra_column):
            return data
        found = as_numbers_or_classes(functools.partial(read_data, data, target=target))
        return found.x, found.y

    def _as_items(self, data: Any) -> Iterable[Any]:
        if isinstance(data, list) and data:
            entries = data[0] if isinstance(data[0], tuple | list) else [data[0]]
            if all(map(np.isscalar, entries)):
                data = to_numpy("X", data)
            elif len(entries) > 1 and _is_one_number(entries[-1]) and not self._has_forward:  # (x, label) examples
                data = DataLoader(data, batch_size=_EXAMPLES)  # type: ignore[arg-type]
        if isinstance(data, torch.utils.data.Dataset):
            data = DataLoader(data, batch_size=_EXAMPLES)
        if getattr(data, "persistent_workers", False):  # such a loader has one iterator, which may be in use
            data = copy.copy(data)
            data.__dict__.update(persistent_workers=False, _iterator=None)
        if isinstance(data, tuple | Mapping) or hasattr(data, "shape"):
            data = self._cut(data)
        if not isinstance(data, Iterable):
            raise DataError(f"`data` must be inputs, a tuple (X, y), a Dataset or batches, not {type(data).__name__}.")
        return data

    def _cut(self, data: Any) -> list[Any]:
        """Cut whole arrays, alone or as a tuple, into batches."""
        parts = data if isinstance(data, tuple) else (data,)
        if self._has_forward or any(isinstance(part, Mapping | tuple) or part is None for part in parts) or not parts:
            return [self._drawn(data)]
        parts = tuple(part.to_dense() if isinstance(part, Tensor) else to_numpy("the data", part) for part in parts)
        if parts[0].ndim == 3 and all(part.ndim for part in parts):
            return [self._drawn(parts)]  # sequences may have their samples along the second axis, so they stay whole
        n_rows = tuple(len(part) for part in parts[:-1] if part.ndim)
        if len(parts) > 2 and len(n_rows) == len(parts) - 1 and parts[-1].shape[: len(n_rows)] == n_rows:
            return [parts]  # a target for each pair of rows, as for a DeepONet's functions and points
        if any(part.ndim == 0 or len(part) != len(parts[0]) for part in parts):
            raise DataError(f"The parts of `data` need the same rows, not shapes {[tuple(p.shape) for p in parts]}.")
        parts = self._drawn(parts, may_be_square=True)
        step = int(np.clip(_NUMBERS // max(math.prod(parts[0].shape[1:]), 1), 1, 8192))
        return [tuple(part[k : k + step] for part in parts) for k in range(0, len(parts[0]), step)]

    def _drawn(self, data: Any, *, may_be_square: bool = False) -> Any:
        """Keep ``most`` samples of whole arrays. One with a column for each sample may join them, as in a graph."""
        arrays = _arrays_in(data)
        sequence_first = self._caller.sequence_first if any(one.ndim == 3 for one in arrays) else False
        axes = {id(one): int(bool(sequence_first) and one.ndim == 3) for one in arrays}
        counts = [one.shape[axes[id(one)]] for one in arrays]
        if max(counts, default=0) <= self._most:
            return data
        count = counts[0]
        is_square = not may_be_square and any(one.shape[:2] == (count, count) for one in arrays)
        if not self._may_draw or sequence_first is None or len(set(counts)) > 1 or is_square:
            self.notes.append("The data's samples cannot be told apart, so all are read. Give batches to read fewer.")
            return data
        self._has_drawn = True
        self.notes.append(f"A fixed draw of {self._most:,} of the {count:,} samples is read: `max_samples`.")
        rows = np.sort(np.random.default_rng(0).choice(count, int(self._most), replace=False))

        def drawn(part: Any) -> Any:
            if isinstance(part, Mapping):
                return {key: drawn(item) for key, item in part.items()}
            if isinstance(part, tuple | list):
                return (tuple if isinstance(part, tuple) else list)(map(drawn, part))
            return part[(slice(None),) * axes[id(part)] + (rows,)] if id(part) in axes else part

        return drawn(data)

    def _as_tensors(self, value: Any, is_input: bool = True) -> Any:
        if isinstance(value, Mapping):
            return {key: self._as_tensors(item, "mask" not in str(key)) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return [self._as_tensors(item, k == 0 or k < len(value) - 1) for k, item in enumerate(value)]
        if isinstance(value, np.ndarray):
            if not is_input and value.dtype.kind not in "fiub":  # the names of classes
                return value
            is_usable = value.dtype.kind in ("fiubc" if self._embeds or not is_input else "fc")
            value = torch.tensor(np.ascontiguousarray(value if is_usable else as_floats("X", value)), device="cpu")
        if not isinstance(value, Tensor):
            return value
        value = value.detach().to_dense().clone()
        if not value.is_floating_point():
            return value
        if is_input and not value.isfinite().all() and not (value[~value.isfinite()] == -math.inf).all():
            as_floats("The input", value)
        return value[:, None] if value.ndim == 1 and self._n_inputs == 1 else value


def _arrays_in(data: Any) -> list[Any]:
    if isinstance(data, Mapping | tuple | list):
        return [one for part in (data.values() if isinstance(data, Mapping) else data) for one in _arrays_in(part)]
    return [data] if isinstance(data, Tensor | np.ndarray) and data.ndim else []


def _is_one_number(value: Any) -> bool:
    return bool(np.isscalar(value)) or getattr(value, "ndim", None) == 0
