"""Tell a layer's outputs that serve as queries, keys or values, and the head that each belongs to."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from condensation.analysis.orientations import ATTENTION_PARTS
from condensation.verify.models.tracing._graph import Op, Value
from condensation.verify.models.tracing._marks import NO_NEURON, varying_axes
from condensation.verify.models.tracing._operations import Kind, kind_of, product_of

_BETWEEN = (Kind.SAME, Kind.MOVE, Kind.ENTRYWISE)  # may stand between the scores, their softmax and the values
_MOST_BETWEEN = 12


class Role(NamedTuple):
    name: str
    heads: Tensor  # (heads, outputs of a head)


def role_in(op: Op, value: Value, labels: Tensor) -> list[Role]:
    """Return what ``value`` is in a fused attention call, or in a product before or after a softmax."""
    if kind_of(op) is Kind.ATTENTION:
        return [_role(name, labels, [-1]) for k, name in enumerate(ATTENTION_PARTS) if op.argument(k, name) is value]
    product = product_of(op)
    if product is None or value not in product.factors:
        return []
    side = product.factors.index(value)
    letters, other_letters = product.letters[side], product.letters[1 - side]
    summed = [axis for axis in varying_axes(labels) if letters[axis] not in product.result]
    if summed:
        return [_role(ATTENTION_PARTS[side], labels, summed)] if _leads_to_softmax(op.outputs[0], _MOST_BETWEEN) else []
    own = [axis for axis in varying_axes(labels) if letters[axis] not in other_letters]
    return [_role("value", labels, own)] if _follows_softmax(product.factors[1 - side], _MOST_BETWEEN) else []


def _role(name: str, labels: Tensor, within_head: list[int]) -> Role:
    rows = labels.movedim(tuple(within_head), tuple(range(-len(within_head), 0)))
    rows = rows.reshape(-1, math.prod(labels.shape[axis] for axis in within_head))
    # Grouped-query attention repeats a head, and a cache adds rows that are not of this call.
    return Role(name, torch.unique(rows[(rows != NO_NEURON).all(dim=1)].sort(dim=1).values, dim=0))


def _leads_to_softmax(value: Value, depth: int) -> bool:
    return depth > 0 and any(
        kind_of(op) is Kind.SOFTMAX or (kind_of(op) in _BETWEEN and _leads_to_softmax(op.outputs[0], depth - 1))
        for op in value.users
    )


def _follows_softmax(value: Value, depth: int) -> bool:
    op = value.op
    if op is None or not depth:
        return False
    if kind_of(op) in _BETWEEN:
        return any(_follows_softmax(source, depth - 1) for source in op.inputs)
    return kind_of(op) is Kind.SOFTMAX
