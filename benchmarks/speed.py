"""Time each job beside its peer, after checking that both give the same answer.

Usage: python benchmarks/speed.py [ROW ...]. The two sides take turns on one thread, and the median time of each is
given.
"""

import contextlib
import dataclasses
import functools
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import sympy as sp
import torch
from threadpoolctl import threadpool_limits
from torch import nn

import condensation
from condensation.analysis.data._samples import SAMPLES
from condensation.analysis.orientations._input_matrix import InputMatrix
from condensation.analysis.run import read_setup
from condensation.multiplicity import _leading
from condensation.multiplicity._functions import X as SYMBOL
from condensation.verify.checks._verify import predict_and_plan
from condensation.verify.training import HIDDEN, draw_weights, train_networks

Rows = Iterator[tuple[str, str, float, float]]
X, Y = SAMPLES["fig3"]()
X1 = np.column_stack([X, np.ones(len(X))])
CPU = torch.device("cpu")


def race(
    ours: Callable[[], Any],
    peer: Callable[[], Any],
    same: Callable[[Any, Any], Any],
    repeats: int = 7,
    pause: float = 0.15,
) -> Any:
    assert same(ours(), peer()), "the answers differ"
    times = []
    for function in (ours, peer) * repeats:
        time.sleep(pause)  # numpy's and torch's threads spin for a while after their work
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return np.median(times[::2]), np.median(times[1::2])


def among(lines: Any, others: Any, tolerance: float = 1e-6) -> bool:
    """Tell whether each of ``others`` is one of the unit ``lines``."""
    others = np.atleast_2d(others)
    return bool((np.abs(lines @ others.T).max(axis=0) / np.linalg.norm(others, axis=1)).min() > 1 - tolerance)


def small_search() -> Rows:
    import pymanopt

    sphere = pymanopt.manifolds.Sphere(6)
    cost = pymanopt.function.numpy(sphere)(lambda w: -np.mean(Y * (X1 @ w) ** 3))
    gradient = pymanopt.function.numpy(sphere)(lambda w: -3 * X1.T @ (Y * (X1 @ w) ** 2) / len(Y))
    problem, starts = (
        pymanopt.Problem(sphere, cost, euclidean_gradient=gradient),
        np.random.default_rng(0).normal(size=(64, 6)),
    )

    def ours() -> Any:
        return condensation.predict_orientations("x^2 tanh(x)", (X, Y)).lines

    def conjugate_gradient() -> Any:
        solver = pymanopt.optimizers.ConjugateGradient(verbosity=0)
        ends = [solver.run(problem, initial_point=w / np.linalg.norm(w)) for w in starts]
        return np.array([end.point for end in ends if end.cost < 0])

    def training() -> Any:
        return condensation.verify_orientations("x^2 tanh(x)", (X, Y), width=50, n_networks=1).observed.lines

    yield "Lines for p = 3, 80 × 5", "pymanopt, 64 starts", *race(ours, conjugate_gradient, among)
    yield "The same", "training one network", *race(ours, training, among)


def all_roots() -> Rows:
    import pypolsys

    for p, dim in ((3, 6), (4, 5)):
        x, symbols = X1[:, -dim:] / 3, sp.symbols(f"w:{dim}")
        form = sum(sp.Poly(row @ np.array(symbols), *symbols) ** p * (y / len(Y)) for row, y in zip(x, Y, strict=True))
        system = pypolsys.utils.fromSympy([form.diff(w) - sp.Poly(w, *symbols) for w in symbols])

        def peer(system: Any = system, dim: int = dim) -> Any:
            pypolsys.polsys.init_poly(*system)
            pypolsys.polsys.init_partition(*pypolsys.utils.make_h_part(dim))
            pypolsys.polsys.solve(1e-8, 1e-14, 0.0)
            return pypolsys.polsys.myroots[:dim].T.copy()

        def same(found: Any, roots: Any) -> bool:
            roots = roots[np.abs(roots).max(axis=1) > 1e-6]
            roots = roots / roots[np.arange(len(roots)), np.abs(roots).argmax(axis=1)][:, None]
            real = roots.real[np.abs(roots.imag).max(axis=1) < 1e-6]
            real /= np.linalg.norm(real, axis=1, keepdims=True)
            return found.complete and among(found.directions, real) and among(real, found.directions)

        ours = functools.partial(condensation.fixed_points, f"x^{p}", (x, Y), bias=False)
        yield f"All roots, p = {p}, D = {dim}", "pypolsys", *race(ours, peer, same)


def large() -> Rows:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60_000, 784))
    y = np.sin(x[:, :8].sum(axis=1) / 3) + x[:, 0] * x[:, 1] + x[:, 2] ** 3 / 3
    matrix = np.block([[(x.T * y) @ x, (y @ x)[:, None]], [y @ x, y.sum()]])
    extremes = np.linalg.eigh(matrix)[1].T[[0, -1]]

    def lines(p: int) -> Any:
        return condensation.predict_orientations(f"x^{p}", (x, y)).lines

    yield (
        "p = 1, 60,000 × 784",
        "`y @ X`",
        *race(lambda: lines(1), lambda: y @ x, lambda u, v: among(u, np.r_[v, y.sum()])),
    )
    yield "p = 2, 60,000 × 784", "`X.T @ X`", *race(lambda: lines(2), lambda: x.T @ x, lambda u, _: among(u, extremes))

    inside = []

    def timed(method: Any) -> Any:
        def call(*args: Any) -> Any:
            start, result = time.perf_counter(), method(*args)
            inside.append(time.perf_counter() - start)
            return result

        return call

    products = {name: timed(getattr(InputMatrix, name)) for name in ("project", "combine", "second_moments")}
    with mock.patch.multiple(InputMatrix, **products):
        start, found = time.perf_counter(), lines(3)
        total = time.perf_counter() - start
    pull = y * (x @ found[0, :-1] + found[0, -1]) ** 2
    assert among(found, np.r_[pull @ x, pull.sum()], 1e-12)
    yield "p = 3, 60,000 × 784", "its own products with X", total, sum(inside)


def _classes(count: int) -> tuple[Any, Any]:
    """Ten Gaussian clouds in 784 dimensions."""
    rng = np.random.default_rng(0)
    centres, labels = 0.3 * rng.standard_normal((10, 784)), rng.integers(10, size=count)
    return centres[labels] + rng.standard_normal((count, 784)), labels


def _is_at_rest(x: Any, labels: Any, act: str, optimizer: str, line: Any) -> bool:
    """Tell by autograd whether a neuron on this line grows along it."""
    phi = {"tanh": lambda z: z, "relu": torch.relu, "x tanh(x)": torch.square}[act]
    w = torch.tensor(line, requires_grad=True)
    residuals = torch.tensor(np.eye(10)[labels] - 0.1)
    values = residuals.T @ phi(torch.tensor(x) @ w[:-1] + w[-1])
    gradient = torch.autograd.grad(values.norm(p=1 if optimizer == "adam" else 2), w)[0].numpy()
    step = np.sign(gradient) if optimizer == "adam" else gradient
    return among(line[None], step, 1e-3 if act == "relu" else 1e-9)  # on kinks the gradient jumps


def classifier() -> Rows:
    small, large = _classes(5_000), _classes(60_000)
    for act, optimizer in (("tanh", "gd"), ("tanh", "adam"), ("relu", "gd"), ("x tanh(x)", "gd")):

        def printed(data: Any, act: str = act, optimizer: str = optimizer) -> Any:
            prediction = condensation.predict_orientations(act, data, optimizer=optimizer, loss="cross_entropy")
            assert "line" in str(prediction)
            return act, optimizer, prediction.lines[0]

        on_small, on_large = functools.partial(printed, small), functools.partial(printed, large)
        times = race(on_small, lambda: small[0].T @ small[0], lambda found, _: _is_at_rest(*small, *found), repeats=3)
        yield f"Predict and print, 5,000 × 784, 10 classes: {act}, {optimizer}", "`X.T @ X`", *times
        times = race(on_large, lambda: large[0].T @ large[0], lambda found, _: _is_at_rest(*large, *found), repeats=3)
        yield "The same on 60,000 rows", "`X.T @ X`", *times


def few_rows() -> Rows:
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((50, 1600)), rng.standard_normal(50)
    extremes = np.linalg.eigh((x.T * y) @ x)[1].T[[0, -1]]

    def svd() -> Any:
        return np.linalg.svd(x, full_matrices=False)[1]

    def lines() -> Any:
        return condensation.predict_orientations("x tanh(x)", (x, y), bias=False).lines

    rank = functools.partial(condensation.epsilon_rank, x, eps=30)
    yield "ε-rank, 50 × 1,600", "its SVD", *race(rank, svd, lambda found, sizes: found == sum(sizes**2 / 50 > 30))
    yield "p = 2, 50 × 1,600", "its SVD", *race(lines, svd, lambda found, _: among(found, extremes))


def many_rows() -> Rows:
    rng, steps = np.random.default_rng(0), 20
    x = rng.standard_normal((20_000, 8))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2]
    setup = read_setup("tanh", (x, y), optimizer="adam", width=64, init_std=1e-6, lr=1e-6)
    plan = predict_and_plan(dataclasses.replace(setup, n_networks=4, steps=steps), rng)[1]
    w, a = draw_weights(plan, rng)
    z = torch.tensor(w @ np.column_stack([x, np.ones(len(x))]).T)

    def same(run: Any, hidden: Any) -> bool:
        return bool(np.isclose(run.loss[0], np.mean((a.mT @ hidden.numpy() - y) ** 2) / 2, rtol=1e-13))

    ours, peer = race(lambda: train_networks(plan, w, a, CPU), lambda: torch.tanh(z), same)
    yield "A step of a check, 256 neurons on 20,000 × 8", "`tanh` of as many numbers", ours / steps, peer


def pruning() -> Rows:
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 10))
    images = nn.functional.interpolate(torch.randn(1000, 1, 3, 3), size=10, mode="bilinear")
    search = functools.partial(condensation.prune, model, images, max_error=1e-4)
    once = functools.partial(condensation.prune, model, images, eps=search().eps)
    times = race(search, once, lambda found, cut: found.error == cut.error <= 1e-4, repeats=3)
    yield "`prune(max_error=)`, a small CNN", "`prune` at the ε found", *times


def training() -> Rows:
    steps, act = 300, condensation.as_activation("x tanh(x)")
    setup = read_setup(act, (X, Y), optimizer="adam", width=50, init_std=1e-6, lr=1e-6)
    rng = np.random.default_rng(0)
    plan = predict_and_plan(dataclasses.replace(setup, n_networks=16, steps=steps), rng)[1]
    w0, a0 = draw_weights(plan, rng)
    x, y = torch.tensor(X1), torch.tensor(Y)[:, None]

    def ours() -> Any:
        return train_networks(plan, w0, a0, CPU).layers[HIDDEN].final.reshape(w0.shape)

    def loop() -> Any:
        finals = []
        for pair in zip(w0, a0, strict=True):
            w, a = (torch.tensor(part, requires_grad=True) for part in pair)
            optimizer = torch.optim.Adam([w, a], lr=1e-6, eps=1e-300)
            for _ in range(steps):
                optimizer.zero_grad()
                z = x @ w.T
                nn.functional.mse_loss((z * torch.tanh(z)) @ a, y).backward()
                optimizer.step()
            finals.append(w.detach().numpy())
        return np.array(finals)

    times = race(ours, loop, lambda u, v: np.median(np.abs(u / v - 1)) < 1e-9)
    yield "A step of 16 networks, 5-50-1", "a plain torch loop", times[0] / steps, times[1] / steps


def rank() -> Rows:
    generator = torch.Generator().manual_seed(0)
    features = torch.tanh(torch.randn(1_000_000, 2, generator=generator) @ torch.randn(2, 64, generator=generator))

    def singular_values() -> int:
        return int((torch.linalg.svdvals(features.double()) ** 2 / len(features) > 1e-6).sum())

    yield (
        "ε-rank, 1e6 × 64 float32",
        "float64 `svdvals`",
        *race(lambda: condensation.epsilon_rank(features), singular_values, int.__eq__),
    )


def monitor() -> Rows:
    x, y = (torch.tensor(part, dtype=torch.float32)[:, None] for part in SAMPLES["three-cosines"]())

    def loop(watched: bool) -> Iterator[float]:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 1))
        optimizer = torch.optim.Adam(model.parameters())
        watcher = condensation.Monitor(model, x, every=10, layers="2") if watched else None
        while True:
            for _ in range(100):
                optimizer.zero_grad()
                (loss := nn.functional.mse_loss(model(x), y)).backward()
                optimizer.step()
                if watcher:
                    watcher.step(loss)
            yield loss.item()

    times = race(loop(True).__next__, loop(False).__next__, float.__eq__, repeats=99, pause=0)
    yield "100 steps with `Monitor` every 10", "training without it", *times


def leading_terms() -> Rows:
    known, pairs = runpy.run_path(str(Path(__file__).parents[1] / "tests/multiplicity/test_leading.py")), []
    for name, p, coefficient, _ in known["SMOOTH"]:
        expression, t = condensation.as_activation(name).expression, sp.Symbol("t", positive=True)
        sp.core.cache.clear_cache()
        _leading._leading_term.cache_clear()
        start, term = time.perf_counter(), condensation.leading_term(expression)
        ours = time.perf_counter() - start
        assert term.multiplicity == p
        sp.core.cache.clear_cache()
        with contextlib.suppress(Exception):  # `series` fails on some, which are left out of its figures only
            start = time.perf_counter()
            sides = [sp.series(expression.subs(SYMBOL, side * t), t, 0, p + 1).removeO() for side in (1, -1)]
            if np.isclose(float(sides[0].coeff(t, p)), coefficient):
                pairs.append((ours, time.perf_counter() - start))
                continue
        pairs.append((ours, np.nan))
    yield "`leading_term`, median", "one-sided `series`, told p", *np.nanmedian(pairs, axis=0)
    yield "`leading_term`, worst", "the same", *np.nanmax(pairs, axis=0)


def reading() -> Rows:
    import pandas as pd

    rng = np.random.default_rng(0)
    tables = {
        "200,000 × 10 decimals": rng.normal(size=(200_000, 10)),
        "2,000 × 785 decimals": rng.normal(size=(2_000, 785)),
        "2,000 × 785 pixels": rng.integers(256, size=(2_000, 785)),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, numbers in tables.items():
            pd.DataFrame(numbers).add_prefix("x").to_csv(path := Path(folder, "table.csv"), index=False)
            ours, peer = (functools.partial(read, path) for read in (condensation.read_data, pd.read_csv))
            times = race(ours, peer, lambda found, frame: np.allclose(found.x, frame.iloc[:, :-1], rtol=1e-15, atol=0))
            yield f"A CSV of {name}", "`pandas.read_csv`", *times


def command() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "small.csv"), np.column_stack([X, Y]), delimiter=",")
        words = ["-m", "condensation", "predict", "tanh", path], ["-c", "import torch"]
        ours, peer = (functools.partial(subprocess.check_output, [sys.executable, *part]) for part in words)
        yield (
            "`condensation predict`, whole process",
            "`import torch`",
            *race(ours, peer, lambda out, _: b"1 line" in out),
        )


def print_rows(*jobs: Callable[[], Rows]) -> None:
    """Run those of the jobs that the command line names, or all."""
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    torch.set_num_threads(1)
    print("| Work | Beside | Ours (ms) | Peer (ms) | Ours / peer |\n|---|---|---|---|---|")
    with threadpool_limits(1):
        for job in (job for job in jobs if job.__name__ in sys.argv or len(sys.argv) == 1):
            for work, beside, ours, peer in job():
                ratio = f"{ours / peer:,.2f}" if ours > peer / 5 else f"1/{peer / ours:.1f}"
                print(f"| {work} | {beside} | {ours * 1e3:,.1f} | {peer * 1e3:,.1f} | {ratio} |", flush=True)


if __name__ == "__main__":
    predictions = small_search, all_roots, large, classifier, few_rows
    print_rows(*predictions, many_rows, pruning, training, rank, monitor, leading_terms, reading, command)
