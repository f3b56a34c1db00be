"""A ``Loss`` in torch. It is torch's own function, or the user's, and shares no code with the theory's."""

import warnings

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.run import DataLoss, Loss, NamedLoss
from condensation.core import Indices, SettingError


def mean_loss(loss: Loss, output: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the loss for (n, K) outputs and targets. ``weights``, (n,), multiply each row's part of it."""
    if loss.function is not None:
        value: Tensor = loss.function(output, y, weights)
        return value
    return _summed(loss, output, y, weights) / len(output)


def _summed(loss: Loss, output: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """Add up a named loss over all rows. The K outputs lie along axis 1, which ``weights`` does not have."""
    assert isinstance(loss, NamedLoss)
    function, factor = getattr(torch.nn.functional, loss.torch_name), loss.factor(output.shape[1])
    if weights is None:
        total: Tensor = function(output, y, reduction="sum")
        return total * factor
    losses: Tensor = function(output, y, reduction="none")
    return ((losses.sum(dim=1) if losses.ndim == output.ndim else losses) * weights).sum() * factor


class StackedLoss:
    """The loss of several networks on the same data. Their outputs are (networks, K, rows)."""

    def __init__(self, data_loss: DataLoss, like: Tensor) -> None:
        self._loss = data_loss.loss
        self._y = like.new_tensor(np.ascontiguousarray(data_loss.data.y.T))
        self._weights = None if data_loss.weights is None else like.new_tensor(data_loss.weights)
        self.is_by_rows = self._loss.function is None  # it is a sum over the rows, which may come a few at a time
        self._can_vmap = True

    def __call__(self, output: Tensor, rows: slice, batch: Indices | None) -> tuple[float, Tensor]:
        """Return what these rows add to the networks' mean loss, and the gradient of each network's own loss.

        With ``batch``, (networks, size), the gradient is that of those rows alone. The loss is still that of all.
        """
        if isinstance(self._loss, NamedLoss) and self._loss.is_squared and batch is None and self._weights is None:
            # The usual case is written out, as a call of autograd for each block would add a quarter to a step.
            error = output - self._y[:, rows]
            factor = self._loss.factor(output.shape[1]) / self._y.shape[1]
            return factor * error.square().sum().item() / len(output), error.mul_(2 * factor)
        with torch.inference_mode(False), torch.enable_grad():
            output = output.detach().requires_grad_()
            whole = trained = self._of_rows(output, rows)
            if batch is not None:
                trained = self._of_batch(output, rows, batch)
            (gradient,) = torch.autograd.grad(trained, output)
        if self.is_by_rows:
            return whole.item() / self._y.shape[1] / len(output), gradient.div_(self._y.shape[1])
        return whole.item() / len(output), gradient

    def _of_rows(self, output: Tensor, rows: slice) -> Tensor:
        y = self._y[:, rows].expand_as(output)
        weights = None if self._weights is None else self._weights[rows].expand(len(output), -1)
        return _summed(self._loss, output, y, weights) if self.is_by_rows else self._own(output, y, weights)

    def _of_batch(self, output: Tensor, rows: slice, batch: Indices) -> Tensor:
        if self.is_by_rows:
            factors = np.zeros((len(batch), self._y.shape[1]))
            np.put_along_axis(factors, batch, factors.shape[1] / batch.shape[1], axis=1)
            weights = output.new_tensor(factors) * (1 if self._weights is None else self._weights)
            return _summed(self._loss, output, self._y[:, rows].expand_as(output), weights[:, rows])
        chosen = torch.tensor(batch, device=output.device)
        y = self._y.T[chosen].mT
        return self._own(
            output.gather(2, chosen[:, None].expand_as(y)), y, None if self._weights is None else self._weights[chosen]
        )

    def _own(self, output: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        """Call the user's loss for each network. One that branches on its values cannot take them all at once."""
        function = self._loss.function
        assert function is not None
        arguments = [output.mT, y.mT, *([] if weights is None else [weights])]
        if self._can_vmap:
            try:
                with warnings.catch_warnings(action="ignore"):  # of operations that torch maps slowly
                    losses: Tensor = torch.vmap(function)(*arguments)
                return losses.sum()
            except (SettingError, RuntimeError):
                self._can_vmap = False
        return torch.stack([function(*own) for own in zip(*arguments, strict=True)]).sum()
