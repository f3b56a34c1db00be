"""Watch the torch calls of a forward pass: to record their graph, or to read chosen tensors as they go by.

No hook is set. So it does not matter whether an activation is a module, is shared or works in place, nor what
class holds a weight, and nothing is left behind.
"""

import itertools
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from condensation.verify.models.tracing._graph import Graph, Op, Stored, Value, replaced, tensors_in
from condensation.verify.models.tracing._operations import READ_VALUES, Kind, kind_named, name_of


def _opened(func: Any) -> Callable[..., Any]:
    """Copy one of torch's Python functions so that it runs its body, where it would hand itself to the watcher."""
    names = func.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def _grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None) -> Tensor:
    """Multiply each run of rows by its own expert's weight. ``offs`` holds where the runs end."""
    ends = offs.tolist()
    parts = [rows[start:end] @ weights[k] for k, (start, end) in enumerate(itertools.pairwise([0, *ends]))]
    unused = rows.new_zeros(len(rows) - ends[-1], weights.shape[-1])
    return torch.cat([*parts, unused]).to(out_dtype or rows.dtype)


_FIRST_OPERANDS = ("self", "input", "condition", "query", "tensors")
# These calls hold layers or gates, so their steps are watched one by one.
_IN_STEPS: dict[Any, Callable[..., Any]] = {
    functional.multi_head_attention_forward: _opened(functional.multi_head_attention_forward),
    functional.glu: _glu,
}
if hasattr(torch, "_grouped_mm"):  # from torch 2.8
    _IN_STEPS[torch._grouped_mm] = _grouped_mm


class ShowScripts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """TorchScript calls torch from C++. Making each such call again from Python shows it to the watcher."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Watcher(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _IN_STEPS:
            with self:
                return _IN_STEPS[func](*args, **(kwargs or {}))
        # Torch's names for its operands, such as input, mat1 and mat2, then stand in their order as arguments.
        in_order = sorted((kwargs or {}).items(), key=lambda item: (item[0] not in _FIRST_OPERANDS, item[0]))
        return self._call(func, args, dict(in_order))

    def _call(self, func: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError


def _results(func: Any, args: tuple[Any, ...], output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if output is None:
        return [args[0]] if func is Tensor.__setitem__ else []
    return tensors_in(output) if type(output) is list or isinstance(output, tuple) else []


def _signature(func: Any, args: tuple[Any, ...], results: list[Tensor]) -> object:
    return func, results[0].shape, [id(arg) for arg in args if type(arg) is nn.Parameter]


class _Known(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    version: int | None  # None where TorchScript made it, since torch then sets that only after the call
    value: Value


class Recorder(_Watcher):
    """Build the graph of a pass on these inputs."""

    def __init__(self, modules: Mapping[str, nn.Module], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self._known: dict[int, _Known] = {}
        self._owners: defaultdict[Tensor, list[Stored]] = defaultdict(list)
        for path, module in modules.items():
            for is_parameter, named in ((True, module.named_parameters), (False, module.named_buffers)):
                for attribute, tensor in named(recurse=False):
                    self._owners[tensor].append(Stored(module, path, attribute, is_parameter))
        self.graph.inputs = [self._new_value(tensor) for tensor in inputs]

    def finish(self, output: Any) -> Graph:
        self.graph.outputs = [self._value(tensor) for tensor in tensors_in(output)]
        return self.graph

    def _call(self, func: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = tensors_in([args, keywords])
        inputs = [self._value(tensor) for tensor in given]
        output = func(*args, **keywords)
        results = _results(func, args, output)
        plain_func = getattr(func, "overloadpacket", func)  # TorchScript names one overload of a function
        name = name_of(plain_func)
        if not results:
            self.graph.reads_values |= name in READ_VALUES
            return output
        kind = kind_named(name)
        if not (kind is Kind.SAME and results[0] is given[0]):
            value_of = {id(tensor): value for tensor, value in zip(given, inputs, strict=True)}
            op = self._add(name, plain_func, inputs)
            op.args, op.keywords = replaced((tuple(args), keywords), Tensor, lambda tensor: value_of[id(tensor)])
            op.outputs = [self._new_value(tensor, op, is_scripted=plain_func is not func) for tensor in results]
            self._keep_for_replay(op, kind, given, results)
            if kind in (Kind.PRODUCT, Kind.CONVOLUTION):
                op.caller = _running_module()
        self.graph.signature.append(_signature(func, args, results))
        return output

    def _keep_for_replay(self, op: Op, kind: Kind, given: list[Tensor], results: list[Tensor]) -> None:
        if kind is Kind.MOVE:
            for tensor, value in zip(given[1:], op.inputs[1:], strict=True):
                if not tensor.is_floating_point():  # an index
                    value.held = tensor
        elif op.name in ("zeros_like", "ones_like", "full_like") and results[0].numel():
            op.outputs[0].held = results[0].flatten()[0].clone()

    def _add(self, name: str, func: Any, inputs: list[Value]) -> Op:
        op = Op(name, func, (), {}, inputs, len(self.graph.ops), len(self.graph.signature))
        for value in dict.fromkeys(inputs):
            value.users.append(op)
        self.graph.ops.append(op)
        return op

    def _value(self, tensor: Tensor) -> Value:
        known = self._known.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            value = self._new_value(tensor)
            value.owners = tuple(self._owners.get(tensor, ()))
            if value.owners:
                self.graph.stored.append(value)
            else:
                value.held = tensor
            return value
        if known.version in (None, _version(tensor)) or known.value.owners:
            return known.value
        op = self._add("write in place", None, [known.value])
        op.outputs = [self._new_value(tensor, op)]
        return op.outputs[0]

    def _new_value(self, tensor: Tensor, op: Op | None = None, *, is_scripted: bool = False) -> Value:
        offset = int(tensor.storage_offset()) if tensor.layout is torch.strided else 0
        value = Value(tuple(tensor.shape), tensor.dtype, op, offset=offset)
        self._known[id(tensor)] = _Known(weakref.ref(tensor), None if is_scripted else _version(tensor), value)
        return value


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _running_module() -> nn.Module | None:
    """Return the module whose code makes the present call."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, nn.Module):
                return first
        frame = frame.f_back
    return None


Listener = Callable[[list[Tensor], list[Tensor]], None]


class Reader(_Watcher):
    """Repeat a recorded pass, and hand the inputs and results of chosen calls to their listeners.

    If the pass takes another path, ``strayed_at`` is the first call that differs, and no later one is read.
    """

    def __init__(self, signature: Sequence[object], listeners: Mapping[int, list[Listener]]) -> None:
        super().__init__()
        self._signature = signature
        self._listeners = listeners
        self._count = 0
        self.strayed_at: int | None = None

    def finish(self) -> None:
        if self.strayed_at is None and self._count < len(self._signature):
            self.strayed_at = self._count

    def _call(self, func: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        output = func(*args, **keywords)
        results = _results(func, args, output)
        if not results or self.strayed_at is not None:
            return output
        call = self._count
        self._count += 1
        if call >= len(self._signature) or _signature(func, args, results) != self._signature[call]:
            self.strayed_at = call
        elif call in self._listeners:
            for listener in self._listeners[call]:
                listener(tensors_in([args, keywords]), results)
        return output
