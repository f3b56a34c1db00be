"""Built-in problems, named ``sample:NAME`` wherever data is expected."""

from collections.abc import Callable

import numpy as np

from condensation.core import Array


def _fig5() -> tuple[Array, Array]:
    """Zhou et al., Fig. 5: sin 3x + sin(6x)/2 at 40 evenly spaced points of [−1, 1.5]."""
    x = np.linspace(-1, 1.5, 40)
    return x, np.sin(3 * x) + np.sin(6 * x) / 2


def _fig3() -> tuple[Array, Array]:
    """Zhou et al., Fig. 3: Σ 3.5 sin(5xₖ + 1) at 80 random points of [−4, 2]⁵."""
    x = np.random.default_rng(0).uniform(-4, 2, (80, 5))
    return x, 3.5 * np.sin(5 * x + 1).sum(axis=1)


def _six_lines() -> tuple[Array, Array]:
    """Six points in 5 dimensions whose rows (x, 1) are orthogonal, with y = 1."""
    basis = np.linalg.qr(np.column_stack([np.ones(6), np.eye(6)[:, :5]]))[0]
    return np.sqrt(6) * basis[:, 1:], np.ones(6)


def _three_cosines() -> tuple[Array, Array]:
    """Yang et al., Example 2.1: cos x + cos 2x + cos 30x at 250 evenly spaced points of [−1, 1]."""
    x = np.linspace(-1, 1, 250)
    return x, np.cos(x) + np.cos(2 * x) + np.cos(30 * x)


def _ripples() -> tuple[Array, Array]:
    """Yang et al., Example 4.3: cos x cos y + cos 10x cos 10y on a 60 × 60 grid of [−1, 1]²."""
    x = np.stack(np.meshgrid(*[np.linspace(-1, 1, 60)] * 2), axis=-1).reshape(-1, 2)
    return x, np.cos(x).prod(axis=1) + np.cos(10 * x).prod(axis=1)


SAMPLES: dict[str, Callable[[], tuple[Array, Array]]] = {
    "fig5": _fig5,
    "fig3": _fig3,
    "six-lines": _six_lines,
    "three-cosines": _three_cosines,
    "ripples": _ripples,
}
