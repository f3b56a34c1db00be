"""Tell which input each padding mask of a batch belongs to."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_MASK_NAME = re.compile(r"(?P<prefix>.*?)_?(?P<kind>attention_mask|key_padding_mask|padding_mask)(?P<suffix>.*)")
_HIDES_ZEROS = "attention_mask"  # Hugging Face's convention; torch's masks hide where they are true
_HIDDEN = -16.0  # a score that is lowered so far has a weight below float32's rounding
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "src")
_SIDE_INPUTS = ("token_type_ids", "position_ids")  # they share the positions of another input
_OTHER_SEQUENCES = ("decoder", "tgt", "target", "label", "memory", "encoder")  # never those of a plain mask
_SQUARE = "A batch has as many samples as positions, so some of its padding counts as data. Use another batch size."


def is_padding_mask(name: str) -> bool:
    return _MASK_NAME.fullmatch(name) is not None


def find_padding(named: Mapping[str, Any], sequence_first: bool | None) -> tuple[dict[str, Tensor], list[str]]:
    """Return marks that are true at each named input's padding, and doubts about the masks.

    ``sequence_first`` says whether inputs have their positions along the first axis, or is ``None`` if they may.
    """
    tensors = {str(name): value for name, value in named.items() if isinstance(value, Tensor)}
    inputs = {name: tensor for name, tensor in tensors.items() if "mask" not in name}
    found: dict[str, Tensor] = {}
    doubts = []
    for name, mask in tensors.items():
        parts = _MASK_NAME.fullmatch(name)
        if parts is None:
            if name in ("mask", "pad_mask") and mask.ndim == 2 and len(torch.unique(mask)) == 2:
                doubts.append(f"If {name!r} marks padding, name it 'attention_mask'. Here all positions count.")
            continue
        padded = mask.cpu() == 0 if parts["kind"] == _HIDES_ZEROS else mask.cpu() != 0
        if mask.is_floating_point() and (parts["kind"] == "key_padding_mask" or (mask < 0).any() or not mask.any()):
            padded = mask.cpu() <= _HIDDEN  # it is added to the scores
            if set(torch.unique(mask).tolist()) == {0, 1}:
                doubts.append(f"Torch adds the floats in {name!r} to the scores, so 1 hides nothing. Make it boolean.")
        while padded.ndim > 2 and padded.shape[-1] == 1:
            padded = padded[..., 0]
        if not padded.any():
            continue
        swap = False if parts["kind"] == _HIDES_ZEROS else sequence_first
        if swap is None and padded.shape == padded.shape[::-1] and padded.ndim == 2:
            padded = padded & padded.T  # it fits either layout, so only what is padding in both is left out
            doubts.append(_SQUARE)
        fits = {owner: _fitted(padded, inputs[owner], bool(swap)) for owner in _candidates(parts, list(inputs))}
        owners = [(owner, marks) for owner, marks in fits.items() if marks is not None]
        if not owners and parts["prefix"] == "memory":  # a whole Transformer makes its own memory, from `src`
            continue
        if not owners:
            doubts.append(f"{name!r} has the shape of no input that it could belong to, so its padding counts as data.")
        elif name == "key_padding_mask":  # attention's keys and values, and its queries if they are the same
            keys = inputs.get("key", inputs[owners[0][0]])
            found |= {owner: marks for owner, marks in owners if owner == "value" or inputs[owner].equal(keys)}
        else:
            found |= owners[:1]
            rivals = [owner for owner, _ in owners[1:] if owner not in _SIDE_INPUTS and not parts["prefix"]]
            if rivals and owners[0][0] not in _MAIN_INPUTS:
                doubts.append(f"{name!r} is taken to belong to {owners[0][0]!r}, though it fits {rivals[0]!r} too.")
    return found, doubts


def _candidates(mask: re.Match[str], inputs: list[str]) -> list[str]:
    """Return the inputs that a mask may belong to, the likeliest first."""
    prefix, suffix = mask["prefix"], mask["suffix"]
    named_alike = [name for name in inputs if name.startswith(prefix) and name.endswith(suffix)]
    if prefix in ("decoder", "tgt"):
        return named_alike + [name for name in inputs if name.startswith("label")]
    if suffix or (prefix and named_alike) or prefix not in ("", "src"):
        return named_alike
    plain = [name for name in inputs if not name.startswith(_OTHER_SEQUENCES)]
    return sorted(plain, key=lambda name: name not in _MAIN_INPUTS)


def _fitted(padded: Tensor, tensor: Tensor, swap: bool) -> Tensor | None:
    layouts = [padded]
    if padded.ndim == 2:
        layouts.insert(0 if swap else 1, padded.T)
    for marks in layouts:
        if tensor.shape[: marks.ndim] == marks.shape:
            return marks[(..., *[None] * (tensor.ndim - marks.ndim))]
    channels_first = tensor.ndim == 3 and tensor.shape[::2] == padded.shape
    return padded[:, None] if channels_first else None
