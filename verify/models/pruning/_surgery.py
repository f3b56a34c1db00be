"""Fold dropped neurons into the kept ones, and change the number of a model's neurons."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from condensation.core import Array, Indices
from condensation.verify.models.pruning._groups import CannotCut, Group, ReadingLayer, Slice


def _by_input(reader: ReadingLayer) -> Tensor:
    """Return a view of a reader's weight with its inputs along the first axis."""
    return reader.weight.stored.tensor.data.movedim(reader.weight.axis, 0)


def readouts(group: Group) -> list[Array]:
    """Return each reader's weights as (width, K). A convolution has a column for each kernel offset."""
    return [
        _by_input(reader)[reader.columns.places.T].flatten(1).cpu().double().numpy()
        for reader in group.readers.values()
    ]


def fold(group: Group, readout: Array, shift: Array | None = None) -> None:
    """Give the readers this (width, K) readout, in place, and add ``shift`` to their biases. No shape changes."""
    start = 0
    for reader in group.readers.values():
        weight, places = _by_input(reader), reader.columns.places.T
        shape = (*places.shape, *weight.shape[1:])
        end = start + int(np.prod(shape[1:]))
        weight[places] = torch.from_numpy(readout[:, start:end]).reshape(shape).to(weight)
        if shift is not None and reader.bias is not None:
            bias = reader.bias.tensor.data
            bias += torch.from_numpy(shift[start:end]).reshape(bias.shape).to(bias)
        start = end


def shrink(group: Group, kept: Indices) -> None:
    """Take every other neuron out of all the tensors that have entries for it."""
    for part in group.slices.values():
        stays = (part.neurons < 0) | torch.isin(part.neurons, torch.tensor(kept, device="cpu"))
        _take_entries(part, stays.nonzero()[:, 0])


def widen(group: Group, width: int) -> None:
    """Repeat the neurons until there are so many. No layer reads the repeats, so the function stays as it is."""
    if not all(part.neurons.equal(torch.arange(group.width, device="cpu")) for part in group.slices.values()):
        raise CannotCut("its neurons share their tensors with other entries")
    for part in group.slices.values():
        _take_entries(part, torch.arange(width, device="cpu") % group.width)
    for reader in group.readers.values():
        _by_input(reader)[group.width :] = 0


def _take_entries(part: Slice, places: Tensor) -> None:
    module, old = part.stored.module, part.stored.tensor
    new = old.detach().index_select(part.axis, places.to(old.device)).contiguous()
    setattr(module, part.stored.attribute, nn.Parameter(new, old.requires_grad) if part.stored.is_parameter else new)
    for size in part.sizes:
        if vars(module).get(size) == len(part.neurons):
            setattr(module, size, len(places))


def count_parameters(model: nn.Module, groups: Iterable[Group] = (), widths: Iterable[int] = ()) -> int:
    """Count the parameters that the model would have with these groups cut to these widths."""
    shapes: Mapping[Tensor, list[int]] = {parameter: list(parameter.shape) for parameter in model.parameters()}
    for group, width in zip(groups, widths, strict=True):
        for part in group.slices.values():
            if part.stored.is_parameter:
                entries_per_neuron = int((part.neurons >= 0).sum()) // group.width
                shapes[part.stored.tensor][part.axis] -= entries_per_neuron * (group.width - width)
    return sum(int(np.prod(shape)) for shape in shapes.values())
