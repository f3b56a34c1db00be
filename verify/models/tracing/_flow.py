"""Follow one layer's outputs through a graph, entry by entry, until other layers have read them."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from condensation.verify.models.tracing._attention import Role, role_in
from condensation.verify.models.tracing._branches import LinearMap, Uses
from condensation.verify.models.tracing._graph import Graph, Op, Value
from condensation.verify.models.tracing._marks import (
    NO_NEURON,
    fitted,
    moved,
    multiplied,
    numbered,
    reduced,
    varying_axes,
)
from condensation.verify.models.tracing._operations import (
    JOINS,
    KEEP_ORDER,
    SUMS,
    Kind,
    is_linear,
    kind_of,
    product_of,
    reduced_axes,
    sources_of,
    unchanged,
)
from condensation.verify.models.tracing._weights import WeightUse

SKIP_CONNECTION = "it joins a skip connection"
_BLANK = torch.tensor(NO_NEURON, dtype=torch.int32, device="cpu")


@dataclass(frozen=True, eq=False)
class Carried:
    """How a value holds the layer's outputs."""

    labels: Tensor  # each entry's output; a second function of output j, as in [sin z, cos z], has width + j
    through: frozenset[Value]  # the values that every path from the layer passes
    argument: Value | None  # the value that this is an entrywise function of, if there is one
    functions: tuple[str, ...] = ()  # the nonlinear calls so far
    activated: bool = False  # by one of those, or by those of a gate
    gated: bool = False  # it was multiplied by other neurons
    past: bool = False  # the neurons were read already, and only editing needs to know where they go now


class Exit(NamedTuple):
    """A place where the values are read, pooled or mixed with others."""

    value: Value
    op: Op | None  # None for the model's output
    understood: bool = True  # if not, the call may hide an activation


class Flow:
    def __init__(self, linear: LinearMap, graph: Graph, uses: Uses) -> None:
        use = linear.use
        self.carried: dict[Value, Carried] = {}
        self.exits: list[Exit] = []
        self.roles: list[Role] = []  # in attention
        self.readers: list[WeightUse] = []
        self.depthwise: list[WeightUse] = []  # convolutions that it passes channel by channel
        self.per_neuron: list[tuple[Value, Tensor]] = []  # constants, each with the labels that its entries meet
        self.partners: list[tuple[Op, Value]] = []  # data that it is combined with, neuron by neuron
        self.obstacles: list[str] = []  # to taking a neuron out
        self.neuron_of = torch.arange(use.width, device="cpu")  # for each output; a fused gate makes one of two
        self._linear = linear
        self._graph = graph
        self._uses = uses
        self._bit = 1 << (use.output.layers.bit_length() - 1)
        self._waiting: list[int] = []
        self._carry(use.output, Carried(numbered(use.output.shape, use.output_axes), frozenset(), use.output))
        while self._waiting:
            self._step(graph.ops[heapq.heappop(self._waiting)])

    def neurons_at(self, labels: Tensor) -> Tensor:
        """Turn labels into neurons, numbered from 0."""
        numbers = torch.unique(self.neuron_of, return_inverse=True)[1]
        return torch.where(labels == NO_NEURON, NO_NEURON, numbers[labels.long() % len(numbers)])

    def _carry(self, value: Value, carried: Carried) -> None:
        if value is self._linear.output:
            carried = Carried(carried.labels, frozenset(), value)
        self.carried[value] = replace(carried, through=carried.through | {value})
        # What the output does not depend on is only logged, unless the whole layer is of that kind.
        follows_all = not self._linear.output.live
        users = [op for op in value.users if value in sources_of(op)]
        for op in users:
            if op.position not in self._waiting and (follows_all or any(result.live for result in op.outputs)):
                heapq.heappush(self._waiting, op.position)
        if value in self._graph.outputs:
            self._exit([value], None, "it is part of the model's output")
        elif follows_all and carried.activated and not users:
            self._exit([value], None, "it feeds code that cannot be watched")

    def _exit(self, values: list[Value], op: Op | None, obstacle: str | None = None, understood: bool = True) -> None:
        self.exits += [Exit(value, op, understood) for value in dict.fromkeys(values) if not self.carried[value].past]
        if obstacle:
            self.obstacles.append(obstacle)

    def _step(self, op: Op) -> None:
        mine = [value for value in sources_of(op) if value in self.carried]
        steps: dict[Kind, Callable[[Op, list[Value]], bool]] = {
            Kind.SAME: self._same,
            Kind.MOVE: self._move,
            Kind.ENTRYWISE: self._entrywise,
            Kind.REDUCTION: self._reduction,
            Kind.NORM: self._norm,
            Kind.SPATIAL: self._spatial,
            Kind.SCATTER: self._scatter,
            Kind.PRODUCT: self._product,
            Kind.ATTENTION: self._product,
            Kind.SOFTMAX: self._softmax,
        }
        step = self._layer if op in self._uses else steps.get(kind_of(op))
        if step is None or not step(op, mine):
            self._exit(mine, op, f"it feeds `{op.name}`", understood=kind_of(op) in (Kind.READS, Kind.SOFTMAX))

    # Each of the steps returns whether it understood the call.

    def _same(self, op: Op, mine: list[Value]) -> bool:
        self._carry(op.outputs[0], self.carried[mine[0]])
        return True

    def _layer(self, op: Op, mine: list[Value]) -> bool:
        use = self._uses[op]
        if mine != [use.input]:  # it is added to the product
            return self._mix(op, mine, fitted(self.carried[mine[0]].labels, use.output.shape), SKIP_CONNECTION)
        self._exit(mine, op)
        carried = self.carried[use.input]
        if use.is_depthwise and varying_axes(carried.labels) == list(use.input_axes):
            self.depthwise.append(use)
            self._carry(use.output, replace(carried, past=True))
        else:
            self.readers.append(use)
        return True

    def _move(self, op: Op, mine: list[Value]) -> bool:
        if op.name not in JOINS and mine != op.inputs[:1]:  # it serves as an index
            return False
        labels = iter(self._apart(op, mine))
        results = moved(op, lambda value: next(labels, None) if value in self.carried else None, _BLANK)
        if results is None:
            return False
        joined = self._joined(mine)
        if op.name in ("flip", "roll") and not results[0].equal(joined.labels):  # the code relies on their order
            self.obstacles.append(f"it feeds `{op.name}`")
        for value, found in zip(op.outputs, results, strict=True):
            if (found != NO_NEURON).any():
                argument = joined.argument
                if op.name not in KEEP_ORDER:  # an activation that is still to come is a function of the moved values
                    argument = None if joined.activated else value
                self._carry(value, replace(joined, labels=found, argument=argument))
        return True

    def _apart(self, op: Op, mine: list[Value]) -> list[Tensor]:
        """Return the labels of these values, with new ones where the same outputs are set side by side again."""
        labels = [self.carried[value].labels for value in mine]
        axis = 1 if op.name in ("hstack", "column_stack") else op.argument(1, "dim", op.keywords.get("axis", 0))
        if len(labels) < 2 or (axis == 0 if op.name == "stack" else labels[0].shape[axis] == 1):  # as further rows
            return labels
        width = len(self.neuron_of)
        for k, own in enumerate(labels[1:], start=1):
            earlier = torch.cat([other.flatten() for other in labels[:k]])
            if torch.isin(own[own != NO_NEURON], earlier).any():
                labels[k] = torch.where(own == NO_NEURON, own, own + width * (int(earlier.max()) // width + 1))
        return labels

    def _joined(self, mine: list[Value]) -> Carried:
        parts = [self.carried[value] for value in mine]
        return Carried(
            labels=parts[0].labels,
            through=frozenset.intersection(*(part.through for part in parts)),
            argument=parts[0].argument if len({part.argument for part in parts}) == 1 else None,
            functions=tuple(dict.fromkeys(name for part in parts for name in part.functions)),
            activated=any(part.activated for part in parts),
            gated=any(part.gated for part in parts),
            past=any(part.past for part in parts),
        )

    def _mix(self, op: Op, mine: list[Value], labels: Tensor | None, obstacle: str | None = None) -> bool:
        """Pass a call that keeps the labels, but is no function of each entry alone. An activation may yet follow."""
        if labels is None:
            return False
        joined = self._joined(mine)
        was_read = joined.activated or mine[0].ndim < labels.ndim or _is_spread(mine[0], op)
        self._exit(mine if was_read else [], op, obstacle)
        self._carry(op.outputs[0], replace(joined, labels=labels, argument=op.outputs[0], past=joined.past or was_read))
        return True

    def _entrywise(self, op: Op, mine: list[Value]) -> bool:
        shape = op.outputs[0].shape
        aligned = [labels for value in mine if (labels := fitted(self.carried[value].labels, shape)) is not None]
        if len(aligned) < len(mine):
            return False
        labels = aligned[0]
        foreign = self._foreign(op, labels)
        if all(other.equal(labels) for other in aligned[1:]):
            return self._neuron_by_neuron(op, mine, labels, foreign)
        if is_linear(op, mine):  # as in a rotary embedding
            return self._mix(op, mine, labels, "its neurons are added to each other")
        return self._fused_gate(op, mine, aligned)

    def _neuron_by_neuron(self, op: Op, mine: list[Value], labels: Tensor, foreign: list[Value]) -> bool:
        """Pass an entrywise call in which no neuron meets another of this layer."""
        other_data = [value for value in foreign if not self._is_own_statistic(value)]
        if self._is_skip_connection(op, mine, other_data):
            self._exit(mine, op, SKIP_CONNECTION)
            return True
        self.partners += [(op, value) for value in other_data if _varies_with(value, labels)]
        gates = _gates(op, mine[0], other_data)
        only_scales_or_shifts = is_linear(op, mine) and not gates
        if only_scales_or_shifts and other_data:
            return self._mix(op, mine, labels)
        if only_scales_or_shifts and foreign:  # by its own statistics
            return self._normalise(op, mine, labels)
        return self._activate(op, mine, labels, gates, is_alone=not foreign)

    def _is_own_statistic(self, value: Value) -> bool:
        """Tell a mean or a variance of this layer's values, as in a norm that is written by hand."""
        return bool(value.statistic and value.layers & self._bit)

    def _is_skip_connection(self, op: Op, mine: list[Value], other_data: list[Value]) -> bool:
        """Tell a sum that ends the layer from one that only adds to its pre-activations."""
        if not other_data or op.name not in SUMS:
            return False
        joined = self._joined(mine)
        is_skipped_over = any(value.layers & self._bit for value in other_data)
        return is_skipped_over or joined.activated or joined.past

    def _activate(self, op: Op, mine: list[Value], labels: Tensor, gates: list[Value], *, is_alone: bool) -> bool:
        """Pass a step of an activation or a gate. It ``is_alone`` if its other operands are all constants."""
        joined = self._joined(mine)
        if not is_linear(op, mine):
            functions = joined.functions if op.name == "mul" and joined.functions else (*joined.functions, op.name)
            joined = replace(joined, functions=functions, activated=True)
        if gates:
            joined = replace(joined, gated=True, activated=joined.activated or any(gate.activated for gate in gates))
        self._carry(op.outputs[0], replace(joined, labels=labels, argument=joined.argument if is_alone else None))
        return True

    def _foreign(self, op: Op, labels: Tensor) -> list[Value]:
        """Return the other operands that differ between samples or positions, and note those that are constants."""
        foreign = []
        for value in op.inputs:
            if value in self.carried or (not value.from_data and _is_uniform(value)):
                continue
            axes = {axis for axis in range(-value.ndim, 0) if value.shape[axis] > 1}
            if op.name == "prelu" or (not value.from_data and axes <= set(varying_axes(labels))):
                self.per_neuron.append((value, labels))
            else:
                foreign.append(value)
        return foreign

    def _fused_gate(self, op: Op, mine: list[Value], labels: list[Tensor]) -> bool:
        """Pass the product of two halves of one layer. Each pair of outputs makes one neuron."""
        if len(labels) != 2 or labels[0].shape != labels[1].shape:
            return False
        first = torch.minimum(*labels)
        own = torch.maximum(*labels) != NO_NEURON  # other rows may be those of other experts
        lower, upper = first[own].long(), torch.maximum(*labels)[own].long()
        if lower.min() == NO_NEURON or upper.max() >= len(self.neuron_of) or torch.isin(lower, upper).any():
            return False
        self.neuron_of[upper] = self.neuron_of[lower]
        joined = self._joined(mine)
        activated = joined.activated or op.name != "mul"
        self._carry(op.outputs[0], replace(joined, labels=first, argument=None, activated=activated, gated=True))
        return True

    def _reduction(self, op: Op, mine: list[Value]) -> bool:
        labels = self.carried[mine[0]].labels
        across_neurons = any(labels.shape[axis] > 1 for axis in reduced_axes(op))
        if any(self._rescales(value, mine[0].size) for value in op.outputs):  # a norm that is written by hand
            if across_neurons:
                self.obstacles.append("it is normalised across its neurons")
        elif across_neurons:
            self._exit(mine, op, f"it feeds `{op.name}`", understood=op.name in ("sum", "mean"))
        else:
            self._mix(op, mine, reduced(op, labels))
        return True

    def _rescales(self, statistic: Value, size: int) -> bool:
        """Tell whether a statistic is applied to the very values that it was taken from."""
        for op in statistic.users:
            result = op.outputs[0]
            if result.statistic and kind_of(op) is not Kind.REDUCTION and self._rescales(result, size):
                return True
            meets_layer = any(
                value.layers & self._bit and value.size == size for value in op.inputs if value is not statistic
            )
            if kind_of(op) is Kind.ENTRYWISE and result.size == size and meets_layer:
                return True
        return False

    def _norm(self, op: Op, mine: list[Value]) -> bool:
        labels = self.carried[mine[0]].labels
        if op.name not in ("batch_norm", "instance_norm") or set(varying_axes(labels)) - {1 - labels.ndim}:
            self.obstacles.append(f"it feeds `{op.name}`")
        else:
            self.per_neuron += [(value, labels) for value in op.inputs[1:]]
        return self._normalise(op, mine, labels)

    def _normalise(self, op: Op, mine: list[Value], labels: Tensor) -> bool:
        """Pass a norm. Before or after the activation, it is part of what the next layer reads."""
        joined = self._joined(mine)
        self._carry(op.outputs[0], replace(joined, labels=labels, argument=None if joined.activated else op.outputs[0]))
        return True

    def _spatial(self, op: Op, mine: list[Value]) -> bool:
        return self._mix(op, mine, fitted(self.carried[mine[0]].labels, op.outputs[0].shape))

    def _scatter(self, op: Op, mine: list[Value]) -> bool:
        labels = fitted(self.carried[mine[0]].labels, op.outputs[0].shape)
        if any(not value.dtype.is_floating_point for value in mine):  # as in z[z < 0] = 0
            return False
        if labels is None and mine[0] is not op.inputs[0]:
            self._exit(mine, op, f"it feeds `{op.name}`")
            return True
        return self._mix(op, mine, labels, f"it feeds `{op.name}`")

    def _product(self, op: Op, mine: list[Value]) -> bool:
        roles = [role for value in dict.fromkeys(mine) for role in role_in(op, value, self.carried[value].labels)]
        if roles:
            if not self._joined(mine).activated:
                self.roles += roles
            self._exit(mine, op, "it is part of attention")
            return True
        product = product_of(op)
        if product is not None and len(mine) == 1 and mine[0] in product.factors:
            # It may only mix positions, as the adjacency matrix of a graph does.
            labels = multiplied(product, product.factors.index(mine[0]), self.carried[mine[0]].labels)
            if labels is not None:
                return self._mix(op, mine, labels)
        self._exit(mine, op, f"it feeds `{op.name}`")
        return True

    def _softmax(self, op: Op, mine: list[Value]) -> bool:
        """Count a softmax as an activation where a layer reads it."""
        result = op.outputs[0]
        if not any(unchanged(use.input) is result for use in self._uses.values()):
            return False
        self.obstacles.append(f"it feeds `{op.name}`")
        self._carry(result, replace(self.carried[mine[0]], argument=None, functions=(op.name,), activated=True))
        return True


def _gates(op: Op, own: Value, other_data: list[Value]) -> list[Value]:
    """Return the neurons of other layers by which an entrywise call scales this layer's, one by one."""
    if op.name in SUMS or _is_spread(own, op):
        return []
    shape = op.outputs[0].shape
    return [value for value in other_data if value.layers and not value.statistic and value.shape == shape]


def _is_spread(value: Value, op: Op) -> bool:
    """Tell whether an entrywise call repeats this value over positions, as for a scale that a layer computes."""
    return kind_of(op) is Kind.ENTRYWISE and value.size < op.outputs[0].size


def _is_uniform(constant: Value) -> bool:
    return constant.size == 1 or (constant.held is not None and not constant.held.ndim)


def _varies_with(value: Value, labels: Tensor) -> bool:
    return any(-axis <= value.ndim and value.shape[axis] > 1 for axis in varying_axes(labels))
