"""Small models and problems for the tests of ``diagnose`` and ``revive_``."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from condensation import init_small_

X = torch.linspace(-1, 1, 150, dtype=torch.float64)[:, None]
WAVE = torch.cos(X) + torch.cos(12 * X)


def network(*sizes, act=nn.Tanh, std=None):
    torch.manual_seed(0)
    parts = [part for k in range(len(sizes) - 1) for part in (nn.Linear(*sizes[k : k + 2]), act())]
    model = nn.Sequential(*parts[:-1]).double()
    return init_small_(model, std=std, rng=0) if std else model


def train(model, optimizer, count, x=X, y=WAVE):
    for _ in range(count):
        optimizer.zero_grad()
        (loss := mse_loss(model(x), y)).backward()
        optimizer.step()
    return loss.item()


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def is_same(model, state):
    return all(tensor.equal(state[name]) for name, tensor in model.state_dict().items())


def second_derivative(model, x):
    x = x.clone().requires_grad_()
    u = model(x)
    first = torch.autograd.grad(u.sum(), x, create_graph=True)[0]
    return u, torch.autograd.grad(first.sum(), x, create_graph=True)[0]


def poisson(model):
    """u″ = −81·sin 9x, with the ends of u = sin 9x."""
    ends = X[[0, -1]]
    return second_derivative(model, X)[1] + 81 * torch.sin(9 * X), model(ends) - torch.sin(9 * ends)
