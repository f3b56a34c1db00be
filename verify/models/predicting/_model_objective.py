"""A working copy as the engine sees it: one vector of weights, with derivatives from autograd."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from condensation.analysis.geometry import length
from condensation.analysis.run import ConstantFit
from condensation.core import Array, DataError, Indices, SettingError, TheoryError, one_blas_thread
from condensation.verify.models.loss import graph_nodes
from condensation.verify.models.predicting._working_copy import WorkingCopy

SMALL_GAIN = 0.3  # a matrix that shrinks a random input to this part is small. Torch's default start gives 0.58
_SAME = 1e-9  # of a gradient: two that differ by more were not computed on the same points
_NUDGE = 1e-6  # of the weights, for a difference of gradients
# Functions with a jump in their slope, by the names of their nodes in autograd's graph
_KINKED = ("Relu", "Prelu", "Abs", "Max", "Amax", "Min", "Amin", "Clamp", "Hard", "Threshold", "Softshrink", "Where")


class ModelObjective:
    """An ``Objective``. It is used within ``running``, and leaves the copy at whatever weights it was last given."""

    def __init__(self, copy: WorkingCopy) -> None:
        self.copy = copy
        self._flat = torch.cat([parameter.detach().flatten() for parameter in copy.trained])
        ends = np.cumsum([0, *(parameter.numel() for parameter in copy.trained)])
        places = itertools.starmap(slice, itertools.pairwise(ends))
        self._places: dict[Tensor, slice] = dict(zip(copy.trained, places, strict=True))
        self._share_storage()
        self._loaded = self.initial = self._flat.cpu().numpy().copy()
        self.size = len(self.initial)
        self.n_passes = 0
        self.wakes_together = True  # what is true of some layers only shortens the search for a later drop
        self.small = self._small_weights()
        with self.running():
            self.is_smooth = not _has_kink(self._checked_loss())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share_storage()  # pickling parts the parameters from the vector

    def _share_storage(self) -> None:
        for parameter, place in self._places.items():
            parameter.data = self._flat[place].view(parameter.shape)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Only the plain form of attention has second derivatives.
        with self.copy.quietly(), sdpa_kernel(SDPBackend.MATH), one_blas_thread, np.errstate(all="ignore"):
            yield

    @property
    def matrices(self) -> Sequence[Indices]:
        """A kernel is a row for each neuron, and a vector one column. Only Muon reads them."""
        if not self.copy.optimizer.takes_matrices:
            return ()
        return list(self._as_matrices(np.arange(self.size)))

    def load(self, weights: Array) -> None:
        if weights is not self._loaded:
            self._flat.copy_(torch.from_numpy(weights))
            self._loaded = weights

    def loss(self, weights: Array) -> float:
        self.load(weights)
        return self.copy.tensor().item()

    def loss_and_gradient(self, weights: Array, samples: Indices | None = None) -> tuple[float, Array]:
        self.load(weights)
        loss = self.copy.tensor() if samples is None else self.copy.targets.loss_at(self.copy.output(), samples)
        return loss.item(), self.pulled_back(loss).detach().cpu().numpy()

    def expansion(self, weights: Array) -> "_Expansion":
        return _Expansion(self, weights)

    def pulled_back(self, value: Tensor, change: Tensor | None = None, *, again: bool = False) -> Tensor:
        """Return the gradient of a number, or of a vector's product with ``change``."""
        self.n_passes += 1
        parts = torch.autograd.grad(
            value, self.copy.trained, change, retain_graph=True, create_graph=again, materialize_grads=True
        )
        return torch.cat([part.flatten() for part in parts])

    def sizes(self, weights: Array) -> Array:
        """A weight grows with its row and with its column, so the smaller of those counts."""
        sizes = np.empty_like(weights)
        for matrix, own in zip(self._as_matrices(weights), self._as_matrices(sizes), strict=True):
            n_rows, n_columns = matrix.shape
            of_rows, of_columns = length(matrix) / math.sqrt(n_columns), length(matrix.T) / math.sqrt(n_rows)
            np.minimum(of_rows[:, None] if n_columns > 1 else np.inf, of_columns if n_rows > 1 else of_rows, out=own)
        return sizes

    def largest_input_weight(self, weights: Array) -> float:
        """Those of the first small matrix, which is the last to feel the fit of a constant."""
        first = next((one for one in self.small if one.ndim > 1), self.copy.trained[0])
        return float(np.abs(weights[self._places[first]]).max())

    def part(self, weights: Array, parameter: Tensor) -> Array:
        return weights[self._places[parameter]]

    @property
    def start_size(self) -> float | None:
        """The typical size of the small weights at the start, if there are any."""
        sizes = [_typical(self.part(self.initial, one)) for one in self.small if one.ndim > 1]
        return float(np.exp(np.mean(np.log(sizes)))) if sizes else None

    def scaled_start(self, factor: float) -> Array:
        weights = self.initial.copy()
        for parameter in self.small:
            weights[self._places[parameter]] *= factor
        return weights

    def loss_after_constant(self) -> float:
        """Return the first loss, once the last layer has fitted whatever constant it can."""
        copy, last = self.copy, self.copy.last_layer
        bias = last.calls[0].linear.bias
        held = bias if copy.has_output_bias else last.use.weight if copy.has_constant else None
        parameter = held.stored[0].owners[0].tensor if held is not None else None
        if parameter not in self._places or len(parameter) != last.use.width:
            return self.loss(self.initial)
        place, n_outputs = self._places[parameter], len(parameter)

        def shifted(constant: Array) -> tuple[float, Array]:
            weights = self.initial.copy()
            weights[place] += np.repeat(constant, parameter[0].numel())
            loss, gradient = self.loss_and_gradient(weights)
            return loss, -gradient[place].reshape(n_outputs, -1).sum(axis=1)[None]

        return min(self.loss(self.initial), ConstantFit(shifted, np.ones(n_outputs)).loss)

    def _as_matrices(self, vector: Any) -> Iterator[Any]:
        return (vector[place].reshape(len(one) if one.ndim else 1, -1) for one, place in self._places.items())

    def _small_weights(self) -> list[Tensor]:
        """Return the trained matrices that start small but not at 0, and the vectors that stand beside them."""
        small: dict[Tensor, None] = {}
        for module in self.copy.model.modules():
            own = [one for one in module.parameters(recurse=False) if one in self._places]
            matrices = [one for one in own if one.ndim > 1 and 0 < gain(self._rows(one)) < SMALL_GAIN]
            small |= dict.fromkeys(matrices + [one for one in own if matrices and one.ndim == 1])
        return list(small)

    def _rows(self, parameter: Tensor) -> Array:
        return self.part(self.initial, parameter).reshape(len(parameter), -1)

    def _checked_loss(self) -> Tensor:
        loss = self.copy.tensor()
        gradient = self.pulled_back(loss) if loss.requires_grad else None
        parts = [] if gradient is None else torch.autograd.grad(loss, self.copy.trained, allow_unused=True)
        if gradient is None or all(part is None for part in parts):
            raise SettingError("The loss does not depend on the trained weights. Take off any `no_grad` or `detach`.")
        if not loss.isfinite():
            raise DataError("The loss is not finite at the start. Check the weights and the scale of the data.")
        loss = self.copy.tensor()
        if (self.pulled_back(loss) - gradient).norm() > _SAME * gradient.norm():
            raise TheoryError(
                "The loss changes from call to call, as with minibatches, dropout or points that are drawn anew. "
                "Such noise is not followed. Draw the points once, outside the function, and use them all."
            )
        return loss


class _Expansion:
    """An ``Expansion``. It keeps the graph of the gradient, so that a product costs one backward pass."""

    def __init__(self, objective: ModelObjective, weights: Array) -> None:
        self._objective = objective
        self.weights = weights
        objective.load(weights)
        loss = objective.copy.tensor()
        self._gradient = objective.pulled_back(loss, again=True)
        self.loss, self.gradient = loss.item(), self._gradient.detach().cpu().numpy()

    def times(self, change: Array) -> Array:
        objective = self._objective
        objective.load(self.weights)  # the graph reads the parameters in place
        try:
            return objective.pulled_back(self._gradient, self._gradient.new_tensor(change)).cpu().numpy()
        except RuntimeError:  # some function of the model has no second derivative in torch
            nudge = _NUDGE * float(length(self.weights) / (length(change) or 1))
            ahead, behind = (objective.loss_and_gradient(self.weights + way * change)[1] for way in (nudge, -nudge))
            return (ahead - behind) / (2 * nudge)


def gain(rows: Array) -> float:
    """Return the factor by which a matrix changes the entries of a random input, which is a typical row's length."""
    return float(length(rows.ravel())) / math.sqrt(len(rows))


def _typical(weights: Array) -> float:
    return float(length(weights)) / math.sqrt(len(weights))


def _has_kink(loss: Tensor) -> bool:
    return any(kind in node.name() for node in graph_nodes(loss) for kind in _KINKED)
