"""One run of a sweep: its identity, its work, and its stored result."""

import functools
import hashlib
import importlib.metadata
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sympy as sp

from condensation.analysis.data import Dataset
from condensation.analysis.geometry import angles_between, length, without_coordinates
from condensation.analysis.run import OPTIMIZERS, DataLoss, Optimizer
from condensation.core import DataError, Doubt, warn_of, without_warnings, written
from condensation.multiplicity import Activation
from condensation.verify.checks import verify_orientations

FORMAT, VERSION = "condensation-sweep-run", 1
GRID = ("activation", "data", "optimizer", "width", "init_std", "repeat")
RESULTS = (
    "verdict",
    "reason",
    "protocol",
    "trained_width",
    "trained_init_std",
    "steps",
    "predicted_lines",
    "observed_lines",
    "share_on_lines",
    "mass_on_lines",
    "growth",
    "loss_ratio",
    "columns",
    "notes",
    "error",
)
_ON_LINE = 5.0  # degrees


def digest(data: Dataset) -> str:
    """Name the data by its numbers, so that a file that was edited counts as new."""
    hasher = hashlib.sha256(
        repr(
            (data.x.shape, str(data.x.dtype), data.y.shape, data.precision, data.inputs, data.outputs, data.notes)
        ).encode()
    )
    for array in (data.x, data.y, *([] if data.sample_weight is None else [data.sample_weight])):
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def label_of(optimizer: Optimizer) -> str:
    """Return its name. For a user's own optimiser, add the rate and each setting that is not the default."""
    if not optimizer.is_users_own:
        return optimizer.name
    usual = OPTIMIZERS[optimizer.name].settings
    own = [f"{name}={value}" for name, value in optimizer.settings.items() if value != usual.get(name)]
    return f"{optimizer.name}({', '.join([f'lr={optimizer.lr}', *own])})"


@dataclass(frozen=True, eq=False)
class Run:
    act: Activation
    data: Dataset
    data_digest: str
    data_name: str
    keywords: dict[str, Any]  # of ``verify_orientations``
    seed: tuple[int, int]  # the sweep's, and the repeat

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that the result depends on."""
        known = {"activation": sp.srepr(self.act.expression), "data": self.data_digest, "seed": list(self.seed)}
        known |= self.keywords | {"optimizer": label_of(self.keywords["optimizer"]), "loss": self._loss_label}
        return known | {"release": importlib.metadata.version("condensation")}

    @functools.cached_property
    def _loss_label(self) -> str:
        """A user's own loss is known by what it computes, so that one which was edited counts as new."""
        data_loss = DataLoss(self.keywords["loss"], self.data)
        if data_loss.loss.function is None:
            return data_loss.loss.name
        trial = np.random.default_rng(0).standard_normal(self.data.y.shape)
        sizes = 0.0, 0.1, 1.0, float(np.abs(self.data.y).max())
        values = " ".join(f"{data_loss.value_and_gradient(size * trial)[0]:.10g}" for size in sizes)
        return f"{data_loss.loss.name} {hashlib.sha256(values.encode()).hexdigest()[:8]}"

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:32]

    def save(self, folder: Path, result: dict[str, Any]) -> None:
        names = {"activation": self.act.name, "data": self.data_name}  # for people; the result does not depend on them
        stored = {"format": FORMAT, "version": VERSION, "settings": self.settings, "names": names, "result": result}
        with written(folder / f"{self.key}.json") as temporary:
            temporary.write_text(json.dumps(stored, indent=1), encoding="utf-8")

    def load(self, folder: Path) -> dict[str, Any] | None:
        """Return the stored result, or ``None`` if the run has to be done."""
        path = folder / f"{self.key}.json"
        if not path.exists():
            return None
        stored = read_stored_run(path)
        if stored is None:
            warn_of([Doubt(f"{path} is damaged, so its run is done again.")])
            return None
        return dict(stored["result"])


def read_stored_run(path: Path) -> dict[str, Any] | None:
    """Return what a run's file holds, or ``None`` if it is damaged or is no such file."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            return None
        if stored["version"] == VERSION:
            return {**stored, "result": {name: stored["result"][name] for name in RESULTS}}
    except (OSError, ValueError, KeyError, TypeError):
        return None
    raise DataError(f"{path} has format version {stored['version']}, but this release reads {VERSION}. Upgrade.")


def failure(error: BaseException) -> dict[str, Any]:
    return dict.fromkeys(RESULTS) | {"verdict": "error", "error": for_a_sweep(f"{type(error).__name__}: {error}")}


def for_a_sweep(message: str) -> str:
    """A single check's messages name keywords that a sweep has in the plural."""
    return re.sub(r"`(init_std|width|optimizer)(?=[`=])", r"`\1s", message)


def execute(act: Activation, data: Dataset, keywords: dict[str, Any], seed: tuple[int, int]) -> dict[str, Any]:
    """Do the run on a worker. Its seed comes from its settings alone, so the worker does not matter."""
    with without_warnings():
        check = verify_orientations(act, data, rng=np.random.SeedSequence(seed), **keywords)
    w, predicted = check.weights.reshape(-1, check.weights.shape[-1]), check.predicted
    compared = (without_coordinates(rows, predicted.undetermined) for rows in (w, predicted.lines))
    angles = angles_between(*compared, signed=False)
    near = angles.min(axis=1, initial=90.0) <= _ON_LINE
    mass = (length(w) / length(w).max()) ** 2
    figures = {
        "share_on_lines": near.mean(),
        "mass_on_lines": mass @ near / mass.sum(),
        "growth": check.growth,
        "loss_ratio": check.loss_ratio,
    }
    return {
        "verdict": check.verdict,
        "reason": for_a_sweep(check.reason),
        "protocol": check.protocol,
        "trained_width": check.width,
        "trained_init_std": check.init_std,
        "steps": check.steps,
        "predicted_lines": predicted.n_lines,
        "observed_lines": check.observed.n_lines,
        **{name: float(f"{value:.6g}") for name, value in figures.items()},  # so that workers agree to the digit
        "columns": f"{', '.join(data.inputs)} → {', '.join(data.outputs)}",
        "notes": for_a_sweep(" ".join(predicted.notes)),
        "error": None,
    }
