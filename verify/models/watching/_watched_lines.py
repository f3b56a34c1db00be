"""The predicted lines that a monitor measures each layer's neurons against."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.run import median_angle
from condensation.core import Array, SettingError, as_floats
from condensation.verify.models.tracing import Layer


@dataclass(frozen=True, eq=False)
class WatchedLines:
    lines: Array  # (k, D)
    left_out: tuple[int, ...]  # coordinates that the prediction says nothing about

    def angle(self, w: Array | None) -> float | None:
        if w is None or not np.isfinite(w).all():
            return None
        return median_angle(w, self.lines, self.left_out)


def watched_lines(prediction: Any, layers: Mapping[str, Layer]) -> dict[str, WatchedLines]:
    """Read a mapping from layer names to predictions. A single one is for the first layer that has its coordinates."""
    if prediction is None:
        return {}
    prediction = getattr(prediction, "predicted", prediction)  # of a check
    sizes = {name: w.shape[1] for name, layer in layers.items() if (w := layer.neuron_weights()) is not None}
    if isinstance(prediction, Mapping) and {"layers", "signal_shares"} <= prediction.keys():
        prediction = prediction["layers"]  # the ``to_dict()`` of ``predict_layers``
    if not isinstance(prediction, Mapping) or "lines" in prediction:
        only = _read(prediction)
        name = next((name for name, size in sizes.items() if size == only.lines.shape[1]), next(iter(layers)))
        found = {name: only}
    else:
        found = {
            name: _read(given) for name, given in prediction.items() if not _is_passed_over(given, sizes.get(name))
        }
    for name, watched in found.items():
        if name not in sizes:
            raise SettingError(f"`prediction` names {name!r}, which is not watched. Choose from {list(sizes)[:30]}.")
        if watched.lines.shape[1] != sizes[name]:
            raise SettingError(
                f"`prediction` has {watched.lines.shape[1]} coordinates, but the neurons of layer {name!r} have "
                f"{sizes[name]}. Predict with the same inputs and `bias`, or use `predict_layers`."
            )
    return found


def _is_passed_over(given: Any, size: int | None) -> bool:
    """``predict_layers`` also follows tables and single branches, and may find no lines or only their number."""
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    if fields.get("status") != "followed":
        return False
    return size != len(fields["coordinates"]) or not len(fields["lines"]) or bool(fields["undetermined"])


def _read(given: Any) -> WatchedLines:
    if isinstance(given, Mapping):
        lines, left_out = given.get("lines", ()), given.get("undetermined", ())
    else:
        lines, left_out = getattr(given, "lines", given), getattr(given, "undetermined", ())
    rows = np.atleast_2d(as_floats("`prediction`'s lines", lines))
    if rows.ndim != 2 or not rows.size or not length(rows).all():
        raise SettingError("`prediction` needs one line or more, as rows that are not 0. If it has none, leave it out.")
    return WatchedLines(rows, tuple(left_out))
