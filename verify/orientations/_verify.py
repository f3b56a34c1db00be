"""Check a prediction by training real networks."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from condensation.analysis._checks import Array, Seed, as_floats, check_choice, check_count, check_positive, generator
from condensation.analysis._data import DataLike, Target
from condensation.analysis.orientations._geometry import angles_between, length, unit
from condensation.analysis.orientations._predict import pose, predict
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.orientations._problem import Problem
from condensation.multiplicity import Activation, as_activation
from condensation.multiplicity._activation import ActivationLike
from condensation.multiplicity._errors import DataError, doubt
from condensation.verify._runtime import as_device
from condensation.verify.orientations._descent import descend
from condensation.verify.orientations._judge import Claim, Neurons, Verdict, judge, obstacle
from condensation.verify.orientations._networks import Networks, numpy
from condensation.verify.orientations._plan import PROTOCOLS, Plan, make_plan
from condensation.verify.orientations._record import Record
from condensation.verify.orientations._verification import History, OutputCurve, Verification

_PROBES = 3
_PROBE_ANGLE = 0.005  # radians


def verify_orientations(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    optimizer: str = "gd",
    loss: str = "mse",
    bias: bool = True,
    output_bias: bool = False,
    prediction: Prediction | Any = None,
    width: int | None = None,
    n_networks: int | None = None,
    init_std: float | None = None,
    lr: float | None = None,
    steps: int | None = None,
    protocol: str = "auto",
    device: str | torch.device | None = None,
    rng: Seed = 0,
) -> Verification:
    """Train two-layer networks from small weights, and compare their neurons with the prediction.

    The verdict is ``"confirmed"`` if the neurons that grew lie within 1° of it, ``"refuted"`` if they
    come to rest elsewhere or leave a predicted line, and otherwise ``"inconclusive"``.

    ``prediction`` puts another ``Prediction``, or an array of lines, to the test. Settings left as
    ``None`` are chosen from the problem. ``protocol`` is ``"plain"``, ``"clock"`` or ``"flow"``; a given
    ``lr`` is the fixed learning rate of the first, and the relative step of the others. A given
    ``steps`` is run in full, and the verdict still rests on the end of the initial stage.

    >>> check = verify_orientations("x tanh(x)", "sample:fig5")
    >>> check.verdict, check.observed.n_lines
    ('confirmed', 2)
    """
    check_choice("protocol", protocol, PROTOCOLS)
    check_count("n_networks", n_networks, optional=True)
    check_count("steps", steps, optional=True)
    check_positive("lr", lr, optional=True)
    activation, place = as_activation(act), as_device(device)
    problem = pose(activation, data, target, optimizer, loss, bias, output_bias, width, init_std)
    random = generator(rng)
    own = predict(problem, random)
    plan = make_plan(activation, problem, own, protocol, n_networks, lr, steps)
    if plan.stage.problem.one_sided != problem.one_sided:  # δ depends on the width that was just chosen
        own = predict(plan.stage.problem, random)
    problem = plan.stage.problem
    predicted = own if prediction is None else _adopt(prediction, own)

    shape = (plan.n_networks, plan.width)
    w = plan.init_std * random.standard_normal((*shape, len(problem.coordinates)))
    a = plan.init_std * random.standard_normal((*shape, problem.data.y.shape[1]))
    networks = Networks(activation, problem, w, a, place)
    record = descend(networks, plan)
    neurons = Neurons.of(record)
    observed = neurons.measure()

    claim = _claim(predicted, own, problem)
    verdict: Verdict = "inconclusive"
    reason = obstacle(plan, record, neurons, own)
    if reason is None:
        probe = functools.partial(_probe, activation, plan, own, place, random)
        verdict, reason = judge(claim, neurons, observed, own, plan, record, probe)

    losses, end = np.array(record.losses), int(record.ended.max())
    ratios = losses / losses[0] if 0 < losses[0] < np.inf else np.ones_like(losses)
    unsigned = Claim(predicted.lines, False, claim.undetermined)
    notes = [doubt("Training diverged after the initial stage.")] if record.diverged and neurons.grown.any() else []
    return Verification(
        verdict=verdict,
        reason=reason,
        predicted=predicted,
        observed=observed,
        angles=unsigned.angles(observed.lines)[:, :-1].min(axis=0, initial=90.0),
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
        notes=(*predicted.notes, *observed.notes, *notes),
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
    nudge *= np.minimum(1, length(centres @ form.x.T) / np.maximum(length(nudge @ form.x.T), 1e-300))[:, None]
    width = plan.width if problem.offset else 1
    w = np.zeros((len(centres), width, centres.shape[1]))
    w[:, 0] = plan.init_std * np.sqrt(centres.shape[1]) * unit(centres + _PROBE_ANGLE * nudge)
    networks = Networks(act, problem, w, np.zeros((len(w), width, problem.data.y.shape[1])), device)
    record = descend(networks, replace(plan, steps=None))
    rows = (record.final[:, 0], record.growth(record.final)[:, 0], record.movement()[:, 0])
    return [Neurons(*(row[k : k + _PROBES] for row in rows)) for k in range(0, len(w), _PROBES)]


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
    z = record.final[0] @ replace(data, x=x[:, None]).design(bias=networks.problem.bias).T
    output = record.final_a[0, :, 0] @ numpy(networks.act(networks.tensor(z)))
    if not np.isfinite(output).all():
        return None
    degree = min(int(np.ceil(networks.problem.order)), 20)
    return OutputCurve(x, output, np.polynomial.Chebyshev.fit(x, output, degree)(x), degree)
