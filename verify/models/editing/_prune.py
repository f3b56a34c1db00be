"""Theorem 3.1, layer by layer: a smaller copy of a model."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.geometry import length
from condensation.analysis.orientations import check_angle, measure_orientations
from condensation.analysis.rank import (
    DEFAULT_EPS,
    MOST_WIDTH,
    GramAccumulator,
    Spectrum,
    accumulated,
    compress,
    count_above,
    decides,
    gram_factor,
    squared_norm,
    warn_of_rank,
)
from condensation.core import (
    Array,
    CondensationWarning,
    DataError,
    Indices,
    Result,
    SettingError,
    Summary,
    check_choice,
    check_positive,
    warned,
)
from condensation.verify.models._inspect import skipped_notes
from condensation.verify.models.editing._prune_error import layer_error, model_error, received
from condensation.verify.models.editing._surgery import cut, obstacle, readout
from condensation.verify.models.tracing._batches import Batch, Batches, Forward
from condensation.verify.models.tracing._forward_trace import LayerCall
from condensation.verify.models.tracing._preserve import copy_of, undisturbed, unwrap
from condensation.verify.models.tracing._traced_model import (
    Layer,
    Selection,
    TracedModel,
    as_nodes,
    neuron_weights,
    weight_of,
)

_CHEAP_FACTOR_WIDTH = 512  # up to here a QR factor costs little, and gives the refit more digits
_SEARCH_STEPS = 12


@dataclass(frozen=True, eq=False, repr=False)
class LayerCut(Result):
    """What one layer lost. Errors are mean squared norms of the change in the next layer's pre-activations."""

    width: int  # before
    kept: Indices
    error: float
    bound: float  # Theorem 3.1's, in its sharp form, with the new weights' rounding; NaN for a merge
    paper_bound: float


@dataclass(frozen=True, eq=False, repr=False)
class Pruning(Result):
    """A smaller model, and what it cost on the data."""

    error: float  # the mean squared norm of the change in the output
    relative_error: float  # over that of the output itself
    eps: float
    layers: dict[str, LayerCut]
    removed: dict[str, int]  # neurons
    skipped: dict[str, str]  # layers left whole, each with its reason
    parameters_before: int
    parameters_after: int
    notes: tuple[str, ...]
    _model: nn.Module

    @property
    def model(self) -> nn.Module:
        """The smaller copy."""
        return self._model

    def _summary(self) -> Summary:
        facts = {"error": self.error, "relative error": self.relative_error, "ε": self.eps}
        cuts = self.layers.values()
        table = {"layer": list(self.layers), "neurons": [f"{c.width} → {len(c.kept)}" for c in cuts]}
        errors = {"error": [c.error for c in cuts], "bound": [c.bound for c in cuts]}
        title = f"Pruned from {self.parameters_before:,} to {self.parameters_after:,} parameters"
        return Summary(title, facts, table | errors, (*skipped_notes(self.skipped, "Left whole"), *self.notes))


def prune(
    model: nn.Module,
    data: DataLike,
    *,
    eps: float = DEFAULT_EPS,
    max_error: float | None = None,
    method: str = "rank",
    layers: Selection = None,
    angle: float = 5.0,
    target: Target = None,
    forward: Forward | None = None,
) -> Pruning:
    """Return a copy in which each layer keeps as many neurons as its ε-rank (Yang et al., Theorem 3.1).

    The next layer is refitted by least squares. ``max_error`` searches for a large ε whose ``error`` stays
    within it. ``method="merge"`` keeps one neuron for each condensed direction instead (Zhou et al., Fig. 1).
    A layer that cannot be cut safely is left whole, and named. The other arguments are ``inspect_model``'s.

    >>> model = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1))
    >>> _ = nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    >>> prune(model, torch.linspace(-1, 1, 50)).model[0]
    Linear(in_features=1, out_features=1, bias=True)
    """
    check_positive("eps", eps, or_zero=True)
    check_positive("max_error", max_error, optional=True, or_zero=True)
    check_choice("method", method, ("rank", "merge"))
    check_angle(angle)
    if max_error is not None and (method == "merge" or eps != DEFAULT_EPS):
        raise SettingError("`max_error` chooses ε for method 'rank'. Leave out `eps` and `method`.")
    batches = Batches(unwrap(model), data, target, forward)
    job = _Job(TracedModel(model, batches.first()), batches, layers, angle if method == "merge" else None)
    if max_error is None:
        return job.run(eps)
    best, low, high = job.run(0.0, cutting=False), -20.0, 4.0  # of log₁₀ ε
    with warnings.catch_warnings():  # the measured error decides here, not the rank
        warnings.simplefilter("ignore", CondensationWarning)
        for _ in range(_SEARCH_STEPS):
            found = job.run(10 ** (middle := (low + high) / 2))
            low, high = (middle, high) if found.error <= max_error else (low, middle)
            best = found if found.error <= max_error and found.parameters_after < best.parameters_after else best
    return best


class _Job:
    def __init__(self, traced: TracedModel, batches: Batches, selection: Selection, angle: float | None) -> None:
        self.original, self.batches, self.angle = traced, batches, angle
        self.example = batches.first()
        chosen, self.skipped = traced.select(selection)
        self.skipped |= {name: reason for name, layer in chosen.items() if (reason := obstacle(traced, layer))}
        self.names = [name for name in chosen if name not in self.skipped]

    def run(self, eps: float, *, cutting: bool = True) -> Pruning:
        """Cut the layers in the order in which they run, each on the outputs of those already cut."""
        traced, cuts, notes = TracedModel(copy_of(self.original.model), self.example), {}, [*self.batches.notes]
        if traced.layers.keys() != self.original.layers.keys():
            raise SettingError(
                "A copy of the model still calls the original's layers. Let `forward` call the model that it is "
                "given, and replace lambdas over `self` by methods."
            )
        for name in self.names if cutting else ():
            layer = traced.layers[name]
            spectrum = self._spectrum(traced, layer, eps)
            report, coefficients = self._choose(traced, layer, spectrum, eps)
            if self.angle is None:
                notes += warn_of_rank(spectrum, eps, f"Layer {name!r}: ")
            if len(report.kept) < layer.width and not self._cut_holds(traced, layer, report.kept, coefficients):
                self.names.remove(name)
                self.skipped[name] = "the model's code relies on its width"
                return self.run(eps)
            traced, cuts[name] = TracedModel(traced.model, self.example), report
        if sum(len(report.kept) < report.width for report in cuts.values()) > 1:
            self._refit_output(traced, traced.layers[list(cuts)[-1]].call.consumers[0])
        error, size = model_error(self.original, traced, self.batches)
        if not self.names:
            notes.append(warned("No layer can be cut safely, so the copy is as large as the model."))
        before, after = (sum(p.numel() for p in part.model.parameters()) for part in (self.original, traced))
        removed = {name: report.width - len(report.kept) for name, report in cuts.items()}
        relative = error / size if size else math.nan
        return Pruning(error, relative, eps, cuts, removed, dict(self.skipped), before, after, (*notes,), traced.model)

    def _choose(self, traced: TracedModel, layer: Layer, spectrum: Spectrum, eps: float) -> tuple[LayerCut, Array]:
        """Return the cut, and the next layer's coefficients as its number type will hold them."""
        consumer = traced.modules[layer.call.consumers[0]]
        beta, bound, paper = readout(consumer, layer.width), math.nan, math.nan
        if self.angle is None:
            found = compress(spectrum, beta, rank=(rank := max(1, count_above(spectrum, eps))))
            kept, exact, bound = found.kept, found.coefficients, found.bound
            paper = max(found.paper_bound, float((beta**2).sum() * (rank + 1) * (layer.width - rank) ** 2 * eps))
        else:
            kept, exact = _merged(neuron_weights(layer.call.module), spectrum, beta, self.angle)
        stored, rounding = np.zeros_like(beta), np.zeros_like(beta)
        stored[kept] = torch.tensor(exact).to(weight_of(consumer).dtype).double().numpy()
        rounding[kept] = stored[kept] - exact
        error, factor = layer_error(traced, layer, self.batches, spectrum, stored - beta)
        slack = math.sqrt(squared_norm(spectrum, rounding))
        bound, paper = (factor * (math.sqrt(figure) + slack) ** 2 for figure in (bound, paper))
        return LayerCut(layer.width, kept, error, bound, paper), stored[kept]

    def _cut_holds(self, traced: TracedModel, layer: Layer, kept: Indices, coefficients: Array) -> bool:
        """Cut, and test that the neurons that stay reach the next layer as they did, and that training still runs."""
        before, trains = received(traced, layer, self.example, layer.width)[:, kept], _trains(traced, self.example)
        cut(traced, layer, kept, coefficients)
        try:
            after = received(traced, layer, self.example, len(kept))
        except DataError:
            return False
        rounding = max(1e-4, 8 * torch.finfo(before.dtype).eps) * before.abs().max()
        same = after.shape == before.shape and bool((after - before).abs().max() <= rounding)
        return same and (not trains or _trains(traced, self.example))

    def _spectrum(self, traced: TracedModel, layer: Layer, eps: float) -> Spectrum:
        def read(*, precise: bool) -> Spectrum:
            gram = GramAccumulator(precise=precise)
            for batch in self.batches:
                gram.add(received(traced, layer, batch, layer.width))
            return gram.spectrum()

        if layer.width > _CHEAP_FACTOR_WIDTH:
            quick = read(precise=False)
            if decides(quick, eps):
                return quick
        return read(precise=True)

    def _refit_output(self, traced: TracedModel, name: str) -> None:
        """Let a Linear output layer take back what it can of the errors that earlier layers passed on."""
        layer, gram = traced.layers[name], GramAccumulator(precise=False)
        seen: dict[str, Tensor] = {}
        weight = weight_of(layer.call.module)
        if not layer.is_last or layer.call.axis != -1 or sum(weight.shape) > MOST_WIDTH:
            return

        def listen(event: str, call: LayerCall, tensor: Tensor) -> None:
            if call.name == name:
                seen[event] = as_nodes(tensor.detach(), call, batch.mask).to(torch.float64, copy=True)

        for batch in self.batches:
            self.original.run(batch, listen)
            wanted = seen["output"]
            traced.run(batch, listen)
            gram.add(torch.cat([seen["input"], wanted - seen["output"]], dim=1))
        matrix, width = accumulated(gram), weight.shape[1]
        change = np.linalg.lstsq(matrix[:width, :width], matrix[:width, width:], rcond=1e-9)[0]
        weight.data += torch.tensor(change.T).to(weight)


def _trains(traced: TracedModel, batch: Batch) -> bool:
    """Try the branches that run only in training, such as an auxiliary head. Batch norms stay in evaluation mode."""
    with undisturbed(traced.everything, traced.device):
        owners = [
            module for module in traced.everything if module._modules and "parametriz" not in type(module).__module__
        ]
        try:
            for module in owners:
                module.training = True
            batch.run(traced.model)
        except DataError:
            return False
        finally:
            for module in owners:
                module.training = False
    return True


def _merged(w: Array, spectrum: Spectrum, beta: Array, angle: float) -> tuple[Indices, Array]:
    """Let the neuron of median length stand for each direction. Equal neurons get the sum of their output weights."""
    found = measure_orientations(w, angle=angle)
    kept = found.unassigned.tolist()
    for k, line in enumerate(found.lines):
        for side in (1, -1):
            members = np.flatnonzero((found.labels == k) & (side * w @ line > 0))
            kept += members[np.argsort(length(w[members]))][len(members) // 2 :][:1].tolist()
    index, factor = np.sort(kept), gram_factor(spectrum)
    lost = factor @ beta - factor[:, index] @ beta[index]
    return index, beta[index] + np.linalg.lstsq(factor[:, index], lost, rcond=1e-6)[0]
