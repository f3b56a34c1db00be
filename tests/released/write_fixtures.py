"""Store what a release stores, so that later releases can show that they still open it.

Usage, with that release installed: python tests/released/write_fixtures.py FOLDER
The folder must already hold sweep/grid.toml.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import condensation


def write(folder):
    x = np.linspace(-1, 1.5, 40)
    y = np.sin(3 * x) + np.sin(6 * x) / 2

    np.savetxt(folder / "sweep/wave.csv", np.column_stack([x, y]), fmt="%.6f", delimiter=",", header="x,y", comments="")
    subprocess.run([sys.executable, "-m", "condensation", "sweep", folder / "sweep/grid.toml"], check=True)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1))
    condensation.init_small_(model, std=1e-3)
    inputs, targets = torch.tensor(x).float()[:, None], torch.tensor(y).float()[:, None]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with condensation.Monitor(model, inputs, every=25, path=folder / "monitor.jsonl") as monitor:
        for _ in range(300):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            monitor.step(loss)

    activations = ["tanh", "gelu", "elu", "softplus", "relu"]
    run = condensation.staircase(activations, (x, y), width=4, residual=True, output_bias=True, steps=20)
    torch.save(run.model, folder / "staircase-model.pt")
    torch.save(run.model.state_dict(), folder / "staircase-state.pt")

    # The weights after a few steps pin what `lr` means in each function that trains.
    two_layers = {"width": 3, "n_networks": 1, "init_std": 1e-4, "lr": 0.3, "steps": 10}
    descent = condensation.staircase("tanh", (x, y), depth=1, width=3, optimizer="gd", lr=0.1, steps=10, every=5)
    small = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))
    condensation.init_small_(small, std=1e-4, rng=0)
    layers = condensation.verify_layers(small, (x, y), lr=0.3, steps=10)
    expected = {
        "monitor": monitor.history.to_dict(),
        "model_output": run.model(torch.tensor(x)[:, None])[:, 0].tolist(),
        "verify_orientations_weights": condensation.verify_orientations("tanh", (x, y), **two_layers).weights.tolist(),
        "staircase_loss": descent.loss.tolist(),
        "verify_layers_growth": layers.layers["0"].growth,
    }
    if hasattr(condensation, "forecast"):  # from 0.2.0 on
        settings = {"lr": 0.05, "momentum": 0.5, "weight_decay": 0.01, "init_std": 1e-2, "width": 3, "steps": 10}
        ordinary = condensation.verify_orientations("tanh", (x, y), optimizer="sgd", n_networks=1, **settings)
        expected["ordinary_weights"] = ordinary.weights.tolist()
        expected["forecast_loss"] = condensation.forecast("tanh", (x, y), n_runs=1, **settings).loss.tolist()
        expected["diagnose_loss"] = condensation.diagnose(small, (inputs, targets)).loss
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
