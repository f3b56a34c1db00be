"""Turn a target size into a width for each group of neurons."""

import bisect
from collections.abc import Iterable, Mapping

import numpy as np
from torch import nn

from condensation.core import Array, SettingError, check_count, progress
from condensation.verify.models.pruning._choice import ranking_of
from condensation.verify.models.pruning._cut import can_shift
from condensation.verify.models.pruning._groups import Group
from condensation.verify.models.pruning._received import read_received
from condensation.verify.models.pruning._surgery import count_parameters, readouts
from condensation.verify.models.tracing import Batch, TracedModel


def check_width(width: object) -> None:
    if isinstance(width, Mapping) and not width:
        raise SettingError("`width` names no layer. Map names of layers to widths, or give one number for all.")
    for value in width.values() if isinstance(width, Mapping) else [width]:
        check_count("width", value, optional=not isinstance(width, Mapping))


def given_widths(groups: Mapping[str, Group], width: int | Mapping[str, int]) -> dict[str, int]:
    """Return the width of each group. One that is narrower already stays as it is."""
    if not isinstance(width, Mapping):
        return {name: min(int(width), group.width) for name, group in groups.items()}
    widths = {}
    for name, group in groups.items():
        given = {int(width[member]) for member in group.members if member in width}
        if len(given) > 1:
            raise SettingError(f"{group.members} make the same neurons, so give them one `width`, not {sorted(given)}.")
        widths[name] = min([*given, group.width])
    return widths


def widths_within(
    traced: TracedModel, groups: Mapping[str, Group], batches: Iterable[Batch], keep: float
) -> dict[str, int]:
    """Share out a part of the parameters. Each neuron goes where it lowers a relative error most for its cost."""
    model, listed = traced.model, list(groups.values())
    total = count_parameters(model)
    least = count_parameters(model, listed, [1] * len(listed))
    if least > keep * total:
        raise SettingError(
            f"`keep` is {keep:g}, but with one neuron in each layer that can be cut, {least / total:.3g} of the "
            "parameters are left. Raise it, or choose more `layers`."
        )
    curves = [_relative_errors(traced, listed[k], batches) for k in progress(len(listed), "ranking neurons", "layer")]
    worths = [_worth(curve) / _cost(model, listed, k) for k, curve in enumerate(curves)]
    owners = np.repeat(np.arange(len(listed)), [len(worth) for worth in worths])
    in_turn = owners[np.argsort(-np.concatenate([np.zeros(0), *worths]), kind="stable")]

    def widths_after(n_neurons: int) -> list[int]:
        return [1 + int(count) for count in np.bincount(in_turn[:n_neurons], minlength=len(listed))]

    def size_after(n_neurons: int) -> int:
        return count_parameters(model, listed, widths_after(n_neurons))

    most = bisect.bisect_right(range(len(in_turn) + 1), keep * total, key=size_after) - 1
    return dict(zip(groups, widths_after(most), strict=True))


def _relative_errors(traced: TracedModel, group: Group, batches: Iterable[Batch]) -> Array:
    received = read_received(traced, group, batches, None, relative=False)
    errors = ranking_of(received, np.hstack(readouts(group)), group.width, can_shift(group))[0].errors
    return np.asarray(errors / (errors[0] or 1.0))


def _worth(errors: Array) -> Array:
    """Return by how much each neuron after the first lowers the error, evened out so that it never rises."""
    return np.maximum.accumulate(-np.diff(errors)[:0:-1])[::-1]


def _cost(model: nn.Module, groups: list[Group], k: int) -> int:
    """Return the parameters that one neuron of a group takes."""
    return count_parameters(model) - count_parameters(model, groups[k : k + 1], [groups[k].width - 1])
