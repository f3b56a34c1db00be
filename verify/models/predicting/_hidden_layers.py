"""The sets of neurons that training can turn: the hidden layers of a model, and tables such as embeddings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from condensation.core import Array, to_numpy
from condensation.verify.models.predicting._positions import kernel_shape
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Layer, Selection, select


@dataclass(frozen=True, eq=False)
class HiddenLayer:
    weights: Callable[[], Array]  # gives a row for each neuron, as it is now: its input weights, then its bias
    coordinates: tuple[str, ...]
    activation: str = "none"
    multiplicity: int | None = None
    kernel_shape: tuple[int, ...] | None = None
    traced: Layer | None = None  # a table is no layer


def hidden_layers(copy: WorkingCopy, selection: Selection) -> tuple[dict[str, HiddenLayer], dict[str, str]]:
    """Return those that were asked for, and the reason for each that is skipped."""
    chosen, skipped = select(copy.traced, selection, with_tables=True)
    found = {}
    tables = {name: table for name, table in copy.traced.tables.items() if name in skipped}
    if selection is None:
        tables |= _tied_embeddings(copy)
    for name, table in tables.items():
        if any(table is parameter for parameter in copy.trained):
            skipped.pop(name, None)
            rows = functools.partial(_rows_of_table, table)
            found[name] = HiddenLayer(rows, _coordinates(table.shape[-1], has_bias=False))
    for name, layer in chosen.items():
        if not is_trained(copy, layer):
            skipped[name] = "it is frozen"
        elif layer.is_last or layer is copy.last_layer or _makes_output(layer):
            skipped[name] = "it is the output layer"
        else:
            found[name] = _hidden(layer)
    return found, skipped


def _tied_embeddings(copy: WorkingCopy) -> dict[str, Tensor]:
    """Return those whose weights a layer shares, so that they are known only under that layer's name."""
    shared = {parameter for layer in copy.traced.layers.values() for parameter in layer.parameters}
    embeddings = {name: one.weight for name, one in copy.traced.modules.items() if isinstance(one, nn.Embedding)}
    return {name: table for name, table in embeddings.items() if table in shared and name not in copy.traced.layers}


def is_trained(copy: WorkingCopy, layer: Layer) -> bool:
    return any(copy.is_trained(layer.use.weight) + copy.is_trained(layer.linear.bias or layer.use.bias))


def _makes_output(layer: Layer) -> bool:
    """Tell whether a layer's outputs reach the model's with no activation and no other layer between."""
    flow = layer.neurons.flow
    return not (layer.neurons.is_nonlinear or layer.doubt or flow.readers or flow.roles)


def _hidden(layer: Layer) -> HiddenLayer:
    rows = functools.partial(_rows_of_layer, layer)
    linear, shape = layer.linear, kernel_shape(layer.use) if layer.use.is_convolution else None
    has_bias = (linear.bias if linear.source is None else layer.use.bias) is not None
    coordinates = _coordinates(rows().shape[1], has_bias=has_bias)
    return HiddenLayer(rows, coordinates, layer.activation, layer.multiplicity, shape, layer)


def _coordinates(count: int, *, has_bias: bool) -> tuple[str, ...]:
    return (*(f"x{k}" for k in range(count - has_bias)), *["bias"] * has_bias)


def _rows_of_layer(layer: Layer) -> Array:
    rows = layer.neuron_weights(with_branches=False)
    assert rows is not None
    return rows


def _rows_of_table(table: Tensor) -> Array:
    return to_numpy("the weights", table).reshape(-1, table.shape[-1]).copy()
