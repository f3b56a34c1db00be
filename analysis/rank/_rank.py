"""The ε-rank of neurons given by their values at nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from condensation.analysis.geometry import upright
from condensation.analysis.rank._accumulator import GramAccumulator, spectrum_of
from condensation.analysis.rank._spectrum import DEFAULT_EPS, Spectrum, count_above, decides, rank_notes
from condensation.core import Array, Result, SettingError, check_positive, shows_progress, warns_of_doubts


@shows_progress("finding the spectrum")
def gram_spectrum(features: Any, *, quadrature: Any = None) -> Spectrum:
    r"""Return the spectrum of :math:`M = \Phi^T W \Phi` (Yang et al., Eq. 11), in float64.

    ``features`` is (N, n), the neurons at the nodes. ``quadrature`` holds the nodes' weights, 1/N each
    by default. If the smallest eigenvalues are out of M's reach, they come from a QR factor of Φ.

    >>> import numpy as np
    >>> gram_spectrum(np.diag([1, 1e-4, 1e-9]), quadrature=np.ones(3)).rank(1e-12)
    2
    """
    return _cheapest(features, quadrature, lambda quick: quick.eigenvalues[-1] > 1e8 * quick.precision_floor)


def _cheapest(
    features: Any, quadrature: Any, suffices: Callable[[Spectrum], bool], with_vectors: bool = True
) -> Spectrum:
    """Take the spectrum of M itself if that suffices, and else that of a QR factor."""
    if isinstance(features, Spectrum):
        if quadrature is not None:
            raise SettingError("A spectrum already holds its measure. Pass `quadrature` to `gram_spectrum` instead.")
        return features
    quick = spectrum_of(GramAccumulator(precise=False).add(features, quadrature=quadrature), with_vectors)
    if quick.method == "svd" or suffices(quick):
        return quick
    return spectrum_of(GramAccumulator().add(features, quadrature=quadrature), with_vectors)


def spectrum_for(features: Any, quadrature: Any, eps: float, relative: bool = False) -> Spectrum:
    """Return the cheapest spectrum that tells on which side of ε each eigenvalue lies. It has no eigenvectors."""
    check_positive("eps", eps, or_zero=True)
    return _cheapest(
        features, quadrature, lambda quick: decides(quick, quick._threshold(eps, relative)), with_vectors=False
    )


def rank_of_rows(rows: Any, eps: float) -> int:
    """Return the ε-rank of (n, m) values of neurons, with the mean over the rows as the measure."""
    n_rows, width = rows.shape
    # The transpose has the same singular values, and a layer may be too wide for a Gram matrix of its own.
    features, threshold = (rows, eps) if width <= n_rows else (rows.T, eps * n_rows / width)
    return count_above(spectrum_for(features, None, threshold), threshold)


@shows_progress("finding the ε-rank")
def epsilon_rank(features: Any, *, quadrature: Any = None, eps: float = DEFAULT_EPS, relative: bool = False) -> int:
    r"""Count :math:`\{k : \lambda_k(M) > \epsilon\}` (Yang et al., Definition 2.4).

    ε is absolute, so the measure matters; with ``relative`` it is a part of the largest eigenvalue.
    ``features`` may also be a ``Spectrum``.

    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 100)
    >>> epsilon_rank(np.column_stack([x, 2 * x, x**2, x + 1e-5 * x**3]))
    2
    """
    return spectrum_for(features, quadrature, eps, relative).rank(eps, relative=relative)


@dataclass(frozen=True, eq=False, repr=False)
class Dependence(Result):
    """Whether some combination of the neurons all but vanishes."""

    dependent: bool
    combination: Array  #: (n,), the unit vector c that makes ‖Σ cⱼφⱼ‖ least
    squared_norm: float  #: ‖Σ cⱼφⱼ‖²
    eps: float
    notes: tuple[str, ...]

    def _answer(self) -> str:
        if self.dependent:
            return "Some neurons are redundant: a weighted sum of them, `combination`, all but vanishes."
        return "No neuron is redundant: every weighted sum of them stays above ε."


@shows_progress("finding the spectrum")
@warns_of_doubts
def linear_dependence(features: Any, *, quadrature: Any = None, eps: float = DEFAULT_EPS) -> Dependence:
    r"""Test whether :math:`\|\sum_j c_j \phi_j\|^2 \le \epsilon` for a unit c (Yang et al., Definition 2.2).

    >>> found = linear_dependence([[3, 4], [6, 8]])
    >>> found.dependent, found.combination.round(6).tolist()
    (True, [0.8, -0.6])
    """
    spectrum = gram_spectrum(features, quadrature=quadrature)
    threshold = spectrum._threshold(eps)
    width = len(spectrum.eigenvalues)
    return Dependence(
        count_above(spectrum, threshold) < width,
        upright(spectrum._basis(least=min(width, spectrum._basis().shape[1] + 1))[:, -1:].T)[0],
        float(spectrum.eigenvalues[-1]),
        threshold,
        rank_notes(spectrum, threshold),
    )
