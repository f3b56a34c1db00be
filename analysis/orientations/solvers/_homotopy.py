"""All fixed points for p ≥ 3, by following the roots of a diagonal form to those of F.

A generic form has ((p − 1)^D − 1)/(p − 2) fixed lines over the complex numbers (Cartwright and Sturmfels).
So has a diagonal one, whose lines are known, so each line takes one path and no path is wasted.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from condensation.analysis.geometry import representatives, unit
from condensation.analysis.orientations._form import Form
from condensation.core import Array, Mask, SettingError

Complex: TypeAlias = NDArray[np.complexfloating[Any, Any]]

MOST_PATHS = 5000
_ATTEMPTS = 3
_SINGULAR = 1e-10  # reciprocal condition number below which a root is not simple


@dataclass(frozen=True, eq=False)
class Ends:
    simple: Array  # the real simple roots, unit rows
    singular: Array  # real roots that are repeated or not isolated
    found: int  # distinct simple roots, complex ones too
    expected: int


def count_paths(order: int, dim: int) -> int:
    """Return the number of fixed lines of a generic form, or refuse it if it passes the limit."""
    count: int = ((order - 1) ** dim - 1) // (order - 2)
    if count > MOST_PATHS:
        shown = str(count) if count < 10**15 else f"about 1e{math.log10(count):.0f}"
        raise SettingError(
            f"Multiplicity {order} in {dim} dimensions has {shown} "
            f"fixed lines, past the limit of {MOST_PATHS:,}. Use fewer inputs, or `predict_orientations` for the "
            "lines that attract."
        )
    return count


class _System:
    """(1 − t)·d∘x^(p−1) + t·A(x)x = λx, where A(x) = Σ rᵢ(x·xᵢ)^(p−2)xᵢxᵢᵀ. A point is the row (x, λ)."""

    def __init__(self, form: Form) -> None:
        self.p, self.dim = form.order, form.dim
        picks = itertools.combinations_with_replacement(range(self.dim), self.p - 2)
        self.exponents = np.array([np.bincount(pick, minlength=self.dim) for pick in picks])
        ways = [math.factorial(self.p - 2) / math.prod(map(math.factorial, row)) for row in self.exponents]
        tensor = np.zeros((len(ways), self.dim, self.dim))
        for rows, x in form.x.pieces(max(len(ways), self.dim**2)):
            tensor += x.second_moments(self.monomials(x.dense()).real.T * form.r[rows].T)
        tensor *= np.array(ways)[:, None, None]
        probe = self.monomials(unit(np.random.default_rng(0).standard_normal((32, self.dim)))).real
        size = np.linalg.norm(probe @ tensor.reshape(len(ways), -1), axis=1).mean()
        self.tensor = (tensor.reshape(len(ways), -1) / (size or 1.0)).astype(complex)
        self.diagonal = np.ones(self.dim, dtype=complex)

    def monomials(self, x: Array | Complex) -> Complex:
        if self.p == 3:
            return np.asarray(x, dtype=complex)
        powers = np.ones((self.p - 1, *x.T.shape), dtype=complex)
        for k in range(1, self.p - 1):
            powers[k] = powers[k - 1] * x.T
        return np.asarray(powers[self.exponents, np.arange(self.dim)].prod(axis=1).T)

    def starts(self, rng: np.random.Generator) -> Complex:
        """Draw a new diagonal form, and return its roots: each xⱼ is 0 or solves dⱼ·xⱼ^(p−2) = λ."""
        self.diagonal = np.exp(2j * np.pi * rng.random(self.dim))
        choices = [0, *np.exp(2j * np.pi * np.arange(self.p - 2) / (self.p - 2))]
        rests = (itertools.product(choices, repeat=self.dim - k - 1) for k in range(self.dim))
        x = np.array([(*[0] * k, 1, *rest) for k, group in enumerate(rests) for rest in group])
        return self.normalised(np.column_stack([x * self.diagonal ** (-1 / (self.p - 2)), np.ones(len(x))]))

    def normalised(self, y: Complex, phase: Complex | float = 1.0) -> Complex:
        size = phase * np.linalg.norm(y[:, :-1], axis=1, keepdims=True)
        return np.hstack([y[:, :-1] / size, y[:, -1:] / size ** (self.p - 2)])

    def linearised(self, y: Complex, t: Array) -> tuple[Complex, Complex]:
        """Return the Jacobian, with a last row that keeps steps across x, and the misfit beside its t-derivative."""
        x, d, t = y[:, :-1], self.dim, t[:, None]
        a = (self.monomials(x) @ self.tensor).reshape(-1, d, d)
        start = self.diagonal * x ** (self.p - 2)
        target = (a @ x[:, :, None])[:, :, 0]
        jacobian, sides = np.zeros((len(y), d + 1, d + 1), dtype=complex), np.zeros((len(y), d + 1, 2), dtype=complex)
        np.multiply(a, (self.p - 1) * t[:, :, None], out=jacobian[:, :d, :d])
        jacobian.reshape(len(y), -1)[:, : -1 : d + 2] += (self.p - 1) * (1 - t) * start - y[:, -1:]
        jacobian[:, :d, d], jacobian[:, d, :d] = -x, x.conj()
        sides[:, :d, 1] = target - start * x
        sides[:, :d, 0] = t * sides[:, :d, 1] + (start - y[:, -1:]) * x
        return jacobian, sides

    def moves(self, y: Complex, t: Array) -> tuple[Complex, Complex]:
        """Return the Newton step and the path's tangent."""
        jacobian, sides = self.linearised(y, t)
        try:
            solved = np.linalg.solve(jacobian, sides)
        except np.linalg.LinAlgError:
            solved = np.linalg.pinv(np.nan_to_num(jacobian)) @ sides
        return -solved[:, :, 0], -solved[:, :, 1]


def all_roots(form: Form, rng: np.random.Generator) -> Ends:
    expected, system = count_paths(form.order, form.dim), _System(form)
    simple, rest = np.empty((0, form.dim), dtype=complex), np.empty((0, form.dim), dtype=complex)
    for attempt in range(_ATTEMPTS):  # a path that jumped to another loses a root, which new paths recover
        with np.errstate(all="ignore"):
            x, regular, solved = _finish(system, _track(system, system.starts(rng), 0.02 / 5**attempt))
        before, simple, rest = len(simple), _distinct(np.vstack([simple, x[regular]])), x[solved & ~regular]
        if len(simple) in (expected, before):
            break
    singular = _real(rest, 1e-3)
    singular = singular[np.unique(representatives(singular, 1e-2, signed=False))]
    return Ends(_real(simple, 1e-8), singular, len(simple), expected)


def _track(system: _System, y: Complex, tolerance: float) -> Complex:
    """Follow each path with its own step: a cubic through its last two points predicts, two Newton steps correct."""
    t, step, span = np.zeros(len(y)), np.full(len(y), 0.01), np.ones(len(y))
    tangent = system.moves(y, t)[1]
    bend, twist, i = np.zeros_like(y), np.zeros_like(y), np.arange(len(y))
    for _ in range(3000):
        h = np.minimum(step[i], 1 - t[i])[:, None]
        s = h / span[i, None]
        guess = y[i] + h * (tangent[i] + s * (bend[i] + s * twist[i]))
        # Newton steps leave a point's length and phase alone, so errors in those would build up.
        guess = system.normalised(guess, np.exp(1j * np.angle((y[i, :-1].conj() * guess[:, :-1]).sum(axis=1)))[:, None])
        first = system.moves(guess, t[i] + h[:, 0])[0]
        second, slope = system.moves(guess + first, t[i] + h[:, 0])
        error, left = np.abs(first).max(axis=1), np.abs(second).max(axis=1)
        good = (error < tolerance) & (left < 0.05 * error + 1e-11)
        pace = (tolerance / 4 / (error + 1e-300)) ** 0.25
        step[i] = h[:, 0] * np.where(
            good, np.clip(np.fmin(pace, ((0.015 * error + 3e-12) / left) ** 0.25), 0.6, 2), 0.5
        )
        j, end, slope, h = i[good], (guess + first + second)[good], slope[good], h[good]
        chord = (end - y[j]) / h
        bend[j], twist[j] = tangent[j] + 2 * slope - 3 * chord, tangent[j] + slope - 2 * chord
        y[j], tangent[j], span[j], t[j] = end, slope, h[:, 0], t[j] + h[:, 0]
        i = i[(t[i] < 1 - 1e-15) & (step[i] > 1e-14)]
        if not len(i):
            break
    return y


def _finish(system: _System, y: Complex) -> tuple[Complex, Mask, Mask]:
    """Polish at t = 1. Return the directions, which of them are simple roots, and which are roots at all."""
    one = np.ones(len(y))
    for _ in range(3):
        move = system.moves(y := system.normalised(y), one)[0]
        y = y + np.where(np.abs(move).max(axis=1, keepdims=True) < 1e-2, move, 0)
    y = system.normalised(y)
    jacobian, sides = system.linearised(y, one)
    size = np.linalg.svd(jacobian, compute_uv=False)
    # At a simple root the next Newton step is far shorter than the distance to any other root.
    regular = (size[:, -1] > _SINGULAR * size[:, 0]) & (
        np.abs(move).max(axis=1) < 1e-3 * size[:, -1] / size[:, 0] + 1e-9
    )
    regular &= np.abs(move).max(axis=1) < 1e-7
    return y[:, :-1], regular, np.abs(sides[:, :, 0]).max(axis=1) < 1e-8


def _distinct(x: Complex) -> Complex:
    repeated = np.zeros(len(x), dtype=bool)
    for start in range(0, len(x), 256):
        cosines = np.abs(x[start : start + 256].conj() @ x.T)
        repeated |= np.triu(cosines > 1 - 1e-13, start + 1).any(axis=0)
    return x[~repeated]


def _real(x: Complex, tolerance: float) -> Array:
    x = x * np.exp(-0.5j * np.angle((x * x).sum(axis=1, keepdims=True)))
    return unit(x.real[np.linalg.norm(x.imag, axis=1) < tolerance])
