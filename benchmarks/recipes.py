"""A model, its loss and its loop as a user writes them, mistakes included, for benchmarks/planted_runs.py."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from stuck_problems import Problem, at
from torch import Tensor, nn

STEPS = 2000
ACTIVATIONS = {"tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU, "relu": nn.ReLU, "none": nn.Identity}
ENDS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU, "softmax": lambda: nn.Softmax(1), "": nn.Identity}


@dataclass(frozen=True)
class Recipe:
    """All that a user has written."""

    problem: Problem
    form: str = "plain"  # or "resnet", "modified", "normed"
    widths: tuple[int, ...] = (32, 32, 32)
    activation: str = "tanh"
    end: str = ""
    fault: str = ""  # in the code of the model, its start, or its loop
    std: float | None = None
    optimizer: str = "Adam"
    lr: float = 1e-3
    steps: int = STEPS
    factors: tuple[float, ...] | None = None  # of an equation's terms
    inputs: str = "raw"  # or "standardised", "whitened"
    mend: dict[str, Any] = field(default_factory=dict)  # what takes a fault in the code out again

    @property
    def arguments(self) -> dict[str, Any]:
        if self.problem.residual:
            return {"data": self.problem.x, "residual": self.terms}
        if self.fault == "flat targets":
            return {"data": (self.problem.x, self.problem.y[:, 0])}
        return self.problem.arguments

    def terms(self, model: nn.Module) -> list[Tensor]:
        terms = self.problem.residual(model)
        return [factor * term for factor, term in zip(self.factors or itertools.repeat(1), terms, strict=False)]

    def loss(self, model: nn.Module) -> Tensor:
        if self.problem.residual:
            return sum(term.square().mean() for term in self.terms(model))
        if self.fault == "flat targets":
            return (at(model, self.problem.x) - self.problem.y[:, 0]).square().mean()
        return self.problem.loss(model)

    def new_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.fault == "new head":  # its body is fine-tuned slowly
            groups = [{"params": model.last.parameters()}, {"params": model.hidden.parameters(), "lr": 1e-6}]
            return torch.optim.Adam(groups, self.lr)
        held = [one for name, one in model.named_parameters() if self.fault != "left out" or "last" in name]
        return getattr(torch.optim, self.optimizer)([one for one in held if one.requires_grad], self.lr)

    def step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
        optimizer.zero_grad()
        (loss := self.loss(model)).backward()
        optimizer.step()
        return loss.item()


class Network(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        x, y = recipe.problem.held_out
        sizes = x.shape[1], *recipe.widths
        norm = nn.utils.parametrizations.weight_norm if recipe.form == "normed" else lambda layer: layer
        layers = [norm(nn.Linear(*pair)) for pair in itertools.pairwise(sizes)]
        self.hidden = layers if recipe.fault == "plain list" else nn.ModuleList(layers)
        self.gates = nn.ModuleList(nn.Linear(*sizes[:2]) for _ in range(2 * (recipe.form == "modified")))
        self.last = nn.Linear(sizes[-1], int(y.max()) + 1 if recipe.problem.classifies else 1)
        self.act, self.end, self.form, self.fault = (
            ACTIVATIONS[recipe.activation](),
            ENDS[recipe.end](),
            recipe.form,
            recipe.fault,
        )
        self.mean, self.matrix = x.mean(dim=0), None
        if recipe.inputs != "raw":
            covariance = torch.atleast_2d(x.T.double().cov())
            values, axes = torch.linalg.eigh(covariance if recipe.inputs == "whitened" else covariance.diag().diag())
            self.matrix = (axes / values.sqrt()).float()
        for parameter in self.parameters() if recipe.std else ():
            nn.init.normal_(parameter, std=recipe.std)
        for parameter in self.parameters() if recipe.fault == "equal weights" else ():
            nn.init.constant_(parameter, 0.05)
        if recipe.fault in ("dead layer", "dead end"):
            nn.init.constant_((layers[1] if recipe.fault == "dead layer" else self.last).bias, -3)

    def forward(self, x: Tensor) -> Tensor:
        h = x = x if self.matrix is None else (x - self.mean) @ self.matrix
        gates = [self.act(gate(x)) for gate in self.gates]
        for k, layer in enumerate(self.hidden):
            z = self.act(layer(h))
            h = (1 - z) * gates[0] + z * gates[1] if gates else h + z if k and self.form == "resnet" else z
        return self.end(self.last(h.detach() if self.fault == "detach" else h))


def started(recipe: Recipe, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = Network(recipe)
    if recipe.fault == "new head":  # a body that was trained on standardised targets
        y = recipe.problem.y
        before = replace(recipe, fault="", problem=replace(recipe.problem, y=(y - y.mean()) / y.std()))
        optimizer = before.new_optimizer(model)
        for _ in range(STEPS // 2):
            before.step(model, optimizer)
        model.last.reset_parameters()
    return model, recipe.new_optimizer(model)
