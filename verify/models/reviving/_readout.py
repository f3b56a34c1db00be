"""How the loss depends on a model's last layer, and the refit of that layer."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.rank import ReadoutFit, best_by_descent, best_squares
from condensation.core import Array, Indices, SettingError, to_numpy
from condensation.verify.models.loss import Head, ModelLoss, no_head
from condensation.verify.models.reviving._live_state import Saved
from condensation.verify.models.tracing import Site, TracedModel, stored_axis

_MOST_DIFFERENTIATED = 2000  # weights of the readout, each of which costs a backward pass
_FREE_BIAS = 1e3  # a bias's column is stretched so much that the limit on the change does not bind it
_MOST_ROUNDS = 4  # of Gauss–Newton, for a loss that is not linear in the readout
_MOST_HALVINGS = 5
_ROUNDING = 1e-9
_AS_EXPECTED = 0.01  # of the loss before a round


@dataclass(frozen=True, eq=False)
class Linearised:
    """The outputs or errors change by columns·change. The change has a row for each column."""

    columns: Array  # (N, m)
    values: Array  # (N, K), the errors of a sum of squares, or else the last layer's outputs


def rows_at(traced: TracedModel, loss: ModelLoss, name: str, site: Site) -> Tensor:
    """Return a layer's values on the data, with a row for each sample and position, in float64 on the CPU."""
    return traced.rows(loss.batches, name, site).cpu().double()


class Readout:
    """The trainable weights of the model's last layers.

    If the last layer's outputs are the model's, its inputs are the columns. Otherwise autograd gives them.
    """

    def __init__(self, traced: TracedModel, loss: ModelLoss) -> None:
        self._traced, self._loss = traced, loss
        self._layers = [layer for layer in traced.layers.values() if layer.is_last]
        if not self._layers:
            raise SettingError("No linear layer makes the model's output. `inspect_model` says what it finds.")
        self.parameters = list(dict.fromkeys(p for layer in self._layers for p in layer.parameters if p.requires_grad))
        outputs = rows_at(traced, loss, self._layers[-1].name, "preactivation")
        self._head = self._direct_head(outputs)
        self.is_direct = self._head is not None
        if not (self.is_direct or loss.is_sum_of_squares):
            raise SettingError(
                f"For {loss.loss.title}, the outputs or logits must be those of one trainable linear layer. Unfreeze "
                "it, take out any final softmax or scaling, or pass a `forward` that returns the logits."
            )
        self.output_size = self._output_size(outputs)
        if not self.is_direct and sum(p.numel() for p in self.parameters) > _MOST_DIFFERENTIATED:
            raise SettingError(
                f"The last layer has over {_MOST_DIFFERENTIATED:,} weights, the limit for a `residual` or for outputs "
                "that are changed after it. Use a narrower last hidden layer."
            )

    def _direct_head(self, outputs: Tensor) -> Head | None:
        """Return what follows the last layer, if the loss can be computed from that layer's outputs alone."""
        layer = self._layers[0]
        if self._loss.equation is not None or len(self._layers) > 1 or len(layer.calls) > 1:
            return None
        if [p.ndim for p in self.parameters] not in ([2], [2, 1]) or layer.use.is_convolution:
            return None
        if self._output_axis() is None or outputs.shape != self._loss.targets.y.shape:
            return None
        head = self._loss.head()
        return head if head is no_head or not self._loss.is_sum_of_squares else None

    def _output_axis(self) -> int | None:
        """Return the axis of the stored weight that runs over the outputs, or None if the weight is computed."""
        use = self._layers[0].use
        found = stored_axis(use.weight, use.layout.neuron_axes[0])
        return None if found is None else found[1]

    def _output_size(self, outputs: Tensor) -> float:
        """Return about how much the last layer's outputs have to vary."""
        if self._head is None:
            return max(1.0, float(outputs.var(dim=0, correction=0).sum().sqrt()))
        targets = self._loss.targets
        y = targets.y.cpu().numpy()
        at_targets, at_zero = (np.abs(targets.value_and_gradient(one, self._head)[1]).sum() for one in (y, 0 * y))
        if at_targets > _ROUNDING * at_zero:  # the best outputs are not the targets, but their logits
            return float(outputs.shape[1] ** 0.5)  # each by about 1
        spread = y.var(axis=0) if len(self.parameters) == 2 else np.mean(y**2, axis=0)
        return float(np.sqrt(spread.sum())) or 1.0

    def size_for(self, problem: Linearised) -> float:
        """Return the size of the outputs, or more if all the neurons of ``problem`` are too weak for the errors."""
        gain = self.gain(problem)
        needed = float(np.linalg.norm(problem.values)) / gain if gain else 0.0
        if self.is_direct or needed <= self.output_size:
            return self.output_size
        return float(needed * problem.columns.shape[1] ** 0.5)  # what a typical one of them would need

    def best(self, problem: Linearised, reach: float) -> ReadoutFit:
        if self._loss.is_sum_of_squares:
            return best_squares(problem.columns, problem.values, reach)
        targets, head = self._loss.targets, self._head
        assert head is not None

        def loss_at(outputs: Array, samples: Indices | None) -> tuple[float, Array]:
            return targets.value_and_gradient(outputs, head, samples)

        size = self.output_size / problem.values.shape[1] ** 0.5
        return best_by_descent(problem.columns, problem.values, loss_at, targets.n_samples, reach=reach, size=size)

    def gain(self, problem: Linearised) -> float:
        """Return how much the errors respond to the weights, without the biases: the norm of their columns."""
        if self.is_direct:
            return float(np.linalg.norm(problem.columns[:, : -1 if len(self.parameters) == 2 else None]))
        is_weight = np.repeat([p.ndim > 1 for p in self.parameters], [p.numel() for p in self.parameters])
        return float(np.linalg.norm(problem.columns[:, is_weight.astype(bool)]))

    def norm(self) -> float:
        return float(sum(float(p.detach().cpu().double().square().sum()) for p in self.parameters if p.ndim > 1) ** 0.5)

    def linearised(self) -> Linearised:
        if not self.is_direct:
            return self._by_autograd()
        wanted: list[tuple[str, Site]] = [(self._layers[0].name, "input"), (self._layers[0].name, "preactivation")]
        columns, outputs = (one.cpu().double().numpy() for one in self._traced.rows_of_each(self._loss.batches, wanted))
        if len(self.parameters) == 2:
            columns = np.column_stack([columns, np.full(len(columns), _FREE_BIAS)])
        if self._loss.error_scales is None:
            return Linearised(columns, outputs)
        scales = self._loss.error_scales.cpu().numpy()
        return Linearised(columns * scales, (outputs - self._loss.targets.y.cpu().numpy()) * scales)

    def _by_autograd(self) -> Linearised:
        """Differentiate Jᵀv by v, which gives a column of the Jacobian J in each backward pass."""
        with self._loss.quietly():
            errors = self._loss.errors()
            if not errors.requires_grad and self.parameters:
                raise SettingError(
                    "The residual does not depend on the model's weights. Compute it from the model that it is given, "
                    "without `detach` or `no_grad`."
                )
            columns = errors.new_zeros(sum(p.numel() for p in self.parameters), len(errors), device="cpu")
            v, place = torch.zeros_like(errors, requires_grad=True), 0
            for parameter in self.parameters:
                (pulled,) = torch.autograd.grad(errors, parameter, v, create_graph=True, allow_unused=True)
                for k, entry in enumerate(pulled.flatten() if pulled is not None and pulled.requires_grad else ()):
                    columns[place + k] = torch.autograd.grad(entry, v, retain_graph=True, materialize_grads=True)[0]
                    columns[place + k] *= _FREE_BIAS if parameter.ndim == 1 else 1.0
                place += parameter.numel()
        return Linearised(columns.numpy().T, to_numpy("the residual", errors)[:, None])

    def add(self, change: Array) -> None:
        """Add a change of the shape that ``linearised`` has for it."""
        if self.is_direct:
            inputs = change[: self.parameters[0].numel() // change.shape[1]]
            parts = [inputs.T if self._output_axis() == 0 else inputs, change[len(inputs) :]]
        else:
            parts = np.split(change, np.cumsum([p.numel() for p in self.parameters]))
        for parameter, part in zip(self.parameters, parts, strict=False):
            stretch = _FREE_BIAS if parameter.ndim == 1 else 1.0
            parameter.data += torch.from_numpy(stretch * part).reshape(parameter.shape).to(parameter)

    def refit(self, times: float, *, has_new_neurons: bool = False) -> ReadoutFit:
        """Change the weights by at most so many times the size of the outputs, and never for the worse.

        The result has the loss that was really reached.
        """
        loss, size = self._loss(), self.output_size
        fit = ReadoutFit(np.zeros(0), loss, loss)
        for _ in range(_MOST_ROUNDS if np.isfinite(loss) else 0):
            problem = self.linearised()
            if not np.isfinite(problem.columns).all():
                break
            if has_new_neurons:
                size = max(size, self.size_for(problem))
            planned = self.best(problem, times * size)
            before, loss = loss, self._descend(planned.change, loss)
            fit = ReadoutFit(planned.change, loss, loss * planned.fair_loss / planned.loss if planned.loss else loss)
            if abs(loss - planned.loss) <= _AS_EXPECTED * before or loss >= (1 - _AS_EXPECTED) * before:
                break
        return fit

    def _descend(self, change: Array, before: float) -> float:
        start = Saved(self.parameters)
        for halvings in range(_MOST_HALVINGS):
            self.add(change / 2**halvings)
            if (loss := self._loss()) < before:
                return loss
            start.restore()
        return before
