"""What a ``Monitor`` has recorded."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.rank import Stretch, find_jumps, plateau_stretches
from condensation.analysis.run import RecordedLoss, Trajectory, read_losses
from condensation.core import Array, DataError, Indices, Result, Summary, counted, written
from condensation.verify.models.tracing import skipped_notes
from condensation.verify.models.watching._history_file import as_line, as_path

_NO_LOSS = "No finite loss was given, so plateaus are unknown. Pass the loss to `step`."


@dataclass(frozen=True, eq=False, repr=False)
class MonitorHistory(Result):
    """t records of l layers. Where a layer gave no finite values, its rank and lines are −1."""

    layers: tuple[str, ...]
    widths: tuple[int, ...]
    activations: tuple[str, ...]
    multiplicities: tuple[int | None, ...]
    skipped: dict[str, str]
    eps: float
    steps: Indices  #: (t,), calls of ``step`` so far
    loss: Array  #: (t,), that of the record's own step; NaN where none was given, or it was not finite
    ranks: Indices  #: (t, l)
    n_lines: Indices  #: (t, l)
    angles: Array  #: (t, l), the median angle to a given prediction, in degrees; NaN without one
    plateaus: tuple[Stretch, ...]  #: of all the losses that were given
    jumps: dict[str, tuple[Stretch, ...]]  #: of each layer's rank
    stage_end: int | None  #: the first record past the initial stage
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
        frame = pd.DataFrame(rows, columns=names.split())
        return frame.assign(angle=self.angles.ravel()) if np.isfinite(self.angles).any() else frame

    def save(self, path: str | os.PathLike[str]) -> None:
        with written(as_path(path)) as temporary:
            temporary.write_text("".join(map(as_line, (self._header, *self._trajectory.records))), encoding="utf-8")

    def _summary(self) -> Summary:
        plateaus = ", ".join(f"{s.start} to {s.end} (loss {s.loss_after:.3g})" for s in self.plateaus)
        facts = {
            "initial stage": "not over" if self.stage_end is None else f"over at step {self.stage_end}",
            "plateaus": "unknown, as no loss was given" if _NO_LOSS in self.notes else plateaus or "none",
        }
        table = {"layer": self.layers, "activation": self.activations, "width": self.widths}
        if len(self.steps):
            for name, values in (("ε-rank", self.ranks), ("lines", self.n_lines)):
                table[name] = tuple(" → ".join(str(n) if n >= 0 else "?" for n in ends) for ends in values[[0, -1]].T)
            table["rank jumps"] = tuple(len(self.jumps[name]) for name in self.layers)
        if np.isfinite(self.angles).any():
            table["closest to the prediction"] = tuple(map(self._closest, self.angles.T))
        title = f"{counted(len(self.steps), 'record')} at ε = {self.eps:g}"
        return Summary(self._answer(), title, facts, table, (*skipped_notes(self.skipped), *self.notes))

    def _answer(self) -> str:
        if not len(self.steps):
            return "Nothing is recorded yet. Call the monitor's `step` after each step of training."
        measured = np.flatnonzero((self.ranks[[0, -1]] >= 0).all(axis=0))
        if not len(measured):
            return "No layer could be measured at both ends of the run. The notes below say why."
        k = measured[-1]
        answer = (
            f"By step {self.steps[-1]:,}, the number of neurons that act independently in layer {self.layers[k]!r} "
            f"(its ε-rank) went from {self.ranks[0, k]} to {self.ranks[-1, k]}, of {self.widths[k]}."
        )
        if self.plateaus and self.plateaus[-1].end >= self.steps[-1]:
            answer += f" The loss has been on a plateau since step {self.plateaus[-1].start:,}; `diagnose` says why."
        return answer

    def _closest(self, angles: Array) -> str:
        if np.isnan(angles).all():
            return "-"
        return f"{np.nanmin(angles):.2g}° at step {self.steps[np.nanargmin(angles)]}"


def build_history(header: dict[str, Any], records: list[dict[str, Any]], *notes: str) -> MonitorHistory:
    names = tuple(header["layers"])
    steps = np.array([record["step"] for record in records], dtype=np.intp)
    loss = np.array([math.nan if record["loss"] is None else record["loss"] for record in records], dtype=float)
    trajectory = Trajectory(steps, loss, records=tuple(records))
    ranks = trajectory.series("ranks").astype(np.intp).reshape(-1, len(names))
    lines = np.array([list(map(len, record["line_sizes"])) for record in records], dtype=np.intp).reshape(ranks.shape)
    angles = np.array([record.get("angles", [None] * len(names)) for record in records], dtype=float)
    losses = recorded_loss(records)
    plateaus: tuple[Stretch, ...] = ()
    if losses is not None:
        plateaus = plateau_stretches(losses, steps, ranks[:, -1])
    elif len(records) > 1:
        notes = (*notes, _NO_LOSS)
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
        angles=angles.reshape(ranks.shape),
        plateaus=plateaus,
        jumps={name: find_jumps(steps, loss, ranks[:, k]) for k, name in enumerate(names)},
        stage_end=next((record["step"] for record in records if not record["initial_stage"]), None),
        notes=(*(note for record in records for note in record["notes"]), *notes),
        _header=header,
        _trajectory=trajectory,
    )


def recorded_loss(records: list[dict[str, Any]]) -> RecordedLoss | None:
    """Read the plateaus off all the finite losses, if there are any.

    The loss that came with step k was computed before that step, so it belongs to the weights after k − 1 steps.
    """
    steps, losses = [np.zeros(0, dtype=np.intp)], [np.zeros(0)]
    for record in records:
        own = np.array(record.get("losses", [record["loss"]]), dtype=float)  # release 0.1.0 kept only the last
        steps.append(record["step"] + np.arange(-len(own), 0))
        losses.append(own)
    known = np.isfinite(np.concatenate(losses))
    return read_losses(np.concatenate(steps)[known], np.concatenate(losses)[known]) if known.any() else None
