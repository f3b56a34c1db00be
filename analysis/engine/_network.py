"""The loss of one two-layer network in numpy, with its first and second derivatives."""

import math
from collections.abc import Sequence

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length
from condensation.analysis.run import Setup
from condensation.core import Array, Indices
from condensation.multiplicity import ArrayActivation


class Network:
    """An ``Objective``: the setup's loss of f(x) = Σⱼ aⱼ σ(wⱼ·x) + b.

    All its weights are one vector: the row (wⱼ, aⱼ) of each neuron in turn, and then b if the output has a bias.
    Several networks are rows of such vectors. With ``most_neurons``, each neuron of a wider layer stands for
    several that are like it.
    """

    def __init__(self, setup: Setup, *, most_neurons: float = math.inf) -> None:
        assert setup.width is not None
        self.setup = setup
        self.width = int(min(setup.width, most_neurons))
        self.copies = setup.width / self.width
        self.act = ArrayActivation(setup.term)
        self.x = input_matrix(setup.data.x, bias=setup.bias)
        self._x_by_input = np.ascontiguousarray(self.x.T)
        self.n_inputs, self.n_outputs = self.x.shape[1], setup.data.y.shape[1]
        self.per_neuron = self.n_inputs + self.n_outputs
        self.size = self.width * self.per_neuron + (self.n_outputs if setup.output_bias else 0)
        places = np.arange(self.width * self.per_neuron).reshape(self.width, -1)
        layers, bias = [places[:, : self.n_inputs], places[:, self.n_inputs :].T], np.arange(places.size, self.size)
        self.matrices: Sequence[Indices] = [*layers, bias[:, None]] if setup.output_bias else layers
        self.n_passes = 0
        self.is_smooth = not setup.sharp_kink and setup.data_loss.is_smooth
        self.wakes_together = setup.order == 1
        self._has_constant = setup.has_constant

    def joined(self, w: Array, a: Array, b: Array) -> Array:
        neurons = np.concatenate([w, a], axis=-1).reshape(*w.shape[:-2], -1)
        return np.concatenate([neurons, b], axis=-1) if self.setup.output_bias else neurons

    def neurons(self, weights: Array) -> Array:
        """Return the rows (wⱼ, aⱼ), (width, D + K)."""
        return weights[..., : self.width * self.per_neuron].reshape(*weights.shape[:-1], self.width, -1)

    def parts(self, weights: Array) -> tuple[Array, Array, Array]:
        """Return w, (width, D), a, (width, K), and b, (K,)."""
        neurons = self.neurons(weights)
        b = weights[..., -self.n_outputs :] if self.setup.output_bias else np.zeros(self.n_outputs)
        return neurons[..., : self.n_inputs], neurons[..., self.n_inputs :], b

    def rises(self, weights: Array) -> Array:
        """Return σ(wⱼ·x) − σ(0), (width, n)."""
        return self.act.rise_and_slope(self.parts(weights)[0] @ self._x_by_input)[0]

    def residual(self, weights: Array) -> Array:
        """Return the residuals, (n, K)."""
        return -len(self.x) * self.loss_and_error(self.output(weights, self.rises(weights)))[1].T

    def sizes(self, weights: Array) -> Array:
        of_neurons = length(self.neurons(weights)) / math.sqrt(self.per_neuron)
        sizes = np.full(self.size, of_neurons.max())
        self.neurons(sizes)[:] = of_neurons[:, None]
        return sizes

    def largest_input_weight(self, weights: Array) -> float:
        return float(np.abs(self.parts(weights)[0]).max())

    def loss(self, weights: Array) -> float:
        return self.loss_and_error(self.output(weights, self.rises(weights)))[0]

    def loss_and_gradient(self, weights: Array, row_factors: Array | None = None) -> tuple[float, Array]:
        """``row_factors``, (n,), multiply each row's part of the gradient, as a minibatch does."""
        self.n_passes += 1
        w, a, _ = self.parts(weights)
        rise, slope = self.act.rise_and_slope(w @ self._x_by_input)
        loss, error = self.loss_and_error(self.output(weights, rise))
        return loss, self._pulled_back(a, rise, slope, error if row_factors is None else error * row_factors)

    def losses_and_gradients(self, weights: Array) -> tuple[Array, Array]:
        """Do the same for several networks."""
        w, a, _ = self.parts(weights)
        rise, slope = self.act.rise_and_slope(w @ self._x_by_input)
        losses, errors = zip(*map(self.loss_and_error, self.output(weights, rise)), strict=True)
        return np.array(losses), self._pulled_back(a, rise, slope, np.array(errors))

    def row_mean_squares(self, weights: Array) -> Array:
        """Return the mean over the rows of the square of each one's own gradient."""
        w, a, _ = self.parts(weights)
        rise, slope = self.act.rise_and_slope(w @ self._x_by_input)
        error = self.loss_and_error(self.output(weights, rise))[1]
        on_w = ((a @ error) * slope) ** 2 @ self.x**2
        return len(self.x) * self.joined(on_w, (rise + self.setup.offset) ** 2 @ error.T**2, (error**2).sum(axis=1))

    def expansion(self, weights: Array) -> "_Expansion":
        return _Expansion(self, weights)

    def loss_and_error(self, output: Array) -> tuple[float, Array]:
        """Return the loss and its gradient in the outputs. Both arrays are (K, n)."""
        loss, gradient = self.setup.data_loss.value_and_gradient(output.T)
        return loss, gradient.T

    def output(self, weights: Array, rise: Array) -> Array:
        """Return the outputs, (K, n). The constant is summed apart, so that it does not round the rises away."""
        _, a, b = self.parts(weights)
        a = a if self.copies == 1 else self.copies * a
        output = a.swapaxes(-1, -2) @ rise
        if self._has_constant:
            output += (self.setup.offset * a.sum(axis=-2) + b)[..., None]
        return output

    def _pulled_back(self, a: Array, rise: Array, slope: Array, error: Array) -> Array:
        """Return the gradient in the weights of Σᵢ errorᵢ·f(xᵢ)."""
        by_row = error.swapaxes(-1, -2)
        dw = a * (slope @ (self.x * by_row)) if self.n_outputs == 1 else ((a @ error) * slope) @ self.x
        da = rise @ by_row
        db = error.sum(axis=-1)
        if self.setup.offset:
            da += self.setup.offset * db[..., None, :]
        return self.joined(dw, da, db)


class _Expansion:
    """An ``Expansion`` of a network's loss."""

    def __init__(self, network: Network, weights: Array) -> None:
        network.n_passes += 1
        self._network = network
        self.weights = weights
        w, self._a, _ = network.parts(weights)
        z = w @ network._x_by_input
        self._rise, self._slope = network.act.rise_and_slope(z)
        output = network.output(weights, self._rise)
        self.loss, self._error = network.loss_and_error(output)
        self.gradient = network._pulled_back(self._a, self._rise, self._slope, self._error)
        self._bend = (self._a @ self._error) * network.act.bend(z)
        self._of_loss = network.setup.data_loss.hessian_product(output.T)

    def times(self, change: Array) -> Array:
        network = self._network
        network.n_passes += 1
        dw, da, _ = network.parts(change)
        dz = dw @ network._x_by_input
        d_rise = self._slope * dz
        d_output = network.output(change, self._rise) + network.copies * self._a.T @ d_rise
        fitting = network._pulled_back(self._a, self._rise, self._slope, self._of_loss(d_output.T).T)
        in_w = (self._bend * dz + (da @ self._error) * self._slope) @ network.x
        return fitting + network.joined(in_w, d_rise @ self._error.T, np.zeros(network.n_outputs))
