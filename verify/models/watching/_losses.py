"""The losses that a monitor is given between two records."""

import math
from typing import Any

import torch

from condensation.core import SettingError
from condensation.verify.models.watching._processes import Meeting


class PendingLosses:
    """A loss on an accelerator is read only at the next record, so that training need not wait for it."""

    def __init__(self) -> None:
        self._values: list[Any] = []

    def add(self, loss: Any) -> None:
        if isinstance(loss, torch.Tensor) and not loss.is_cpu and loss.numel() == 1:
            self._values.append(loss.detach().clone())
            return
        try:
            self._values.append(None if loss is None else float(loss.detach() if hasattr(loss, "detach") else loss))
        except (TypeError, ValueError, RuntimeError) as error:
            raise SettingError(f"`loss` must be one number ({error}). Take its mean first.") from error

    def take(self, meeting: Meeting) -> tuple[list[float | None], int | None]:
        """Return a loss for each step, ``None`` where there is none, and the place of the first that was not finite.

        In a distributed run each is the mean over the processes that gave one.
        """
        values, self._values = self._values, []
        own = [None if value is None else float(value) for value in values]
        by_process = [losses for losses in meeting.gather(own) if len(losses) == len(own)]
        by_step = [[loss for loss in losses if loss is not None] for losses in zip(*by_process, strict=True)]
        means = [sum(losses) / len(losses) if losses else None for losses in by_step]
        not_finite = [k for k, mean in enumerate(means) if mean is not None and not math.isfinite(mean)]
        for k in not_finite:
            means[k] = None
        return means, min(not_finite, default=None)
