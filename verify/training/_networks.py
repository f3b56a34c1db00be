"""A batch of two-layer torch networks that share their data."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.data import input_matrix
from condensation.analysis.run import Setup
from condensation.core import Array, Indices, Mask
from condensation.multiplicity import Activation, with_slope
from condensation.verify.training._runtime import dtype_of

_CACHED_NUMBERS = 2**17
_FEWEST_ROWS = 128
_ROWS_PER_INPUT = 4  # with many inputs the products take the time, and they are quicker in large blocks


class Networks:
    """f(x) = Σⱼ aⱼ σ(wⱼ·x) + b, with w (networks, width, D), a (networks, width, K), b (networks, K).

    The squared loss is ½·mean over the rows of the sum over the outputs. With ``solves_mean`` the fastest mode
    of gradient flow, which fits the mean, is solved instead of stepped: the readout first moves along that mode
    to its end, and the mode leaves the gradient. With ``batches`` the gradient is that of the next batch of rows,
    and the loss is still that of all.
    """

    def __init__(
        self,
        act: Activation,
        setup: Setup,
        w: Array,
        a: Array,
        device: torch.device,
        *,
        solves_mean: bool,
        batches: Iterator[Indices] | None = None,
    ) -> None:
        self.act = act
        self.setup = setup
        self.device = device
        self.solves_mean = solves_mean
        self.dtype = dtype_of(setup)
        self._batches = batches
        self.x = self._tensor(input_matrix(setup.data.x, bias=setup.bias).T)
        self.y = self._tensor(setup.data.y.T)
        self.w = self._tensor(w)
        self.a = self._tensor(a)
        self.b = self._tensor(np.zeros((len(a), a.shape[2])))
        self.parameters = [self.w, self.a, self.b] if setup.output_bias else [self.w, self.a]
        self.stiffness = setup.stiffness(w.shape[1])
        self._weights = w, a
        self._blocks = [(self.x[:, rows].contiguous(), rows) for rows in _row_blocks(len(setup.data.x), w, device)]

    def weights(self) -> tuple[Array, Array]:
        """Return copies of w and a, as they were at the last call of ``loss``. So do the next three methods."""
        return self._weights

    def velocities(self) -> tuple[Array, Array]:
        """Return dw/dt and da/dt under gradient flow."""
        return self._velocities

    def output(self) -> Array:
        """Return the outputs, (networks, K, n)."""
        return _copied(torch.cat(self._outputs, dim=2))

    def activity(self, neurons: Mask) -> tuple[Array, Array, Array]:
        """Return z, σ(z) and σ′(z) for the chosen neurons, each (m, n)."""
        z = self._tensor(self._weights[0][neurons]) @ self.x
        values, slopes = with_slope(self.act, z)
        return _copied(z), _copied(values), _copied(slopes)

    def loss(self, _step: int) -> float:
        """Return the mean loss of the networks, or NaN if they have diverged, and set each parameter's ``grad``."""
        activities: Iterable[tuple[Tensor, Tensor]] = (with_slope(self.act, self.w @ x) for x, _ in self._blocks)
        if self.solves_mean:  # which needs every row's output before any gradient
            activities = list(activities)
            output = torch.cat([self._read_out(hidden) for hidden, _ in activities], dim=2)
            self._shift_output(self.a, self.b, self._mean_misfit(output))
        row_weights = None if self._batches is None else self._row_weights(next(self._batches))
        self._outputs: list[Tensor] = []
        sums: list[Tensor] = []
        for (x, rows), (hidden, slope) in zip(self._blocks, activities, strict=True):
            self._outputs.append(self._read_out(hidden))
            losses, error = self._loss_and_gradient(self._outputs[-1], self.y[:, rows])
            if row_weights is not None:
                error *= row_weights[:, :, rows]
            parts = [losses, *self._chain_rule(x, hidden, slope, error)]
            sums = [total.add_(part) for total, part in zip(sums, parts, strict=True)] if sums else parts
        losses, dw, da, db = sums
        if self.solves_mean:
            self._shift_output(da, db, -self.setup.offset * da.sum(dim=1) - db * self.setup.output_bias)
        self.w.grad, self.a.grad, self.b.grad = dw, da.contiguous(), db
        self._weights = _copied(self.w), _copied(self.a)
        if not self.setup.adam:
            self._velocities = -_copied(dw), -_copied(da)
            if not np.isfinite(self._velocities[0]).all():
                return math.nan
        return float(losses.mean())

    def _chain_rule(self, x: Tensor, hidden: Tensor, slope: Tensor, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of w, a and b. Writing them out spares several passes over the pre-activations."""
        if self.a.shape[2] == 1:
            dw = (error * x).bmm(slope.mT).mT.contiguous().mul_(self.a)
        else:
            dw = (self.a @ error).mul_(slope) @ x.T
        return dw, error.bmm(hidden.mT).mT, error.sum(dim=2)

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=self.dtype, device=self.device).contiguous()

    def _row_weights(self, batch: Indices) -> Tensor:
        """Return the factors, (networks, 1, n), that turn a mean over all rows into a mean over a batch."""
        weights = np.zeros((len(batch), self.x.shape[1]))
        np.put_along_axis(weights, batch, weights.shape[1] / batch.shape[1], axis=1)
        return self._tensor(weights[:, None])

    def _read_out(self, hidden: Tensor) -> Tensor:
        output = self.a.mT.bmm(hidden)
        return output.add_(self.b[:, :, None]) if self.setup.output_bias else output

    def _loss_and_gradient(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return what some rows add to each network's loss, and its gradient in their outputs."""
        rows = self.y.shape[1]
        if self.setup.loss == "cross_entropy":
            logs = output.log_softmax(dim=1)
            return -(y * logs).sum(dim=(1, 2)) / rows, (logs.exp() - y) / rows
        error = (output - y) / rows
        return (error * error).sum(dim=(1, 2)) * (rows / 2), error

    def _mean_misfit(self, output: Tensor) -> Tensor:
        """Return the constant that makes the mean residual zero when it is added to the output."""
        if self.setup.loss == "mse":
            return (self.y - output).mean(dim=2)
        logits = (self.y.mean(dim=1) / output.softmax(dim=1).mean(dim=2)).log()
        return logits - logits.mean(dim=1, keepdim=True)

    def _shift_output(self, a: Tensor, b: Tensor, amount: Tensor) -> None:
        """Add a constant to the output by the smallest change of a and b."""
        a += self.setup.offset * amount[:, None] / self.stiffness
        if self.setup.output_bias:
            b += amount / self.stiffness

    def descend(self, rates: Array) -> None:
        """Take a gradient step with a learning rate for each neuron, (networks, width)."""
        for_neurons = self._tensor(rates)[:, :, None]
        with torch.no_grad():
            for parameter in self.parameters:
                assert parameter.grad is not None
                parameter -= (for_neurons[:, 0] if parameter is self.b else for_neurons) * parameter.grad


def _row_blocks(n_rows: int, w: Array, device: torch.device) -> list[slice]:
    """On a CPU, take so many rows at a time that the neurons' values stay in the cache."""
    n_networks, width, dim = w.shape
    size = max(_CACHED_NUMBERS // (n_networks * width), _ROWS_PER_INPUT * dim, _FEWEST_ROWS)
    if device.type != "cpu":
        size = n_rows
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def _copied(tensor: Tensor) -> Array:
    return np.array(tensor.numpy(force=True), dtype=np.float64)
