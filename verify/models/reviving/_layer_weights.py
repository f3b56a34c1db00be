"""Read and write a layer's weights as a row for each neuron, however the model stores them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from condensation.verify.models.pruning import CannotCut
from condensation.verify.models.tracing import Layer, Value, evaluate, owner_of, unchanged, untransposed

_SHORTEST = 1e-12  # a row under weight norm has no direction at a length of 0, and so no gradient for it
_SAME = 1e-2  # even half precision rounds by less


class LayerWeights:
    """A row holds a neuron's input weights, and then its bias if that is trained. Rows are float64 on the CPU.

    Under weight norm they are the weights that the layer applies. Under any other parametrisation they are those of the
    stored matrix, so what a change does to the layer has to be measured.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        use, stored = layer.use, owner_of(layer.use)
        if layer.role or layer.outputs is not None:
            raise CannotCut("it is part of attention")
        if not (stored.is_parameter and stored.tensor.requires_grad):
            raise CannotCut(f"{stored.name} is frozen")
        self._matrix = stored.tensor
        if len(use.layout.neuron_axes) != 1:
            raise CannotCut("its neurons are spread over several axes")
        weight, self._axis = untransposed(use.weight, use.layout.neuron_axes[0])
        if weight.shape != self._matrix.shape or weight.shape[self._axis] != use.width:
            raise CannotCut("its weight is a part of another, or a product of others")
        self._lengths = self._weight_norm(weight)
        linear = layer.linear
        self.is_as_applied = (bool(weight.owners) or self._lengths is not None) and not linear.steps
        bias = linear.bias
        owners = () if bias is None or bias.size != use.width else _reshaped_from(bias).owners
        self._bias = owners[0].tensor if owners and owners[0].tensor.requires_grad else None
        self.has_bias = self._bias is not None
        self.n_inputs = self._matrix.numel() // use.width
        self.shape = use.width, self.n_inputs + self.has_bias
        self.parameters = [one for one in (self._matrix, self._lengths, self._bias) if one is not None]
        self.is_dense = self._matrix.ndim == 2 and not use.is_convolution and use.layout.groups == 1

    def _weight_norm(self, weight: Value) -> Tensor | None:
        """Return the parameter that holds the rows' lengths, if the weight is that times the matrix's directions."""
        others = [leaf.owners[0].tensor for leaf in weight.stored if leaf.owners[0].tensor is not self._matrix]
        if len(others) != 1 or others[0].numel() != self.layer.use.width or not others[0].requires_grad:
            return None
        applied, expected = self._rows(evaluate(weight)), _column(others[0]) * self._directions()
        return others[0] if (applied - expected).norm() <= _SAME * applied.norm() else None

    def _rows(self, matrix: Tensor) -> Tensor:
        return matrix.movedim(self._axis, 0).flatten(1)

    def _directions(self) -> Tensor:
        return torch.nn.functional.normalize(self._rows(self._matrix.detach()), dim=1)

    def read(self) -> Tensor:
        rows = self._rows(self._matrix.detach())
        if self._lengths is not None:
            rows = _column(self._lengths) * self._directions()
        return torch.cat([rows] if self._bias is None else [rows, _column(self._bias)], dim=1).cpu().double()

    def write(self, rows: Tensor) -> None:
        """This goes past autograd, so a graph that the user holds stays valid."""
        matrix, weights = self._matrix.data.movedim(self._axis, 0), rows[:, : self.n_inputs]
        if self._lengths is not None:
            stored, lengths = self._rows(self._matrix.data).cpu().double(), weights.norm(dim=1, keepdim=True)
            weights = torch.where(lengths > 0, weights * stored.norm(dim=1, keepdim=True) / lengths, stored)
            self._lengths.data.copy_(lengths.clamp(min=_SHORTEST).reshape(self._lengths.shape))
        matrix.copy_(weights.reshape(matrix.shape))
        if self._bias is not None:
            self._bias.data.copy_(rows[:, -1].reshape(self._bias.shape))

    def gradient(self, of_parameters: Mapping[Tensor, Tensor]) -> Tensor:
        """Return a gradient in the rows, on the model's device, from that in the ``parameters``."""
        rows = self._rows(of_parameters[self._matrix])
        if self._lengths is not None:
            across = rows * self._rows(self._matrix.detach()).norm(dim=1, keepdim=True) / _column(self._lengths)
            rows = across + self._directions() * of_parameters[self._lengths].reshape(-1, 1)
        return rows if self._bias is None else torch.cat([rows, of_parameters[self._bias].reshape(-1, 1)], dim=1)


def _column(vector: Tensor) -> Tensor:
    return vector.detach().reshape(-1, 1)


def _reshaped_from(value: Value) -> Value:
    value = unchanged(value)
    op = value.op
    if op is not None and op.name in ("view", "reshape", "unsqueeze", "getitem") and op.inputs[0].size == value.size:
        return _reshaped_from(op.inputs[0])
    return value
