"""What a network can be trained to do: fit data, or solve a Poisson problem."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy as sp
import torch
from torch import Tensor

from condensation.analysis.data import DataLike, Target, as_box, scale_doubts
from condensation.analysis.rank import data_weights, quadrature_rule
from condensation.analysis.run import Loss, read_data_loss
from condensation.core import EPS, Array, DataError, Doubt, SettingError, TheoryError, as_floats, check_count, some_of
from condensation.multiplicity import Activation, X
from condensation.verify._mlp import MLP
from condensation.verify.training._torch_losses import mean_loss

_MOST_NODES = 1_000_000
_FINER, _MOST_FINER_NODES = 5, 50_000  # times the nodes on each axis, and in all, for a test of the given ones
_NODES_AT_ONCE = 10_000
# The parts by which each figure may change on finer nodes. The loss has more room, as it is fitted on its own.
_RESOLVED = {"the loss": 0.5, "the source's squared norm": 0.05}


def _bump(x: Array) -> Array:
    return np.asarray(np.sin(2 * x).prod(axis=1))


@dataclass(frozen=True, eq=False)
class Poisson:
    """−Δu = source in a box, u = 0 on its boundary, with the loss ‖Δu + source‖² + ‖u‖²_∂Ω (Yang et al., Eq. 14).

    ``source`` and the exact ``solution``, if known, map (N, d) arrays to (N,). The integrals use
    ``n_nodes`` Gauss–Legendre nodes on each axis. ``"sample:poisson"`` is the paper's Example 4.2.

    >>> import numpy as np
    >>> import condensation as c
    >>> problem = c.Poisson(source=lambda x: np.sin(x[:, 0]), domain=(0, np.pi))
    >>> run = c.staircase("tanh", problem, steps=20)
    >>> bool(run.loss[-1] < run.loss[0])
    True
    """

    domain: Any
    source: Callable[[Array], Any]
    solution: Callable[[Array], Any] | None = None
    n_nodes: int = 20


_EXAMPLE = Poisson([(-np.pi / 2, np.pi / 2)] * 2, lambda x: 8 * _bump(x), _bump)


@dataclass(frozen=True, eq=False)
class Task:
    """A loss of features @ β, in which each node counts by its weight. The first ``inside`` also measure the rank."""

    criterion: Loss
    x: Tensor
    target: Tensor  # (N, K)
    weights: Tensor
    inside: int
    box: Array
    is_poisson: bool = False
    exact: Tensor | None = None  # the solution at the inside nodes
    is_uniform: bool = False  # the loss is a plain mean over the nodes
    notes: tuple[str, ...] = ()

    def features(self, model: MLP) -> Tensor:
        if not self.is_poisson:
            return model.layers(self.x)[-1]
        values, laplacians = _with_laplacians(model, self.x)
        return torch.cat([-laplacians[: self.inside], values[self.inside :]])

    def loss(self, model: MLP) -> Tensor:
        output = model.readout.forward(self.features(model))
        return mean_loss(self.criterion, output, self.target, None if self.is_uniform else len(output) * self.weights)

    def relative_error(self, model: MLP) -> float:
        if self.exact is None:
            return np.nan
        weights, misfit = self.weights[: self.inside], model(self.x[: self.inside]) - self.exact
        return float(((weights @ misfit.square()).sum() / (weights @ self.exact.square()).sum()).sqrt())


def as_task(data: DataLike, target: Target, quadrature: Any, device: torch.device, loss: Loss) -> Task:
    tensor = functools.partial(torch.tensor, dtype=torch.float64, device=device)
    data = _EXAMPLE if isinstance(data, str) and data == "sample:poisson" else data
    if not isinstance(data, Poisson):
        data_loss = read_data_loss(loss, data, target=target)
        found = data_loss.data
        box, y = np.column_stack([found.x.min(axis=0), found.x.max(axis=0)]), tensor(found.y)
        weights = tensor(data_weights(quadrature, found))
        inputs = some_of(found.inputs, 12)
        notes = (
            f"Inputs: {inputs}. Target: {', '.join(found.outputs)}.",
            *found.notes,
            *map(Doubt, scale_doubts(found)),
        )
        return Task(
            data_loss.loss,
            tensor(found.x),
            y,
            weights,
            len(y),
            box,
            exact=y if data_loss.fits_targets else None,
            is_uniform=quadrature is None and found.sample_weight is None,
            notes=notes,
        )
    if target is not None or quadrature is not None or not loss.is_squared:
        raise DataError("A Poisson problem brings its own points. Leave out `target`, `quadrature` and `loss`.")
    check_count("n_nodes", data.n_nodes)
    box = as_box(data.domain)
    if int(data.n_nodes) ** len(box) > _MOST_NODES:
        raise SettingError(f"{data.n_nodes}^{len(box)} points pass the limit of {_MOST_NODES:,}. Lower `n_nodes`.")
    rule = quadrature_rule(box, data.n_nodes)
    nodes, parts = [rule.nodes], [rule.weights]
    for axis, ends in enumerate(box):
        face = quadrature_rule(np.delete(box, axis, axis=0), data.n_nodes) if len(box) > 1 else None
        nodes += [np.insert(face.nodes if face else np.empty((1, 0)), axis, end, axis=1) for end in ends]
        parts += [face.weights if face else np.ones(1)] * 2
    x, right = np.vstack(nodes), _evaluate("source", data.source, rule.nodes)
    exact = tensor(_evaluate("solution", data.solution, rule.nodes)) if data.solution else None
    padded = np.vstack([right, np.zeros((len(x) - len(right), 1))])
    return Task(loss, tensor(x), tensor(padded), tensor(np.concatenate(parts)), len(right), box, True, exact)


def node_doubts(problem: DataLike, task: Task, model: MLP) -> list[str]:
    """Say so if finer nodes give another size of a Poisson problem's source, or another loss."""
    problem = _EXAMPLE if isinstance(problem, str) and problem == "sample:poisson" else problem
    if not isinstance(problem, Poisson):
        return []
    n_finer = min(_FINER * problem.n_nodes + 1, int(_MOST_FINER_NODES ** (1 / len(task.box))))
    n_finer = max(n_finer, problem.n_nodes + 1)
    if n_finer ** len(task.box) > _MOST_NODES:
        n_finer = problem.n_nodes - 1  # any other nodes show it too
    finer = as_task(replace(problem, n_nodes=n_finer), None, None, task.x.device, task.criterion)
    pairs = {
        "the loss": (_loss_in_parts(task, model), _loss_in_parts(finer, model)),
        "the source's squared norm": tuple(float((one.weights @ one.target.square()).sum()) for one in (task, finer)),
    }
    rounding = EPS * max(pairs["the source's squared norm"])
    for name, (coarse, fine) in pairs.items():
        if abs(fine - coarse) > _RESOLVED[name] * min(coarse, fine) + rounding:
            return [
                f"{problem.n_nodes} points on each axis do not resolve this problem: {name} is {coarse:.4g} on them, "
                f"but {fine:.4g} on {n_finer}. Raise `n_nodes`."
            ]
    return []


@torch.no_grad()
def _loss_in_parts(task: Task, model: MLP) -> float:
    """Add up the loss over a few nodes at a time, since each needs the gradients of all neurons."""
    total = 0.0
    for start in range(0, len(task.x), _NODES_AT_ONCE):
        rows = slice(start, start + _NODES_AT_ONCE)
        inside = max(task.inside - start, 0)
        total += float(
            replace(task, x=task.x[rows], target=task.target[rows], weights=task.weights[rows], inside=inside).loss(
                model
            )
        )
    return total


def _evaluate(name: str, function: Callable[[Array], Any], nodes: Array) -> Array:
    try:
        given = function(nodes) if callable(function) else function
    except Exception as error:  # the user's own code ran, and may raise anything
        raise DataError(
            f"`{name}` failed: {error}. Write it for one (N, d) numpy array, as in np.sin(x[:, 0])."
        ) from error
    values = as_floats(f"`{name}`", given)
    if values.ndim and values.size != len(nodes):
        raise DataError(f"`{name}` must map (N, d) points to (N,) values, but gave shape {values.shape}.")
    return np.broadcast_to(values.reshape(-1, 1), (len(nodes), 1))


@functools.lru_cache(maxsize=32)
def _derivatives(act: Activation) -> tuple[Activation, Activation]:
    second, spike = act.expression.diff(X, 2), sp.Dummy()
    weighted = second.subs(sp.DiracDelta(X), spike)
    if weighted.diff(spike).subs(X, 0) == 0:  # as for relu³, whose spike at 0 has no weight
        second = weighted.subs(spike, 0)
    if second.has(sp.DiracDelta, sp.Derivative) or second == 0:
        raise TheoryError(f"The Laplacian needs a second derivative, which {act.name} lacks. Use tanh or sin.")
    return Activation(act.name, act.expression.diff(X)), Activation(act.name, second)


def _with_laplacians(model: MLP, x: Tensor) -> tuple[Tensor, Tensor]:
    """Carry each neuron's gradient and Laplacian forward: Δσ(z) = σ″|∇z|² + σ′Δz."""
    values, laplacians = x, torch.zeros_like(x)
    gradients = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[:, None]
    for linear, act, shortcut in zip(model.hidden, model.acts, model.shortcuts, strict=True):
        assert isinstance(linear, torch.nn.Linear)
        z, dz = linear(values), gradients @ linear.weight.T
        slope, bend = (derivative(z) for derivative in _derivatives(act))
        new = act(z), slope * dz, bend * dz.square().sum(dim=0) + slope * (laplacians @ linear.weight.T)
        old = values, gradients, laplacians
        values, gradients, laplacians = (a + b for a, b in zip(old, new, strict=True)) if shortcut else new
    return values, laplacians
