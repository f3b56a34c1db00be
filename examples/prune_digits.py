"""Prune a digits classifier by ε-rank, beside magnitude pruning to the same widths. Neither is retrained."""

import copy
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import condensation

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = map(torch.tensor, train_test_split((images / 16).astype("float32"), labels, random_state=0))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(200):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def by_magnitude(widths: dict[str, int]) -> nn.Module:
    """Silence the neurons with the smallest product of input and output weight norms."""
    net = copy.deepcopy(model)
    for name, width in widths.items():
        layer, following = net[int(name)], net[int(name) + 2]
        size = layer.weight.norm(dim=1) * following.weight.norm(dim=0)
        following.weight.data[:, size.argsort(descending=True)[width:]] = 0
    return net


def error(net: nn.Module) -> float:
    return 100 * (net(x_test).argmax(dim=1) != y_test).double().mean().item()


rows = []
print(f"unpruned test error {error(model):.1f}%\nε      widths     parameters  by ε-rank  by magnitude")
for eps in (1e-6, 1e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0):
    pruned = condensation.prune(model, x, eps=eps)
    widths = {name: len(cut.kept) for name, cut in pruned.layers.items()}
    rows.append((pruned.parameters_after, error(pruned.model), error(by_magnitude(widths))))
    print("{:<6g} {!s:<10} {:>10} {:>9.1f}% {:>12.1f}%".format(eps, list(widths.values()), *rows[-1]))

sizes, ours, theirs = zip(*rows, strict=True)
ax = Figure(figsize=(5.5, 3.6), layout="constrained").subplots()
ax.semilogx(sizes, ours, "o-", label="by ε-rank")
ax.semilogx(sizes, theirs, "s--", label="by magnitude")
ax.set(xlabel="parameters", ylabel="test error (%)", title="A pruned digits classifier")
ax.legend()
Path("out").mkdir(exist_ok=True)
ax.figure.savefig("out/prune_digits.png", dpi=100)
