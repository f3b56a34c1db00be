"""A mark for each entry of a tensor, such as its neuron's number, kept small: size 1 on axes where it is constant."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from condensation.verify.models.tracing._graph import Op, Value, tensors_in
from condensation.verify.models.tracing._operations import JOINS, MatrixProduct, reduced_axes

NO_NEURON = -1


def numbered(shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    """Number the places along these axes, in their order."""
    sizes = [shape[axis] for axis in axes]
    numbers = torch.arange(math.prod(sizes), dtype=torch.int32, device="cpu")
    return numbers.reshape(sizes + [1] * (len(shape) - len(axes))).movedim(tuple(range(len(axes))), tuple(axes))


def varying_axes(marks: Tensor) -> list[int]:
    """Return the axes along which the marks differ, counted from the end."""
    return [axis - marks.ndim for axis, size in enumerate(marks.shape) if size > 1]


def compact(marks: Tensor) -> Tensor:
    for axis in sorted(range(marks.ndim), key=marks.stride):  # an axis that was only expanded costs nothing
        if marks.shape[axis] > 1:
            first = marks.narrow(axis, 0, 1)
            if marks.stride(axis) == 0 or bool((marks == first).all()):
                marks = first
    return marks.clone()


def fitted(marks: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return the marks for a result of this shape that leaves their axes where they are, if it can."""
    if marks.ndim > len(shape):
        return None
    marks = marks.reshape((1,) * (len(shape) - marks.ndim) + marks.shape)
    return marks if all(size in (1, full) for size, full in zip(marks.shape, shape, strict=True)) else None


def moved(op: Op, marks_of: Callable[[Value], Tensor | None], blank: Tensor) -> list[Tensor] | None:
    """Return the marks of each result of a rearrangement, by doing it to the marks. Other entries get ``blank``."""

    def stand_in(value: Value) -> Any:
        if value is not op.inputs[0] and op.name not in JOINS and value.held is not None:
            return value.held.cpu()
        marks = marks_of(value)
        return (blank if marks is None else marks).expand(value.shape)

    in_any_layout = {"view": Tensor.reshape, "unsafe_view": Tensor.reshape, "view_as": Tensor.reshape_as}
    try:
        results = tensors_in(op.replay(stand_in, in_any_layout.get(op.name)))  # type: ignore[arg-type]
    except (RuntimeError, TypeError, IndexError):  # as for a view that changes the number type
        return None
    return [compact(marks) if marks.numel() else blank.reshape((1,) * marks.ndim) for marks in results]


def reduced(op: Op, marks: Tensor) -> Tensor:
    """Return the marks after a reduction over axes along which they are constant."""
    return marks if op.outputs[0].ndim == marks.ndim else marks.squeeze(reduced_axes(op))


def multiplied(product: MatrixProduct, factor: int, marks: Tensor) -> Tensor | None:
    """Return the marks of a product's result, or ``None`` if it sums over an axis along which they differ."""
    letters = product.letters[factor]
    varying = [letters[axis] for axis in varying_axes(marks)]
    if not set(varying) <= set(product.result):
        return None
    sizes = [marks.shape[axis] for axis in varying_axes(marks)]
    spread = marks.reshape(sizes + [1] * (len(product.result) - len(sizes)))
    return spread.movedim(tuple(range(len(sizes))), tuple(product.result.index(letter) for letter in varying))


class Columns:
    """Turn a tensor into a matrix with a column for each label, and a row for each sample and position."""

    def __init__(self, labels: Tensor) -> None:
        self._axes = tuple(varying_axes(labels))
        flat = labels.flatten()
        places = torch.argsort(flat, stable=True)[int((flat == NO_NEURON).sum()) :]
        counts = torch.unique(flat[places], return_counts=True)[1]
        self.width = len(counts)
        self.is_regular = bool(self.width and (counts == counts[0]).all())
        self._length = len(flat)
        self._is_whole = self.width == len(flat) and bool((places.diff() > 0).all())
        self.places = places.reshape(self.width, -1).T if self.is_regular else places  # (repeats, width)

    def __call__(self, tensor: Tensor, padding: Tensor | None = None) -> Tensor:
        rows = self._rows(tensor)
        if padding is None:
            return rows
        return rows[~self._rows(padding.expand(tensor.shape)).all(dim=1).to(rows.device)]

    def _rows(self, tensor: Tensor) -> Tensor:
        if self._axes != (-1,):
            tensor = tensor.movedim(self._axes, tuple(range(-len(self._axes), 0)))
        rows = tensor.reshape(-1, self._length)
        return rows if self._is_whole else rows[:, self.places.to(rows.device)].reshape(-1, self.width)
