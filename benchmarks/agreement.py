"""How often does training confirm the prediction?

Usage: python benchmarks/agreement.py [--start N] [--count N] [NUMBER ...]

Every problem is drawn from one seed, and is trained once. Three claims are tested against that run: ours, the
paper's literal recipe, and a deliberately wrong one.
"""

import argparse
import json
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch
from sklearn import datasets

import condensation
from condensation.analysis.orientations._predict import pose
from condensation.verify.checks._trial import Trial

SEED = 2026
FAMILIES = {
    "p = 1": ["tanh", "gelu", "silu", "sin", "elu"],
    "p = 2": ["x tanh(x)", "x^2", "x sin(x)"],
    "p = 3": ["x^2 tanh(x)", "x^3", "tanhshrink"],
    "p = 4": ["x^3 tanh(x)", "x^4"],
    "offset": ["sigmoid", "softplus", "cos", "exp"],
    "kink": ["relu", "leaky_relu", "selu", "relu(x)^2", "|x|"],
}
TABLES = {"diabetes": "mse", "linnerud": "mse", "iris": "cross_entropy", "wine": "cross_entropy"}
VERDICTS = ("confirmed", "inconclusive", "refuted", "no answer")


def draw(number: int) -> tuple[dict[str, Any], tuple[Any, Any]]:
    rng = np.random.default_rng([SEED, number])
    family = list(FAMILIES)[number % len(FAMILIES)]
    source = str(rng.choice(list(TABLES))) if rng.random() < 0.15 else "synthetic"
    if source == "synthetic":
        inputs, rows = int(rng.choice([1, 1, 2, 3, 5, 8, 12, 20])), int(rng.integers(30, 120))
        loss, outputs = [("mse", 1), ("mse", 1), ("mse", 3), ("cross_entropy", 3)][rng.integers(4)]
        x = rng.standard_normal((rows, inputs)) * rng.uniform(0.5, 2, inputs) + rng.uniform(-1, 1, inputs)
        y = np.sin(x @ rng.standard_normal((inputs, outputs)) * 2 / np.sqrt(inputs) + rng.uniform(0, 6, outputs))
        y += 0.2 * rng.standard_normal(y.shape) + rng.uniform(-0.5, 0.5, outputs)
        y = y.argmax(axis=1) if loss == "cross_entropy" else y
    else:
        loss, (x, y) = TABLES[source], getattr(datasets, f"load_{source}")(return_X_y=True)
    standardised = bool(rng.integers(2))
    if standardised:
        x = (x - x.mean(axis=0)) / x.std(axis=0)
        y = (y - y.mean(axis=0)) / y.std(axis=0) if loss == "mse" else y
    several = loss == "cross_entropy" or y.size > len(y)
    facts = {"number": number, "family": family, "act": str(rng.choice(FAMILIES[family])), "source": source}
    facts |= {"optimizer": str(rng.choice(["gd", "adam"])), "loss": loss, "inputs": x.shape[1]}
    return facts | {"outputs": "several" if several else "one", "scale": ("raw", "standardised")[standardised]}, (x, y)


def literal(trial: Trial) -> Any:
    """The paper's recipe: every real root of Eq. 9 on the raw targets, summed over the outputs."""
    problem = trial.networks.problem
    if problem.term.multiplicity is None:
        return None
    try:
        roots = condensation.fixed_points(f"x^{problem.order}", (problem.data.x, problem.first_residual.sum(axis=1)))
    except condensation.CondensationError:
        return None
    return roots.directions if len(roots.directions) else None


def wrong(trial: Trial, rng: np.random.Generator) -> Any:
    """Our lines, each turned by 10° in a random direction."""
    lines = trial.own.lines
    aside = rng.standard_normal(lines.shape)
    aside[:, list(trial.own.undetermined)] = 0
    aside -= lines * (aside * lines).sum(axis=1, keepdims=True)
    size = np.linalg.norm(aside, axis=1, keepdims=True)
    return lines + np.tan(np.radians(10)) * aside / size if len(lines) and size.min() > 1e-9 else None


def study(number: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    (facts, data), start, rng = draw(number), time.perf_counter(), np.random.default_rng(0)
    try:
        problem = pose(facts["act"], data, optimizer=facts["optimizer"], loss=facts["loss"])
        trial = Trial(condensation.as_activation(facts["act"]), problem, rng, torch.device("cpu"))
    except condensation.CondensationError as error:
        return facts | dict.fromkeys(("ours", "literal", "wrong"), "no answer") | {"reason": str(error)}
    check = trial.test()
    facts |= {"ours": check.verdict, "reason": check.reason, "lines": check.predicted.n_lines}
    facts["seconds"] = round(time.perf_counter() - start, 1)
    for name, lines in (("literal", literal(trial)), ("wrong", wrong(trial, rng))):
        facts[name] = "no answer" if lines is None else trial.test(lines).verdict
    return facts


def table(rows: list[dict[str, Any]]) -> str:
    groups = {"all": rows}
    for key in ("family", "optimizer", "loss", "outputs", "scale"):
        for value in sorted({row[key] for row in rows}):
            groups[{"one": "one output", "several": "several outputs"}.get(value, value)] = [
                row for row in rows if row[key] == value
            ]
    groups["real tables"] = [row for row in rows if row["source"] != "synthetic"]
    lines = ["| Problems | Count | Ours | Literal recipe | Turned by 10° |", "|---|---|---|---|---|"]
    for name, group in groups.items():
        counts = [Counter(row[claim] for row in group) for claim in ("ours", "literal", "wrong")]
        cells = [" / ".join(str(count[verdict]) for verdict in VERDICTS) for count in counts]
        lines.append(f"| {name} | {len(group)} | {' | '.join(cells)} |")
    return "\n".join([" / ".join(VERDICTS), "", *lines])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", type=int, nargs="*", help="run only these problems")
    parser.add_argument("--start", type=int, default=0, help="the number of the first problem")
    parser.add_argument("--count", type=int, default=600)
    parser.add_argument("--jobs", type=int, default=2)
    options, results = parser.parse_args(), []
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for result in pool.imap_unordered(
            study, options.numbers or range(options.start, options.start + options.count)
        ):
            print(json.dumps(result, ensure_ascii=False), file=sys.stderr, flush=True)
            results.append(result)
    print(table(results))
