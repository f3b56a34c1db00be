"""How well are the drops and the lines of deep models foretold?

Usage: python benchmarks/deep.py {drops,lines,table,speed,million} [--start N] [--count N] [--out FILE]

  drops  `forecast_model` beside torch.optim.SGD from the same weights
  lines  `predict_layers` beside training under SGD and Adam, and planted wrong lines
  table  the figures by family, from the rows that the first two have added to FILE
  speed  long runs and long plateaus
  million  the time and the memory for a million weights

Each model's row is added to FILE as it ends, and a model that has a row is not run again.
"""

import argparse
import json
import resource
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from deep_models import FAMILIES, Problem, draw
from forecast import errors, timed
from torch import nn

import condensation as c
from condensation.analysis.orientations import neuron_directions

STEPS, MOST_ADAM_STEPS = 10_000, 5000


def trained(problem: Problem, model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> np.ndarray:
    losses = []
    for _ in range(steps + 1):
        optimizer.zero_grad()
        loss = problem.loss(model)
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
    return np.array(losses)


def drops(problem: Problem) -> dict[str, Any]:
    """The start is such that the first plateau should take a few thousand steps, by its law."""
    momentum = float(problem.rng.choice([0, 0, 0.5, 0.9]))
    rate = 10 ** problem.rng.uniform(-1.9, -1.4) / (3 if problem.residual else 1)
    gain = (75 * rate) ** (-1 / (problem.path - 2)) / 3 if problem.path > 2 else 10 ** problem.rng.uniform(-6, -3)
    model = problem.start(min(gain * (0.1 if problem.path == 3 else 1.4), 0.6) / problem.width**0.5)
    optimizer = torch.optim.SGD(model.parameters(), rate * (1 - momentum), momentum)
    found = c.forecast_model(model, optimizer=optimizer, steps=STEPS, **problem.arguments)
    row = errors(found, trained(problem, model, optimizer, int(1.04 * STEPS)))
    return row | {"unstable": found.unstable_step, "stepped": found.n_stepped / STEPS, "stop": found.stop}


def rows_of(layer: nn.Module) -> np.ndarray:
    parts = [layer.weight.flatten(1)] + ([] if layer.bias is None else [layer.bias[:, None]])
    return torch.cat(parts, dim=1).detach().numpy().copy()


def long_directions(w: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(w, axis=1)
    return (w / np.maximum(sizes, 1e-300)[:, None])[sizes >= 0.1 * sizes.max()]


def median_angle(u: np.ndarray, lines: np.ndarray) -> float:
    return float(np.median(np.degrees(np.arccos(np.abs(u @ lines.T).max(axis=1, initial=0).clip(0, 1)))))


def has_condensed(u: np.ndarray, width: int) -> bool:
    """Tell whether a quarter as many lines as the layer has neurons hold two thirds of its long ones, within 5°."""
    near, held = np.abs(u @ u.T) >= np.cos(np.radians(5)), np.zeros(len(u), dtype=bool)
    for _ in range(width // 4):
        held |= near[(near & ~held).sum(axis=1).argmax()]
    return bool(held.mean() >= 2 / 3)


def adams_stage(problem: Problem, model: nn.Module, optimizer: torch.optim.Optimizer) -> bool:
    """Train until the output varies by 2% of the targets' spread, or an equation's loss has fallen by 2%."""
    first = problem.loss(model).item()
    y = problem.y if problem.y is None or problem.y.is_floating_point() else nn.functional.one_hot(problem.y).double()
    for _ in range(MOST_ADAM_STEPS):
        if y is None and problem.loss(model) < 0.98 * first:
            return True
        if y is not None and model(problem.x).var(dim=0).sum() > 0.02**2 * y.var(dim=0).sum():
            return True
        trained(problem, model, optimizer, 0)
    return False


def turned(lines: np.ndarray, degrees: float, rng: np.random.Generator) -> np.ndarray:
    across = rng.standard_normal(lines.shape)
    across -= lines * (across * lines).sum(axis=1, keepdims=True)
    return lines + np.tan(np.radians(degrees)) * across / np.linalg.norm(across, axis=1, keepdims=True)


def planted(found: c.LayerPredictions, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Give each layer's lines a fault: all turned by 8°, a false one added, or the fullest of several dropped."""
    wrong = {}
    for name, layer in found.items():
        if layer.n_lines and layer.lines.shape[1] > 1:
            faults = [turned(layer.lines, 8, rng), np.vstack([layer.lines, turned(layer.lines[:1], 30, rng)])]
            faults += [np.delete(layer.lines, layer.shares.argmax(), axis=0)] if layer.n_lines > 1 else []
            wrong[name] = faults[rng.integers(len(faults))]
    return wrong


def lines(problem: Problem) -> dict[str, Any]:
    """Under Adam the loop above trains. Under SGD no fixed rate crosses these plateaus, so `verify_layers` does."""
    row, rng = {}, problem.rng
    planted_under = rng.choice(["SGD", "Adam"])
    for name in ("SGD", "Adam"):
        model = problem.start(10 ** (rng.uniform(-4, -2.5) if name == "SGD" else rng.uniform(-5, -3)))
        eps = 1e-100 if "no biases" in problem.about else 1e-8  # without biases, torch's default stalls a deep net
        optimizer = "gd" if name == "SGD" else torch.optim.Adam(model.parameters(), 10 ** rng.uniform(-4, -3), eps=eps)
        check, seconds = timed(c.verify_layers, model, optimizer=optimizer, **problem.arguments)
        found, controls = check.predicted, {}
        if name == planted_under and (wrong := planted(found, rng)):
            control = c.verify_layers(model, optimizer=optimizer, prediction=wrong, **problem.arguments)
            controls = {layer: control.layers[layer].verdict for layer in wrong}
        if name == "Adam":
            adams_stage(problem, model, optimizer)
        row[name] = []
        for layer, prediction in found.items():
            w = (
                neuron_directions(check.layers[layer].observed)
                if name == "SGD"
                else rows_of(model.get_submodule(layer))
            )
            u = long_directions(w)
            row[name].append(
                {
                    "layer": layer,
                    "lines": prediction.n_lines,
                    "status": prediction.status,
                    "is_warned": any(type(note).__name__ == "Doubt" for note in (*prediction.notes, *found.notes)),
                    "angle": median_angle(u, prediction.lines),
                    "has_condensed": check.layers[layer].growth >= 2 and has_condensed(u, problem.width),
                    "verdict": check.layers[layer].verdict,
                    "reason": check.layers[layer].reason,
                    "control": controls.get(layer),
                    "seconds": round(seconds, 1),
                }
            )
    return row


def run(study: str, numbers: range, path: Path) -> None:
    done = {row["number"] for row in stored(path, study)}
    for number in (number for number in numbers if number not in done):
        problem, start = draw(number), time.perf_counter()
        row = {"study": study, "number": number, "family": problem.family, "about": problem.about}
        row |= (drops if study == "drops" else lines)(problem)
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(row | {"seconds": round(time.perf_counter() - start, 1)}), file=file)


def stored(path: Path, study: str) -> list[dict[str, Any]]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines()) if path.exists() else []
    return [row for row in rows if row["study"] == study]


def by_family(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    return {family: [row for row in rows if row["family"] == family] for family in FAMILIES} | {"all": rows}


def table(path: Path) -> None:
    print("| Family | Models | With a drop | Every drop within 3% | Drops | Worst drop, median | Steps taken singly |")
    for family, rows in by_family(stored(path, "drops")).items():
        if dropping := [row for row in rows if row["drops"] or row["curve"] > 0.02]:
            holding = sum(row["step"] <= 0.03 and row["curve"] <= 0.02 for row in dropping)
            cells = len(rows), len(dropping), holding, sum(row["drops"] for row in rows)
            typical, stepped = np.median([row["step"] for row in dropping]), np.mean([row["stepped"] for row in rows])
            print(f"| {family} | {' | '.join(map(str, cells))} | {typical:.2%} | {stepped:.0%} |")
    for optimizer in ("SGD", "Adam"):
        headings = "Layers | Unwarned lines | Within 5° | Condensed | Of those, unwarned | Confirmed | Refuted"
        print(f"\n| {optimizer} | {headings} |")
        for family, rows in by_family(stored(path, "lines")).items():
            layers = [layer for row in rows for layer in row[optimizer]]
            sure = [layer for layer in layers if layer["lines"] and not layer["is_warned"]]
            cells = [len(layers), len(sure), sum(layer["angle"] <= 5 for layer in sure)]
            cells += [sum(layer["has_condensed"] for layer in some) for some in (layers, sure)]
            cells += [sum(layer["verdict"] == verdict for layer in layers) for verdict in ("confirmed", "refuted")]
            print(f"| {family} | {' | '.join(map(str, cells))} |")
        controls = [layer["control"] for layer in layers if layer["control"]]
        print("Planted faults:", {verdict: controls.count(verdict) for verdict in sorted(set(controls))})


def plateau_seconds(model: nn.Module, steps: float, settings: dict[str, Any]) -> float:
    """Time a forecast that ends halfway down the first drop, which comes within about so many steps."""
    first = next(one for one in c.forecast_model(model, steps=1.1 * steps // 1, **settings).plateaus if one.drop_step)
    return timed(c.forecast_model, model, steps=first.drop_step, **settings)[1]


def speed() -> None:
    print("| Model | Drops | Worst drop | Forecast | torch | Ratio | Plateau of 1e5 | Of 1e9 |")
    c.forecast_model(draw(0).start(0.1), lr=0.01, steps=100, **draw(0).arguments)  # SymPy and SciPy load once
    smooth = (problem for problem in map(draw, range(1000, 1100)) if "relu" not in problem.about and problem.path > 2)
    for problem in {problem.family: problem for problem in reversed(list(smooth))}.values():
        settings = {"lr": 0.01, **problem.arguments}
        first = c.forecast_model(problem.start(0.03), steps=1, **settings)
        starts = {steps: problem.start(0.03 * first.start_for(steps) / first.init_std) for steps in (3e4, 1e5, 1e9)}
        found, ours = timed(c.forecast_model, starts[3e4], steps=100_000, **settings)
        losses, theirs = timed(trained, problem, starts[3e4], torch.optim.SGD(starts[3e4].parameters(), 0.01), 100_000)
        row = errors(found, losses)
        costs = [f"{plateau_seconds(starts[steps], steps, settings):.2f} s" for steps in (1e5, 1e9)]
        cells = f"{row['drops']} | {row['step']:.2%} | {ours:.1f} s | {theirs:.0f} s | {theirs / ours:.0f}"
        print(f"| {problem.family}: {problem.about} | {cells} | {' | '.join(costs)} |", flush=True)


def million() -> None:
    model = nn.Sequential(nn.Linear(4, 1000), nn.Tanh(), nn.Linear(1000, 1000), nn.Tanh(), nn.Linear(1000, 1))
    x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    data, size = (x, x[:, 0].sin() + x[:, 1] / 2), sum(one.numel() for one in model.parameters())
    c.init_small_(model, std=1e-5, rng=0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found, seconds = timed(c.forecast_model, model, data, lr=0.05, steps=100_000)
    copies = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / (8 * size)  # on Linux
    print(f"{size:,} weights: {seconds:.0f} s, and the peak memory rose by {copies:.0f} float64 copies\n{found}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["drops", "lines", "table", "speed", "million"])
    parser.add_argument("--start", type=int, default=1001, help="the number of the first model")
    parser.add_argument("--count", type=int, default=105)
    parser.add_argument("--out", type=Path, default=Path("out/deep.jsonl"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", c.CondensationWarning)
    options.out.parent.mkdir(exist_ok=True)
    if options.study in ("drops", "lines"):
        run(options.study, range(options.start, options.start + options.count), options.out)
    else:
        {"table": lambda: table(options.out), "speed": speed, "million": million}[options.study]()
