"""What an experiment is, and what it gives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from condensation.core import Mask, Result, Summary

NO_PREDICTION = "-"


@dataclass(frozen=True, eq=False, repr=False)
class Finding(Result):
    """One statement of a paper, beside our prediction and what each seed gave."""

    case: str
    claimed: str
    predicted: str
    measured: tuple[str, ...]
    holds: tuple[bool, ...]

    @property
    def passed(self) -> bool:
        return sum(self.holds) > len(self.holds) / 2


def finding(
    case: str,
    claimed: str,
    values: Sequence[Any],
    test: Callable[[Any], Any],
    form: str = "{}",
    predicted: str = NO_PREDICTION,
) -> Finding:
    """Apply the test to each seed's value, which ``form`` puts in words."""
    texts = (form.format(*value) if isinstance(value, tuple) else form.format(value) for value in values)
    return Finding(case, claimed, predicted, tuple(texts), tuple(bool(test(value)) for value in values))


@dataclass(frozen=True, eq=False)
class Panel:
    """One picture of the first seed: a result that ``plot`` can draw, or named curves."""

    title: str
    picture: str = "curves"  # the name of a function in ``plot``
    subject: Any = None
    curves: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    labels: tuple[str, str] = ("step", "")
    scales: tuple[str, str] = ("linear", "linear")


@dataclass(eq=False)
class Context:
    """The settings of one call of ``reproduce``, and the runs that its experiments share."""

    quick: bool
    seeds: range
    device: Any
    images: Path | None
    runs: dict[Any, Any] = field(default_factory=dict)

    def each(self, declaration: Any) -> list[Any]:
        """Return a declaration's run for each seed, training it only once."""
        if declaration not in self.runs:
            self.runs[declaration] = [declaration.train(self, seed) for seed in self.seeds]
        return list(self.runs[declaration])


@dataclass(frozen=True)
class Experiment:
    name: str
    source: str
    claim: str
    run: Callable[[Context], Iterator[Finding | Panel | str]]  # a text states a setting
    why_unpredicted: str = ""  # if the theory says nothing about what it measures


class NotRun(Exception):
    """The experiment lacks its data."""


@dataclass(frozen=True, eq=False, repr=False)
class Outcome(Result):
    """An experiment is reproduced if each finding holds for most seeds, and not reproduced if none does."""

    name: str
    source: str
    claim: str
    outcome: Literal["reproduced", "partly", "not reproduced", "not run"]
    findings: tuple[Finding, ...]
    settings: tuple[str, ...]
    seconds: float
    _panels: tuple[Panel, ...]

    def _summary(self) -> Summary:
        rows = [(f.case, f.claimed, f.predicted, "; ".join(f.measured), f.passed) for f in self.findings]
        names = ("case", "the paper", "our prediction", "measured, by seed", "holds")
        table = dict(zip(names, zip(*rows, strict=True), strict=False))
        return Summary(
            f"{self.name}: {self.outcome}", {"source": self.source, "claim": self.claim}, table, self.settings
        )


@dataclass(frozen=True, eq=False, repr=False)
class Reproduction(Result):
    """The outcomes of several experiments."""

    experiments: tuple[Outcome, ...]
    quick: bool
    seeds: int

    def _summary(self) -> Summary:
        done = self.experiments
        table = {
            "experiment": [one.name for one in done],
            "outcome": [one.outcome for one in done],
            "findings": [f"{sum(f.passed for f in one.findings)} of {len(one.findings)}" for one in done],
            "source": [one.source for one in done],
        }
        facts = {"size": "reduced where stated" if self.quick else "as in the papers", "seeds": self.seeds}
        return Summary("Reproduction of both papers", facts, table)


def first_step(steps: Any, reached: Mask) -> float:
    return float(steps[np.argmax(reached)]) if reached.any() else np.inf


def panels_of(outcome: Outcome) -> tuple[Panel, ...]:
    """Return what there is to draw of an experiment."""
    return outcome._panels
