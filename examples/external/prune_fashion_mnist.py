"""Remove 50 to 80% of the neurons of a 784-300-100 network on Fashion-MNIST, with no retraining.

Usage: python prune_fashion_mnist.py FOLDER, where the folder holds the four gzipped IDX files of the data set.
"""

import copy
import gzip
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import condensation

SEEDS = 3
EPOCHS = 20
SAMPLES = 10_000  # of the training set, without labels, which both refits see
# Kim et al., "Neuron Merging: Compensating for Pruned Neurons" (2020), from a network of 89.80%. It needs no data.
MERGING = {50: 88.69, 60: 86.92, 70: 82.75, 80: 80.02}


def read(part: str) -> tuple[Tensor, Tensor]:
    images, labels = (
        np.frombuffer(
            gzip.decompress(Path(sys.argv[1], f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=start
        )
        for name, start in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(images.reshape(-1, 784)) / 127.5 - 1, torch.tensor(labels).long()


def trained(seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
    return model.requires_grad_(False)


def by_magnitude(model: nn.Sequential, widths: dict[str, int], refit: bool) -> nn.Sequential:
    """Keep the neurons whose weights have the largest ℓ1 norm. A refit matches the original's next layer."""
    net = copy.deepcopy(model)
    for name, width in widths.items():
        k = int(name)
        kept = model[k].weight.abs().sum(dim=1).argsort(descending=True)[:width]
        reader = net[k + 2]
        weights = reader.weight[:, kept]
        if refit:
            features = nn.functional.pad(net[: k + 2](x[:SAMPLES])[:, kept], (0, 1), value=1.0).double()
            solution = torch.linalg.lstsq(features, model[: k + 3](x[:SAMPLES]).double(), driver="gelsd").solution
            weights = solution[:-1].T.float()
            reader.bias.copy_(solution[-1])
        reader.weight.zero_()
        reader.weight[:, kept] = weights
    return net


def accuracy(net: nn.Module) -> float:
    return 100 * (net(x_test).argmax(dim=1) == y_test).double().mean().item()


warnings.simplefilter("ignore", condensation.CondensationWarning)  # that the output changes much is the point here
x, y = read("train")
x_test, y_test = read("t10k")
models = [trained(seed) for seed in range(SEEDS)]
print(f"Whole networks: {', '.join(f'{accuracy(model):.2f}%' for model in models)}\n")
print("| Removed | `prune` | Magnitude, refitted | Magnitude | Neuron merging, as published |\n|---|---|---|---|---|")
for removed, published in MERGING.items():
    widths = {"0": 3 * (100 - removed), "2": 100 - removed}
    found = [
        [
            accuracy(condensation.prune(model, x[:SAMPLES], width=widths).model),
            accuracy(by_magnitude(model, widths, refit=True)),
            accuracy(by_magnitude(model, widths, refit=False)),
        ]
        for model in models
    ]
    print(f"| {removed}% | {' | '.join(f'{mean:.1f}' for mean in np.mean(found, axis=0))} | {published:.1f} |")
