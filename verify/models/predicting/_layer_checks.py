"""The results of ``verify_layers``."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from condensation.analysis.orientations import Prediction
from condensation.analysis.run import Trajectory
from condensation.core import Result, Summary, as_frame, percent
from condensation.verify.checks import Verdict, WhatHappened, agreement_in_words, verdict_in_words
from condensation.verify.models.predicting._predict_layers import LayerPredictions


@dataclass(frozen=True, eq=False, repr=False)
class LayerCheck(WhatHappened):
    """One layer after training. Alignments are the median absolute cosine of the grown neurons to the nearest line."""

    verdict: Verdict
    reason: str
    coverage: float  #: the part of the grown neurons that lies within 1° of a listed line, or 5° after following
    untested: tuple[int, ...]  #: rows of the prediction's lines that were shown neither to attract nor to repel
    predicted_at: int  #: the step up to which the tested prediction followed the run; 0 if it did not
    alignment: float  #: with the tested prediction
    initial_alignment: float  #: with the package's own prediction
    growth: float  #: median over the neurons; where the run was followed, that of the layer's weights as a whole

    def _summary(self) -> Summary:
        facts = {**agreement_in_words(self, self.coverage), "growth": f"{self.growth:.3g}-fold"}
        return Summary(verdict_in_words(self.verdict, self.reason), f"Layer check: {self.verdict}", facts)


@dataclass(frozen=True, eq=False, repr=False)
class LayerVerification(Result):
    """Predictions for the layers of a model, beside what they did."""

    verdict: Verdict
    layers: dict[str, LayerCheck]
    predicted: LayerPredictions  #: those that were tested
    steps: int
    notes: tuple[str, ...]

    def _all_notes(self) -> tuple[str, ...]:
        """The doubts about a followed layer are what its check has looked into, so they are no news here."""
        by_theory = (found for found in self.predicted.values() if found.status != "followed")
        return (*(note for found in by_theory for note in found.notes), *self.notes)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each layer."""
        fields = ("verdict", "coverage", "closest_angle", "closest_step", "growth", "predicted_at", "reason")
        columns = {field: [getattr(check, field) for check in self.layers.values()] for field in fields}
        return as_frame({"layer": list(self.layers), **columns}, index="layer")

    def _summary(self) -> Summary:
        checks = self.layers.values()
        deciding = next(name for name, check in self.layers.items() if check.verdict == self.verdict)
        answer = verdict_in_words(self.verdict, f"In layer {deciding!r}: {self.layers[deciding].reason}")
        table = {
            "layer": list(self.layers),
            "verdict": [check.verdict for check in checks],
            "lines": [
                f"{self.predicted[name].n_lines} predicted, {check.observed.n_lines} trained"
                for name, check in self.layers.items()
            ],
            "neurons on them": [percent(check.coverage) for check in checks],
            "growth": [check.growth for check in checks],
            "followed to step": [check.predicted_at for check in checks],
        }
        reasons = {}
        for name, check in self.layers.items():
            closest = agreement_in_words(check, check.coverage).get("closest")
            reasons[f"layer {name}"] = f"{check.reason} Closest: {closest}" if closest else check.reason
        return Summary(answer, f"Layers after {self.steps} steps: {self.verdict}", reasons, table, self.notes)


class Checked(NamedTuple):
    """What one way of checking returns."""

    layers: dict[str, LayerCheck]
    tested: dict[str, Prediction]
    trajectory: Trajectory
    advice: list[str]
