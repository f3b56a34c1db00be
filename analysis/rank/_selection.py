"""Choose neurons one by one for what they add to the next layer's input."""

from dataclasses import dataclass

import numpy as np

from condensation.core import Array, Indices

_NEW = 1e-11  # the least part of a neuron's squared norm that the chosen ones must leave unexplained


@dataclass(frozen=True, eq=False)
class Ranking:
    order: Indices  # (p,), the neurons as they were chosen
    errors: Array  # (p + 1,), the squared error that is left with none of them, one, two and so on
    n_independent: int  # the later ones add nothing to these


def rank_neurons(gram: Array, readout: Array, count: int, *, floor: float = 0.0) -> Ranking:
    """Take in turn the neuron that most lowers the least-squares error of ``Φ @ readout``, where ΦᵀΦ = ``gram``.

    This is a pivoted Cholesky factorisation whose pivots look at the readout, known as orthogonal least squares.
    Squared norms below ``floor`` are rounding.
    """
    # Both products use SciPy's BLAS. Taking turns with numpy's own would make their threads wait for each other.
    from scipy.linalg.blas import dgemv, dger

    width = len(gram)
    overlap = np.asfortranarray(gram @ readout)  # of each neuron with what is still to be fitted
    unexplained = gram.diagonal().copy()
    least = np.maximum(_NEW * gram.diagonal(), max(floor, np.finfo(float).tiny))
    factor = np.zeros((count, width))
    order: list[int] = []
    errors = [float((readout * overlap).sum())]
    while len(order) < count and (is_new := unexplained > least).any():
        gains = np.where(is_new, np.einsum("ij,ij->i", overlap, overlap) / np.maximum(unexplained, least), -1.0)
        best = int(gains.argmax())
        size = np.sqrt(unexplained[best])
        earlier = factor[: len(order) + 1]  # its last row is still 0, and keeps it from being empty
        row = factor[len(order)] = (gram[best] - dgemv(1.0, earlier.T, earlier[:, best])) / size
        overlap = dger(-1 / size, row, overlap[best].copy(), a=overlap, overwrite_a=True)
        unexplained -= row**2
        unexplained[best] = 0
        order.append(best)
        errors.append(max(errors[-1] - float(gains[best]), 0.0))
    spare = np.setdiff1d(np.arange(width), order)[: count - len(order)]
    return Ranking(np.r_[order, spare].astype(np.intp), np.r_[errors, [errors[-1]] * len(spare)], len(order))
