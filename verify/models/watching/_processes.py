"""The processes that train one DistributedDataParallel model, and how they pool what they measure.

A collective call blocks until every process makes it. So the processes first agree, through the group's key-value
store, that all of them are here. If one is not, each goes on alone.
"""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from condensation.core import FLOAT32_SUM_NOISE, Array
from condensation.verify.models.tracing import device_of

_MOST_WAIT = 10.0  # seconds
_PART_OF_TIMEOUT = 1 / 3  # the absent may be waiting for this process elsewhere, and must not time out there
_POLL = 0.005  # seconds
_COMPARED = 16  # entries of each parameter that show whether the processes hold one model
_FAILED = "failed"


class Meeting:
    """The collective calls of one measurement. With no group, they return what this process gave."""

    def __init__(self, group: Any = None, device: torch.device | None = None, why_alone: str = "") -> None:
        self._group = group
        self._device = device
        self._why_alone = why_alone

    @property
    def is_shared(self) -> bool:
        return self._group is not None

    @property
    def doubt(self) -> str | None:
        if not self._why_alone:
            return None
        return (
            f"Only this process's data was measured, since {self._why_alone}. To pool all the data, make the call on "
            "every process at the same step. To measure on one without waiting, pass `model.module`."
        )

    def gather(self, message: Any) -> list[Any]:
        """Return every process's message, in their order. Once one has failed, return this one's alone."""
        group, self._group = self._group, None  # no further call follows one that raised
        if group is None:
            return [message]
        assert self._device is not None
        messages: list[Any] = [None] * group.size()
        is_cuda = self._device.type == "cuda"
        with torch.inference_mode(False), torch.cuda.device(self._device) if is_cuda else contextlib.nullcontext():
            torch.distributed.all_gather_object(messages, message, group=group)
        if _FAILED in messages:
            self.part(f"process {messages.index(_FAILED)} met an error")
            return [message]
        self._group = group
        return messages

    def add_up(self, array: Array) -> Array:
        """Sum over the processes. Call it only straight after ``gather``, which shows that none has failed."""
        with torch.inference_mode(False):
            total = torch.tensor(array, device=self._device)
            torch.distributed.all_reduce(total, group=self._group)
        return total.cpu().numpy()

    def part(self, reason: str) -> None:
        self._group, self._why_alone = None, reason


class Processes:
    """Those that train a model together. For any other model, this process is the only one."""

    def __init__(self, model: nn.Module) -> None:
        self._model = getattr(model, "_orig_mod", model)
        is_distributed = isinstance(self._model, nn.parallel.DistributedDataParallel)
        group: Any = self._model.process_group if is_distributed else None
        self._group = group
        self.count: int = group.size() if is_distributed else 1
        self.is_first = not is_distributed or group.rank() == 0
        self._missed: str | None = None  # the last meeting, if it did not take place

    @contextlib.contextmanager
    def meeting(self, *purpose: object) -> Iterator[Meeting]:
        """Meet the processes that come for the same purpose. An error in the block lets the others go on."""
        if self.count == 1:
            yield Meeting()
            return
        if not self._have_all_come(hashlib.sha256(repr(purpose).encode()).hexdigest()[:16]):
            yield Meeting(why_alone="the other processes did not make the same call in time")
            return
        meeting = Meeting(self._group, device_of(self._model))
        try:
            if not _are_alike(meeting.gather(self._some_weights())):
                meeting.part("the processes hold different weights")
            yield meeting
        except BaseException:
            meeting.gather(_FAILED)
            raise
        meeting.gather(None)  # for one that fails after the last exchange

    def _some_weights(self) -> list[float]:
        real = (parameter.detach() for parameter in self._model.parameters() if parameter.is_floating_point())
        return [entry for parameter in real for entry in parameter.flatten()[:_COMPARED].tolist()]

    def _have_all_come(self, purpose: str) -> bool:
        of_group = torch.distributed.distributed_c10d._get_process_group_store(self._group)
        store: Any = torch.distributed.PrefixStore("condensation", of_group)  # type: ignore[attr-defined]
        wait = min(_MOST_WAIT, _PART_OF_TIMEOUT * store.timeout.total_seconds())
        if self._missed is not None and store.add(f"{self._missed}/visits", 0) % self.count:
            wait = 0.0  # one never came to the last meeting, not even late, so it is not expected at this one
        store.add(f"{purpose}/visits", 1)
        number = store.compare_set(f"{purpose}/round", "", "0").decode()
        arrivals, outcome = f"{purpose}/{number}/arrivals", f"{purpose}/{number}/outcome"
        deadline = time.monotonic() + wait
        n_here = store.add(arrivals, 1)
        while n_here < self.count and time.monotonic() < deadline and not store.check([outcome]):
            time.sleep(_POLL)
            n_here = store.add(arrivals, 0)
        # The first to write the outcome settles it for all.
        have_met: bool = store.compare_set(outcome, "", "met" if n_here == self.count else "missed") == b"met"
        store.compare_set(f"{purpose}/round", number, str(int(number) + 1))
        self._missed = None if have_met else purpose
        return have_met


def _are_alike(weights: list[list[float]]) -> bool:
    first = weights[0]
    return all(len(one) == len(first) and np.allclose(one, first, FLOAT32_SUM_NOISE, equal_nan=True) for one in weights)
