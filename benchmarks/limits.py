"""Processor time of the slowest kinds of work inside the limits, printing included. Run it on one thread."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import condensation

MOST_INPUTS = 16_383  # the bias makes 16,384


def report(work: str, function: Callable[..., Any], *args: Any, **settings: Any) -> None:
    start = time.process_time()
    str(function(*args, **settings))
    print(f"| {work} | {time.process_time() - start:.2f} |", flush=True)


def most_inputs(rng: np.random.Generator) -> None:
    """Inputs and targets are noise, so no direction stands out."""
    for rows, optimizers in ((50, ("gd", "adam")), (2_000, ("gd",))):
        x, y = rng.standard_normal((rows, MOST_INPUTS)), rng.standard_normal(rows)
        shape = f"{rows:,} × {MOST_INPUTS:,}"
        report(f"{shape}: ε-rank", condensation.epsilon_rank, x)
        for act in ("tanh", "x tanh(x)", "x^2 tanh(x)", "relu"):
            for optimizer in optimizers:
                work = f"{shape}: {act}, {optimizer}"
                report(work, condensation.predict_orientations, act, (x, y), optimizer=optimizer)


def classifier_under_adam(rng: np.random.Generator) -> None:
    centres, labels = 0.3 * rng.standard_normal((10, 784)), rng.integers(10, size=5_000)
    data = centres[labels] + rng.standard_normal((5_000, 784)), labels
    for act, batch_size in (("relu", None), ("x tanh(x)", None), ("tanh", 64), ("relu", 64)):
        work = f"5,000 × 784, 10 classes: {act}, adam, batches of {batch_size or 'all rows'}"
        settings = {"optimizer": "adam", "loss": "cross_entropy", "batch_size": batch_size}
        report(work, condensation.predict_orientations, act, data, **settings)


def largest_formulas() -> None:
    for inner in ("x", "x + 1"):
        report(f"GELU nested 28 deep about {inner}", condensation.leading_term, "gelu(" * 28 + inner + ")" * 28)
    report("tanh to order 100", condensation.taylor, "tanh(x)", 100)


if __name__ == "__main__":
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    condensation.predict_orientations("tanh", "sample:fig3")  # so that imports are not timed
    print("| Work | Seconds |\n|---|---|")
    generator = np.random.default_rng(0)
    most_inputs(generator)
    classifier_under_adam(generator)
    largest_formulas()
