"""A batch of two-layer torch networks that share their data."""

import numpy as np
import torch
from torch import Tensor

from condensation.analysis._checks import Array
from condensation.analysis.orientations._problem import Problem
from condensation.multiplicity import Activation


class Networks:
    """f(x) = Σⱼ aⱼ σ(wⱼ·x) + b in float64, with w (networks, width, D), a (networks, width, K), b (networks, K)."""

    def __init__(self, act: Activation, problem: Problem, w: Array, a: Array, device: torch.device) -> None:
        self.act, self.problem, self.device = act, problem, device
        self.x, self.y = self.tensor(problem.data.design(bias=problem.bias).T), self.tensor(problem.data.y.T)
        self.w, self.a = self.tensor(w).requires_grad_(), self.tensor(a).requires_grad_()
        self.b = self.tensor(np.zeros((len(a), a.shape[2]))).requires_grad_(problem.output_bias)
        self.parameters = [p for p in (self.w, self.a, self.b) if p.requires_grad]
        self.offset = problem.offset
        self.stiffness = w.shape[1] * self.offset**2 + problem.output_bias  # curvature of the loss in the mean

    def tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=torch.float64, device=self.device)

    def weights(self) -> tuple[Array, Array]:
        return numpy(self.w), numpy(self.a)

    def read_out(self, hidden: Tensor) -> Tensor:
        """Return the outputs, (networks, K, n)."""
        return self.a.transpose(1, 2) @ hidden + self.b[:, :, None]

    def backward(self, *, fit_mean: bool = False) -> Array:
        """Set each parameter's ``grad`` to the true gradient, and return each network's loss.

        With ``fit_mean`` the fastest mode of gradient flow, which fits the mean, is solved instead of
        stepped: the readout first moves along that mode to its end, and the mode leaves the gradient.
        """
        with torch.enable_grad():
            hidden = self.act(self.w @ self.x)
            if fit_mean:
                with torch.no_grad():
                    self._shift_output(self.a, self.b, self._mean_misfit(self.read_out(hidden)))
            losses = self._losses(self.read_out(hidden))
            # Fused optimisers read a gradient in its parameter's memory order.
            gradients = [g.contiguous() for g in torch.autograd.grad(losses.sum(), self.parameters)]
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        if fit_mean:
            da, db = gradients[1], gradients[2] if self.problem.output_bias else torch.zeros_like(self.b)
            self._shift_output(da, db, -self.offset * da.sum(dim=1) - db)
        return numpy(losses)

    def _losses(self, output: Tensor) -> Tensor:
        if self.problem.loss == "cross_entropy":
            return -(self.y * output.log_softmax(dim=1)).sum(dim=1).mean(dim=1)
        return (output - self.y).square().sum(dim=1).mean(dim=1) / 2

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
