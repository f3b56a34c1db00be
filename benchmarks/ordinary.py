"""How close do neurons come to the prediction in ordinary training, and did we warn where they do not?

Usage: python benchmarks/ordinary.py {ordinary,minibatch,kernels} [--start N] [--count N] [--jobs N]

The networks are plain torch modules, trained here by torch's optimisers. None of the package's training code is used.
  ordinary   float32, default eps, full and small batches, Adam and SGD with momentum, scales from 1e-2 to 1e-5
  minibatch  Adam with small batches, in steps so small that the limit holds
  kernels    a small CNN on scikit-learn's digits
"""

import argparse
import json
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from agreement import draw, literal
from sklearn.datasets import load_digits
from torch import nn

import condensation
from condensation.analysis.run import read_setup

WIDTH, CLOSE = 50, 5.0
CLAIMS = {"ours": "Ours", "limit": "Full-batch limit", "paper": "Paper's formula"}


class TwoLayers(nn.Module):
    def __init__(self, act: str, inputs: int, outputs: int, output_bias: bool) -> None:
        super().__init__()
        self.act = condensation.as_activation(act)
        self.hidden, self.out = nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, outputs, bias=output_bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(self.act(self.hidden(x)))


def neurons(layer: nn.Module) -> np.ndarray:
    return torch.cat([layer.weight.flatten(1), layer.bias[:, None]], dim=1).detach().double().numpy()


def angle(w: np.ndarray, lines: np.ndarray | None) -> float:
    """Return the median angle to the nearest line, of the longest eight neurons and all within a tenth of the top."""
    if lines is None or not len(lines):
        return np.nan
    sizes = np.linalg.norm(w, axis=1)
    leading = sizes >= min(sizes.max() / 10, np.sort(sizes)[-8])
    cosines = np.abs(w[leading] @ lines.T).max(axis=1) / sizes[leading]
    return float(np.degrees(np.median(np.arccos(cosines.clip(0, 1)))))


def batches(rows: int, size: int | None) -> Iterator[torch.Tensor]:
    while True:
        yield from torch.randperm(rows).split(size or rows)


def trained(
    facts: dict[str, Any], data: Any, optimizer: Callable[..., Any], dtype: torch.dtype, most_steps: int
) -> list[np.ndarray]:
    """Return the neurons at each step, until they stall or the loss is half that of the best constant."""
    torch.manual_seed(facts["number"])
    x = torch.tensor(data[0], dtype=dtype)
    y = torch.tensor(condensation.read_data(data, labels=facts["loss"] == "cross_entropy").y, dtype=dtype)
    model = TwoLayers(facts["act"], x.shape[1], y.shape[1], facts["output_bias"]).to(dtype)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=facts["init_std"])
    classifies = facts["loss"] == "cross_entropy"
    loss = nn.functional.cross_entropy if classifies else nn.functional.mse_loss
    best_constant = (y.mean(dim=0).log() if classifies else y.mean(dim=0)).expand_as(y)
    enough, steps, path = loss(best_constant, y) / 2, optimizer(model.parameters()), []
    for step, rows in zip(range(most_steps), batches(len(x), facts["batch_size"]), strict=False):
        path.append(neurons(model.hidden))
        if step % 20 == 0 and not enough < loss(model(x), y) < torch.inf:
            break
        if step >= 1000 and np.linalg.norm(path[-1]) < 1.1 * np.linalg.norm(path[-1001]):
            break
        steps.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        steps.step()
    return [w for w in path if np.isfinite(w).all()]


def predicted(facts: dict[str, Any], data: Any, **settings: Any) -> tuple[Any, list[str]]:
    shared = {name: facts[name] for name in ("optimizer", "loss", "output_bias")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = condensation.predict_orientations(facts["act"], data, **shared, **settings)
        except condensation.CondensationError as error:
            return None, [str(error)]
    return found, [str(one.message) for one in caught if one.category is condensation.CondensationWarning]


def ordinary(number: int) -> dict[str, Any]:
    facts, data = draw(number)
    rng = np.random.default_rng([1, number])
    adam = facts["optimizer"] == "adam"
    facts |= {"batch_size": [None, 16][rng.integers(2)], "output_bias": bool(rng.integers(2))}
    facts |= {"init_std": 10.0 ** -int(rng.integers(2, 6)), "lr": 10.0 ** -int(rng.integers(2) + (3 if adam else 2))}
    # torch's mse_loss is a mean over the outputs with no ½, so its gradient is this many times ours.
    scale = 1.0 if facts["loss"] == "cross_entropy" else 2 * len(data[0]) / np.size(data[1])
    steps = {"lr": facts["lr"], "adam_eps": 1e-8 / scale} if adam else {"lr": facts["lr"] * scale, "momentum": 0.9}
    start = {"width": WIDTH, "init_std": facts["init_std"], "batch_size": facts["batch_size"], "drop_last": False}
    ours, doubts = predicted(facts, data, **start, **steps)
    limit = predicted(facts, data)[0]
    lines = {"ours": ours and ours.lines, "limit": limit and limit.lines, "paper": None}
    if limit is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lines["paper"] = literal(read_setup(facts["act"], data, loss=facts["loss"]))

    def optimizer(parameters: Any) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, facts["lr"]) if adam else torch.optim.SGD(parameters, facts["lr"], 0.9)

    path = trained(facts, data, optimizer, torch.float32, 20_000)
    path = path[:100] + path[100:1000:5] + path[1000::20]
    facts |= {name: float(np.min([angle(w, claim) for w in path])) for name, claim in lines.items()}
    return facts | {"expected": ours and ours.expected_angle, "doubts": doubts}


def minibatch(number: int) -> dict[str, Any]:
    facts, data = draw(number)
    size = int(np.random.default_rng([2, number]).choice([4, 8, 16]))
    facts |= {"optimizer": "adam", "batch_size": size, "output_bias": False, "init_std": 1e-9}
    if facts["act"] == "tanhshrink":  # x − tanh x has no digits left at 1e-9
        facts["init_std"] = 1e-6
    ours, limit = predicted(facts, data, batch_size=size, drop_last=False)[0], predicted(facts, data)[0]
    if ours is None:
        return facts | {"ours": np.nan, "limit": np.nan}

    def optimizer(parameters: Any) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, facts["init_std"], eps=1e-300)

    last = trained(facts, data, optimizer, torch.float64, 3000)[-1]
    return facts | {"ours": angle(last, ours.lines), "limit": angle(last, limit and limit.lines)}


def median(rows: list[dict[str, Any]], claim: str) -> str:
    known = [row[claim] for row in rows if not np.isnan(row[claim])]
    return f"{np.median(known):.1f}°" if known else "-"


def ordinary_table(rows: list[dict[str, Any]]) -> str:
    groups = {"all": rows}
    for family in sorted({row["family"] for row in rows}):
        groups[family] = [row for row in rows if row["family"] == family]
    for name, optimizer in (("Adam", "adam"), ("SGD", "gd")):
        for batch, size in (("full batches", None), ("batches of 16", 16)):
            groups[f"{name}, {batch}"] = [r for r in rows if (r["optimizer"], r["batch_size"]) == (optimizer, size)]
    for std in sorted({row["init_std"] for row in rows}, reverse=True):
        groups[f"scale {std:.0e}"] = [row for row in rows if row["init_std"] == std]
    groups["no warning"] = quiet = [row for row in rows if not row["doubts"]]
    lines = ["Median closest angle (runs within 5°)", "", f"| Problems | Count | {' | '.join(CLAIMS.values())} |"]
    lines.append("|---|---|---|---|---|")
    for name, group in groups.items():
        cells = [f"{median(group, claim)} ({sum(row[claim] <= CLOSE for row in group)})" for claim in CLAIMS]
        lines.append(f"| {name} | {len(group)} | {' | '.join(cells)} |")
    close = [row for row in rows if row["ours"] <= CLOSE]
    lines += ["", f"Of {len(quiet)} without a warning, {sum(row['ours'] <= CLOSE for row in quiet)} came within 5°."]
    lines.append(f"Of {len(close)} that came within 5°, {sum(bool(row['doubts']) for row in close)} had a warning.")
    lines += [f"{title}: no answer for {sum(np.isnan(row[claim]) for row in rows)}." for claim, title in CLAIMS.items()]
    return "\n".join(lines)


def minibatch_table(rows: list[dict[str, Any]]) -> str:
    lines = [
        "| Family | Answered | Within | Ours | Median | Full-batch limit | Median |",
        "|---|---|---|---|---|---|---|",
    ]
    for family in sorted({row["family"] for row in rows}):
        group = [row for row in rows if row["family"] == family and not np.isnan(row["ours"])]
        bound = 2.0 if family == "p = 1" else 5.0
        cells = [f"{sum(row[claim] <= bound for row in group)} | {median(group, claim)}" for claim in ("ours", "limit")]
        lines.append(f"| {family} | {len(group)} | {bound:g}° | {' | '.join(cells)} |")
    return "\n".join([*lines, "", f"No answer: {sum(np.isnan(row['ours']) for row in rows)}"])


def kernels() -> str:
    """Predict eight 3 × 3 kernels, and compare once they have reached 1e-3, or under Adam grown 2000-fold."""
    digits = load_digits()
    x, y = torch.tensor(digits.images[:, None] / 16), torch.tensor(digits.target)
    readouts = {
        "mean pooling": lambda: (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)),
        "2 × 2 pooling": lambda: (nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8 * 9, 10)),
        "dense": lambda: (nn.Flatten(), nn.Linear(8 * 36, 10)),
    }
    lines = ["| Readout | Optimiser | Start | Gap | Steps | Angle |", "|---|---|---|---|---|---|"]
    for name, readout in readouts.items():
        for optimizer, std in (("gd", 1e-12), ("gd", 1e-40), ("adam", 1e-7)):
            model = condensation.init_small_(
                nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), *readout()).double(), std=std, rng=0
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", condensation.CondensationWarning)
                found = condensation.predict_layers(model, (x, y), optimizer=optimizer, loss="cross_entropy")["0"]
            if optimizer == "adam":
                steps, last_size = torch.optim.Adam(model.parameters(), std, eps=1e-300), 2000 * std
            else:
                rate = 0.3 if found.status == "followed" else min(5.0, 0.2 / found.strengths[0])
                steps, last_size = torch.optim.SGD(model.parameters(), rate), 1e-3
            count = 0
            while model[0].weight.abs().max() < last_size:
                steps.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                steps.step()
                count += 1
            off = angle(neurons(model[0]), found.lines)
            gap = f"{found.gaps[0]:.2f}" if optimizer == "gd" and found.status != "followed" else "-"
            lines.append(f"| {name} | {optimizer} | {std:g} | {gap} | {count} | {off:.2g}° |")
            print(lines[-1], file=sys.stderr, flush=True)
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=("ordinary", "minibatch", "kernels"))
    parser.add_argument("--start", type=int, default=40_000, help="the number of the first problem")
    parser.add_argument("--count", type=int, help="default: 240 for ordinary, 96 for minibatch")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.study == "kernels":
        print(kernels())
        sys.exit()
    study, table, count = (
        (ordinary, ordinary_table, 240) if options.study == "ordinary" else (minibatch, minibatch_table, 96)
    )
    results = []
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # the workers share the cores
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for result in pool.imap_unordered(study, range(options.start, options.start + (options.count or count))):
            print(json.dumps(result, ensure_ascii=False), file=sys.stderr, flush=True)
            results.append(result)
    print(table(results))
