"""Record ε-ranks and condensed lines from inside a user's training loop."""

import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import check_angle, line_sizes
from condensation.analysis.rank import DEFAULT_EPS, count_above, rank_doubts
from condensation.analysis.run import residual_drift, stage_is_over
from condensation.core import SettingError, check_count, check_positive, warned, written
from condensation.verify.models._history import FORMAT, VERSION, MonitorHistory, as_line, build_history, read_history
from condensation.verify.models._spectra import process_group, read_spectra
from condensation.verify.models.tracing._batches import Batches, Forward, tensors_in
from condensation.verify.models.tracing._forward_trace import LayerCall
from condensation.verify.models.tracing._preserve import unwrap
from condensation.verify.models.tracing._traced_model import Selection, TracedModel, neuron_weights


class Monitor:
    """Measure a model as ``inspect_model`` does, at the start, after each ``every`` calls of ``step``, and at the end.

    It reads the same ``max_samples`` each time: the first batches, or a fixed draw from whole arrays. Training
    is bit for bit the same as without it. Each record goes to ``callback(step, scalars)``, to
    ``tensorboard`` (a folder or a SummaryWriter), and at once to the new file ``path``. Under
    DistributedDataParallel every rank must call it, and only rank 0 writes.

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
        target: Target = None,
        forward: Forward | None = None,
    ) -> None:
        check_count("every", every)
        check_count("max_samples", max_samples)
        check_positive("eps", eps, or_zero=True)
        check_angle(angle)
        self._model, self._every, self._eps, self._angle, self._callback = model, every, eps, angle, callback
        if callback is not None and not callable(callback):
            raise SettingError(f"`callback` must be a function of the step and the scalars, not {callback!r}.")
        self._owns_writer = isinstance(tensorboard, str | os.PathLike)
        if not (tensorboard is None or self._owns_writer or hasattr(tensorboard, "add_scalar")):
            raise SettingError(f"`tensorboard` must be a folder or a SummaryWriter, not {tensorboard!r}.")
        batches = Batches(unwrap(model), data, target, forward, max_samples)
        self._batches, self._notes = list(batches), batches.notes
        self._traced = TracedModel(model, self._batches[0])
        self._layers, skipped = self._traced.select(layers)
        self._header = {
            "format": FORMAT,
            "version": VERSION,
            "layers": list(self._layers),
            "widths": [layer.width for layer in self._layers.values()],
            "activations": [layer.activation for layer in self._layers.values()],
            "multiplicities": [layer.term.multiplicity if layer.term else None for layer in self._layers.values()],
            "skipped": skipped,
            "eps": float(eps),
        }
        self._group = process_group(model)
        writes = self._group is None or torch.distributed.get_rank(self._group) == 0
        self._writer = None if not writes else _summary_writer(tensorboard) if self._owns_writer else tensorboard
        self._path = Path(path).expanduser().absolute() if writes and path is not None else None
        if self._path is not None:
            if self._path.exists():
                raise SettingError(f"{path} exists, and would be lost. Remove it, or choose another `path`.")
            with written(self._path) as temporary:
                temporary.write_text(as_line(self._header), encoding="utf-8")
        self._records: list[dict[str, Any]] = []
        self._count, self._initial_stage = 0, True
        self._loss: Any = None
        self._warned_of: set[tuple[str, str]] = set()  # each kind of doubt is given once for a layer
        self._record()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self._release_writer()

    def close(self) -> None:
        """Take the last record and finish with TensorBoard, as leaving a ``with`` block does."""
        try:
            if self._records[-1]["step"] < self._count:
                self._record()
        finally:
            self._release_writer()

    def _release_writer(self) -> None:
        if self._writer is not None:
            self._writer.close() if self._owns_writer else self._writer.flush()

    def step(self, loss: Any = None) -> None:
        """Count one training step. Call it after the optimiser's."""
        self._count += 1
        self._loss = loss.detach() if isinstance(loss, torch.Tensor) else loss
        if self._count % self._every == 0:
            self._record()

    @property
    def history(self) -> MonitorHistory:
        """What has been recorded so far, with its plateaus and rank jumps."""
        return build_history(self._header, self._records)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each record and layer."""
        return self.history.to_frame()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history as versioned JSON Lines."""
        self.history.save(path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> MonitorHistory:
        """Read what ``save`` or ``path`` wrote, even if the run was killed."""
        return read_history(path)

    def __repr__(self) -> str:
        return repr(self.history)

    def _record(self) -> None:
        try:
            loss = math.nan if self._loss is None else float(self._loss)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SettingError(f"`loss` must be one number ({error}). Take its mean first.") from error
        spectra, output, calls = read_spectra(
            self._traced, self._batches, self._layers, self._eps, self._group, keep=self._initial_stage
        )
        over = not self._initial_stage or self._past_initial_stage(output, calls, loss)
        if self._group is not None:
            shared = torch.tensor([loss, over], dtype=torch.float64, device=self._traced.device)
            torch.distributed.all_reduce(shared, group=self._group)
            loss, over = float(shared[0]) / torch.distributed.get_world_size(self._group), bool(shared[1])
        self._initial_stage = not over
        record: dict[str, Any] = {"step": self._count, "loss": loss if math.isfinite(loss) else None}
        record |= {"initial_stage": not over, "ranks": [], "line_sizes": [], "eigenvalues": []}
        record["notes"], self._notes = self._notes, []
        for name, layer in self._layers.items():
            spectrum = spectra.get(name)
            record["ranks"].append(count_above(spectrum, self._eps) if spectrum else -1)
            record["line_sizes"].append(line_sizes(neuron_weights(layer.call.module), self._angle) if spectrum else [])
            record["eigenvalues"].append(spectrum.eigenvalues if spectrum else np.empty(0))
            doubts = rank_doubts(spectrum, self._eps) if spectrum else {"not finite": "Its values are not finite."}
            for kind, message in doubts.items():
                if (name, kind) not in self._warned_of:
                    self._warned_of.add((name, kind))
                    record["notes"].append(warned(f"Layer {name!r}, from step {self._count}: {message}"))
        self._records.append(record)
        self._publish(record)

    def _past_initial_stage(self, output: Any, calls: list[LayerCall], loss: float) -> bool:
        """Apply the rule for the stage. No targets are seen here, so the root of the loss stands for the signal."""
        signal = math.sqrt(loss) if loss > 0 else 1.0  # without a loss, the targets are taken to have size 1
        drift = 0.0
        tensor = next(iter(tensors_in(output)), None)
        if self._count and tensor is not None and tensor.ndim and len(tensor) > 1:  # no loss is known before a step
            values = tensor.detach().reshape(len(tensor), -1).T.double().cpu().numpy()
            # A loss is usually a mean over the outputs as well, while the drift sums over them.
            drift = float(residual_drift(values, signal * math.sqrt(len(values)), None))
        errors = (self._layers[call.name].taylor_error(call) for call in calls if call.name in self._layers)
        return any(stage_is_over(error, drift) for error in itertools.chain([0.0], errors))

    def _publish(self, record: dict[str, Any]) -> None:
        if self._path is not None:
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(as_line(record))
            except OSError as error:  # training is worth more than its log
                record["notes"].append(warned(f"Cannot write {self._path}: {error.strerror}. Call `save` later."))
                self._path = None
        if self._callback is None and self._writer is None:
            return
        scalars = {"initial_stage": float(record["initial_stage"])}
        scalars |= {} if record["loss"] is None else {"loss": record["loss"]}
        for name, rank, sizes in zip(self._layers, record["ranks"], record["line_sizes"], strict=True):
            scalars |= {f"epsilon_rank/{name}": float(rank), f"n_lines/{name}": float(len(sizes))}
        if self._writer is not None:
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, self._count)
        if self._callback is not None:
            self._callback(self._count, scalars)


def _summary_writer(folder: Any) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(os.path.expanduser(folder))
    except ImportError as error:
        raise SettingError("TensorBoard is not installed. Install the extra `condensation[tensorboard]`.") from error
    except OSError as error:
        raise SettingError(f"Cannot write {folder}: {error.strerror}. Choose another folder.") from error
