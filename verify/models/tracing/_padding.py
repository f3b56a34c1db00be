"""Follow the padding of each input through a graph, so that a mask hides only the positions that it belongs to."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from condensation.verify.models.tracing._graph import Graph, Op, Value
from condensation.verify.models.tracing._marks import fitted, moved, multiplied, reduced
from condensation.verify.models.tracing._operations import Kind, kind_of, product_of, reduced_axes, sources_of

_REAL = torch.tensor(False, device="cpu")


class Padding:
    """``of`` holds marks that are true at the padded entries of each value that has some."""

    def __init__(self, graph: Graph, of_inputs: Mapping[int, Tensor]) -> None:
        self.of = {graph.inputs[k]: marks for k, marks in of_inputs.items()}
        self.lost_at: str | None = None  # a call that changed the positions in a way that cannot be followed
        # Token numbers may be rebuilt on their way to an embedding, as labels are shifted into a decoder's inputs.
        self._of_tokens = {value: marks for value, marks in self.of.items() if not value.dtype.is_floating_point}
        if self.of:
            for op in graph.ops:
                self._step(op)

    def _step(self, op: Op) -> None:
        sources = sources_of(op)
        tokens = next((self._of_tokens[value] for value in sources if value in self._of_tokens), None)
        for value in op.outputs:
            if tokens is not None and not value.dtype.is_floating_point:
                self._of_tokens[value] = tokens
        looked_up = _tokens_looked_up(op)
        if looked_up is not None:
            marks = self.of.get(looked_up)
            if tokens is not None and tokens.shape == looked_up.shape:
                marks = tokens
            self._keep(op, None if marks is None else marks[(..., *[None] * (op.outputs[0].ndim - marks.ndim))])
        elif any(value in self.of for value in sources):
            self._follow(op, sources)

    def _follow(self, op: Op, sources: list[Value]) -> None:
        kind, product = kind_of(op), product_of(op)
        if kind is Kind.MOVE:
            for value, marks in zip(op.outputs, moved(op, self.of.get, _REAL) or [], strict=False):
                if marks.any():
                    self.of[value] = marks
        elif kind is Kind.REDUCTION:
            self._keep(op, reduced(op, self.of[sources[0]].all(dim=reduced_axes(op), keepdim=True)))
        elif product is not None:
            # A result has the positions of the first factor that is data: in attention, those of the queries.
            side = 0 if product.factors[0].from_data else 1
            found = self.of.get(product.factors[side])
            if found is not None:
                summed = tuple(k for k, letter in enumerate(product.letters[side]) if letter not in product.result)
                self._keep(op, multiplied(product, side, found.all(dim=summed, keepdim=True)))
        else:
            self._in_place(op, sources if kind is Kind.ENTRYWISE else sources[:1])

    def _in_place(self, op: Op, sources: list[Value]) -> None:
        """Take it that a call leaves the positions where they are, if the shapes allow that."""
        padded = [self.of[value] for value in sources if value in self.of]
        found = [marks for own in padded if (marks := fitted(own, op.outputs[0].shape)) is not None]
        if found:
            self._keep(op, functools.reduce(torch.logical_or, found))
        elif padded and kind_of(op) in (Kind.CONVOLUTION, Kind.SPATIAL, Kind.UNKNOWN) and op.outputs[0].ndim > 2:
            self.lost_at = self.lost_at or op.name

    def _keep(self, op: Op, marks: Tensor | None) -> None:
        if marks is not None and marks.any():
            self.of[op.outputs[0]] = marks


def _tokens_looked_up(op: Op) -> Value | None:
    """Return the token numbers of an embedding, also of one that is written as ``table[tokens]``."""
    if op.name == "embedding":
        return next(value for value in op.inputs if not value.dtype.is_floating_point)
    is_lookup = op.name == "getitem" and isinstance(op.args[1], Value) and not op.inputs[0].from_data
    return op.args[1] if is_lookup and op.args[1].dtype is not torch.bool else None
