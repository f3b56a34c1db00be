"""Predict the directions that neurons condense on."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from condensation.analysis.data import DataLike, Target
from condensation.analysis.geometry import angles_between, length, representatives, unit, upright
from condensation.analysis.orientations._families import Family, families_of
from condensation.analysis.orientations._landscape import Landscape, Maxima
from condensation.analysis.orientations._notes import (
    doubts,
    estimate_doubts,
    no_order_doubt,
    race_doubts,
    remarks,
    unused_setting_notes,
)
from condensation.analysis.orientations._order import (
    at_deciding_order,
    is_cancelled,
    is_rounding,
    order_in_words,
    stronger_order,
)
from condensation.analysis.orientations._outlook import coupled_doubt, on_fewer_rows, outlook, unfitted_mean
from condensation.analysis.orientations._prediction import Prediction, ready_to_print
from condensation.analysis.orientations._scaling import landscape_of, rescaled
from condensation.analysis.orientations._shares import Tally
from condensation.analysis.orientations.solvers._climb import gaps
from condensation.analysis.orientations.solvers._closed_form import (
    MOST_LISTED_OUTPUTS,
    corner_maxima,
    linear_maxima,
    quadratic_maxima,
)
from condensation.analysis.orientations.solvers._plane_piecewise import arc_maxima
from condensation.analysis.orientations.solvers._plane_smooth import polynomial_maxima
from condensation.analysis.orientations.solvers._search import SAME, minibatch_lines, search_maxima, simulated_maxima
from condensation.analysis.orientations.solvers._simulation import destinations
from condensation.analysis.run import ALIGNED, LossLike, OptimizerLike, Setup, races_mean, read_setup
from condensation.core import CondensationError, Doubt, Seed, generator, shows_progress, warns_of_doubts
from condensation.multiplicity import ActivationLike

_NOTICEABLE_TURN = 1.0  # degrees by which the race with the mean must move a line to be taken into account


@shows_progress("predicting")
@warns_of_doubts
def predict_orientations(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    sample_weight: Any = None,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    bias: bool = True,
    output_bias: bool = False,
    width: int | None = None,
    init_std: float | None = None,
    batch_size: int | None = None,
    drop_last: bool = True,
    lr: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    adam_eps: float | None = None,
    rng: Seed = 0,
) -> Prediction:
    r"""Predict where the neurons of a two-layer network with small initial weights condense.

    With :math:`\sigma(z) \approx \sigma(0) + c z^p` and residuals :math:`r` frozen at their early value,
    the roots of Zhou et al.'s Eq. 9 are the critical points of :math:`F(w) = c\,\mathrm{mean}_i\,
    r_i (w \cdot x_i)^p` on the sphere. Neurons condense only on the local maxima of :math:`|F|`:
    over the sphere for ``optimizer="gd"``, and over the cube :math:`[-1, 1]^D` for ``"adam"`` and its
    like. With several outputs :math:`|F|` is the 2-norm or the 1-norm, and at a kink each side has its own :math:`c`.

    ``data`` is a tuple ``(X, y)``, a torch Dataset or DataLoader, or a DataFrame or file whose ``target``
    column (by default the last) is y. For ``loss="cross_entropy"``, y holds class labels or one-hot rows.
    ``bias`` and ``output_bias`` say which biases the network has.

    ``loss`` is a name, a torch loss module, or a function of the output and the target. It enters only through r,
    which is minus its gradient; ``sample_weight``, an array or a column, multiplies each row's. ``optimizer`` is a
    name, or a ``torch.optim`` instance, whose settings are read and which is never stepped.

    Where the data cancels the leading power, as XOR does, the first power that it does not cancel takes its place,
    and ``order`` names it. Maxima that form a circle or more are described in ``families``.

    With ``batch_size``, Adam moves coordinate k at :math:`g_k / \sqrt{g_k^2 + v s_k^2}`, where g is the gradient,
    s² its variance over the rows, and v = (N − B)/((N − 1)B). The lines are then the directions that this step
    keeps. ``drop_last=False`` counts a smaller last batch, as a DataLoader does by default.

    Without ``init_std`` the limit of small weights is taken. With it, and ``width``, the lines allow for a mean
    that is not fitted in time, and ``expected_angle`` says how close neurons will come to them. For that angle
    pass your own loss and optimiser, or give ``lr``, ``momentum``, ``weight_decay`` and ``adam_eps``. The name "mse"
    has a factor ½ here, and sums over the outputs; ``torch.nn.MSELoss()`` has torch's scale.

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
        sample_weight=sample_weight,
        bias=bias,
        output_bias=output_bias,
        width=width,
        init_std=init_std,
        batch_size=batch_size,
        drop_last=drop_last,
        lr=lr,
        momentum=momentum,
        weight_decay=weight_decay,
        adam_eps=adam_eps,
    )
    random = generator(rng)
    prediction = with_notes(with_orders_weighed(predict(setup, random), random), unused_setting_notes(setup))
    return ready_to_print(with_outlook(prediction, setup, random))


def with_doubts(prediction: Prediction, more: Iterable[str]) -> Prediction:
    return with_notes(prediction, map(Doubt, more))


def with_notes(prediction: Prediction, more: Iterable[str]) -> Prediction:
    """Add to the notes, in which all doubts come before the remarks."""
    notes = (*prediction.notes, *more)
    return replace(prediction, notes=tuple(sorted(notes, key=lambda note: not isinstance(note, Doubt))))


def predict(setup: Setup, rng: np.random.Generator, *, with_race: bool = True) -> Prediction:
    """Return the lines of the limit, or those of a run that loses the race with the mean."""
    limit = _lines_for(setup, rng)
    if limit._is_cancelled:
        limit = _past_leading_order(limit, setup, rng)
    strength = float(limit.strengths.max(initial=0))
    limit = replace(limit, _limit_strength=strength)
    if not (with_race and setup.optimizer.condenses):
        return limit
    if setup.init_std is None or setup.protocol in ("clock", "flow") or not races_mean(setup, strength):
        return with_doubts(limit, race_doubts(setup, strength))
    raced = _lines_for(replace(setup, unfitted_mean=unfitted_mean(setup, rng)), rng)
    angles = angles_between(raced.lines, limit.lines, signed=False)
    turn = float(angles.min(axis=1, initial=90.0).max(initial=0))
    if turn < _NOTICEABLE_TURN and raced.n_lines == limit.n_lines:
        return limit
    note = (
        "From this start the neurons grow up before the mean of the targets is fitted. These lines are an estimate "
        f"for the end of the initial stage, up to {turn:.0f}° from those of a tiny start, and they turn during it. "
        "Centre or scale down the targets to avoid that."
    )
    return replace(
        raced,
        complete=False,
        status="degenerate" if raced.status == "degenerate" else "estimate",
        notes=(*raced.notes, note) if turn < ALIGNED else (Doubt(note), *raced.notes),
        _limit_strength=strength,
        _is_raced=raced.status != "degenerate",
    )


def _past_leading_order(cancelled: Prediction, setup: Setup, rng: np.random.Generator) -> Prediction:
    deciding = at_deciding_order(setup)
    if deciding is None:
        return with_doubts(cancelled, [no_order_doubt(setup)])
    try:
        found = _lines_for(deciding, rng)
    except CondensationError as error:
        unknown = replace(cancelled, order=deciding.order, _is_cancelled=False)
        return with_doubts(unknown, [f"{order_in_words(deciding)} But its lines cannot be given. {error}"])
    return replace(found, notes=(order_in_words(deciding), *found.notes))


def with_orders_weighed(prediction: Prediction, rng: np.random.Generator) -> Prediction:
    """Say how good the lines of a coupled order are, or which order will lower the loss if theirs hardly can."""
    setup = prediction._setup
    assert setup is not None
    if setup.is_coupled and prediction.n_lines:
        return with_doubts(prediction, [coupled_doubt(setup, prediction.lines, prediction.undetermined, rng)])
    if stronger := stronger_order(setup, prediction.lines):
        return replace(prediction, notes=(stronger.in_words(), *prediction.notes), _stronger_order=stronger.setup.order)
    return prediction


def with_order_of(prediction: Prediction, setup: Setup) -> Setup:
    """Return the setup at the Taylor order that decides this prediction of it."""
    later_term = None if prediction._setup is None else prediction._setup.later_term
    return setup if later_term is setup.later_term else replace(setup, later_term=later_term)


def with_outlook(prediction: Prediction, setup: Setup, rng: np.random.Generator) -> Prediction:
    """Add how close neurons will come from the setup's initial scale, if it has one."""
    if setup.init_std is None or not prediction.n_lines:
        return prediction
    setup = with_order_of(prediction, setup)
    sample = on_fewer_rows(setup)
    target = prediction if sample is setup else predict(sample.leading, rng)  # a sample has lines of its own
    found = outlook(sample, target.lines, target.undetermined, rng)
    notes = (*prediction.notes, found.assumption) if found.assumption else prediction.notes
    prediction = replace(prediction, expected_angle=found.angle, notes=notes)
    return with_doubts(prediction, [found.doubt] if found.doubt else [])


def _lines_for(setup: Setup, rng: np.random.Generator) -> Prediction:
    landscape, log_factor = landscape_of(setup)
    optimizer = setup.optimizer
    maxima = (
        _solve(landscape, rng) if optimizer.condenses else Maxima(np.zeros((0, landscape.form.dim)), "-", False, True)
    )
    form = landscape.form
    _, heights, slopes = (landscape.summed if maxima.complete else landscape).slope(maxima.points)
    vanishes = optimizer.condenses and is_rounding(setup, landscape, maxima.points, heights) and is_cancelled(setup)
    if vanishes:
        maxima, heights, slopes = Maxima(maxima.points[:0], maxima.method, complete=True), heights[:0], slopes[:0]
    if form.sharp_kink:
        gap = np.full(len(heights), 1.0 if maxima.neurons is None else maxima.neurons.gap)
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
    if maxima.residuals is not None:
        residuals = maxima.residuals[order]
    degenerate = maxima.degenerate or vanishes or not (len(lines) or landscape.one_sided)
    neurons = maxima.neurons
    families: tuple[Family, ...] = ()
    if maxima.degenerate and not (vanishes or setup.batch_noise):
        neurons = neurons or destinations(landscape if landscape.span is None else landscape.span[0], rng)
        families = families_of(landscape, neurons, log_factor)
    is_open = landscape.undetermined | maxima.tied
    open_coordinates = [int(k) for k in np.flatnonzero(is_open) if k not in setup.frozen]
    seed = int(rng.integers(2**63))
    prediction = Prediction(
        activation=setup.term.activation,
        multiplicity=setup.term.multiplicity,
        optimizer=optimizer.name,
        loss=setup.loss.name,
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
        undetermined=() if vanishes else tuple(open_coordinates),
        notes=tuple(remarks(setup, maxima, len(lines))),
        _landscape=landscape,
        _neurons=neurons or seed,
        _setup=setup,
        _is_raised=setup.later_term is not None,
        _is_coupled=setup.is_coupled,
        _is_cancelled=vanishes,
        order=setup.order,
        families=families,
        _training=setup.method,
        batch_size=setup.batch_size,
    )
    if not optimizer.condenses:
        return replace(prediction, notes=setup.data.notes, _given_tally=Tally(np.zeros(0), 1.0, 0))
    if (len(lines) or families) and (reasons := estimate_doubts(setup)):
        prediction = replace(prediction, status="degenerate" if degenerate else "estimate", complete=False)
        prediction = with_doubts(prediction, reasons)
    return with_doubts(prediction, doubts(setup, prediction, maxima, vanishes))


def _solve(landscape: Landscape, rng: np.random.Generator) -> Maxima:
    form = landscape.form
    if landscape.span is not None:
        inner, axes = landscape.span
        found = _solve(inner, rng)
        return replace(found, points=found.points @ axes)
    if landscape.batch_noise:
        return minibatch_lines(landscape, rng)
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
