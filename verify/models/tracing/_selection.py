"""Choose the layers that a user asked for."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch import nn

from condensation.core import SettingError, some_of
from condensation.verify.models.tracing._layers import Layer
from condensation.verify.models.tracing._traced_model import TracedModel
from condensation.verify.models.tracing._weights import owner_of

Selection: TypeAlias = str | nn.Module | Sequence[str | nn.Module] | None


def select(
    traced: TracedModel, selection: Selection, *, only_understood: bool = False, with_tables: bool = False
) -> tuple[dict[str, Layer], dict[str, str]]:
    """Return the layers to work on, and the reason for each that is skipped. Names may hold ``*``."""
    wanted = {*traced.layers, *traced.skipped}
    if selection is not None:
        items = [selection] if isinstance(selection, str) or not isinstance(selection, Sequence) else selection
        wanted = {name for item in items for name in _matches(traced, item)}
    skipped = {name: reason for name, reason in traced.skipped.items() if name in wanted}
    chosen: dict[str, Layer] = {}
    for name, layer in traced.layers.items():
        if selection is None and layer.is_last and not layer.neurons.is_nonlinear:
            skipped[name] = "it is the output layer"
        elif only_understood and layer.doubt and name in wanted:
            skipped[name] = layer.doubt
        else:
            chosen |= {part.name: part for part in (layer, *layer.heads) if part.name in wanted}
    if not chosen and not (with_tables and skipped.keys() & traced.tables.keys()):
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(skipped.items())[:5]) or "none was found"
        raise SettingError(
            f"There is no layer to analyse ({reasons}). Use a model with hidden linear layers or convolutions, or "
            "name an output layer in `layers`."
        )
    return chosen, skipped


def _matches(traced: TracedModel, item: object) -> list[str]:
    # A layer answers to its own name, and to those of the layer that it is part of, its module and its parameter.
    aliases = {name: {name} for name in traced.skipped}
    for name, layer in traced.layers.items():
        owner = owner_of(layer.use)
        aliases[name] = {name, name.partition(":")[0], owner.path} if name != owner.path else {name}
        if isinstance(item, str) and ":head" in item:
            aliases |= {head.name: {head.name} for head in layer.heads}
    found = []
    if isinstance(item, nn.Module):
        inside = set(item.modules())
        paths = {path for path, module in traced.modules.items() if module in inside}
        found = [name for name, own in aliases.items() if own & paths]
    elif isinstance(item, str):
        is_known = any(item in own for own in aliases.values())
        pattern = item if is_known else item.removeprefix("_orig_mod.").removeprefix("module.")
        found = [name for name, own in aliases.items() if pattern in own]
        found = found or [
            name for name, own in aliases.items() if any(fnmatch.fnmatchcase(one, pattern) for one in own)
        ]
    if not found:
        raise SettingError(f"No layer matches {item!r}. Choose `layers` from {list(traced.layers)[:30]}.")
    return found


def skipped_notes(skipped: Mapping[str, str], verb: str = "Skipped") -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason].append(f"layer {name}" if name.isdigit() else name or "the model")
    return [f"{verb} {some_of(names)}: {reason.rstrip('.')}." for reason, names in by_reason.items()]
