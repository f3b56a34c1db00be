"""Undo what a model or a DataLoader draws from the random generators."""

import contextlib
import random
from typing import Any

import numpy as np

from condensation.core._threads import rewound

_HOST: list[Any] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]


def host_random_state() -> tuple[object, ...]:
    return random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())  # noqa: NPY002


def random_state_kept(
    device: Any = None, *, loader: Any = None, with_host: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Keep torch's generators on the CPU and the device, those of a loader, and ``with_host`` Python's and numpy's."""
    import torch

    owners = loader, getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    own = [found for owner in owners if isinstance(found := getattr(owner, "generator", None), torch.Generator)]
    generators: list[Any] = [(one.get_state, one.set_state) for one in (torch.default_generator, *own)]
    if device is not None and device.type != "cpu":
        backend = torch.get_device_module(device)
        generators.append((lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device)))
    return rewound(generators + _HOST if with_host else generators)
