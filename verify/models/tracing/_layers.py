"""The layers that one recorded pass shows, and the places where each can be read."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.orientations import ATTENTION_PARTS
from condensation.analysis.rank import MOST_WIDTH
from condensation.analysis.run import leading_term_error
from condensation.core import Array
from condensation.multiplicity import activation_of, with_slope
from condensation.verify.models.tracing._attention import Role
from condensation.verify.models.tracing._branches import LinearMap, Uses, linear_map, unspread
from condensation.verify.models.tracing._flow import Flow
from condensation.verify.models.tracing._graph import Graph, Op, Value
from condensation.verify.models.tracing._marks import NO_NEURON, Columns, numbered
from condensation.verify.models.tracing._neurons import LayerNeurons, find_neurons
from condensation.verify.models.tracing._operations import Kind, kind_of, sources_of
from condensation.verify.models.tracing._weights import WeightUse, find_uses, name_of_layer, owner_of, stored_axis

_KEEP_NEURONS = (Kind.SAME, Kind.MOVE, Kind.ENTRYWISE, Kind.REDUCTION)
_NO_SHIFT = ("mul", "div", "prelu", "pow", "masked_fill")
Site: TypeAlias = Literal["input", "preactivation", "activation", "neurons"]


@dataclass(frozen=True, eq=False)
class Tap:
    """A tensor to read as a pass goes by."""

    op: Op
    value: Value  # one of that call's results, or else one of its inputs
    columns: Columns

    def pick(self, inputs: list[Tensor], results: list[Tensor]) -> Tensor:
        if self.value in self.op.outputs:
            return results[self.op.outputs.index(self.value)]
        return inputs[self.op.inputs.index(self.value)]


@dataclass(frozen=True, eq=False)
class LayerCall:
    linear: LinearMap
    flow: Flow
    neurons: LayerNeurons

    @property
    def use(self) -> WeightUse:
        return self.linear.use


@dataclass(eq=False)
class Layer:
    """A weight with all its calls in one pass, or a part of one: its queries, keys or values, or a head of those."""

    name: str
    calls: list[LayerCall]
    uses: Uses  # of the whole pass
    is_last: bool = False
    outputs: Tensor | None = None  # those that belong to a part
    role: str | None = None
    heads: "list[Layer]" = field(default_factory=list)
    same_as: str | None = None  # an earlier layer that makes the same neurons with it, as in a gate or a sum
    _taps: dict[Site, list[Tap]] = field(default_factory=dict)

    @property
    def use(self) -> WeightUse:
        return self.calls[0].use

    @property
    def linear(self) -> LinearMap:
        return self.calls[0].linear

    @property
    def neurons(self) -> LayerNeurons:
        return self.calls[0].neurons

    @property
    def module(self) -> nn.Module:
        return owner_of(self.use).module

    @property
    def kind(self) -> str:
        """The class that holds the weight."""
        is_parametrisation = isinstance(self.module, nn.utils.parametrize.ParametrizationList)
        return type(self.use.op.caller if is_parametrisation else self.module).__name__

    @functools.cached_property
    def doubt(self) -> str | None:
        """Why its neurons cannot be told, if they cannot."""
        if self.outputs is not None:
            return None
        doubt = next((call.neurons.doubt for call in self.calls if call.neurons.doubt), None)
        if doubt is None and len({tap.columns.width for tap in self.taps("neurons")}) > 1:
            return "its calls give different numbers of neurons"
        return doubt

    @property
    def width(self) -> int:
        return self.use.width if self.doubt else self.taps("neurons")[0].columns.width

    @property
    def activation(self) -> str:
        return "unknown" if self.doubt else "none" if self.outputs is not None else self.neurons.name

    @property
    def multiplicity(self) -> int | None:
        if self.outputs is not None:
            return 1
        return None if self.doubt else self.neurons.multiplicity

    @property
    def has_bias(self) -> bool:
        return self.linear.bias is not None

    @property
    def parameters(self) -> list[Tensor]:
        """What its weight and its bias are made of."""
        values = [self.use.weight, self.linear.bias]
        return [leaf.owners[0].tensor for value in values if value is not None for leaf in value.stored]

    def feeds_only(self, other: "Layer") -> bool:
        """Tell whether its activations go to ``other`` as they are, and nowhere else."""
        flow, neurons = self.neurons.flow, self.neurons
        is_plain = neurons.value is (neurons.activation or neurons.preactivation) and not flow.obstacles
        return is_plain and [end.op for end in flow.exits] == [other.use.op]

    @functools.cached_property
    def weights_doubt(self) -> str | None:
        """Why its weights and bias may not be all that acts before the activation, if that is so."""
        linear, flow = self.linear, self.calls[0].flow
        width = self.use.width
        for value, carried in flow.carried.items():
            if carried.activated or carried.past or not _is_only_moved(value, linear.output, flow):
                continue
            for op in value.users:
                may_shift = op.name == "stack" or (op.name not in _NO_SHIFT and kind_of(op) is Kind.ENTRYWISE)
                constants = (unspread(one, width) for one in op.inputs if not one.from_data)
                if may_shift and any(one.size == width > 1 for one in constants):
                    return f"`{op.name}` gives each neuron a number of its own, which cannot be read as a bias"
        return None

    def neuron_weights(self, *, with_branches: bool = True) -> Array | None:
        """Return each output's input weights and then its bias, as they are now, with those of summed branches."""
        linear = self.linear
        if linear.source is not None and not with_branches:
            linear = LinearMap(self.use, self.use.output, self.use.bias)
        if self.weights_doubt and with_branches:
            return None
        rows = linear.neuron_weights(self.uses, self.calls[0].flow.carried[linear.output].labels)
        return rows if rows is None or self.outputs is None else rows[self.outputs.numpy()]

    def taps(self, site: Site) -> list[Tap]:
        if site not in self._taps:
            self._taps[site] = [self._tap(call, site) for call in self.calls]
        return self._taps[site]

    def _tap(self, call: LayerCall, site: Site) -> Tap:
        use = call.use
        if site == "input":
            return Tap(use.op, use.input, Columns(numbered(use.input.shape, use.input_axes)))
        chosen = {"preactivation": None, "activation": call.neurons.activation, "neurons": call.neurons.value}[site]
        value = chosen if chosen is not None and self.outputs is None else call.linear.output
        labels = call.flow.carried[value].labels
        if self.outputs is not None:
            labels = torch.where(torch.isin(labels, self.outputs), labels, NO_NEURON)
        assert value.op is not None
        return Tap(value.op, value, Columns(labels))

    def taylor_error(self, preactivation: Tensor) -> float:
        """Return how far the activation is from its leading term, for the neuron where it is farthest."""
        term = self.neurons.term
        if term is None or self.neurons.activation is None or not self.neurons.is_direct or not len(preactivation):
            return 0.0
        with torch.inference_mode(False):
            z = preactivation.detach().T.cpu().to(torch.float64, copy=True)
            slopes = with_slope(activation_of(term), z)[1]
        return float(np.max(leading_term_error(term, z.numpy(), slopes.numpy()), initial=0))


class Trace:
    """A recorded pass with its layers, in the order in which they first run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.uses = find_uses(graph)
        self.layers: dict[str, Layer] = {}
        self.skipped: dict[str, str] = {}
        self.names: dict[WeightUse, str] = {}
        reached = [use for use in self.uses.values() if use.output.size]
        last_output = linear_map(reached[-1], self.uses).output if reached else None
        for name, uses in self._by_name(reached).items():
            if uses[0].output.dtype.is_complex:
                self.skipped[name] = "its weights are complex, which the theory does not cover"
            elif uses[0].width > MOST_WIDTH:
                self.skipped[name] = f"its {uses[0].width:,} neurons pass the limit of {MOST_WIDTH:,}"
            else:
                calls = [self._call(use) for use in uses]
                layer = Layer(name, calls, self.uses, is_last=calls[-1].linear.output is last_output)
                self.layers |= {part.name: part for part in _with_parts(layer)}
        self._note_shared_neurons()
        picks_by_data = any(value.held is not None and value.from_data for op in graph.ops for value in op.inputs)
        self.fits_other_batches = not (graph.reads_values or picks_by_data)

    def find(self, name: str) -> Layer | None:
        """Return the layer or the head of this name."""
        if name in self.layers:
            return self.layers[name]
        whole = self.layers.get(name.rpartition(":")[0])
        return next((head for head in whole.heads if head.name == name), None) if whole else None

    def _by_name(self, uses: list[WeightUse]) -> dict[str, list[WeightUse]]:
        """Pool the calls of one weight, unless it is used in another way, as by a decoder that transposes it."""
        named: dict[str, list[WeightUse]] = defaultdict(list)
        for use in uses:
            name = name_of_layer(use)
            while name in named and _manner(named[name][0]) != _manner(use):
                name += "'"
            named[name].append(use)
            self.names[use] = name
        return named

    def _call(self, use: WeightUse) -> LayerCall:
        linear = linear_map(use, self.uses)
        flow = Flow(linear, self.graph, self.uses)
        return LayerCall(linear, flow, find_neurons(flow, linear.output))

    def _note_shared_neurons(self) -> None:
        first: dict[object, str] = {}
        for layer in self.layers.values():
            if not layer.doubt:
                places = tuple((tap.value, tap.columns.places.numpy().tobytes()) for tap in layer.taps("neurons"))
                if first.setdefault(places, layer.name) != layer.name:
                    layer.same_as = first[places]


def _is_only_moved(value: Value, start: Value, flow: Flow) -> bool:
    """Tell whether a value comes from ``start`` with no norm and no other data between."""
    while value is not start and value.op is not None and kind_of(value.op) in _KEEP_NEURONS:
        data = list(dict.fromkeys(one for one in sources_of(value.op) if one.from_data))
        if len(data) != 1 or data[0] not in flow.carried:
            return False
        value = data[0]
    return value is start


def _manner(use: WeightUse) -> object:
    axes = use.layout.neuron_axes
    stored = stored_axis(use.weight, axes[0]) if axes else None
    return use.width, stored and stored[1]


def _with_parts(layer: Layer) -> Iterator[Layer]:
    """Yield a layer, and after one that computes several of the queries, keys and values, each of those."""
    roles = {role.name: role for role in reversed(layer.calls[0].flow.roles) if role.heads.numel()}
    in_torchs_attention = isinstance(layer.module, nn.MultiheadAttention)
    if len(roles) == 1 and not in_torchs_attention and next(iter(roles.values())).heads.numel() == layer.use.width:
        layer.role = next(iter(roles))
        layer.heads = _heads(layer, roles[layer.role])
        yield layer
        return
    if not (roles and in_torchs_attention):  # whether that fuses its weights depends on its inputs
        yield layer
    prefix = owner_of(layer.use).path if in_torchs_attention else layer.name
    for role in (roles[name] for name in ATTENTION_PARTS if name in roles):
        outputs = torch.unique(role.heads)
        part = Layer(f"{prefix}:{role.name}".lstrip(":"), layer.calls, layer.uses, outputs=outputs, role=role.name)
        part.heads = _heads(part, role)
        yield part


def _heads(layer: Layer, role: Role) -> list[Layer]:
    return [
        Layer(f"{layer.name}:head{k}", layer.calls, layer.uses, outputs=outputs, role=role.name)
        for k, outputs in enumerate(role.heads)
    ]
