"""Problems on which a small tanh network trained by Adam is slow or stuck, for benchmarks/revival.py."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor, cos, nn, sin

PI = math.pi


@dataclass
class Problem:
    x: Tensor
    y: Tensor | None  # None for an equation
    held_out: tuple[Tensor, Tensor]
    residual: Callable[[nn.Module], list[Tensor]] | None = None
    init_std: float | None = None  # torch's own start if None
    sizes: tuple[int, ...] = (32, 32, 32)

    @property
    def classifies(self) -> bool:
        return self.y is not None and not self.y.is_floating_point()

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of ``diagnose`` and ``revive_``."""
        if self.residual:
            return {"data": self.x, "residual": self.residual}
        return {"data": (self.x, self.y), "loss": "cross_entropy" if self.classifies else "mse"}

    def network(self) -> nn.Sequential:
        sizes = self.x.shape[1], *self.sizes
        hidden = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.Tanh())]
        model = nn.Sequential(*hidden, nn.Linear(sizes[-1], int(self.y.max()) + 1 if self.classifies else 1))
        for parameter in model.parameters() if self.init_std else ():
            nn.init.normal_(parameter, std=self.init_std)
        return model

    def loss(self, model: nn.Module) -> Tensor:
        if self.residual:
            return sum(term.square().mean() for term in self.residual(model))
        output = at(model, self.x)
        if self.classifies:
            return nn.functional.cross_entropy(output, self.y)
        return nn.functional.mse_loss(output, self.y.to(output))

    def error(self, model: nn.Module) -> float:
        """Return the relative L2 error on held-out points, or the part of them that is misclassified."""
        x, y = self.held_out
        output = at(model, x).detach()
        if self.classifies:
            return max(int((output.argmax(dim=1) != y).sum()), 0.5) / len(y)
        return float(torch.nan_to_num((output - y).norm() / y.norm(), math.inf))


def at(model: nn.Module, x: Tensor) -> Tensor:
    return model(x.to(next(model.parameters()).dtype))


def slope(u: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def points(box: list[tuple[float, float]], count: int, seed: int) -> Tensor:
    low, high = torch.tensor(box).T
    return low + (high - low) * torch.quasirandom.SobolEngine(len(box), scramble=True, seed=seed).draw(count)


def fit(function: Callable[..., Tensor], box: list[tuple[float, float]], count: int, **more: Any) -> Problem:
    x, other = points(box, count, 0), points(box, 4000, 1)
    return Problem(x, function(*x.T)[:, None], (other, function(*other.T)[:, None]), **more)


def equation(
    operator: Callable[[Tensor, Tensor], Tensor],
    exact: Callable[..., Tensor],
    box: list[tuple[float, float]],
    count: int,
    *,
    given: tuple[tuple[int, int], ...],
    periodic: bool = False,
) -> Problem:
    """``given`` lists the faces on which u is known, as (axis, 0 or 1). ``periodic`` joins those of the first axis."""

    def face(axis: int, side: int) -> Tensor:
        x = points(box, 64 if len(box) > 1 else 1, 2)
        x[:, axis] = box[axis][side]
        return x

    inside, other = points(box, count, 0), points(box, 4000, 1)
    known = torch.cat([face(*one) for one in given])
    values, ends = exact(*known.T)[:, None], torch.cat([face(0, 0), face(0, 1)])

    def residual(model: nn.Module) -> list[Tensor]:
        x = inside.to(next(model.parameters()).dtype, copy=True).requires_grad_()
        terms = [operator(model(x)[:, 0], x), at(model, known) - values]
        return [*terms, torch.sub(*at(model, ends).chunk(2))] if periodic else terms

    return Problem(inside, None, (other, exact(*other.T)[:, None]), residual)


def split(x: np.ndarray, y: Tensor, **more: Any) -> Problem:
    x = torch.tensor((x - x.mean(axis=0)) / (x.std(axis=0) + (x.std(axis=0) == 0)), dtype=torch.float32)
    is_held = torch.arange(len(x)) % 3 == 0
    return Problem(x[~is_held], y[~is_held], (x[is_held], y[is_held]), **more)


def diabetes() -> Problem:
    x, y = load_diabetes(return_X_y=True)
    return split(x, torch.tensor((y - y.mean()) / y.std(), dtype=torch.float32)[:, None], init_std=0.01)


def digits() -> Problem:
    x, y = load_digits(return_X_y=True)
    return split(x, torch.tensor(y), init_std=1e-4)


def spirals() -> Problem:
    rng = np.random.default_rng(0)
    radius, label = rng.uniform(0.1, 1, 1200), rng.integers(2, size=1200)
    angle = 4 * PI * radius + PI * label + 0.3 * rng.standard_normal(1200)
    return split(radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), torch.tensor(label), init_std=0.01)


def poisson() -> Problem:
    def operator(u: Tensor, x: Tensor) -> Tensor:
        source = (2 * PI) ** 2 * sin(2 * PI * x) + 0.1 * (24 * PI) ** 2 * sin(24 * PI * x)
        return slope(slope(u, x), x) + source

    return equation(operator, lambda x: sin(2 * PI * x) + 0.1 * sin(24 * PI * x), [(0, 1)], 256, given=((0, 0), (0, 1)))


def helmholtz() -> Problem:
    def exact(x: Tensor, y: Tensor) -> Tensor:
        return sin(PI * x) * sin(4 * PI * y)

    def operator(u: Tensor, x: Tensor) -> Tensor:
        first = slope(u, x)
        laplacian = slope(first[:, 0], x)[:, 0] + slope(first[:, 1], x)[:, 1]
        return laplacian + u - (1 - 17 * PI**2) * exact(*x.detach().T)

    return equation(operator, exact, [(-1, 1)] * 2, 512, given=((0, 0), (0, 1), (1, 0), (1, 1)))


def burgers() -> Problem:
    viscosity = 0.01 / PI

    def exact(x: Tensor, t: Tensor) -> Tensor:
        """The Cole–Hopf solution, by Gauss–Hermite quadrature."""
        nodes, weights = map(torch.tensor, np.polynomial.hermite.hermgauss(150))
        shifted = x.double()[:, None] - (4 * viscosity * t.double()[:, None]).sqrt() * nodes
        mass = (weights.log() - cos(PI * shifted) / (2 * PI * viscosity)).softmax(dim=1)
        return -(mass * sin(PI * shifted)).sum(dim=1).float()

    def operator(u: Tensor, x: Tensor) -> Tensor:
        first = slope(u, x)
        return first[:, 1] + u * first[:, 0] - viscosity * slope(first[:, 0], x)[:, 0]

    return equation(operator, exact, [(-1, 1), (0, 1)], 1024, given=((0, 0), (0, 1), (1, 0)))


def reaction() -> Problem:
    def exact(x: Tensor, t: Tensor) -> Tensor:
        start = torch.exp(-8 * (x - PI) ** 2 / PI**2)
        return start / (start + (1 - start) * torch.exp(-5 * t))

    def operator(u: Tensor, x: Tensor) -> Tensor:
        return slope(u, x)[:, 1] - 5 * u * (1 - u)

    return equation(operator, exact, [(0, 2 * PI), (0, 1)], 512, given=((1, 0),), periodic=True)


def convection() -> Problem:
    def operator(u: Tensor, x: Tensor) -> Tensor:
        first = slope(u, x)
        return first[:, 1] + 30 * first[:, 0]

    return equation(operator, lambda x, t: sin(x - 30 * t), [(0, 2 * PI), (0, 1)], 512, given=((1, 0),), periodic=True)


def oscillator(frequency: float, damping: float) -> Problem:
    def operator(u: Tensor, t: Tensor) -> Tensor:
        speed = slope(u, t)
        return (slope(speed, t) + 2 * damping * speed) / frequency**2 + (1 + (damping / frequency) ** 2) * u[:, None]

    def exact(t: Tensor) -> Tensor:
        return torch.exp(-damping * t) * cos(frequency * t)

    return equation(lambda u, t: 10 * operator(u, t), exact, [(0, 1)], 256, given=((0, 0), (0, 1)))


def boundary_layer() -> Problem:
    def operator(u: Tensor, x: Tensor) -> Tensor:
        first = slope(u, x)
        return 0.02 * slope(first, x) + first - 1

    return equation(operator, lambda x: x + torch.exp(-50 * x), [(0, 1)], 256, given=((0, 0), (0, 1)))


# The method was settled on the first half. The second half was run only afterwards.
SETTLED_ON: dict[str, Callable[[], Problem]] = {
    "Example 2.1": lambda: fit(lambda x: cos(x) + cos(2 * x) + cos(30 * x), [(-1, 1)], 256),
    "ripples in 2-D": lambda: fit(lambda x, y: cos(x) * cos(y) + cos(8 * x) * cos(8 * y), [(-1, 1)] * 2, 1024),
    "digits": digits,
    "multiscale Poisson": poisson,
    "oscillator": lambda: oscillator(42, 2),
    "Burgers": burgers,
    "convection": convection,
}
HELD_BACK: dict[str, Callable[[], Problem]] = {
    "chirp on [100, 110]": lambda: fit(lambda x: sin((x - 100) ** 2 / 3), [(100, 110)], 256),
    "rings in 2-D": lambda: fit(lambda x, y: cos(9 * torch.hypot(x, y)), [(-1, 1)] * 2, 1024, init_std=0.01),
    "diabetes": diabetes,
    "spirals": spirals,
    "boundary layer": boundary_layer,
    "Helmholtz": helmholtz,
    "reaction": reaction,
}
