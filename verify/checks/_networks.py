"""A batch of two-layer torch networks that share their data."""

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.data import input_matrix
from condensation.analysis.orientations import Problem
from condensation.core import Array
from condensation.multiplicity import Activation, with_slope


class Networks:
    """f(x) = Σⱼ aⱼ σ(wⱼ·x) + b in float64, with w (networks, width, D), a (networks, width, K), b (networks, K)."""

    def __init__(self, act: Activation, problem: Problem, w: Array, a: Array, device: torch.device) -> None:
        self.act, self.problem, self.device = act, problem, device
        self.x, self.y = self.tensor(input_matrix(problem.data.x, bias=problem.bias).T), self.tensor(problem.data.y.T)
        self.w, self.a, self.b = self.tensor(w), self.tensor(a), self.tensor(np.zeros((len(a), a.shape[2])))
        self.parameters = [self.w, self.a, *[self.b] * problem.output_bias]
        self.offset = problem.offset
        self.stiffness = problem.stiffness(w.shape[1])

    def tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=torch.float64, device=self.device).contiguous()

    def weights(self) -> tuple[Array, Array]:
        return numpy(self.w), numpy(self.a)

    def read_out(self, hidden: Tensor) -> Tensor:
        """Return the outputs, (networks, K, n)."""
        output = self.a.mT.bmm(hidden)
        return output.add_(self.b[:, :, None]) if self.problem.output_bias else output

    def backward(self, *, fit_mean: bool = False) -> Array:
        """Set each parameter's ``grad`` to the true gradient, and return each network's loss.

        With ``fit_mean`` the fastest mode of gradient flow, which fits the mean, is solved instead of
        stepped: the readout first moves along that mode to its end, and the mode leaves the gradient.
        """
        # The chain rule is written out, which spares several passes over the pre-activations.
        hidden, slope = with_slope(self.act, self.w @ self.x)
        if fit_mean:
            self._shift_output(self.a, self.b, self._mean_misfit(self.read_out(hidden)))
        losses, error = self._loss_and_gradient(self.read_out(hidden))
        da, db = error.bmm(hidden.mT).mT, error.sum(dim=2)
        if self.a.shape[2] == 1:
            self.w.grad = (error * self.x).bmm(slope.mT).mT.contiguous().mul_(self.a)
        else:
            self.w.grad = ((self.a @ error) * slope) @ self.x.T
        if fit_mean:
            self._shift_output(da, db, -self.offset * da.sum(dim=1) - db * self.problem.output_bias)
        self.a.grad, self.b.grad = da.contiguous(), db
        return numpy(losses)

    def _loss_and_gradient(self, output: Tensor) -> tuple[Tensor, Tensor]:
        rows = output.shape[2]
        if self.problem.loss == "cross_entropy":
            logs = output.log_softmax(dim=1)
            return -(self.y * logs).sum(dim=(1, 2)) / rows, (logs.exp() - self.y) / rows
        error = (output - self.y) / rows
        return (error * error).sum(dim=(1, 2)) * (rows / 2), error

    def _mean_misfit(self, output: Tensor) -> Tensor:
        """Return the constant that makes the mean residual zero when it is added to the output."""
        if self.problem.loss == "mse":
            return (self.y - output).mean(dim=2)
        logits = (self.y.mean(dim=1) / output.softmax(dim=1).mean(dim=2)).log()
        return logits - logits.mean(dim=1, keepdim=True)

    def _shift_output(self, a: Tensor, b: Tensor, amount: Tensor) -> None:
        """Add a constant to the output by the smallest change of a and b."""
        a += self.offset * amount[:, None] / self.stiffness
        if self.problem.output_bias:
            b += amount / self.stiffness

    def descend(self, steps: Array) -> None:
        """Take a gradient step with a learning rate for each neuron, (networks, width)."""
        rates = self.tensor(steps)[:, :, None]
        with torch.no_grad():
            for parameter in self.parameters:
                assert parameter.grad is not None
                parameter -= (rates[:, 0] if parameter is self.b else rates) * parameter.grad


def numpy(tensor: Tensor | None) -> Array:
    assert tensor is not None
    return np.array(tensor.detach().cpu().numpy())
