"""Read the runs that sweeps have stored, by whichever release."""

import ast
import functools
import os
from pathlib import Path
from typing import Any

from condensation.core import DataError, Doubt, shows_progress, warn_of
from condensation.verify.sweeps._run import GRID, RESULTS, read_stored_run

_SETTINGS = ("loss", "bias", "output_bias", "n_networks", "lr")
_OPERATORS = {"Add": ast.Add, "Mul": ast.Mult, "Pow": ast.Pow, "Rational": ast.Div}


@shows_progress("loading runs")
def load_sweep(folder: str | os.PathLike[str]) -> Any:
    """Return a pandas DataFrame with a row for each run stored in ``folder`` or below it. Nothing is trained.

    It has the columns of ``sweep``, the settings that a sweep's runs share, and the ``release`` that gave each
    verdict. Release 0.1.0 stored no names, so its activations appear as formulas and its data as a hash.

    >>> import tempfile
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> from condensation import sweep
    >>> with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
    ...     _ = sweep(activations="tanh", data="sample:fig5", out=folder, executor=pool)
    ...     load_sweep(folder)[["activation", "data", "verdict"]].values.tolist()
    [['tanh', 'sample:fig5', 'confirmed']]
    """
    import pandas as pd

    if not isinstance(folder, str | os.PathLike) or not Path(folder).expanduser().is_dir():
        raise DataError(f"{folder} is no folder. Pass the one that was a sweep's `out`.")
    rows = []
    for path in sorted(Path(folder).expanduser().rglob("*.json")):
        row = _row(read_stored_run(path))
        if row is None:
            warn_of([Doubt(f"{path} is damaged or is no run of a sweep, so it is left out.")])
        else:
            rows.append(row)
    if not rows:
        raise DataError(f"{folder} holds no run of a sweep. Pass the folder that was a sweep's `out`.")
    frame = pd.DataFrame(rows, columns=[*GRID, *RESULTS, *_SETTINGS, "rng", "release"])
    return frame.sort_values(["release", *GRID], ignore_index=True)


def _row(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    if stored is None:
        return None
    try:
        settings = stored["settings"]
        rng, repeat = settings["seed"]
        names = stored.get("names") or {"activation": _formula(settings["activation"]), "data": settings["data"][:12]}
        chosen = {name: settings[name] for name in ("optimizer", "width", "init_std", *_SETTINGS, "release")}
        hash((*names.values(), *chosen.values(), repeat))  # only plain values can be sorted by
        return {**names, **chosen, "rng": rng, "repeat": repeat, **stored["result"]}
    except (AttributeError, KeyError, TypeError, ValueError, SyntaxError):
        return None


def _formula(stored: str) -> str:
    """Turn SymPy's ``srepr`` into a formula. It is rewritten as text, since a file's content is never run."""

    def rewritten(node: ast.expr) -> ast.expr:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.args):
            return node
        name = node.func.id
        arguments = [rewritten(argument) for argument in node.args]
        if name == "Symbol":
            return ast.Name("x")
        if name == "Integer":
            return arguments[0]
        if name in _OPERATORS:
            return functools.reduce(lambda left, right: ast.BinOp(left, _OPERATORS[name](), right), arguments)
        return ast.Call(node.func, arguments, [])

    return ast.unparse(rewritten(ast.parse(stored, mode="eval").body))
