"""Find a model's prediction among the tensors that it returns, and the layer that makes it."""

import math
from dataclasses import dataclass

from condensation.core import DataError
from condensation.verify.models.tracing import Layer, TracedModel, Value, varying_axes


@dataclass(frozen=True, eq=False)
class ModelOutput:
    index: int  # among the returned tensors
    layer: Layer
    has_classes_first: bool  # on axis 1, before the positions, as torch's cross-entropy takes them
    doubt: str | None


def find_output(traced: TracedModel, target_shape: tuple[int, ...], *, classifies: bool) -> ModelOutput:
    outputs = traced.returned
    if not outputs:
        raise DataError("The model returns no tensor. Pass `forward` to pick its output.")
    final = traced.predictions()
    fitting = [value for value in final if _fits(value.shape, target_shape)]
    # Of logits and their softmax, the logits come first.
    chosen = min(fitting, key=lambda value: value.op.position if value.op else 0) if fitting else final[0]
    index = outputs.index(chosen)
    doubt = None
    if len(set(fitting)) > 1:
        doubt = f"Several of the model's outputs fit the targets. Number {index + 1} is taken; `forward` picks another."
    below = [layer for layer in traced.layers.values() if chosen.is_downstream_of(layer.use.output)]
    below = below or list(traced.layers.values())
    layer = next((layer for layer in below if layer.is_last), below[-1])
    return ModelOutput(index, layer, classifies and _has_classes_first(chosen, layer, target_shape), doubt)


def _fits(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    """Tell whether each sample has a target for each number, or a label for each row of classes."""
    return math.prod(target_shape[1:]) in (math.prod(shape[1:]), math.prod(shape[1:-1]), math.prod(shape[2:]))


def _has_classes_first(output: Value, layer: Layer, target_shape: tuple[int, ...]) -> bool:
    if output.ndim < 3:
        return False
    carried = layer.neurons.flow.carried.get(output)
    if carried is not None and len(axes := varying_axes(carried.labels)) == 1:
        return axes[0] == 1 - output.ndim
    return target_shape[1:] == output.shape[2:] != output.shape[1:-1]
