"""From a small start a layer condenses at low ε-rank, and rank and loss then move in steps.

On each plateau we predict again from the residual, and compare with the next neuron that leaves 0.
"""

import numpy as np
import torch

import condensation

rng = np.random.default_rng(0)
x = rng.standard_normal((200, 6))
teachers = np.linalg.qr(rng.standard_normal((6, 3)))[0]
y = (x @ teachers) * np.tanh(x @ teachers) @ [1.0, -0.35, 0.12]
weights, residuals = [], []


def remember(step: int, model: torch.nn.Module) -> None:
    layer = next(part for part in model.modules() if isinstance(part, torch.nn.Linear))
    weights.append(torch.column_stack([layer.weight, layer.bias]).detach().numpy())
    residuals.append(y - model(torch.tensor(x)).detach().numpy()[:, 0])


settings = {"depth": 1, "width": 20, "init_std": 0.003, "optimizer": "gd", "lr": 0.15, "steps": 6000}
run = condensation.staircase("x tanh(x)", (x, y), **settings, every=10, eps=1e-4, callback=remember)
print(run)

print("\nstep  rank  loss     |cos| of the new neuron to the nearest line predicted on the plateau before it")
sizes = np.linalg.norm(weights, axis=2)
leaves = {int((size > 0.1).argmax()): j for j, size in enumerate(sizes.T) if size.max() > 0.1}
before = 0
for record, neuron in sorted(leaves.items()):
    middle = (before + record) // 2
    lines = condensation.predict_orientations("x tanh(x)", (x, residuals[middle])).lines
    cosine = np.abs(lines @ weights[record][neuron]).max() / sizes[record, neuron]
    print(f"{run.steps[record]:<5} {run.ranks[record, 0]:<5} {run.loss[record]:<8.2g} {cosine:.3f}")
    before = record
