"""How often does training confirm the prediction, and does it ever confirm a planted fault?

Usage: python benchmarks/agreement.py [--further | --cancelled] [--start N] [--count N] [--keep FILE] [--criteria]
                                      [NUMBER ...]

Every problem is drawn from one seed, and is trained once. Against that run are judged our prediction, the paper's
literal recipe, and our prediction with each of four faults planted in it. With --criteria, ours and the faulty ones
are judged again with each of the judge's criteria halved and doubled.

Problems from 20,000 to 29,999, which --further starts at, have other losses and optimisers than the first two of
each. In those from 30,000 on, which --cancelled starts at, the data cancels the leading order. With --keep, each
result is added to a file as it ends, and a later call does only what that file lacks.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn import datasets
from torch import nn

import condensation
from condensation.analysis.run import Setup, read_setup
from condensation.verify.checks._criteria import CRITERIA, Criteria
from condensation.verify.checks._further_runs import FurtherRuns, decide
from condensation.verify.checks._read_claim import read_claim
from condensation.verify.checks._verify import predict_and_plan
from condensation.verify.training import HIDDEN, draw_weights, train_networks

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
FURTHER = range(20_000, 30_000)
CANCELLED = range(30_000, 40_000)
# Activations whose next Taylor term is one or two orders above their multiplicity, which is given too
NEXT_ORDERS = {
    "one order up": [("gelu", 1), ("silu", 1), ("mish", 1), ("elu", 1), ("softplus", 1), ("x gelu(x)", 2)],
    "two orders up": [("tanh", 1), ("sin", 1), ("x tanh(x)", 2)],
}
FURTHER_OPTIMIZERS = ["gd", "gd", "gd", "adam", "rmsprop", "adagrad", "adamax", "nadam", "radam", "lion", "signsgd"]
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


def focal(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def log_cosh(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.logaddexp(output - y, y - output).mean() - np.log(2)


def draw_further(number: int) -> tuple[dict[str, Any], tuple[Any, Any], dict[str, Any]]:
    """Give a drawn problem another loss and optimiser, and perhaps an output bias. Also return those settings."""
    facts, (x, y) = draw(number)
    rng = np.random.default_rng([SEED, number, 1])
    if facts["loss"] == "cross_entropy":
        weights = torch.tensor(rng.uniform(0.3, 3, y.max() + 1), dtype=torch.float32)
        choices = {
            "class weights": {"loss": nn.CrossEntropyLoss(weight=weights)},
            "label smoothing": {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
            "a function": {"loss": focal},
            "sample weights": {"loss": "cross_entropy", "sample_weight": rng.exponential(size=len(x))},
        }
    else:
        choices = {
            "bce": {"loss": "bce"},
            "pos_weight": {"loss": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(rng.uniform(0.3, 3)))},
            "l1": {"loss": "l1"},
            "huber": {"loss": "huber" if rng.random() < 0.5 else nn.HuberLoss(delta=0.3)},
            "a function": {"loss": log_cosh},
            "sample weights": {"loss": "mse", "sample_weight": rng.exponential(size=len(x))},
        }
    kind = str(rng.choice(list(choices)))
    if kind in ("bce", "pos_weight"):
        y = 1.0 * (y > np.quantile(y, rng.uniform(0.2, 0.8), axis=0))
    settings = choices[kind] | {"optimizer": str(rng.choice(FURTHER_OPTIMIZERS)), "output_bias": rng.random() < 0.3}
    return facts | {"loss": kind, "optimizer": settings["optimizer"]}, (x, y), settings


def draw_cancelled(number: int) -> tuple[dict[str, Any], tuple[Any, Any], dict[str, Any]]:
    """Draw a parity, a target that is even in its inputs, or what a least-squares fit of the leading order leaves."""
    rng = np.random.default_rng([SEED, number])
    family = "two orders up" if number % 10 >= 7 else "one order up"
    act, multiplicity = NEXT_ORDERS[family][rng.integers(len(NEXT_ORDERS[family]))]
    source = str(rng.choice(["parity", "even", "left by a fit"] if multiplicity == 1 else ["parity", "left by a fit"]))
    inputs = int(rng.integers(2, 6)) + (source == "parity") * (multiplicity - 1)
    if source == "parity":
        x = 1.0 - 2 * (np.arange(2**inputs)[:, None] >> np.arange(inputs) & 1)
        size = multiplicity + 1
        y = sum(rng.standard_normal() * x[:, rng.choice(inputs, size, replace=False)].prod(axis=1) for _ in range(3))
        x = x * rng.uniform(0.7, 1.5, inputs)
    else:
        x = rng.standard_normal((int(rng.integers(30, 60)), inputs)) * rng.uniform(0.7, 1.5, inputs)
        x = np.vstack([x, -x]) if source == "even" else x
        y = np.cos(x @ rng.standard_normal((inputs, 2)) / np.sqrt(inputs)) @ rng.standard_normal(2)
        whole = np.column_stack([x, np.ones(len(x))])
        features = whole if multiplicity == 1 else (whole[:, :, None] * whole[:, None]).reshape(len(x), -1)
        y = y - y.mean() if source == "even" else y - features @ np.linalg.lstsq(features, y)[0]
    optimizer = str(rng.choice(["gd", "adam"]))
    facts = {"number": number, "family": f"{family}, {optimizer}", "act": act, "source": source, "inputs": inputs}
    facts |= {"optimizer": optimizer, "loss": "mse", "outputs": "one", "scale": "raw"}
    return facts, (x, y / y.std()), {"optimizer": optimizer, "output_bias": optimizer == "gd" and rng.random() < 0.3}


def literal(setup: Setup) -> Any:
    """The paper's recipe: every real root of Eq. 9 on the raw targets, summed over the outputs."""
    if setup.term.multiplicity is None:
        return None
    try:
        roots = condensation.fixed_points(f"x^{setup.order}", (setup.data.x, setup.first_residual.sum(axis=1)))
    except condensation.CondensationError:
        return None
    return roots.directions if len(roots.directions) else None


def with_lines(ours: condensation.Prediction, lines: Any, kept: Any) -> dict[str, Any]:
    """Put new lines in the place of the kept ones, on the same sides. Whatever is lost counts as unlisted."""
    sides = [
        np.sign(ours.orientations @ ours.lines[k])[np.abs(ours.orientations @ ours.lines[k]) > 1 - 1e-12] for k in kept
    ]
    return ours.to_dict() | {
        "lines": lines,
        "orientations": [side * line for line, signs in zip(lines, sides, strict=True) for side in signs],
        "shares": ours.shares[kept],
        "unlisted_share": ours.unlisted_share + np.delete(ours.shares, kept).sum(),
        "complete": False,
    }


def random_across(ours: condensation.Prediction, count: int, rng: np.random.Generator) -> Any:
    rows = rng.standard_normal((count, len(ours.coordinates)))
    rows[:, list(ours.undetermined)] = 0
    return rows


def dropped(ours: condensation.Prediction, _: np.random.Generator) -> Any:
    """The fullest line is missing, and the claim excuses its neurons as unlisted."""
    kept = np.delete(np.arange(ours.n_lines), ours.shares.argmax())
    return with_lines(ours, ours.lines[kept], kept)


def added(ours: condensation.Prediction, rng: np.random.Generator) -> Any:
    """A random line, at least 5° from the others, is listed with a share of 0."""
    for line in random_across(ours, 100, rng):
        line /= np.linalg.norm(line)
        if np.abs(ours.lines @ line).max() < np.cos(np.radians(5)):
            extra = {"lines": [*ours.lines, line], "orientations": [*ours.orientations, line]}
            return ours.to_dict() | extra | {"shares": [*ours.shares, 0.0]}
    return None


def turned(ours: condensation.Prediction, rng: np.random.Generator) -> Any:
    """Each line is turned by 5° in a random direction."""
    aside = random_across(ours, ours.n_lines, rng)
    aside -= ours.lines * (aside * ours.lines).sum(axis=1, keepdims=True)
    size = np.linalg.norm(aside, axis=1, keepdims=True)
    if size.min() < 1e-9:
        return None
    return with_lines(ours, ours.lines + np.tan(np.radians(5)) * aside / size, np.arange(ours.n_lines))


def swapped(ours: condensation.Prediction, _: np.random.Generator) -> Any:
    """The fullest and the emptiest line change shares, if these differ by 0.2, which 256 neurons can show."""
    shares = ours.shares.copy()
    ends = [shares.argmax(), shares.argmin()]
    shares[ends] = shares[ends[::-1]]
    return ours.to_dict() | {"shares": shares} if np.ptp(shares) >= 0.2 else None


FAULTS = {"dropped": dropped, "added": added, "turned": turned, "swapped": swapped}
COLUMNS = {
    "ours": "Ours",
    "literal": "Literal recipe",
    "dropped": "Line dropped",
    "added": "Line added",
    "turned": "Lines turned",
    "swapped": "Shares swapped",
}


def varied_criteria() -> dict[str, Criteria]:
    return {
        f"{name} × {factor:g}": dataclasses.replace(CRITERIA, **{name: value * factor})
        for name, value in dataclasses.asdict(CRITERIA).items()
        for factor in (0.5, 2)
    }


def study(number: int, vary: bool = False, with_controls: bool = True) -> dict[str, Any]:
    """Do what ``verify_orientations`` does, but keep the trajectory so that several claims can be judged by it."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    if number in FURTHER or number in CANCELLED:
        facts, data, settings = (draw_further if number in FURTHER else draw_cancelled)(number)
    else:
        facts, data = draw(number)
        settings = {name: facts[name] for name in ("optimizer", "loss")}
    facts |= dict.fromkeys(COLUMNS, "no answer")
    start = time.perf_counter()
    rng = np.random.default_rng(0)
    try:
        ours, plan = predict_and_plan(read_setup(facts["act"], data, **settings), rng)
    except condensation.CondensationError as error:
        return facts | {"reason": str(error)}
    trajectory = train_networks(plan, *draw_weights(plan, rng), torch.device("cpu"))
    runs = FurtherRuns(plan.setup, ours, torch.device("cpu"), rng)

    def judged(given: Any, criteria: Criteria = CRITERIA) -> Any:
        nonlocal trajectory
        judgement, trajectory = decide(read_claim(given, ours, plan.setup)[0], trajectory, HIDDEN, runs, criteria)
        return judgement

    judgement = judged(ours)
    facts |= {"ours": judgement.verdict, "reason": judgement.reason, "coverage": round(judgement.coverage, 3)}
    facts |= {"lines": ours.n_lines, "untested": len(judgement.untested), "protocol": plan.protocol}
    facts |= {"order": ours.order, "status": ours.status}
    facts |= {"init_std": float(f"{plan.init_std:.2g}"), "seconds": round(time.perf_counter() - start, 1)}
    if not with_controls:
        return facts
    claims = {name: fault(ours, np.random.default_rng(number)) for name, fault in FAULTS.items() if ours.n_lines}
    claims = {name: claim for name, claim in claims.items() if claim is not None}
    facts |= {name: judged(claim).verdict for name, claim in claims.items()}
    if vary:
        facts["varied"] = {
            label: {name: judged(claim, criteria).verdict for name, claim in ({"ours": ours} | claims).items()}
            for label, criteria in varied_criteria().items()
        }
    elif number < FURTHER.start and (recipe := literal(plan.setup)) is not None:
        facts["literal"] = judged(recipe).verdict
    return facts


def table(rows: list[dict[str, Any]]) -> str:
    groups = {"all": rows}
    for key in ("family", "optimizer", "loss", "outputs", "scale"):
        for value in sorted({row[key] for row in rows}):
            name = {"one": "one output", "several": "several outputs"}.get(value, value)
            groups[name] = [row for row in rows if row[key] == value]
    groups["real tables"] = [row for row in rows if row["source"] in TABLES]

    def tally(group: list[dict[str, Any]], claim: str) -> str:
        counts = Counter(row[claim] for row in group)
        return " / ".join(str(counts[verdict]) for verdict in VERDICTS)

    lines = [" / ".join(VERDICTS), "", "| Claim | Verdicts |", "|---|---|"]
    judged = [claim for claim in COLUMNS if any(row[claim] != "no answer" for row in rows)]
    lines += [f"| {COLUMNS[claim]} | {tally(rows, claim)} |" for claim in judged]
    shown = [claim for claim in ("ours", "literal") if claim in judged]
    lines += ["", f"| Problems | Count | {' | '.join(COLUMNS[claim] for claim in shown)} |"]
    lines.append("|---" * (2 + len(shown)) + "|")
    for name, group in groups.items():
        lines.append(f"| {name} | {len(group)} | {' | '.join(tally(group, claim) for claim in shown)} |")
    scales = np.quantile([row["init_std"] for row in rows if "init_std" in row], [0.05, 0.5, 0.95], method="nearest")
    protocols = Counter(f"{row['optimizer']} {row['protocol']}" for row in rows if "protocol" in row)
    return "\n".join([*lines, "", f"init_std at 5%, 50% and 95%: {scales}", f"protocols: {dict(protocols)}"])


def criteria_table(rows: list[dict[str, Any]]) -> str:
    rows = [row for row in rows if "varied" in row]
    lines = [
        f"{len(rows)} predictions, {sum(row['ours'] == 'confirmed' for row in rows)} confirmed; "
        f"{sum(row[name] != 'no answer' for row in rows for name in FAULTS)} faulty claims",
        "",
        "| Criterion | Verdicts of ours that change | Ours refuted | Faults confirmed |",
        "|---|---|---|---|",
    ]
    for label in varied_criteria():
        changed = sum(row["varied"][label]["ours"] != row["ours"] for row in rows)
        refuted = sum(row["varied"][label]["ours"] == "refuted" for row in rows)
        missed = sum(row["varied"][label].get(name) == "confirmed" for row in rows for name in FAULTS)
        lines.append(f"| {label} | {changed} | {refuted} | {missed} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", type=int, nargs="*", help="run only these problems")
    parser.add_argument("--further", action="store_true", help="other losses and optimisers")
    parser.add_argument("--start", type=int, help="the number of the first problem (default: 10,000, or 20,000)")
    parser.add_argument("--cancelled", action="store_true", help="problems whose leading order cancels")
    parser.add_argument("--count", type=int, help="default: 600, 200 or 100")
    parser.add_argument("--criteria", action="store_true", help="halve and double each criterion")
    parser.add_argument("--no-controls", dest="controls", action="store_false", help="judge only our prediction")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="for the results so far, as JSON Lines")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    first, count = (
        (FURTHER.start, 200) if options.further else (CANCELLED.start, 100) if options.cancelled else (10_000, 600)
    )
    first = first if options.start is None else options.start
    numbers = options.numbers or range(first, first + (options.count or count))
    kept = options.keep.read_text().splitlines() if options.keep and options.keep.exists() else []
    results = [row for row in map(json.loads, kept) if row["number"] in numbers]
    waiting = sorted(set(numbers) - {row["number"] for row in results})
    job = functools.partial(study, vary=options.criteria, with_controls=options.controls)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # the workers share the cores
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool, open(options.keep or os.devnull, "a") as file:
        for result in pool.imap_unordered(job, waiting):
            for stream in (sys.stderr, file):
                print(json.dumps(result), file=stream, flush=True)
            results.append(result)
    print(criteria_table(results) if options.criteria else table(results))
