"""Which layers of a model the leading-order theory may cover. The lines of all others are found by following."""

import math

from condensation.verify.models.predicting._hidden_layers import is_trained
from condensation.verify.models.predicting._positions import kernel_shape
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Kind, Layer, Value, kind_of, unchanged

_MOST_PATCH_ENTRIES = 300_000_000  # 2.4 GB


def is_covered(copy: WorkingCopy, layer: Layer) -> bool:
    """Its inputs must stay as they are, and so must the signal that drives it, up to a factor for each neuron."""
    if not copy.has_targets or copy.batches[0].differentiates or not _is_plain(layer):
        return False
    below = (other for other in copy.traced.layers.values() if layer.use.input.is_downstream_of(other.use.output))
    if any(is_trained(copy, other) for other in below):
        return False
    has_fixed_signal = layer.multiplicity == 1 or layer.neurons.flow.readers == [copy.last_layer.use]
    return has_fixed_signal and _moves_freely(copy, layer) and _patch_entries(copy, layer) <= _MOST_PATCH_ENTRIES


def made_by(value: Value | None) -> str | None:
    """Name the call that computes a weight or a bias, unless the parameter is only moved about or cast."""
    while value is not None and (op := unchanged(value).op) is not None:
        if kind_of(op) is not Kind.MOVE:
            return op.name
        value = op.inputs[0]
    return None


def _is_plain(layer: Layer) -> bool:
    """Tell whether each neuron is one formula of its own weights times inputs that all neurons share."""
    neurons = layer.neurons
    is_shared = layer.use.layout.groups == 1 and len(layer.calls) == 1 and layer.linear.is_plain
    is_mixed = layer.doubt or neurons.flow.roles or neurons.is_gated or neurons.bypassed or not neurons.is_direct
    return is_shared and not is_mixed and neurons.term is not None and not (neurons.is_guarded or layer.weights_doubt)


def _moves_freely(copy: WorkingCopy, layer: Layer) -> bool:
    """Under gradient descent, weight norm changes how fast a neuron turns, but not where it comes to rest."""
    makers = (None, "weight_norm") if copy.optimizer.has_flow else (None,)
    is_partly_frozen = len(set(copy.is_trained(layer.use.weight))) > 1
    return made_by(layer.use.weight) in makers and not made_by(layer.linear.bias) and not is_partly_frozen


def _patch_entries(copy: WorkingCopy, layer: Layer) -> int:
    use = layer.use
    if not use.is_convolution:
        return 0
    positions = math.prod(use.output.shape[use.output_axes[0] + 1 :])
    return copy.targets.n_samples * positions * math.prod(kernel_shape(use))
