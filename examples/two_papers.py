"""From a small start a layer condenses at low ε-rank, and rank and loss then move in steps.

The forecast tells when each plateau ends, and along which line a new neuron wakes. Training is drawn beside it.
"""

from pathlib import Path

import numpy as np

import condensation

rng = np.random.default_rng(0)
x = rng.standard_normal((400, 6))
teachers = np.linalg.qr(rng.standard_normal((6, 3)))[0]
y = (x @ teachers) * np.tanh(x @ teachers) @ [1.0, -0.45, 0.2] + 0.03 * rng.standard_normal(400)

run = condensation.forecast("x tanh(x)", (x, y), lr=0.08, width=8, init_std=0.004, steps=6000, eps=1e-3, n_runs=1)
print(run)

check = condensation.verify_forecast(run)
print(check)
Path("out").mkdir(exist_ok=True)
condensation.plot.overview(check).savefig("out/forecast.png", dpi=110)
