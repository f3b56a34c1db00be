"""Predict where the neurons of each hidden layer of any model condense, from a snapshot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.data import DataLike, Dataset, Target
from condensation.analysis.geometry import length
from condensation.analysis.orientations import Prediction, predict
from condensation.analysis.run import Setup
from condensation.core import (
    EPS,
    Array,
    CondensationError,
    DataError,
    Result,
    Seed,
    Summary,
    TheoryError,
    counted,
    generator,
    warned,
)
from condensation.multiplicity import activation_of, leading_term
from condensation.verify.models._working_copy import WorkingCopy, output_rows
from condensation.verify.models.tracing._calling import Forward
from condensation.verify.models.tracing._layers import Layer, Site
from condensation.verify.models.tracing._selection import Selection, select, skipped_notes
from condensation.verify.models.tracing._traced_model import Reading

_RANK_ONE = 0.99
_NO_GRADIENT = "it runs without gradients. If it is inside a checkpoint, give that `use_reentrant=False`"
_SNAPSHOT = "This is a snapshot: each layer's inputs and signal change as the others train, so predict again later."


@dataclass(frozen=True, eq=False, repr=False)
class LayerPredictions(Result, Mapping[str, Prediction]):
    """A ``Prediction`` for each hidden layer, by its name."""

    layers: dict[str, Prediction]
    signal_shares: dict[str, float]  # of the signal from above, the part that the prediction used
    small: bool  # the weights are small enough for the theory
    skipped: dict[str, str]
    notes: tuple[str, ...]

    def __getitem__(self, name: str) -> Prediction:
        return self.layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def _summary(self) -> Summary:
        found = self.layers.values()
        table = {"layer": list(self), "activation": [p.activation for p in found], "lines": [p.n_lines for p in found]}
        rest = {"found by": [p.status for p in found], "signal share": list(self.signal_shares.values())}
        title = f"Predictions for {counted(len(self), 'layer')}"
        return Summary(title, {}, table | rest, (*skipped_notes(self.skipped), *self.notes))


class _Hidden(Dataset):
    """A deeper layer's inputs, which are tiny by design and cannot be standardised."""

    def _doubts(self) -> list[str]:
        return []


def snapshot(
    copy: WorkingCopy, selection: Selection, rng: np.random.Generator
) -> tuple[LayerPredictions, dict[str, Setup]]:
    """Predict at the present weights. Also return the two-layer setup that stands for each layer."""
    chosen, skipped = select(copy.traced, selection)
    moving = set(map(id, copy.trained))
    for name, layer in chosen.items():
        if moving.isdisjoint(map(id, layer.parameters)):
            skipped[name] = "it is frozen"
        elif reason := _uncovered(layer):
            skipped[name] = reason
    inputs, signals, residual = _signals(copy, [name for name in chosen if name not in skipped])
    predictions, setups, shares, notes = {}, {}, {}, []
    skipped |= {name: _NO_GRADIENT for name in chosen if name not in skipped and name not in inputs}
    for name in inputs:
        try:
            setup, share = _stand_in(copy, chosen[name], inputs[name], signals[name], residual)
            found = predict(setup, rng)
        except CondensationError as error:
            skipped[name] = str(error)
            continue
        predictions[name] = replace(found, activation=chosen[name].activation, loss=copy.loss)
        setups[name] = setup
        shares[name] = share
        if share < _RANK_ONE:
            notes.append(warned(f"Layer {name!r}: only {share:.0%} of the signal from above has rank one."))
    if not predictions:
        raise TheoryError(" ".join(["No layer can be predicted.", *skipped_notes(skipped)]))
    if not copy.ends_plainly and copy.optimizer == "gd":
        notes.append("The output is not the last layer's own, so no fit of the mean is taken off the residuals.")
    small = not copy.is_past_stage()
    if not small:
        notes.append(warned("The weights are too large for the leading-order theory. Start smaller: `init_small_`."))
    return LayerPredictions(predictions, shares, small, skipped, (*notes, _SNAPSHOT)), setups


def _signals(copy: WorkingCopy, names: list[str]) -> tuple[dict[str, Array], dict[str, Array], Array]:
    """Return each layer's inputs, minus the loss gradient at its neurons, and the residuals at the output."""
    inputs: dict[str, list[Tensor]] = {name: [] for name in names}
    signals: dict[str, list[Tensor]] = {name: [] for name in names}

    def listen(reading: Reading) -> None:
        columns = reading.tap.columns
        if reading.site == "input":
            inputs[reading.name].append(columns(reading.tensor.detach()).clone())
        elif reading.tensor.requires_grad:
            rows = columns(torch.zeros_like(reading.tensor)).clone()
            signals[reading.name].append(rows)

            def keep_gradient(gradient: Tensor) -> None:
                rows.copy_(columns(gradient))

            reading.tensor.register_hook(keep_gradient)  # type: ignore[no-untyped-call]

    sites: tuple[Site, ...] = ("input", "activation")
    wanted = [(name, site) for name in names for site in sites]
    with torch.enable_grad():
        output = torch.cat([output_rows(copy.traced.run(batch, wanted, listen, grad=True)) for batch in copy.batches])
    if not output.isfinite().all():
        raise DataError("The model's output is not finite. Check its weights and the scale of the data.")
    residual = copy.residual(output)
    reached = [name for name in names if signals[name]]
    if reached:
        fits_mean = copy.has_constant and copy.ends_plainly and copy.optimizer == "gd"
        torch.autograd.backward(output, residual - residual.mean(dim=0) if fits_mean else residual)
        copy.model.zero_grad()
    return (
        {name: torch.cat(inputs[name]).cpu().numpy() for name in reached},
        {name: torch.cat(signals[name]).cpu().numpy() for name in reached},
        residual.cpu().numpy(),
    )


def _stand_in(copy: WorkingCopy, layer: Layer, x: Array, signal: Array, residual: Array) -> tuple[Setup, float]:
    """Return a two-layer setup whose neurons move as this layer's do, and the part of the signal that it keeps.

    Just under the output layer it is the model's own. Deeper, its targets are the signal's main singular vector.
    """
    term = layer.neurons.term
    assert term is not None
    if copy.ends_plainly and len(residual) == len(x) and layer.feeds_only(copy.last_layer):
        targets, share = residual, 1.0
        output_bias = copy.last_layer.has_bias
    else:
        vectors, sizes, _ = np.linalg.svd(signal, full_matrices=False)
        targets = vectors[:, :1] * sizes[0]
        share = float((sizes[0] / length(sizes)) ** 2) if sizes[0] else 1.0
        output_bias = False
        if term.value:  # whatever σ(0) does is in the signal already
            act = activation_of(term)
            term = leading_term(replace(act, expression=act.expression - term.value))
    input_names = tuple(f"x{k}" for k in range(x.shape[1]))
    target_names = tuple(f"signal{k}" for k in range(targets.shape[1]))
    kind = Dataset if layer is next(iter(copy.traced.layers.values())) else _Hidden
    setup = Setup(
        term=term,
        data=kind(x, targets, input_names, target_names, EPS),
        bias=layer.has_bias,
        output_bias=output_bias,
        optimizer=copy.optimizer,
        width=layer.use.width,
    )
    return setup, share


def _uncovered(layer: Layer) -> str | None:
    neurons = layer.neurons
    if layer.use.is_convolution or layer.use.layout.groups > 1:
        return "only Linear layers are predicted"
    if layer.is_last:
        return "it is the output layer"
    if layer.doubt:
        return layer.doubt
    if neurons.flow.roles:
        return "it is part of attention"
    if layer.calls[0].linear.source is not None:
        return "it is one of several branches that are added up"
    if neurons.bypassed:
        return "its output is read through several functions, so it has no one activation"
    if len(layer.calls) > 1:
        return "it runs more than once"
    if not neurons.is_direct:
        return "a norm, a sum or a rearrangement stands before its activation"
    return "its activation has no one formula" if neurons.term is None else None


def predict_layers(
    model: nn.Module,
    data: DataLike,
    *,
    optimizer: str = "gd",
    loss: str = "mse",
    layers: Selection = None,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> LayerPredictions:
    """Predict each hidden layer's lines, with its inputs as x and minus the loss gradient at its neurons as r.

    It is a snapshot at the present weights, which must be small; a warning says if they are not.

    >>> from condensation.verify import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 1)))
    >>> {name: found.n_lines for name, found in predict_layers(model, "sample:fig5").items()}
    {'0': 1, '2': 1}
    """
    with torch.inference_mode(False):
        return snapshot(WorkingCopy(model, data, optimizer, loss, target, forward), layers, generator(rng))[0]
