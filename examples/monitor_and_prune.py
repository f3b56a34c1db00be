"""Watch the network of Yang et al.'s Example 2.1 from an ordinary training loop, then prune it to its ε-rank."""

import sys

import torch
from torch import nn

import condensation

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
torch.manual_seed(0)
x = torch.linspace(-1, 1, 250)[:, None]
y = torch.cos(x) + torch.cos(2 * x) + torch.cos(30 * x)
model = nn.Sequential(nn.Linear(1, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

with condensation.Monitor(model, x, every=100) as monitor:
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        monitor.step(loss)

pruned = condensation.prune(model, x)
results = [monitor.history, condensation.inspect_model(model, x), pruned]
print(*results, sep="\n\n")
before, after = (nn.functional.mse_loss(net(x), y).item() for net in (model, pruned.model))
print(f"\nloss before pruning {before:.3e}, after {after:.3e} ({after / before - 1:+.1%})")
condensation.write_report(results, "out/monitor_and_prune.html")
