"""What a ``Monitor`` has recorded, and its file: JSON Lines, a header and then a line for each record."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from condensation.analysis.rank import Stretch, find_jumps, find_plateaus
from condensation.analysis.run import Trajectory
from condensation.core import Array, DataError, Indices, Result, Summary, counted, warned, written
from condensation.verify.models._inspect import skipped_notes

FORMAT, VERSION = "condensation-monitor", 1


@dataclass(frozen=True, eq=False, repr=False)
class MonitorHistory(Result):
    """t records of l layers. Where a layer's values were not finite, its rank and lines are −1."""

    layers: tuple[str, ...]
    widths: tuple[int, ...]
    activations: tuple[str, ...]
    multiplicities: tuple[int | None, ...]
    skipped: dict[str, str]
    eps: float
    steps: Indices  # (t,), calls of ``step`` so far
    loss: Array  # (t,), NaN where none was given
    ranks: Indices  # (t, l)
    n_lines: Indices  # (t, l)
    plateaus: tuple[Stretch, ...]  # of the loss
    jumps: dict[str, tuple[Stretch, ...]]  # of each layer's rank
    stage_end: int | None  # the first record past the initial stage
    notes: tuple[str, ...]
    _header: dict[str, Any]
    _trajectory: Trajectory

    @property
    def eigenvalues(self) -> Array:
        """(t, width), of the last layer."""
        return self.spectra(self.layers[-1])

    def spectra(self, layer: str) -> Array:
        """Return a layer's Gram eigenvalues at each record, (t, width)."""
        if layer not in self.layers:
            raise DataError(f"No layer is named {layer!r}. Choose from {self.layers}.")
        k = self.layers.index(layer)
        rows = [record["eigenvalues"][k] for record in self._trajectory.records]
        return np.reshape([row if len(row) else np.full(self.widths[k], np.nan) for row in rows], (-1, self.widths[k]))

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each record and layer."""
        import pandas as pd

        def within(stretches: tuple[Stretch, ...], step: int, after_start: bool) -> bool:
            return any(stretch.start + after_start <= step <= stretch.end for stretch in stretches)

        rows = [
            (
                *(step, self.loss[t], name, self.widths[k], self.ranks[t, k], self.n_lines[t, k]),
                *(tuple(self._trajectory.records[t]["line_sizes"][k]), within(self.plateaus, step, False)),
                *(within(self.jumps[name], step, True), self.stage_end is None or step < self.stage_end),
            )
            for t, step in enumerate(self.steps.tolist())
            for k, name in enumerate(self.layers)
        ]
        names = "step loss layer width epsilon_rank n_lines line_sizes plateau rank_jump initial_stage"
        return pd.DataFrame(rows, columns=names.split())

    def save(self, path: str | os.PathLike[str]) -> None:
        with written(path) as temporary:
            temporary.write_text("".join(map(as_line, (self._header, *self._trajectory.records))), encoding="utf-8")

    def _summary(self) -> Summary:
        facts = {
            "initial stage": "not over" if self.stage_end is None else f"over at step {self.stage_end}",
            "plateaus": ", ".join(f"{s.start} to {s.end} (loss {s.loss_after:.3g})" for s in self.plateaus) or "none",
        }
        table = {"layer": self.layers, "activation": self.activations, "width": self.widths}
        if len(self.steps):
            for name, values in (("ε-rank", self.ranks), ("lines", self.n_lines)):
                table[name] = tuple(f"{first} → {last}" for first, last in zip(values[0], values[-1], strict=True))
            table["rank jumps"] = tuple(len(self.jumps[name]) for name in self.layers)
        title = f"{counted(len(self.steps), 'record')} at ε = {self.eps:g}"
        return Summary(title, facts, table, (*skipped_notes(self.skipped), *self.notes))


def as_line(entry: Mapping[str, Any]) -> str:
    return json.dumps(entry, default=lambda array: array.tolist(), allow_nan=False) + "\n"


def build_history(header: dict[str, Any], records: list[dict[str, Any]], *notes: str) -> MonitorHistory:
    names = tuple(header["layers"])
    steps = np.array([record["step"] for record in records], dtype=np.intp)
    loss = np.array([math.nan if record["loss"] is None else record["loss"] for record in records], dtype=float)
    trajectory = Trajectory(steps, loss, records=tuple(records))
    ranks = trajectory.series("ranks").astype(np.intp).reshape(-1, len(names))
    lines = np.array([list(map(len, record["line_sizes"])) for record in records], dtype=np.intp).reshape(ranks.shape)
    known = np.isfinite(loss)
    return MonitorHistory(
        layers=names,
        widths=tuple(header["widths"]),
        activations=tuple(header["activations"]),
        multiplicities=tuple(header["multiplicities"]),
        skipped=dict(header["skipped"]),
        eps=header["eps"],
        steps=steps,
        loss=loss,
        ranks=ranks,
        n_lines=np.where(ranks < 0, -1, lines),
        plateaus=find_plateaus(steps[known], loss[known], ranks[known, -1]) if known.any() else (),
        jumps={name: find_jumps(steps, loss, ranks[:, k]) for k, name in enumerate(names)},
        stage_end=next((record["step"] for record in records if not record["initial_stage"]), None),
        notes=(*(note for record in records for note in record["notes"]), *notes),
        _header=header,
        _trajectory=trajectory,
    )


def read_history(path: str | os.PathLike[str]) -> MonitorHistory:
    try:
        *lines, last = Path(path).expanduser().read_text(encoding="utf-8").split("\n")
        notes = []
        try:
            lines += [last] if last and json.loads(last) else []
        except ValueError:
            notes = [warned("The file's last record was cut off, and is left out.")] if lines else []
        header, *records = (json.loads(line) for line in lines if line.strip())
        if header["format"] != FORMAT:
            raise ValueError("it has another format")
        if header["version"] == VERSION:
            return build_history(header, records, *notes)
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(f"{path} is damaged or is no Monitor file ({error}). Load a file that one wrote.") from error
    raise DataError(f"{path} has format version {header['version']}, but this release reads {VERSION}. Upgrade.")
