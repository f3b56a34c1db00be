"""Say why a model's loss is stuck."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from condensation.analysis.data import DataLike, Target
from condensation.analysis.rank import DEFAULT_EPS, count_above
from condensation.analysis.run import MEAN, LossLike, read_loss
from condensation.core import Seed, check_positive, generator, shows_progress, warns_of_doubts
from condensation.multiplicity import has_sharp_kink
from condensation.verify.models.loss import Residual
from condensation.verify.models.reviving._capacity import floor_of
from condensation.verify.models.reviving._decision import decide
from condensation.verify.models.reviving._diagnosis import Diagnosis, FoundReason, Reason
from condensation.verify.models.reviving._inquiry import Inquiry
from condensation.verify.models.reviving._ladder import Ladder
from condensation.verify.models.reviving._live_state import read_live_optimizer
from condensation.verify.models.reviving._run_loss import without_autocast
from condensation.verify.models.reviving._stuck_model import MOST_SAMPLES, LossRecipe, StuckModel, unfrozen
from condensation.verify.models.reviving._wiring import misread_residual
from condensation.verify.models.tracing import Forward, unwrap
from condensation.verify.models.watching import Meeting, read_spectra

_ALL_FROZEN = "Every weight is frozen. They count as trainable here, so unfreeze them to go on."
_KINK_IN_EQUATION = (
    "An activation here has a kink, as ReLU has, which a second derivative cannot see: if your equation has one, "
    "switch to tanh or sin first."
)


@shows_progress("diagnosing")
@warns_of_doubts
def diagnose(
    model: nn.Module,
    data: DataLike,
    *,
    residual: Residual | None = None,
    objective: Residual | None = None,
    loss: LossLike = "mse",
    optimizer: Optimizer | None = None,
    eps: float = DEFAULT_EPS,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> Diagnosis:
    """Tell why a loss is no lower, by trying changes: a refit, new neurons, other rates, L-BFGS and other scales.

    A change counts if it really ends well below training on, judged on a quarter of the samples that it was not fitted
    to. ``reasons`` names what the changes show, the likeliest first. The model is left as it was.

    ``loss`` is a name, a torch loss module, or a function of the output and the target, each at torch's own scale.
    With one logit, "cross_entropy" is the binary one. For an equation, ``residual(model)`` returns a tensor, or
    several, whose mean squares sum to the loss. ``objective(model)`` returns any other loss, such as an energy. With
    either, ``data`` is the inputs alone. Pass the run's ``optimizer`` to have its rate tested; it is never stepped. The
    other arguments are ``inspect_model``'s.

    >>> from condensation import init_small_
    >>> model = init_small_(nn.Sequential(nn.Linear(1, 30), nn.Tanh(), nn.Linear(30, 1)), std=0.01, rng=0)
    >>> x = torch.linspace(-1, 1, 200)[:, None]
    >>> diagnose(model, (x, torch.cos(10 * x))).reasons[0]
    'rank'
    """
    check_positive("eps", eps, or_zero=True)
    random = generator(rng)
    optimizer = read_live_optimizer(optimizer, unwrap(model))
    recipe = LossRecipe(data, read_loss(loss, mse=MEAN), residual, objective, target, forward)
    weights = [one for one in model.parameters() if one.is_floating_point()]
    is_frozen = not any(one.requires_grad for one in weights)
    with torch.inference_mode(False), without_autocast(model) as arithmetic, unfrozen(weights if is_frozen else []):
        stuck = StuckModel(model, recipe, arithmetic, optimizer)
        with stuck.studied():
            return _diagnosis(stuck, eps, random, [_ALL_FROZEN] if is_frozen else [])


def _diagnosis(stuck: StuckModel, eps: float, rng: np.random.Generator, notes: list[str]) -> Diagnosis:
    layers = {name: layer for name, layer in stuck.hidden.items() if not layer.doubt}
    spectra = read_spectra(stuck.traced, stuck.loss.batches, layers, eps, Meeting()).spectra if layers else {}
    ranks = {name: count_above(spectrum, eps) for name, spectrum in spectra.items()}
    notes = [*misread_residual(stuck), *stuck.loss.notes, *notes, *_sample_notes(stuck)]
    decision = decide(stuck, rng)
    floor, is_exact, reach = floor_of(stuck, decision)
    inquiry = Inquiry(stuck, decision, ranks)
    ladder = Ladder(inquiry, rng)
    findings = ladder.findings()
    evidence, remedies = _by_reason(findings, "evidence"), _by_reason(findings, "remedy")
    explanation, advice = ladder.without_cause
    if findings:
        explanation, advice = evidence[findings[0].reason], remedies[findings[0].reason]
    if stuck.loss.equation is not None and not ladder.is_fitted and _has_kink(stuck):
        advice = f"{_KINK_IN_EQUATION} {advice}"
    settings: dict[str, Any] = {"layer": None}
    for finding in reversed(findings):
        settings |= finding.settings
    return Diagnosis(
        cause=next((reason for reason in evidence if reason in ("rank", "readout")), "other"),
        explanation=explanation,
        advice=advice,
        loss=stuck.first_loss,
        floor=floor,
        floor_is_estimate=not is_exact,
        reach=reach,
        fresh_floor=inquiry.fresh_floor,
        ranks=ranks,
        widths={name: layers[name].width for name in ranks},
        eps=eps,
        skipped=stuck.skipped,
        notes=(*notes, *inquiry.notes),
        reasons=tuple(evidence),
        evidence=evidence,
        remedies=remedies,
        untested={reason: why for reason, why in inquiry.untested.items() if reason not in evidence},
        tried=inquiry.tried,
        **settings,
    )


def _by_reason(findings: list[FoundReason], part: str) -> dict[Reason, str]:
    reasons = dict.fromkeys(one.reason for one in findings)
    return {reason: " ".join(getattr(one, part) for one in findings if one.reason == reason) for reason in reasons}


def _has_kink(stuck: StuckModel) -> bool:
    terms = (layer.neurons.term for layer in stuck.hidden.values())
    return any(has_sharp_kink(term) for term in terms if term is not None)


def _sample_notes(stuck: StuckModel) -> list[str]:
    n_samples = sum(map(len, stuck.loss.batches))
    if n_samples >= MOST_SAMPLES:
        return [f"Only {n_samples:,} samples were read."]
    if stuck.run.fitted is not None:
        return [f"Each change was judged on {len(stuck.run.left_out):,} samples that it was not fitted to."]
    return [] if stuck.run.is_random else ["No points could be left out, so check any gain on others."]
