"""Theorem 3.1: keep as many neurons as the ε-rank, at a bounded cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.analysis.rank._least_squares import least_squares
from condensation.analysis.rank._rank import gram_spectrum
from condensation.analysis.rank._spectrum import DEFAULT_EPS, count_above, gram_factor, rank_notes
from condensation.core import (
    Array,
    DataError,
    Indices,
    Result,
    SettingError,
    Summary,
    as_floats,
    check_count,
    counted,
    interruptible,
    shows_progress,
    warns_of_doubts,
)


@dataclass(frozen=True, eq=False, repr=False)
class Compression(Result):
    """``features[:, kept] @ coefficients`` in place of ``features @ beta``. Errors are squared norms."""

    kept: Indices  #: (p,), ascending
    dropped: Indices
    coefficients: Array  #: (p,), or (p, K) for several outputs
    error: float
    bound: float  #: Σ zᵢ²λₚ₊ᵢ, the error of the proof's own coefficients, plus rounding
    paper_bound: float  #: ‖β‖²(p + 1)(n − p)²ε
    eps: float
    notes: tuple[str, ...]

    def _summary(self) -> Summary:
        facts = {"error": self.error, "bound": self.bound, "paper's bound": self.paper_bound, "kept": self.kept}
        title = f"{len(self.kept)} of {len(self.kept) + len(self.dropped)} neurons kept at ε = {self.eps:g}"
        answer = (
            f"{counted(len(self.kept), 'neuron')} can stand in for all {len(self.kept) + len(self.dropped)}, with a "
            f"squared error of {self.error:.3g}. Use those in `kept`, with the weights in `coefficients`."
        )
        return Summary(answer, title, facts, notes=self.notes)


@shows_progress("choosing neurons")
@warns_of_doubts
def compress(
    features: Any, beta: Any, *, quadrature: Any = None, eps: float = DEFAULT_EPS, rank: int | None = None
) -> Compression:
    r"""Rewrite :math:`f = \sum_j \beta_j \phi_j` on p = ε-rank of its n neurons (Yang et al., Theorem 3.1).

    The neurons are chosen as in Lemma 3.1 and refitted by least squares, so ``error`` ≤ ``bound`` ≤
    ``paper_bound``. ``beta`` is (n,) or (n, K). ``features`` may also be a ``Spectrum``. Give ``rank``
    to keep that many neurons instead; ε is then the first eigenvalue left out.

    >>> x = np.linspace(-1, 1, 50)
    >>> smaller = compress(np.column_stack([x, 2 * x, x**2]), [1, 1, 5])
    >>> smaller.kept.tolist(), smaller.coefficients.round(9).tolist()
    ([1, 2], [1.5, 5.0])
    """
    spectrum = gram_spectrum(features, quadrature=quadrature)
    values, floor = spectrum.eigenvalues, spectrum.precision_floor
    width, given = len(values), as_readout(beta, len(spectrum.eigenvalues))
    check_count("rank", rank, least=0, optional=True)
    if rank is not None and rank > width:
        raise SettingError(f"`rank` must be at most the {width} neurons, not {rank}.")
    eps = spectrum._threshold(eps) if rank is None else float(np.r_[values, 0][rank])
    p = count_above(spectrum, eps) if rank is None else rank
    vectors = spectrum._basis(p)
    readout, kept = given.reshape(width, -1), well_conditioned_rows(vectors[:, :p])

    # The proof's coefficients match f along the top p eigenvectors, which leaves z along the others.
    proof = interruptible(np.linalg.solve, vectors[kept, :p].T, vectors[:, :p].T @ readout) if p < width else readout
    difference = readout.copy()
    difference[kept] -= proof
    z = vectors[:, p:].T @ difference
    z_squared = (difference**2).sum()  # with its part along the eigenvectors that are left out
    factor = gram_factor(spectrum)
    correction = least_squares(factor[:, kept], factor @ difference, cutoff=np.sqrt(floor / (values[0] or 1)))
    difference[kept] -= correction
    paper_bound = float((readout**2).sum() * (p + 1) * (width - p) ** 2 * max(eps, 4 * floor))
    slack = np.sqrt(floor * (z_squared + (readout**2).sum())) if p < width else 0.0
    bound = min(float((np.sqrt(values[p : p + len(z)] @ (z**2).sum(axis=1)) + slack) ** 2), paper_bound)
    return Compression(
        kept,
        np.setdiff1d(np.arange(width), kept),
        (proof + correction).reshape(p, *given.shape[1:]),
        float(((factor @ difference) ** 2).sum()),
        bound,
        paper_bound,
        eps,
        rank_notes(spectrum, eps) if rank is None else (),
    )


def as_readout(beta: Any, width: int) -> Array:
    readout = as_floats("`beta`", beta)
    if readout.ndim not in (1, 2) or len(readout) != width or not readout.size:
        raise DataError(
            f"`beta` needs a row for each neuron: shape ({width},) or ({width}, K), not {readout.shape}. "
            "Transpose the weight of a torch layer."
        )
    return readout


def well_conditioned_rows(basis: Array) -> Indices:
    """Choose p rows of an orthonormal (n, p) basis whose least singular value is at least 1/√(1 + p(n − p)).

    Pivoted QR alone can miss that bound (Lemma 3.1). Rows are then swapped while that raises the volume,
    which ends when every other row is a combination of the chosen ones with coefficients of at most 1.
    """
    from scipy.linalg import qr

    count, p = basis.shape
    if p in (0, count):
        return np.arange(p)
    rows = interruptible(qr, basis.T, mode="r", pivoting=True)[1][:p]
    for _ in range(2):  # the second round starts afresh, free of the first one's rounding
        weights = interruptible(np.linalg.solve, basis[rows].T, basis.T).T
        while True:
            i, j = np.unravel_index(np.abs(weights).argmax(), weights.shape)
            if abs(weights[i, j]) <= 1 + 1e-9:
                break
            weights -= np.outer(weights[:, j] / weights[i, j], weights[i] - (np.arange(p) == j))
            rows[j] = i
    return np.sort(rows).astype(np.intp)
