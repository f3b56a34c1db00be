"""Strategies for hypothesis: activations, data, and problems whose answers are planted.

They need the extra ``condensation[hypothesis]``. Examples shrink towards few rows of small whole numbers.
"""

from dataclasses import dataclass

import numpy as np

from condensation.core import Array

try:
    from hypothesis import strategies as st
    from hypothesis.errors import InvalidArgument
except ImportError as error:
    raise ImportError(
        "condensation.strategies needs hypothesis. Run: pip install 'condensation[hypothesis]'"
    ) from error

__all__ = ["PlantedLines", "PlantedRank", "activations", "datasets", "planted_lines", "planted_ranks"]

# By multiplicity. All are smooth, and 0 at 0.
_BASES = {
    1: ("x", "tanh(x)", "sin(x)", "gelu(x)", "silu(x)"),
    2: ("(1 - cos(x))",),
    3: ("(x - sin(x))", "(x - tanh(x))"),
}
_LARGEST = 9  # size of a whole number in the data
_DECADES = (-12, 1)  # of the eigenvalues of a planted spectrum


@dataclass(frozen=True, eq=False)
class PlantedLines:
    """``predict_orientations(activation, data, bias=False)`` has just these lines."""

    activation: str
    data: tuple[Array, Array]
    lines: Array  #: (k, D), unit rows


@dataclass(frozen=True, eq=False)
class PlantedRank:
    """``epsilon_rank(features, eps=eps)`` is this rank. No eigenvalue is within a factor of 1.5 of ``eps``."""

    features: Array
    eps: float
    rank: int


def _sizes(name: str, least: int, most: int) -> st.SearchStrategy[int]:
    if not all(isinstance(one, int) and not isinstance(one, bool) for one in (least, most)):
        raise InvalidArgument(f"min_{name} and max_{name} must be whole numbers, not {least!r} and {most!r}.")
    if not 1 <= least <= most:
        raise InvalidArgument(f"Expected 1 <= min_{name} <= max_{name}, but they are {least} and {most}.")
    return st.integers(least, most)


def activations(*, min_multiplicity: int = 1, max_multiplicity: int | None = None) -> st.SearchStrategy[str]:
    """Generate formulas of smooth activations that are 0 at 0. They shrink towards a plain power.

    By default the multiplicity is at most 4, or ``min_multiplicity`` if that is larger.

    >>> from hypothesis import find
    >>> find(activations(min_multiplicity=3), lambda _: True)
    'x^3'
    """
    usual_most = max(4, min_multiplicity) if isinstance(min_multiplicity, int) else 4
    orders = _sizes("multiplicity", min_multiplicity, usual_most if max_multiplicity is None else max_multiplicity)
    return orders.flatmap(lambda order: st.sampled_from(_formulas(order)))


def _formulas(order: int) -> list[str]:
    def power(k: int) -> str:
        return {0: "", 1: "x"}.get(k, f"x^{k}")

    others = [
        f"{power(order - own)} {base}".strip() for own in _BASES if own <= order for base in _BASES[own] if base != "x"
    ]
    return [power(order), *others]


def datasets(
    *, min_rows: int = 1, max_rows: int = 20, min_inputs: int = 1, max_inputs: int = 3, n_outputs: int = 1
) -> st.SearchStrategy[tuple[Array, Array]]:
    """Generate pairs (X, y) of whole numbers from −9 to 9, as floats. y is a vector unless there are several outputs.

    Ties, repeated rows and zeros are common, as they are where conjectures fail.

    >>> from hypothesis import find
    >>> find(datasets(), lambda data: data[1].sum() > 0)
    (array([[0.]]), array([1.]))
    """
    _sizes("rows", min_rows, max_rows)
    _sizes("outputs", n_outputs, n_outputs)

    def tables(inputs: int) -> st.SearchStrategy[list[list[int]]]:
        row = st.lists(st.integers(-_LARGEST, _LARGEST), min_size=inputs + n_outputs, max_size=inputs + n_outputs)
        return st.lists(row, min_size=min_rows, max_size=max_rows)

    def split(rows: list[list[int]]) -> tuple[Array, Array]:
        table = np.array(rows, dtype=float)
        return table[:, :-n_outputs], table[:, -1] if n_outputs == 1 else table[:, -n_outputs:]

    return _sizes("inputs", min_inputs, max_inputs).flatmap(tables).map(split)


def planted_lines(*, min_lines: int = 1, max_lines: int = 4) -> st.SearchStrategy[PlantedLines]:
    """Generate problems whose rows stand at right angles. From multiplicity 3 on, each row is then a line.

    >>> from hypothesis import find
    >>> find(planted_lines(min_lines=2), lambda _: True).lines.shape
    (2, 2)
    """

    def problem(activation: str, sizes: list[int], seed: int) -> PlantedLines:
        lines = _orthonormal(np.random.default_rng(seed), len(sizes), len(sizes))
        return PlantedLines(activation, (lines, np.array(sizes, dtype=float)), lines)

    _sizes("lines", min_lines, max_lines)
    targets = st.lists(st.sampled_from([1, -1, 2, -2, 3, -3]), min_size=min_lines, max_size=max_lines)
    return st.builds(problem, activations(min_multiplicity=3), targets, st.integers(0, 2**32))


def planted_ranks(*, min_width: int = 1, max_width: int = 15, n_rows: int = 40) -> st.SearchStrategy[PlantedRank]:
    """Generate the values of neurons on so many rows, with eigenvalues from 1e-12 to 10.

    >>> from hypothesis import find
    >>> find(planted_ranks(), lambda problem: problem.rank == 2).features.shape
    (40, 2)
    """

    def problem(decades: list[int], threshold: int, seed: int) -> PlantedRank:
        rng, values, eps = np.random.default_rng(seed), 10.0 ** np.array(decades), 3 * 10.0**threshold
        left, right = _orthonormal(rng, n_rows, len(values)), _orthonormal(rng, len(values), len(values))
        return PlantedRank(np.sqrt(n_rows * values) * left @ right, eps, int((values > eps).sum()))

    _sizes("width", min_width, max_width)
    if not (isinstance(n_rows, int) and n_rows >= max_width):
        raise InvalidArgument(f"n_rows must be a whole number, and at least max_width, not {n_rows!r}.")
    decades = st.lists(st.integers(*_DECADES), min_size=min_width, max_size=max_width)
    return st.builds(problem, decades, st.integers(_DECADES[0] - 1, _DECADES[1]), st.integers(0, 2**32))


def _orthonormal(rng: np.random.Generator, rows: int, columns: int) -> Array:
    return np.asarray(np.linalg.qr(rng.standard_normal((rows, columns)))[0])
