"""The losses that a monitor is given between two records."""

import math
from typing import Any

import torch

from condensation.core import SettingError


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

    def take(self, group: Any, device: torch.device) -> tuple[list[float | None], int | None]:
        """Return a loss for each step, ``None`` where there is none, and the place of the first that was not finite.

        In a distributed run each is the mean over the processes that gave one.
        """
        values, self._values = self._values, []
        given = [float(value is not None) for value in values]
        sums = [0.0 if value is None else float(value) for value in values]
        if group is not None:
            shared = torch.tensor([sums, given], dtype=torch.float64, device=device)
            torch.distributed.all_reduce(shared, group=group)
            sums, given = shared.tolist()
        losses = [total / n if n and math.isfinite(total) else None for total, n in zip(sums, given, strict=True)]
        return losses, next((k for k, total in enumerate(sums) if not math.isfinite(total)), None)
