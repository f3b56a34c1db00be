"""How far the lines would move on another sample, from resamples of the rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from condensation.analysis.data import rows_of_data
from condensation.analysis.geometry import angles_between, without_coordinates
from condensation.analysis.orientations._measure import MOST_PRINTED_LINES
from condensation.analysis.orientations._predict import predict
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.run import DataLoss, Setup
from condensation.core import (
    Array,
    CondensationError,
    Doubt,
    Interrupted,
    Result,
    Seed,
    Summary,
    TheoryError,
    check_count,
    counted,
    doubts_among,
    frame_of_lines,
    generator,
    named_direction,
    percent,
    progress,
    shows_progress,
    warns_of_doubts,
)

_HELD = 0.9  # of the resamples that have a line, which its angle holds
_FEWEST = 20
_MOST_RESAMPLES = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Result):
    """How often each line of a prediction recurs in resamples of its rows, and how far it moves."""

    predicted: Prediction
    n_resamples: int  #: that had an answer
    recurrence: Array  #: (k,), the part of the resamples in which each line is found
    angles: Array  #: (k,), the degrees within which 90% of those lie; NaN if there are none
    line_counts: dict[int, float]  #: for each number of lines, the part of the resamples that had it
    notes: tuple[str, ...]

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each line: its recurrence, its angle and its coordinates."""
        columns = {"recurrence": self.recurrence, "angle": self.angles}
        return frame_of_lines(columns, self.predicted.lines, self.predicted.coordinates)

    def _summary(self) -> Summary:
        predicted = self.predicted
        answer = (
            f"{percent(self.line_counts.get(predicted.n_lines, 0))} of {counted(self.n_resamples, 'resample')} of the "
            f"rows have {counted(predicted.n_lines, 'line')}, as the data does."
        )
        if np.isfinite(self.angles).any():
            answer += f" Nine times in ten, the least certain line is within {np.nanmax(self.angles):.2g}° of ours."
        if doubts_among(self.notes):
            answer += " But see the first note below."
        counts = ", ".join(f"{count} in {percent(share)}" for count, share in self.line_counts.items())
        table = {
            "line": range(1, predicted.n_lines + 1),
            "recurs in": [percent(share) for share in self.recurrence],
            "90% within": [None if np.isnan(angle) else f"{angle:.2g}°" for angle in self.angles],
            "direction of the input weights": [named_direction(one, predicted.coordinates) for one in predicted.lines],
        }
        title = f"Bootstrap for {predicted.activation}"
        return Summary(answer, title, {"number of lines": counts}, table, self.notes, most_rows=MOST_PRINTED_LINES)


@shows_progress("resampling")
@warns_of_doubts
def bootstrap(prediction: Prediction, n_resamples: int, rng: Seed) -> Bootstrap:
    check_count("n_resamples", n_resamples, most=_MOST_RESAMPLES)
    setup, random = _resampled_setup(prediction), generator(rng)
    found: list[Array] = []
    failures: list[CondensationError] = []
    try:
        for _ in progress(n_resamples, "resampling", "resample"):
            rows = rows_of_data(setup.data, random.integers(len(setup.data.x), size=len(setup.data.x)))
            try:
                found.append(
                    predict(replace(setup, data_loss=DataLoss(setup.loss, rows)), random, with_race=False).lines
                )
            except CondensationError as error:  # as when a class has gone missing
                failures.append(error)
    except KeyboardInterrupt:
        raise (Interrupted(_result(prediction, found, failures)) if found else KeyboardInterrupt) from None
    if not found:
        raise TheoryError(f"No resample has an answer. {failures[0]}")
    return _result(prediction, found, failures)


def _resampled_setup(prediction: Prediction) -> Setup:
    setup = prediction._setup
    if setup is None or prediction.status == "given" or setup.data._is_derived:
        raise TheoryError("This prediction holds no rows that can be resampled. Call `predict_orientations` anew.")
    if prediction.families:
        raise TheoryError(
            "Families come from a symmetry of the rows, which any resample breaks. There is no bootstrap."
        )
    if setup.data._population is not None:
        raise TheoryError(
            "A population has no sampling error. Predict from `Population.sample` to see that of a sample."
        )
    return setup


def _result(prediction: Prediction, found: list[Array], failures: list[CondensationError]) -> Bootstrap:
    own = without_coordinates(prediction.lines, prediction.undetermined)
    moves = np.array([_moves(own, without_coordinates(lines, prediction.undetermined)) for lines in found])
    recurs = np.isfinite(moves)
    angles = [np.quantile(one[has], _HELD) if has.any() else np.nan for one, has in zip(moves.T, recurs.T, strict=True)]
    counts, times = np.unique([len(lines) for lines in found], return_counts=True)
    notes: list[str] = []
    if prediction._setup is not None and min(len(found), len(prediction._setup.data.x)) < _FEWEST:
        notes.append(Doubt(f"With fewer than {_FEWEST} rows or resamples, these figures say little. Use more."))
    if failures:
        notes.append(Doubt(f"{counted(len(failures), 'resample')} had no answer, and are left out. {failures[0]}"))
    if prediction._setup is not None and prediction._setup.later_term:
        notes.append(
            f"Resampling breaks the cancellation of the lower orders. These are the lines of order {prediction.order}."
        )
    if prediction._setup is not None and prediction._setup.optimizer.on_cube:
        notes.append("Under this optimiser a line jumps when a coordinate changes its sign, so the angles are coarse.")
    return Bootstrap(
        predicted=prediction,
        n_resamples=len(found),
        recurrence=recurs.mean(axis=0),
        angles=np.array(angles),
        line_counts={int(count): float(share) for count, share in zip(counts, times / len(found), strict=True)},
        notes=tuple(notes),
    )


def _moves(own: Array, other: Array) -> Array:
    """Return the angle from each line to its match, or NaN. Two lines match if each is the other's nearest."""
    if not (len(own) and len(other)):
        return np.full(len(own), np.nan)
    angles = angles_between(own, other, signed=False)
    is_mutual = angles.argmin(axis=0)[angles.argmin(axis=1)] == np.arange(len(own))
    return np.where(is_mutual, angles.min(axis=1), np.nan)
