"""The distribution of a population's inputs, and the weighted points that stand for it."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from condensation.core import Array, DataError, SettingError, as_floats

_USUAL_ROWS, _MOST_NODES = 4096, 32  # that are taken where fewer would do, in all and on an axis
MOST_NUMBERS = 20_000_000  # rows × inputs
_FEW_INPUTS = 3  # so many get a whole grid, used or not, and so many unused ones get three nodes each


class Rule(NamedTuple):
    nodes: Array  # (n, dim)
    weights: Array  # (n,), which sum to 1
    n_nodes: int  # on each axis that the target uses; 0 for the user's own rule
    unused_degree: float  # up to which it is exact in the other inputs


@dataclass(frozen=True, eq=False)
class InputLaw:
    """Independent inputs, standard normal or uniform in a box, or else the user's own weighted points."""

    name: str
    dim: int
    box: Array | None = None  # (dim, 2)
    given: Rule | None = None

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        if self.given is not None:
            return np.asarray(self.given.nodes[rng.choice(len(self.given.nodes), count, p=self.given.weights)])
        shape = count, self.dim
        return rng.standard_normal(shape) if self.box is None else rng.uniform(self.box[:, 0], self.box[:, 1], shape)

    def moment(self, axis: int, power: int) -> sp.Expr:
        if self.box is None:
            return sp.S.Zero if power % 2 else sp.factorial2(power - 1)
        low, high = (sp.Rational(Fraction(repr(float(end)))) for end in self.box[axis])
        return (high ** (power + 1) - low ** (power + 1)) / ((power + 1) * (high - low))

    def rule(self, used: list[int], least: int, *, only: bool = False) -> Rule:
        """Return Gauss's product rule on the ``used`` axes, with ``least`` nodes on each, or more unless ``only``.

        Many other axes share the rows of one Hadamard matrix, so that their cost grows only with their number.
        """
        if self.given is not None:
            return self.given
        used = list(range(self.dim)) if self.dim <= _FEW_INPUTS else used
        unused = sorted(set(range(self.dim)) - set(used))
        is_grid = len(unused) <= _FEW_INPUTS
        n_others = 3 ** len(unused) if is_grid else 2 << (len(unused) - 1).bit_length()
        affordable = int((_USUAL_ROWS / n_others) ** (1 / (len(used) or 1)) + 1e-9)  # nodes on each used axis
        count = least if only else max(least, min(_MOST_NODES, affordable))
        if len(used) * math.log(count) + math.log(n_others * self.dim) > math.log(MOST_NUMBERS):
            raise DataError(
                f"A target of {len(used)} inputs in {self.dim} dimensions needs {count}^{len(used)} × {n_others} rows, "
                f"past the limit of {MOST_NUMBERS:,} numbers. Write it in fewer inputs, or use `Population.sample`."
            )
        own, own_weights = self._grid(len(used), count)
        others, other_weights = self._grid(len(unused), 3) if is_grid else self._design(len(unused), n_others)
        nodes = np.empty((len(own), n_others, self.dim))
        nodes[:, :, used], nodes[:, :, unused] = own[:, None], others
        if self.box is not None:
            nodes = self.box.mean(axis=1) + nodes * np.ptp(self.box, axis=1) / 2
        degree = math.inf if not unused else 5 if is_grid else 3
        return Rule(nodes.reshape(-1, self.dim), np.outer(own_weights, other_weights).ravel(), count, degree)

    def _grid(self, n_axes: int, count: int) -> tuple[Array, Array]:
        from scipy.special import roots_hermitenorm, roots_legendre

        nodes, weights = (roots_hermitenorm if self.box is None else roots_legendre)(count)
        index = np.indices([count] * n_axes).reshape(n_axes, count**n_axes).T
        return nodes[index], (weights / weights.sum())[index].prod(axis=1)

    def _design(self, n_axes: int, n_rows: int) -> tuple[Array, Array]:
        from scipy.linalg import hadamard

        signs = hadamard(n_rows // 2)[:, :n_axes]
        return np.vstack([signs, -signs]) * (1.0 if self.box is None else 3**-0.5), np.full(n_rows, 1 / n_rows)


def as_box(domain: Any, name: str = "domain") -> Array:
    """Return (d, 2) limits from one interval (low, high) or a list of them."""
    box = np.atleast_2d(as_floats(f"`{name}`", domain))
    if box.ndim != 2 or box.shape[1] != 2 or not len(box) or not (box[:, 0] < box[:, 1]).all():
        raise SettingError(f"`{name}` must be (low, high) with low < high, or a list of such pairs, not {domain!r}.")
    return box


def read_law(inputs: Any, dim: int | None, usual_dim: int | None) -> InputLaw:
    """``usual_dim`` counts where neither ``dim`` nor ``inputs`` tells the number of inputs."""
    if isinstance(inputs, str | None) and inputs not in ("normal", "uniform"):
        raise SettingError(f"`inputs` must be 'normal', 'uniform', a box or a Quadrature, not {inputs!r}.")
    if hasattr(inputs, "nodes"):
        rule = Rule(inputs.nodes, inputs.weights / inputs.weights.sum(), 0, math.inf)
        law = InputLaw(f"{inputs.rule} rule", inputs.nodes.shape[1], given=rule)
    else:
        name = inputs if isinstance(inputs, str) else "box"
        box = None if name == "normal" else as_box((-1, 1) if name == "uniform" else inputs, "inputs")
        count = len(box) if box is not None and len(box) > 1 else dim or usual_dim
        if count is None:
            raise SettingError("A function does not tell how many inputs it takes. Give `dim`.")
        law = InputLaw(name, count, None if box is None else np.broadcast_to(box, (count, 2)))
    if dim not in (None, law.dim):
        raise SettingError(f"`inputs` has {law.dim} dimensions, but `dim` is {dim}. Leave out `dim`.")
    return law
