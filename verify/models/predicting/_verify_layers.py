"""Check the predictions for a user's model by training a copy of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import Prediction
from condensation.analysis.run import Approach, LossLike, OptimizerLike, Setup
from condensation.core import (
    Interrupted,
    Result,
    Seed,
    SettingError,
    Summary,
    TheoryError,
    as_frame,
    check_count,
    generator,
    percent,
    shows_progress,
    warns_of_doubts,
)
from condensation.verify.checks import (
    CRITERIA,
    Claim,
    FurtherRuns,
    Verdict,
    WhatHappened,
    agreement_in_words,
    decide,
    followed_neurons,
    median_alignment,
    read_claim,
    verdict_in_words,
    what_happened,
)
from condensation.verify.models.predicting._layer_stage import LayerStage
from condensation.verify.models.predicting._layer_training import plan_for_layers, train_copy
from condensation.verify.models.predicting._predict_layers import LayerPredictions, snapshot
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Forward, Selection, skipped_notes
from condensation.verify.training import MOST_STEPS

_WARM_UP_GROWTH = 30.0  # by then a layer's inputs and signal have mostly turned to where they will stay
_JUDGED_GROWTH = 10.0  # after a later prediction, so that nine tenths of the judged weights were not there to be seen
_OUTRUN = 1.1  # times the largest weight; Adam's lines have a bias of at most that weight's size


@dataclass(frozen=True, eq=False, repr=False)
class LayerCheck(WhatHappened):
    """One layer after training. Alignments are the median absolute cosine of the grown neurons to the nearest line."""

    verdict: Verdict
    reason: str
    coverage: float  #: the part of the grown neurons that lies within 1° of a listed line
    untested: tuple[int, ...]  #: rows of the prediction's lines that were shown neither to attract nor to repel
    predicted_at: int  #: the step at which the tested prediction was made
    alignment: float  #: with the tested prediction
    initial_alignment: float  #: with the package's prediction at step 0
    growth: float  #: median over the neurons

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
        return (*self.predicted._all_notes(), *self.notes)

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
            "predicted at step": [check.predicted_at for check in checks],
        }
        reasons = {}
        for name, check in self.layers.items():
            closest = agreement_in_words(check, check.coverage).get("closest")
            reasons[f"layer {name}"] = f"{check.reason} Closest: {closest}" if closest else check.reason
        return Summary(answer, f"Layers after {self.steps} steps: {self.verdict}", reasons, table, self.notes)


@dataclass(frozen=True, eq=False)
class _Snapshot:
    """The package's prediction for one layer at one step."""

    step: int
    growth: float
    prediction: Prediction
    setup: Setup
    signal_share: float


@shows_progress("checking")
@warns_of_doubts
def verify_layers(
    model: nn.Module,
    data: DataLike,
    *,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    prediction: Mapping[str, Any] | None = None,
    lr: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    drop_last: bool = True,
    layers: Selection = None,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> LayerVerification:
    """Train a float64 copy of the model, and judge each layer as ``verify_orientations`` judges its networks.

    With one hidden layer, the prediction from before training is tested. With more, each layer's inputs and
    signal first have to turn, so it is predicted once it has grown 30-fold, and judged only if it then grows
    tenfold more. ``prediction`` maps layer names to predictions, their ``to_dict()``, or lines to test instead.

    Training stops when the initial stage ends, or later if neurons are still closing in, or after 2000 steps. Given
    ``steps`` are run in full. The verdict always rests on the end of that stage. Without ``lr``, the rate of Adam
    and its like starts at the size of the weights and rises after 200 steps; with ``batch_size`` it stays at a quarter
    of that size. An optimiser that is given by name has a tiny ``eps``, and the name "mse" has a factor ½. Pass your
    own loss and optimiser to train just as you do.

    >>> from condensation.verify import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1)), std=1e-8, rng=0)
    >>> check = verify_layers(model, "sample:fig5").layers["0"]
    >>> check.verdict, check.coverage, check.predicted_at
    ('confirmed', 1.0, 0)
    """
    check_count("steps", steps, most=MOST_STEPS, optional=True)
    with torch.inference_mode(False):
        copy = WorkingCopy(
            model,
            data,
            optimizer=optimizer,
            lr=lr,
            loss=loss,
            target=target,
            forward=forward,
            batch_size=batch_size,
            drop_last=drop_last,
        )
        return _check_copy(copy, prediction, steps, layers, generator(rng))


def _check_copy(
    copy: WorkingCopy, prediction: Any, steps: int | None, layers: Selection, rng: np.random.Generator
) -> LayerVerification:
    first, setups, stage = snapshot(copy, layers, rng)
    at_start = {name: _Snapshot(0, 1.0, first[name], setups[name], first.signal_shares[name]) for name in first}
    given = _given_predictions(prediction, at_start)
    later: dict[str, _Snapshot | None] = {}

    def claim_of(name: str, own: _Snapshot) -> tuple[Claim, Prediction]:
        return _layer_claim(copy, stage, name, given.get(name, own.prediction), own)

    def approach_to(name: str, own: _Snapshot) -> Approach:
        claim = claim_of(name, own)[0]
        return Approach(claim.lines, claim.left_out)

    approaches = {name: [approach_to(name, start)] for name, start in at_start.items()}  # one for each prediction

    def predict_after_warm_up(step: int, growth: dict[str, float]) -> None:
        for name in at_start:
            if len(copy.traced.layers) > 2 and name not in later and growth[name] >= _WARM_UP_GROWTH:
                later[name] = warm = _predict_again(copy, name, step, growth[name], rng)
                if warm is not None and name not in given:
                    approaches[name].append(approach_to(name, warm))

    plan = plan_for_layers(copy, setups, steps)
    trajectory = train_copy(copy, stage, setups, plan, on_growth=predict_after_warm_up, approaches=approaches, rng=rng)
    checks, tested, shares = {}, {}, {}
    for name, start in at_start.items():
        paths = trajectory.layers[name]
        growth = float(np.median(paths.growth(paths.final)))
        warm = later.get(name)
        own = warm if warm and growth >= _JUDGED_GROWTH * warm.growth else start
        claim, tested[name] = claim_of(name, own)
        runs = FurtherRuns(own.setup, own.prediction, copy.traced.device, rng)
        judgement, trajectory = decide(claim, trajectory, name, runs)
        followed = paths.final[followed_neurons(claim, paths)]
        initial_claim = _layer_claim(copy, stage, name, start.prediction.lines, start)[0]
        shares[name] = own.signal_share
        approach = approaches[name][0 if own is start else -1]
        checks[name] = LayerCheck(
            verdict=judgement.verdict,
            reason=judgement.reason,
            coverage=judgement.coverage,
            untested=judgement.untested,
            predicted_at=0 if name in given else own.step,
            alignment=median_alignment(claim, followed),
            initial_alignment=median_alignment(initial_claim, followed),
            growth=growth,
            **vars(what_happened(approach, paths, trajectory.loss, judgement.verdict)),
        )
    result = LayerVerification(
        verdict=_overall([check.verdict for check in checks.values()]),
        layers=checks,
        predicted=replace(first, layers=tested, signal_shares=shares),
        steps=int(trajectory.steps[-1]),
        notes=(*skipped_notes(first.skipped), *_advice(copy, first, checks), *first.notes),
    )
    if trajectory.ending == "interrupted":
        raise Interrupted(result)
    return result


def _given_predictions(prediction: Any, at_start: Mapping[str, _Snapshot]) -> Mapping[str, Any]:
    """Check the user's predictions before any training."""
    if prediction is None:
        return {}
    if isinstance(prediction, Mapping) and {"layers", "signal_shares"} <= prediction.keys():
        prediction = prediction["layers"]  # the ``to_dict()`` of ``predict_layers``
    if not isinstance(prediction, Mapping):
        raise SettingError(
            f"`prediction` must map layer names to predictions, as in {{{next(iter(at_start))!r}: lines}}, "
            f"not {type(prediction).__name__}."
        )
    for name, given in prediction.items():
        if name not in at_start:
            raise SettingError(f"`prediction` names {name!r}, which is not checked. Choose from {list(at_start)[:30]}.")
        read_claim(given, at_start[name].prediction, at_start[name].setup)
    return prediction


def _predict_again(
    copy: WorkingCopy, name: str, step: int, growth: float, rng: np.random.Generator
) -> _Snapshot | None:
    """Return ``None`` if the theory does not cover the layer at its present inputs."""
    try:
        found, setups, _ = snapshot(copy, name, rng)
    except TheoryError:
        return None
    return _Snapshot(step, growth, found[name], setups[name], found.signal_shares[name])


def _layer_claim(
    copy: WorkingCopy, stage: LayerStage, name: str, given: Any, own: _Snapshot
) -> tuple[Claim, Prediction]:
    """Read a claim, and leave the bias out of it where a snapshot cannot say how far Adam moves it."""
    setup = own.setup
    claim, shown = read_claim(given, own.prediction, setup)
    # Adam speeds a weight up while its gradient grows. A deeper layer's inputs grow, but the 1 that feeds its bias
    # does not, so the bias falls behind. And with centred targets its gradient is only the output bias's jitter.
    is_deeper = name != next(iter(copy.traced.layers))
    follows_jitter = setup.order == 1 and not setup.sharp_kink and not (stage.clear_means().any() or setup.batch_noise)
    # Neither makes the bias outrun the fastest weight, so a claim that it does is tested as it stands.
    sizes = np.abs(claim.lines)
    outruns = bool((sizes[:, -1] > _OUTRUN * sizes[:, :-1].max(axis=1, initial=0)).any())
    if setup.optimizer.on_cube and setup.bias and (is_deeper or follows_jitter) and not outruns:
        claim = replace(claim, left_out=tuple({*claim.left_out, len(setup.coordinates) - 1}))
    return claim, shown


def _overall(verdicts: list[Verdict]) -> Verdict:
    if "refuted" in verdicts:
        return "refuted"
    return "confirmed" if set(verdicts) == {"confirmed"} else "inconclusive"


def _advice(copy: WorkingCopy, first: LayerPredictions, checks: Mapping[str, LayerCheck]) -> list[str]:
    optimizer = copy.optimizer
    if optimizer.lr and optimizer.with_tiny_eps().eps < optimizer.eps:
        return [
            f"This run had a tiny `eps`. {optimizer.title}'s default of {optimizer.eps:g} slows it while the gradients "
            "are below that. To check your run as it is, pass your own optimiser as `optimizer`."
        ]
    if not first.small or not optimizer.has_flow or min(c.growth for c in checks.values()) >= CRITERIA.least_growth:
        return []
    return ["Some layers grew too little to align. Start smaller, or use Adam, which moves all layers alike."]
