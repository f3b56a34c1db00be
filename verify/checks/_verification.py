"""The result of ``verify_orientations``."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from condensation.analysis.data import input_matrix
from condensation.analysis.orientations import MOST_PRINTED_LINES, Prediction, eps_stalls, printed_order
from condensation.analysis.run import Approach, Trajectory, median_angle
from condensation.core import (
    Array,
    Doubt,
    Indices,
    Mask,
    Result,
    Summary,
    counted,
    frame_of_lines,
    named_direction,
    percent,
)
from condensation.multiplicity import activation_of
from condensation.verify.checks._claim import Claim, Verdict
from condensation.verify.checks._closest import (
    WhatHappened,
    agreement_in_words,
    loss_in_words,
    verdict_in_words,
    what_happened,
)
from condensation.verify.checks._criteria import CRITERIA
from condensation.verify.checks._judge import Judgement
from condensation.verify.checks._neurons import neurons_of
from condensation.verify.checks._observed import followed_neurons, median_alignment
from condensation.verify.training import HIDDEN, NetworkPlan

_PAPER_STAGE_END = 0.7  # Zhou et al. end the initial stage when the loss is down to this part
_PROTOCOL_WORDS = {
    "plain": "with one rate",
    "clock": "with a rate for each neuron",
    "flow": "with the targets' mean fitted at each step",
}
_CURVE_POINTS = 200
_MOST_DEGREE = 20  # of a polynomial that so many points still fit stably


@dataclass(frozen=True, eq=False, repr=False)
class History(Result):
    """Snapshots along the run, all (t,)."""

    steps: Indices
    loss: Array  # mean over the networks
    alignment: Array  # median |cos| to the nearest predicted line, over the neurons that end up grown
    growth: Array  # median |w| / |w at the start|, over the same neurons
    angle: Array  # degrees; the median of which ``closest_angle`` is the least


@dataclass(frozen=True, eq=False, repr=False)
class OutputCurve(Result):
    """For one input: the first network's output at the end of the stage, and its best polynomial of degree p."""

    x: Array
    output: Array
    fit: Array
    degree: int


@dataclass(frozen=True, eq=False, repr=False)
class Verification(WhatHappened):
    """A prediction beside what trained networks did. The neurons of all networks are pooled."""

    verdict: Verdict
    reason: str
    coverage: float  #: the part of the grown neurons that lies within 1° of a listed line
    untested: tuple[int, ...]  #: rows of ``predicted.lines`` that were shown neither to attract nor to repel
    predicted: Prediction
    angles: Array  #: (k,), degrees from each predicted line to the nearest observed one
    protocol: str
    width: int
    n_networks: int
    init_std: float
    lr: float | None  #: None if it was set anew at each step
    steps: int  #: that were run
    stage_end: int  #: the step at which the last neuron was judged
    growth: float  #: median over the neurons that grew
    loss_ratio: float  #: at the end of the stage, over the initial loss
    seventy_percent_step: int | None  #: where the paper's rule ends the stage: the loss is down to 70%
    weights: Array  #: (networks, width, D) at the end of the stage
    output_weights: Array  #: (networks, width, K), likewise
    history: History
    curve: OutputCurve | None
    notes: tuple[str, ...]
    _claim: Claim
    _trained_shares: Array | None  # (k,), if they were counted in a standard run
    _counted_in_second_run: bool
    _method: str  # of training, in words
    _chose_start: bool  # the check chose ``init_std``, and not the user

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each predicted line: what training did, and its coordinates."""
        columns = {"share": self._claimed_shares(), "trained_share": self._shares_found(), "angle": self.angles}
        return frame_of_lines(columns, self.predicted.lines, self.predicted.coordinates)

    def _summary(self) -> Summary:
        predicted, observed = self.predicted, self.observed
        answer = verdict_in_words(self.verdict, self.reason)
        if self.verdict == "confirmed" and self._chose_start:
            answer += " That was from tiny weights; give your own `init_std` and `lr` to test your run."
        facts = {
            "target": predicted.outputs,
            "networks": f"{self.n_networks} of width {self.width}, from weights of size {self.init_std:.2g}",
            "training": f"{counted(self.steps, 'step')} of {self._method}",
            "judged": f"after the weights grew {self.growth:.3g}-fold, {loss_in_words(self.loss_ratio)}",
            "lines": f"{predicted.n_lines} predicted, {observed.n_lines} trained at step {self.observed_step}",
            **agreement_in_words(self, self.coverage),
        }
        title = f"{predicted.activation}: {self.verdict}"
        return Summary(answer, title, facts, self._table(), self.notes, most_rows=MOST_PRINTED_LINES)

    def _matches(self) -> Mask:
        """Tell which trained lines, in rows, lie on which predicted ones."""
        return self._claim.angles_to_lines(self.observed.lines) <= CRITERIA.off_line

    def _claimed_shares(self) -> Array:
        return np.full(len(self.angles), np.nan) if self._claim.shares is None else self._claim.shares.on_lines

    def _shares_found(self) -> Array:
        if self._trained_shares is not None:
            return self._trained_shares
        return np.asarray(self.observed.counts @ self._matches() / len(self.observed.labels))

    def _table(self) -> dict[str, Any]:
        """Give each predicted line a row, and each trained line that matches none."""
        observed, names, matches = self.observed, self.predicted.coordinates, self._matches()
        claimed, found = self._claimed_shares(), self._shares_found()
        rows: list[tuple[Any, ...]] = []
        for k, line in enumerate(self.predicted.lines):
            angle = f"{self.angles[k]:.2g}°" if matches[:, k].any() else None
            share = None if np.isnan(claimed[k]) else percent(claimed[k])
            rows.append((k + 1, share, percent(found[k]), angle, named_direction(line, names)))
        unmatched = ~matches.any(axis=1)
        unmatched_shares = observed.counts[unmatched] / len(observed.labels)
        for line, trained in zip(observed.lines[unmatched], unmatched_shares, strict=True):
            rows.append(("other", None, percent(trained), None, named_direction(line, names)))
        rows = [rows[k] for k in printed_order(np.r_[np.fmax(claimed, found), unmatched_shares])]
        counted_in = "share in second run" if self._counted_in_second_run else "trained share"
        headings = ("line", "predicted share", counted_in, "off by", "direction of the input weights")
        return dict(zip(headings, zip(*rows, strict=True), strict=False))


def verification(
    judgement: Judgement,
    claim: Claim,
    predicted: Prediction,
    plan: NetworkPlan,
    trajectory: Trajectory,
    approach: Approach,
) -> Verification:
    """Put a verdict together with what there is to show of its run."""
    paths = trajectory.layers[HIDDEN]
    assert paths.output_weights is not None
    weights = paths.final.reshape(plan.n_networks, plan.width, -1)
    output_weights = paths.output_weights.reshape(plan.n_networks, plan.width, -1)
    happened = what_happened(approach, paths, trajectory.loss, judgement.verdict)
    observed = happened.observed
    neurons = neurons_of(paths, CRITERIA, claim.left_out)
    losses = trajectory.loss
    ratios = losses / losses[0] if losses[0] > 0 else np.ones_like(losses)
    stage_end = int(paths.ended.max())
    notes = [*predicted.notes, *observed.notes]
    if plan.act != activation_of(plan.setup.term):
        notes.append("The activation's formula loses its digits near 0, so its Taylor series was used there.")
    reason = judgement.reason
    if plan.races_mean and judgement.verdict != "confirmed":
        reason += (
            " The neurons may have grown before the mean of the targets was fitted, which moves their lines and keeps "
            "them turning. Centre the targets and scale them to size 1."
        )
    usual = plan.setup.optimizer
    has_own_scale = plan.setup.lr or plan.setup.init_std
    if has_own_scale and usual.eps > plan.optimizer.eps and eps_stalls(replace(plan.setup, init_std=plan.init_std)):
        notes.append(
            f"This run had a tiny `eps`. {usual.title}'s default of {usual.eps:g} is above the first gradients from "
            f"this start, and would slow it. Pass `adam_eps={usual.eps:g}` to check that."
        )
    if trajectory.ending == "diverged" and neurons.n_grown:
        notes.append(Doubt("Training diverged after the initial stage."))
    return Verification(
        verdict=judgement.verdict,
        reason=reason,
        coverage=judgement.coverage,
        untested=judgement.untested,
        predicted=predicted,
        **vars(happened),
        angles=claim.angles_to_lines(observed.lines).min(axis=0, initial=90.0),
        protocol=plan.protocol,
        width=plan.width,
        n_networks=plan.n_networks,
        init_std=plan.init_std,
        lr=plan.optimizer.lr,
        steps=int(trajectory.steps[-1]),
        stage_end=stage_end,
        growth=float(np.median(neurons.growth[neurons.grown]) if neurons.n_grown else neurons.growth.max()),
        loss_ratio=float(ratios[stage_end]),
        seventy_percent_step=next((int(step) for step in np.flatnonzero(ratios <= _PAPER_STAGE_END)), None),
        weights=weights,
        output_weights=output_weights,
        history=_history(claim, trajectory, approach),
        curve=_curve(plan, weights[0], output_weights[0]),
        notes=tuple(notes),
        _claim=claim,
        _trained_shares=judgement.trained_shares,
        _counted_in_second_run=judgement.trained_shares is not None and paths.second_run is not None,
        _method=_method(plan),
        _chose_start=plan.setup.init_std is None,
    )


def _method(plan: NetworkPlan) -> str:
    setup, optimizer = plan.setup, plan.optimizer
    if plan.rates is None:
        return f"{setup.method}, {_PROTOCOL_WORDS[plan.protocol]}"
    settings = {
        "lr": optimizer.lr,
        "batch size": setup.batch_size,
        "momentum": optimizer.momentum,
        "weight decay": optimizer.decay,
        "eps": optimizer.eps,
    }
    listed = ", ".join(f"{name} {value:.4g}" for name, value in settings.items() if value)
    return f"{optimizer.name}{f' ({listed})' if listed else ''} on {setup.loss.title}, in {setup.dtype}"


def _history(claim: Claim, trajectory: Trajectory, approach: Approach) -> History:
    paths = trajectory.layers[HIDDEN]
    followed = followed_neurons(claim, paths)
    closest = {approach.closest_step: approach.closest_weights} if approach.steps else {}
    snapshots = dict(sorted({**paths.snapshots, **closest}.items()))
    steps = np.array(list(snapshots))
    return History(
        steps=steps,
        loss=trajectory.loss[steps],
        alignment=np.array([median_alignment(claim, w[followed]) for w in snapshots.values()]),
        growth=np.array([np.median(paths.growth(w)[followed]) for w in snapshots.values()]),
        angle=np.array([median_angle(w, claim.lines, claim.left_out) for w in snapshots.values()]),
    )


def _curve(plan: NetworkPlan, w: Array, a: Array) -> OutputCurve | None:
    inputs = plan.setup.data.x
    if inputs.shape[1] != 1 or inputs.min() == inputs.max():
        return None
    x = np.linspace(inputs.min(), inputs.max(), _CURVE_POINTS)
    z = w @ input_matrix(x[:, None], bias=plan.setup.bias).T
    with np.errstate(all="ignore"):
        output = a[:, 0] @ plan.act(torch.from_numpy(z)).numpy()
    if not np.isfinite(output).all():
        return None
    degree = min(plan.setup.order, _MOST_DEGREE)
    return OutputCurve(x, output, np.polynomial.Chebyshev.fit(x, output, degree)(x), degree)
