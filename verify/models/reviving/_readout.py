"""The last layer of each of a model's branches, and its refit."""

import contextlib
import math

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.rank import best_squares
from condensation.core import Array, Mask
from condensation.verify.models.loss import no_head
from condensation.verify.models.pruning import CannotCut
from condensation.verify.models.reviving._layer_weights import LayerWeights
from condensation.verify.models.reviving._run_loss import RunLoss
from condensation.verify.models.tracing import Kind, Layer, Site, TracedModel, kind_of

_MOST_DIFFERENTIATED = 200  # weights, each of which costs a backward pass. More are fitted by descent
_FREE_BIAS = 1e3  # a bias's column is stretched so much that the limit on the change does not bind it
_MOST_ROUNDS = 4  # of Gauss–Newton, for a loss that is not linear in the readout
_MOST_HALVINGS = 5
DESCENT_STEPS = 30  # of SciPy's L-BFGS, on a problem that has been scaled for it
_FLATNESS = 100.0  # a fitted softmax curves about this much less than a squared loss
_AS_EXPECTED = 0.01  # of the loss before a round
_LINEAR = 1e-3  # of the gain that was planned: errors that miss it by less are linear in the readout
_ROUNDING = 1e-9


def last_layers(traced: TracedModel) -> list[Layer]:
    """Return the layers that no other reads. Neurons that multiply one's outputs, as in a DeepONet, are hidden."""
    ends = []
    for name, layer in traced.layers.items():
        output = layer.calls[-1].linear.output
        is_read = any(use.input.is_downstream_of(output) for use in traced.traces[name].names)
        if layer.use.output.live and not is_read:
            ends.append(layer)
    return [layer for layer in ends if not _is_basis(layer)] or ends


def _is_basis(layer: Layer) -> bool:
    carried = layer.neurons.flow.carried
    products = (op for value in carried for op in value.users if op.name == "mul" or kind_of(op) is Kind.PRODUCT)
    is_multiplied = any(one.layers and one not in carried for op in products for one in op.inputs)
    return layer.neurons.is_nonlinear and is_multiplied


class Readout:
    """A sum of squares is solved for, where its columns are cheap. Any other loss is descended on."""

    def __init__(self, run: RunLoss) -> None:
        self._run, self._loss = run, run.of_model
        self.layers = last_layers(self._loss.traced)
        self.weights: list[LayerWeights] = []
        for layer in self.layers:
            with contextlib.suppress(CannotCut):
                self.weights.append(LayerWeights(layer))
        self._parameters = [parameter for one in self.weights for parameter in one.parameters]
        self._sizes = [math.prod(one.shape) for one in self.weights]
        self.ends_plainly = self._loss.has_targets and len(self.layers) == 1 and self._loss.head() is no_head
        self._is_squares = self._loss.objective is None and self._loss.is_sum_of_squares
        self._is_direct = self._is_squares and self._inputs_are_the_columns()
        self._can_be_solved = self._is_direct or (self._is_squares and 0 < sum(self._sizes) <= _MOST_DIFFERENTIATED)
        self._outputs = [self._rows(one, "preactivation") for one in self.weights]
        self.output_size = self._output_size()
        self.was_linear = False  # in the last refit, which was then exact
        self.optimism = 1.0  # the factor by which that has lowered the loss by fitting its own points

    def _rows(self, weights: LayerWeights, site: Site) -> Tensor:
        return self._loss.traced.rows(self._loss.batches, weights.layer.name, site).cpu().double()

    def _inputs_are_the_columns(self) -> bool:
        if not (self.ends_plainly and self.weights) or self._run.depends_on_mode:
            return False
        own = self.weights[0]
        return own.is_dense and own.is_as_applied and own.shape[0] == self._loss.targets.y.shape[1]

    def _output_size(self) -> float:
        """Return about how much the last layers' outputs have to vary."""
        variance = sum(float(one.var(dim=0, correction=0).sum()) for one in self._outputs)
        if not self._loss.has_targets:
            return max(1.0, math.sqrt(variance))
        targets = self._loss.targets
        y = targets.y.cpu().numpy()
        if not self._is_squares:
            at_targets, at_zero = (np.abs(targets.value_and_gradient(one, no_head)[1]).sum() for one in (y, 0 * y))
            if at_targets > _ROUNDING * at_zero or not self.ends_plainly:  # the best outputs are the targets' logits
                return math.sqrt(y.shape[1])  # each by about 1
        has_bias = all(one.has_bias for one in self.weights)
        spread = float(np.sqrt(np.sum(y.var(axis=0) if has_bias else np.mean(y**2, axis=0))))
        return (spread or 1.0) if self.ends_plainly else max(1.0, spread, math.sqrt(variance))

    def norm(self) -> float:
        return math.sqrt(sum(float(one.read()[:, : one.n_inputs].square().sum()) for one in self.weights))

    def _read(self) -> Array:
        return np.concatenate([one.read().numpy().ravel() for one in self.weights])

    def _write(self, flat: Array) -> None:
        for one, part in zip(self.weights, torch.split(torch.from_numpy(flat), self._sizes), strict=True):
            one.write(part.reshape(one.shape))

    @property
    def _is_bias(self) -> Mask:
        columns = (np.arange(one.shape[1]) == one.n_inputs for one in self.weights)
        return np.concatenate([np.tile(own, one.shape[0]) for own, one in zip(columns, self.weights, strict=True)])

    def make_constant(self, level: float | Tensor | None = None) -> None:
        """Let the last layers give one value everywhere: the mean of what they gave at first, or else ``level``."""
        for one, outputs in zip(self.weights, self._outputs, strict=True):
            rows = torch.zeros(one.shape, dtype=torch.float64, device="cpu")
            if one.has_bias:
                rows[:, -1] = outputs.mean(dim=0) if level is None else level
            one.write(rows)

    def refit(self, times: float, *, may_restart: bool = False) -> None:
        """Change the weights by at most so many times the size of the outputs, and never for the worse."""
        self.was_linear, self.optimism = False, 1.0
        if not self.weights:
            return
        loss = self._best_start() if may_restart else self._run.to_fit()
        if not math.isfinite(loss):
            return
        if self._can_be_solved:
            self._solve(times, loss, may_grow=may_restart)
        else:
            self._descend(times, loss)

    def _best_start(self) -> float:
        """Outputs of the wrong size are better cleared than corrected. A final ReLU has no slope at 0, but at 1."""
        starts = [(self._run.to_fit(), self._read())]
        for level in (0.0,) if self.ends_plainly or not self._loss.has_targets else (0.0, 1.0):
            self.make_constant(level)
            starts.append((self._run.to_fit(), self._read()))
        loss, weights = min(starts, key=lambda start: np.nan_to_num(start[0], nan=math.inf))
        self._write(weights)
        return loss

    def _solve(self, times: float, loss: float, *, may_grow: bool) -> None:
        """Take rounds of Gauss–Newton. If the errors are linear in the readout, the first is exact."""
        size = self.output_size
        for count in range(_MOST_ROUNDS):
            columns, errors, is_bias = self._direct_columns() if self._is_direct else self._columns_by_autograd()
            if not (np.isfinite(columns).all() and errors.any()):
                self.was_linear = not count and not errors.any()
                return
            gain = float(np.linalg.norm(columns[:, ~is_bias]))
            if may_grow and not self._is_direct and 0 < gain * size < np.linalg.norm(errors):
                # All neurons together are too weak for the errors, so the outputs need more than their present size.
                size = float(np.linalg.norm(errors) / gain * math.sqrt(len(is_bias)))
            stretch = np.where(is_bias, _FREE_BIAS, 1.0)
            planned = best_squares(columns * stretch, errors, times * size)
            part = planned.loss / float(np.sum(errors**2))
            before, loss = loss, self._step((planned.change.T * stretch).ravel(), loss)
            self.optimism = planned.fair_loss / planned.loss if planned.loss else 1.0
            miss = abs(loss / before - part)
            self.was_linear = self._is_direct or (not count and miss <= _LINEAR * (1 - part) + _ROUNDING)
            if miss <= _AS_EXPECTED or loss >= (1 - _AS_EXPECTED) * before:
                return

    def _step(self, change: Array, before: float) -> float:
        start = self._read()
        for halvings in range(_MOST_HALVINGS):
            self._write(start + change / 2**halvings)
            if (loss := self._run.to_fit()) < before:
                return loss
        self._write(start)
        return before

    def _fitted_rows(self, rows: Tensor) -> Tensor:
        return rows if self._run.fitted is None else self._loss.targets.rows_of(rows, self._run.fitted)

    def _inputs(self, weights: LayerWeights) -> Tensor:
        inputs = self._rows(weights, "input")
        return torch.cat([inputs, inputs.new_ones(len(inputs), int(weights.has_bias))], dim=1)

    def _direct_columns(self) -> tuple[Array, Array, Mask]:
        """Return the columns that all outputs share, their errors, and which column is the bias's."""
        assert self._loss.error_scales is not None
        columns = self._inputs(self.weights[0]) * self._loss.error_scales.cpu()
        errors = self._loss.errors().detach().cpu().reshape(len(columns), -1)
        return self._fitted_rows(columns).numpy(), self._fitted_rows(errors).numpy(), self._is_bias[: columns.shape[1]]

    def _columns_by_autograd(self) -> tuple[Array, Array, Mask]:
        """Differentiate Jᵀv by v, which gives a column of the Jacobian J in each backward pass."""
        with self._run.same_draws():
            errors = self._fitted_rows(self._loss.errors())
        columns = errors.new_zeros(sum(self._sizes), len(errors), device="cpu")
        if errors.requires_grad:
            v = torch.zeros_like(errors, requires_grad=True)
            pulled = self._gradient(errors, v)
            for k, unit in enumerate(torch.eye(len(pulled)).to(pulled) if pulled.requires_grad else ()):
                columns[k] = torch.autograd.grad(pulled, v, unit, retain_graph=True, materialize_grads=True)[0]
        return columns.numpy().T, errors.detach().cpu().numpy()[:, None], self._is_bias

    def _gradient(self, value: Tensor, along: Tensor | None = None) -> Tensor:
        has_graph = along is not None
        found = torch.autograd.grad(value, self._parameters, along, create_graph=has_graph, materialize_grads=True)
        of_parameters = dict(zip(self._parameters, found, strict=True))
        return torch.cat([one.gradient(of_parameters).flatten() for one in self.weights])

    def _descend(self, times: float, first: float) -> None:
        """Run L-BFGS in coordinates in which the layers' inputs are uncorrelated, with a ridge on the change."""
        from scipy.optimize import minimize

        start, size = self._read(), self.output_size
        bases = [self._whitening(one, times) * size / math.sqrt(one.shape[0]) for one in self.weights]
        # An energy has no size that a ridge could be a part of. The few passes keep its change small.
        ridge = np.where(self._is_bias, 0.0, max(first, 0) * (self._loss.objective is None) / (times * size) ** 2)
        unit, best = abs(first) or 1.0, (first, start)

        def through_bases(flat: Array) -> Array:
            parts = zip(np.split(flat, np.cumsum(self._sizes)[:-1]), bases, strict=True)
            return np.concatenate([(part.reshape(-1, len(basis)) @ basis).ravel() for part, basis in parts])

        def objective(move: Array) -> tuple[float, Array]:
            nonlocal best
            change = through_bases(move)
            self._write(start + change)
            with self._run.same_draws():
                loss = self._run.see().loss
            if not (loss.requires_grad and loss.isfinite()):
                return math.inf, np.zeros_like(move)
            value = loss.item() + float(ridge @ change**2)
            gradient = self._gradient(loss).cpu().double().numpy() + 2 * ridge * change
            if value < best[0]:
                best = value, start + change
            return value / unit, through_bases(gradient) / unit

        options = {"maxfun": DESCENT_STEPS, "ftol": 1e-5, "gtol": 0, "maxcor": DESCENT_STEPS}
        minimize(objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options)
        self._write(best[1])

    def _whitening(self, weights: LayerWeights, times: float) -> Array:
        """Return the symmetric matrix that evens out the curvature in a neuron's weights."""
        if not weights.is_dense:
            return np.eye(weights.shape[1])
        inputs = np.nan_to_num(self._inputs(weights).numpy(), posinf=0, neginf=0)
        values, vectors = np.linalg.eigh(inputs.T @ inputs / len(inputs))
        flatness = 1.0 if self._is_squares or not self._loss.has_targets else _FLATNESS
        return np.asarray(vectors / np.sqrt(values.clip(0) + flatness / (weights.shape[0] * times**2)) @ vectors.T)
