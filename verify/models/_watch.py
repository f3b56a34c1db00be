"""Follow each layer's output through the torch calls of a forward pass.

Calls are watched, and no hook is set. So it does not matter whether an activation is a module, is shared or
works in place, nor in what order modules are declared, and nothing is left behind.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from condensation.multiplicity._functions import canonical
from condensation.verify.models._batches import tensors_in

_WEIGHTED = {"linear": (0, 1), "conv1d": (0, 1), "conv2d": (0, 1), "conv3d": (0, 1), "addmm": (1, 2)}
_SAME = {"clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16", "detach"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "mean", "amax"}
_NORMS = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "multiply", "div", "divide", "truediv", "true_divide", "neg", "negative"}
_OTHERS = {"gt", "ge", "lt", "le", "where", "masked_fill", "rdiv", "rpow", "clamp_min", "clamp_max", "and", "or"}


@dataclass(eq=False)
class Use:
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


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor that is an elementwise function of a layer's output; with no ``func``, its argument itself."""

    use: Use
    func: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    bent: bool = False  # the function is not linear
    flat: bool = False  # a convolution's channels and positions were flattened together


Listener = Callable[[str, Use, Tensor], None]


class Watcher(TorchFunctionMode):
    """Tell ``listen`` of each layer's "input" and "output", and of its "neurons" after the activation."""

    def __init__(self, layers: dict[str, nn.Module], listen: Listener, *, keep: bool = False) -> None:
        super().__init__()
        self.layers, self.listen, self.keep = layers, listen, keep
        self.names = {id(module.weight): name for name, module in reversed(layers.items())}
        self.uses: list[Use] = []
        self.nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}

    def node(self, value: Any) -> Node | None:
        entry = self.nodes.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def finish(self, output: Any) -> None:
        for tensor in tensors_in(output):
            if node := self.node(tensor):
                self.consume(node, tensor, "it is part of the model's output")

    def consume(self, node: Node, tensor: Tensor, obstacle: str | None = None) -> None:
        if obstacle:
            node.use.obstacles.append(obstacle)
        if node.bent and node.use.activation is None:
            node.use.activation = node
            self.listen("neurons", node.use, tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_").removeprefix("special_")
        if name in _WEIGHTED and len(args) > _WEIGHTED[name][1] and (layer := self._layer(args[_WEIGHTED[name][1]])):
            return self._layer_call(
                layer, -1 if "conv" not in name else 1, args[_WEIGHTED[name][0]], func, args, kwargs
            )
        tensors = tensors_in(args) + (tensors_in(kwargs) if kwargs else [])
        tracked = [(node, tensor) for tensor in tensors if (node := self.node(tensor))]
        if not tracked or name in ("get", "size", "dim", "len", "numel") or name.endswith("_like"):
            return func(*args, **kwargs)
        (node, tensor), alone = tracked[0], len({id(node.use) for node, _ in tracked}) == 1
        others = [t for t in tensors if not self.node(t) and t.numel() > 1]
        constant = alone and all(t.numel() == tensor.shape[node.use.axis] and t.shape != tensor.shape for t in others)
        if name in _SAME or "dropout" in name:
            return self._tag(func(*args, **kwargs), node)
        if constant and (name in _ARITHMETIC or name in _OTHERS or canonical(name)) and name != "linear":
            return self._elementwise(name, tracked, others, func, args, kwargs)
        if alone and (name in _NORMS or name in _RESHAPES or "pool" in name):
            return self._carried(name, node, tensor, others, func, args, kwargs)
        for found, value in tracked:
            self.consume(found, value, "it joins a skip connection" if name == "add" else f"it feeds `{name}`")
        output, latest = func(*args, **kwargs), max(tracked, key=lambda pair: self.uses.index(pair[0].use))
        if name == "add" and latest[0].use.activation is None and output.shape == latest[1].shape:
            latest[0].use.direct = False  # as in a ResNet, the activation may follow the sum
            return self._tag(output, Node(latest[0].use))
        self.nodes.pop(id(output), None)
        return output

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
        use = Use(name, self.layers[name], axis)
        if source := self.node(inputs):
            self.consume(source, inputs)
            source.use.consumers.append(name)
            if source.use.axis != axis and not source.flat:
                source.use.obstacles.append(f"{name} reads it along another axis")
        self.listen("input", use, inputs)
        output = func(*args, **kwargs)
        if self.keep:
            use.inputs, use.preactivation = inputs.detach().clone(), output.detach().clone()
        self.uses.append(use)
        self.listen("output", use, output)
        return self._tag(output, Node(use))

    def _elementwise(
        self, name: str, tracked: list[tuple[Node, Tensor]], others: list[Tensor], func: Any, args: Any, kwargs: Any
    ) -> Any:
        node, tensor = tracked[0]
        linear = name in _ARITHMETIC and (len(tracked) == 1 or name in ("add", "sub"))
        template = tuple(self.node(arg) or arg for arg in args), {k: self.node(v) or v for k, v in kwargs.items()}
        output = func(*args, **kwargs)
        if not isinstance(output, Tensor) or output.shape != tensor.shape:  # max and min also reduce
            self.consume(node, tensor, f"it feeds `{name}`")
            return output
        node.use.per_neuron += others
        return self._tag(
            output, Node(node.use, func, *template, not linear or any(n.bent for n, _ in tracked), node.flat)
        )

    def _carried(
        self, name: str, node: Node, tensor: Tensor, others: list[Tensor], func: Any, args: Any, kwargs: Any
    ) -> Any:
        """Follow a call that may keep each neuron apart, but is not elementwise."""
        use, output = node.use, func(*args, **kwargs)
        if not isinstance(output, Tensor) or not output.ndim:
            self.consume(node, tensor, f"it feeds `{name}`")
            return output
        if use.axis == -1:
            kept = output.shape[-1] == tensor.shape[-1] and (name != "batch_norm" or tensor.ndim == 2)
            if kept and name in _RESHAPES - {"mean", "amax"}:
                return self._tag(output, node)
        else:
            kept = output.shape[:2] == tensor.shape[:2]
        flat = use.axis == 1 and output.shape == (len(tensor), tensor[0].numel())
        if name == "mean" and output.shape[-1] == 1 and use.axis == -1:  # a hand-written norm, whose square is no σ
            use.obstacles.append("it is normalised across its neurons")
            return output
        mixes = name in _NORMS - {"batch_norm"} or (node.flat and name == "batch_norm")
        self.consume(node, tensor, None if (kept or flat) and not mixes else f"it feeds `{name}`")
        use.per_neuron += others
        use.direct &= use.activation is not None
        follows = kept or (flat and use.activation is not None)
        return self._tag(output, Node(use, flat=flat or node.flat)) if follows else output
