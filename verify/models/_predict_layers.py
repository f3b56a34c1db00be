"""Predict where the neurons of each hidden layer of any model condense, from a snapshot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import sympy as sp
import torch
from torch import Tensor, nn

from condensation.analysis.data import DataLike, Dataset, Target, read_data
from condensation.analysis.geometry import length
from condensation.analysis.orientations import LOSSES, OPTIMIZERS, Prediction, Problem, predict
from condensation.core import (
    EPS,
    Array,
    CondensationError,
    DataError,
    Result,
    Seed,
    Summary,
    TheoryError,
    check_choice,
    counted,
    generator,
    warned,
)
from condensation.verify.models._inspect import skipped_notes
from condensation.verify.models.tracing._batches import Batches, Forward, joined_targets, tensors_in
from condensation.verify.models.tracing._forward_trace import LayerCall
from condensation.verify.models.tracing._preserve import copy_of, unwrap
from condensation.verify.models.tracing._traced_model import STAGE_DRIFT, Layer, Selection, TracedModel, as_nodes

_RANK_ONE = 0.99
_SNAPSHOT = "This is a snapshot: each layer's inputs and signal change as the others train, so predict again later."


@dataclass(frozen=True, eq=False, repr=False)
class LayerPredictions(Result, Mapping[str, Prediction]):
    """A ``Prediction`` for each hidden layer, by the name of its Linear module."""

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


class Snapshots:
    """A float64 copy of a model with its data and loss, which can be trained and predicted again."""

    def __init__(
        self, model: nn.Module, data: DataLike, optimizer: str, loss: str, target: Target, forward: Forward | None
    ) -> None:
        check_choice("optimizer", optimizer, OPTIMIZERS)
        check_choice("loss", loss, LOSSES)
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in unwrap(model).modules()):
            raise TheoryError(
                "Batch norm in training mode rescales small neurons to size 1, which the theory does not cover. "
                "Remove it, or call `model.eval()` if you train with it frozen."
            )
        self.optimizer, self.loss, self.model = optimizer, loss, copy_of(model).double().eval()
        # A model that is frozen as a whole is taken as one to be trained as a whole.
        self.trained = [p for p in self.model.parameters() if p.requires_grad] or list(self.model.parameters())
        self.model.requires_grad_()
        if isinstance(data, str | Dataset) or hasattr(data, "columns") or hasattr(data, "__fspath__"):
            table = read_data(data, target=target, labels=loss == "cross_entropy")
            data, target = (table.x, table.y), None
        self.batches = list(Batches(self.model, data, target, forward))
        self.traced = TracedModel(self.model, self.batches[0])
        first, calls = self.traced.run(self.batches[0], lambda *_: None, keep=True)
        # Anything after the last layer changes the signal, except a log-softmax under the cross-entropy.
        ends = [z for call in calls[-1:] if (z := call.preactivation) is not None]
        ends += [z.log_softmax(dim=-1) for z in ends if loss == "cross_entropy"]
        self.ends_plainly = any(torch.equal(z.flatten(), _rows(first).flatten()) for z in ends)
        with torch.no_grad():
            output = self.output()
        y = joined_targets(self.batches)
        if (
            loss == "cross_entropy"
            and y.size == len(output)
            and y.dtype.kind in "iu"
            and 0 <= y.min() <= y.max() < output.shape[1]
        ):
            y = np.eye(output.shape[1])[y.ravel()]  # a sample need not show every class
        y = y.reshape(-1, output.shape[1]) if y.size == output.numel() else y
        self.y = output.new_tensor(read_data((np.zeros(len(y)), y), labels=loss == "cross_entropy").y)
        if self.y.shape != output.shape:
            raise DataError(
                f"The model gives shape {tuple(output.shape)}, but the targets {tuple(self.y.shape)}. Match them."
            )

    def output(self) -> Tensor:
        return torch.cat([_rows(batch.run(self.model)) for batch in self.batches])

    def residual(self, output: Tensor) -> Tensor:
        """Return minus the loss gradient at the output, for each sample."""
        return (self.y - (output.softmax(dim=1) if self.loss == "cross_entropy" else output)).detach()

    def is_small(self, output: Tensor, calls: list[LayerCall]) -> bool:
        """Tell whether the leading terms hold, and the output varies too little to change the residuals."""
        f, r = (part - part.mean(dim=0) for part in (output.detach(), self.residual(output)))
        # An output that is a part α of what the layers are fitting has ‖f‖²/(f·r) = α, and has changed F by as much.
        calm = float(f.square().sum()) <= STAGE_DRIFT * max(
            float((f * r).sum()), 0.2 * float(f.norm() * self.residual(output).norm())
        )
        return calm and all(self.traced.layers[call.name].taylor_error(call) <= STAGE_DRIFT for call in calls)

    def predict(self, selection: Selection, rng: np.random.Generator, *, trained: bool = False) -> LayerPredictions:
        chosen, skipped = self.traced.select(selection)
        skipped |= {name: reason for name, layer in chosen.items() if (reason := _uncovered(layer))}
        moving = set(map(id, self.trained))
        frozen = (name for name, layer in chosen.items() if moving.isdisjoint(map(id, layer.call.module.parameters())))
        skipped |= dict.fromkeys(frozen, "it is frozen")
        inputs, signals, residual, small = self._signals([name for name in chosen if name not in skipped])
        predictions, shares, notes = {}, {}, []
        for name in inputs:
            try:
                problem, shares[name] = self._problem(chosen[name], inputs[name], signals[name], residual)
                found = predict(problem, rng)
                predictions[name] = replace(found, activation=chosen[name].activation, loss=self.loss)
            except CondensationError as error:
                skipped[name] = str(error)
                shares.pop(name, None)
            if shares.get(name, 1) < _RANK_ONE:
                notes.append(warned(f"Layer {name!r}: only {shares[name]:.0%} of the signal from above has rank one."))
        if not predictions:
            raise TheoryError(" ".join(["No layer can be predicted.", *skipped_notes(skipped)]))
        if not self.ends_plainly and self.optimizer == "gd":
            notes.append("The output is not the last layer's own, so no fit of the mean is taken off the residuals.")
        if not small and not trained:
            notes.append(
                warned("The weights are too large for the leading-order theory. Start smaller: `init_small_`.")
            )
        return LayerPredictions(predictions, shares, small, skipped, (*notes, _SNAPSHOT))

    def _signals(self, names: list[str]) -> tuple[dict[str, Array], dict[str, Array], Array, bool]:
        """Return each layer's inputs and minus the loss gradient at its neurons, the residuals, and ``is_small``."""
        signals: dict[str, list[Tensor]] = {name: [] for name in names}

        def listen(event: str, call: LayerCall, tensor: Tensor) -> None:
            if call.name in signals and event == (
                "neurons" if self.traced.layers[call.name].call.activation else "output"
            ):
                rows, k = signals[call.name], len(signals[call.name])
                rows.append(as_nodes(torch.zeros_like(tensor), call))
                tensor.register_hook(lambda grad: rows.__setitem__(k, as_nodes(grad, call).clone()))  # type: ignore[no-untyped-call]

        runs = [self.traced.run(batch, listen, keep=True, grad=True) for batch in self.batches]
        calls = [call for _, found in runs for call in found]
        with torch.enable_grad():
            output = torch.cat([_rows(result) for result, _ in runs])
        if not output.isfinite().all():
            raise DataError("The model's output is not finite. Check its weights and the scale of the data.")
        residual, last = self.residual(output), list(self.traced.layers.values())[-2:]
        constant = last[-1].call.module.bias is not None or bool(last[0].term and last[0].term.value)
        output.backward(
            residual - residual.mean(dim=0) if constant and self.ends_plainly and self.optimizer == "gd" else residual
        )  # type: ignore[no-untyped-call]
        self.model.zero_grad()
        inputs = {
            n: torch.cat([as_nodes(u.inputs, u) for u in calls if u.name == n and u.inputs is not None]) for n in names
        }
        return (
            {name: x.cpu().numpy() for name, x in inputs.items()},
            {name: torch.cat(rows).cpu().numpy() for name, rows in signals.items()},
            residual.cpu().numpy(),
            self.is_small(output, calls),
        )

    def _problem(self, layer: Layer, x: Array, signal: Array, residual: Array) -> tuple[Problem, float]:
        """Under the output layer this is the two-layer problem. Deeper, r is the signal's main singular vector."""
        term, call, share = layer.term, layer.call, 1.0
        assert term is not None
        above = self.traced.layers[call.consumers[0]] if len(call.consumers) == 1 and not call.obstacles else None
        if above and above.is_last and self.ends_plainly and len(residual) == len(x) and not call.per_neuron:
            r, output_bias = residual, above.call.module.bias is not None
        else:
            left, sizes, _ = np.linalg.svd(signal, full_matrices=False)
            r, share = left[:, :1] * sizes[0], float((sizes[0] / (length(sizes) or 1)) ** 2) if sizes[0] else 1.0
            term, output_bias = replace(term, value=sp.S.Zero), False
        names = tuple(f"x{k}" for k in range(x.shape[1])), tuple(f"signal{k}" for k in range(r.shape[1]))
        kind = Dataset if layer is next(iter(self.traced.layers.values())) else _Hidden
        data, bias = kind(x, r, *names, EPS), call.module.bias is not None
        return Problem(term, data, bias, output_bias, layer.width, optimizer=self.optimizer), share


def _rows(output: object) -> Tensor:
    tensor = next(iter(tensors_in(output)), None)
    if tensor is None:
        raise DataError("The model returns no tensor. Pass `forward` to pick its output.")
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)


def _uncovered(layer: Layer) -> str | None:
    if layer.call.axis != -1:
        return "only Linear layers are predicted"
    if layer.is_last:
        return "it is the output layer"
    if layer.call.activation and layer.call.activation.moves:
        return "its output is rearranged before its activation"
    if layer.call.branches:
        return "its output is read through several functions, so it has no one activation"
    if layer.n_calls > 1:
        return "it runs more than once"
    if not layer.call.direct and layer.call.activation:
        return "a norm or a sum stands before its activation, so small weights do not make its argument small"
    return "its activation has no one formula" if layer.term is None else None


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
        return Snapshots(model, data, optimizer, loss, target, forward).predict(layers, generator(rng))
