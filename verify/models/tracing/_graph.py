"""One forward pass as a graph of values and the torch calls between them. It holds shapes, and no activations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Stored:
    """Where a model keeps a parameter or a buffer."""

    module: nn.Module
    path: str  # the module's name in the model
    attribute: str
    is_parameter: bool

    @property
    def tensor(self) -> Tensor:
        found: Tensor = getattr(self.module, self.attribute)
        return found

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}" if self.path else self.attribute


@dataclass(eq=False, repr=False)
class Value:
    """A tensor at one moment. A call that works in place makes a new value."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    op: "Op | None" = None  # the call that made it
    owners: tuple[Stored, ...] = ()  # if it is itself a parameter or a buffer; tied weights have several
    held: Tensor | None = None  # the numbers, for a constant or an index
    offset: int = 0  # of its first entry in memory, which tells the slices of one weight apart
    users: "list[Op]" = field(default_factory=list)

    # These are filled in once the layers are known.
    from_data: bool = False
    stored: "tuple[Value, ...]" = ()  # the parameters and buffers that it is computed from, if not from data
    layers: int = 0  # a bit for each layer call that it depends on
    activated: bool = False  # a nonlinear function was applied since the last layer
    statistic: bool = False  # it comes from a reduction, such as a mean, and from no other data
    live: bool = False  # the model's output depends on it

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_downstream_of(self, other: "Value") -> bool:
        """Tell whether it depends on every layer call that ``other`` does."""
        return not other.layers & ~self.layers


@dataclass(eq=False, repr=False)
class Op:
    """A torch call, with a ``Value`` in the place of each tensor."""

    name: str  # without underscores, so that the forms in place and as an operator have the same one
    func: Callable[..., Any] | None  # None for a change that was noticed, but not seen
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    inputs: list[Value]  # in the order of the arguments
    position: int  # in the graph
    call: int  # among the watched calls that returned tensors
    outputs: list[Value] = field(default_factory=list)
    caller: nn.Module | None = None  # only where a tied weight leaves that open

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.keywords.get(name, default)

    def replay(self, stand_in: Callable[[Value], Any], func: Callable[..., Any] | None = None) -> Any:
        """Make the call again on other tensors."""
        func = func or self.func
        assert func is not None
        return func(*replaced(self.args, Value, stand_in), **replaced(self.keywords, Value, stand_in))


@dataclass(eq=False)
class Graph:
    ops: list[Op] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # the tensors of the batch
    outputs: list[Value] = field(default_factory=list)  # the tensors that the model returned
    stored: list[Value] = field(default_factory=list)  # the parameters and buffers that it used
    signature: list[object] = field(default_factory=list)  # an entry for each call, to tell if a pass is the same
    reads_values: bool = False  # Python read numbers from a tensor, so another batch may take another path


def replaced(nested: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copy nested lists, tuples and dicts, with each item of this kind changed."""
    if isinstance(nested, kind):
        return change(nested)
    if type(nested) in (list, tuple):
        return type(nested)(replaced(item, kind, change) for item in nested)
    if type(nested) is dict:
        return {key: replaced(item, kind, change) for key, item in nested.items()}
    return nested


def tensors_in(nested: Any) -> list[Tensor]:
    """List the tensors in nested lists, tuples, mappings and dataclasses."""
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, Mapping):
        nested = list(nested.values())
    elif hasattr(type(nested), "__dataclass_fields__"):
        nested = [getattr(nested, name, None) for name in nested.__dataclass_fields__]
    return [tensor for item in nested for tensor in tensors_in(item)] if isinstance(nested, list | tuple) else []


def evaluate(value: Value) -> Tensor:
    """Compute a value that does not depend on the data, from the model's weights as they are now."""
    if value.owners:
        return value.owners[0].tensor.detach()
    if value.held is not None:
        return value.held.detach()
    op = value.op
    assert op is not None

    def stand_in(source: Value) -> Tensor:
        if source.from_data and source.held is None:  # only its type or its shape is used, as by ``type_as``
            return torch.zeros((), dtype=source.dtype, device="cpu").expand(source.shape)
        works_in_place = getattr(op.func, "__name__", "").endswith("_") and source is op.inputs[0]
        return evaluate(source).clone() if works_in_place else evaluate(source)

    with torch.no_grad():
        return tensors_in(op.replay(stand_in))[op.outputs.index(value)]
