"""Dense Levenberg–Marquardt in float64, as a control in benchmarks/revival.py."""

from collections.abc import Callable

import torch
from stuck_problems import Problem, at
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class CopyForEachPoint(nn.Module):
    """Each point gets its own copy of the weights, so that one backward pass gives all rows of a Jacobian."""

    def __init__(self, model: nn.Sequential) -> None:
        super().__init__()
        self.model = model
        self.copies: list[Tensor] = []  # one (points, weights) for each call

    def forward(self, x: Tensor) -> Tensor:
        self.copies.append(parameters_to_vector(self.model.parameters()).detach().repeat(len(x), 1).requires_grad_())
        parts = iter(self.copies[-1].split([one.numel() for one in self.model.parameters()], dim=1))
        for layer in self.model:
            is_linear = isinstance(layer, nn.Linear)
            x = (
                (next(parts).unflatten(1, layer.weight.shape) @ x[:, :, None])[:, :, 0] + next(parts)
                if is_linear
                else layer(x)
            )
        return x


def errors_and_jacobian(problem: Problem, model: nn.Sequential) -> tuple[Tensor, Tensor]:
    spread = CopyForEachPoint(model)
    terms = problem.residual(spread) if problem.residual else [at(spread, problem.x) - problem.y]
    terms = [term.flatten() / term.numel() ** 0.5 for term in terms]
    rows = []
    for term in terms:
        found = torch.autograd.grad(term.sum(), spread.copies, allow_unused=True, retain_graph=True)
        rows.append(sum(one.unflatten(0, (-1, len(term))).sum(dim=0) for one in found if one is not None))
    return torch.cat(terms).detach(), torch.cat(rows)


def levenberg_marquardt(problem: Problem, model: nn.Sequential, _: object = None) -> Callable[[], None]:
    """There are fewer errors than weights, so the system is solved in the errors' space."""
    model.double()
    damping = None

    def step() -> None:
        nonlocal damping
        errors, jacobian = errors_and_jacobian(problem, model)
        gram, start = jacobian @ jacobian.T, parameters_to_vector(model.parameters()).detach()
        damping = damping or 1e-3 * float(gram.trace())
        for _ in range(10):
            factor, failed = torch.linalg.cholesky_ex(gram + damping * torch.eye(len(gram)))
            vector_to_parameters(
                start - jacobian.T @ torch.cholesky_solve(errors[:, None], factor)[:, 0], model.parameters()
            )
            if not failed and problem.loss(model) < errors.square().sum():
                damping /= 5
                return
            damping *= 4
        vector_to_parameters(start, model.parameters())

    return step
