"""How well, and how quickly, does a forecast tell what torch.optim.SGD will do?

Usage: python benchmarks/forecast.py {accuracy,seeds,speed,known} [--start N] [--count N]

The networks are trained here, with torch's own activations, losses and optimiser.
  accuracy  drops and levels beside training from the same weights
  seeds     how many real runs an 80% range holds
  speed     long plateaus, beside the torch loop
  known     answers in closed form
"""

import argparse
import json
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

import condensation

SEED, STEPS, REAL_RUNS = 14, 10_000, 100
ACTIVATIONS = {  # name: the torch function, and the range of log₁₀ of the initial scale
    "tanh": (torch.tanh, (-8, -3)),
    "gelu": (nn.functional.gelu, (-8, -3)),
    "softplus": (nn.functional.softplus, (-6, -3)),
    "x tanh x": (lambda z: z * z.tanh(), (-2.7, -1.7)),
    "x^2": (torch.square, (-2.7, -1.7)),
    "relu(x)^2": (lambda z: z.relu().square(), (-2.5, -1.7)),
    "x^2 tanh x": (lambda z: z.square() * z.tanh(), (-1.7, -1.2)),
    "relu": (torch.relu, (-7, -3)),
    "leaky_relu": (nn.functional.leaky_relu, (-7, -3)),
    "abs": (torch.abs, (-7, -3)),
}


def draw(number: int) -> tuple[str, tuple[np.ndarray, np.ndarray], dict[str, Any], dict[str, Any]]:
    """Return an activation, data from a noisy teacher, the settings of the run, and those of its start."""
    rng = np.random.default_rng([SEED, number])
    act = list(ACTIVATIONS)[number % len(ACTIVATIONS)]
    x = rng.standard_normal((int(rng.integers(40, 101)), int(rng.choice([1, 2, 4, 6]))))
    kind = rng.choice(["one output", "three outputs", "classes"], p=[0.6, 0.2, 0.2])
    hidden = np.sin(x @ rng.standard_normal((x.shape[1], 4)) * 1.2 / np.sqrt(x.shape[1]) + rng.uniform(0, 6, 4))
    y = (hidden * [1, 0.6, 0.4, 0.2]) @ rng.standard_normal((4, 1 if kind == "one output" else 3))
    y = y / y.std() + 0.05 * rng.standard_normal(y.shape)
    if kind == "classes":
        y = np.eye(3)[(y - y.mean(axis=0)).argmax(axis=1)]
    momentum = float(rng.choice([0, 0, 0.5, 0.9]))
    run = {
        "lr": (1 - momentum) * 10 ** rng.uniform(-2.3, -1.4),
        "momentum": momentum,
        "weight_decay": float(rng.choice([0, 0, 0, 1e-4])),
        "loss": "cross_entropy" if kind == "classes" else "mse",
        "output_bias": bool(rng.random() < 0.3),
    }
    start = {"width": int(rng.choice([8, 20, 32])), "init_std": 10 ** rng.uniform(*ACTIVATIONS[act][1])}
    return act, (x, y), run, start


def gaussian(data: Any, start: dict[str, Any], number: int, *count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([SEED, number, 1])
    sizes = data[0].shape[1] + 1, data[1].shape[1]
    w, a = (start["init_std"] * rng.standard_normal((*count, start["width"], size)) for size in sizes)
    return w, a


def trained(act: str, data: Any, run: dict[str, Any], w: np.ndarray, a: np.ndarray, steps: int) -> np.ndarray:
    """Return the loss at each step. With a first axis of networks, one optimiser trains each of them alone."""
    x, y = torch.tensor(np.column_stack([data[0], np.ones(len(data[0]))])), torch.tensor(data[1])
    hidden, readout = nn.Parameter(torch.tensor(w)), nn.Parameter(torch.tensor(a))
    bias = nn.Parameter(y.new_zeros(*w.shape[:-2], 1, y.shape[1]))
    optimizer = torch.optim.SGD([hidden, readout, bias], run["lr"], run["momentum"], weight_decay=run["weight_decay"])
    criterion = nn.functional.mse_loss if run["loss"] == "mse" else nn.functional.cross_entropy
    criterion = criterion if w.ndim == 2 else torch.vmap(criterion, in_dims=(0, None))
    losses = []
    for _ in range(steps + 1):
        output = ACTIVATIONS[act][0](x @ hidden.mT) @ readout
        loss = criterion(output + bias if run["output_bias"] else output, y)
        losses.append(loss.tolist())
        optimizer.zero_grad()
        (loss if w.ndim == 2 else loss.sum()).backward()
        optimizer.step()
    return np.array(losses)


def first_below(losses: np.ndarray, level: Any) -> np.ndarray:
    return np.where((losses <= level).any(axis=0), (losses <= level).argmax(axis=0), np.inf)


def errors(found: Any, losses: np.ndarray) -> dict[str, Any]:
    """Return the worst error of a drop's step and of a level, and of the whole curve, to catch an unforeseen drop."""
    drops = [one for one in found.plateaus if one.drop_step is not None]
    steps = [abs(one.drop_step / first_below(losses, one.drop_loss) - 1) for one in drops]
    levels = [abs(one.level - losses[(one.start + one.end) // 2]) for one in found.plateaus]
    at = np.arange(found.steps[-1] + 1)
    best, forecast = np.fmin.accumulate(losses)[at], np.minimum.accumulate(found.loss)
    early, late = (np.interp(shifted, found.steps, forecast) for shifted in (0.97 * at - 1, 1.03 * at + 1))
    return {
        "drops": len(drops),
        "step": float(max(steps, default=0)),
        "level": float(max(levels, default=0) / losses[0]),
        "curve": float(np.max([best - early, late - best], initial=0) / losses[0]),
    }


def accuracy(numbers: range) -> None:
    rows = []
    for number in numbers:
        act, data, run, start = draw(number)
        w, a = gaussian(data, start, number)
        found = condensation.forecast(act, data, initial=(w, a), steps=STEPS, **run)
        row = errors(found, trained(act, data, run, w, a, int(1.04 * STEPS)))
        row["holds"] = row["step"] <= 0.03 and max(row["level"], row["curve"]) <= 0.02
        row |= {"number": number, "act": act, "unstable": found.unstable_step, "stepped": found.n_stepped / STEPS}
        rows.append(row | run)
        print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    groups = {act: [row for row in rows if row["act"] == act] for act in ACTIVATIONS}
    groups |= {name: [row for row in rows if row[name]] for name in ("momentum", "weight_decay")}
    groups |= {"cross-entropy": [row for row in rows if row["loss"] != "mse"], "all": rows}
    print("| Problems | Count | Hold | Drops | Worst drop, median | Worst drop | Worst level | Steps taken singly |")
    print("|---|---|---|---|---|---|---|---|")
    for name, group in groups.items():
        of = {key: [row[key] for row in group] for key in rows[0]}
        if group:
            print(
                f"| {name} | {len(group)} | {sum(of['holds'])} | {sum(of['drops'])} | {np.median(of['step']):.2%} | "
                f"{max(of['step']):.1%} | {max(of['level']):.2%} | {np.mean(of['stepped']):.0%} |"
            )
    print("Of those with a drop:", sum(row["holds"] for row in rows if row["drops"]), "hold")
    print("Without a drop:", [row["number"] for row in rows if not row["drops"]])
    print("Rate said to be too large:", [row["number"] for row in rows if row["unstable"] is not None])
    print("Misses:", *(json.dumps(row) for row in rows if not row["holds"]), sep="\n")


def seeds(numbers: range) -> None:
    """A range is tested if it ends within the steps that are trained."""
    steps, held = 5000, {"first drop": [], "later drops": []}
    for number in numbers:
        act, data, run, start = draw(number)
        found = condensation.forecast(act, data, steps=steps, rng=number, **run, **start)
        tested = [(k, ends) for k, ends in enumerate(found.spread.drop_steps) if ends[1] < steps]
        if not tested:
            continue
        last = int(max(ends[1] for _, ends in tested)) + 1
        losses = trained(act, data, run, *gaussian(data, start, number, REAL_RUNS), last)
        for k, (low, high) in tested:
            real = first_below(losses, found.plateaus[k].drop_loss)
            held["later drops" if k else "first drop"].append(float(np.mean((low <= real) & (real <= high))))
            print(
                number, act, k, low, high, held["later drops" if k else "first drop"][-1], file=sys.stderr, flush=True
            )
    for name, parts in held.items():
        within = sum(0.7 <= part <= 0.9 for part in parts)
        print(f"{name}: {len(parts)} ranges hold {np.mean(parts):.0%} of real runs; {within} of them hold 70 to 90%")


def timed(function: Any, *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def speed(_: range) -> None:
    rng = np.random.default_rng(SEED)
    x = rng.standard_normal((200, 6))
    z = x @ np.linalg.qr(rng.standard_normal((6, 3)))[0]
    run = {"lr": 0.01, "momentum": 0.0, "weight_decay": 0.0, "loss": "mse", "output_bias": False}
    print("| Activation | Width | Drops | Worst drop | Forecast | torch | Ratio | Plateau of 1e5 | Of 1e9 |")
    print("|---|---|---|---|---|---|---|---|---|")
    for act, order, width, std in (("x tanh x", 2, 20, 1e-3), ("x^2", 2, 50, 3e-4), ("x^2 tanh x", 3, 20, 1e-2)):
        data = x, ACTIVATIONS[act][0](torch.tensor(z)).numpy() @ [[1.0], [-0.5], [0.25]]
        w, a = gaussian(data, {"width": width, "init_std": std}, 0)
        condensation.forecast(act, data, initial=(w, a), steps=100, **run)  # SymPy and SciPy load once
        found, ours = timed(condensation.forecast, act, data, initial=(w, a), steps=100_000, **run)
        losses, theirs = timed(trained, act, data, run, w, a, 100_000)
        row = errors(found, losses)
        costs = []
        for length in (1e5, 1e9):
            shrunk = (found.escape_step / length) ** (1 / (order - 1))
            initial = shrunk * w, shrunk * a
            long, cost = timed(condensation.forecast, act, data, initial=initial, steps=int(1.2 * length), **run)
            assert abs(long.escape_step / length - 1) < 0.1
            costs.append(f"{cost:.2f} s")
        cells = f"{row['drops']} | {row['step']:.2%} | {ours:.2f} s | {theirs:.0f} s | {theirs / ours:.0f}"
        print(f"| {act} | {width} | {cells} | {' | '.join(costs)} |", flush=True)


def known(_: range) -> None:
    # Saxe: on white inputs, a balanced mode of strength s follows s/(1 + (s/u₀ − 1)·exp(−2st)).
    strengths, size, lr = np.array([3.0, 1.5, 0.5]), 1e-6, 1e-3
    x = np.sqrt(3) * np.eye(3)
    found = condensation.forecast("x", (x, x * strengths), lr=lr, initial=(size * np.eye(3),) * 2, bias=False)
    times = found.steps[:, None] * lr * 2 / 3
    modes = strengths / (1 + (strengths / size**2 - 1) * np.exp(-2 * strengths * times))
    exact = ((strengths - modes) ** 2).mean(axis=1)
    halfway = np.log((strengths / size**2 - 1) * (np.sqrt(2) - 1)) / (2 * strengths) / (lr * 2 / 3)
    print("Saxe: drops at", [one.drop_step for one in found.plateaus], "against", halfway.round())
    print(f"      largest gap in the loss: {np.abs(found.loss - exact).max() / exact[0]:.2%} of the first")

    data = condensation.read_data("sample:fig5")
    w, a = gaussian((data.x, data.y), {"width": 10, "init_std": 1.0}, 0)
    scales = 10.0 ** -np.arange(4, 9, 2)
    for order, act in enumerate(("tanh", "x tanh x", "x^2 tanh x"), 1):
        runs = [condensation.forecast(act, data, lr=1e-3, initial=(s * w, s * a)) for s in scales]
        escapes = np.array([float(run.escape_step) for run in runs])
        if order == 1:
            strength = np.hypot(np.mean(data.x * data.y), np.mean(data.y))
            print(f"{act}: steps per ln(1/std) {np.polyfit(-np.log(scales), escapes, 1)[0]:.0f}", end=" ")
            print(f"against 1/(2·lr·|F|) = {1 / (2e-3 * strength):.0f}")
        else:
            print(f"{act}: exponent of std {np.polyfit(np.log(scales), np.log(escapes), 1)[0]:.4f} against {1 - order}")

    # Modular addition of shifted copies of one template (Kunin et al., Alternating Gradient Flows).
    modulus, sizes = 7, {2: 1.0, 3: 0.6, 1: 0.35}
    template = sum(size * np.cos(2 * np.pi * k * np.arange(modulus) / modulus) for k, size in sizes.items())
    code = np.array([np.roll(template, shift) for shift in range(modulus)])
    first, second = np.divmod(np.arange(modulus**2), modulus)
    data = np.hstack([code[first], code[second]]), code[(first + second) % modulus]
    found = condensation.forecast("x^2", data, lr=2e-3, width=18, init_std=1e-3, bias=False, n_runs=1)
    powers = [np.abs(np.fft.rfft(one.direction.reshape(2, -1))).sum(axis=0) for one in found.plateaus if one.drop_step]
    print("Modular addition: frequencies of the drops", [int(power.argmax()) for power in powers], "against", [*sizes])


if __name__ == "__main__":
    studies = {"accuracy": (accuracy, 100), "seeds": (seeds, 30), "speed": (speed, 0), "known": (known, 0)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--start", type=int, default=100, help="the number of the first problem")
    parser.add_argument("--count", type=int, help="default: 100 for accuracy, 30 for seeds")
    options = parser.parse_args()
    study, count = studies[options.study]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    study(range(options.start, options.start + (options.count or count)))
