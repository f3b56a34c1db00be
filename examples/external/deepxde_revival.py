"""Take a stuck DeepXDE model through diagnosis and revival. Needs `pip install deepxde`."""

import copy
import os
from pathlib import Path

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import matplotlib.pyplot as plt
import numpy as np
import torch

import condensation
from condensation.deepxde import arguments_of

WEIGHTS = [1, 1000]  # of the equation and of the boundary


def solution(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * np.pi * x) + 0.1 * np.sin(24 * np.pi * x)


def poisson(x: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    source = (2 * np.pi) ** 2 * torch.sin(2 * np.pi * x) + 0.1 * (24 * np.pi) ** 2 * torch.sin(24 * np.pi * x)
    return dde.grad.hessian(u, x) + source


dde.config.set_default_float("float64")
dde.optimizers.set_LBFGS_options(maxiter=1000)
dde.config.set_random_seed(0)
interval = dde.geometry.Interval(0, 1)
boundary = dde.icbc.DirichletBC(interval, solution, lambda x, on_boundary: on_boundary)
problem = dde.data.PDE(interval, poisson, boundary, num_domain=256, num_boundary=2)
model = dde.Model(problem, dde.nn.FNN([1, 50, 50, 1], "tanh", "Glorot uniform"))
model.compile("adam", lr=1e-3, loss_weights=WEIGHTS, verbose=0)
model.train(iterations=500, verbose=0)

print(condensation.diagnose(**arguments_of(model)))

left_alone = dde.Model(problem, copy.deepcopy(model.net))
for run in left_alone, model:
    run.compile("L-BFGS", loss_weights=WEIGHTS, verbose=0)
print(condensation.revive_(**arguments_of(model)))

grid = np.linspace(0, 1, 1000)[:, None]
figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for ax, run, title in zip(panels, (left_alone, model), ("L-BFGS alone", "Revived first"), strict=True):
    run.train(verbose=0)
    found = run.predict(grid)
    error = dde.metrics.l2_relative_error(solution(grid), found)
    ax.plot(grid, solution(grid), color="#E69F00", linewidth=4, alpha=0.6, label="solution")
    ax.plot(grid, found, color="black", linewidth=1, label="network after 500 steps of Adam and 1,000 of L-BFGS")
    ax.set(title=f"{title}: relative error {error:.2g}", xlabel="x", ylabel="u")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
Path("out").mkdir(exist_ok=True)
figure.savefig("out/revival.png", dpi=100)
