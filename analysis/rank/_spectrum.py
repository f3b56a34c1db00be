"""The spectrum of a Gram matrix, and how far down it can be trusted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from condensation.core import (
    EPS,
    Array,
    DataError,
    Doubt,
    Result,
    Summary,
    as_frame,
    check_positive,
    counted,
    interruptible,
    warn_of,
)

DEFAULT_EPS = 1e-6
ROUNDING = 4 * EPS  # the relative error of a number after a few operations
_SRANK_PART = 0.99


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Result):
    """The eigenvalues of Mᵢⱼ = ∫φᵢφⱼ, from which the rank at any ε can be read."""

    eigenvalues: Array  #: (n,), from the largest down
    precision_floor: float  #: below this the arithmetic cannot tell an eigenvalue from 0
    noise_floor: float  #: the features' own rounding can make eigenvalues up to this size
    n_nodes: int  #: with a positive weight
    method: str  #: "gram", or "svd" of a QR factor of the features
    _vectors: Array  # (n, k), in columns; the other eigenvalues are 0. Empty in the spectra of a model's layers

    def rank(self, eps: float = DEFAULT_EPS, *, relative: bool = False) -> int:
        """Count the eigenvalues above ε, or above ε·λ₁ if ``relative``. Warns where the count is in doubt."""
        threshold = self._threshold(eps, relative)
        warn_of(rank_notes(self, threshold))
        return count_above(self, threshold)

    def srank(self) -> int:
        """Return Kumar et al.'s srank: the fewest singular values that hold 99% of their sum.

        >>> from condensation import gram_spectrum
        >>> spectrum = gram_spectrum(np.diag([2.0, 2.0, 0.01]))
        >>> spectrum.srank(), round(spectrum.effective_rank(), 2), round(spectrum.stable_rank(), 2)
        (2, 2.03, 2.0)
        """
        sums = np.cumsum(self._singular_values())
        return int(np.searchsorted(sums, _SRANK_PART * sums[-1])) + 1 if len(sums) else 0

    def effective_rank(self) -> float:
        """Return Roy and Vetterli's entropy rank: exp of the entropy of σ/Σσ, for the singular values σ."""
        sizes = self._singular_values()
        parts = sizes / sizes.sum()
        return float(np.exp(-parts @ np.log(parts))) if len(parts) else 0.0

    def stable_rank(self) -> float:
        """Return Σσ²/σ₁², for the singular values σ. Like the two above, it is 0 if all neurons are."""
        return float(self.eigenvalues.sum() / self.eigenvalues[0]) if self.eigenvalues[0] else 0.0

    def _singular_values(self) -> Array:
        """Leave out what is rounding, whose square roots would add up to a visible amount."""
        return np.sqrt(self.eigenvalues[: count_above(self, 0.0)])

    def _basis(self, least: int = 0) -> Array:
        """Return the eigenvectors in order. Those of eigenvalue 0 may be left out, beyond the ``least`` wanted."""
        if not self._vectors.size:
            raise DataError("This spectrum has no eigenvectors. Pass the features, or use `prune` on the model.")
        width, count = self._vectors.shape
        if least <= count:
            return self._vectors
        completed = np.linalg.qr(np.hstack([self._vectors, np.eye(width, least - count)]))[0]
        return np.hstack([self._vectors, completed[:, count:]])

    def _threshold(self, eps: float, relative: bool = False) -> float:
        check_positive("eps", eps, or_zero=True)
        return float(eps * self.eigenvalues[0] if relative else eps)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame of the eigenvalues, numbered from 1."""
        return as_frame({"k": range(1, len(self.eigenvalues) + 1), "eigenvalue": self.eigenvalues}, index="k")

    def _summary(self) -> Summary:
        width = len(self.eigenvalues)
        answer = (
            f"The number of neurons that act independently is {count_above(self, DEFAULT_EPS)} of {width}. That is "
            f"the ε-rank: the count of eigenvalues above ε = {DEFAULT_EPS:g}."
        )
        thresholds = [t for t in (1e-2, 1e-4, 1e-6, 1e-9, 1e-12, 1e-15) if t >= self.precision_floor]
        facts = {
            "largest eigenvalue": self.eigenvalues[0],
            "srank": f"{self.srank()}, the count of singular values that make up 99% of their sum",
            "entropy rank": self.effective_rank(),
            "stable rank": self.stable_rank(),
            "precision floor": f"{self.precision_floor:.2g}, below which an eigenvalue cannot be told from 0",
            "noise floor": f"{self.noise_floor:.2g}, up to which it may be due to rounding in the features",
        }
        table = {"ε": thresholds, "ε-rank": [count_above(self, t) for t in thresholds]}
        title = f"Spectrum of {counted(width, 'neuron')} on {counted(self.n_nodes, 'point')}"
        return Summary(answer, title, facts, table)


def count_above(spectrum: Spectrum, threshold: float) -> int:
    """Return the rank at an absolute threshold, without any warning."""
    return int((spectrum.eigenvalues > max(threshold, spectrum.precision_floor)).sum())


def decides(spectrum: Spectrum, threshold: float) -> bool:
    """Tell whether rounding could not move any eigenvalue across the threshold.

    This is the one rule for when the Gram matrix itself will do, and when the slower QR factor is needed.
    """
    return bool(np.abs(spectrum.eigenvalues - threshold).min() > 2 * spectrum.precision_floor)


def rank_doubts(spectrum: Spectrum, threshold: float) -> dict[str, str]:
    """Return a message for each kind of reason to distrust the rank at this threshold."""
    rank = count_above(spectrum, threshold)
    width = len(spectrum.eigenvalues)
    doubts = {}
    if threshold < spectrum.precision_floor and rank < min(width, spectrum.n_nodes):
        remedy = "Raise ε, or accumulate with precise=True" if spectrum.method == "gram" else "Raise ε"
        doubts["precision"] = (
            f"ε is below the precision floor, so only eigenvalues above {spectrum.precision_floor:.1g} count: "
            f"smaller ones may be rounding errors. {remedy}."
        )
    if rank > count_above(spectrum, max(threshold, spectrum.noise_floor)):
        doubts["noise"] = (
            f"Rounding in the features can make eigenvalues up to {spectrum.noise_floor:.1g}, so the rank may be too "
            "high. Compute the features in a wider number type, or raise ε."
        )
    if spectrum.n_nodes <= rank < width:
        points = counted(spectrum.n_nodes, "point")
        doubts["nodes"] = f"The rank is capped by the data's {points}. Use more points than neurons."
    return doubts


def rank_notes(spectrum: Spectrum, threshold: float, prefix: str = "") -> tuple[str, ...]:
    """Return the doubts about the rank, for a result's notes."""
    return tuple(Doubt(prefix + message) for message in rank_doubts(spectrum, threshold).values())


def gram_factor(spectrum: Spectrum) -> Array:
    """Return a matrix R with RᵀR = M, so that ‖Rβ‖ is the norm of the neurons combined by β."""
    rows = spectrum._basis().T
    return np.asarray(np.sqrt(spectrum.eigenvalues[: len(rows), None]) * rows)


def squared_norm(spectrum: Spectrum, readout: Array) -> float:
    """Return ‖Φβ‖², summed over the columns of β."""
    return float(((gram_factor(spectrum) @ readout) ** 2).sum())


def relative_floor(width: int, *, is_factor: bool) -> float:
    """Return the precision floor as a part of the largest eigenvalue. A factor R of M = RᵀR keeps twice the digits."""
    rounding = ROUNDING * math.sqrt(width)
    return (4 * rounding) ** 2 if is_factor else rounding


def decompose(matrix: Array, *, is_factor: bool, n_nodes: int, precision: float, with_vectors: bool = True) -> Spectrum:
    """Diagonalise M, given as itself or as a factor R with M = RᵀR."""
    width = matrix.shape[1]
    vectors = np.empty((0, 0))
    if is_factor:
        if with_vectors:
            vectors, sizes, _ = interruptible(np.linalg.svd, matrix.T, full_matrices=False)
        else:
            sizes = interruptible(np.linalg.svd, matrix.T, compute_uv=False)
        values = np.r_[sizes**2, np.zeros(width - len(sizes))]
        diagonal = (matrix**2).sum(axis=0)
    else:
        if with_vectors:
            values, vectors = interruptible(np.linalg.eigh, matrix)
        else:
            values = interruptible(np.linalg.eigvalsh, matrix)
        values, vectors = np.maximum(values[::-1], 0), vectors[:, ::-1]
        diagonal = np.diag(matrix)
    floor = relative_floor(width, is_factor=is_factor) * values[0]
    # Independent errors of this variance give a Marchenko–Pastur spectrum, which ends here.
    noise = diagonal.max() * precision**2 / 12 * (1 + np.sqrt(width / n_nodes)) ** 2
    return Spectrum(values, float(floor), float(noise), n_nodes, "svd" if is_factor else "gram", vectors)
