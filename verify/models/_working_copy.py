"""A float64 copy of a user's model, with its data and its loss."""

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.data import DataLike, Dataset, Target, read_data
from condensation.analysis.run import (
    LOSSES,
    OPTIMIZERS,
    STAGE_TOLERANCE,
    least_mean,
    residual_drift,
    signal_size,
    stage_is_over,
)
from condensation.core import Array, DataError, TheoryError, check_choice
from condensation.verify.models.tracing._batches import Batches, joined_targets
from condensation.verify.models.tracing._calling import Forward
from condensation.verify.models.tracing._graph import tensors_in
from condensation.verify.models.tracing._layers import Site
from condensation.verify.models.tracing._preserve import copy_of, unwrap
from condensation.verify.models.tracing._selection import select
from condensation.verify.models.tracing._traced_model import Reading, TracedModel


class WorkingCopy:
    """It can be trained and examined again and again, and the user's model is never touched."""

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
        self.optimizer = optimizer
        self.loss = loss
        self.model = copy_of(model).double().eval()
        # A model that is frozen as a whole is taken as one to be trained as a whole.
        self.trained = [p for p in self.model.parameters() if p.requires_grad] or list(self.model.parameters())
        self.model.requires_grad_()
        if isinstance(data, str | Dataset) or hasattr(data, "columns") or hasattr(data, "__fspath__"):
            table = read_data(data, target=target, labels=loss == "cross_entropy")
            data, target = (table.x, table.y), None
        self.batches = list(Batches(self.model, data, target, forward))
        self.traced = TracedModel(self.model, self.batches)
        if self.batches[0].differentiates:
            raise TheoryError("The model returns derivatives, which the theory does not cover. Pass its network alone.")
        if not self.traced.layers:
            select(self.traced, None)  # says why there is none
        layers = list(self.traced.layers.values())
        self.last_layer = next((layer for layer in layers if layer.is_last), layers[-1])
        self.ends_plainly = self._ends_plainly()
        self.y = self._targets()

    @property
    def has_constant(self) -> bool:
        """Whether the output has a constant part that can move while the neurons are still small."""
        term = list(self.traced.layers.values())[-2:][0].neurons.term
        return self.last_layer.has_bias or bool(term and term.value)

    def neuron_weights(self, name: str) -> Array:
        rows = self.traced.layers[name].neuron_weights()
        assert rows is not None  # only sums of convolutions have none, and they are not predicted
        return rows

    def output(self) -> Tensor:
        return torch.cat([output_rows(batch.fresh(self.model).call(self.model)) for batch in self.batches])

    def mean_loss(self) -> Tensor:
        """Return the cross-entropy, or half the squared error summed over the outputs, as a mean over the rows."""
        output = self.output()
        losses = -self.y * output.log_softmax(dim=1) if self.loss == "cross_entropy" else (output - self.y).square() / 2
        return losses.sum() / len(output)

    def residual(self, output: Tensor) -> Tensor:
        """Return minus the loss gradient at the output, for each sample."""
        return (self.y - (output.softmax(dim=1) if self.loss == "cross_entropy" else output)).detach()

    def clear_means(self) -> Array:
        """Return each output's mean residual at the output 0, or 0 where that is too small for Adam to follow."""
        residual = self.residual(torch.zeros_like(self.y)).cpu().numpy()
        mean = residual.mean(axis=0)
        return np.where(np.abs(mean) > STAGE_TOLERANCE * residual.std(axis=0), mean, 0.0)

    def is_past_stage(self) -> bool:
        """Apply the rule for the end of the initial stage to the present weights."""
        outputs, last_inputs, errors = [], [], [0.0]

        def listen(reading: Reading) -> None:
            rows = reading.tap.columns(reading.tensor)
            if reading.site == "input":
                last_inputs.append(rows.clone())
            else:
                errors.append(self.traced.layers[reading.name].taylor_error(rows))

        wanted: list[tuple[str, Site]] = [(name, "preactivation") for name in self.traced.layers]
        for batch in self.batches:
            outputs.append(output_rows(self.traced.run(batch, [*wanted, (self.last_layer.name, "input")], listen)))
        output = torch.cat(outputs).cpu().numpy().T
        features = torch.cat(last_inputs).cpu().numpy().T
        if features.shape[1] != output.shape[1]:  # positions were pooled after the last layer
            features = output
        residual = self.residual(torch.zeros_like(self.y)).cpu().numpy()
        unfitted_mean: float | None = np.inf
        if self.optimizer == "adam":
            unfitted_mean = least_mean(self.clear_means())
        elif self.has_constant:
            residual = residual - residual.mean(axis=0)
            unfitted_mean = None
        signal = signal_size(np.vstack([features, features - features.mean(axis=1, keepdims=True)]), residual)
        return bool(stage_is_over(max(errors), residual_drift(output, signal, unfitted_mean)))

    def _ends_plainly(self) -> bool:
        """Tell whether the output is the last layer's own. A log-softmax under the cross-entropy changes nothing."""
        seen: list[Tensor] = []
        wanted: list[tuple[str, Site]] = [(self.last_layer.name, "preactivation")]
        output = self.traced.run(self.batches[0], wanted, lambda reading: seen.append(reading.tensor.clone()))
        ends = seen[-1:]
        if not ends:
            return False
        if self.loss == "cross_entropy":
            ends.append(ends[0].log_softmax(dim=-1))
        return any(torch.equal(end.flatten(), output_rows(output).flatten()) for end in ends)

    def _targets(self) -> Tensor:
        with torch.no_grad():
            output = self.output()
        classifies = self.loss == "cross_entropy"
        y = joined_targets(self.batches)
        are_labels = classifies and y.size == len(output) and y.dtype.kind in "iu"
        if are_labels and 0 <= y.min() <= y.max() < output.shape[1]:
            y = np.eye(output.shape[1])[y.ravel()]  # a sample need not show every class
        if y.size == output.numel():
            y = y.reshape(-1, output.shape[1])
        targets = output.new_tensor(read_data((np.zeros(len(y)), y), labels=classifies).y)
        if targets.shape != output.shape:
            raise DataError(
                f"The model gives shape {tuple(output.shape)}, but the targets {tuple(targets.shape)}. Match them."
            )
        return targets


def output_rows(output: object) -> Tensor:
    """Return a model's first output tensor, with a row for each sample and position."""
    tensors = tensors_in(output)
    if not tensors:
        raise DataError("The model returns no tensor. Pass `forward` to pick its output.")
    tensor = next((tensor for tensor in tensors if tensor.ndim), tensors[0])  # a loss may come before it
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)
