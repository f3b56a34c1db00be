"""Does reviving a stuck network beat the other things that one could do with the same processor time?

Usage: python benchmarks/revival.py {settled,held} [--seeds N] [--steps N] [--methods NAME ...] [--problems NAME ...]

Each network takes 2,000 steps of Adam at 1e-3, in float32. Each method then gets the processor time of --steps more,
and is judged on held-out points. "swim" needs `pip install swimnetworks`. Each run is kept in out/revival as it ends.
"""

import argparse
import copy
import functools
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from levenberg_marquardt import levenberg_marquardt
from stuck_problems import HELD_BACK, SETTLED_ON, Problem
from torch import nn

import condensation

STUCK_AT, RATE, FOLDER = 2000, 1e-3, Path("out/revival")
Stepper = Callable[[], object]


def adam(problem: Problem, model: nn.Module, optimizer: Any = None) -> Stepper:
    optimizer = optimizer or torch.optim.Adam(model.parameters(), RATE)

    def step() -> None:
        optimizer.zero_grad()
        problem.loss(model).backward()
        optimizer.step()

    return step


def revive(problem: Problem, model: nn.Sequential, optimizer: Any) -> Stepper:
    """If a revival pays only at a lower rate, take that."""
    revival = condensation.revive_(model, optimizer=optimizer, **problem.arguments)
    if revival.lr is not None:
        optimizer.param_groups[0]["lr"] = revival.lr
        condensation.revive_(model, optimizer=optimizer, **problem.arguments)
    return adam(problem, model, optimizer)


def lbfgs(problem: Problem, model: nn.Sequential, _: Any = None, *, revives: bool = False) -> Stepper:
    settings = {"history_size": 50, "tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(model.double().parameters(), **settings)
    if revives:
        model.chosen = condensation.revive_(model, optimizer=optimizer, **problem.arguments).chosen

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := problem.loss(model)).backward()
        return loss

    return lambda: optimizer.step(closure)


def restart(problem: Problem, model: nn.Sequential, _: Any) -> Stepper:
    """Start again from the paper's uniform density of planes, at its default slope."""
    for layer in model[::2]:
        layer.reset_parameters()
    low, high = problem.x.aminmax(dim=0)
    condensation.init_uniform_density_(model[0], domain=torch.stack([low, high + (high == low)], dim=1).tolist())
    return adam(problem, model)


def redo(problem: Problem, model: nn.Sequential, optimizer: Any) -> Stepper:
    """Redraw neurons whose mean size is under a tenth of their layer's, and zero what they send (Sokar et al.)."""
    with torch.no_grad():
        for k in range(0, len(model) - 1, 2):
            sizes = model[: k + 2](problem.x).abs().mean(dim=0)
            quiet, fresh = sizes <= 0.1 * sizes.mean(), nn.Linear(model[k].in_features, model[k].out_features)
            places = (
                (model[k].weight, quiet, fresh.weight[quiet]),
                (model[k].bias, quiet, fresh.bias[quiet]),
                (model[k + 2].weight, (slice(None), quiet), 0),
            )
            for parameter, where, values in places:
                parameter[where] = values
                for name in ("exp_avg", "exp_avg_sq"):
                    optimizer.state[parameter][name][where] = 0
    return adam(problem, model, optimizer)


def swim(problem: Problem, model: nn.Sequential, _: Any) -> Stepper:
    """Sample the same hidden layers from pairs of points, and solve for the readout. It takes no steps."""
    from swimnetworks import Dense, Linear

    x, y, seed = problem.x.double().numpy(), problem.y.double().numpy(), torch.initial_seed()
    y = np.eye(model[-1].out_features)[problem.y] if problem.classifies else y
    for k, layer in enumerate(model.double()[::2]):
        settings = {"activation": "tanh", "parameter_sampler": "tanh", "random_seed": seed + k}
        found = Linear() if layer is model[-1] else Dense(layer_width=layer.out_features, **settings)
        x = found.fit(x, y).transform(x)
        layer.weight.data, layer.bias.data = torch.tensor(found.weights.T), torch.tensor(found.biases[0])
    return lambda: None


METHODS: dict[str, Callable[[Problem, nn.Sequential, Any], Stepper]] = {
    "carry on": adam,
    "revive": revive,
    "L-BFGS": lbfgs,
    "revive, L-BFGS": functools.partial(lbfgs, revives=True),
    "LM": levenberg_marquardt,
    "restart": restart,
    "ReDo": redo,
    "swim": swim,
}


def run(problem: Problem, seed: int, steps: int, methods: list[str]) -> dict[str, Any]:
    torch.manual_seed(seed)
    stuck = problem.network()
    stuck_optimizer = torch.optim.Adam(stuck.parameters(), RATE)
    step = adam(problem, stuck, stuck_optimizer)
    for _ in range(STUCK_AT):
        step()
    reasons = condensation.diagnose(stuck, optimizer=stuck_optimizer, **problem.arguments).reasons
    row: dict[str, Any] = {"reason": [*reasons, "none"][0], "stuck": problem.error(stuck)}
    budget = None
    for name in ["carry on", *(name for name in methods if name != "carry on")]:
        if (name == "swim" and problem.residual) or (name == "LM" and problem.classifies):
            continue
        model, optimizer = copy.deepcopy((stuck, stuck_optimizer))
        start, count = time.process_time(), 0
        step = METHODS[name](problem, model, optimizer)
        if name == "revive, L-BFGS":
            row |= {"chosen": model.chosen, "cost": (time.process_time() - start) / budget}
        while name != "swim" and (count < steps if budget is None else time.process_time() - start < budget):
            step()
            count += 1
        budget = budget or time.process_time() - start
        row[name] = problem.error(model)
    return row


def table(rows: dict[str, list[dict[str, Any]]], methods: list[str]) -> str:
    lines = [f"| Problem | First reason | {' | '.join(methods)} |", "|---" * (len(methods) + 2) + "|"]
    for name, runs in rows.items():
        named = ", ".join(dict.fromkeys(one["reason"] for one in runs))
        medians = [
            f"{np.median([one[method] for one in runs]):.2g}" if method in runs[0] else "-" for method in methods
        ]
        lines.append(f"| {name} | {named} | {' | '.join(medians)} |")
    runs = [one for problem in rows.values() for one in problem]
    for alone, revived in ("carry on", "revive"), ("L-BFGS", "revive, L-BFGS"):
        if {alone, revived} <= set(methods):
            gains = np.array([one[alone] / one[revived] for one in runs])
            of_rank = gains[[one["reason"] == "rank" for one in runs]]
            lines.append(
                f"\nAgainst {alone!r}, {revived!r} gains a median {np.median(of_rank):.1f} in the {len(of_rank)} runs "
                f"whose first reason is rank. In the worst run of all it multiplies the error by {1 / gains.min():.2f}."
            )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("half", choices=("settled", "held"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--problems", nargs="+", choices=[*SETTLED_ON, *HELD_BACK])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    FOLDER.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[dict[str, Any]]] = {}
    for title, make in (SETTLED_ON if options.half == "settled" else HELD_BACK).items():
        for number in range(options.seeds if title in (options.problems or [title]) else 0):
            path = FOLDER / f"{title}, {number}, {options.steps} steps, {len(options.methods)} methods.json"
            if not path.exists():
                path.write_text(json.dumps(run(make(), number, options.steps, options.methods)))
            results.setdefault(title, []).append(json.loads(path.read_text()))
    print(table(results, options.methods))
