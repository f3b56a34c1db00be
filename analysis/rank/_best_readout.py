"""The least loss that fixed neurons allow, for a readout that may change only so much.

This is Theorem 3.2 made sharp: directions with small eigenvalues are of use only to a large readout.
"""

import math
from dataclasses import dataclass

import numpy as np

from condensation.analysis.rank._least_squares import ridge_within
from condensation.analysis.rank._spectrum import relative_floor
from condensation.core import Array, interruptible

_MOST_ITERATIONS = 200
_SOFTMAX_FLATNESS = 100.0  # a fitted softmax curves about this much less than a squared loss


@dataclass(frozen=True, eq=False)
class ReadoutFit:
    change: Array  # (m, K), to add to the readout
    loss: float
    fair_loss: float  # an estimate for rows that the fit has not seen


def best_squares(columns: Array, errors: Array, reach: float) -> ReadoutFit:
    """Minimise ‖errors + columns·change‖² over ‖change‖ ≤ reach. The shapes are (N, m) and (N, K).

    >>> round(best_squares(np.array([[1.0], [0.0]]), np.array([[3.0], [1.0]]), reach=2.0).loss, 9)
    2.0
    """
    left, values, right = _decomposed(columns)
    along = left.T @ errors
    ridge = ridge_within(reach, values, np.linalg.norm(along, axis=1))
    used = values**2 / (values**2 + ridge)
    loss = float(np.sum((errors - left @ (used[:, None] * along)) ** 2))
    unused_rows = max(1 - used.sum() / len(errors), 1 / len(errors))
    # Generalised cross-validation (Golub, Heath and Wahba, 1979).
    return ReadoutFit(-right.T @ ((used / values)[:, None] * along), loss, loss / unused_rows**2)


def best_cross_entropy(features: Array, logits: Array, targets: Array, reach: float) -> ReadoutFit:
    """Minimise the cross-entropy of logits + features·change, with a ridge that keeps ‖change‖ within reach."""
    change = _logistic_change(features, logits, targets, reach)
    loss = _cross_entropy(logits + features @ change, targets)[0]
    # The fair loss is that of each half of the rows, after a fit to the other half.
    is_first = np.random.default_rng(0).permutation(len(logits)) % 2 == 0
    moved = logits.copy()
    for seen in (is_first, ~is_first) if len(logits) > 1 else ():
        moved[~seen] += features[~seen] @ _logistic_change(features[seen], logits[seen], targets[seen], reach)
    return ReadoutFit(change, loss, max(loss, _cross_entropy(moved, targets)[0]))


def _cross_entropy(logits: Array, targets: Array) -> tuple[float, Array]:
    """Return the mean loss, and its gradient in the logits."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -float(np.vdot(targets, logs)) / len(logits), (np.exp(logs) - targets) / len(logits)


def _logistic_change(features: Array, logits: Array, targets: Array, reach: float) -> Array:
    from scipy.optimize import minimize

    left, values, right = _decomposed(features / np.sqrt(len(features)))
    ridge = _cross_entropy(logits, targets)[0] / reach**2
    stretch = 1 / np.sqrt(values**2 + _SOFTMAX_FLATNESS * ridge)[:, None]  # evens out the curvature
    effects = left * (values * stretch[:, 0] * np.sqrt(len(features)))
    move = np.zeros((len(values), logits.shape[1]))

    def objective(flat: Array) -> tuple[float, Array]:
        tried = flat.reshape(move.shape)
        loss, gradient = _cross_entropy(logits + effects @ tried, targets)
        pull = ridge * stretch**2 * tried
        return loss + float(np.vdot(pull, tried)), (effects.T @ gradient + 2 * pull).ravel()

    if move.size and ridge:
        options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-5}
        move = minimize(objective, move.ravel(), jac=True, method="L-BFGS-B", options=options).x.reshape(move.shape)
    return np.asarray(right.T @ (stretch * move))


def _decomposed(columns: Array) -> tuple[Array, Array, Array]:
    left, values, right = interruptible(np.linalg.svd, columns, full_matrices=False)
    counts = values > math.sqrt(relative_floor(columns.shape[1], is_factor=True)) * values.max(initial=0)
    return left[:, counts], values[counts], right[counts]
