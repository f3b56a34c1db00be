"""For a layer of any model, the two-layer network whose neurons move as its own do."""

from dataclasses import dataclass, replace

import numpy as np
import sympy as sp

from condensation.analysis.data import Dataset, input_matrix
from condensation.analysis.geometry import length
from condensation.analysis.run import HALF_SQUARES, DataLoss, Setup
from condensation.core import EPS, Array, TheoryError, to_numpy
from condensation.multiplicity import LeadingTerm, activation_of, leading_term
from condensation.verify.models.predicting._covered import made_by
from condensation.verify.models.predicting._positions import kernel_shape
from condensation.verify.models.predicting._signals import LastLayer, Signals
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Layer, evaluate

_FEW_STEPS = 3
_CENTRED = 1e-3  # of the targets' spread: a larger mean is the user's own, however soon it is fitted
_MOST_TARGETS = 4_000_000  # rows × outputs, where each pair of a position and a class is an output


@dataclass(frozen=True, eq=False)
class StandIn:
    setup: Setup
    signal_share: float  # of the signal from above, the part that it keeps
    pace: float  # the layer's F over the setup's
    is_own: bool  # its readout is the model's last layer


@dataclass(frozen=True, eq=False)
class _Problem:
    x: Array  # (rows, D), with a column for the bias
    targets: Array
    term: LeadingTerm
    is_own: bool = False  # its readout is the model's last layer, which also fits the mean
    is_by_sample: bool = True  # a minibatch draws its rows one by one
    signal_share: float = 1.0
    has_plain_bias: bool = True  # the bias's column is all ones


def stand_in(copy: WorkingCopy, layer: Layer, last: LastLayer, signals: Signals, *, is_small: bool) -> StandIn:
    """Raise a ``TheoryError`` if there is none. The run is then followed."""
    problem = _problem(copy, layer, last, signals)
    if copy.has_minibatches and copy.optimizer.on_cube and not problem.is_by_sample:
        raise TheoryError("A minibatch draws all positions of a sample together.")
    x, names = problem.x.copy(), [f"x{k}" for k in range(problem.x.shape[1] - layer.has_bias)]
    frozen = [] if any(copy.is_trained(layer.use.weight)) else list(range(len(names)))
    has_free_bias = any(copy.is_trained(layer.linear.bias))
    if layer.has_bias and not has_free_bias:
        frozen.append(len(names))
    x[:, frozen] = 0
    bias = has_free_bias and problem.has_plain_bias
    if layer.has_bias and not bias:
        names.append("bias")
    is_users = layer is next(iter(copy.traced.layers.values())) and problem.has_plain_bias
    outputs = tuple(f"signal{k}" for k in range(problem.targets.shape[1]))
    targets = problem.targets
    if problem.is_own and is_small and copy.optimizer.on_cube:
        targets = targets - _fleeting_mean(copy, layer, problem)
    batch_size = copy.batch_size
    if batch_size is not None:  # ignored rows make a batch smaller
        batch_size = max(1, round(batch_size * len(x) / copy.targets.n_samples))
    data = Dataset(x[:, : len(names)], targets, tuple(names), outputs, copy.targets.precision, _is_derived=not is_users)
    setup = Setup(
        term=problem.term,
        data_loss=DataLoss(HALF_SQUARES, data),
        bias=bias,
        output_bias=problem.is_own and copy.has_output_bias,
        optimizer=copy.optimizer.in_the_limit(),
        width=layer.use.width,
        batch_size=batch_size,
        drop_last=copy.drop_last,
        frozen=tuple(frozen),
    )
    if setup.fits_mean and is_small:  # the race with the mean depends on the start
        setup = replace(setup, init_std=_typical_size(copy, layer) or None)
    return StandIn(setup, problem.signal_share, last.curvature if problem.is_own else 1.0, problem.is_own)


def _fleeting_mean(copy: WorkingCopy, layer: Layer, problem: _Problem) -> Array:
    """Return the mean residuals that are only rounding, or that a few steps of the weights' own size would undo."""
    mean = problem.targets.mean(axis=0)
    first_step = _typical_size(copy, layer) * (1 + layer.use.width * abs(float(problem.term.value)))
    rounding = copy.targets.precision * float(copy.targets.y.abs().mean())
    fleeting = np.minimum(_FEW_STEPS * first_step, _CENTRED * problem.targets.std(axis=0))
    return np.where(np.abs(mean) <= rounding + fleeting, mean, 0.0)


def _problem(copy: WorkingCopy, layer: Layer, last: LastLayer, signals: Signals) -> _Problem:
    """Just under the last layer the problem is the model's own. Deeper, it is the signal's main singular vector."""
    term, reader = layer.neurons.term, copy.last_layer.use
    assert term is not None
    x = input_matrix(signals.inputs[layer.name], bias=layer.has_bias)
    counts = copy.targets.counting(len(last.residual))
    has_free_readout = all(copy.is_trained(reader.weight)) and made_by(reader.weight) is None
    reads_one_position = not reader.is_convolution or set(kernel_shape(reader)[1:]) == {1}
    if has_free_readout and layer.name in signals.poolings:
        pooling = signals.poolings[layer.name]
        if pooling is None:
            raise TheoryError("The positions are pooled by a function that is not linear.")
        by_sample = x.reshape(len(counts), -1, x.shape[1])[counts]
        return _pooled(copy, term, by_sample, pooling, last.targets[counts], last.residual[counts])
    is_by_sample = len(x) == copy.targets.n_samples
    if has_free_readout and reads_one_position and len(x) == len(counts) and layer.feeds_only(copy.last_layer):
        return _Problem(x[counts], last.targets[counts], term, is_own=True, is_by_sample=is_by_sample)
    vectors, sizes, _ = np.linalg.svd(signals.gradients[layer.name], full_matrices=False)
    share = float((sizes[0] / length(sizes)) ** 2) if sizes[0] else 1.0
    # Whatever σ(0) does is in the signal already.
    term = _changed(term, shift=-term.value)
    return _Problem(x, vectors[:, :1] * sizes[0], term, is_by_sample=is_by_sample, signal_share=share)


def _pooled(
    copy: WorkingCopy, term: LeadingTerm, x: Array, pooling: Array, targets: Array, residual: Array
) -> _Problem:
    """Take x of shape (samples, P, D), and the (Q, P) matrix by which the last layer reads those positions."""
    n_samples, n_positions, dim = x.shape
    is_linear = term.multiplicity == 1
    if len(pooling) == 1 and np.ptp(pooling) <= EPS * np.abs(pooling).max():  # a mean, or a sum
        term = _changed(term, factor=sp.nsimplify(pooling.sum(), rational=True, tolerance=1e-12))
        if is_linear:
            return _Problem(x.mean(axis=1), targets, term, is_own=True)
        return _Problem(x.reshape(-1, dim), targets.repeat(n_positions, axis=0), term, is_own=True, is_by_sample=False)
    if term.value:
        raise TheoryError("The activation is not 0 at 0, and the positions are not averaged.")
    # Each pair of an output and one of the Q numbers has its own output weight, and so is an output of F.
    n_outputs = residual.shape[1] * len(pooling)
    n_rows = n_outputs if is_linear else n_samples * n_positions
    if n_rows * n_outputs > _MOST_TARGETS and not (is_linear and copy.optimizer.has_flow):
        raise TheoryError("The last layer reads too many positions.")
    if not is_linear:
        spread = np.einsum("ik,qp->ipkq", residual, pooling).reshape(n_rows, n_outputs)
        return _Problem(x.reshape(-1, dim), n_positions * spread, term, is_by_sample=False)
    # For p = 1, F(w) = Mw, and the rows of M can stand for the data.
    moments = (pooling @ np.tensordot(residual, x, axes=(0, 0))).reshape(n_outputs, dim) / n_samples
    if copy.optimizer.has_flow:  # which does not mind a rotation of the outputs
        moments = np.asarray(np.linalg.qr(moments, mode="r"))
    return _Problem(moments, len(moments) * np.eye(len(moments)), term, is_by_sample=False, has_plain_bias=False)


def _changed(term: LeadingTerm, *, factor: sp.Expr = sp.S.One, shift: sp.Expr = sp.S.Zero) -> LeadingTerm:
    if factor == 1 and shift == 0:
        return term
    act = activation_of(term)
    return leading_term(replace(act, expression=factor * act.expression + shift))


def _typical_size(copy: WorkingCopy, layer: Layer) -> float:
    """Return the root-mean-square size of the layer's weights or of its readout, whichever is larger."""
    readout = to_numpy("the weights", evaluate(copy.last_layer.use.weight))
    return max(float(length(w.ravel()) / np.sqrt(w.size)) for w in (copy.neuron_weights(layer.name), readout))
