"""Record ε-ranks and condensed lines from inside a user's training loop."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import check_angle, line_sizes
from condensation.analysis.rank import DEFAULT_EPS, count_above, rank_doubts
from condensation.analysis.run import stage_is_over, varying_drift
from condensation.core import Doubt, SettingError, check_count, check_positive, one_blas_thread, warn_of
from condensation.verify.models.tracing import (
    Batches,
    Forward,
    Layer,
    Reading,
    Selection,
    TracedModel,
    select,
    tensors_in,
)
from condensation.verify.models.watching._history import MonitorHistory, build_history, recorded_loss
from condensation.verify.models.watching._history_file import FORMAT, VERSION, as_line, as_path, read_file, start_file
from condensation.verify.models.watching._losses import PendingLosses
from condensation.verify.models.watching._processes import Meeting, Processes
from condensation.verify.models.watching._spectra import LayerSpectra, read_spectra
from condensation.verify.models.watching._watched_lines import watched_lines

_SMALL_WIDTH = 512  # up to here, more threads gain less in a record than they cost the training after it
_STUCK_FOR = 0.25  # of the steps so far: a plateau this long is worth acting on
_STUCK_RECORDS = 3  # it must also hold so many records, since a few steps at the start of a run show nothing
_LAST_STEP = 10**18  # steps are kept as int64
_LOOK_AGAIN = 1.05  # a look reads every loss, so the steps must have grown this much since the last one


class Monitor:
    """Measure a model as ``inspect_model`` does, at the start, after each ``every`` calls of ``step``, and at the end.

    It reads the same ``max_samples`` each time: the first batches, or a fixed draw from whole arrays. Training
    is bit for bit the same as without it. Each record goes to ``callback(step, scalars)``, to
    ``tensorboard`` (a folder or a SummaryWriter), and at once to the new file ``path``. Under
    DistributedDataParallel the processes that call it at the same step pool their data, and only rank 0 writes.

    ``prediction`` is that of ``predict_orientations`` or ``predict_layers``, or maps layer names to lines. Each
    record then has the median angle to it, as ``verify_orientations`` measures it.

    With ``resume`` it carries on in an existing ``path``, counting from that file's last record or from
    ``start_step``, the step of the checkpoint. Records past that step move to a file beside it.

    >>> import torch
    >>> model, x = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)), torch.linspace(-1, 1, 50)[:, None]
    >>> with Monitor(model, x, every=2) as monitor:
    ...     for _ in range(5):
    ...         monitor.step(model(x).square().mean())
    >>> monitor.history.steps.tolist()
    [0, 2, 4, 5]
    """

    def __init__(
        self,
        model: nn.Module,
        data: DataLike,
        *,
        every: int = 100,
        layers: Selection = None,
        eps: float = DEFAULT_EPS,
        angle: float = 5.0,
        max_samples: int = 10_000,
        callback: Callable[[int, dict[str, float]], object] | None = None,
        tensorboard: Any = None,
        path: str | os.PathLike[str] | None = None,
        prediction: Any = None,
        resume: bool = False,
        start_step: int | None = None,
        target: Target = None,
        forward: Forward | None = None,
    ) -> None:
        check_count("every", every)
        check_count("max_samples", max_samples)
        check_positive("eps", eps, or_zero=True)
        check_angle(angle)
        check_count("start_step", start_step, least=0, most=_LAST_STEP, optional=True)
        if resume not in (True, False) or (resume and path is None):
            raise SettingError("`resume=True` carries on in the file `path`. Give that, and any step as `start_step`.")
        self._every = every
        self._eps = eps
        self._angle = angle
        self._callback = callback
        if callback is not None and not callable(callback):
            raise SettingError(f"`callback` must be a function of the step and the scalars, not {callback!r}.")
        self._owns_writer = isinstance(tensorboard, str | os.PathLike)
        if not (tensorboard is None or self._owns_writer or hasattr(tensorboard, "add_scalar")):
            raise SettingError(f"`tensorboard` must be a folder or a SummaryWriter, not {tensorboard!r}.")
        batches = Batches(model, data, target, forward, max_samples)
        self._batches = list(batches)
        self._traced = TracedModel(model, self._batches)
        self._layers, skipped = select(self._traced, layers, only_understood=True)
        self._watched = watched_lines(prediction, self._layers)
        self._header = _header(self._layers, skipped, eps)
        self._processes = Processes(model)
        writes = self._processes.is_first
        self._path = as_path(path).absolute() if writes and path is not None else None
        self._notes = batches.notes  # for the next record
        # The reader of a pipe would take the gap between two records for the end.
        self._open_pipe = self._path.open("ab") if self._path is not None and self._path.is_fifo() else None
        earlier = self._earlier_records(resume, start_step)
        self._writer = None if not writes else _summary_writer(tensorboard) if self._owns_writer else tensorboard
        self._losses = PendingLosses()
        self._noted: set[tuple[str, str]] = set()  # each kind of doubt is given once for a layer
        self._looked_at = self._reported_at = 0  # the last steps at which a plateau was looked for, and found
        self._start(earlier, start_step)

    def _earlier_records(self, resume: bool, start_step: int | None) -> list[dict[str, Any]]:
        records = [] if self._path is None else start_file(self._path, self._header, resume, start_step)
        if not resume:
            return records
        with self._processes.meeting("resume") as meeting:  # the others may not see the file
            return list(meeting.gather(records)[0])

    def _start(self, earlier: list[dict[str, Any]], start_step: int | None) -> None:
        """Go back to a checkpoint's step, and take a first record unless there is one at that step."""
        last_step = earlier[-1]["step"] if earlier else 0
        self._count = last_step if start_step is None else int(start_step)
        self._records = [record for record in earlier if record["step"] <= self._count]
        self._initial_stage = not self._records or self._records[-1]["initial_stage"]
        later = earlier[len(self._records) :]
        if later:
            self._notes.append(
                f"The run was resumed at step {self._count}. Its records up to step {last_step} were moved to a file "
                "with 'replaced' in its name."
            )
            for loss in _losses_until(later[0], self._count):
                self._losses.add(loss)
        if not self._records or self._records[-1]["step"] < self._count:
            self._record()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._release_writer()

    def close(self) -> None:
        """Take the last record and finish with TensorBoard, as leaving a ``with`` block does."""
        try:
            if self._records[-1]["step"] < self._count:
                self._record()
        finally:
            self._release_writer()

    def _release_writer(self) -> None:
        if self._open_pipe is not None:
            self._open_pipe.close()
            self._path = self._open_pipe = None
        if self._writer is not None and self._owns_writer:
            self._writer.close()
        elif self._writer is not None:
            self._writer.flush()

    def step(self, loss: Any = None) -> None:
        """Count one training step. Call it after the optimiser's. Every loss counts towards the plateaus."""
        self._losses.add(loss)
        self._count += 1
        if self._count % self._every == 0:
            self._record()

    @property
    def history(self) -> MonitorHistory:
        """What has been recorded so far, with its plateaus and rank jumps."""
        return build_history(self._header, self._records)

    @property
    def found_plateau(self) -> bool:
        """Whether the step just counted showed the run to be on a plateau, which is the time to call ``revive_``.

        It is True only at a record, and for one plateau only again once that has lasted twice as long.
        """
        return self._reported_at == self._count > 0

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each record and layer."""
        return self.history.to_frame()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history as versioned JSON Lines."""
        self.history.save(path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> MonitorHistory:
        """Read what ``save`` or ``path`` wrote, even if the run was killed or a line is damaged."""
        stored = read_file(path)
        warn_of(stored.notes)
        return build_history(stored.header, stored.records, *stored.notes)

    def __repr__(self) -> str:
        return repr(self.history)

    def _record(self) -> None:
        is_small = max((layer.width for layer in self._layers.values()), default=0) <= _SMALL_WIDTH
        with (
            one_blas_thread if is_small else contextlib.nullcontext(),
            self._processes.meeting("record", self._every, self._count) as meeting,
        ):
            record = self._new_record(meeting)
        if meeting.doubt:
            self._doubt_once("", "alone", f"At step {self._count}: {meeting.doubt}")
        record["notes"], self._notes = self._notes, []
        if not any("header" in earlier for earlier in self._records):
            record["header"] = self._header  # a spare one, in case the file's first line is damaged
        self._records.append(record)
        if self._count >= _LOOK_AGAIN * self._looked_at:
            self._look_for_plateau()
        self._publish(record)
        warn_of(record["notes"])

    def _look_for_plateau(self) -> None:
        self._looked_at = self._count
        with one_blas_thread:
            losses = recorded_loss(self._records)
        if losses is None or losses.stuck_since is None or len(self._records) < _STUCK_RECORDS:
            return
        start = losses.stuck_since
        length = self._count - start
        earliest = self._records[-_STUCK_RECORDS]["step"] - 1  # to which that record's loss belongs
        is_long = length >= _STUCK_FOR * self._count and start <= earliest
        is_news = length >= 2 * (self._reported_at - start)
        if is_long and is_news and losses.reaches(self._count):
            self._reported_at = self._count

    def _new_record(self, meeting: Meeting) -> dict[str, Any]:
        losses, first_not_finite = self._losses.take(meeting)
        if first_not_finite is not None:
            step = self._count - len(losses) + first_not_finite + 1
            self._doubt_once("", "loss", f"The loss was not finite at step {step}. Such losses are left out.")
        loss = losses[-1] if losses else None
        taylor_errors = [0.0]

        def look_at(reading: Reading) -> None:
            if not stage_is_over(taylor_errors[-1], 0.0):
                taylor_errors.append(self._layers[reading.name].taylor_error(reading.rows()))

        found = read_spectra(
            self._traced,
            self._batches,
            self._layers,
            self._eps,
            meeting,
            on_preactivation=look_at if self._initial_stage else None,
        )
        is_over = not self._initial_stage or self._is_past_stage(taylor_errors[-1], found.output, loss)
        self._initial_stage = not any(meeting.gather(is_over))
        return {
            "step": self._count,
            "loss": loss,
            "losses": losses,
            "initial_stage": self._initial_stage,
            **self._measured(found),
        }

    def _measured(self, found: LayerSpectra) -> dict[str, list[Any]]:
        ranks, sizes, eigenvalues, angles = [], [], [], []
        for name, layer in self._layers.items():
            spectrum = found.spectra.get(name)
            weights = layer.neuron_weights() if spectrum else None
            ranks.append(count_above(spectrum, self._eps) if spectrum else -1)
            sizes.append([] if weights is None else line_sizes(weights, self._angle))
            eigenvalues.append(spectrum.eigenvalues if spectrum else np.empty(0))
            angles.append(self._watched[name].angle(weights) if name in self._watched else None)
            if spectrum:
                doubts = rank_doubts(spectrum, self._eps)
            elif name in found.not_finite:
                doubts = {"not finite": "Its values are not finite."}
            else:
                doubts = {"not reached": "The data did not reach it."}
            for kind, message in doubts.items():
                self._doubt_once(name, kind, f"Layer {name!r}, from step {self._count}: {message}")
        for note in self._traced.notes:
            self._doubt_once("", note, note)
        measured: dict[str, list[Any]] = {"ranks": ranks, "line_sizes": sizes, "eigenvalues": eigenvalues}
        return measured | {"angles": angles} if self._watched else measured

    def _doubt_once(self, layer: str, kind: str, message: str) -> None:
        if (layer, kind) not in self._noted:
            self._noted.add((layer, kind))
            self._notes.append(Doubt(message))

    def _is_past_stage(self, taylor_error: float, output: Any, loss: float | None) -> bool:
        """Apply the rule for the stage. No targets are seen here, so the root of the loss stands for the signal."""
        signal = math.sqrt(loss) if loss and loss > 0 else 1.0  # without a loss, the targets are taken to have size 1
        drift = 0.0
        predictions = self._traced.predictions()
        returned = zip(tensors_in(output), self._traced.returned, strict=False)
        tensor = next(
            (one for one, value in returned if value in predictions and one.ndim and one.is_floating_point()), None
        )
        if self._count and tensor is not None and len(tensor) > 1:  # no loss is known before a step
            values = tensor.detach().reshape(len(tensor), -1).T.cpu().double().numpy()
            # A loss is usually a mean over the outputs as well, while the drift sums over them.
            drift = float(varying_drift(values, signal * math.sqrt(len(values))))
        return bool(stage_is_over(taylor_error, drift))

    def _publish(self, record: dict[str, Any]) -> None:
        if self._path is not None:
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(as_line(record))
            except OSError as error:  # training is worth more than its log
                record["notes"].append(Doubt(f"Cannot write {self._path}: {error.strerror}. Call `save` later."))
                self._path = None
        if self._callback is None and self._writer is None:
            return
        scalars = {"initial_stage": float(record["initial_stage"])}
        if record["loss"] is not None:
            scalars["loss"] = record["loss"]
        for name, rank, sizes in zip(self._layers, record["ranks"], record["line_sizes"], strict=True):
            scalars |= {f"epsilon_rank/{name}": float(rank), f"n_lines/{name}": float(len(sizes))}
        for name, angle in zip(self._layers, record.get("angles", ()), strict=False):
            if angle is not None:
                scalars[f"angle/{name}"] = angle
        if self._writer is not None:
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, self._count)
        if self._callback is not None:
            self._callback(self._count, scalars)


def _header(layers: dict[str, Layer], skipped: dict[str, str], eps: float) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "layers": list(layers),
        "widths": [layer.width for layer in layers.values()],
        "activations": [layer.activation for layer in layers.values()],
        "multiplicities": [layer.multiplicity for layer in layers.values()],
        "skipped": skipped,
        "eps": float(eps),
    }


def _losses_until(record: dict[str, Any], step: int) -> list[float | None]:
    """Return the losses of a record that belong to steps up to this one."""
    losses = record.get("losses", [record["loss"]])
    return list(losses[: max(0, len(losses) - (record["step"] - step))])


def _summary_writer(folder: Any) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(os.path.expanduser(folder))
    except ImportError as error:
        raise SettingError("TensorBoard is not installed. Install the extra `condensation[tensorboard]`.") from error
    except OSError as error:
        raise SettingError(f"Cannot write {folder}: {error.strerror}. Choose another folder.") from error
