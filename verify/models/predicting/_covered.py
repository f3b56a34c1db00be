"""Which layers of a model the theory covers, and why not the others."""

import math

from condensation.verify.models.predicting._positions import kernel_shape
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Kind, Layer, Value, kind_of, unchanged

_MOST_PATCH_ENTRIES = 300_000_000  # 2.4 GB


def why_uncovered(copy: WorkingCopy, layer: Layer) -> str | None:
    if not any(copy.is_trained(layer.use.weight) + copy.is_trained(layer.calls[0].linear.bias)):
        return "it is frozen"
    if layer.is_last or layer is copy.last_layer or makes_output(layer):
        return "it is the output layer"
    return _for_its_place(layer) or _for_its_weights(copy, layer) or _for_its_size(copy, layer)


def makes_output(layer: Layer) -> bool:
    """Tell whether a layer's outputs reach the model's with no activation and no other layer between."""
    flow = layer.neurons.flow
    return not (layer.neurons.is_nonlinear or layer.doubt or flow.readers or flow.roles)


def made_by(value: Value | None) -> str | None:
    """Name the call that computes a weight or a bias, unless the parameter is only moved about or cast."""
    while value is not None and (op := unchanged(value).op) is not None:
        if kind_of(op) is not Kind.MOVE:
            return op.name
        value = op.inputs[0]
    return None


def _for_its_place(layer: Layer) -> str | None:
    neurons = layer.neurons
    if layer.use.layout.groups > 1:
        return "its neurons are in groups that read different inputs, so they share no lines"
    if layer.doubt:
        return layer.doubt
    if neurons.flow.roles:
        return "it is part of attention"
    if layer.calls[0].linear.source is not None:
        return "it is one of several branches that are added up"
    if neurons.is_gated:
        return "it is gated: each of its neurons is multiplied by another, and the two turn together"
    if neurons.bypassed:
        return "its output is read through several functions, so it has no one activation"
    if len(layer.calls) > 1:
        return "it runs more than once"
    if not neurons.is_direct:
        return "a norm, a sum or a rearrangement stands before its activation"
    return "its activation has no one formula" if neurons.term is None else None


def _for_its_weights(copy: WorkingCopy, layer: Layer) -> str | None:
    maker = made_by(layer.use.weight)
    if len(set(copy.is_trained(layer.use.weight))) > 1:
        return "its weight is made of frozen and trained parameters"
    if maker == "weight_norm" and not copy.optimizer.has_flow:
        return (
            f"it has weight norm, under which {copy.optimizer.title} rescales a length and a direction, not each weight"
        )
    # Under gradient descent weight norm changes how fast a neuron turns, but not where it comes to rest.
    if maker not in (None, "weight_norm") or made_by(layer.calls[0].linear.bias):
        return "its weights are computed from other tensors, as with a mask, so the optimiser does not move them freely"
    return None


def _for_its_size(copy: WorkingCopy, layer: Layer) -> str | None:
    use = layer.use
    if not use.is_convolution:
        return None
    positions = math.prod(use.output.shape[use.output_axes[0] + 1 :])
    entries = copy.targets.n_samples * positions * math.prod(kernel_shape(use))
    if entries > _MOST_PATCH_ENTRIES:
        return f"its patches have {entries:,} entries, past the limit of {_MOST_PATCH_ENTRIES:,}. Use fewer samples"
    return None
