"""Does ``diagnose`` name the reason that was planted, and does its advice help?

Usage: python benchmarks/diagnosis.py {settled,held} [--only NUMBER ...] [--no-advice]

Each run is kept in out/diagnosis as it ends, so the command can be stopped and started again, or run twice at once with
other numbers. Delete a run's .json file to diagnose it again; its .pt file holds the stuck weights.
"""

import argparse
import copy
import json
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from planted_runs import HELD_FROM, KINDS, Run, planted, recipe_of
from recipes import STEPS, Network, Recipe
from revival import lbfgs
from torch import nn

import condensation as c

FOLDER = Path("out/diagnosis")
N_RUNS = 4 * len(KINDS)  # in each half
IN_CODE = "no_gradient", "out_of_range", "linear", "shape"
WIDER, LOOKS = 48, 5


def stuck_run(number: int) -> Run | None:
    path = FOLDER / f"{number}.pt"
    if not path.exists():
        run = planted(number)
        states = run and [part.state_dict() for part in (run.model, nn.ModuleList(run.model.hidden), run.optimizer)]
        torch.save(run and (run.attempt, run.steps_to_drop, states), path)
    if (kept := torch.load(path)) is None:
        return None
    attempt, steps_to_drop, states = kept
    kind, recipe = recipe_of(number, attempt)
    model = Network(recipe)
    optimizer = recipe.new_optimizer(model)
    for part, state in zip((model, nn.ModuleList(model.hidden), optimizer), states, strict=True):
        part.load_state_dict(state)
    return Run(kind, recipe, model, optimizer, attempt, steps_to_drop)


def follow(run: Run, found: c.Diagnosis) -> tuple[Recipe, nn.Module, Callable[[], object]]:
    """Do what the first remedy says. A fault in the code is only found if the reason points to it."""
    recipe, reason, (model, optimizer) = run.recipe, found.reasons[0], copy.deepcopy((run.model, run.optimizer))
    changes = None
    if reason in IN_CODE and reason == run.kind:
        changes = recipe.mend
    elif reason == "input_scale" or "Whiten" in found.advice:
        changes = {"inputs": "standardised" if reason == "input_scale" else "whitened"}
    elif found.advice.startswith("Start again"):
        changes = {}
    elif "wider" in found.advice:
        changes = {"widths": tuple(max(width, WIDER) for width in recipe.widths)}
    if changes is not None:
        recipe = replace(recipe, **changes)
        model = Network(recipe)
        optimizer = recipe.new_optimizer(model)
    if "LBFGS" in found.advice or "for L-BFGS" in found.advice:
        return recipe, model, lbfgs(recipe, model, revives="`revive_`" in found.advice)
    if reason == "term_scale":
        recipe = replace(recipe, factors=tuple(np.multiply(recipe.factors or 1, found.term_factors)))
        optimizer = recipe.new_optimizer(model)
    if reason in ("rank", "readout", "rate", "saddle") and found.lr:
        factor = found.lr / optimizer.param_groups[0]["lr"]
        for group in optimizer.param_groups:
            group["lr"] *= factor
    if "`revive_`" in found.advice:
        model.chosen = c.revive_(model, optimizer=optimizer, **recipe.arguments).chosen
    return recipe, model, lambda: recipe.step(model, optimizer)


def error_after(recipe: Recipe, model: nn.Module, step: Callable[[], object], until: float) -> float:
    """Under Adam the error jumps about, so this is its median over the last few steps."""
    while time.process_time() < until:
        step()
    errors = []
    for _ in range(LOOKS):
        errors.append(recipe.problem.error(model))
        step()
    return float(np.median(errors))


def measured(run: Run, *, follows_advice: bool) -> dict[str, Any]:
    recipe, twin = run.recipe, copy.deepcopy((run.model, run.optimizer))
    n_timed, start = STEPS // 20, time.process_time()
    for _ in range(n_timed):
        recipe.step(*twin)
    step_time, start = (time.process_time() - start) / n_timed, time.process_time()
    found = c.diagnose(run.model, optimizer=run.optimizer, **recipe.arguments)
    cost = time.process_time() - start
    row = {"kind": run.kind, "reasons": found.reasons, "cost": cost / step_time, "advice": found.advice}
    row |= {"stuck": recipe.problem.error(run.model), "wait": found.wait_steps, "steps_to_drop": run.steps_to_drop}
    if follows_advice and found.reasons and found.reasons[0] != "noise":
        until = time.process_time() + STEPS * step_time - cost
        changed, model, step = follow(run, found)
        row |= {"advised": error_after(changed, model, step, until), "chosen": getattr(model, "chosen", None)}
        until = time.process_time() + (STEPS - n_timed) * step_time
        row["carried on"] = error_after(recipe, twin[0], lambda: recipe.step(*twin), until)
    return row


def table(rows: list[dict[str, Any]]) -> str:
    def cells(title: str, own: list[dict[str, Any]]) -> str:
        right = sum(one["kind"] == [*one["reasons"], "healthy"][0] for one in own)
        gains = np.array([one["carried on"] / one["advised"] for one in own if "advised" in one])
        advice = f"{np.sum(gains >= 2)} of {len(gains)} | {np.median(gains):.2g}" if len(gains) else "- | -"
        costs = [one["cost"] for one in own]
        return f"| {title} | {right} of {len(own)} | {advice} | {np.median(costs):.0f} | {max(costs):.0f} |"

    lines = ["| Planted | Named first | Error halved | Median gain | Median cost | Most |", "|---" * 6 + "|"]
    for kind in dict.fromkeys(KINDS):
        lines += [cells(kind, own)] if (own := [one for one in rows if one["kind"] == kind]) else []
    lines.append(cells("all but healthy", [one for one in rows if one["kind"] != "healthy"]))
    revived = [one["chosen"] != "change nothing" for one in rows if one.get("chosen")]
    return "\n".join([*lines, f"\n`revive_` was advised {len(revived)} times, and declined {revived.count(False)}."])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("half", choices=("settled", "held"))
    parser.add_argument("--only", type=int, nargs="+", default=range(N_RUNS), help=f"of 0 to {N_RUNS - 1}")
    parser.add_argument("--no-advice", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", c.CondensationWarning)
    FOLDER.mkdir(parents=True, exist_ok=True)
    c.diagnose(nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1)), torch.rand(2, 9, 1).unbind())  # for imports
    results = []
    for number in np.add(options.only, HELD_FROM * (options.half == "held")).tolist():
        path = FOLDER / f"{number}.json"
        if not path.exists() and (run := stuck_run(number)):
            torch.manual_seed(number)
            path.write_text(json.dumps(measured(run, follows_advice=not options.no_advice)))
        results += [json.loads(path.read_text())] if path.exists() else []
    print(table(results))
    print(f"{len(options.only) - len(results)} runs could not be planted.")
