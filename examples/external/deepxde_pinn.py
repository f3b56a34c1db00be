"""Monitor a DeepXDE PINN through a callback. Needs `pip install deepxde`."""

import os

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import numpy as np
import torch

import condensation
from condensation.deepxde import MonitorCallback


def poisson(x: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    """−u″ = f, for the solution u = sin x + sin(8x)/8."""
    return -dde.grad.hessian(u, x) - torch.sin(x) - 8 * torch.sin(8 * x)


dde.config.set_random_seed(0)
interval = dde.geometry.Interval(-np.pi, np.pi)
boundary = dde.icbc.DirichletBC(interval, lambda x: 0, lambda x, on_boundary: on_boundary)
problem = dde.data.PDE(interval, poisson, boundary, num_domain=200, num_boundary=2)
model = dde.Model(problem, dde.nn.FNN([1, 50, 50, 1], "tanh", "Glorot uniform"))
model.compile("adam", lr=1e-3, verbose=0)
callback = MonitorCallback(every=100)
model.train(iterations=5000, callbacks=[callback], verbose=0)
history = callback.monitor.history
print(history, f"\nloss {history.loss[1]:.3g} at step 100, {history.loss[-1]:.3g} at the end")
condensation.write_report(history, "out/deepxde_pinn.html")
