"""The experiments of Yang et al., "Effective rank and the staircase phenomenon"."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from condensation.core import Array
from condensation.verify.experiments._nets import Net
from condensation.verify.experiments._outcome import Context, Experiment, Finding, Panel, finding, first_step
from condensation.verify.rank import Staircase, random_features

_TRAINING = "The paper states no training settings. Ours: full-batch Adam, lr 1e-3, torch's default start, ε = 1e-6."
_DEEP = Net(("tanh",) * 4, "three-cosines", 50, 10_000)
_STAIRS = "the loss falls tenfold as the rank doubles"


def _runs(context: Context, net: Net) -> list[Staircase]:
    return [trained.run for trained in context.each(net)]


def _staircase(context: Context, case: str, net: Net) -> Iterator[Finding | Panel | str]:
    runs = _runs(context, net)
    yield from (_TRAINING, context.each(net)[0].setting)
    values = [(run.loss[0], run.loss.min(), run.ranks[0, -1], run.ranks[:, -1].max()) for run in runs]
    form = "{:.2g} → {:.2g}, rank {} → {}"
    yield finding(case, _STAIRS, values, lambda v: v[1] < v[0] / 10 and v[3] >= min(2 * v[2], np.max(net.width)), form)
    yield Panel(case, "loss_and_rank", runs[0])


def _sizes(context: Context) -> Iterator[Finding | Panel | str]:
    for depth, width in itertools.product((2, 4), (50, 25)):
        case, net = f"L = {depth}, n = {width}", replace(_DEEP, acts=("tanh",) * depth, width=width)
        yield from _staircase(context, case, net)
        yield finding(case, "full rank", [int(run.ranks[:, -1].max()) for run in _runs(context, net)], width.__eq__)


def _depths(context: Context) -> Iterator[Finding | Panel | str]:
    runs = _runs(context, _DEEP)
    yield _TRAINING
    yield finding(
        "L = 4", "rising ranks", [run.ranks[-1].tolist() for run in runs], lambda ranks: ranks == sorted(ranks)
    )
    yield Panel("Ranks by layer", "layer_ranks", runs[0])


def _activations(context: Context) -> Iterator[Finding | Panel | str]:
    for act in ("relu", "elu", "cos", "tanh"):
        yield from _staircase(context, act, replace(_DEEP, acts=(act,) * 4))


def _digits(context: Context) -> Iterator[Finding | Panel | str]:
    net = Net(("tanh",) * 2, "MNIST", (10, 50), 2000, loss="cross_entropy", quick_steps=300)
    runs = _runs(context, net)
    yield from (_TRAINING, context.each(net)[0].setting)
    yield "As in the paper, the neurons come after a layer of 10. They are measured on the images themselves."
    ranks = [(run.ranks[0, -1], run.ranks[-1, -1]) for run in runs]
    yield finding("10, 50 tanh", "the rank rises", ranks, lambda v: v[1] > v[0], "{} → {}")
    yield Panel("Cross-entropy and rank", "loss_and_rank", runs[0])


def _race(context: Context, name: str, better: Net, usual: Net) -> Iterator[Finding | Panel | str]:
    """Test that a start or an architecture has the higher rank at first, and then the better fit."""
    pairs = list(zip(_runs(context, better), _runs(context, usual), strict=True))
    yield from (_TRAINING, context.each(better)[0].setting, f"Measured: {name}, then the default.")
    ranks = [(first.ranks[0, -1], second.ranks[0, -1]) for first, second in pairs]
    yield finding("initial rank", "higher", ranks, lambda v: v[0] > v[1], "{} against {}")
    if better.data == "poisson":
        errors = [(first.relative_error[-1], second.relative_error[-1]) for first, second in pairs]
        yield finding("relative error", "lower", errors, lambda v: v[0] < v[1], "{:.2g} against {:.2g}")
    else:
        steps = [tuple(first_step(run.steps, run.loss < 1e-2) for run in pair) for pair in pairs]
        yield finding("steps to a loss of 0.01", "fewer", steps, lambda v: v[0] < v[1], "{:g} against {:g}")
    yield from (Panel(title, "loss_and_rank", run) for title, run in zip((name, "default"), pairs[0], strict=True))


def _partition(context: Context) -> Iterator[Finding | Panel | str]:
    yield "900 tanh neurons with weights from U(±s), on a 60 × 60 grid. The paper does not state s."
    yield (
        "Measured: first with the square cut into 3 × 3 cells that each have their own neurons (the paper's RFM), "
        "then with all neurons on the whole square (ELM)."
    )
    scales, first = (0.5, 1.0, 2.0, 4.0), []
    for scale in scales:
        fits = [
            [
                random_features("tanh", "sample:ripples", partition=parts, weight_scale=scale, rng=seed)
                for parts in (3, 1)
            ]
            for seed in context.seeds
        ]
        ranks, errors = (
            [tuple(getattr(fit, name) for fit in pair) for pair in fits] for name in ("rank", "relative_error")
        )
        yield finding(f"rank, s = {scale:g}", "higher", ranks, lambda v: v[0] > v[1], "{} against {}")
        yield finding(f"error, s = {scale:g}", "lower", errors, lambda v: v[0] < v[1], "{:.1e} against {:.1e}")
        first.append((ranks[0], errors[0]))
    by_measure = np.moveaxis(np.array(first), 0, -1)
    for name, y_scale, values in zip(("ε-rank", "relative error"), ("linear", "log"), by_measure, strict=True):
        curves = {"3 × 3 cells (RFM)": (scales, values[0]), "one cell (ELM)": (scales, values[1])}
        yield Panel(name, curves=curves, labels=("weight scale s", name), scales=("log", y_scale))


def _best_submatrix(matrices: Array) -> Array:
    """Return √n times the largest least singular value among the p × p submatrices of each orthonormalised matrix."""
    q, (n, p) = np.linalg.qr(matrices)[0], matrices.shape[1:]
    blocks = q[:, list(itertools.combinations(range(n), p))]
    return np.asarray(np.sqrt(n) * np.linalg.svd(blocks, compute_uv=False)[..., -1].max(axis=1))


def _conjecture(context: Context) -> Iterator[Finding | Panel | str]:
    yield "A random descent from 32 starts looks for a counterexample, trying every submatrix. It proves nothing."
    curves = {}
    for n, p in ((4, 2), (5, 2), (6, 2), (6, 3), (7, 3)):
        lowest = []
        for rng in map(np.random.default_rng, context.seeds):
            matrices, trail = np.linalg.qr(rng.standard_normal((32, n, p)))[0], []
            values = _best_submatrix(matrices)
            for size in np.geomspace(0.2, 1e-3, 600 if context.quick else 2000):
                trials = np.linalg.qr(matrices + size * rng.standard_normal(matrices.shape))[0]
                lower = (found := _best_submatrix(trials)) < values
                matrices[lower], values[lower] = trials[lower], found[lower]
                trail.append(values.min())
            lowest.append(trail)
        yield finding(
            f"n = {n}, p = {p}", "√n·σ ≥ 1", [trail[-1] for trail in lowest], lambda v: v >= 1 - 1e-9, "{:.4f}"
        )
        curves[f"n = {n}, p = {p}"] = range(len(lowest[0])), lowest[0]
    yield Panel("The worst matrix found", curves=curves, labels=("step", "√n·σ"))


_PINN = Net(("tanh",) * 2, "poisson", 50, 10_000, quick_steps=1500)
_CLAIMS = {
    "2.1i": ("The loss falls in steps as the rank rises to the full width.", _sizes),
    "2.1ii": ("Deeper layers have a higher rank.", _depths),
    "2.1iii": ("The staircase appears with every activation.", _activations),
    "2.2": ("The rank also rises in handwriting recognition.", _digits),
    "4.1": (
        "A grid start has a high rank and trains faster.",
        lambda c: _race(c, "grid", replace(_DEEP, init="grid"), _DEEP),
    ),
    "4.2": (
        "A start of uniform density helps a PINN.",
        lambda c: _race(c, "uniform density", replace(_PINN, init="uniform_density"), _PINN),
    ),
    "4.3": ("A partition of unity raises the rank and lowers the error.", _partition),
    "4.4": (
        "A ResNet has a higher rank and trains faster.",
        lambda c: _race(c, "ResNet", replace(_DEEP, residual=True), _DEEP),
    ),
}
_NO_COURSE = (
    "There is no prediction: the theorems bound the loss at a given rank, but do not say what rank a run reaches."
)
RANK_EXPERIMENTS = [
    *(
        Experiment(f"example{name}", f"Yang et al., Example {name}", *rest, _NO_COURSE)
        for name, rest in _CLAIMS.items()
    ),
    Experiment(
        "conjecture",
        "Yang et al., after Theorem 3.1",
        "Every orthonormal n × p matrix has a p × p submatrix whose least singular value σ is at least 1/√n.",
        _conjecture,
        "There is no prediction: this is an open conjecture, and the search looks for a counterexample.",
    ),
]
