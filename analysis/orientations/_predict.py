"""Predict the directions that neurons condense on."""

import numpy as np

from condensation.analysis._checks import Array, Seed, check_choice, check_count, check_positive, generator
from condensation.analysis._data import DataLike, Target, as_dataset
from condensation.analysis.orientations._binary import binary_maxima
from condensation.analysis.orientations._climb import gaps
from condensation.analysis.orientations._closed import linear_maxima, quadratic_maxima
from condensation.analysis.orientations._geometry import length, unit, upright
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.analysis.orientations._prediction import Prediction
from condensation.analysis.orientations._problem import Problem, rescaled
from condensation.analysis.orientations._search import search_maxima
from condensation.multiplicity import leading_term
from condensation.multiplicity._activation import ActivationLike
from condensation.multiplicity._errors import doubt

_SLOW_GAP = 0.05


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
    r_i (w \cdot x_i)^p` on the sphere. Neurons condense only on the local maxima of :math:`|F|`.

    ``data`` is a tuple ``(X, y)``, a torch Dataset or DataLoader, or a DataFrame or file whose ``target``
    column (by default the last) is y. ``bias`` and ``output_bias`` say which biases the network has.
    ``width`` and ``init_std`` matter only where σ(0) ≠ 0; without them the limit of small weights is taken.

    >>> x = np.linspace(-1, 1.5, 40)
    >>> predict_orientations("x^2 tanh(x)", (x, np.sin(3 * x) + np.sin(6 * x) / 2)).lines.round(4)
    array([[ 0.6035, -0.7974],
           [ 0.9669,  0.255 ],
           [ 0.4095,  0.9123]])
    """
    return predict(pose(act, data, target, optimizer, loss, bias, output_bias, width, init_std), generator(rng))


def pose(
    act: ActivationLike,
    data: DataLike,
    target: Target = None,
    optimizer: str = "gd",
    loss: str = "mse",
    bias: bool = True,
    output_bias: bool = False,
    width: int | None = None,
    init_std: float | None = None,
) -> Problem:
    """Check the arguments that prediction and verification share."""
    check_choice("optimizer", optimizer, ("gd",))
    check_choice("loss", loss, ("mse",))
    check_count("width", width, optional=True)
    check_positive("init_std", init_std, optional=True)
    term = leading_term(act)
    return Problem(term, as_dataset(data, target=target), bool(bias), bool(output_bias), width, init_std)


def predict(problem: Problem, rng: np.random.Generator) -> Prediction:
    landscape, log_factor = problem.landscape()
    maxima = _solve(landscape, rng)
    points = maxima.points[np.argsort(-landscape.height(maxima.points), kind="stable")]
    lines = upright(unit(points)) if landscape.symmetric else unit(points)
    both = np.stack([lines, -lines + 0.0], axis=1).reshape(-1, lines.shape[1])
    _, heights, slopes = landscape.slope(lines)
    gap = np.ones(len(lines)) if problem.order == 1 else np.maximum(gaps(landscape, lines)[0], 0)
    strengths = rescaled(heights, log_factor)
    vanishes = not len(lines) and not maxima.degenerate and _vanishes(landscape, rng)
    degenerate = maxima.degenerate or vanishes
    return Prediction(
        activation=problem.term.activation,
        multiplicity=problem.term.multiplicity,
        optimizer="gd",
        coordinates=problem.coordinates,
        outputs=problem.data.outputs,
        lines=lines,
        orientations=both if landscape.symmetric else lines,
        strengths=strengths,
        gaps=gap,
        residuals=length(slopes) / (problem.order * heights),
        status="degenerate" if degenerate else "exact" if maxima.complete else "search",
        method=maxima.method,
        complete=maxima.complete and not degenerate,
        undetermined=(),
        notes=(*map(doubt, _doubts(problem, maxima, vanishes, gap)), *_remarks(problem, maxima)),
        _landscape=landscape,
        _seed=int(rng.integers(2**63)),
    )


def _solve(landscape: Landscape, rng: np.random.Generator) -> Maxima:
    form = landscape.form
    if form.dim == 1:
        ends = np.array([[1.0]] if landscape.symmetric else [[1.0], [-1.0]])
        return Maxima(ends[landscape.height(ends) > form.noise(ends)], "the only line", complete=True)
    if form.order == 1:
        return linear_maxima(landscape)
    if form.order == 2:
        return quadratic_maxima(landscape)
    if form.dim == 2:
        return binary_maxima(landscape)
    return search_maxima(landscape, rng)


def _vanishes(landscape: Landscape, rng: np.random.Generator) -> bool:
    """Tell F ≡ 0 from an F that is merely nowhere positive."""
    w = unit(rng.standard_normal((16, landscape.form.dim)))
    return not landscape.one_sided or bool((landscape.height(w) >= -landscape.form.noise(w)).all())


def _doubts(problem: Problem, maxima: Maxima, vanishes: bool, gap: Array) -> list[str]:
    doubts = list(maxima.doubts)
    if vanishes:
        doubts.append(
            "The problem is degenerate: F is zero up to rounding, so the leading term picks no direction. "
            "Constant or symmetric data does this; try an activation of another multiplicity."
        )
    elif maxima.degenerate:
        doubts.append(
            "The problem is degenerate: F has maxima that are not isolated (tied eigenvalues, or a circle of "
            "maxima). Neurons spread over them, and they are not listed. A symmetry of the data does this."
        )
    elif not len(gap):
        doubts.append("No neuron grows: the offset gives all output weights a sign for which a·F is never positive.")
    if len(gap) and gap.min() < _SLOW_GAP:
        doubts.append(
            f"Line {gap.argmin() + 1} has a small gap ({gap.min():.2g}), so neurons align with it slowly: "
            "their angle to it falls only as growth^(−gap)."
        )
    if problem.jolt > 0.01:
        doubts.append(
            f"At width {problem.width}, fitting the mean in small steps moves the pre-activations by about "
            f"{problem.jolt:.1g}, which bends the lines. Centre or scale down the targets, or widen the layer."
        )
    return doubts


def _remarks(problem: Problem, maxima: Maxima) -> list[str]:
    remarks = []
    if not maxima.complete and not maxima.doubts:
        remarks.append("These lines come from a search, so one that attracts very few neurons may be missing.")
    if problem.fits_mean:
        remarks.append("The network fits the mean of the targets first, so the residuals are centred.")
    if problem.one_sided:
        remarks.append("σ(0) ≠ 0, so fitting the mean gives all output weights one sign, and only that side grows.")
    elif problem.shift.any():
        remarks.append("At this width and initial scale, output weights of both signs occur in spite of σ(0) ≠ 0.")
    if len(maxima.points) > problem.order:
        remarks.append("There are more lines than the 2p rule allows. That rule is no bound in this case.")
    return remarks
