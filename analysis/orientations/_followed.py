"""A prediction that was found by following a run, and not from the leading-order theory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.orientations._formed import Formed
from condensation.analysis.orientations._measure import MOST_PRINTED_LINES
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.orientations._shares import Tally
from condensation.analysis.run import ALIGNED
from condensation.core import Array, Summary, TheoryError, counted, doubts_among, named_direction, percent


@dataclass(frozen=True, eq=False, repr=False)
class FollowedPrediction(Prediction):
    """Where only the number of lines is known, all their coordinates are NaN, and ``undetermined``."""

    _size: float = 0.0  # the length of the layer's weights, as far as they were followed
    _is_decided: bool = True  # if not, it has no lines because the run could not tell

    @classmethod
    def of(cls, formed: Formed, *, has_coordinates: bool, **fields: Any) -> "FollowedPrediction":
        unknown = np.full(len(formed.lines), np.nan)
        is_open = len(unknown) and not has_coordinates
        return cls(
            lines=formed.lines * (np.nan if is_open else 1),
            orientations=formed.orientations * (np.nan if is_open else 1),
            strengths=unknown,
            gaps=unknown,
            residuals=unknown,
            status="followed",
            complete=False,
            undetermined=tuple(range(formed.lines.shape[1])) if is_open else (),
            expected_angle=formed.scatter if len(unknown) else None,
            _landscape=None,  # type: ignore[arg-type]  # every method that reads it is replaced here
            _neurons=0,
            _given_tally=Tally(formed.shares, formed.unlisted, 0),
            **fields,
        )

    def field(self, w: Array) -> Array:
        raise TheoryError("These lines were found by following a run, so they have no field. Use `plot.lines`.")

    def _answer(self) -> str:
        if self.method == "the caller":
            return f"You claim that the neurons condense on {counted(self.n_lines, 'line')}."
        if not self.n_lines:
            what = "This layer does not condense in the initial stage" if self._is_decided else "No line is predicted"
            return f"{what}. The notes below say why, and what to try."
        lines = counted(self.n_lines, "line")
        if self.undetermined:
            return f"The neurons should turn onto {lines}, but where depends on settings that were not given."
        assert self.expected_angle is not None
        if self.expected_angle > ALIGNED:
            return f"The neurons only lean towards {lines}, and stay about {self.expected_angle:.0f}° away."
        share = float(self.shares.sum())
        who = "all neurons" if percent(share) == "100%" else f"{percent(share)} of the neurons"
        answer = f"In the run from these very weights, {who} turn onto {lines}. That was found by following the run."
        return answer + (
            " But it may not hold for yours: see the first note below." if doubts_among(self.notes) else ""
        )

    def _summary(self) -> Summary:
        facts = {"training": self._training, "found by": self.method}
        if self.expected_angle is not None:
            facts["scatter"] = f"the neurons end about {self.expected_angle:.2g}° from the lines"
            facts["other neurons"] = f"{percent(self.dead_share)} stay short, {percent(self.unlisted_share)} on no line"
        directions = [
            "not known" if self.undetermined else named_direction(one, self.coordinates) for one in self.lines
        ]
        table = {
            "line": range(1, self.n_lines + 1),
            "share of neurons": [percent(share) for share in self.shares],
            "direction of the input weights": directions,
        }
        title = f"Prediction for {self.activation}: {counted(self.n_lines, 'line')}"
        return Summary(self._answer(), title, facts, table, self.notes, most_rows=MOST_PRINTED_LINES)
