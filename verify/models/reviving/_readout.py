"""How the loss depends on a model's last layer, and the refit of that layer."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.rank import ReadoutFit, best_cross_entropy, best_squares
from condensation.core import Array, SettingError, to_numpy
from condensation.verify.models.loss import UserLoss
from condensation.verify.models.reviving._live_state import Saved
from condensation.verify.models.tracing import Site, TracedModel, Value, stored_axis, unchanged

_MOST_DIFFERENTIATED = 2000  # weights of the readout, each of which costs a backward pass
_FREE_BIAS = 1e3  # a bias's column is stretched so much that the limit on the change does not bind it
_MOST_ROUNDS = 4  # of Gauss–Newton, for a loss that is not linear in the readout
_MOST_HALVINGS = 5
_AS_EXPECTED = 0.01  # of the loss before a round


@dataclass(frozen=True, eq=False)
class Linearised:
    """The outputs or errors change by columns·change. The change has a row for each column."""

    columns: Array  # (N, m)
    values: Array  # (N, K), the errors, or the logits of a classifier
    probabilities: Array | None = None  # (N, K), the targets of a classifier

    def best(self, reach: float) -> ReadoutFit:
        if self.probabilities is None:
            return best_squares(self.columns, self.values, reach)
        return best_cross_entropy(self.columns, self.values, self.probabilities, reach)


def rows_at(traced: TracedModel, loss: UserLoss, name: str, site: Site) -> Tensor:
    """Return a layer's values on the data, with a row for each sample and position, in float64 on the CPU."""
    parts: list[Tensor] = []
    for batch in loss.batches:
        traced.run(batch, [(name, site)], lambda seen: parts.append(seen.rows().cpu().to(torch.float64, copy=True)))
    return torch.cat(parts)


class Readout:
    """The trainable weights of the model's last layers.

    If the last layer's outputs are the model's, its inputs are the columns. Otherwise autograd gives them.
    """

    def __init__(self, traced: TracedModel, loss: UserLoss) -> None:
        self._traced, self._loss = traced, loss
        self._layers = [layer for layer in traced.layers.values() if layer.is_last]
        if not self._layers:
            raise SettingError("No linear layer makes the model's output. `inspect_model` says what it finds.")
        self.parameters = list(dict.fromkeys(p for layer in self._layers for p in layer.parameters if p.requires_grad))
        outputs = rows_at(traced, loss, self._layers[-1].name, "preactivation")
        self.is_direct = loss.residual is None and self._gives_the_outputs(outputs)
        self.output_size = self._output_size(outputs)
        if not self.is_direct and loss.classifies:
            raise SettingError(
                "For cross-entropy, the logits must be the outputs of one trainable linear layer. Unfreeze it, "
                "take out any final softmax or scaling, or pass a `forward` that returns the logits."
            )
        if not self.is_direct and sum(p.numel() for p in self.parameters) > _MOST_DIFFERENTIATED:
            raise SettingError(
                f"The last layer has over {_MOST_DIFFERENTIATED:,} weights, the limit for a `residual` or for outputs "
                "that are changed after it. Use a narrower last hidden layer."
            )

    def _gives_the_outputs(self, outputs: Tensor) -> bool:
        layer = self._layers[0]
        if len(self._layers) > 1 or len(layer.calls) > 1 or layer.use.is_convolution:
            return False
        if [p.ndim for p in self.parameters] not in ([2], [2, 1]) or self._output_axis() is None:
            return False
        with self._loss.quietly(grad=False):
            found = self._loss.outputs_and_targets()[0].detach().cpu()
        if found.shape != outputs.shape:
            return False
        if self._loss.classifies:  # a final log-softmax changes nothing
            return torch.allclose(found.log_softmax(dim=1), outputs.log_softmax(dim=1), rtol=1e-4, atol=1e-5)
        return torch.equal(found, outputs) and bool(outputs.any() or layer.use.output in self._graph_outputs())

    def _graph_outputs(self) -> list[Value]:
        return [unchanged(value) for value in self._traced.traces[self._layers[0].name].graph.outputs]

    def _output_axis(self) -> int | None:
        """Return the axis of the stored weight that runs over the outputs, or None if the weight is computed."""
        use = self._layers[0].use
        found = stored_axis(use.weight, use.layout.neuron_axes[0])
        return None if found is None else found[1]

    def _output_size(self, outputs: Tensor) -> float:
        """Return about how much the last layer's outputs have to vary."""
        if self._loss.classifies:
            return float(outputs.shape[1] ** 0.5)  # each logit by about 1
        if not self.is_direct:
            return max(1.0, float(outputs.var(dim=0, correction=0).sum().sqrt()))
        with self._loss.quietly(grad=False):
            targets = self._loss.outputs_and_targets()[1]
        spread = targets.var(dim=0, correction=0) if len(self.parameters) == 2 else targets.square().mean(dim=0)
        return float(spread.sum().sqrt()) or 1.0

    def allow_for_units(self, problem: Linearised) -> None:
        """Raise the size of the outputs if all the new neurons of ``problem`` together are too weak for the errors."""
        gain = self.gain(problem)
        needed = float(np.linalg.norm(problem.values)) / gain if gain else 0.0
        if not self.is_direct and needed > self.output_size:
            self.output_size = needed * problem.columns.shape[1] ** 0.5  # what a typical one of them would need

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
        columns = rows_at(self._traced, self._loss, self._layers[0].name, "input").numpy()
        if len(self.parameters) == 2:
            columns = np.column_stack([columns, np.full(len(columns), _FREE_BIAS)])
        with self._loss.quietly(grad=False):
            outputs, targets = (to_numpy("the outputs", part) for part in self._loss.outputs_and_targets())
        if self._loss.classifies:
            return Linearised(columns, outputs, targets)
        return Linearised(columns / np.sqrt(outputs.size), (outputs - targets) / np.sqrt(outputs.size))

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
        loss = self._loss()
        fit = ReadoutFit(np.zeros(0), loss, loss)
        for _ in range(_MOST_ROUNDS if np.isfinite(loss) else 0):
            problem = self.linearised()
            if not np.isfinite(problem.columns).all():
                break
            if has_new_neurons:
                self.allow_for_units(problem)
            planned = problem.best(times * self.output_size)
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
