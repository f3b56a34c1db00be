"""How time and memory grow at ten times the rows, the width or the depth.

Usage: python benchmarks/scaling.py [JOB ...]. Each case runs in a process of its own, on one thread. Memory is the
rise of that process's peak over what a tiny run of the same job left.
"""

import multiprocessing
import os
import resource
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

import condensation as c

BASE = {"rows": 300, "width": 16, "depth": 2}


class Residual(nn.Sequential):
    """Skips keep the plateau's length the same at any depth, so that only the size of the job changes."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first, *middle, last = self
        hidden = first(x).tanh()
        for layer in middle:
            hidden = hidden + layer(hidden).tanh()
        return last(hidden)


def table(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = np.random.default_rng(0).standard_normal((rows, 5))
    return torch.tensor(x), torch.tensor(np.sin(x[:, :1] + x[:, 1:2]) + x[:, 2:3] * x[:, 3:4] / 2)


def model(width: int, depth: int, std: float = 1e-4) -> nn.Module:
    middle = (nn.Linear(width, width) for _ in range(depth - 1))
    return c.init_small_(Residual(nn.Linear(5, width), *middle, nn.Linear(width, 1)).double(), std=std, rng=0)


JOBS = {  # each names the sizes that it depends on
    "predict_orientations": lambda rows: c.predict_orientations("relu", table(rows)),
    "verify_orientations": lambda rows, width: c.verify_orientations("tanh", table(rows), width=width, n_networks=16),
    "forecast": lambda rows, width: c.forecast("tanh", table(rows), lr=0.01, width=width, init_std=1e-4, steps=3000),
    "forecast_model": lambda rows, width, depth: c.forecast_model(
        model(width, depth), table(rows), lr=0.01, steps=3000
    ),
    "predict_layers": lambda rows, width, depth: c.predict_layers(model(width, depth), table(rows)),
    "verify_layers": lambda rows, width, depth: c.verify_layers(model(width, depth), table(rows)),
    "inspect_model": lambda rows, width, depth: c.inspect_model(model(width, depth, std=0.3), table(rows)),
}


def sizes_of(job: str) -> dict[str, int]:
    return {name: BASE[name] for name in JOBS[job].__code__.co_varnames}


def measured(job: str, sizes: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds and the megabytes."""
    warnings.simplefilter("ignore", c.CondensationWarning)
    str(JOBS[job](**sizes_of(job) | {"rows": 20}))  # libraries load once
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    str(JOBS[job](**sizes))
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "condensation.verify.checks"])
    print(f"| Work | At {BASE} | 10 × rows | 10 × width | 10 × depth |\n|---|---|---|---|---|")
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or JOBS:
            base = sizes_of(name)
            cases = [base, *(base | {size: 10 * value} for size, value in base.items())]
            cells = ("{:.2f} s, {:.0f} MB".format(*pool.apply(measured, (name, case))) for case in cases)
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
