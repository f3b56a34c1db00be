"""The least loss that fixed neurons allow, for a readout that may change only so much.

This is Theorem 3.2 made sharp: directions with small eigenvalues are of use only to a large readout.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from condensation.analysis.rank._least_squares import ridge_within
from condensation.analysis.rank._spectrum import relative_floor
from condensation.core import Array, Indices, interruptible, one_blas_thread

_MOST_ITERATIONS = 200
_FLATNESS = 100.0  # a fitted softmax curves about this much less than a squared loss

# Takes (N, K) outputs, and some of the samples or None for all, to the loss and its gradient in the outputs.
LossAt: TypeAlias = Callable[[Array, Indices | None], tuple[float, Array]]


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


def best_by_descent(
    features: Array, outputs: Array, loss_at: LossAt, n_samples: int, *, reach: float, size: float
) -> ReadoutFit:
    """Minimise any loss of outputs + features·change, with a ridge that keeps ‖change‖ within reach.

    The rows belong to the samples in turn. ``size`` is about how much the outputs have to vary.
    """
    left, values, right = _decomposed(features / np.sqrt(len(features)))
    ridge = (size / reach) ** 2
    stretch = size / np.sqrt(values**2 + _FLATNESS * ridge)[:, None]  # evens out the curvature
    effects = left * (values * stretch[:, 0] * np.sqrt(len(features)))

    def fitted(samples: Indices | None) -> Array:
        return _descend(effects, outputs, lambda moved: loss_at(moved, samples), (stretch / reach) ** 2)

    move = fitted(None)
    loss = loss_at(outputs + effects @ move, None)[0]
    # The fair loss is that of each half of the samples, after a fit to the other half.
    is_first = np.random.default_rng(0).permutation(n_samples) % 2 == 0
    moved = outputs.copy()
    for seen in (is_first, ~is_first) if n_samples > 1 else ():
        unseen = ~seen.repeat(len(outputs) // n_samples)
        moved[unseen] += effects[unseen] @ fitted(np.flatnonzero(seen))
    return ReadoutFit(right.T @ (stretch * move), loss, max(loss, loss_at(moved, None)[0]))


def _descend(effects: Array, outputs: Array, loss_at: Callable[[Array], tuple[float, Array]], ridges: Array) -> Array:
    """Minimise the loss of outputs + effects·move, as a part of the first, plus Σ ridges·move²."""
    from scipy.optimize import minimize

    move = np.zeros((effects.shape[1], outputs.shape[1]))
    first = abs(loss_at(outputs)[0])

    def objective(flat: Array) -> tuple[float, Array]:
        tried = flat.reshape(move.shape)
        loss, gradient = loss_at(outputs + effects @ tried)
        pull = ridges * tried
        return loss / first + float(np.vdot(pull, tried)), (effects.T @ gradient / first + 2 * pull).ravel()

    if not (move.size and first):
        return move
    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-5}
    with one_blas_thread:  # the loss may be torch's
        found = minimize(objective, move.ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(found.x.reshape(move.shape))


def _decomposed(columns: Array) -> tuple[Array, Array, Array]:
    left, values, right = interruptible(np.linalg.svd, columns, full_matrices=False)
    counts = values > math.sqrt(relative_floor(columns.shape[1], is_factor=True)) * values.max(initial=0)
    return left[:, counts], values[counts], right[counts]
