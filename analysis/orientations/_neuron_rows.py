"""Turn a layer's weights into a row for each neuron. Layers are told by their attributes, so torch is not imported."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.core import Array, DataError, SettingError, as_floats, check_choice, check_count

ATTENTION_PARTS = ("query", "key", "value")
_AFFINE = 1e-9  # the most by which an affine layer in float64 differs from its matrix, as a part of its output


@dataclass(frozen=True)
class WeightLayout:
    """How a weight holds its neurons. The default is that of ``nn.Linear`` and of plain convolutions."""

    neuron_axes: tuple[int, ...] = (0,)
    groups: int = 1  # each reads its own inputs
    groups_follow_inputs: bool = False  # the first axis of the inputs counts the groups, as in a transposed convolution

    def rows(self, weight: Array, bias: Array | None) -> Array:
        """Return each neuron's weights for all of the layer's inputs, and then its bias."""
        count = math.prod(weight.shape[axis] for axis in self.neuron_axes)
        other_axes = [axis for axis in range(weight.ndim) if axis not in self.neuron_axes]
        rows = weight.transpose(*self.neuron_axes, *other_axes).reshape(count, -1)
        if self.groups > 1:
            from scipy.linalg import block_diag

            rows = block_diag(*np.split(rows, self.groups, axis=int(self.groups_follow_inputs)))
        if bias is None:
            return rows
        if bias.size not in (1, len(rows)):
            raise DataError(f"The layer has {len(rows)} neurons, but {bias.size} biases. Pass a row for each neuron.")
        with_bias = np.empty((len(rows), rows.shape[1] + 1))
        with_bias[:, :-1] = rows
        with_bias[:, -1] = bias.ravel()
        return with_bias


def neuron_rows(name: str, source: Any, part: str | None = None, head: int | None = None) -> Array:
    """Return the rows of an array or a layer. ``part`` and ``head`` choose among those of an attention layer."""
    if hasattr(source, "in_proj_weight"):
        return _attention_rows(name, source, part, head)
    if part is not None or head is not None:
        raise SettingError(
            "`part` and `head` are for `nn.MultiheadAttention`. For other attention use `inspect_model`."
        )
    if not hasattr(source, "named_parameters"):
        weight = as_floats(name, getattr(source, "weight", source))
        return _checked_rows(name, weight, getattr(source, "bias", None), WeightLayout())
    if getattr(source, "has_uninitialized_params", bool)():
        raise DataError("This lazy layer has no weights yet. Run it once first.")
    matrices = [p for key, p in source.named_parameters() if p.ndim > 1 and not _is_form_of_weight(key)]
    if not hasattr(source, "weight") and len(matrices) == 1 and not any(source.children()):
        weight = matrices[0]
        bias = next((p for p in source.parameters() if p.ndim == 1), None)
    elif hasattr(source, "weight") and matrices:
        return _rows_by_trial(name, source)
    elif hasattr(source, "weight"):
        weight = source.weight
        bias = getattr(source, "bias", None)
    else:
        raise DataError(f"{type(source).__name__} is no single layer. Pass one of its layers, or use `inspect_model`.")
    return _checked_rows(name, as_floats(name, weight), bias, _layout_of(source, weight, bias))


def _is_form_of_weight(key: str) -> bool:
    return key.startswith(("weight", "parametrizations."))


def _layout_of(layer: Any, weight: Any, bias: Any) -> WeightLayout:
    transposed = getattr(layer, "transposed", False) is True
    is_gpt2s = type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")
    bias_fits_columns = bias is not None and weight.ndim == 2 and len(weight) != len(bias) == weight.shape[1]
    axis = int(transposed or is_gpt2s or bias_fits_columns)
    return WeightLayout((axis,), getattr(layer, "groups", 1), groups_follow_inputs=transposed)


def _checked_rows(name: str, weight: Array, bias: Any, layout: WeightLayout) -> Array:
    if weight.ndim < 2 or weight.size == 0:
        raise DataError(f"Give {name} as a layer, or with a row for each neuron, not with shape {weight.shape}.")
    return layout.rows(weight, None if bias is None else as_floats(name, bias))


def _attention_rows(name: str, layer: Any, part: str | None, head: int | None) -> Array:
    if part is not None:
        check_choice("part", part, ATTENTION_PARTS)
    check_count("head", head, least=0, most=layer.num_heads - 1, optional=True)
    if layer.in_proj_weight is None:
        weights = [layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight]
    else:
        weights = layer.in_proj_weight.chunk(3)
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    chosen = []
    for own, weight, bias in zip(ATTENTION_PARTS, weights, biases, strict=True):
        if part in (None, own):
            rows = _checked_rows(name, as_floats(name, weight), bias, WeightLayout())
            chosen.append(rows if head is None else np.split(rows, layer.num_heads)[head])
    if len({rows.shape[1] for rows in chosen}) > 1:
        raise SettingError("This layer's queries, keys and values read inputs of different sizes. Choose one `part`.")
    return np.vstack(chosen)


def _rows_by_trial(name: str, layer: Any) -> Array:
    """Find the one matrix of a layer with several, such as LoRA's, from what it does to unit vectors."""
    layer = copy.deepcopy(layer).cpu().double().eval()
    size = getattr(layer, "in_features", layer.weight.shape[-1])
    trial = np.random.default_rng(0).standard_normal(size)
    remedy = f"{type(layer).__name__} has several weights, and is no one linear map. Use `inspect_model`."
    try:
        outputs = as_floats(name, layer(layer.weight.new_tensor(np.vstack([np.eye(size), np.zeros(size), trial]))))
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(remedy) from error
    bias = outputs[-2]
    weight = (outputs[:-2] - bias).T
    if outputs.ndim != 2 or np.abs(weight @ trial + bias - outputs[-1]).max() > _AFFINE * np.abs(outputs).max():
        raise DataError(remedy)
    return np.column_stack([weight, bias]) if bias.any() else weight
