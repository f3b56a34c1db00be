"""Follow each layer's output through the torch calls of a forward pass.

Calls are watched, and no hook is set. So it does not matter whether an activation is a module, is shared or
works in place, nor in what order modules are declared, and nothing is left behind.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from condensation.multiplicity import canonical
from condensation.verify.models.tracing._batches import tensors_in

_WEIGHTED = {"linear": (0, 1), "conv1d": (0, 1), "conv2d": (0, 1), "conv3d": (0, 1), "addmm": (1, 2)}
_SAME = {"clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16", "detach"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "mean", "amax"}
_MOVES = {
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "permute",
    "transpose",
    "t",
    "get",
    "movedim",
    "unsqueeze",
    "squeeze",
}
_LINEAR = {
    "add",
    "sub",
    "mul",
    "cat",
    "stack",
    "matmul",
    "mm",
    "bmm",
    "einsum",
    "sum",
    "mean",
    "scaled_dot_product_attention",
}
_NORMS = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "multiply", "div", "divide", "truediv", "true_divide", "neg", "negative"}
_KEEP_MIXED = _LINEAR | _ARITHMETIC | _SAME | _MOVES
_OTHERS = {"gt", "ge", "lt", "le", "where", "masked_fill", "rdiv", "rpow", "clamp_min", "clamp_max", "and", "or"}


@dataclass(eq=False)
class LayerCall:
    """One call of a layer, and what became of its output."""

    name: str
    module: nn.Module
    axis: int  # of its neurons: −1, or 1 for a convolution
    inputs: Tensor | None = None  # these two are kept only on request
    preactivation: Tensor | None = None
    activation: "Node | None" = None
    consumers: list[str] = field(default_factory=list)  # layers that read it
    obstacles: list[str] = field(default_factory=list)  # other things that do
    per_neuron: list[Tensor] = field(default_factory=list)  # parameters and buffers with an entry for each neuron
    direct: bool = True  # nothing stands between the layer and its activation
    branches: bool = False  # it is read through other functions too, which bypass its activation
    lost_at: str | None = None  # a call that took its output out of sight, and may hide an activation


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor that is an elementwise function of a layer's output; with no ``func``, its argument itself."""

    call: LayerCall
    func: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    nonlinear: bool = False  # the function is not linear
    flat: bool = False  # a convolution's channels and positions were flattened together
    moves: tuple[Callable[[Tensor], Tensor], ...] = ()  # rearrangements since the layer
    shape: tuple[int, ...] = ()  # before them
    root: object = field(default_factory=object)  # shared by all functions of one argument

    def follows(self, other: "Node") -> bool:
        """Tell whether this is a function of ``other`` alone."""
        if self is other:
            return True
        values = *self.args, *self.keywords.values()
        parents = [value for value in values if isinstance(value, Node) and value.func is not uniform_value]
        return bool(parents) and all(parent.follows(other) for parent in parents)

    def restored(self, tensor: Tensor) -> Tensor:
        """Undo the rearrangements, by seeing where they take each entry."""
        if not self.moves:
            return tensor
        places = torch.arange(tensor.numel(), device=tensor.device).reshape(self.shape)
        for move in self.moves:
            places = move(places.contiguous())
        return tensor.flatten()[places.flatten().argsort()].reshape(self.shape)


def uniform_value(value: float) -> float:
    """Stand in a ``Node`` for a call such as ``ones_like``."""
    return value


Listener = Callable[[str, LayerCall, Tensor], None]


class Watcher(TorchFunctionMode):
    """Tell ``listen`` of each layer's "input" and "output", and of its "neurons" after the activation."""

    def __init__(self, layers: dict[str, nn.Module], listen: Listener, *, keep: bool = False) -> None:
        super().__init__()
        self.layers, self.listen, self.keep = layers, listen, keep
        self.names = {id(module.weight): name for name, module in reversed(layers.items())}
        self.calls: list[LayerCall] = []
        self.nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self.read: list[Node] = []
        self.mixtures: dict[int, tuple[weakref.ref[Tensor], dict[LayerCall, str]]] = {}

    def node(self, value: Any) -> Node | None:
        entry = self.nodes.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def finish(self, output: Any) -> None:
        for tensor in tensors_in(output):
            if node := self.node(tensor):
                self.consume(node, tensor, "it is part of the model's output")
        for node in self.read:
            if (first := node.call.activation) and first.root is node.root and not node.follows(first):
                node.call.branches = True
        for call in self.calls:
            if not (call.consumers or call.obstacles):
                call.lost_at = "code that cannot be watched"

    def consume(self, node: Node, tensor: Tensor, obstacle: str | None = None) -> None:
        if obstacle:
            node.call.obstacles.append(obstacle)
        self.read.append(node)
        if node.nonlinear and node.call.activation is None and tensor.is_floating_point():
            if obstacle and getattr(node.func, "__name__", "") == "__rsub__":  # in a gate (1 − Z)·U + Z·V, it is Z
                alive = ((one, found()) for found, one in self.nodes.values() if one is node.args[0])
                node, tensor = next(((one, held) for one, held in alive if held is not None), (node, tensor))
            node.call.activation = node
            self.listen("neurons", node.call, node.restored(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_").removeprefix("special_")
        if name in _WEIGHTED and len(args) > _WEIGHTED[name][1] and (layer := self._layer(args[_WEIGHTED[name][1]])):
            return self._layer_call(
                layer, -1 if "conv" not in name else 1, args[_WEIGHTED[name][0]], func, args, kwargs
            )
        tensors = tensors_in(args) + (tensors_in(kwargs) if kwargs else [])
        mixed = self._mixed(name, tensors)
        output = self._follow(name, tensors, func, args, kwargs)
        if mixed and isinstance(output, Tensor):
            self.mixtures[id(output)] = weakref.ref(output), mixed
        return output

    def _mixed(self, name: str, tensors: list[Tensor]) -> dict[LayerCall, str]:
        """Name the layers that this call mixes linearly with others. An activation on such a mixture hides theirs."""
        mixed: dict[LayerCall, str] = {}
        for tensor in tensors:
            if (entry := self.mixtures.get(id(tensor))) and entry[0]() is tensor:
                mixed |= entry[1]
        if name in _LINEAR and (name in ("cat", "stack") or len(tensors) > 1):
            nodes = [node for tensor in tensors if (node := self.node(tensor))]
            if len(nodes) < len(tensors) or len({node.call for node in nodes}) > 1 or name not in _ARITHMETIC:
                mixed = {node.call: name for node in nodes if not (node.nonlinear or node.call.activation)} | mixed
        if name in _KEEP_MIXED or "dropout" in name:
            return mixed
        if mixed and canonical(name) and name not in ("linear", "pow", "square"):  # a square may belong to a norm
            for call, at in mixed.items():
                call.lost_at = f"`{at}`"
        return {}

    def _follow(self, name: str, tensors: list[Tensor], func: Any, args: Any, kwargs: Any) -> Any:
        tracked = [(node, tensor) for tensor in tensors if (node := self.node(tensor))]
        if not tracked or name in ("size", "dim", "len", "numel", "stride") or name.startswith(("is_", "new_")):
            return func(*args, **kwargs)
        if name.endswith("_like"):
            output = func(*args, **kwargs)
            uniform = name in ("zeros_like", "ones_like", "full_like") and output.numel()
            return (
                self._tag(
                    output,
                    replace(
                        tracked[0][0],
                        func=uniform_value,
                        args=(output.flatten()[0].item(),),
                        keywords={},
                        nonlinear=False,
                    ),
                )
                if uniform
                else output
            )
        if name == "get" and not isinstance(attribute := func(*args), Tensor):
            return attribute
        (node, tensor), alone = tracked[0], len({id(node.call) for node, _ in tracked}) == 1
        others = [t for t in tensors if not self.node(t) and t.numel() > 1]
        constant = alone and all(t.numel() == tensor.shape[node.call.axis] and t.shape != tensor.shape for t in others)
        if name in _SAME or "dropout" in name:
            return self._tag(func(*args, **kwargs), node)
        if constant and (name in _ARITHMETIC or name in _OTHERS or canonical(name)) and name != "linear":
            return self._elementwise(name, tracked, others, func, args, kwargs)
        if (
            name in _MOVES
            and not (node.nonlinear or node.call.activation)
            and (moved := self._moved(node, tensor, func, args, kwargs)) is not None
        ):
            return moved
        if alone and (name in _NORMS or name in _RESHAPES or "pool" in name):
            return self._carried(name, node, tensor, others, func, args, kwargs)
        for found, value in tracked:
            self.consume(found, value, "it joins a skip connection" if name == "add" else f"it feeds `{name}`")
            if name not in _LINEAR:
                found.call.lost_at = f"`{name}`"
        output, latest = func(*args, **kwargs), max(tracked, key=lambda pair: self.calls.index(pair[0].call))
        if name == "add" and latest[0].call.activation is None and output.shape == latest[1].shape:
            latest[0].call.direct = False  # as in a ResNet, the activation may follow the sum
            return self._tag(output, Node(latest[0].call, moves=latest[0].moves, shape=latest[0].shape))
        self.nodes.pop(id(output), None)
        return output

    def _moved(self, node: Node, tensor: Tensor, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Follow a rearrangement that comes before the activation and moves the neurons off their axis."""
        output = func(*args, **kwargs)
        stays = output.shape[-1:] == tensor.shape[-1:] if node.call.axis == -1 else output.shape[:2] == tensor.shape[:2]
        if stays and not node.moves and func.__name__ in _RESHAPES:
            return None
        flat = (
            node.call.axis == 1
            and not node.moves
            and func.__name__ in _RESHAPES
            and output.shape == (len(tensor), tensor[0].numel())
        )
        if not flat:
            node.call.obstacles.append(f"it feeds `{func.__name__.strip('_')}`")
        moves = (*node.moves, lambda places: func(places, *args[1:], **kwargs))
        self._tag(output, replace(node, moves=moves, shape=node.shape or tuple(tensor.shape), flat=flat))
        return cast(Tensor, output)

    def _layer(self, weight: Any) -> str | None:
        """Name the layer of a weight. A reparametrised one is a new tensor at each call."""
        name = self.names.get(id(weight))
        if name is not None and self.layers[name].weight is weight:
            return name
        return next((name for name, module in self.layers.items() if module.weight is weight), None)

    def _tag(self, output: Any, node: Node) -> Any:
        if isinstance(output, Tensor):
            self.nodes[id(output)] = weakref.ref(output), node
        return output

    def _layer_call(self, name: str, axis: int, inputs: Tensor, func: Any, args: Any, kwargs: Any) -> Any:
        call = LayerCall(name, self.layers[name], axis)
        if source := self.node(inputs):
            self.consume(source, inputs)
            source.call.consumers.append(name)
            if source.call.axis != axis and not source.flat:
                source.call.obstacles.append(f"{name} reads it along another axis")
        self.listen("input", call, inputs)
        output = func(*args, **kwargs)
        if self.keep:
            call.inputs, call.preactivation = inputs.detach().clone(), output.detach().clone()
        self.calls.append(call)
        self.listen("output", call, output)
        return self._tag(output, Node(call))

    def _elementwise(
        self, name: str, tracked: list[tuple[Node, Tensor]], others: list[Tensor], func: Any, args: Any, kwargs: Any
    ) -> Any:
        node, tensor = tracked[0]
        varying = sum(found.func is not uniform_value for found, _ in tracked)
        linear = name in _ARITHMETIC and (varying <= 1 or name in ("add", "sub"))
        template = tuple(self.node(arg) or arg for arg in args), {k: self.node(v) or v for k, v in kwargs.items()}
        output = func(*args, **kwargs)
        if not isinstance(output, Tensor) or output.shape != tensor.shape:  # max and min also reduce
            self.consume(node, tensor, f"it feeds `{name}`")
            return output
        node.call.per_neuron += others
        nonlinear = not linear or any(found.nonlinear for found, _ in tracked)
        return self._tag(output, replace(node, func=func, args=template[0], keywords=template[1], nonlinear=nonlinear))

    def _carried(
        self, name: str, node: Node, tensor: Tensor, others: list[Tensor], func: Any, args: Any, kwargs: Any
    ) -> Any:
        """Follow a call that may keep each neuron apart, but is not elementwise."""
        call, output = node.call, func(*args, **kwargs)
        if not isinstance(output, Tensor) or not output.ndim:
            self.consume(node, tensor, f"it feeds `{name}`")
            return output
        if node.moves and call.activation is None and not node.nonlinear:  # each entry must stay in its place
            call.direct, call.lost_at = False, f"`{name}`"
            call.obstacles.append(f"it feeds `{name}`")
            return self._tag(output, Node(call, moves=node.moves, shape=node.shape)) if name in _NORMS else output
        if call.axis == -1:
            kept = output.shape[-1] == tensor.shape[-1] and (name != "batch_norm" or tensor.ndim == 2)
            if kept and name in _RESHAPES - {"mean", "amax"}:
                return self._tag(output, node)
        else:
            kept = output.shape[:2] == tensor.shape[:2]
        flat = call.axis == 1 and output.shape == (len(tensor), tensor[0].numel())
        if name == "mean" and output.shape[-1] == 1 and call.axis == -1:  # a hand-written norm, whose square is no σ
            call.obstacles.append("it is normalised across its neurons")
            return output
        mixes = name in _NORMS - {"batch_norm"} or (node.flat and name == "batch_norm")
        self.consume(node, tensor, None if (kept or flat) and not mixes else f"it feeds `{name}`")
        call.per_neuron += others
        call.direct &= call.activation is not None
        follows = kept or (flat and call.activation is not None)
        if not follows and name not in _LINEAR:
            call.lost_at = f"`{name}`"
        return self._tag(output, Node(call, flat=flat or node.flat)) if follows else output
