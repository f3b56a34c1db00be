"""A model to build cases from, and ranks by a plain SVD."""

import numpy as np
import torch
from torch import nn


def eigenvalues(values, axis=-1):
    rows = values.detach().movedim(axis, -1).flatten(0, -2).double().numpy()
    found = np.linalg.svd(rows, compute_uv=False) ** 2 / len(rows)
    return np.pad(found, (0, rows.shape[1] - len(found)))


def rank(values, axis=-1):
    return int((eigenvalues(values, axis) > 1e-6).sum())


class Net(nn.Module):
    """``neurons(net, x)`` is what the layer ``out`` reads."""

    def __init__(self, neurons, out, **parts):
        super().__init__()
        self.neurons = neurons
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
        self.out = out

    def forward(self, x):
        return self.out(self.neurons(self, x))


def linear(inputs=1, outputs=24):
    return nn.Linear(inputs, outputs)
