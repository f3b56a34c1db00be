"""Predict the directions that neurons condense on."""

import numpy as np

from condensation.analysis.data import DataLike, Target
from condensation.analysis.geometry import length, representatives, unit, upright
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.analysis.orientations._notes import doubts, remarks
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.orientations._scaling import landscape_of, rescaled
from condensation.analysis.orientations.solvers._climb import gaps
from condensation.analysis.orientations.solvers._closed_form import (
    MOST_LISTED_OUTPUTS,
    corner_maxima,
    linear_maxima,
    quadratic_maxima,
)
from condensation.analysis.orientations.solvers._plane_piecewise import arc_maxima
from condensation.analysis.orientations.solvers._plane_smooth import polynomial_maxima
from condensation.analysis.orientations.solvers._search import SAME, search_maxima, simulated_maxima
from condensation.analysis.run import Setup, read_setup
from condensation.core import Seed, generator, warned
from condensation.multiplicity import ActivationLike


def predict_orientations(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    optimizer: str = "gd",
    loss: str = "mse",
    bias: bool = True,
    output_bias: bool = False,
    width: int | None = None,
    init_std: float | None = None,
    rng: Seed = 0,
) -> Prediction:
    r"""Predict where the neurons of a two-layer network with small initial weights condense.

    With :math:`\sigma(z) \approx \sigma(0) + c z^p` and residuals :math:`r` frozen at their early value,
    the roots of Zhou et al.'s Eq. 9 are the critical points of :math:`F(w) = c\,\mathrm{mean}_i\,
    r_i (w \cdot x_i)^p` on the sphere. Neurons condense only on the local maxima of :math:`|F|`:
    over the sphere for ``optimizer="gd"``, and over the cube :math:`[-1, 1]^D` for ``"adam"``. With
    several outputs :math:`|F|` is the 2-norm or the 1-norm, and at a kink each side has its own :math:`c`.

    ``data`` is a tuple ``(X, y)``, a torch Dataset or DataLoader, or a DataFrame or file whose ``target``
    column (by default the last) is y. For ``loss="cross_entropy"``, y holds class labels or one-hot rows.
    ``bias`` and ``output_bias`` say which biases the network has.
    ``width`` and ``init_std`` matter only where σ(0) ≠ 0; without them the limit of small weights is taken.

    >>> x = np.linspace(-1, 1.5, 40)
    >>> predict_orientations("x^2 tanh(x)", (x, np.sin(3 * x) + np.sin(6 * x) / 2)).lines.round(4)
    array([[ 0.6035, -0.7974],
           [ 0.9669,  0.255 ],
           [ 0.4095,  0.9123]])
    """
    setup = read_setup(
        act,
        data,
        target=target,
        optimizer=optimizer,
        loss=loss,
        bias=bias,
        output_bias=output_bias,
        width=width,
        init_std=init_std,
    )
    return predict(setup, generator(rng))


def predict(setup: Setup, rng: np.random.Generator) -> Prediction:
    landscape, log_factor = landscape_of(setup)
    maxima = _solve(landscape, rng)
    form = landscape.form
    # For p ≤ 2 the compact form is exact, and spares a pass over the data.
    _, heights, slopes = (landscape.compact if form.order <= 2 and maxima.complete else landscape).slope(maxima.points)
    if form.sharp_kink:
        gap = np.ones(len(heights))
    else:
        gap = gaps(landscape, maxima.points)[0] if maxima.gaps is None else maxima.gaps
    order = np.argsort(-heights, kind="stable")
    directions = unit(maxima.points[order]) + 0.0
    # Both sides of a line can be maxima of different heights. The line has the higher one's figures.
    first = np.unique(representatives(directions, SAME / 100, signed=False))
    lines = upright(directions[first]) if landscape.symmetric else directions[first]
    order = order[first]
    both = np.stack([lines, -lines + 0.0], axis=1).reshape(-1, form.dim)
    gap = np.clip(gap[order], 0, 1)
    residuals = length(slopes[order]) / (setup.order * heights[order])
    vanishes = not len(lines) and not maxima.degenerate and _vanishes(landscape, rng)
    degenerate = maxima.degenerate or vanishes
    return Prediction(
        activation=setup.term.activation,
        multiplicity=setup.term.multiplicity,
        optimizer=setup.optimizer,
        loss=setup.loss,
        coordinates=setup.coordinates,
        outputs=setup.data.outputs,
        lines=lines,
        orientations=both if landscape.symmetric else directions,
        strengths=rescaled(heights[order], log_factor),
        gaps=gap,
        residuals=np.full(len(lines), np.nan) if form.sharp_kink else residuals,
        status="degenerate" if degenerate else "exact" if maxima.complete else "search",
        method=maxima.method,
        complete=maxima.complete and not degenerate,
        undetermined=() if vanishes else tuple(map(int, np.flatnonzero(landscape.undetermined))),
        notes=(*map(warned, doubts(setup, landscape, maxima, vanishes, gap)), *remarks(setup, maxima, len(lines))),
        _landscape=landscape,
        _seed=int(rng.integers(2**63)),
    )


def _solve(landscape: Landscape, rng: np.random.Generator) -> Maxima:
    form = landscape.form
    if form.order == 1 and not form.kink and (not landscape.on_cube or form.outputs <= MOST_LISTED_OUTPUTS):
        return corner_maxima(landscape) if landscape.on_cube else linear_maxima(landscape)
    if (~landscape.undetermined).sum() <= 1:
        ends = np.outer([1.0] if landscape.symmetric else [1.0, -1.0], ~landscape.undetermined)
        return Maxima(ends[landscape.height(ends) > form.noise(ends)], "the only line", complete=True)
    polynomial = not (form.kink or landscape.on_cube or form.outputs > 1)
    if polynomial and form.order == 2:
        return quadratic_maxima(landscape)
    if form.dim == 2 and form.sharp_kink and landscape.on_cube:
        return simulated_maxima(landscape, rng, arc_maxima(landscape))
    if form.dim == 2:
        return polynomial_maxima(landscape) if polynomial else arc_maxima(landscape)
    return simulated_maxima(landscape, rng) if form.sharp_kink else search_maxima(landscape, rng)


def _vanishes(landscape: Landscape, rng: np.random.Generator) -> bool:
    """Tell F ≡ 0 from an F that is merely nowhere positive."""
    w = unit(rng.standard_normal((16, landscape.form.dim)))
    return bool((length(landscape.form.values(w)) <= landscape.form.noise(w)).all()) or not landscape.one_sided
