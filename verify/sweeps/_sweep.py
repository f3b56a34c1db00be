"""Run ``verify_orientations`` over a grid, on any executor, and keep each result as it comes."""

import itertools
import os
import queue
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Executor, Future
from pathlib import Path
from typing import Any

from condensation.analysis.data import Target, scale_doubts
from condensation.analysis.run import (
    PROTOCOLS,
    LossLike,
    Optimizer,
    OptimizerLike,
    read_data_loss,
    read_loss,
    read_optimizer,
)
from condensation.core import (
    CondensationError,
    Doubt,
    Interrupted,
    SettingError,
    check_choice,
    check_count,
    check_positive,
    check_writable,
    progress,
    warn_of,
)
from condensation.multiplicity import as_activation
from condensation.verify.sweeps._executors import opened, sent_once
from condensation.verify.sweeps._run import GRID, RESULTS, Run, digest, execute, failure, for_a_sweep, label_of

MOST_RUNS = 1_000_000


def sweep(
    *,
    activations: Any,
    data: Any,
    optimizers: Any = "gd",
    widths: Any = None,
    init_stds: Any = None,
    repeats: int = 1,
    executor: Executor | str | None = None,
    out: str | os.PathLike[str] | None = None,
    target: Target = None,
    sample_weight: Any = None,
    loss: LossLike = "mse",
    bias: bool = True,
    output_bias: bool = False,
    n_networks: int | None = None,
    lr: float | None = None,
    steps: int | None = None,
    protocol: str = "auto",
    device: str | None = None,
    rng: int = 0,
) -> Any:
    """Check every combination by training, and return a pandas DataFrame with a row for each run.

    The first five arguments take one value or a list; ``data`` may also be a dict of named problems.
    ``executor`` is any ``concurrent.futures`` executor, a Dask client, or a Dask scheduler's address; by
    default local processes are used. With the folder ``out``, finished runs are stored, and are not done
    again. A run that fails gets the verdict ``"error"``, and is tried again next time. The other keywords
    are those of ``verify_orientations``. The ``optimizers`` may be names or torch.optim instances.

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> with ThreadPoolExecutor(1) as pool:
    ...     sweep(activations=["tanh", "x^2"], data="sample:fig5", executor=pool).predicted_lines.tolist()
    [1, 2]
    """
    acts, optimizers, widths, init_stds = map(_listed, (activations, optimizers, widths, init_stds))
    problems = _named(data)
    criterion = read_loss(loss)
    check_choice("protocol", protocol, PROTOCOLS)
    check_count("repeats", repeats)
    if bias not in (True, False) or output_bias not in (True, False):
        raise SettingError(f"`bias` and `output_bias` must be true or false, not {bias!r} and {output_bias!r}.")
    check_count("rng", rng, least=0)
    for name, count in [("n_networks", n_networks), ("steps", steps), *(("widths", width) for width in widths)]:
        check_count(name, count, optional=True)
    for name, number in [("lr", lr), *(("init_stds", std) for std in init_stds)]:
        check_positive(name, number, optional=True)
    optimizers = [_read_optimizer(optimizer, lr) for optimizer in optimizers]
    size = len(acts) * len(problems) * len(optimizers) * len(widths) * len(init_stds) * int(repeats)
    if not 0 < size <= MOST_RUNS:
        raise SettingError(f"The grid has {size:,} runs. Give each list a value, and stay within {MOST_RUNS:,}.")
    shared = {"bias": bool(bias), "output_bias": bool(output_bias), "protocol": protocol}
    numbers = {"n_networks": n_networks and int(n_networks), "steps": steps and int(steps), "lr": lr and float(lr)}
    common = shared | numbers | {"device": device and str(device)}

    functions = [_attempt(as_activation, act) for act in acts]
    reading = {"target": target, "sample_weight": sample_weight}
    tables = {name: _attempt(read_data_loss, criterion, one, **reading) for name, one in problems.items()}
    digests = {name: digest(table.data) for name, table in tables.items() if not isinstance(table, Exception)}
    warn_of(Doubt(f"{name}: {text}") for name in digests for text in scale_doubts(tables[name].data))
    rows: list[dict[str, Any]] = []
    runs: dict[int, Run] = {}
    for k, name, optimizer, width, std, repeat in itertools.product(
        range(len(acts)), tables, optimizers, widths, init_stds, range(repeats)
    ):
        cell = {"optimizer": optimizer, "width": width and int(width), "init_std": std and float(std)}
        label = getattr(functions[k], "name", None) if not isinstance(acts[k], str) else None
        rows.append({"activation": label or str(acts[k]), "data": name, **cell, "repeat": repeat})
        rows[-1]["optimizer"] = label_of(optimizer)
        if errors := [part for part in (functions[k], tables[name]) if isinstance(part, Exception)]:
            rows[-1] |= failure(errors[0])
        else:
            keywords = common | cell | {"loss": tables[name].loss}
            runs[len(rows) - 1] = Run(
                functions[k], tables[name].data, digests[name], name, keywords, (int(rng), repeat)
            )
    try:
        for index, result in _results(runs, executor, None if out is None else Path(out).expanduser()):
            rows[index] |= result
    except KeyboardInterrupt:
        raise Interrupted(_frame(rows)) from None
    return _frame(rows)


def _read_optimizer(optimizer: OptimizerLike, lr: float | None) -> Optimizer:
    try:
        return read_optimizer(optimizer, lr=lr)
    except SettingError as error:
        raise SettingError(for_a_sweep(str(error))) from None


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, list | tuple | range) else [values]


def _named(data: Any) -> dict[str, Any]:
    if isinstance(data, Mapping):
        return {str(name): one for name, one in data.items()}
    paths = isinstance(data, tuple) and all(isinstance(one, str | os.PathLike) for one in data)
    problems = data if isinstance(data, list) or paths else [data]
    return {str(one) if isinstance(one, str | os.PathLike) else f"data{k}": one for k, one in enumerate(problems)}


def _attempt(function: Any, *args: Any, **keywords: Any) -> Any:
    try:
        return function(*args, **keywords)
    except CondensationError as error:
        return error


def _frame(rows: list[dict[str, Any]]) -> Any:
    import pandas as pd

    return pd.DataFrame([row for row in rows if "verdict" in row], columns=[*GRID, *RESULTS])


def _results(runs: dict[int, Run], given: Any, folder: Path | None) -> Iterator[tuple[int, dict[str, Any]]]:
    waiting = dict(runs)
    if folder is not None:
        check_writable(folder / "run.json")
        for index, run in runs.items():
            if (stored := run.load(folder)) is not None:
                del waiting[index]
                yield index, stored
    if not waiting:
        return
    with opened(given, len(waiting)) as executor:
        futures = _submitted(executor, waiting)
        # `as_completed` would wait for ever on a task that an executor's shutdown has cancelled.
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        try:
            for _ in progress(len(futures), "sweep", "run"):
                future = finished.get()
                error = CancelledError("the task was cancelled") if future.cancelled() else future.exception()
                if isinstance(error, KeyboardInterrupt):
                    raise error
                if error is None and folder is not None:
                    runs[futures[future]].save(folder, future.result())
                yield futures[future], failure(error) if error else future.result()
        finally:
            for future in futures:
                future.cancel()


def _submitted(executor: Any, runs: Mapping[int, Run]) -> dict[Future[Any], int]:
    try:
        tables = {run.data_digest: run.data for run in runs.values()}
        sent = {name: sent_once(executor, table) for name, table in tables.items()}
        return {
            executor.submit(execute, run.act, sent[run.data_digest], run.keywords, run.seed): index
            for index, run in runs.items()
        }
    except RuntimeError as refusal:
        raise SettingError(f"The executor takes no work: {refusal}. Pass one that is running.") from refusal
