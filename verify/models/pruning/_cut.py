"""Cut one group of neurons in a model, measure what that costs, and test that the model's code allows it."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.rank import squared_norm
from condensation.core import FLOAT32_SUM_NOISE, Array, DataError, in_float64
from condensation.verify.models.pruning._choice import KeptNeurons
from condensation.verify.models.pruning._groups import CannotCut, Group, ReadingLayer
from condensation.verify.models.pruning._pruning import LayerCut
from condensation.verify.models.pruning._received import Received
from condensation.verify.models.pruning._surgery import fold, readouts, shrink
from condensation.verify.models.tracing import (
    Batch,
    Columns,
    Reading,
    Site,
    TracedModel,
    Value,
    evaluate,
    numbered,
    undisturbed,
)

_RELIES_ON_WIDTH = "the model's code relies on its width"


def can_shift(group: Group) -> bool:
    """Tell whether the readers' biases can take over the mean of a neuron that goes."""
    return _is_one_product(group) and all(reader.bias is not None for reader in group.readers.values())


def _is_one_product(group: Group) -> bool:
    """Tell whether the readers' outputs are just one tensor of neurons times their weights."""
    are_plain = (len(one.columns.places) == 1 and not one.use.is_convolution for one in group.readers.values())
    return all(are_plain) and len(group.distinct_readers) == 1


def cut(
    traced: TracedModel, group: Group, choice: KeptNeurons, received: Received, batches: Iterable[Batch]
) -> LayerCut:
    """Change the model in place. After ``CannotCut`` it may be broken."""
    if len(choice.kept) == group.width:
        return LayerCut(group.width, choice.kept, 0.0, min(choice.bound, 0.0), choice.paper_bound)
    before = np.hstack(readouts(group))
    old_weights = {name: in_float64(evaluate(reader.use.weight)).clone() for name, reader in group.readers.items()}
    fold(group, choice.readout, choice.shift)
    stored = np.hstack(readouts(group))  # as the model's number type holds it
    if _is_one_product(group):
        error, factor = _error_from_spectrum(received, stored - before, choice.shift), 1.0
    else:
        error, factor = _measured_error(traced, group, old_weights, batches, received.spectrum.n_nodes)
    rounding = math.sqrt(squared_norm(received.spectrum, stored - choice.readout))
    bound, paper_bound = (factor * (math.sqrt(figure) + rounding) ** 2 for figure in (choice.bound, choice.paper_bound))
    _shrink_and_test(traced, group, choice, batches)
    return LayerCut(group.width, choice.kept, error, bound, paper_bound)


def cut_unmeasured(traced: TracedModel, group: Group, choice: KeptNeurons) -> LayerCut:
    """Make the same change as ``cut``, for a trial with a group that has passed its tests."""
    if len(choice.kept) < group.width:
        fold(group, choice.readout, choice.shift)
        shrink(group, choice.kept)
    return LayerCut(group.width, choice.kept, math.nan, math.nan, math.nan)


def _error_from_spectrum(received: Received, change: Array, shift: Array | None) -> float:
    error = squared_norm(received.spectrum, change)
    return error if shift is None else max(0.0, error + float(shift @ (shift + 2 * received.mean @ change)))


def _measured_error(
    traced: TracedModel, group: Group, old_weights: dict[str, Tensor], batches: Iterable[Batch], n_nodes: int
) -> tuple[float, float]:
    """Return the mean squared change in the readers' outputs, and the factor that a bound on the readout needs.

    A convolution or a flattening adds up several columns, each at a part of the nodes, and Cauchy–Schwarz charges
    for both.
    """
    changes = {name: in_float64(evaluate(one.use.weight)) - old_weights[name] for name, one in group.readers.items()}
    totals = dict.fromkeys(group.readers, 0.0)
    counts = dict.fromkeys(group.readers, 0)

    def listen(reading: Reading) -> None:
        reader = group.readers[reading.name]
        output = _applied(reader, changes[reading.name], reading.tensor)
        columns = Columns(numbered(output.shape, reader.use.output_axes))
        rows = columns(output, reading.padding.get(reading.tap.op.outputs[0]))
        totals[reading.name] += float(rows.square().sum())
        counts[reading.name] += len(rows)

    for batch in batches:
        traced.run(batch, [(name, "input") for name in group.readers], listen)
    error, factor = 0.0, 0.0
    for (name, reader), readout in zip(group.readers.items(), readouts(group), strict=True):
        error += totals[name] / max(counts[name], 1)
        factor = max(factor, readout.shape[1] / reader.use.width * n_nodes / max(counts[name], 1))
    return error, factor


def _applied(reader: ReadingLayer, weight: Tensor, inputs: Tensor) -> Tensor:
    """Make a reader's call with another weight and no bias, in float64."""

    def stand_in(value: Value) -> Tensor:
        if value is reader.use.input:
            exact: Tensor = in_float64(inputs.detach())
            return exact
        return weight if value is reader.use.weight else weight.new_zeros(value.shape)

    output: Tensor = reader.use.op.replay(stand_in)
    return output


def _shrink_and_test(traced: TracedModel, group: Group, choice: KeptNeurons, batches: Iterable[Batch]) -> None:
    """Take the folded neurons out. The readers' outputs must not notice, and training must still run."""
    places: list[tuple[str, Site]] = [(name, "preactivation") for name in group.readers if name not in group.members]
    outputs = ((batch, traced.rows_of_each([batch], places)) for batch in batches)
    example, expected = next((batch, rows) for batch, rows in outputs if any(map(len, rows)))
    trained = _trains(traced, example)
    shrink(group, choice.kept)
    try:
        found = TracedModel(traced.model, []).rows_of_each([example], places)
    except DataError as error:
        raise CannotCut(_RELIES_ON_WIDTH) from error
    if not all(map(_agree, found, expected)):
        raise CannotCut(_RELIES_ON_WIDTH)
    if trained and not _trains(traced, example):
        raise CannotCut(_RELIES_ON_WIDTH)


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not found.numel():
        return found.shape == expected.shape
    tolerance = max(FLOAT32_SUM_NOISE, 16 * torch.finfo(found.dtype).eps) * expected.abs().max()
    return bool((found - expected).abs().max() <= tolerance)


def _trains(traced: TracedModel, batch: Batch) -> bool:
    """Try the branches that run only in training, such as an auxiliary head. Batch norms stay in evaluation mode."""
    modules = list(traced.modules.values())
    owners = [module for module in modules if module._modules and "parametriz" not in type(module).__module__]
    with undisturbed(modules, traced.device, grad=batch.differentiates):
        try:
            for module in owners:
                module.training = True
            batch.run(traced.model)
        except DataError:
            return False
        finally:
            for module in owners:
                module.training = False
    return True
