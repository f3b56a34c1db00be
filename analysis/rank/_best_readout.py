"""The least loss that fixed neurons allow, for a readout that may change only so much.

This is Theorem 3.2 made sharp: directions with small eigenvalues are of use only to a large readout.
"""

import math
from dataclasses import dataclass

import numpy as np

from condensation.analysis.rank._least_squares import ridge_within
from condensation.analysis.rank._spectrum import relative_floor
from condensation.core import Array, interruptible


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


def _decomposed(columns: Array) -> tuple[Array, Array, Array]:
    left, values, right = interruptible(np.linalg.svd, columns, full_matrices=False)
    counts = values > math.sqrt(relative_floor(columns.shape[1], is_factor=True)) * values.max(initial=0)
    return left[:, counts], values[counts], right[counts]
