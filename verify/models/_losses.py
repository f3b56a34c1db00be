"""The losses that a monitor is given between two records."""

import math
from typing import Any

import numpy as np
import torch

from condensation.core import Array, SettingError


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

    def take(self, group: Any, device: torch.device) -> tuple[Array, int | None]:
        """Return a loss for each step, NaN where there is none, and the place of the first that was not finite.

        In a distributed run each is the mean over the processes that gave one.
        """
        values, self._values = self._values, []
        given = np.array([value is not None for value in values], dtype=float)
        sums = np.array([0.0 if value is None else float(value) for value in values])
        if group is not None:
            shared = torch.tensor(np.stack([sums, given]), device=device)
            torch.distributed.all_reduce(shared, group=group)
            sums, given = shared.cpu().numpy()
        not_finite = np.flatnonzero(~np.isfinite(sums))
        losses = np.where((given > 0) & np.isfinite(sums), sums / np.maximum(given, 1), math.nan)
        return losses, int(not_finite[0]) if len(not_finite) else None
