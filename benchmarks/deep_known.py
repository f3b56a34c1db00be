"""Deep models whose answers are known from the literature. Usage: python benchmarks/deep_known.py

Each study yields rows of (what, known, found). The known values come from formulas, and not from the package.
"""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from scipy.integrate import quad
from torch import Tensor, nn

import condensation as c

Rows = Iterator[tuple[str, float, float]]


def chain(matrices: list[np.ndarray], act: type[nn.Module] = nn.Identity) -> nn.Sequential:
    parts: list[nn.Module] = []
    for matrix in matrices:
        layer = nn.Linear(matrix.shape[1], len(matrix), bias=False)
        layer.weight.data = torch.tensor(matrix, dtype=torch.float64)
        parts += [layer, act()]
    return nn.Sequential(*parts[:-1])


def angle(line: np.ndarray, other: np.ndarray) -> float:
    return math.degrees(math.acos(min(1, abs(line @ other) / np.linalg.norm(line) / np.linalg.norm(other))))


def saxe() -> Rows:
    """Saxe et al. (2014): each mode of a balanced linear network of D matrices obeys u′ = D·u^(2−2/D)·(s − u)."""
    rng, strengths, depth, first, lr = np.random.default_rng(0), np.array([2.0, 1.2, 0.8]), 4, 1e-8, 1e-3
    turns = [np.linalg.qr(rng.standard_normal((3, 3)))[0] for _ in range(depth + 1)]
    model = chain([first ** (1 / depth) * turns[k + 1] @ turns[k].T for k in range(depth)])
    x = math.sqrt(3) * np.eye(3)  # whitened
    run = c.forecast_model(model, (x, x @ turns[0] * strengths @ turns[-1].T), lr=lr)
    for k, (s, plateau) in enumerate(zip(strengths, run.plateaus, strict=False)):
        u = s - math.sqrt(3 * plateau.drop_loss - (strengths[k + 1 :] ** 2).sum())  # the loss is the mean (s − u)²
        time = quad(lambda v, s=s: np.exp(v * (2 / depth - 1)) / (depth * (s - np.exp(v))), np.log(first), np.log(u))
        yield f"Saxe: the step of drop {k + 1}", time[0] / (lr * 2 / 3), plateau.drop_step


def exponents() -> Rows:
    """Rawal and DeWeese (2026): with r small layers, the plateau lasts as ln(1/std) for r = 2, or as std^−(r − 2)."""
    rng = np.random.default_rng(0)
    x, sizes = rng.standard_normal((40, 3)), [3, 8, 8, 8, 8, 1]
    for r in (2, 3, 4, 5):
        scales = [1e-4] * r + [8**-0.5] * (5 - r)
        model = chain([scales[k] * rng.standard_normal((sizes[k + 1], sizes[k])) for k in range(5)], nn.Tanh)
        run = c.forecast_model(model, (x, np.sin(x[:, 0])), lr=0.01, steps=1)
        yield f"The exponent for {r} small layers of 5", r - 2, run.start_exponent


def rank_two() -> Rows:
    """Bantzis et al. (2025): on 8 points of a circle with alternating signs, a ReLU net escapes faster at rank two.

    Three matrices of norm a, along a direction of speed s, obey a′ = s·a²/4, and so blow up at the time 4/(s·a).
    """
    turn, size, lr = np.arange(8) * np.pi / 4, 0.005, 0.8
    data = np.column_stack([np.cos(turn), np.sin(turn)]), (-1.0) ** np.arange(8)
    one = [np.array([[1.0, 1.0]]) / math.sqrt(2), np.ones((1, 1)), np.ones((1, 1))]
    two = [np.vstack([np.eye(2), -np.eye(2)]) / 2, np.array([[1, -1, 1, -1]]) / 2, np.ones((1, 1))]
    for rank, matrices, speed in ((1, one, math.sqrt(2) - 1), (2, two, 0.5)):
        model = chain([size * matrix for matrix in matrices], nn.ReLU)
        run = c.forecast_model(model, data, lr=lr, steps=round(4.2 / (speed * size * lr)))
        first_fall = run.steps[np.argmax(run.loss < 0.995 * run.loss[0])]
        yield f"ReLU from rank {rank}: the speed", speed, 4 / (first_fall * size * lr)
        yield f"ReLU from rank {rank}: the first layer's lines", rank, c.predict_layers(model, data)["0"].n_lines


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(5, 4, bias=False).requires_grad_(False)
        self.down, self.up = nn.Linear(5, 6, bias=False), nn.Linear(6, 4, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def lora() -> Rows:
    """Zhang et al. (2025): from B = 0, and with U·S·Vᵀ the first descent of the full matrix, B = U·sinh(St)·VᵀAᵀ."""
    rng, lr, step = np.random.default_rng(0), 1e-3, 10_000
    model = c.init_small_(Adapted().double(), std={"base": 0.5, "down": 1e-12, "up": 1e-12}, rng=0)
    model.up.weight.data.zero_()
    x = rng.standard_normal((40, 5))
    y = x @ rng.standard_normal((5, 4))
    u, s, vt = np.linalg.svd(2 * (y - x @ model.base.weight.numpy().T).T @ x / y.size, full_matrices=False)
    yield "LoRA: degrees from A's line to V's first", 0, angle(c.predict_layers(model, (x, y))["down"].lines[0], vt[0])
    known = u * np.sinh(s * lr * step) @ vt @ model.down.weight.detach().numpy().T
    found = c.forecast_model(model, (x, y), lr=lr, steps=step).model_at(step).up.weight.detach().numpy()
    yield "LoRA: degrees from B to the formula", 0, angle(known.ravel(), found.ravel())
    yield "LoRA: B's size over the formula's", 1, np.linalg.norm(found) / np.linalg.norm(known)


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(3, 8, bias=False) for _ in range(3))
        self.out = nn.Linear(8, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out((self.query(x[:, -1:]) @ self.key(x).mT).softmax(dim=-1) @ self.value(x))[:, 0]


def attention() -> Rows:
    """Chen and Luo (2025): first the values grow along Σ y·x̄, and then queries and keys along a matrix F's top pair."""
    x = np.random.default_rng(0).standard_normal((200, 4, 3))
    scores = np.exp(x[:, -1, :1] * x[:, :, 1])
    y = (scores * x[:, :, 2]).sum(axis=1) / scores.sum(axis=1)
    model = c.init_small_(Head().double(), std=1e-8, rng=0)
    first, second, *_ = c.forecast_model(model, (x, y), lr=0.01, steps=13_000).plateaus
    means = x.mean(axis=1)
    yield "Attention: layers that end stage 1", 1, len(first.layers)
    yield "Attention: degrees from the values' line", 0, angle(first.lines["value"][0], y @ means)
    fit = np.linalg.lstsq(means, y)[0]  # what uniform attention can do
    centred = x - means[:, None]
    u, _, vt = np.linalg.svd(np.einsum("i,ia,ijb,ij->ab", y - means @ fit, x[:, -1], centred, centred @ fit))
    yield "Attention: degrees from the queries' line in stage 2", 0, angle(second.lines["query"][0], u[:, 0])
    yield "Attention: degrees from the keys' line in stage 2", 0, angle(second.lines["key"][0], vt[0])


STUDIES = saxe, exponents, rank_two, lora, attention

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", c.CondensationWarning)
    print("| What | Known | Found |")
    for study in STUDIES:
        for what, known, found in study():
            print(f"| {what} | {known:.5g} | {found:.5g} |", flush=True)
