"""What an experiment is, and what it gives."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from condensation.core import Mask, Result, Summary, as_frame, counted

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

    def _answer(self) -> str:
        holds = f"held for {sum(self.holds)} of {counted(len(self.holds), 'seed')}"
        return f"The paper's statement on {self.case} {holds}."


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

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each finding."""
        fields = ("case", "claimed", "predicted", "measured", "passed")
        return as_frame({name: [getattr(finding, name) for finding in self.findings] for name in fields})

    def _summary(self) -> Summary:
        n_passed = sum(finding.passed for finding in self.findings)
        answer = f"{n_passed} of {counted(len(self.findings), 'statement')} from the paper held in our runs."
        if self.outcome == "not run":
            answer = "This experiment was not run. The notes below say what it needs."
        rows = [(f.case, f.claimed, f.predicted, "; ".join(f.measured), f.passed) for f in self.findings]
        names = ("case", "the paper", "our prediction", "measured, by seed", "holds")
        table = dict(zip(names, zip(*rows, strict=True), strict=False))
        facts = {"name": self.name, "claim": self.claim}
        return Summary(answer, f"{self.source}: {_in_words(self.outcome)}", facts, table, self.settings)


@dataclass(frozen=True, eq=False, repr=False)
class Reproduction(Result):
    """The outcomes of several experiments."""

    experiments: tuple[Outcome, ...]
    quick: bool
    seeds: int

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each experiment."""
        fields = ("name", "outcome", "source", "claim", "seconds")
        return as_frame({name: [getattr(one, name) for one in self.experiments] for name in fields}, index="name")

    def _summary(self) -> Summary:
        done = self.experiments
        counts = Counter(_in_words(one.outcome) for one in done)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        answer = f"Of {counted(len(done), 'experiment')} from the papers: {tally}."
        table = {
            "experiment": [one.name for one in done],
            "outcome": [one.outcome for one in done],
            "findings": [f"{sum(f.passed for f in one.findings)} of {len(one.findings)}" for one in done],
            "source": [one.source for one in done],
        }
        facts = {"size": "reduced where stated" if self.quick else "as in the papers", "seeds": self.seeds}
        return Summary(answer, "Reproduction of both papers", facts, table)


def _in_words(outcome: str) -> str:
    return "partly reproduced" if outcome == "partly" else outcome


def first_step(steps: Any, reached: Mask) -> float:
    return float(steps[np.argmax(reached)]) if reached.any() else np.inf


def panels_of(outcome: Outcome) -> tuple[Panel, ...]:
    """Return what there is to draw of an experiment."""
    return outcome._panels
