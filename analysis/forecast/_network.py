"""The loss of one two-layer network in numpy, with its first and second derivatives."""

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length
from condensation.analysis.run import Setup
from condensation.core import Array, Indices
from condensation.multiplicity import ArrayActivation


class Network:
    """f(x) = Σⱼ aⱼ σ(wⱼ·x) + b, under torch's own ``mse_loss`` or ``cross_entropy``.

    All its weights are one vector: the row (wⱼ, aⱼ) of each neuron in turn, and then b if the output has a bias.
    """

    def __init__(self, setup: Setup) -> None:
        assert setup.width is not None
        assert setup.lr is not None
        self.setup = setup
        self.width = int(setup.width)
        self.lr = setup.lr
        self.momentum = setup.momentum or 0.0
        self.act = ArrayActivation(setup.term)
        self.x = input_matrix(setup.data.x, bias=setup.bias)
        self._x_by_input = np.ascontiguousarray(self.x.T)
        self._y = np.ascontiguousarray(setup.data.y.T)
        self.n_inputs, self.n_outputs = self.x.shape[1], len(self._y)
        self.per_neuron = self.n_inputs + self.n_outputs
        self.size = self.width * self.per_neuron + (self.n_outputs if setup.output_bias else 0)
        self._classifies = setup.loss == "cross_entropy"
        self._scale = 1 / len(self.x) if self._classifies else 2 / self._y.size  # of the loss's gradient in f
        self.n_passes = 0  # over the data, which measures the work done

    def joined(self, w: Array, a: Array, b: Array) -> Array:
        neurons = np.concatenate([w, a], axis=1).ravel()
        return np.concatenate([neurons, b]) if self.setup.output_bias else neurons

    def neurons(self, weights: Array) -> Array:
        """Return the rows (wⱼ, aⱼ), (width, D + K)."""
        return weights[: self.width * self.per_neuron].reshape(self.width, -1)

    def parts(self, weights: Array) -> tuple[Array, Array, Array]:
        """Return w, (width, D), a, (width, K), and b, (K,)."""
        neurons = self.neurons(weights)
        b = weights[neurons.size :] if self.setup.output_bias else np.zeros(self.n_outputs)
        return neurons[:, : self.n_inputs], neurons[:, self.n_inputs :], b

    def rises(self, weights: Array) -> Array:
        """Return σ(wⱼ·x) − σ(0), (width, n)."""
        return self.act.rise_and_slope(self.parts(weights)[0] @ self._x_by_input)[0]

    def residual(self, weights: Array) -> Array:
        """Return the targets minus the outputs, or minus the class probabilities, (n, K)."""
        return -self._loss_and_error(weights, self.rises(weights))[1].T

    def loss(self, weights: Array) -> float:
        return self._loss_and_error(weights, self.rises(weights))[0]

    def loss_and_gradient(self, weights: Array) -> tuple[float, Array]:
        """The gradient includes weight decay, unless that is AdamW's. The loss never does."""
        self.n_passes += 1
        w, a, _ = self.parts(weights)
        rise, slope = self.act.rise_and_slope(w @ self._x_by_input)
        loss, error = self._loss_and_error(weights, rise)
        gradient = self._pulled_back(a, rise, slope, error * self._scale)
        if self.setup.decay and self.setup.optimizer != "adamw":
            gradient += self.setup.decay * weights
        return loss, gradient

    def _loss_and_error(self, weights: Array, rise: Array) -> tuple[float, Array]:
        output = self._output(weights, rise)
        if not self._classifies:
            error = output - self._y
            return float(np.vdot(error, error)) / error.size, error
        output -= output.max(axis=0)
        logs = output - np.log(np.exp(output).sum(axis=0))
        return -float(np.vdot(self._y, logs)) / len(self.x), np.exp(logs) - self._y

    def _output(self, weights: Array, rise: Array) -> Array:
        """Return the outputs, (K, n). The constant is summed apart, so that it does not round the rises away."""
        _, a, b = self.parts(weights)
        output = a.T @ rise
        if self.setup.offset or self.setup.output_bias:
            output += (self.setup.offset * a.sum(axis=0) + b)[:, None]
        return output

    def _pulled_back(self, a: Array, rise: Array, slope: Array, error: Array) -> Array:
        """Return the gradient in the weights of Σᵢ errorᵢ·f(xᵢ)."""
        dw = a * (slope @ (self.x * error.T)) if self.n_outputs == 1 else ((a @ error) * slope) @ self.x
        da = rise @ error.T
        db = error.sum(axis=1)
        if self.setup.offset:
            da += self.setup.offset * db
        return self.joined(dw, da, db)


class Curvature:
    """The Hessian of a network's loss at some weights, weight decay included."""

    def __init__(self, network: Network, weights: Array) -> None:
        self._network = network
        w, self._a, _ = network.parts(weights)
        z = w @ network._x_by_input
        self._rise, self._slope = network.act.rise_and_slope(z)
        error = network._loss_and_error(weights, self._rise)[1]
        self._probabilities = error + network._y if network._classifies else None
        self._error = error * network._scale
        self._bend = (self._a @ self._error) * network.act.bend(z)

    def by_neuron(self) -> tuple[Array, Array]:
        """Bound the curvature along each neuron's own weights, (width,), in two parts.

        The first is that of fitting the targets with the neuron. The second is that of turning it in the residual.
        """
        network = self._network
        squares = np.einsum("id,id->i", network.x, network.x)
        fitting = ((self._rise + network.setup.offset) ** 2).sum(axis=1)
        fitting += length(self._a) ** 2 * (self._slope**2 @ squares)
        turning = np.abs(self._bend) @ squares + np.abs(self._slope) @ (length(self._error.T) * np.sqrt(squares))
        return network._scale * fitting, turning + network.setup.decay

    def bound(self) -> float:
        """Return a cheap upper bound on the largest eigenvalue."""
        network = self._network
        fitting, turning = self.by_neuron()
        return float(fitting.sum() + turning.max()) + network._scale * len(network.x) * network.setup.output_bias

    def largest(self) -> float:
        """Return the largest eigenvalue, to about 1%."""
        from scipy.sparse.linalg import LinearOperator, eigsh

        size = self._network.size
        operator = LinearOperator((size, size), self.times, dtype=float)
        start = np.random.default_rng(0).standard_normal(size)
        return float(eigsh(operator, 1, which="LA", v0=start, ncv=min(size, 8), tol=1e-2)[0][0])

    def times(self, change: Array) -> Array:
        """Return the product of the Hessian and a change of the weights."""
        network = self._network
        network.n_passes += 1
        dw, da, _ = network.parts(change)
        dz = dw @ network._x_by_input
        d_rise = self._slope * dz
        d_output = network._output(change, self._rise) + self._a.T @ d_rise
        if self._probabilities is not None:
            d_output = self._probabilities * (d_output - (self._probabilities * d_output).sum(axis=0))
        fitting = network._pulled_back(self._a, self._rise, self._slope, d_output * network._scale)
        in_w = (self._bend * dz + (da @ self._error) * self._slope) @ network.x
        turning = network.joined(in_w, d_rise @ self._error.T, np.zeros(network.n_outputs))
        return fitting + turning + network.setup.decay * change

    def block(self, neurons: Indices) -> tuple[Indices, Array]:
        """Return the places of these neurons' weights and of b in the vector of all weights, and their Hessian."""
        network = self._network
        per_neuron, n_inputs = network.per_neuron, network.n_inputs
        places = (neurons[:, None] * per_neuron + np.arange(per_neuron)).ravel()
        places = np.concatenate([places, np.arange(network.width * per_neuron, network.size)])
        hessian = self._fitting_block(neurons)
        for k, neuron in enumerate(neurons):
            own = hessian[k * per_neuron : (k + 1) * per_neuron, k * per_neuron : (k + 1) * per_neuron]
            own[:n_inputs, :n_inputs] += (network._x_by_input * self._bend[neuron]) @ network.x
            mixed = (network._x_by_input * self._slope[neuron]) @ self._error.T
            own[:n_inputs, n_inputs:] += mixed
            own[n_inputs:, :n_inputs] += mixed.T
        hessian[np.diag_indices_from(hessian)] += network.setup.decay
        return places, hessian

    def _fitting_block(self, neurons: Indices) -> Array:
        """Return the Gauss–Newton part. A weight changes output k at row i by on_rows[i] × on_outputs[k]."""
        network = self._network
        n_rows, n_inputs, n_outputs = len(network.x), network.n_inputs, network.n_outputs
        on_rows = np.empty((len(neurons), network.per_neuron, n_rows))
        on_rows[:, :n_inputs] = self._slope[neurons, None] * network._x_by_input
        on_rows[:, n_inputs:] = self._rise[neurons, None] + network.setup.offset
        on_outputs = np.empty((len(neurons), network.per_neuron, n_outputs))
        on_outputs[:, :n_inputs] = self._a[neurons, None]
        on_outputs[:, n_inputs:] = np.eye(n_outputs)
        rows, outputs = on_rows.reshape(-1, n_rows), on_outputs.reshape(-1, n_outputs)
        if network.setup.output_bias:
            rows, outputs = np.vstack([rows, np.ones((n_outputs, n_rows))]), np.vstack([outputs, np.eye(n_outputs)])
        if self._probabilities is None:
            return np.asarray(network._scale * (rows @ rows.T) * (outputs @ outputs.T))
        # The softmax weighs each class by its probability, and takes out the mean over the classes.
        means = outputs @ self._probabilities
        total = np.zeros((len(rows), len(rows)))
        for on_class, probability in zip(outputs.T, self._probabilities, strict=True):
            effects = rows * (on_class[:, None] - means) * np.sqrt(probability)
            total += effects @ effects.T
        return network._scale * total
