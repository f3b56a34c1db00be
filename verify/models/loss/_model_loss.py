"""A user's own loss, from data to fit, class labels, or the residual of an equation."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from condensation.analysis.data import IGNORED_LABEL, DataLike, Target
from condensation.analysis.run import LOSSES
from condensation.core import DataError, SettingError, check_choice, in_float64
from condensation.verify.models.tracing import Batch, Batches, Forward, device_of, tensors_in, undisturbed, unwrap

Residual: TypeAlias = Callable[[nn.Module], Any]


class UserLoss:
    """The loss at the model's present weights, in evaluation mode, on at most ``most`` samples.

    Every call starts from the same random state, so a residual that draws its own points gets the same ones.
    """

    def __init__(
        self,
        model: nn.Module,
        data: DataLike,
        residual: Residual | None,
        loss: str,
        target: Target,
        forward: Forward | None,
        most: float = math.inf,
    ) -> None:
        check_choice("loss", loss, LOSSES)
        if residual is not None and not callable(residual):
            raise SettingError(f"`residual` must be a function of the model, not {type(residual).__name__}.")
        if residual is not None and loss != "mse":
            raise SettingError("The loss of a `residual` is its mean square. Leave out `loss`.")
        self.model = unwrap(model)
        self.residual = residual
        self.classifies = loss == "cross_entropy"
        self.batches = list(Batches(model, data, target, forward, most))
        if residual is None and any(batch.target is None for batch in self.batches):
            raise DataError("The loss needs targets. Give `data` as a tuple (X, y), or give a `residual` function.")

    def quietly(self, *, grad: bool = True) -> contextlib.AbstractContextManager[None]:
        """Within this, running the model leaves no trace on its buffers, its gradients or the random state."""
        needs_graph = grad or self.residual is not None or self.batches[0].differentiates
        return undisturbed(list(self.model.modules()), device_of(self.model), grad=needs_graph)

    def settle_batch_norms(self) -> None:
        """Give each batch norm that is in training mode the data's statistics, so that both modes compute the same."""
        norms = [part for part in self.model.modules() if part.training and getattr(part, "track_running_stats", False)]
        if not norms:
            return
        with self.quietly(grad=False):
            for norm in norms:
                norm.reset_running_stats()  # type: ignore[operator]
                vars(norm).update(training=True, momentum=None)  # a plain mean over the batches
            for batch in self.batches:
                batch.fresh(self.model).call(self.model)
            statistics = {one: one.clone() for norm in norms for one in norm.buffers() if one.is_floating_point()}
        for buffer, value in statistics.items():
            buffer.data.copy_(value)

    def __call__(self) -> float:
        with self.quietly(grad=False):
            return float(self.tensor().detach())

    def tensor(self) -> Tensor:
        if self.classifies:
            return nn.functional.cross_entropy(*self.outputs_and_targets())
        return self.errors().square().sum()

    def errors(self) -> Tensor:
        """Return a vector whose squares sum to the loss."""
        terms = self._residuals() if self.residual else [torch.sub(*self.outputs_and_targets())]
        return torch.cat([in_float64(term.flatten()) / math.sqrt(term.numel()) for term in terms])

    def outputs_and_targets(self) -> tuple[Tensor, Tensor]:
        """Return both as (rows, K). Labels become rows of probabilities."""
        outputs, targets = zip(*map(self._of_batch, self.batches), strict=True)
        return torch.cat(outputs), torch.cat(targets)

    def _residuals(self) -> list[Tensor]:
        assert self.residual is not None
        returned = self.residual(self.model)
        terms = [term for term in tensors_in(returned) if term.numel()]
        if not terms:
            raise SettingError(f"`residual` must return a tensor, or several, not {type(returned).__name__}.")
        if all(term.numel() == 1 for term in terms):
            raise SettingError(
                "`residual` returned only single numbers, as a loss would be. Return the error at each point, before "
                "it is squared and averaged."
            )
        return [torch.view_as_real(term) * math.sqrt(2) if term.is_complex() else term for term in terms]

    def _of_batch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        returned = tensors_in(batch.fresh(self.model).call(self.model))
        output = next((tensor for tensor in returned if tensor.ndim and tensor.is_floating_point()), None)
        if output is None:
            raise DataError("The model returns no tensor of outputs. Pass `forward` to pick them.")
        if not isinstance(batch.target, Tensor):
            raise DataError("The targets must be numbers. Number the classes from 0, as the model was trained on them.")
        output = in_float64(output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1))
        target = batch.target.to(output.device)
        if self.classifies and output.shape[1] == 1:
            raise DataError("Cross-entropy needs an output for each class, but the model has one. Use loss 'mse'.")
        if target.numel() == output.numel():
            return output, target.reshape(output.shape).double()
        if self.classifies and target.numel() == len(output):
            return _with_probabilities(output, target.flatten())
        hint = "" if self.classifies else " For class labels, pass `loss='cross_entropy'`."
        raise DataError(
            f"The model gives {len(output)} rows of {output.shape[1]} outputs, but the targets have shape "
            f"{tuple(target.shape)}.{hint}"
        )


def _with_probabilities(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    counted, n_classes = labels != IGNORED_LABEL, logits.shape[1]
    labels = labels[counted]
    if ((labels != labels.long()) | (labels < 0) | (labels >= n_classes)).any():
        raise DataError(
            f"The model has {n_classes} classes, so labels must be whole numbers from 0 to {n_classes - 1}."
        )
    return logits[counted], nn.functional.one_hot(labels.long(), n_classes).double()
