"""The progress bar of long work."""

from collections.abc import Iterator
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, unit: str, total: int | None = None) -> "tqdm[Any]":
    """Return a bar that shows on standard error once the work has lasted three seconds."""
    return tqdm(desc=label, total=total, unit=unit, delay=3, mininterval=0.5, leave=False)


def progress(count: int, label: str, unit: str = "step") -> Iterator[int]:
    """Count from 0, under such a bar."""
    with progress_bar(label, unit, count) as bar:
        for number in range(count):
            yield number
            bar.update()
