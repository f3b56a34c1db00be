"""Build a Gram matrix from chunks of nodes, in memory that does not grow with their number."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from condensation.analysis.rank._quadrature import node_weights
from condensation.analysis.rank._spectrum import Spectrum, decompose
from condensation.core import (
    EPS,
    Array,
    DataError,
    SettingError,
    as_floats,
    in_float64,
    interruptible,
    precision_of,
    shows_progress,
    to_numpy,
)

MOST_WIDTH = 16_384
_NEURONS_PER_NODE = 3  # or more, for the nodes to count as few
_BLOCK = 2**17  # numbers converted to float64 at a time, so that they stay in the cache


def as_features(features: Any) -> Any:
    """Return an (N, n) array or tensor. It is not copied, converted or moved off its device."""
    if not (hasattr(features, "detach") and "strided" in str(features.layout)):
        features = to_numpy("`features`", features)
    shape = tuple(features.shape)
    if len(shape) != 2 or 0 in shape:
        raise DataError(f"`features` needs a row for each point and a column for each neuron, not shape {shape}.")
    check_width(shape[1])
    return features


def check_width(width: int) -> None:
    if width > MOST_WIDTH:
        raise SettingError(
            f"{width:,} neurons pass the limit of {MOST_WIDTH:,} for a Gram matrix. "
            "Take a subset, or transpose if the neurons are in rows."
        )


def row_blocks(count: int, width: int) -> list[slice]:
    step = max(_BLOCK // width, min(4 * width, 2048))
    return [slice(start, start + step) for start in range(0, count, step)]


class GramAccumulator:
    """Collect M = Σ weight·φφᵀ in float64 from chunks of features, in O(n²) memory.

    With ``precise`` it keeps a QR factor of the features, which resolves eigenvalues down to about
    1e-28·λ₁. Without, it keeps M itself, which is several times faster and good to about 1e-14·λ₁;
    tensors are then multiplied on their own device. While the nodes are far fewer than the neurons, it keeps the
    features themselves in either case.

    >>> first, second = GramAccumulator().add([[1, 0]]), GramAccumulator().add([[0, 2]])
    >>> first.merge(second).spectrum().eigenvalues.round(12).tolist()
    [2.0, 0.5]
    """

    def __init__(self, *, precise: bool = True) -> None:
        self._precise = precise
        self._matrix: Array | None = None
        self._nodes = 0
        self._weighted = False
        self._precision = EPS

    @shows_progress("adding features")
    def add(self, features: Any, *, quadrature: Any = None) -> Self:
        """Add an (N, n) chunk. Give the weights of every chunk, or of none for the mean over all nodes."""
        precision, features = precision_of(features), as_features(features)
        weights = None if quadrature is None else node_weights(quadrature, len(features))
        keeps_rows = not self._precise and _are_few(self._nodes + len(features), features.shape[1])
        matrix = None
        for rows in row_blocks(*features.shape):
            block = features[rows]
            roots = None if weights is None else np.sqrt(weights[rows])[:, None]
            with np.errstate(over="ignore", invalid="ignore"):
                part = self._reduce(block, roots, rows.start, keeps_rows)
                if not np.isfinite(np.vdot(part, part) if self._is_factor(part) else part.trace()):
                    as_floats("`features`", block, first_row=rows.start)
                    raise DataError("The squares of the features overflow float64. Scale the features down.")
            matrix = self._join(matrix, part)
        assert matrix is not None
        nodes = len(features) if weights is None else int(np.count_nonzero(weights))
        return self._absorb(matrix, nodes, weights is not None, precision)

    def merge(self, other: "GramAccumulator") -> Self:
        """Add everything that another accumulator holds."""
        if not isinstance(other, GramAccumulator) or other._precise != self._precise:
            raise SettingError("Merge with another GramAccumulator that has the same `precise` setting.")
        if other._matrix is None:
            return self
        return self._absorb(other._matrix, other._nodes, other._weighted, other._precision)

    @shows_progress("finding the spectrum")
    def spectrum(self) -> Spectrum:
        """Return the spectrum of what has been added so far."""
        return spectrum_of(self, with_vectors=True)

    def _is_factor(self, matrix: Array) -> bool:
        """Tell a matrix R that stands for M = RᵀR from M itself."""
        return self._precise or len(matrix) < matrix.shape[1]

    def _squared(self, matrix: Array) -> Array:
        return interruptible(_product_with_itself, matrix) if self._is_factor(matrix) else matrix

    def _reduce(self, block: Any, roots: Array | None, first_row: int, keeps_rows: bool) -> Array:
        if hasattr(block, "detach") and (block.is_cpu or keeps_rows):
            block = to_numpy("`features`", block)
        if hasattr(block, "detach") and not self._precise and not block.is_complex():
            block = in_float64(block.detach())
            block = block if roots is None else block * block.new_tensor(roots)
            return to_numpy("`features`", block.T @ block)
        is_plain = isinstance(block, np.ndarray) and block.dtype.kind == "f"
        block = block.astype(float, copy=False) if is_plain else as_floats("`features`", block, first_row=first_row)
        block = block if roots is None else block * roots
        if keeps_rows:
            return np.array(block)
        return interruptible(_triangular_factor if self._precise else _product_with_itself, block)

    def _join(self, first: Array | None, second: Array) -> Array:
        if first is None:
            return second
        if self._precise:
            return interruptible(_triangular_factor, np.vstack([first, second]))
        if _are_few(len(first) + len(second), first.shape[1]):
            return np.vstack([first, second])
        return self._squared(first) + self._squared(second)

    def _absorb(self, matrix: Array, nodes: int, weighted: bool, precision: float) -> Self:
        if self._matrix is not None and matrix.shape[1] != self._matrix.shape[1]:
            raise DataError(f"Every chunk needs the same {self._matrix.shape[1]} columns, not {matrix.shape[1]}.")
        if self._matrix is not None and weighted != self._weighted:
            raise DataError("Some chunks have quadrature weights and some have none. Give them for all or for none.")
        self._matrix, self._weighted = self._join(self._matrix, matrix), weighted
        self._nodes, self._precision = self._nodes + nodes, max(self._precision, precision)
        return self


def _are_few(nodes: int, width: int) -> bool:
    """Tell whether the singular values of the features cost less than the eigenvalues of M."""
    return _NEURONS_PER_NODE * nodes <= width


def _product_with_itself(matrix: Array) -> Array:
    return matrix.T @ matrix


def _triangular_factor(matrix: Array) -> Array:
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def spectrum_of(gram: GramAccumulator, with_vectors: bool) -> Spectrum:
    matrix = accumulated(gram)
    return decompose(
        matrix,
        is_factor=gram._is_factor(matrix),
        n_nodes=gram._nodes,
        precision=gram._precision,
        with_vectors=with_vectors,
    )


def accumulated(gram: GramAccumulator) -> Array:
    """Return M or a factor of it. A precise accumulator always gives its triangular factor."""
    if gram._matrix is None or not gram._nodes:
        raise DataError("There are no points with a positive weight. Add features, with weights above 0.")
    total = 1 if gram._weighted else gram._nodes
    return np.asarray(gram._matrix / (np.sqrt(total) if gram._is_factor(gram._matrix) else total))


def gram_matrix(gram: GramAccumulator) -> Array:
    """Return M itself."""
    return gram._squared(accumulated(gram))


def added_up(gram: GramAccumulator | None, width: int, add_up: Callable[[Array], Array]) -> GramAccumulator | None:
    """Pool the unweighted nodes of several processes. ``add_up`` sums an array over them.

    ``None`` stands, as the argument and as the result, for features that were not finite.
    """
    matrix = np.zeros((width, width)) if gram is None or gram._matrix is None else gram._squared(gram._matrix)
    matrix = add_up(matrix)
    nodes = add_up(np.array([np.nan if gram is None else float(gram._nodes)]))[0]
    if gram is None or np.isnan(nodes):
        return None
    return GramAccumulator(precise=False)._absorb(matrix, int(nodes), False, gram._precision)


def eigenvalue_spectrum(gram: GramAccumulator) -> Spectrum | None:
    """Return the spectrum, without eigenvectors where that saves time, or ``None`` if there are no nodes."""
    if not gram._nodes:
        return None
    if gram._precise:
        return gram.spectrum()
    matrix = accumulated(gram)
    size = np.vdot(matrix, matrix) if gram._is_factor(matrix) else matrix.trace()
    return spectrum_of(gram, with_vectors=False) if np.isfinite(size) else None
