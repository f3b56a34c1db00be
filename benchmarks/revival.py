"""Does reviving a stuck network beat the other things that one could do with the same processor time?

Usage: python benchmarks/revival.py {settled,held} [--seeds N] [--steps N] [--methods NAME ...] [--problems NAME ...]

Each network takes 500 steps of Adam at 1e-3, in float32. Each method then gets the processor time of --steps more, and
is judged on held-out points. "swim" needs `pip install swimnetworks`.
"""

import argparse
import copy
import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stuck_problems import HELD_BACK, SETTLED_ON, Problem
from torch import nn

import condensation

STUCK_AT, RATE, HELPS = 500, 1e-3, 2.0
Stepper = Callable[[], object]


def adam(problem: Problem, model: nn.Module, optimizer: Any = None) -> Stepper:
    optimizer = optimizer or torch.optim.Adam(model.parameters(), RATE)

    def step() -> None:
        optimizer.zero_grad()
        problem.loss(model).backward()
        optimizer.step()

    return step


def revive(problem: Problem, model: nn.Sequential, optimizer: Any) -> Stepper:
    revival = condensation.revive_(model, optimizer=optimizer, rng=torch.initial_seed(), **problem.arguments)
    model.chosen = revival.chosen
    return adam(problem, model, optimizer)


def lbfgs(problem: Problem, model: nn.Sequential, _: Any = None) -> Stepper:
    settings = {"history_size": 50, "tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(model.double().parameters(), **settings)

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
    "fresh Adam": lambda problem, model, _: adam(problem, model),
    "L-BFGS": lbfgs,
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
    diagnosis = condensation.diagnose(stuck, **problem.arguments)
    row: dict[str, Any] = {"seed": seed, "cause": diagnosis.cause, "stuck": problem.error(stuck)}
    row["floors"] = [float(f"{one:.3g}") for one in (diagnosis.loss, diagnosis.floor, diagnosis.fresh_floor)]
    budget = None
    for name in ["carry on", *(name for name in methods if name != "carry on")]:
        if name == "swim" and problem.residual:
            continue
        model, optimizer = copy.deepcopy((stuck, stuck_optimizer))
        start, count = time.process_time(), 0
        step = METHODS[name](problem, model, optimizer)
        if name == "revive":
            row |= {"chosen": model.chosen, "cost": (time.process_time() - start) / budget}
        while name != "swim" and (count < steps if budget is None else time.process_time() - start < budget):
            step()
            count += 1
        budget = budget or time.process_time() - start
        row[name] = problem.error(model)
    return row


def table(rows: dict[str, list[dict[str, Any]]], methods: list[str]) -> str:
    lines = [f"| Problem | Cause | {' | '.join(methods)} |", "|---" * (len(methods) + 2) + "|"]
    for name, runs in rows.items():
        named = ", ".join(dict.fromkeys(one["cause"] for one in runs))
        medians = [
            f"{np.median([one[method] for one in runs]):.2g}" if method in runs[0] else "-" for method in methods
        ]
        lines.append(f"| {name} | {named} | {' | '.join(medians)} |")
    runs = [one for problem in rows.values() for one in problem if "revive" in one]
    gains = np.array([one["carry on"] / one["revive"] for one in runs])
    causes = np.array([one["cause"] for one in runs])
    is_rank, is_hopeful = causes == "rank", causes != "other"
    if is_rank.any():
        lines.append(
            f'\nIn the {is_rank.sum()} runs said to be "rank", the median gain is {np.median(gains[is_rank]):.1f}.'
        )
    if runs:
        right = np.sum(is_hopeful == (gains >= HELPS))
        lines.append(f"The cause foretold whether the gain reached {HELPS:g} in {right} of {len(runs)} runs.")
        lines.append(f"In the worst single run, revival multiplied the error by {1 / gains.min():.2f}.")
        lines.append(f"A revival took a median {np.median([one['cost'] for one in runs]):.0%} of the time.")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("half", choices=("settled", "held"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--problems", nargs="+", choices=[*SETTLED_ON, *HELD_BACK])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    results: dict[str, list[dict[str, Any]]] = {}
    for title, make in (SETTLED_ON if options.half == "settled" else HELD_BACK).items():
        for number in range(options.seeds if title in (options.problems or [title]) else 0):
            results.setdefault(title, []).append(run(make(), number, options.steps, options.methods))
            print(json.dumps({"problem": title} | results[title][-1]), file=sys.stderr, flush=True)
    print(table(results, options.methods))
