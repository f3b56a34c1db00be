"""Find everything that has to change when one of a layer's neurons is taken out."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from condensation.verify.models.tracing import (
    SKIP_CONNECTION,
    SUMS,
    Columns,
    Flow,
    LayerCall,
    Op,
    Stored,
    Trace,
    Value,
    WeightUse,
    fitted,
    stored_axis,
    unchanged,
    varying_axes,
)


class CannotCut(Exception):
    """Its message is the reason, in words that follow a layer's name."""


@dataclass(frozen=True, eq=False)
class Slice:
    """An axis of a parameter or a buffer whose entries belong to neurons."""

    stored: Stored
    axis: int
    neurons: Tensor  # for each entry along the axis, or −1 for those of other layers
    sizes: tuple[str, ...]  # the attributes in which its module may note that length


@dataclass(frozen=True, eq=False)
class ReadingLayer:
    """A layer that reads the neurons."""

    name: str
    use: WeightUse
    weight: Slice
    columns: Columns  # picks the neurons from its inputs
    bias: Stored | None  # if it has one of its own


@dataclass(eq=False)
class Group:
    """One set of neurons, with the layers that make it and those that read it."""

    width: int
    members: list[str] = field(default_factory=list)
    weights: dict[str, Slice] = field(default_factory=dict)  # of the members
    readers: dict[str, ReadingLayer] = field(default_factory=dict)
    slices: dict[tuple[Stored, int], Slice] = field(default_factory=dict)

    @property
    def distinct_readers(self) -> list[ReadingLayer]:
        """One for each tensor that is read, since the heads of a trunk all see the same."""
        return list({unchanged(reader.use.input): reader for reader in self.readers.values()}.values())


_OUTPUT_SIZES = ("out_features", "out_channels", "nf")
_INPUT_SIZES = ("in_features", "in_channels", "nx")
_CHANNEL_SIZES = ("num_features", "num_parameters", "num_channels")
_DEPTHWISE_SIZES = ("in_channels", "out_channels", "groups")


def group_of(trace: Trace, name: str) -> Group:
    """Return the group that this layer helps to make, or raise ``CannotCut``."""
    layer = trace.find(name)
    if layer is None or layer.role or layer.outputs is not None:
        raise CannotCut("it is part of attention")
    calls = {call.use: call for one in trace.layers.values() for call in one.calls}
    first = layer.calls[0]
    if first.use.is_depthwise:
        maker = next((call for call in calls.values() if first.use in call.flow.depthwise), None)
        if maker is None:
            raise CannotCut("it is a depthwise convolution of channels that no layer makes")
        first = maker
    group = Group(len(torch.unique(first.flow.neuron_of)))
    waiting = [first]
    done: list[LayerCall] = []
    while waiting:
        call = waiting.pop()
        if call not in done:
            done.append(call)
            _add_maker(group, trace, call)
            waiting += trace.layers[trace.names[call.use]].calls
            for op, value in call.flow.partners:
                waiting += _makers_of(value, op, call.flow, list(calls.values()))
    _check_readers(group, trace, {use for call in done for use in call.flow.readers})
    order = list(dict.fromkeys(trace.names.values()))
    group.members = sorted(set(group.members), key=order.index)
    return group


def _add_maker(group: Group, trace: Trace, call: LayerCall) -> None:
    flow, use = call.flow, call.use
    if flow.obstacles:
        raise CannotCut(SKIP_CONNECTION if SKIP_CONNECTION in flow.obstacles else flow.obstacles[0])
    _add_weight(group, trace, use, flow.neurons_at(torch.arange(use.width, device="cpu")), _OUTPUT_SIZES)
    for depthwise in flow.depthwise:
        _add_weight(
            group, trace, depthwise, _along_one_axis(flow, flow.carried[depthwise.input].labels), _DEPTHWISE_SIZES
        )
    for value, labels in flow.per_neuron:
        _add_constant(group, value, _along_one_axis(flow, labels), _CHANNEL_SIZES)
    for reader in flow.readers:
        _add_reader(group, trace, reader, flow)


def _along_one_axis(flow: Flow, labels: Tensor) -> Tensor:
    if len(varying_axes(labels)) > 1:
        raise CannotCut("its neurons are spread over several axes")
    return flow.neurons_at(labels).flatten()


def _stored_weight(trace: Trace, use: WeightUse, axes: tuple[int, ...]) -> tuple[Stored, int]:
    name = trace.names.get(use, "a layer")
    if use.layout.groups > 1 and not use.is_depthwise:
        raise CannotCut(f"{name} is a grouped convolution" if use.is_convolution else f"{name} is a stack of layers")
    found = stored_axis(use.weight, axes[0]) if len(axes) == 1 else None
    if found is None:
        raise CannotCut(f"the weight of {name} is reparametrised, or is a part of another")
    leaf, axis = found
    if len(leaf.owners) > 1 or len({own for other, own in trace.names.items() if leaf in other.weight.stored}) > 1:
        raise CannotCut(f"the weights of {name} are used more than once")
    return leaf.owners[0], axis


def _add_weight(group: Group, trace: Trace, use: WeightUse, neurons: Tensor, sizes: tuple[str, ...]) -> None:
    stored, axis = _stored_weight(trace, use, (0,) if sizes is _DEPTHWISE_SIZES else use.layout.neuron_axes)
    if use.is_depthwise and sizes is not _DEPTHWISE_SIZES:
        raise CannotCut(f"{trace.names[use]} is a depthwise convolution of other channels")
    group.members.append(trace.names[use])
    group.weights[trace.names[use]] = Slice(stored, axis, neurons, sizes)
    _add_slice(group, group.weights[trace.names[use]])
    if use.bias is not None and use.bias.size > 1:
        _add_constant(group, use.bias, neurons, ())


def _add_constant(group: Group, value: Value, neurons: Tensor, sizes: tuple[str, ...]) -> None:
    """Add the parameters that a constant is computed from, as 1/a is from a."""
    for leaf in value.stored:
        if leaf.size == 1:
            continue
        if len(leaf.owners) > 1 or leaf.size != len(neurons) or max(leaf.shape) != leaf.size:
            raise CannotCut("it meets a tensor with an entry for each neuron that is not its own")
        _add_slice(group, Slice(leaf.owners[0], leaf.shape.index(leaf.size), neurons, sizes))


def _add_slice(group: Group, new: Slice) -> None:
    if not group.slices.setdefault((new.stored, new.axis), new).neurons.equal(new.neurons):
        raise CannotCut(f"{new.stored.name} meets its neurons in two different ways")


def _add_reader(group: Group, trace: Trace, use: WeightUse, flow: Flow) -> None:
    name = trace.names.get(use)
    labels = flow.carried[use.input].labels
    if name is None:  # an expert that got no rows
        return
    if name not in trace.layers and not any(other.startswith(f"{name}:") for other in trace.layers):
        raise CannotCut(f"{name} reads it, and cannot be refitted")
    if set(varying_axes(labels)) - set(use.input_axes) or use.is_depthwise:
        raise CannotCut(f"{name} reads it along another axis")
    stored, axis = _stored_weight(trace, use, use.weight_input_axes)
    neurons = flow.neurons_at(labels).flatten()
    columns = Columns(neurons[None])
    if len(neurons) != stored.tensor.shape[axis] or columns.width != group.width or not columns.is_regular:
        raise CannotCut(f"{name} reads only some of its neurons")
    weight = Slice(stored, axis, neurons, _INPUT_SIZES)
    _add_slice(group, weight)
    linear = trace.layers[name].linear
    bias = use.bias if linear.steps else linear.bias  # a later one has another scale than the weight
    owners = () if bias is None or bias.size != use.width else unchanged(bias).owners
    group.readers[name] = ReadingLayer(name, use, weight, columns, owners[0] if len(owners) == 1 else None)


def _makers_of(value: Value, op: Op, flow: Flow, calls: list[LayerCall]) -> list[LayerCall]:
    """Return the layers whose outputs meet this flow's in a call, neuron by neuron."""
    makers = [call for call in calls if value in call.flow.carried]
    own = next(source for source in op.inputs if source in flow.carried)
    shape = op.outputs[0].shape
    neurons = fitted(flow.neurons_at(flow.carried[own].labels), shape)
    for maker in makers:
        theirs = fitted(maker.flow.neurons_at(maker.flow.carried[value].labels), shape)
        if theirs is None or neurons is None or theirs.shape != neurons.shape or not theirs.equal(neurons):
            raise CannotCut("its neurons are combined with those of a layer of another shape")
    if not makers:
        raise CannotCut(SKIP_CONNECTION if op.name in SUMS else f"`{op.name}` joins it with values that no layer makes")
    return makers


def _check_readers(group: Group, trace: Trace, reading: set[WeightUse]) -> None:
    if not group.readers:
        raise CannotCut("no layer reads it")
    for use, name in trace.names.items():
        if name in group.readers and use not in reading:
            raise CannotCut(f"the weights of {name} are used more than once")
