"""Find a model's layers and their activations, and read their neurons on data."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import sympy as sp
import torch
from torch import Tensor, nn

from condensation.analysis.rank import MOST_WIDTH
from condensation.analysis.run import leading_term_error
from condensation.core import ActivationError, Array, SettingError
from condensation.multiplicity import Activation, LeadingTerm, X, activation_of, cancelled, leading_term, with_slope
from condensation.multiplicity.tracing import call_expression, constant_of
from condensation.verify.models.tracing._batches import Batch, unpadded
from condensation.verify.models.tracing._forward_trace import LayerCall, Listener, Node, Watcher, uniform_value
from condensation.verify.models.tracing._preserve import host_random_state, random_state_kept, undisturbed, unwrap

Selection: TypeAlias = str | nn.Module | Sequence[str | nn.Module] | None

_KINDS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def is_transposed(module: nn.Module) -> bool:
    """Tell the linear layer of GPT-2, whose weight has a column for each neuron."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def weight_of(module: nn.Module) -> Tensor:
    """Return the weight with a row for each neuron."""
    if "parametrizations" in module._modules and module.training:  # reading a spectral norm would advance it
        with undisturbed(list(module.modules()), next(module.parameters()).device):
            return weight_of(module)
    weight = module.weight
    assert isinstance(weight, Tensor)
    return weight.T if is_transposed(module) else weight


def neuron_weights(module: nn.Module) -> Array:
    """Return each neuron's input weights, then its bias."""
    parts = [
        part.numpy(force=True) if part.dtype != torch.bfloat16 else part.float().numpy(force=True)
        for part in (weight_of(module), module.bias)
        if isinstance(part, Tensor)
    ]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer as the first forward pass showed it."""

    call: LayerCall
    n_calls: int
    is_last: bool

    @property
    def width(self) -> int:
        return len(weight_of(self.call.module))

    @property
    def neuron_event(self) -> str:
        """The event at which a listener is handed this layer's neurons."""
        return "neurons" if self.call.activation else "output"

    @functools.cached_property
    def activation(self) -> str:
        node = self.call.activation
        if node is None:
            return "unknown" if self.call.lost_at else "none"
        simple = not any(isinstance(arg, Node) and arg.func for arg in node.args) and node.func is not None
        name = getattr(node.func, "__name__", "").strip("_")
        formula = None if self.term is None else str(activation_of(self.term).expression)
        return name if formula is None or (simple and name not in ("mul", "pow")) else formula

    @functools.cached_property
    def term(self) -> LeadingTerm | None:
        """The activation's leading term, if it has one formula for all neurons."""
        if self.call.activation is None and self.call.lost_at:
            return None
        try:
            expression = cancelled(_expression(self.call.activation)) if self.call.activation else X
            return leading_term(Activation(str(expression), expression))
        except (ActivationError, TypeError, ValueError):
            return None

    def taylor_error(self, call: LayerCall) -> float:
        """Return how far the activation is from its leading term in this call, for the neuron where it is farthest."""
        if self.term is None or call.preactivation is None or not self.call.direct:
            return 0.0
        with torch.inference_mode(False):
            z = as_nodes(call.preactivation.detach(), call).T.to("cpu", torch.float64, copy=True)
            slopes = with_slope(activation_of(self.term), z)[1]
        return float(leading_term_error(self.term, z.numpy(), slopes.numpy()).max(initial=0))


def _expression(value: Any) -> sp.Basic:
    if not isinstance(value, Node):
        return constant_of(value)
    if value.func in (None, uniform_value):
        return constant_of(value.args[0]) if value.func else X
    assert value.func is not None
    keywords = {key: _expression(item) for key, item in value.keywords.items()}
    return call_expression(value.func, [*map(_expression, value.args)], keywords)


class TracedModel:
    """A model whose layers are known, in the order in which they run."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.model = unwrap(model)
        named = {name.replace("._orig_mod", ""): module for name, module in self.model.named_modules()}
        self.everything = list(self.model.modules())
        self.modules = {name: m for name, m in named.items() if isinstance(m, _KINDS) or is_transposed(m)}
        if any(p.is_complex() for p in self.model.parameters()):
            raise SettingError("The model has complex weights, which the theory does not cover. Use a real model.")
        if any(isinstance(p, nn.UninitializedParameter) for p in self.model.parameters()):
            raise SettingError("The model has lazy layers without weights. Run it once first.")
        self.device = next(self.model.parameters(), torch.zeros(0)).device
        self.parametrised = any("parametrizations" in module._modules for module in self.modules.values())
        with random_state_kept(None):
            self.draws, before = False, host_random_state()
            calls = self.run(batch, lambda *_: None)[1]
            self.draws = host_random_state() != before
        names = [call.name for call in calls]
        self.layers = {n: Layer(calls[names.index(n)], names.count(n), n == names[-1]) for n in dict.fromkeys(names)}
        self.skipped = {name: "it was not called as a layer" for name in self.modules if name not in self.layers}
        for name, module in named.items():
            if name not in self.modules and any(p.ndim > 1 for p in module.parameters(recurse=False)):
                self.skipped[name] = f"{type(module).__name__} is no Linear or Conv layer"

    def run(
        self, batch: Batch, listen: Listener, *, keep: bool = False, grad: bool = False
    ) -> tuple[Any, list[LayerCall]]:
        with undisturbed(self.everything, self.device, grad=grad, draws=self.draws):
            if self.parametrised:
                with nn.utils.parametrize.cached():
                    return self._watched(batch, listen, keep)
            return self._watched(batch, listen, keep)

    def _watched(self, batch: Batch, listen: Listener, keep: bool) -> tuple[Any, list[LayerCall]]:
        with Watcher(self.modules, listen, keep=keep) as watcher:
            output = batch.run(self.model)
        watcher.finish(output)
        return output, watcher.calls

    def select(self, selection: Selection) -> tuple[dict[str, Layer], dict[str, str]]:
        """Return the layers to work on, and the reason for each that is skipped. Names may hold ``*``."""
        wanted = set(self.layers) | set(self.skipped)
        if selection is not None:
            items = [selection] if isinstance(selection, str) or not isinstance(selection, Sequence) else selection
            wanted = {name for item in items for name in self._matches(item, wanted)}
        skipped = {name: reason for name, reason in self.skipped.items() if name in wanted}
        for name, layer in self.layers.items():
            if name in wanted and layer.width > MOST_WIDTH:
                skipped[name] = f"its {layer.width:,} neurons pass the limit of {MOST_WIDTH:,}"
            elif selection is None and layer.is_last and layer.call.activation is None:
                skipped[name] = "it is the output layer"
        chosen = {name: layer for name, layer in self.layers.items() if name in wanted and name not in skipped}
        if not chosen:
            reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(skipped.items())[:5]) or "none was found"
            raise SettingError(
                f"There is no layer to analyse ({reasons}). Use a model with hidden Linear or Conv layers, not "
                "TorchScript, or name an output layer in `layers`."
            )
        return chosen, skipped

    def _matches(self, item: object, names: set[str]) -> list[str]:
        inside = set(item.modules()) if isinstance(item, nn.Module) else set()
        found = [name for name, module in self.modules.items() if module in inside]
        if isinstance(item, str):
            pattern = item if item in names else item.removeprefix("_orig_mod.").removeprefix("module.")
            found = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found:
            raise SettingError(f"No layer matches {item!r}. Choose `layers` from {list(self.layers)[:30]}.")
        return found

    def read(
        self,
        batches: Iterable[Batch],
        names: Iterable[str],
        add: Callable[[str, Tensor], object],
        *,
        keep: bool = False,
    ) -> tuple[Any, list[LayerCall]]:
        """Hand ``add`` the (nodes, neurons) values of these layers. Return the last batch's output and calls."""
        events = {name: self.layers[name].neuron_event for name in names}
        last: tuple[Any, list[LayerCall]] = None, []
        for batch in batches:

            def listen(event: str, call: LayerCall, tensor: Tensor, mask: Any = batch.mask) -> None:
                if events.get(call.name) == event:
                    add(call.name, as_nodes(tensor.detach(), call, mask))

            del last  # a language model's output is large
            last = self.run(batch, listen, keep=keep)
        return last


def as_nodes(tensor: Tensor, call: LayerCall, mask: Any = None) -> Tensor:
    """Give each sample and each position a row, and leave out padding."""
    axis = -1 if call.axis == -1 else 1 - weight_of(call.module).ndim
    return unpadded(tensor if axis == -1 else tensor.movedim(axis, -1), mask)
