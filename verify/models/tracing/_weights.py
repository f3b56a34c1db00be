"""Find the calls in which a weight multiplies the data, whatever class holds it.

Each kind of call has one adapter, which says where its neurons and its inputs lie. Inspection, prediction and
editing all work from that.
"""

import math
from dataclasses import dataclass

import torch

from condensation.analysis.orientations import WeightLayout
from condensation.verify.models.tracing._graph import Graph, Op, Stored, Value
from condensation.verify.models.tracing._operations import (
    Kind,
    MatrixProduct,
    is_linear,
    kind_of,
    product_of,
    sources_of,
    unchanged,
)

_PLAIN_NAMES = ("weight", "weight_orig", "weight_v", "weight_g")


@dataclass(frozen=True, eq=False)
class WeightUse:
    """One call of a layer. The axes of its input and its output count from the end."""

    op: Op
    input: Value
    weight: Value
    bias: Value | None
    layout: WeightLayout
    input_axes: tuple[int, ...]  # those that it sums over
    output_axes: tuple[int, ...]  # those of its neurons
    weight_input_axes: tuple[int, ...]  # those of the weight that meet ``input_axes``

    @property
    def output(self) -> Value:
        return self.op.outputs[0]

    @property
    def width(self) -> int:
        return math.prod(self.output.shape[axis] for axis in self.output_axes)

    @property
    def is_convolution(self) -> bool:
        return kind_of(self.op) is Kind.CONVOLUTION

    @property
    def is_depthwise(self) -> bool:
        """Whether each neuron reads one channel, which no other reads."""
        return self.is_convolution and 1 < self.layout.groups == self.width == self.input.shape[self.input_axes[0]]


def find_uses(graph: Graph) -> dict[Op, WeightUse]:
    """Return the layer calls in order, and note on each value where it comes from."""
    uses: dict[Op, WeightUse] = {}
    for value in graph.inputs:
        value.from_data = True
    for value in graph.stored:
        value.stored = (value,)
    of_batch = _computed_from_batch(graph)
    meet_batch = {unchanged(value) for op in graph.ops if of_batch.intersection(op.inputs) for value in op.inputs}
    for op in graph.ops:
        use = _convolution(op) if kind_of(op) is Kind.CONVOLUTION else _dense(op)
        if use is not None and use.input not in of_batch and unchanged(use.weight) in meet_batch:
            use = None  # a layer is also called on a constant, as DoRA does to build its own weight
        if use is not None and use.input not in of_batch and all(leaf.ndim < 2 for leaf in use.weight.stored):
            use = None  # a column of ones spreads a bias over the samples
        _note_origin(op, 0 if use is None else 1 << len(uses))
        if use is not None:
            uses[op] = use
    for value in graph.outputs:
        value.live = True
    for op in reversed(graph.ops):
        if any(value.live for value in op.outputs):
            for value in sources_of(op):
                value.live = True
    return uses


def _computed_from_batch(graph: Graph) -> set[Value]:
    found = set(graph.inputs)
    for op in graph.ops:
        if found.intersection(sources_of(op)):
            found.update(op.outputs)
    return found


def _note_origin(op: Op, layer_bit: int) -> None:
    kind, sources = kind_of(op), sources_of(op)
    if op.name == "getitem" and not any(index.ndim for index in sources[1:]):  # as when data picks one expert's weight
        sources = sources[:1]
    data = [value for value in sources if value.from_data]
    bulk = [value for value in data if not value.statistic]
    for value in op.outputs:
        value.from_data = bool(data or layer_bit)
        value.layers = layer_bit
        for source in data:
            value.layers |= source.layers
        if not value.from_data:
            value.stored = tuple(dict.fromkeys(leaf for source in sources for leaf in source.stored))
        elif not layer_bit:
            is_nonlinear = kind is Kind.ENTRYWISE and op.name != "mul" and not is_linear(op, bulk)
            value.activated = is_nonlinear or any(source.activated for source in bulk)
            value.statistic = kind is Kind.REDUCTION or (not bulk and kind in (Kind.SAME, Kind.MOVE, Kind.ENTRYWISE))


def _is_weight(value: Value) -> bool:
    owners = (owner for leaf in value.stored for owner in leaf.owners)
    return any(owner.is_parameter or owner.attribute == "weight" for owner in owners)


def _convolution(op: Op) -> WeightUse | None:
    x, weight = op.argument(0, "input"), op.argument(1, "weight")
    if not _is_weight(weight):
        return None
    transposed, groups = "transpose" in op.name, op.argument(6, "groups", 1)
    if op.name == "convolution":  # TorchScript's one call for all kinds
        transposed, groups = op.argument(6, "transposed"), op.argument(8, "groups")
    layout = WeightLayout((int(transposed),), groups, groups_follow_inputs=transposed)
    channels = (1 - weight.ndim,)
    return WeightUse(op, x, weight, op.argument(2, "bias"), layout, channels, channels, (int(not transposed),))


def _dense(op: Op) -> WeightUse | None:
    product = product_of(op)
    side = None if product is None else _side_of_weight(op, product)
    if product is None or side is None:
        return None
    weight, x = product.factors[side], product.factors[1 - side]
    weight_letters, input_letters, result = product.letters[side], product.letters[1 - side], product.result
    input_sizes = dict(zip(input_letters, x.shape, strict=True))
    summed = [letter for letter in weight_letters if letter not in result]
    if not summed or not set(summed) <= set(input_letters):
        return None
    # Along an axis that the input has too, each slice of the weight reads its own inputs, as a group does.
    kept = [letter for letter, size in zip(weight_letters, weight.shape, strict=True) if letter in result and size > 1]
    grouped = [letter for letter in kept if input_sizes.get(letter, 1) > 1]
    own = [letter for letter in kept if letter not in grouped]
    neurons = grouped + own or [letter for letter in weight_letters if letter not in input_letters]
    groups = math.prod(input_sizes[letter] for letter in grouped)
    return WeightUse(
        op=op,
        input=x,
        weight=weight,
        bias=product.added if product.added is not None and not product.added.from_data else None,
        layout=WeightLayout(tuple(map(weight_letters.index, neurons)), groups),
        input_axes=tuple(input_letters.index(letter) - x.ndim for letter in summed),
        output_axes=tuple(result.index(letter) - len(result) for letter in neurons),
        weight_input_axes=tuple(map(weight_letters.index, summed)),
    )


def _side_of_weight(op: Op, product: MatrixProduct) -> int | None:
    """Tell which factor is the weight. A product of two weights is no layer, but only makes a new weight."""
    first, second = map(_is_weight, product.factors)
    if op.name == "linear":
        return 1 if second else None
    if first == second or product.factors[first].stored:  # as when a spectral norm multiplies by its buffer
        return None
    maker = unchanged(product.factors[second]).op
    is_repeated = maker is not None and maker.name in ("expand", "expand_as", "repeat")  # once for each sample
    return None if is_repeated else int(second)


def owner_of(use: WeightUse) -> Stored:
    """Return the stored tensor that the weight mainly is: of several the largest, and of tied ones the caller's."""
    leaf = max(use.weight.stored, key=lambda leaf: (_is_weight(leaf), leaf.size))
    return next((owner for owner in leaf.owners if owner.module is use.op.caller), leaf.owners[0])


def name_of_layer(use: WeightUse) -> str:
    """Name a layer by its module, or by its parameter if the module has several weights."""
    owner = owner_of(use)
    module_name, is_parametrised, attribute = f".{owner.path}".partition(".parametrizations.")
    if is_parametrised:
        name = (module_name if attribute == "weight" else f"{module_name}.{attribute}").removeprefix(".")
    elif owner.attribute in _PLAIN_NAMES or (owner.path and _has_one_weight(owner.module)):
        name = owner.path
    else:
        name = owner.name
    return name + _slice_of(use.weight, owner)


def _has_one_weight(module: torch.nn.Module) -> bool:
    return sum(parameter.ndim > 1 for parameter in module.parameters()) <= 1 and not any(module.children())


def _slice_of(weight: Value, owner: Stored) -> str:
    """Return '[3]' for one of a stack of weights, '[0:8]' for some rows of one, and '' for a whole weight."""
    whole = owner.tensor
    if weight.size >= whole.numel() or len(weight.stored) > 1:
        return ""
    row_length = max(whole.stride(0), 1)
    first = (weight.offset - int(whole.storage_offset())) // row_length
    return f"[{first}]" if weight.ndim < whole.ndim else f"[{first}:{first + max(weight.size // row_length, 1)}]"


def stored_axis(weight: Value, axis: int) -> tuple[Value, int] | None:
    """Return the parameter that a weight is, and this axis in it, unless more than a transposition lies between."""
    weight, axis = untransposed(weight, axis)
    return (weight, axis) if weight.owners else None


def untransposed(weight: Value, axis: int) -> tuple[Value, int]:
    """Return a weight as it was before any transposition, and this axis in it."""
    weight = unchanged(weight)
    while weight.op is not None and weight.ndim == 2 and weight.op.name in ("t", "T", "mT", "transpose"):
        weight, axis = unchanged(weight.op.inputs[0]), 1 - axis
    return weight, axis
