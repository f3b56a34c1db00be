"""Tell which input each padding mask of a batch belongs to."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_HIDES_ZEROS = "attention_mask"  # Hugging Face's convention
_HIDES_ONES = ("key_padding_mask", "padding_mask")  # torch's
_OTHER_SEQUENCES = ("decoder", "tgt", "target", "label", "memory", "encoder")  # never those of a plain mask
_SQUARE = "A batch has as many samples as positions, so some of its padding counts as nodes. Use another batch size."


def is_padding_mask(name: str) -> bool:
    return name.endswith((_HIDES_ZEROS, *_HIDES_ONES))


def find_padding(named: Mapping[str, Any], sequence_first: bool | None) -> tuple[dict[str, Tensor], list[str]]:
    """Return marks that are true at each named input's padding, and doubts about the masks.

    ``sequence_first`` says whether inputs have their positions along the first axis, or is ``None`` if they may.
    """
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    inputs = {name: tensor for name, tensor in tensors.items() if not name.endswith("mask")}
    found: dict[str, Tensor] = {}
    doubts = []
    for name, mask in tensors.items():
        if not is_padding_mask(name):
            if name in ("mask", "pad_mask") and mask.ndim == 2 and len(torch.unique(mask)) == 2:
                doubts.append(f"If {name!r} marks padding, name it 'attention_mask'. Here all positions count.")
            continue
        padded = (mask == 0 if name.endswith(_HIDES_ZEROS) else mask != 0).cpu()
        while padded.ndim > 2 and padded.shape[-1] == 1:
            padded = padded[..., 0]
        if not padded.any():
            continue
        swap = False if name.endswith(_HIDES_ZEROS) else sequence_first
        if swap is None and padded.shape == padded.shape[::-1] and padded.ndim == 2:
            padded = padded & padded.T  # it fits either layout, so only what is padding in both is left out
            doubts.append(_SQUARE)
        fits = {owner: _fitted(padded, inputs[owner], bool(swap)) for owner in _candidates(name, list(inputs))}
        owners = [(owner, marks) for owner, marks in fits.items() if marks is not None]
        if not owners:
            doubts.append(
                f"{name!r} has the shape of no input that it could belong to, so its padding counts as nodes."
            )
        elif name == "key_padding_mask":  # attention's keys and values, and its queries if they are the same
            keys = inputs.get("key", inputs[owners[0][0]])
            found |= {owner: marks for owner, marks in owners if owner == "value" or inputs[owner].equal(keys)}
        else:
            found |= owners[:1]
    return found, doubts


def _candidates(mask_name: str, inputs: list[str]) -> list[str]:
    """Return the inputs that a mask may belong to, the likeliest first."""
    suffix = next(suffix for suffix in (_HIDES_ZEROS, *_HIDES_ONES) if mask_name.endswith(suffix))
    prefix = mask_name.removesuffix(suffix).rstrip("_")
    named_alike = [name for name in inputs if prefix and name.startswith(prefix)]
    if prefix.startswith(_OTHER_SEQUENCES):
        return named_alike + [name for name in inputs if prefix in ("decoder", "tgt") and name.startswith("label")]
    if named_alike or prefix not in ("", "src"):
        return named_alike
    return [name for name in inputs if not name.startswith(_OTHER_SEQUENCES)]


def _fitted(padded: Tensor, tensor: Tensor, swap: bool) -> Tensor | None:
    layouts = [padded]
    if padded.ndim == 2:
        layouts.insert(0 if swap else 1, padded.T)
    for marks in layouts:
        if tensor.shape[: marks.ndim] == marks.shape:
            return marks[(..., *[None] * (tensor.ndim - marks.ndim))]
    channels_first = tensor.ndim == 3 and tensor.shape[::2] == padded.shape
    return padded[:, None] if channels_first else None
