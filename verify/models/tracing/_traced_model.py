"""A user's model with its layers known, which can be run so as to read them."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from condensation.core import FLOAT16_NOISE, DataError, Doubt, host_random_state, interrupt_held, random_state_kept
from condensation.verify.models.tracing._calling import Batch
from condensation.verify.models.tracing._graph import Value, tensors_in
from condensation.verify.models.tracing._layers import Layer, Site, Tap, Trace
from condensation.verify.models.tracing._padding import Padding
from condensation.verify.models.tracing._preserve import device_of, undisturbed, unwrap
from condensation.verify.models.tracing._watch import Listener, Reader, Recorder, ShowScripts

NOT_REACHED = "the data never reaches it"
_MOST_TRACES = 32  # that are kept, each for one shape of batch
_MOST_TRIES = 4  # a model may fill a cache in its first pass, and so take another path in its second


@dataclass(frozen=True, eq=False)
class Reading:
    """A tensor of one layer as a pass goes by. It may be changed in place later, so copy what is to be kept."""

    name: str
    site: Site
    tensor: Tensor
    tap: Tap
    padding: Mapping[Value, Tensor]

    def rows(self) -> Tensor:
        """Return a row for each sample and position that is no padding, and a column for each neuron or input."""
        return self.tap.columns(self.tensor.detach(), self.padding.get(self.tap.value))


class TracedModel:
    """The batches are run until every weight was seen, since some may reach only some experts."""

    def __init__(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        self.model = unwrap(model)
        self.modules = {name.replace("._orig_mod", ""): module for name, module in self.model.named_modules()}
        self.layers: dict[str, Layer] = {}  # each as the first batch that reaches it shows it
        self.traces: dict[str, Trace] = {}  # of that batch
        self.skipped: dict[str, str] = {}
        self.tables: dict[str, Tensor] = {}  # the skipped matrices that are used, such as embeddings
        self.notes: list[str] = []
        self._cache: dict[object, Trace] = {}
        self._has_scripts = any(isinstance(module, torch.jit.ScriptModule) for module in self.modules.values())
        self._draws = False
        self._discover(batches)

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    def run(
        self,
        batch: Batch,
        wanted: Iterable[tuple[str, Site]],
        listen: Callable[[Reading], object],
        *,
        grad: bool = False,
    ) -> Any:
        """Hand ``listen`` each wanted tensor that the batch reaches, and return the model's output."""
        wanted = list(wanted)
        trace = self._cached(batch, grad)
        n_read = 0
        for _ in range(_MOST_TRIES):
            trace = trace or self._record(batch, grad)
            reader = Reader(trace.graph.signature, self._listeners(trace, batch, wanted, listen, n_read))
            output = self._pass(batch.fresh(self.model), reader, grad)
            reader.finish()
            if reader.strayed_at is None:
                return output
            n_read = max(n_read, reader.strayed_at)
            trace = None
        raise DataError(
            "The model takes another path each time that it runs on the same batch. Turn off its random choices "
            "in evaluation mode, or draw them from torch's own generator."
        )

    def rows(self, batches: Iterable[Batch], name: str, site: Site) -> Tensor:
        """Return a copy of a layer's values, as ``Reading.rows`` has them. It has no rows if no batch reaches it."""
        return self.rows_of_each(batches, [(name, site)])[0]

    def rows_of_each(self, batches: Iterable[Batch], wanted: Sequence[tuple[str, Site]]) -> list[Tensor]:
        """Return the ``rows`` at several places, from one pass over the batches."""
        parts: dict[tuple[str, Site], list[Tensor]] = {place: [] for place in wanted}
        for batch in batches:
            self.run(batch, wanted, lambda seen: parts[seen.name, seen.site].append(seen.rows().clone()))
        return [torch.cat(found) if found else torch.empty(0, 0, device=self.device) for found in parts.values()]

    def output(self, batch: Batch) -> Any:
        """Run the model unwatched."""
        return self._pass(batch.fresh(self.model), contextlib.nullcontext(), grad=False)

    @property
    def returned(self) -> list[Value]:
        return next(iter(self.traces.values())).graph.outputs

    def predictions(self) -> list[Value]:
        """Pass over returned inputs, a loss, and features from which another returned tensor is computed."""
        computed = [value for value in self.returned if value.layers and value.ndim] or self.returned[:1]
        return [
            value
            for value in computed
            if not any(other.is_downstream_of(value) and other.layers != value.layers for other in computed)
        ]

    def output_padding(self, batch: Batch) -> list[Tensor | None]:
        """Return the padding of each tensor that the model returns, or nothing if the batch has none."""
        if not batch.padding:
            return []
        trace = self._trace_of(batch)
        padding = self._padding(trace, batch)
        return [padding.get(value) for value in trace.graph.outputs]

    def _pass(self, batch: Batch, watcher: contextlib.AbstractContextManager[Any], grad: bool) -> Any:
        modules = list(self.modules.values())
        with interrupt_held(), undisturbed(modules, self.device, grad=grad or batch.differentiates, draws=self._draws):
            if not self._has_scripts:
                with watcher:
                    return batch.call(self.model)
            with torch.jit.optimized_execution(False), watcher, ShowScripts():  # type: ignore[attr-defined,no-untyped-call]
                return batch.call(self.model)

    def _trace_of(self, batch: Batch) -> Trace:
        trace = self._cached(batch, grad=False)
        if trace is not None:
            reader = Reader(trace.graph.signature, {})
            self._pass(batch.fresh(self.model), reader, grad=False)
            reader.finish()
            if reader.strayed_at is None:
                return trace
        return self._record(batch, grad=False)

    def _cached(self, batch: Batch, grad: bool) -> Trace | None:
        return self._cache.get((batch.shapes, grad))

    def _record(self, batch: Batch, grad: bool) -> Trace:
        fresh = batch.fresh(self.model)
        recorder = Recorder(self.modules, fresh.inputs)
        trace = Trace(recorder.finish(self._pass(fresh, recorder, grad)))
        if not self._has_scripts and any(_vanishes(layer) for layer in trace.layers.values()):
            self._has_scripts = True  # a scripted function is no module, and shows only in this way
            self._cache.clear()
            return self._record(batch, grad)
        self._cache.pop((batch.shapes, grad), None)
        if trace.fits_other_batches:
            self._cache[batch.shapes, grad] = trace
        if len(self._cache) > _MOST_TRACES:
            del self._cache[next(iter(self._cache))]
        return trace

    def _listeners(
        self,
        trace: Trace,
        batch: Batch,
        wanted: list[tuple[str, Site]],
        listen: Callable[[Reading], object],
        n_read: int,
    ) -> dict[int, list[Listener]]:
        padding = self._padding(trace, batch)

        def hand_over(name: str, site: Site, tap: Tap, inputs: list[Tensor], results: list[Tensor]) -> None:
            listen(Reading(name, site, tap.pick(inputs, results), tap, padding))

        listeners = defaultdict(list)
        for name, site in wanted:
            layer = trace.find(name)
            if layer is None:
                continue
            known = self.layers.get(name, layer)
            if site == "neurons" and (layer.doubt or layer.width != known.width):
                raise DataError(f"Layer {name!r} is used in another way in a later batch. Leave it out of `layers`.")
            for tap in layer.taps(site):
                if tap.op.call >= n_read:
                    listeners[tap.op.call].append(functools.partial(hand_over, name, site, tap))
        return dict(listeners)  # type: ignore[arg-type]

    def _padding(self, trace: Trace, batch: Batch) -> Mapping[Value, Tensor]:
        padding = Padding(trace.graph, batch.padding)
        if padding.lost_at:
            note = f"Padding cannot be followed through `{padding.lost_at}`, so after it every position counts."
            if note not in self.notes:
                self.notes.append(Doubt(note))
        return padding.of

    def _note_unused_inputs(self, batch: Batch, trace: Trace) -> None:
        """A model that takes any keyword swallows a misspelt one."""
        values = {id(tensor): value for tensor, value in zip(batch.inputs, trace.graph.inputs, strict=True)}
        for name in batch.unnamed:
            is_used = any(values[id(tensor)].users for tensor in tensors_in(batch.keywords[name]))
            note = f"The model names no input {name!r}, and makes no use of it. Check its name."
            if not is_used and note not in self.notes:
                self.notes.append(Doubt(note))

    def _check_weights(self, batch: Batch, layers: list[Layer]) -> None:
        """Where a layer is spelt in an unusual way, see that the weights that were read give its values."""
        for layer in layers:
            use, linear = layer.use, layer.linear
            is_usual = use.op.name == "linear" and linear.output is use.output
            if is_usual or use.is_convolution or use.layout.groups > 1 or linear.source or layer.outputs is not None:
                continue
            rows = layer.neuron_weights()
            x, z = (
                one.cpu().double()
                for one in self.rows_of_each([batch], [(layer.name, "input"), (layer.name, "preactivation")])
            )
            if rows is None or len(x) != len(z) or not z.isfinite().all():
                continue
            # Rows may be rearranged on the way, so each neuron's values are compared in the order of their size.
            x = torch.cat([x, x.new_ones(len(x), int(layer.has_bias))], dim=1)
            expected, sizes = x @ torch.from_numpy(rows).T, x.abs() @ torch.from_numpy(rows).abs().T
            if (expected.sort(dim=0).values - z.sort(dim=0).values).norm() > FLOAT16_NOISE * sizes.norm():
                layer.weights_doubt = "the weights that were read do not give its values"

    def _discover(self, batches: Iterable[Batch]) -> None:
        unseen = _matrices(self.modules)
        other_uses: dict[Tensor, str] = {}
        with random_state_kept(self.device):
            for batch in batches:
                before = host_random_state()
                trace = self._trace_of(batch)
                self._draws = self._draws or host_random_state() != before
                self._check_weights(batch, [layer for name, layer in trace.layers.items() if name not in self.layers])
                for name in trace.layers:
                    self.layers.setdefault(name, trace.layers[name])
                    self.traces.setdefault(name, trace)
                self.skipped |= trace.skipped
                self._note_unused_inputs(batch, trace)
                for use in trace.names:
                    for leaf in use.weight.stored:
                        unseen.pop(leaf.owners[0].tensor, None)
                for leaf in trace.graph.stored:
                    if leaf.users and not any(op in trace.uses for op in leaf.users):
                        other_uses[leaf.owners[0].tensor] = leaf.users[0].name
                has_stacks = any(name.endswith("]") for name in self.layers)
                if not has_stacks and all(tensor in other_uses for tensor in unseen):
                    break
        for tensor, name in unseen.items():
            if tensor not in other_uses:
                self.skipped.setdefault(name, NOT_REACHED)
            elif sum(size > 1 for size in tensor.shape) > 1:  # and not just a number for each neuron
                self.tables[name] = tensor
                self.skipped.setdefault(
                    name, f"it goes into `{other_uses[tensor]}`, which is no layer that can be read"
                )


def _vanishes(layer: Layer) -> bool:
    """Tell whether a hidden layer's values go where no watched call takes them."""
    ends = (value for value in layer.calls[0].flow.carried if not value.users and not value.live)
    return not layer.is_last and not layer.use.output.live and any(ends)


def _matrices(modules: Mapping[str, nn.Module]) -> dict[Tensor, str]:
    """Name each parameter that might be a layer's weight."""
    return {
        parameter: path if attribute == "weight" else f"{path}.{attribute}".removeprefix(".")
        for path, module in modules.items()
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1
    }
