"""What every training run needs: a device and a number type."""

import torch

from condensation.analysis.run import MOST_NEURONS, Setup
from condensation.core import SettingError

MOST_STEPS = 10_000_000
MOST_ACTIVATIONS = 200_000_000  # neurons × rows


def check_size(width: int, count: int, rows: int, name: str) -> None:
    """Refuse ``count`` layers or networks that would not fit in memory, before any is built."""
    if int(width) * int(count) > MOST_NEURONS or int(width) * int(count) * rows > MOST_ACTIVATIONS:
        raise SettingError(
            f"{count} × {width} neurons on {rows} rows pass the limit of {MOST_NEURONS:,} neurons or "
            f"{MOST_ACTIVATIONS:,} activations. Lower `width` or `{name}`, or use fewer rows."
        )


def as_device(device: str | torch.device | None) -> torch.device:
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=device or "cpu")
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise SettingError(f"Cannot compute in float64 on device {device!r}: {reason}. Use 'cpu'.") from error
    return probe.device


def dtype_name(dtype: object) -> str:
    """Read a number type as torch, numpy or text names it."""
    if dtype is None:
        return "float64"
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in ("float32", "float64"):
        raise SettingError(
            f"`dtype` must be float32 or float64, not {dtype!r}. No other type holds the gradients of small weights."
        )
    return name


def dtype_of(setup: Setup) -> torch.dtype:
    return torch.float32 if setup.dtype == "float32" else torch.float64
