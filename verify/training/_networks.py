"""A batch of two-layer torch networks that share their data."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.data import input_matrix
from condensation.analysis.run import Setup
from condensation.core import Array, Indices
from condensation.multiplicity import Activation, with_slope
from condensation.verify.training._runtime import dtype_of
from condensation.verify.training._torch_losses import StackedLoss

_CACHED_NUMBERS = 2**17
_FEWEST_ROWS = 128
_ROWS_PER_INPUT = 4  # with many inputs the products take the time, and they are quicker in large blocks


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The networks at one step."""

    loss: float  # their mean
    w: Array  # (networks, width, D)
    a: Array  # (networks, width, K)
    gradients: tuple[Tensor, Tensor, Tensor]  # of w, a and b
    outputs: list[Tensor]  # for each block of rows
    mean_misfit: Tensor | None  # (networks, K), by which the output's constant is to move; ``a`` includes that

    @functools.cached_property
    def velocities(self) -> tuple[Array, Array]:
        """dw/dt and da/dt under gradient flow."""
        return -_copied(self.gradients[0]), -_copied(self.gradients[1])

    def output(self) -> Array:
        """Return the outputs, (networks, K, n)."""
        return _copied(torch.cat(self.outputs, dim=2))


class Networks:
    """f(x) = Σⱼ aⱼ σ(wⱼ·x) + b, with w (networks, width, D), a (networks, width, K), b (networks, K).

    With ``solves_mean`` the fastest mode of gradient flow, which fits the mean, is solved instead of stepped: the
    readout moves along that mode to its end, and the mode leaves the gradient.
    """

    def __init__(
        self, act: Activation, setup: Setup, w: Array, a: Array, device: torch.device, *, solves_mean: bool
    ) -> None:
        self.act = act
        self.setup = setup
        self.device = device
        self.dtype = dtype_of(setup)
        self.x = self._tensor(input_matrix(setup.data.x, bias=setup.bias).T)
        self.w = self._tensor(w)
        self.a = self._tensor(a)
        self.b = self._tensor(np.zeros((len(a), a.shape[2])))
        self.parameters = [self.w, self.a, self.b] if setup.output_bias else [self.w, self.a]
        self._loss = StackedLoss(setup.data_loss, self.x)
        self._solves_mean = solves_mean
        blocks = [slice(None)]
        if self._loss.is_by_rows and not solves_mean:  # which needs every row's output before any gradient
            blocks = _row_blocks(len(setup.data.x), w, device)
        self._blocks = [(self.x[:, rows].contiguous(), rows) for rows in blocks]
        if solves_mean:
            fit = setup.data_loss.constant_fit
            self._newton_step, self._row_parts = self._tensor(fit.newton_step), self._tensor(fit.row_parts.T)
            self._shift_output(self.a, self.b, self._tensor(fit.constant) - setup.offset * self.a.sum(dim=1))

    def activity(self, w: Array) -> tuple[Array, Array, Array]:
        """Return z, σ(z) and σ′(z) for neurons with these (m, D) weights, each (m, n)."""
        z = self._tensor(w) @ self.x
        values, slopes = with_slope(self.act, z)
        return _copied(z), _copied(values), _copied(slopes)

    def evaluate(self, batch: Indices | None = None) -> Evaluation:
        """Change nothing. With ``batch``, the gradient is that of each network's own rows in it."""
        a, loss, mean_misfit = self.a, 0.0, None
        outputs: list[Tensor] = []
        sums: list[Tensor] = []
        for x, rows in self._blocks:
            hidden, slope = with_slope(self.act, self.w @ x)
            outputs.append(self._read_out(hidden))
            part, error = self._loss(outputs[-1], rows, batch)
            loss += part
            if self._solves_mean:
                total = error.sum(dim=2)
                error = error - self._row_parts * total[:, :, None]
                mean_misfit, a = -total @ self._newton_step.T, a.clone()
                self._shift_output(a, self.b.clone(), mean_misfit)
            parts = _chain_rule(a, x, hidden, slope, error)
            sums = [total.add_(part) for total, part in zip(sums, parts, strict=True)] if sums else list(parts)
        dw, da, db = sums
        if self._solves_mean:
            self._shift_output(da, db, -self.setup.offset * da.sum(dim=1) - db * self.setup.output_bias)
        return Evaluation(loss, _copied(self.w), _copied(a), (dw, da.contiguous(), db), outputs, mean_misfit)

    def set_gradients(self, now: Evaluation) -> None:
        """Prepare a step of one of torch's optimisers."""
        self.w.grad, self.a.grad, self.b.grad = now.gradients

    def matrices(self, parameter: Tensor, tensor: Tensor) -> list[Tensor]:
        """Return each network's part of a parameter's values or gradient, as a torch layer would hold it."""
        if parameter is self.b:
            return list(tensor[:, :, None])
        return list(tensor.mT if parameter is self.a else tensor)

    def descend(self, now: Evaluation, rates: Array) -> None:
        """Take a gradient step with a learning rate for each neuron, (networks, width)."""
        if now.mean_misfit is not None:
            self._shift_output(self.a, self.b, now.mean_misfit)
        for_neurons = self._tensor(rates)[:, :, None]
        for parameter, gradient in zip(self.parameters, now.gradients, strict=False):
            parameter -= (for_neurons[:, 0] if parameter is self.b else for_neurons) * gradient

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=self.dtype, device=self.device).contiguous()

    def _read_out(self, hidden: Tensor) -> Tensor:
        output = self.a.mT.bmm(hidden)
        return output.add_(self.b[:, :, None]) if self.setup.output_bias else output

    def _shift_output(self, a: Tensor, b: Tensor, amount: Tensor) -> None:
        """Add a constant to the output by the smallest change of a and b."""
        gain = self.setup.constant_gain(a.shape[1])
        if self.setup.offset:
            a += self.setup.offset * amount[:, None] / gain
        if self.setup.output_bias:
            b += amount / gain


def _chain_rule(a: Tensor, x: Tensor, hidden: Tensor, slope: Tensor, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of w, a and b. Writing them out spares several passes over the pre-activations."""
    da, db = error.bmm(hidden.mT).mT, error.sum(dim=2)
    if a.shape[2] == 1:
        return (error * x).bmm(slope.mT).mT.contiguous().mul_(a), da, db
    return (a @ error).mul_(slope) @ x.T, da, db


def _row_blocks(n_rows: int, w: Array, device: torch.device) -> list[slice]:
    """On a CPU, take so many rows at a time that the neurons' values stay in the cache."""
    n_networks, width, dim = w.shape
    size = max(_CACHED_NUMBERS // (n_networks * width), _ROWS_PER_INPUT * dim, _FEWEST_ROWS)
    if device.type != "cpu":
        size = n_rows
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def _copied(tensor: Tensor) -> Array:
    return np.array(tensor.numpy(force=True), dtype=np.float64)
