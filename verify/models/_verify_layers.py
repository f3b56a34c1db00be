"""Check the predictions for a deep model by training a copy of it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.geometry import length
from condensation.analysis.orientations import Measurement, Prediction, measure_orientations
from condensation.core import Array, Result, Seed, Summary, check_count, check_positive, generator
from condensation.verify.checks import LEAST_GROWTH, TINY_EPS, Claim, Verdict
from condensation.verify.models._inspect import skipped_notes
from condensation.verify.models._predict_layers import LayerPredictions, Snapshots
from condensation.verify.models.tracing._batches import Forward
from condensation.verify.models.tracing._traced_model import Selection, neuron_weights
from condensation.verify.training import progress

_ALIGNED, _ASTRAY = 0.99, 0.9  # |cos|
_GD_PACE = 0.02


@dataclass(frozen=True, eq=False, repr=False)
class LayerCheck(Result):
    """One layer after training. Alignments are the median |cos| of the grown neurons to the nearest line."""

    verdict: Verdict
    alignment: float  # with the snapshot taken at the end
    initial_alignment: float  # with the snapshot taken before training
    growth: float  # median over the neurons
    observed: Measurement


@dataclass(frozen=True, eq=False, repr=False)
class LayerVerification(Result):
    """Snapshots of a deep model beside what its layers did."""

    verdict: Verdict
    layers: dict[str, LayerCheck]
    predicted: LayerPredictions  # at the end
    steps: int
    notes: tuple[str, ...]

    def _summary(self) -> Summary:
        checks = self.layers.values()
        table = {
            "layer": list(self.layers),
            "verdict": [c.verdict for c in checks],
            "lines": [
                f"{self.predicted[n].n_lines} predicted, {c.observed.n_lines} trained" for n, c in self.layers.items()
            ],
        }
        figures = {name: [getattr(c, name) for c in checks] for name in ("alignment", "initial_alignment", "growth")}
        return Summary(f"Layers after {self.steps} steps: {self.verdict}", {}, table | figures, self.notes)


def verify_layers(
    model: nn.Module,
    data: DataLike,
    *,
    optimizer: str = "gd",
    loss: str = "mse",
    lr: float | None = None,
    steps: int | None = None,
    layers: Selection = None,
    target: Target = None,
    forward: Forward | None = None,
    rng: Seed = 0,
) -> LayerVerification:
    """Train a float64 copy of the model, and compare each layer's neurons with ``predict_layers``.

    Training stops when the initial stage ends, or after 2000 steps; given ``steps`` are run in full. Adam's
    default ``lr`` is the size of the weights. A layer is confirmed if its neurons grew 30-fold and lie at a
    median |cos| of 0.99 or more to the last snapshot, and refuted if, within the stage, they lie on lines
    of their own below 0.9.
    """
    check_positive("lr", lr, optional=True)
    check_count("steps", steps, optional=True)
    run, random = Snapshots(model, data, optimizer, loss, target, forward), generator(rng)
    first = run.predict(layers, random)
    initial = {name: neuron_weights(run.traced.modules[name]) for name in first}
    scale = float(np.median([np.sqrt(np.mean(w**2)) for w in initial.values()]))
    done = _train(run, lr or (scale if optimizer == "adam" else None), steps)
    last = run.predict(layers, random, trained=True)
    checks = {}
    for name in (name for name in first if name in last):
        w = neuron_weights(run.traced.modules[name])
        growth = length(w) / np.maximum(length(initial[name]), 1e-300)
        grown = w[growth >= min(LEAST_GROWTH, np.median(growth))]
        observed, alignment = measure_orientations(w), _alignment(last[name], grown)
        enough = np.median(growth) >= LEAST_GROWTH and last[name].status != "degenerate"
        settled = first.small and last.small and observed.counts.sum() > 0.9 * len(w) and last[name].complete
        refuted = enough and settled and alignment < _ASTRAY
        verdict: Verdict = "confirmed" if enough and alignment >= _ALIGNED else "refuted" if refuted else "inconclusive"
        checks[name] = LayerCheck(
            verdict, alignment, _alignment(first[name], grown), float(np.median(growth)), observed
        )
    verdicts = {check.verdict for check in checks.values()}
    overall: Verdict = (
        "refuted" if "refuted" in verdicts else "confirmed" if verdicts == {"confirmed"} else "inconclusive"
    )
    notes = [*skipped_notes(first.skipped | last.skipped), *(note for note in first.notes if note not in last.notes)]
    if first.small and not done:
        notes.append(
            "The output left the initial stage at once, as a bias does under a factor. Remove it, or use Adam."
        )
    elif any(check.growth < LEAST_GROWTH for check in checks.values()):
        notes.append("Some layers grew too little to align. Start smaller, or use Adam, which moves all layers alike.")
    return LayerVerification(overall, checks, last, done, (*notes, *last.notes))


def _alignment(prediction: Prediction, w: Array) -> float:
    angles = Claim(prediction.lines, False, prediction.undetermined).angles(w).min(axis=1)
    return float(np.cos(np.radians(min(np.median(angles), 90))))


def _train(run: Snapshots, lr: float | None, steps: int | None) -> int:
    """Return the steps taken. Without ``lr``, gradient descent changes the fastest layer by 2% a step."""
    parameters = run.trained
    optimizer = torch.optim.Adam(parameters, eps=TINY_EPS) if run.optimizer == "adam" else torch.optim.SGD(parameters)
    width, kept = max(layer.width for layer in run.traced.layers.values()), (0, run.model.state_dict())
    offsets = max(float(layer.term.value) ** 2 if layer.term else 0 for layer in run.traced.layers.values())
    for step in progress(steps or 2000, "training"):
        with torch.enable_grad():
            output = run.output()
        if step % 5 == 0:
            calls = run.traced.run(run.batches[0], lambda *_: None, keep=True)[1]
            if not output.isfinite().all() or (steps is None and not run.is_small(output, calls)):
                run.model.load_state_dict(kept[1])
                return kept[0]
            kept = step, {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
        optimizer.zero_grad()
        output.backward(-run.residual(output) / len(output))  # type: ignore[no-untyped-call]
        if lr is None:
            sizes = [
                (float(p.grad.abs().max()), float(p.detach().abs().max()))
                for p in parameters
                if p.ndim > 1 and p.grad is not None
            ]
            least = min((size for _, size in sizes if size), default=1.0)  # stands in for weights that start at 0
            pace = max(speed / (size or least) for speed, size in sizes)
            rate = min(_GD_PACE / max(pace, 1e-300), 1 / (1 + width * offsets))
        optimizer.param_groups[0]["lr"] = lr or rate
        optimizer.step()
    return steps or 2000
