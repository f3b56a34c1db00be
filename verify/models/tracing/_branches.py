"""A layer's whole linear map: its weight, a bias that is added afterwards, and branches such as LoRA's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from condensation.core import Array, to_numpy
from condensation.verify.models.tracing._graph import Op, Value, evaluate
from condensation.verify.models.tracing._marks import Columns, numbered
from condensation.verify.models.tracing._operations import KEEP_ORDER, TRANSPOSES, Kind, is_linear, kind_of, sources_of
from condensation.verify.models.tracing._weights import WeightUse

Uses = Mapping[Op, WeightUse]


@dataclass(frozen=True, eq=False)
class LinearMap:
    use: WeightUse
    output: Value  # the pre-activations
    bias: Value | None
    source: Value | None = None  # what all branches read, if several are summed
    steps: tuple[Op, ...] = ()  # that scale, move and shift the product, unless it only gets one plain bias

    @property
    def is_plain(self) -> bool:
        """Whether the pre-activations are the weight's product plus the bias, as both are stored."""
        return self.source is None and not self.steps and not _has_factors(self.use.op)

    def neuron_weights(self, uses: Uses, labels: Tensor) -> Array | None:
        """Return each neuron's input weights and then its bias, or ``None`` for a sum of convolutions.

        ``labels`` numbers the neurons in the pre-activations.
        """
        if self.source is None and not self.is_plain:
            return self._applied_rows(labels)
        if self.source is None:
            return self.use.layout.rows(_numbers(self.use.weight), None if self.bias is None else _numbers(self.bias))
        rows = _summed_rows(self.output, self.source, uses)
        return rows if rows is None or rows[:, -1].any() else rows[:, :-1]

    def _applied_rows(self, labels: Tensor) -> Array:
        """Take the steps again from products of 0 and of 1, which shows each neuron's bias and its factor."""
        use, columns = self.use, Columns(labels)
        alpha, beta = (use.op.keywords.get(name, 1) for name in ("alpha", "beta"))
        is_last_axis = use.output_axes == (-1,)
        own_bias = torch.tensor(
            0.0 if use.bias is None else beta * _numbers(use.bias), dtype=torch.float64, device="cpu"
        )
        if not is_last_axis and own_bias.numel() == use.width:
            own_bias = own_bias.flatten()[numbered(use.output.shape, use.output_axes).long()]

        def after_steps(values: Tensor) -> Array:
            for op in self.steps:
                values = _replayed(op, values)
            return np.asarray(columns(values)[0].numpy())

        biases, ones = (after_steps((own_bias + product).expand(use.output.shape).clone()) for product in (0, alpha))
        rows = use.layout.rows(_numbers(use.weight), None) * (ones - biases)[:, None]
        return rows if self.bias is None else np.column_stack([rows, biases])


def _has_factors(op: Op) -> bool:
    return any(op.keywords.get(name, 1) != 1 for name in ("alpha", "beta"))


def _replayed(op: Op, data: Tensor) -> Tensor:
    """Make a call again with other data, in float64."""
    if kind_of(op) is Kind.SAME:
        return data

    def stand_in(value: Value) -> Tensor:
        if value.from_data:
            return data.contiguous()
        constant = evaluate(value).cpu()
        return constant.double() if constant.is_floating_point() else constant

    replayed: Tensor = op.replay(stand_in)
    return replayed


def linear_map(use: WeightUse, uses: Uses) -> LinearMap:
    return _with_later_biases(_sum_of_branches(use, uses) or LinearMap(use, use.output, use.bias), uses)


def _with_later_biases(found: LinearMap, uses: Uses) -> LinearMap:
    """Go on to the last bias that the map meets through calls with constants alone, as in z/√d + b.

    A factor after that is left to the activation, as in sin(30z).
    """
    use = found.use
    value, steps = found.output, []
    while len(users := _users(value)) == 1 and users[0] not in uses and _is_affine_step(users[0], value):
        steps.append(op := users[0])
        constants = [unspread(one, use.width) for one in op.inputs if one is not value]
        is_entrywise = kind_of(op) is Kind.ENTRYWISE
        if is_entrywise and any(one.size not in (1, use.width) for one in constants):
            break  # it differs between positions
        biases = [one for one in constants if _may_be_bias(one, use)]
        if value is found.output and not found.steps and (plain := _with_plain_step(found, op, uses)):
            found = plain
        elif found.source is not None:
            break
        elif biases and is_entrywise and op.name not in ("mul", "div"):
            found = LinearMap(use, op.outputs[0], found.bias or biases[0], steps=tuple(steps))
        value = op.outputs[0]
    return found


def _with_plain_step(found: LinearMap, op: Op, uses: Uses) -> LinearMap | None:
    """Take in a cast, or a first bias that is added as it is stored. Neither has to be replayed to read the weights."""
    result = op.outputs[0]
    if kind_of(op) is Kind.SAME:
        return replace(found, output=result)
    bias = next((other for other in op.inputs if other.stored and other.size == found.use.width), None)
    adds_row = op.name == "add" and _affine_parts(op, uses) and result.shape == found.output.shape
    return replace(found, output=result, bias=bias) if adds_row and bias and found.bias is None else None


def _is_affine_step(op: Op, value: Value) -> bool:
    if [one for one in sources_of(op) if one.from_data] != [value] or [one.size for one in op.outputs] != [value.size]:
        return False
    if kind_of(op) is Kind.ENTRYWISE:
        return op.name not in ("where", "masked_fill") and is_linear(op, [value])
    return kind_of(op) is Kind.SAME or op.name in KEEP_ORDER or op.name in TRANSPOSES


def unspread(constant: Value, width: int) -> Value:
    """Return the one number for each neuron that a constant is computed from, if it was repeated for each sample."""
    if constant.size > width and constant.stored and max(leaf.size for leaf in constant.stored) == width:
        return max(constant.stored, key=lambda leaf: leaf.size)
    return constant


def _may_be_bias(constant: Value, use: WeightUse) -> bool:
    """One number for all neurons belongs to the activation, as in tanh(z + 1)."""
    return constant.size == use.width and (use.width > 1 or bool(constant.stored))


def _sum_of_branches(use: WeightUse, uses: Uses) -> LinearMap | None:
    """Follow a layer's output through affine calls, to the last sum with other layers of its input, if there is one."""
    found = None
    own = {use.output}  # the values that are affine in it
    waiting = set(_users(use.output))
    source = None
    while waiting:
        op = min(waiting, key=lambda op: op.position)
        waiting.remove(op)
        parts, result = _affine_parts(op, uses), op.outputs[0]
        if not parts or op in uses or result.shape != use.output.shape:
            break
        if not own.issuperset(parts):
            source = _common_source(parts, uses)
            if source is None:
                break
        if source is not None and len(parts) == 2 and not waiting:  # every path from the layer passes this sum
            found = LinearMap(use, result, None, source)
        own.add(result)
        waiting.update(_users(result))
    return found


def _users(value: Value) -> list[Op]:
    return [op for op in value.users if value in sources_of(op) and (op.outputs[0].live or not value.live)]


def _affine_parts(op: Op, uses: Uses) -> list[Value]:
    """Return the data that a call is an affine function of, or nothing if it is none."""
    if op in uses:
        return [uses[op].input]
    if kind_of(op) is Kind.SAME:
        return op.inputs[:1]
    data = [value for value in op.inputs if value.from_data]
    constants_are_rows = all(math.prod(value.shape[:-1]) == 1 for value in op.inputs if value not in data)
    scales = len(data) == 1 and (op.name == "mul" or (op.name == "div" and data[0] is op.args[0]))
    is_affine = scales or (op.name in ("add", "sub") and not op.keywords)
    return data if is_affine and constants_are_rows else []


def _sources(value: Value, uses: Uses, depth: int = 16) -> dict[Value, bool]:
    """Return the values that this is an affine function of, each with whether a layer lies between."""
    found = {value: False}
    parts = _affine_parts(value.op, uses) if value.op is not None and depth else []
    if parts:
        first, *rest = (_sources(part, uses, depth - 1) for part in parts)
        for source in first:
            if all(source in other for other in rest):
                found[source] = value.op in uses or any(sources[source] for sources in (first, *rest))
    return found


def _common_source(parts: list[Value], uses: Uses) -> Value | None:
    first, second = (_sources(part, uses) for part in parts)
    return next((source for source in first if first[source] and second.get(source)), None)


def _numbers(value: Value) -> Array:
    return to_numpy("the weights", evaluate(value)).astype(np.float64)


def _summed_rows(value: Value, source: Value, uses: Uses) -> Array | None:
    """Return the (neurons, inputs + 1) matrix that takes ``source`` and a 1 to ``value``."""
    if value is source:
        return np.eye(source.shape[-1], source.shape[-1] + 1)
    op = value.op
    assert op is not None
    use = uses.get(op)
    if use is not None and (use.is_convolution or use.input_axes != (-1,) or use.output_axes != (-1,)):
        return None
    parts = [_summed_rows(part, source, uses) for part in _affine_parts(op, uses)]
    known = [rows for rows in parts if rows is not None]
    if len(known) < len(parts):
        return None
    if use is not None:
        weight = use.layout.rows(_numbers(use.weight), None)
        rows = np.pad(weight, ((0, 0), (0, 1))) if use.input is source else weight @ known[0]
        return _shifted(rows, 0.0 if use.bias is None else _numbers(use.bias))
    if kind_of(op) is Kind.SAME:
        return known[0]
    sign = -1 if op.name == "sub" else 1
    if len(known) == 2:
        return known[0] + sign * known[1]
    data_first = isinstance(op.args[0], Value) and op.args[0].from_data
    other = op.args[data_first]
    constant = np.ravel(_numbers(other) if isinstance(other, Value) else float(other))
    if op.name in ("mul", "div"):
        factor: Array = constant if op.name == "mul" else 1 / constant
        return known[0] * factor[:, None]
    return _shifted(known[0], sign * constant) if data_first else _shifted(sign * known[0], constant)


def _shifted(rows: Array, bias: Array | float) -> Array:
    return np.column_stack([rows[:, :-1], rows[:, -1] + np.ravel(bias)])
