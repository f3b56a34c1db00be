"""The experiments of Zhou et al., "Towards understanding the condensation of neural networks at initial training"."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from condensation.analysis.orientations import Measurement, measure_orientations, predict_orientations
from condensation.analysis.run import ROUGHLY_ALIGNED
from condensation.core import Array, counted
from condensation.multiplicity import leading_term
from condensation.verify.experiments._nets import Net, Sines, Trained
from condensation.verify.experiments._outcome import NO_PREDICTION, Context, Experiment, Finding, Panel, finding
from condensation.verify.experiments._predictions import predicted_lines
from condensation.verify.experiments._resnet import VARIANCES, Classifier

Steps: TypeAlias = Iterator[Finding | Panel | str]

_RULE = f"Lines are counted at {ROUGHLY_ALIGNED:g}°, and a layer is condensed if they hold half of its neurons."
_COUNTS = "Measured: lines (the neurons on them, the growth of the weights)."
_P1, _P2, _P3 = "tanh(x)", "x tanh(x)", "x^2 tanh(x)"
_FIVE, _MIXED = (_P1, _P2, _P3, "sigmoid", "softplus"), (_P3, _P2, "sigmoid", _P1, "softplus")

FIG2 = [Classifier(*row) for row in ((_P1, 3e-8, 20), ("sigmoid", 1e-8, 30), ("softplus", 1e-8, 30), (_P2, 5e-6, 61))]
FIG3 = [
    Net((act,), Sines(5, 3.5, 5), 50, 100, lr, 0.005)
    for act, lr in zip(_FIVE, (1e-3, 1e-3, 1e-3, 8e-4, 2.5e-4), strict=True)
]
FIG4 = Net(_MIXED, Sines(3, 4, 12), 18, 1400, 4e-5, 0.01, residual=True)
FIG5 = [Net((act,), "fig5", 100, 1000, 5e-4, 0.005) for act in _FIVE[:3]]
FIG10 = Net(_MIXED, Sines(3, 4, 12), 18, 6800, 5e-5, 0.008)
FIG11 = [
    Net((act,) * 2, Sines(5, 3, 8), 50, 700, lr, 0.005)
    for act, lr in zip((*_FIVE[:3], "relu", *_FIVE[3:]), (*[1e-4] * 4, 2e-5, 1.4e-5), strict=True)
]
FIG12 = [
    Net((act,) * 4, Sines(3, 3, 10), 18, steps, lr, 0.008, quick_steps=2000)
    for act, steps, lr in zip(_FIVE, (10_000, 10_000, 26_000, 10_000, 20_000), (*[1.5e-5] * 4, 1.5e-6), strict=True)
]
FIG13 = [
    Net((act,) * 4, Sines(3, 3, 10), 18, steps, lr, 0.008, residual=True)
    for act, steps, lr in zip(_FIVE, (400, 400, 3000, 360, 400), (*[1e-4] * 3, 5e-5, 5e-5), strict=True)
]
_FIG4_EPOCHS, _FIG10_EPOCHS = (1000, 900, 900, 1400, 1400), (6800, 6800, 6800, 6800, 6300)


def _order(act: str) -> int:
    return leading_term(act).multiplicity or 0


def _measured(w: Array) -> Measurement:
    return measure_orientations(w, angle=ROUGHLY_ALIGNED)


def _share(found: Measurement) -> float:
    return float(found.counts.sum() / len(found.labels))


def _at(trained: Trained, step: int | None) -> int:
    return max(trained.weights) if step is None else min(trained.weights, key=lambda kept: abs(kept - step))


def _lines(case: str, weights: Sequence[tuple[Array, Array]], counts: range, predicted: str) -> Steps:
    """Test that a layer is condensed, on a number of lines within ``counts``. Weights are (first, last)."""
    found = [_measured(last) for _, last in weights]
    growth = [np.linalg.norm(last) / np.linalg.norm(first) for first, last in weights]
    claimed = f"{counts[0]} to {counts[-1]} lines" if len(counts) > 1 else counted(counts[0], "line")
    values = [(one.n_lines, _share(one), grown) for one, grown in zip(found, growth, strict=True)]
    yield finding(case, claimed, values, lambda v: v[0] in counts and v[1] >= 0.5, "{} ({:.0%}, {:.1f}×)", predicted)
    yield Panel(case, "cosine_map", found[0])


def _layers(context: Context, nets: Sequence[Net], exact: bool, epochs: Sequence[int | None] = (None,) * 5) -> Steps:
    yield from (_RULE, _COUNTS)
    for net in nets:
        runs = context.each(net)
        yield runs[0].setting
        ours = predicted_lines(context, net)
        yield from ours.remarks
        for k, (act, predicted) in enumerate(zip(net.acts, ours.counts, strict=True)):
            p = _order(act) or int(np.max(net.width)) // 2  # for ReLU the paper claims condensation, but no count
            case = f"{act}, layer {k + 1}" if len(net.acts) > 1 else act
            weights = [(run.weights[0][k], run.weights[_at(run, epochs[k])][k]) for run in runs]
            yield from _lines(case, weights, range(p if exact else 1, p + 1), predicted)


def _resnets(context: Context, nets: Sequence[Classifier], lines: int | None = None) -> Steps:
    yield from (_RULE, _COUNTS)
    for net in nets:
        runs, p = context.each(net), lines or _order(net.act)
        yield runs[0].setting
        ours = predicted_lines(context, net)
        yield from ours.remarks
        weights = [(run.weights[0], run.weights[max(run.weights)]) for run in runs]
        yield from _lines(net.act, weights, range(p, p + 1), ours.counts[0])


def _polynomial_outputs(context: Context, nets: Sequence[Net] = FIG5) -> Steps:
    yield (
        "Measured: how far the output is from the best polynomial of degree p (for ReLU, the best straight line), as "
        "a part of the output's own spread. Under 10% counts as a match."
    )
    for net in nets:
        runs, p, act = context.each(net), _order(net.acts[0]), net.acts[0]
        x, outputs = runs[0].data[0], [run.outputs[net.steps] for run in runs]
        fits = [np.polynomial.Polynomial.fit(x, output, p or 1)(x) for output in outputs]
        misfits = [np.std(fit - output) / np.std(output) for fit, output in zip(fits, outputs, strict=True)]
        claim = f"degree {p}" if p else "not a straight line"
        yield finding(act, claim, misfits, lambda m, p=p: (m < 0.1) == (p > 0), "{:.1%}", claim)  # type: ignore[misc]
        fit_name = "best polynomial" if p > 1 else "best straight line"
        curves = {"data": runs[0].data, "network": (x, outputs[0]), fit_name: (x, fits[0])}
        yield Panel(act, curves=curves, labels=("x", "output"))


def _fields(context: Context) -> Steps:
    yield "The field is that of gradient flow on the residual at step 200."
    for net in FIG5:
        act, p = net.acts[0], _order(net.acts[0])
        fields = [predict_orientations(act, (r.data[0], r.data[1] - r.outputs[200])) for r in context.each(net)]
        predicted = str(predict_orientations(act, "sample:fig5").n_lines)
        yield finding(act, f"{p} stable", [field.n_lines for field in fields], p.__eq__, predicted=predicted)
        yield Panel(act, "direction_field", fields[0])


def _losses(context: Context, nets: Sequence[Net]) -> Steps:
    for net in nets:
        runs, case = [trained.run for trained in context.each(net)], net.acts[0] if len(net.acts) == 1 else "six layers"
        yield finding(case, "above 70%", [run.loss[-1] / run.loss[0] for run in runs], lambda r: r >= 0.7, "{:.0%}")
        yield Panel(case, curves={"loss": (runs[0].steps, runs[0].loss)}, labels=("step", "loss"))


def _image_losses(context: Context) -> Steps:
    for net in FIG2:
        runs = context.each(net)
        yield runs[0].setting
        ratios = [np.mean(run.loss[-10:]) / np.mean(run.loss[:10]) for run in runs]
        yield finding(net.act, "above 70%", ratios, lambda ratio: ratio >= 0.7, "{:.0%}")
        yield Panel(net.act, curves={"loss": (range(len(runs[0].loss)), runs[0].loss)}, labels=("step", "loss"))


def _accuracies(context: Context) -> Steps:
    runs = {init: context.each(Classifier(_P1, 1e-3, 100, init, decays=True)) for init in VARIANCES}
    yield next(iter(runs.values()))[0].setting
    final = np.array([[run.accuracy[max(run.accuracy)] for run in seeds] for seeds in runs.values()])
    pairs = list(zip(final[:3].mean(axis=0), final[3:].mean(axis=0), strict=True))
    yield finding("common, condensed", "within 2 points", pairs, lambda v: abs(v[0] - v[1]) <= 0.02, "{:.1%}, {:.1%}")
    curves = {init: (list(seeds[0].accuracy), list(seeds[0].accuracy.values())) for init, seeds in runs.items()}
    yield Panel("Test accuracy", curves=curves, labels=("step", "accuracy"))


def _evolution(context: Context, nets: Sequence[Net | Classifier], end: int | None = None) -> Steps:
    yield f"{_RULE} Measured: the neurons on lines, at the start and at the end."
    for net in nets:
        runs = context.each(net)
        yield runs[0].setting
        steps = [step for step in runs[0].weights if end is None or step <= end]
        steps = [steps[(len(steps) - 1) * k // 3] for k in range(4)]
        ours = predicted_lines(context, net)
        yield from ours.remarks
        for k, act in enumerate(net.acts if isinstance(net, Net) else [net.act]):
            found = [
                [_measured(r.weights[s][k] if isinstance(net, Net) else r.weights[s]) for s in steps] for r in runs
            ]
            shares = [(_share(seed[0]), _share(seed[-1])) for seed in found]
            predicted = (
                ours.counts[k] if ours.counts[k] == NO_PREDICTION else f"on {counted(int(ours.counts[k]), 'line')}"
            )
            yield finding(act, "condenses", shares, lambda v: v[0] < 0.5 <= v[1], "{:.0%} → {:.0%}", predicted)
            yield from (Panel(f"{act}, step {s}", "cosine_map", one) for s, one in zip(steps, found[0], strict=True))


def _one_layer(context: Context, net: Net, counts: range) -> Steps:
    runs = context.each(net)
    yield from (_RULE, _COUNTS, runs[0].setting)
    ours = predicted_lines(context, net)
    yield from ours.remarks
    yield from _lines(
        net.acts[0], [(run.weights[0][0], run.weights[_at(run, None)][0]) for run in runs], counts, ours.counts[0]
    )


_NO_TIMES = "There is no prediction: the theory gives the directions of neurons, but not the loss at a given step."
_UNPREDICTED: dict[Callable[..., Steps], str] = {
    _losses: _NO_TIMES,
    _image_losses: _NO_TIMES,
    _accuracies: "There is no prediction: the theory ends with the initial stage, long before the final accuracy.",
}


def _experiment(name: str, where: str, claim: str, run: Callable[..., Steps], **keywords: object) -> Experiment:
    return Experiment(
        name, f"Zhou et al., {where}", claim, functools.partial(run, **keywords), _UNPREDICTED.get(run, "")
    )


_P_LINES, _AT_MOST = "Each layer condenses on p lines.", "Each layer condenses on at most p lines."
_STAGE, _GRADUAL = "The pictures are taken while the loss is above 70% of its start.", "Condensation builds up early."
CONDENSATION_EXPERIMENTS = [
    _experiment("fig2", "Fig. 2", "A ResNet's first dense layer condenses on p lines.", _resnets, nets=FIG2),
    _experiment("fig3", "Fig. 3", _P_LINES, _layers, nets=FIG3, exact=True),
    _experiment("fig4", "Fig. 4", _P_LINES, _layers, nets=[FIG4], exact=True, epochs=_FIG4_EPOCHS),
    _experiment("fig5", "Fig. 5", "The early output is a polynomial of degree p.", _polynomial_outputs),
    _experiment("fig6", "Fig. 6", "The direction field has p stable lines.", _fields),
    _experiment("fig7", "Fig. 7", _STAGE, _losses, nets=[*FIG3, FIG4]),
    _experiment("fig7-images", "Fig. 7", _STAGE, _image_losses),
    _experiment("fig8", "Fig. 8", _STAGE, _losses, nets=FIG5),
    _experiment("fig9", "Fig. 9 and Table 1", "Common and condensed starts reach a like accuracy.", _accuracies),
    _experiment("fig10", "Fig. 10", _AT_MOST, _layers, nets=[FIG10], exact=False, epochs=_FIG10_EPOCHS),
    _experiment("fig11", "Fig. 11", _AT_MOST, _layers, nets=FIG11, exact=False),
    _experiment("fig12", "Fig. 12", _AT_MOST, _layers, nets=FIG12, exact=False),
    _experiment("fig13", "Fig. 13", _AT_MOST, _layers, nets=FIG13, exact=False),
    _experiment("fig14", "Fig. 14", _GRADUAL, _evolution, nets=FIG2),
    _experiment("fig15", "Fig. 15", _GRADUAL, _evolution, nets=FIG3),
    _experiment("fig16", "Fig. 16", _GRADUAL, _evolution, nets=[FIG4]),
    _experiment("fig17", "Fig. 17", _GRADUAL, _evolution, nets=FIG5, end=200),
    _experiment(
        "fig18a",
        "Fig. 18(a)",
        "A smoother target gives fewer lines.",
        _one_layer,
        net=Net((_P3,), Sines(5, 3.5, 2), 50, 100, 1e-3, 0.005),
        counts=range(2, 3),
    ),
    _experiment(
        "fig18b",
        "Fig. 18(b)",
        "On MNIST, p = 3 gives one line.",
        _one_layer,
        net=Net((_P3,), "MNIST", 30, 100, 5e-5, 0.001),
        counts=range(1, 2),
    ),
    _experiment(
        "fig18c",
        "Fig. 18(c)",
        "On CIFAR-100, p = 2 gives one line.",
        _resnets,
        nets=[Classifier(_P2, 1e-6, 61, dataset="CIFAR-100")],
        lines=1,
    ),
    _experiment(
        "relu-lines",
        "early version, Fig. 1(d)",
        "ReLU condenses on three directions, two of them opposite.",
        _one_layer,
        net=Net(("relu",), Sines(5, 3.5, 5, power=1), 50, 100, 1e-3, 0.005),
        counts=range(2, 3),
    ),
    _experiment(
        "relu-output",
        "early version, Fig. 3(d)",
        "ReLU's early output has a corner.",
        _polynomial_outputs,
        nets=[Net(("relu",), "fig5", 100, 1000, 5e-4, 0.005)],
    ),
]
