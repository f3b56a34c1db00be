"""The result of ``predict_orientations``."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import sympy as sp

from condensation.analysis.data import is_of_function
from condensation.analysis.geometry import unit
from condensation.analysis.orientations._exact import closed_form
from condensation.analysis.orientations._families import Family, family_in_words
from condensation.analysis.orientations._landscape import Destinations, Landscape
from condensation.analysis.orientations._measure import MOST_PRINTED_LINES
from condensation.analysis.orientations._shares import Tally, counted_tally, exact_tally
from condensation.analysis.orientations.solvers._simulation import simulation_is_long
from condensation.analysis.run import ALIGNED, Setup
from condensation.core import (
    Array,
    Indices,
    Result,
    Seed,
    Summary,
    counted,
    doubts_among,
    frame_of_lines,
    named_direction,
    percent,
)

if TYPE_CHECKING:
    from condensation.analysis.orientations._bootstrap import Bootstrap


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Result):
    """Where neurons condense. Rows have D coordinates: the inputs, then the bias."""

    activation: str
    multiplicity: int | None
    optimizer: str
    loss: str
    coordinates: tuple[str, ...]  #: (D,), names
    outputs: tuple[str, ...]
    lines: Array  #: (k, D), unit rows, strongest first
    orientations: Array  #: (j, D), the signed directions that neurons take
    strengths: Array  #: (k,), the size of F on each line; on the cube, where the line meets it
    gaps: Array  #: (k,), a neuron's angle to the line falls as growth^(−gap); at most 1
    residuals: Array  #: (k,), the field across each line as a part of the field along it; NaN for sharp kinks
    status: Literal["exact", "search", "estimate", "degenerate", "given", "followed"]
    method: str
    complete: bool  #: no line can have been missed
    undetermined: tuple[int, ...]  #: coordinates that the leading order leaves open in any line; 0 in that line
    notes: tuple[str, ...]
    _landscape: Landscape
    _neurons: Destinations | int  # those that found the lines, or else the seed of a simulation
    _training: str  # the optimiser and the loss, in words
    _given_tally: Tally | None = None  # stands in for the simulation
    _limit_strength: float = 0.0  # of the strongest line in the limit of small weights
    _is_raced: bool = False  # the lines are those of neurons that grow up before the mean is fitted
    batch_size: int | None = None
    expected_angle: float | None = None  #: the least median angle to the lines, in degrees, from a given ``init_std``
    order: int | None = None  #: the Taylor order that decides the lines: the lowest that the data does not cancel
    families: tuple[Family, ...] = ()  #: circles or more of directions that attract equally; their neurons are unlisted
    _setup: Setup | None = None  # at that order
    _is_raised: bool = False  # that order is above the leading one
    _is_coupled: bool = False
    _is_cancelled: bool = False  # F is 0 at that order
    _stronger_order: int | None = None  # that will lower the loss, where the deciding one hardly can

    _derived = (
        "shares",
        "unlisted_share",
        "dead_share",
        "n_simulated",
        "n_lines",
        "n_orientations",
        "paper_max_orientations",
    )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out a setup that holds a function of the user's, which may not pickle."""
        setup = self._setup
        has_function = setup is not None and (setup.loss.function is not None or is_of_function(setup.data._population))
        return vars(self) | {"_setup": None} if has_function else vars(self)

    @property
    def n_lines(self) -> int:
        return len(self.lines)

    @property
    def n_orientations(self) -> int:
        return len(self.orientations)

    @property
    def paper_max_orientations(self) -> int | None:
        """2p, which Zhou et al. prove for p = 1 and for one input. Elsewhere it is no bound."""
        return None if self.multiplicity is None else 2 * self.multiplicity

    @property
    def shares(self) -> Array:
        """(k,), the part of all neurons that ends on each line.

        Neurons that shrink count for no line, so the shares may sum to less than 1.
        """
        return self._tally.shares

    @property
    def unlisted_share(self) -> float:
        """The part of all neurons that grows, but on no listed line."""
        return self._tally.unlisted

    @property
    def dead_share(self) -> float:
        """The part of all neurons that shrinks, or stops for want of a gradient."""
        return max(0.0, round(1 - float(self.shares.sum()) - self.unlisted_share, 12))

    @property
    def n_simulated(self) -> int:
        """How many neurons the shares were counted from, which sets their sampling error; 0 if exact."""
        return self._tally.count

    def field(self, w: Array) -> Array:
        """Return the unit directions in which growing neurons at the rows of ``w`` move."""
        u, landscape = unit(np.asarray(w, dtype=float)), self._landscape
        if landscape.batch_noise:
            return unit(landscape.damped_steps(u))
        gradient = landscape.form.field(u, landscape.readout(landscape.form.values(u)))[1]
        return unit(np.sign(gradient) * ~landscape.undetermined if landscape.on_cube else gradient)

    def bootstrap(self, *, n_resamples: int = 200, rng: Seed = 0) -> "Bootstrap":
        """Predict again on resamples of the rows, and tell how often each line recurs and how far it moves.

        A line recurs if it and one of the resample's are each other's nearest. The limit of small weights is taken.
        """
        from condensation.analysis.orientations._bootstrap import bootstrap  # which predicts, and so imports this file

        return bootstrap(self, n_resamples, rng)

    def closed_form(self) -> sp.Matrix | None:
        """Return the lines as exact rows whose largest entry is 1, or None if no simple form was found for them all.

        It takes a polynomial ``Population`` or a small table of fractions, the squared loss and one output.
        """
        return None if self._setup is None or self.status == "given" else closed_form(self._setup, self.lines)

    def to_frame(self) -> Any:
        """Return the lines as a pandas DataFrame, with a row for each line and a column for each coordinate."""
        return frame_of_lines({}, self.lines, self.coordinates)

    @functools.cached_property
    def _tally(self) -> Tally:
        if self._given_tally is not None:
            return self._given_tally
        exact = exact_tally(self._landscape, self.n_lines, self.complete)
        return exact or counted_tally(self._landscape, self.lines, self.orientations, self.complete, self._neurons)

    def _answer(self) -> str:
        if self.status == "given":
            return f"You claim that the neurons condense on {counted(self.n_lines, 'line')}."
        optimizer = self._landscape.optimizer
        if not optimizer.condenses:
            why = f"under {optimizer.title}: {optimizer.why_no_lines}."
            answer = f"Expect little or no condensation {why} No line is predicted."
            if self._landscape.form.order == 1:  # so that no neuron runs far ahead of the others
                answer = f"The neurons may condense, but we predict no line {why}"
            if self.multiplicity == 1:
                answer += (
                    " With multiplicity 1 it has at most one for each output, so with one output they do gather, about "
                    "the line of gradient descent."
                )
            return f"{answer} `verify_orientations` measures what training does."
        if self.families:
            return self._families_in_words()
        if not self.n_lines:
            is_open = self.status == "degenerate" and not self._is_cancelled
            what = "though the neurons may condense" if is_open else "so expect no condensation"
            return f"No line is predicted, {what}. The notes below say why, and what to try."
        on_lines = percent(float(self.shares.sum()))
        if self.status != "degenerate" and self.unlisted_share > self.shares.sum():
            return (
                f"The neurons will scatter over more lines than can be listed, so expect little condensation. The "
                f"{counted(self.n_lines, 'line')} below will take only {on_lines} of them."
            )
        who = {"100%": "all neurons", "0%": "a rare neuron"}.get(on_lines, f"{on_lines} of the neurons")
        who = "the first neurons to grow" if self._is_coupled else who
        answer = (
            f"Early in training from small weights, {who} will turn onto {counted(self.n_lines, 'line')}. "
            "Neurons on one line have parallel input weights, so they all detect the same feature."
        )
        return f"{answer} {self._caution()}".rstrip()

    def _families_in_words(self) -> str:
        count = len(self.families)
        if self.families[0].dimension == len(self.coordinates) - 1:
            return "Every direction pulls equally hard, so the neurons will grow without turning towards one another."
        families = "a family" if count == 1 else f"{count} families"
        lines = f", or onto {counted(self.n_lines, 'line')}" if self.n_lines else ""
        answer = (
            f"Early in training from small weights, the neurons will condense onto {families} of directions{lines}."
        )
        estimate = " But that is only an estimate, as a note says." if self._is_coupled else ""
        return f"{answer} Each ends somewhere on a circle or more, within a small subspace.{estimate}"

    def _caution(self) -> str:
        """Say how sure the answer is, and what would make it surer."""
        if self.expected_angle is not None and self.expected_angle > ALIGNED:
            angle = f"{self.expected_angle:.0f}°"
            return f"But from your start they will stay about {angle} away. The notes below say what to change."
        if self.status == "degenerate":
            return "But some neurons will spread out instead. The notes below say why."
        if self.status == "estimate":
            return "But the lines are only an estimate, as a note says: `verify_orientations` tests them by training."
        if doubts_among(self.notes):
            return "But that may not hold for your run: see the first note below."
        if self._stronger_order:
            return f"But the loss will hardly fall until order {self._stronger_order} of the activation takes over."
        if not self.complete:
            return "The list may lack a line: `verify_orientations` tests it by training."
        return ""

    def _summary(self) -> Summary:
        batches = f", batches of {self.batch_size}" if self.batch_size else ""
        facts = {
            "target": self.outputs,
            "training": self._training + batches,
            "multiplicity": (
                f"{self.multiplicity}, the lowest power of x in the activation near 0"
                if self.multiplicity
                else "none, as the activation has a kink at 0"
            ),
            **({"deciding order": f"{self.order}, as the data cancels the lower ones"} if self._is_raised else {}),
            **{
                f"family {k + 1}": family_in_words(one, self.coordinates)
                for k, one in enumerate(self.families[:MOST_PRINTED_LINES])
            },
            "orientations": f"{self.n_orientations}, counting the two sides of a line apart",
            "found by": f"{self.method}, which can miss no line" if self.complete else self.method,
        }
        if (self.dead_share or self.unlisted_share) and not self.families:
            dead, unlisted = percent(self.dead_share), percent(self.unlisted_share)
            facts["other neurons"] = f"{dead} do not grow, {unlisted} end on no listed line"
        if self.expected_angle is not None:
            facts["from this start"] = f"neurons should come within about {self.expected_angle:.2g}° of the lines"
        order = printed_order(self.shares)
        if self.n_lines > MOST_PRINTED_LINES:
            shown = percent(float(self.shares[order[:MOST_PRINTED_LINES]].sum()))
            facts["shown below"] = f"the {MOST_PRINTED_LINES} fullest lines, which take {shown} of the neurons"
        table = {
            "line": order + 1,
            "share of neurons": [percent(share) for share in self.shares[order]],
            "strength": self.strengths[order],
            "direction of the input weights": [named_direction(line, self.coordinates) for line in self.lines[order]],
        }
        title = f"Prediction for {self.activation}: {counted(self.n_lines, 'line')}"
        title += f", and {len(self.families)} {'families' if self.families[1:] else 'family'}" if self.families else ""
        return Summary(self._answer(), title, facts, table, self.notes, most_rows=MOST_PRINTED_LINES)


def printed_order(shares: Array) -> Indices:
    """Keep the order of a short list of lines. Of a long one only the first are printed, so the fullest lead."""
    return np.argsort(-shares, kind="stable") if len(shares) > MOST_PRINTED_LINES else np.arange(len(shares))


def given_prediction(like: Prediction, lines: Array, orientations: Array, tally: Tally | None) -> Prediction:
    """Return a prediction for the same problem as ``like``, with the caller's lines and, if given, shares."""
    unknown = np.full(len(lines), np.nan)
    return replace(
        like,
        lines=lines,
        orientations=orientations,
        strengths=unknown,
        gaps=unknown,
        residuals=unknown,
        status="given",
        method="the caller",
        complete=False,
        notes=(),
        _given_tally=tally,
        expected_angle=None,
        families=(),
    )


def ready_to_print(prediction: Prediction) -> Prediction:
    """Count the shares now if that takes long. A short simulation waits for their first use."""
    if simulation_is_long(prediction._landscape):
        return replace(prediction, _given_tally=prediction._tally)
    return prediction


def limit_strength(prediction: Prediction) -> float:
    """Return the size of F on the strongest line that the limit of small weights has, or 0 if it has none."""
    return prediction._limit_strength
