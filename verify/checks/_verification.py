"""The result of ``verify_orientations``."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.geometry import angles_between
from condensation.analysis.orientations import Measurement, Prediction
from condensation.core import Array, Indices, Result, Summary, counted
from condensation.verify.checks._judge import DISAGREE, Verdict


@dataclass(frozen=True, eq=False, repr=False)
class History(Result):
    """Snapshots along the run, all (t,)."""

    steps: Indices
    loss: Array  # mean over the networks
    alignment: Array  # median |cos| to the nearest predicted line, over the neurons that end up grown
    growth: Array  # median |w| / |w at the start|, over the same neurons


@dataclass(frozen=True, eq=False, repr=False)
class OutputCurve(Result):
    """For one input: the first network's output at the end of the stage, and its best polynomial of degree p."""

    x: Array
    output: Array
    fit: Array
    degree: int


@dataclass(frozen=True, eq=False, repr=False)
class Verification(Result):
    """A prediction beside what trained networks did."""

    verdict: Verdict
    reason: str
    predicted: Prediction
    observed: Measurement  # the neurons of all networks, pooled
    angles: Array  # (k,), degrees from each predicted line to the nearest observed one
    protocol: str
    width: int
    n_networks: int
    init_std: float
    lr: float | None  # None if it was set anew at each step
    steps: int  # that were run
    stage_end: int  # the step at which the last neuron was judged
    growth: float  # median over the neurons that grew
    loss_ratio: float  # at the end of the stage, over the initial loss
    seventy_percent_step: int | None  # where the paper's rule ends the stage: the loss is down to 70%
    weights: Array  # (networks, width, D) at the end of the stage
    output_weights: Array  # (networks, width, K), likewise
    history: History
    curve: OutputCurve | None
    notes: tuple[str, ...]

    def _summary(self) -> Summary:
        predicted, observed = self.predicted, self.observed
        rule = "not reached" if self.seventy_percent_step is None else f"reached at step {self.seventy_percent_step}"
        facts = {
            "reason": self.reason,
            "lines": f"{predicted.n_lines} predicted, {observed.n_lines} trained",
            "orientations": f"{predicted.n_orientations} predicted, {observed.n_orientations} trained",
            "training": f"{counted(self.n_networks, 'network')} of width {self.width}, protocol {self.protocol!r}, "
            f"std {self.init_std:.2g}, {self.steps} steps, growth {self.growth:.2g}",
            "70% rule": f"{rule}; the stage ended with the loss at {self.loss_ratio:.2%}",
            "coordinates": predicted.coordinates,
            "target": ", ".join(predicted.outputs),
        }
        between = angles_between(predicted.lines, observed.lines, signed=False)
        rows, matched = [], set()
        for k, line in enumerate(predicted.lines):
            row = [k + 1, line, None, self.angles[k], f"{predicted.shares[k]:.0%}", None]
            if self.angles[k] <= DISAGREE:
                matched.add(j := int(between[k].argmin()))
                row[2] = observed.lines[j] * np.sign(observed.lines[j] @ line)
                row[5] = f"{observed.counts[j] / len(observed.labels):.0%}"
            rows.append(row)
        for j in sorted(set(range(observed.n_lines)) - matched):
            rows.append([None, None, observed.lines[j], None, None, f"{observed.counts[j] / len(observed.labels):.0%}"])
        names = ("line", "predicted", "trained", "angle (°)", "share", "trained share")
        table = dict(zip(names, zip(*rows, strict=True), strict=False))
        return Summary(f"{predicted.activation}: {self.verdict}", facts, table, self.notes)
