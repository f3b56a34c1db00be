"""Ordinary torch training and angles, written without the package, for tests to compare with."""

import numpy as np
import torch
from torch import nn


class TwoLayers(nn.Module):
    def __init__(self, act, inputs, outputs=1, *, width=30, std, output_bias=False, after=lambda x, y: y):
        super().__init__()
        self.act, self.after = act, after
        self.hidden, self.out = nn.Linear(inputs, width), nn.Linear(width, outputs, bias=output_bias)
        self.double()
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=std, generator=generator)

    def forward(self, x):
        return self.after(x, self.out(self.act(self.hidden(x))))


def tensors(x, y):
    return torch.tensor(x).reshape(len(x), -1), torch.tensor(y).reshape(len(y), -1)


def neurons(layer):
    biases = [] if getattr(layer, "bias", None) is None else [layer.bias[:, None]]
    return torch.cat([layer.weight.flatten(1), *biases], dim=1).detach().double().numpy()


def half_squares(output, y):
    return (output - y).square().sum(dim=1).mean() / 2


def steps(model, optimizer, x, y, count, *, batch_size=None, loss=half_squares):
    """Yield the step's number after each step."""
    generator, taken = torch.Generator().manual_seed(1), 0
    while True:
        for rows in torch.randperm(len(x), generator=generator).split(batch_size or len(x)):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            taken += 1
            yield taken
            if taken == count:
                return


def grown_to(size, model, layer, x, y, lr, **options):
    """Descend until the layer's largest weight has this size, and return its neurons."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr)
    for _ in steps(model, optimizer, x, y, 20_000, **options):
        if np.abs(neurons(layer)).max() > size:
            return neurons(layer)
    raise AssertionError("the neurons did not grow")


def to_stage_end(model, optimizer, x, y, **options):
    """Train until the output varies by 2% of the targets' spread."""
    spread = (y if y.is_floating_point() else nn.functional.one_hot(y).double()).var(dim=0).sum()
    for step in steps(model, optimizer, x, y, 20_000, **options):
        if model(x).var(dim=0).sum() > 0.02**2 * spread:
            return step
    raise AssertionError("the stage did not end")


def angle(w, lines):
    """Return the median angle in degrees to the nearest line, of the neurons within a tenth of the longest."""
    sizes = np.linalg.norm(w, axis=1)
    long = sizes >= sizes.max() / 10
    cosines = np.abs(w[long] @ np.asarray(lines).T).max(axis=1) / sizes[long]
    return float(np.degrees(np.median(np.arccos(cosines.clip(0, 1)))))
