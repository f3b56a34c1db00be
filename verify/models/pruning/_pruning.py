"""The result of ``prune``."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from condensation.core import Indices, Result, Summary, as_frame, percent
from condensation.verify.models.tracing import skipped_notes

_MEANING = (
    "Errors are mean squares: the squared change, summed over the whole output and averaged over the samples. One "
    "sample can be far worse."
)
_DERIVATIVES = "Values are kept, but derivatives are not. For a PINN, compute its residual loss again."


@dataclass(frozen=True, eq=False, repr=False)
class LayerCut(Result):
    """What one layer lost. Errors are mean squared norms of the change in the next layers' pre-activations."""

    width: int  #: before
    kept: Indices
    error: float
    bound: float  #: Theorem 3.1's, in its sharp form, with the new weights' rounding; NaN for a merge
    paper_bound: float

    def _answer(self) -> str:
        return f"The layer keeps {len(self.kept)} of its {self.width} neurons."


@dataclass(frozen=True, eq=False, repr=False)
class Pruning(Result):
    """A smaller model, and what it cost on the data."""

    error: float  #: the mean over the samples of the squared change in the whole output
    relative_error: float  #: over the same mean for the output itself
    validation_error: float | None  #: the same two on held-out data
    relative_validation_error: float | None
    eps: float  #: NaN if a size was given
    layers: dict[str, LayerCut]  #: the layers of a gate or a depthwise block share one cut
    removed: dict[str, int]  #: neurons
    skipped: dict[str, str]  #: layers left whole, each with its reason
    parameters_before: int
    parameters_after: int
    notes: tuple[str, ...]
    _model: nn.Module

    @property
    def model(self) -> nn.Module:
        """The smaller copy."""
        return self._model

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each layer that was cut."""
        cuts = self.layers.values()
        columns = {
            "layer": list(self.layers),
            "width": [cut.width for cut in cuts],
            "kept": [len(cut.kept) for cut in cuts],
            "error": [cut.error for cut in cuts],
            "bound": [cut.bound for cut in cuts],
        }
        return as_frame(columns, index="layer")

    def _answer(self) -> str:
        if self.parameters_after == self.parameters_before:
            return "No neuron was removed. A small `keep` or `width` forces a cut, unless a note below rules it out."
        held_out = self.relative_validation_error
        change = math.sqrt(self.relative_error if held_out is None else held_out)
        answer = (
            f"The smaller copy, `.model`, has {percent(self.parameters_after / self.parameters_before)} of the "
            f"parameters. On {'this' if held_out is None else 'the held-out'} data its output differs by "
            f"{change:.2g} of its size, as a root mean square."
        )
        return f"{answer} Give `validation` to test it on other data." if held_out is None else answer

    def _summary(self) -> Summary:
        facts: dict[str, object] = {"error": f"{self.error:.4g}, or {self.relative_error:.3g} of the output's own"}
        if self.validation_error is not None:
            facts["on held-out data"] = f"{self.validation_error:.4g}, or {self.relative_validation_error:.3g}"
        if not math.isnan(self.eps):
            facts["ε"] = self.eps
        cuts = self.layers.values()
        table = {
            "layer": list(self.layers),
            "neurons": [f"{cut.width} → {len(cut.kept)}" for cut in cuts],
            "error": [cut.error for cut in cuts],
            "bound": [cut.bound for cut in cuts],
        }
        title = f"Pruned from {self.parameters_before:,} to {self.parameters_after:,} parameters"
        notes = (*self.notes, *skipped_notes(self.skipped, "Did not cut"), _MEANING, _DERIVATIVES)
        return Summary(self._answer(), title, facts, table, notes)
