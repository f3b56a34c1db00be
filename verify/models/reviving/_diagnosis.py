"""What ``diagnose`` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from condensation.core import Result, Summary, as_frame
from condensation.verify.models.tracing import skipped_notes

Cause: TypeAlias = Literal["rank", "readout", "other"]
Reason: TypeAlias = Literal[
    "rank",
    "readout",
    "no_gradient",
    "out_of_range",
    "linear",
    "input_scale",
    "term_scale",
    "conditioning",
    "rate",
    "saddle",
    "noise",
    "shape",
]

_TITLES: dict[Reason, str] = {
    "rank": "too few independent neurons",
    "readout": "the last layer is not fitted",
    "no_gradient": "some weights are never trained",
    "out_of_range": "the targets are out of the outputs' range",
    "linear": "the model is linear",
    "input_scale": "the inputs are badly scaled",
    "term_scale": "one term of the loss drowns another",
    "conditioning": "the loss is a narrow valley",
    "rate": "the rate does not suit",
    "saddle": "a saddle that training will leave",
    "noise": "what is left looks like noise",
    "shape": "two shapes were broadcast",
}


@dataclass(frozen=True)
class FoundReason:
    reason: Reason
    evidence: str
    remedy: str
    settings: dict[str, Any] = field(default_factory=dict)  # the numbers of the remedy, as fields of a ``Diagnosis``


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """Why a loss is no lower, and what to do next."""

    cause: Cause  #: the first of "rank" and "readout" among the ``reasons``, or else "other"
    explanation: str  #: the evidence for the first reason, or why there is none
    advice: str
    loss: float
    floor: float  #: the least loss that the present neurons allow, if the readout changes by at most ``reach``
    floor_is_estimate: bool  #: the loss is not a sum of squares linear in the readout, so the floor was searched for
    reach: float
    fresh_floor: float  #: the least loss that new neurons really reached; NaN if none could be tried
    layer: str | None  #: that has too few independent neurons, if "rank" is a reason
    ranks: dict[str, int]  #: the ε-rank of each hidden layer
    widths: dict[str, int]
    eps: float
    skipped: dict[str, str]  #: layers that cannot be given new neurons, and why
    notes: tuple[str, ...]
    reasons: tuple[Reason, ...] = ()  #: the likeliest first. A run that is not stuck has none
    evidence: dict[Reason, str] = field(default_factory=dict)
    remedies: dict[Reason, str] = field(default_factory=dict)
    untested: dict[Reason, str] = field(default_factory=dict)  #: reasons that could not be tested, and why
    tried: dict[str, float] = field(default_factory=dict)  #: the loss that each change reached, on left-out samples
    lr: float | None = None  #: the rate that the first remedy to name one asks for
    term_factors: tuple[float, ...] | None = None  #: for "term_scale", by which to multiply the residual's terms
    wait_steps: int | None = None  #: for "saddle", about how many are left until the loss has halved

    def to_frame(self) -> Any:
        """Return a pandas DataFrame of each hidden layer's width and ε-rank."""
        columns = {"layer": list(self.ranks), "width": self.widths.values(), "epsilon_rank": self.ranks.values()}
        return as_frame(columns, index="layer")

    def _summary(self) -> Summary:
        kind = "reached by refitting the last layer, and an estimate of" if self.floor_is_estimate else "a bound:"
        facts = {
            "loss": self.loss,
            "floor": f"{self.floor:.4g}, {kind} the least loss that these neurons allow",
            "ε-ranks": [f"{rank} of {self.widths[name]} in {name!r}" for name, rank in self.ranks.items()],
            **{f"also {reason}": f"{self.evidence[reason]} {self.remedies[reason]}" for reason in self.reasons[1:]},
        }
        table = {"tried": list(self.tried), "loss reached": list(self.tried.values())}
        untested = [
            f"{reason.replace('_', ' ').capitalize()} could not be tested: {why}."
            for reason, why in self.untested.items()
        ]
        title = _TITLES[self.reasons[0]] if self.reasons else "no cause was found"
        notes = *untested, *skipped_notes(self.skipped), *self.notes
        return Summary(f"{self.explanation} {self.advice}", f"Diagnosis: {title}", facts, table, notes)
