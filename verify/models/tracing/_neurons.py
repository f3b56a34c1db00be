"""Decide which value is a layer's neurons: the last function of its outputs that all later layers depend on."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy as sp
import torch

from condensation.core import ActivationError
from condensation.multiplicity import Activation, LeadingTerm, X, activation_of, cancelled, leading_term
from condensation.multiplicity.tracing import call_expression, constant_of
from condensation.verify.models.tracing._flow import Exit, Flow
from condensation.verify.models.tracing._graph import Value, evaluate
from condensation.verify.models.tracing._marks import NO_NEURON, Columns
from condensation.verify.models.tracing._operations import KEEP_ORDER, Kind, kind_of

_GUARD = 1.01e-5  # a constant up to this size only guards against rounding, where it is added or is a bound
_GUARDED = {
    "add",
    "sub",
    "clamp",
    "clip",
    "clamp_min",
    "clamp_max",
    "min",
    "max",
    "minimum",
    "maximum",
    "gt",
    "ge",
    "lt",
    "le",
}
_LONGEST_FORMULA = 80  # characters; past this, the names of its functions say more


@dataclass(frozen=True, eq=False)
class LayerNeurons:
    flow: Flow
    preactivation: Value
    value: Value | None  # None if they cannot be told; ``doubt`` then says why
    activation: Value | None = None  # the last function of each output alone; a gate may follow it
    doubt: str | None = None
    bypassed: bool = False  # the layer is read through other functions too

    @property
    def is_nonlinear(self) -> bool:
        return self.value is not None and self.value is not self.preactivation

    @property
    def is_gated(self) -> bool:
        return self.value is not None and self.flow.carried[self.value].gated

    @property
    def is_direct(self) -> bool:
        """Whether the activation's argument is the layer's output, with no norm, sum or rearrangement between."""
        return self.activation is None or self.flow.carried[self.activation].argument is self.preactivation

    @functools.cached_property
    def term(self) -> LeadingTerm | None:
        """The activation's leading term, if it has one formula for all neurons."""
        if self.value is None or (self.activation is None and self.flow.carried[self.value].functions):
            return None
        return self._term_without_guards or self._term_of(guard=0)

    @functools.cached_property
    def _term_without_guards(self) -> LeadingTerm | None:
        """A guard, as in clamp(z, max=−1e-6), decides the exact term, and yet matters for no usual weights."""
        if self.activation is None or not self._has_guard(self.activation):
            return None
        term = self._term_of(guard=_GUARD)
        is_continuous = term is not None and all(side is None or side.order for side in (term.left, term.right))
        return term if is_continuous else None

    @property
    def is_guarded(self) -> bool:
        return self.term is not None and self.term is self._term_without_guards

    def _has_guard(self, activation: Value) -> bool:
        argument = self.flow.carried[activation].argument
        steps = [one.op for one, own in self.flow.carried.items() if own.argument is argument and one is not argument]
        operands = (one for op in steps if op and op.name in _GUARDED for one in (*op.args, *op.keywords.values()))
        return any(0 < abs(self._number(one)) <= _GUARD for one in operands)

    def _number(self, operand: Any) -> float:
        is_constant = isinstance(operand, Value) and not operand.from_data and operand.size == 1
        return float(evaluate(operand)) if is_constant else operand if isinstance(operand, float) else math.nan

    def _term_of(self, guard: float) -> LeadingTerm | None:
        try:
            expression = X if self.activation is None else cancelled(self._expression(self.activation, guard))
            return leading_term(Activation(str(expression), expression))
        except (ActivationError, TypeError, ValueError):
            return None

    @property
    def multiplicity(self) -> int | None:
        only_gated = self.is_gated and self.activation is None
        return None if self.term is None or only_gated else self.term.multiplicity

    @functools.cached_property
    def name(self) -> str:
        """The activation, as people would call it."""
        if self.value is None:
            return "unknown"
        if self.activation is None:
            listed = ", ".join(self.flow.carried[self.value].functions)
            return f"gated {listed}".strip() if self.is_gated else listed or "none"
        op, carried = self.activation.op, self.flow.carried[self.activation]
        assert op is not None
        operands = [self._before_reshapes(value) for value in op.inputs if value in self.flow.carried]
        is_one_call = set(operands) == {carried.argument} and op.name not in ("mul", "pow")
        functions = self.flow.carried[self.value].functions  # another may follow a norm
        formula = "" if self.term is None else str(activation_of(self.term).expression)
        has_short_formula = 0 < len(formula) <= _LONGEST_FORMULA and functions == carried.functions
        return formula if has_short_formula and not is_one_call else ", ".join(functions)

    def _before_reshapes(self, value: Value) -> Value:
        argument = self.flow.carried[value].argument
        while value is not argument and value.op and (kind_of(value.op) is Kind.SAME or value.op.name in KEEP_ORDER):
            value = value.op.inputs[0]
        return value

    def _expression(self, value: Any, guard: float) -> sp.Basic:
        if not isinstance(value, Value):
            return constant_of(value)
        if value not in self.flow.carried:
            return constant_of(evaluate(value))
        value = self._before_reshapes(value)
        if value is self.flow.carried[value].argument:
            return X
        op = value.op
        assert op is not None
        assert op.func is not None

        def operand(item: Any) -> sp.Basic:
            is_guard = op.name in _GUARDED and 0 < abs(self._number(item)) <= guard
            return sp.S.Zero if is_guard else self._expression(item, guard)

        return call_expression(
            op.func, [*map(operand, op.args)], {key: operand(one) for key, one in op.keywords.items()}
        )


def find_neurons(flow: Flow, preactivation: Value) -> LayerNeurons:
    carried = flow.carried
    exits = [end for end in flow.exits if end.value.dtype.is_floating_point]
    nonlinear = [end for end in exits if carried[end.value].activated]
    nonlinear = nonlinear or [end for end in exits if carried[end.value].gated]
    if not nonlinear:
        doubt = _hiding_place(flow.exits)
        return LayerNeurons(flow, preactivation, None if doubt else preactivation, doubt=doubt)

    value = _last_function(flow, exits) or _last_function(flow, nonlinear) or _last_function(flow, nonlinear[:1])
    assert value is not None
    others = [end for end in exits if value not in carried[end.value].through]
    read_elsewhere = set().union(*(_neurons_in(flow, end.value) for end in others))
    is_half_of_gate = len(torch.unique(flow.neuron_of)) < len(flow.neuron_of) and not carried[value].gated
    if (
        is_half_of_gate
        or not read_elsewhere <= _neurons_in(flow, value)
        or not Columns(carried[value].labels).is_regular
    ):
        return LayerNeurons(
            flow, preactivation, None, doubt="its outputs are split up, and read through different functions"
        )
    activations = [one for one in _latest_first(carried[value].through) if _is_activation(flow, one)]
    activation = next(iter(activations), None)
    # Where a sum or a norm comes first, other readers of that sum are usual, as in a pre-activation ResNet.
    is_direct = activation is not None and carried[activation].argument is preactivation
    bypassed = any(is_direct or carried[end.value].activated for end in others)
    return LayerNeurons(flow, preactivation, value, activation, bypassed=bypassed)


def _hiding_place(exits: list[Exit]) -> str | None:
    if not exits:
        return "its output goes to code that cannot be watched, or is not used"
    hiding = next((end.op for end in exits if not end.understood), None)
    return None if hiding is None else f"its output goes into `{hiding.name}`, which may hide an activation"


def _latest_first(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: -value.op.position if value.op else 0)


def _last_function(flow: Flow, exits: list[Exit]) -> Value | None:
    """Return the last nonlinear value on the way to all these exits, but for rearrangements that change nothing."""
    common = _latest_first(frozenset.intersection(*(flow.carried[end.value].through for end in exits)))
    activated = [value for value in common if flow.carried[value].activated and not _only_rearranges(flow, value)]
    gated = [value for value in common if flow.carried[value].gated]
    return activated[0] if activated else gated[-1] if gated else None


def _only_rearranges(flow: Flow, value: Value) -> bool:
    assert value.op is not None
    sources = [source for source in value.op.inputs if source in flow.carried]
    if kind_of(value.op) is Kind.SAME:
        return True
    is_move = kind_of(value.op) is Kind.MOVE and len(sources) == 1
    return is_move and _labels_in(flow, value) == _labels_in(flow, sources[0])


def _is_activation(flow: Flow, value: Value) -> bool:
    carried = flow.carried[value]
    assert value.op is not None
    return bool(carried.functions) and carried.argument is not None and kind_of(value.op) is Kind.ENTRYWISE


def _labels_in(flow: Flow, value: Value) -> set[int]:
    return set(torch.unique(flow.carried[value].labels).tolist()) - {NO_NEURON}


def _neurons_in(flow: Flow, value: Value) -> set[int]:
    return set(torch.unique(flow.neurons_at(flow.carried[value].labels)).tolist()) - {NO_NEURON}
