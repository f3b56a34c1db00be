"""A float64 copy of a user's model, with its data and its loss."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.data import IGNORED_LABEL, DataLike, Dataset, Target, read_data
from condensation.analysis.run import LOSSES, OPTIMIZERS, TORCH_OPTIMIZERS
from condensation.core import (
    Array,
    DataError,
    Doubt,
    Indices,
    TheoryError,
    check_choice,
    check_count,
    counted,
    doubts_among,
    in_float64,
    precision_of,
)
from condensation.verify.models.loss import find_output
from condensation.verify.models.tracing import (
    Batches,
    Forward,
    Site,
    TracedModel,
    Value,
    copy_of,
    device_of,
    joined_targets,
    select,
    tensors_in,
    unwrap,
)


class WorkingCopy:
    """It can be trained and examined again and again, and the user's model is never touched."""

    def __init__(
        self,
        model: nn.Module,
        data: DataLike,
        *,
        optimizer: str,
        loss: str,
        target: Target,
        forward: Forward | None,
        batch_size: int | None,
        drop_last: bool,
    ) -> None:
        check_choice("optimizer", optimizer, (*OPTIMIZERS, *TORCH_OPTIMIZERS))
        check_choice("loss", loss, LOSSES)
        check_count("batch_size", batch_size, optional=True)
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in unwrap(model).modules()):
            raise TheoryError(
                "Batch norm in training mode rescales small neurons to size 1, which the theory does not cover. "
                "Remove it, or call `model.eval()` if you train with it frozen."
            )
        self.optimizer = "adam" if optimizer in ("adam", "adamw") else "gd"
        self.is_adamw = optimizer == "adamw"
        self.loss = loss
        self.batch_size = batch_size
        self.drop_last = bool(drop_last)
        self.notes: list[str] = []
        if any(isinstance(m, nn.modules.dropout._DropoutNd) and m.training and m.p for m in unwrap(model).modules()):
            self.notes.append("Dropout is turned off here. In training it adds noise, which can shift the lines.")
        exact_on = in_float64(torch.zeros(0, device=device_of(model))).device
        self.model = copy_of(model).eval()
        self.model = (self.model if exact_on == device_of(model) else self.model.to(exact_on)).double()
        # A model that is frozen as a whole is taken as one to be trained as a whole.
        self.trained = [p for p in self.model.parameters() if p.requires_grad] or list(self.model.parameters())
        self.model.requires_grad_()
        if isinstance(data, str | Dataset) or hasattr(data, "columns") or hasattr(data, "__fspath__"):
            table = read_data(data, target=target, labels=loss == "cross_entropy")
            data, target = (table.x, table.y), None
        batches = Batches(self.model, data, target, forward)
        self.batches = list(batches)
        self.traced = TracedModel(self.model, self.batches)
        self.notes += doubts_among([*batches.notes, *self.traced.notes])
        if self.batches[0].differentiates:
            raise TheoryError("The model returns derivatives, which the theory does not cover. Pass its network alone.")
        if not self.traced.layers:
            select(self.traced, None)  # says why there is none
        given = joined_targets(self.batches)
        self.n_samples = len(given)
        self.precision = precision_of(given)  # the relative rounding of the targets
        self._output = find_output(self.traced, given.shape, classifies=loss == "cross_entropy")
        self.last_layer = self._output.layer
        if self._output.doubt:
            self.notes.append(Doubt(self._output.doubt))
        self.y, self.counts = self._targets(given)  # (rows, K), and which rows the loss counts
        self.ends_plainly = self._ends_plainly()

    def is_trained(self, value: Value | None) -> list[bool]:
        """Tell for each parameter that a weight or a bias is made of whether it is trained."""
        moving = set(map(id, self.trained))
        owners = [leaf.owners[0] for leaf in value.stored] if value is not None else []
        return [id(owner.tensor) in moving for owner in owners if owner.is_parameter]

    @property
    def has_output_bias(self) -> bool:
        return any(self.is_trained(self.last_layer.calls[0].linear.bias))

    @property
    def has_constant(self) -> bool:
        """Whether the last layer's output has a constant part that can move while the neurons are still small."""
        readers = (layer for layer in self.traced.layers.values() if self.last_layer.use in layer.neurons.flow.readers)
        has_offset = any(layer.neurons.term and layer.neurons.term.value for layer in readers)
        return self.has_output_bias or (has_offset and any(self.is_trained(self.last_layer.use.weight)))

    @property
    def fits_mean(self) -> bool:
        return self.has_constant and self.optimizer == "gd"

    def neuron_weights(self, name: str) -> Array:
        rows = self.traced.layers[name].neuron_weights()
        assert rows is not None  # only sums of convolutions have none, and they are not predicted
        return rows

    def rows(self, outputs: Iterable[object]) -> Tensor:
        """Join what the model returned for each batch into one matrix, with a row for each sample and position."""
        tensors = [tensors_in(output)[self._output.index] for output in outputs]
        if self._output.has_classes_first:
            tensors = [tensor.movedim(1, -1) for tensor in tensors]
        return torch.cat([tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1) for tensor in tensors])

    def output(self) -> Tensor:
        return self.rows(batch.fresh(self.model).call(self.model) for batch in self.batches)

    def mean_loss(self, output: Tensor, samples: Indices | None = None) -> Tensor:
        """Return the cross-entropy, or half the squared error summed over the outputs, as a mean over the rows.

        With ``samples`` the value is the same, but its gradient is that of the mean over those alone.
        """
        losses = -self.y * output.log_softmax(dim=1) if self.loss == "cross_entropy" else (output - self.y).square() / 2
        whole = losses[self.counts].sum() / self.counts.sum()
        if samples is None:
            return whole
        counts = self.counts.reshape(self.n_samples, -1)[samples]
        part = (losses.sum(dim=1).reshape(self.n_samples, -1)[samples] * counts).sum() / counts.sum().clamp(min=1)
        return whole.detach() + (part - part.detach())

    def residual(self, output: Tensor) -> Tensor:
        """Return minus the loss gradient at the output, for each row."""
        residual = self.y - (output.softmax(dim=1) if self.loss == "cross_entropy" else output)
        return residual.detach() * self.counts[:, None]

    def _ends_plainly(self) -> bool:
        """Tell whether the output is the last layer's own. A log-softmax under the cross-entropy changes nothing."""
        seen: list[Tensor] = []
        wanted: list[tuple[str, Site]] = [(self.last_layer.name, "preactivation")]
        output = self.traced.run(self.batches[0], wanted, lambda reading: seen.append(reading.tensor.clone()))
        if len(seen) != 1 or self.last_layer.use.is_convolution:
            return False
        ends = [seen[0], seen[0].log_softmax(dim=-1)] if self.loss == "cross_entropy" else seen
        # An output of exactly 0 would pass for plain behind any factor.
        return bool(seen[0].any()) and any(torch.equal(end.flatten(), self.rows([output]).flatten()) for end in ends)

    def _targets(self, y: Array) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            output = self.output()
        classifies = self.loss == "cross_entropy"
        counts = np.ones(len(output), dtype=bool)
        if classifies and y.size == len(output) and y.dtype.kind == "f" and np.array_equal(y, np.nan_to_num(y).round()):
            y = y.astype(int)
        if classifies and y.size == len(output) and y.dtype.kind in "iu":
            counts = y.ravel() != IGNORED_LABEL
            y = y.ravel()[counts]
            if not counts.any():
                raise DataError(f"Every label is {IGNORED_LABEL}, which the loss ignores. Give some rows a class.")
            if not counts.all():
                self.notes.append(f"{counted(int(np.sum(~counts)), 'row')} with the label {IGNORED_LABEL} left out.")
            if 0 <= y.min() <= y.max() < output.shape[1]:
                y = np.eye(output.shape[1])[y]  # a sample need not show every class
        elif y.size == output.numel():
            y = (np.moveaxis(y, 1, -1) if self._output.has_classes_first else y).reshape(-1, output.shape[1])
        known = read_data((np.zeros(len(y)), y), labels=classifies).y
        if known.shape != (counts.sum(), output.shape[1]):
            raise DataError(f"The model gives shape {tuple(output.shape)}, but the targets {known.shape}. Match them.")
        targets = np.zeros(output.shape)
        targets[counts] = known
        return output.new_tensor(targets), torch.tensor(counts, device=output.device)
