"""One training run, against which any number of predictions can be tested."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import angles_between, length, unit
from condensation.analysis.orientations import Prediction, Problem, predict
from condensation.core import Array, DataError, as_floats, warned
from condensation.multiplicity import Activation
from condensation.verify.checks._descent import descend
from condensation.verify.checks._judge import Claim, Neurons, Verdict, judge, obstacle
from condensation.verify.checks._networks import Networks, numpy
from condensation.verify.checks._plan import Plan, make_plan
from condensation.verify.checks._record import Record
from condensation.verify.checks._stage import without_cancellation
from condensation.verify.checks._verification import History, OutputCurve, Verification

_PROBES = 3
_ADAM_PROBE = 100.0  # initial scales, so that Adam's first steps do not throw a probe off its direction
_PROBE_ANGLE = 0.005  # radians


class Trial:
    def __init__(
        self,
        act: Activation,
        problem: Problem,
        rng: np.random.Generator,
        device: torch.device,
        protocol: str = "auto",
        n_networks: int | None = None,
        lr: float | None = None,
        steps: int | None = None,
    ) -> None:
        self.rng, self.own = rng, predict(problem, rng)
        self.plan = plan = make_plan(act, problem, self.own, protocol, n_networks, lr, steps)
        self.notes: tuple[str, ...] = ()
        if plan.init_std <= plan.stage.floor and not (problem.init_std or problem.offset):
            steady = without_cancellation(act, problem.order)
            better = make_plan(steady, problem, self.own, protocol, n_networks, lr, steps)
            if better.init_std < plan.init_std / 10:
                act, plan, self.plan = steady, better, better
                self.notes = ("σ cancels near 0, so there it was computed from its Taylor series.",)
        if plan.stage.problem.one_sided != problem.one_sided:  # δ depends on the width that was just chosen
            self.own = predict(plan.stage.problem, rng)
        shape = (plan.n_networks, plan.width)
        w = plan.init_std * rng.standard_normal((*shape, len(problem.coordinates)))
        a = plan.init_std * rng.standard_normal((*shape, problem.data.y.shape[1]))
        self.networks = Networks(act, plan.stage.problem, w, a, device)

    @functools.cached_property
    def record(self) -> Record:
        record = Record(self.networks.weights()[0])
        try:
            descend(self.networks, self.plan, record)
        except KeyboardInterrupt:
            if not record.snapshots:
                raise
            record.interrupted = True
        return record

    def test(self, prediction: Any = None) -> Verification:
        own, plan, networks, problem = self.own, self.plan, self.networks, self.networks.problem
        predicted = own if prediction is None else _adopt(prediction, own)
        record = self.record
        neurons = Neurons.of(record.without(own.undetermined), sharp_kink=problem.sharp_kink)
        compared = neurons.measure()
        observed = Neurons.of(record, sharp_kink=problem.sharp_kink).measure() if own.undetermined else compared

        claim = _claim(predicted, own, problem)
        verdict: Verdict = "inconclusive"
        reason = obstacle(plan, record, neurons, own)
        if reason is None:
            probe = functools.partial(_probe, networks.act, plan, own, networks.device, self.rng)
            verdict, reason = judge(claim, neurons, compared, own, plan, record, probe)

        losses, end = np.array(record.losses), int(record.ended.max())
        ratios = losses / losses[0] if 0 < losses[0] < np.inf else np.ones_like(losses)
        unsigned = Claim(predicted.lines, False, claim.undetermined)
        notes = (
            [warned("Training diverged after the initial stage.")] if record.diverged and neurons.grown.any() else []
        )
        return Verification(
            verdict=verdict,
            reason=reason,
            predicted=predicted,
            observed=observed,
            angles=unsigned.angles(compared.lines)[:, :-1].min(axis=0, initial=90.0),
            protocol=plan.protocol,
            width=plan.width,
            n_networks=plan.n_networks,
            init_std=plan.init_std,
            lr=plan.lr,
            steps=len(losses) - 1,
            stage_end=end,
            growth=float(np.median(neurons.growth[neurons.grown]) if neurons.grown.any() else neurons.growth.max()),
            loss_ratio=float(ratios[end]),
            seventy_percent_step=next((int(step) for step in np.flatnonzero(ratios <= 0.7)), None),
            weights=record.final,
            output_weights=record.final_a,
            history=_history(record, neurons, unsigned),
            curve=_curve(networks, record),
            notes=(*predicted.notes, *observed.notes, *self.notes, *notes),
        )


def _adopt(given: Any, own: Prediction) -> Prediction:
    """Return a whole ``Prediction`` as it is, and build one around lines that the user chose."""
    lines = np.atleast_2d(as_floats("`prediction`", getattr(given, "lines", given)))
    if lines.ndim != 2 or lines.shape[1] != len(own.coordinates) or not length(lines).all():
        raise DataError(
            f"`prediction` needs nonzero lines with the coordinates {own.coordinates}, not shape {lines.shape}. "
            "Predict with the same inputs and `bias`."
        )
    lines = unit(lines)
    if isinstance(given, Prediction) and len(given.strengths) == len(lines):
        between = angles_between(given.orientations, lines, signed=False)
        if not between.size or max(between.min(axis=0).max(), between.min(axis=1).max()) < 1e-3:
            return given
    unknown = np.full(len(lines), np.nan)
    return replace(
        own,
        lines=lines,
        orientations=np.vstack([lines, -lines]),
        strengths=unknown,
        gaps=unknown,
        residuals=unknown,
        status="given",
        method="the caller",
        complete=False,
        notes=(),
    )


def _claim(predicted: Prediction, own: Prediction, problem: Problem) -> Claim:
    """Test signs only where a side is singled out, and not while a shared sign is fading."""
    sided = any(p.n_orientations < 2 * p.n_lines for p in (predicted, own))
    fading = problem.shift.any() and not problem.one_sided
    signed = sided and not fading and predicted.status != "given"
    return Claim(predicted.orientations if signed else predicted.lines, signed, own.undetermined)


def _probe(
    act: Activation, plan: Plan, own: Prediction, device: torch.device, rng: np.random.Generator, directions: Array
) -> list[Neurons]:
    """Train networks whose only live neuron starts just beside one of the directions."""
    problem, form = plan.stage.problem, own._landscape.form
    centres = np.repeat(directions, _PROBES, axis=0)
    nudge = unit(rng.standard_normal(centres.shape))
    # A weak line has a narrow valley, so the nudge is small in the pre-activations too.
    nudge *= np.minimum(1, length(centres @ form.sample.T) / np.maximum(length(nudge @ form.sample.T), 1e-300))[:, None]
    own_values = form.values(centres)
    for _ in range(8):  # and its lobe may be narrower still, beyond which F has the other sign
        crossed = (form.values(centres + 2 * _PROBE_ANGLE * nudge) * own_values).sum(axis=1) < 0
        if not crossed.any():
            break
        nudge[crossed] /= 4
    width = plan.width if problem.offset else 1
    w = np.zeros((len(centres), width, centres.shape[1]))
    size = _ADAM_PROBE if problem.adam else 1.0
    w[:, 0] = size * plan.init_std * np.sqrt(centres.shape[1]) * unit(centres + _PROBE_ANGLE * nudge)
    networks = Networks(act, problem, w, np.zeros((len(w), width, problem.data.y.shape[1])), device)
    descend(networks, replace(plan, steps=None), record := Record(w))
    probes = Neurons.of(record.without(own.undetermined), sharp_kink=problem.sharp_kink)[::width]
    return [probes[k : k + _PROBES] for k in range(0, len(w), _PROBES)]


def _history(record: Record, neurons: Neurons, lines: Claim) -> History:
    followed = neurons.grown if neurons.grown.any() else ~neurons.grown
    steps = np.array(list(record.snapshots))
    angles = [lines.angles(w.reshape(len(followed), -1)[followed]).min(axis=1) for w in record.snapshots.values()]
    growth = [record.growth(w).ravel()[followed] for w in record.snapshots.values()]
    alignment = np.cos(np.radians(np.minimum(np.median(angles, axis=1), 90)))
    return History(steps, np.array(record.losses)[steps], alignment, np.median(growth, axis=1))


def _curve(networks: Networks, record: Record) -> OutputCurve | None:
    data = networks.problem.data
    if data.x.shape[1] != 1 or data.x.min() == data.x.max():
        return None
    x = np.linspace(data.x.min(), data.x.max(), 200)
    z = record.final[0] @ input_matrix(x[:, None], bias=networks.problem.bias).T
    output = record.final_a[0, :, 0] @ numpy(networks.act(networks.tensor(z)))
    if not np.isfinite(output).all():
        return None
    degree = min(networks.problem.order, 20)
    return OutputCurve(x, output, np.polynomial.Chebyshev.fit(x, output, degree)(x), degree)
