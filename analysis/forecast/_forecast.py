"""Forecast a run: settings become starts, a start becomes a course, and a course becomes plateaus."""

import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np

from condensation.analysis.data import DataLike, Target, scale_doubts
from condensation.analysis.engine import Course, Network, follow
from condensation.analysis.forecast._curve import curve_fields, read_steps, require_rate, stairs_of, without_long_tail
from condensation.analysis.forecast._initial import Weights, read_initial
from condensation.analysis.forecast._plateaus import describe_plateaus, rank_at
from condensation.analysis.forecast._result import Forecast
from condensation.analysis.forecast._seeds import goal_from, representative_starts, spread_of
from condensation.analysis.forecast._words import course_notes, lost_digits_doubt, stall_doubt
from condensation.analysis.rank import DEFAULT_EPS
from condensation.analysis.run import MEAN, LossLike, OptimizerLike, Setup, read_loss, read_setup
from condensation.core import (
    BLOCK,
    EPS,
    Doubt,
    Interrupted,
    Seed,
    SettingError,
    check_count,
    check_positive,
    doubts_among,
    generator,
    precision_of,
    progress,
    shows_progress,
    warns_of_doubts,
)
from condensation.multiplicity import ActivationLike

_MOST_WEIGHTS = 100_000
_MOST_ACTIVATIONS = 10_000_000  # width × rows
_MOST_RUNS = 999
_FEWEST_RUNS = 9  # of fewer, even the least and the greatest hold under 80% between them
_HASTY_RANKS = 20  # that are measured after Ctrl-C


@shows_progress("forecasting")
@warns_of_doubts
def forecast(
    act: ActivationLike,
    data: DataLike,
    *,
    lr: float | None = None,
    width: int | None = None,
    init_std: float | None = None,
    initial: Any = None,
    steps: int | None = None,
    target: Target = None,
    sample_weight: Any = None,
    optimizer: OptimizerLike = "gd",
    loss: LossLike = "mse",
    bias: bool = True,
    output_bias: bool = False,
    momentum: float | None = None,
    weight_decay: float | None = None,
    adam_eps: float | None = None,
    eps: float = DEFAULT_EPS,
    n_runs: int = 9,
    rng: Seed = 0,
) -> Forecast:
    r"""Forecast when each plateau of a two-layer network ends, at what loss, and along which lines.

    The run is that of a plain torch loop on full batches. ``optimizer`` is a name with ``lr`` and its other settings,
    or your ``torch.optim`` instance. Every ``loss`` has torch's own scale here, "mse" too. Where the weights change
    slowly, descent follows :math:`d\theta/dk = -\mathrm{lr}\,\nabla L/(1 - \mathrm{momentum})`, which is integrated in
    long strides. Elsewhere the optimiser's own steps are taken. For an optimiser without such a flow, as Adam is, the
    forecast stops at the end of the first plateau. Without ``steps`` it goes on until no further drop is in sight.

    ``initial`` is a two-layer torch model, or ``(W, a)`` with W of shape (width, D), the bias last, and a of shape
    (width,) or (width, K); a third entry is the output's bias. From ``width`` and ``init_std`` instead, the forecast
    is that of a typical Gaussian start, and ``spread`` comes from ``n_runs`` starts. ``n_runs=1`` is quickest.

    >>> x = np.linspace(-1, 1, 20)
    >>> run = forecast("x^2", (x, x**2), lr=0.1, initial=([[1e-6]], [1e-6]), bias=False)
    >>> f"{run.escape_step:.2g}", len(run.plateaus)
    ('1.3e+07', 1)
    """
    check_positive("eps", eps, or_zero=True)
    steps, most_passes = read_steps(steps)
    _check_start(width, init_std, initial, n_runs)
    setup = read_setup(
        act,
        data,
        target=target,
        optimizer=optimizer,
        loss=read_loss(loss, mse=MEAN),
        sample_weight=sample_weight,
        bias=bias,
        output_bias=output_bias,
        width=width,
        init_std=init_std,
        lr=lr,
        steps=steps,
        momentum=momentum,
        weight_decay=weight_decay,
        adam_eps=adam_eps,
    )
    require_rate(setup.optimizer)
    given = None
    if initial is not None:
        setup, given = read_initial(initial, setup, optimizer)
    _check_size(setup)
    if setup.data.x.size > BLOCK:  # so large an array is still the caller's own, and a forecast is checked later
        setup = copy.deepcopy(setup)
    network, random = Network(setup), generator(rng)
    is_coarse = hasattr(initial, "parameters") and precision_of(next(initial.parameters())) > EPS
    with np.errstate(all="ignore"):
        try:
            starts = [network.joined(*given)] if given else representative_starts(network, most_passes, n_runs, random)
            typical = starts.pop(len(starts) // 2)
            goal = goal_from(network, typical, most_passes)
            if not setup.optimizer.has_flow:
                goal = replace(goal, level=goal.escape_level)
            course = follow(network, setup.optimizer, typical, goal)
        except Interrupted as stop:
            course = cast(Course, stop.partial)
        try:
            result = _forecast_of(network, course, eps, random, is_coarse=is_coarse)
        except KeyboardInterrupt:
            result = _forecast_of(network, replace(course, stop="interrupted"), eps, random, is_coarse=is_coarse)
        if result.stop == "interrupted":
            raise Interrupted(result)
        if not starts:
            is_cut_short = given is None and n_runs > 1
            note = "There is no range over starts, as the first plateau of even one could not be followed to its end."
            return replace(result, notes=(*result.notes, note)) if is_cut_short else result
        levels = [plateau.drop_loss for plateau in result.plateaus if plateau.drop_loss is not None]
        try:
            return replace(result, spread=spread_of(network, most_passes, course, starts, levels))
        except KeyboardInterrupt:
            raise Interrupted(result) from None


def _check_start(width: int | None, init_std: float | None, initial: Any, n_runs: int) -> None:
    if initial is None and (width is None or init_std is None):
        raise SettingError("A forecast needs a start. Give both `width` and `init_std`, or the weights as `initial`.")
    if initial is not None and (width is not None or init_std is not None):
        raise SettingError("`initial` already sets the width and the weights. Leave out `width` and `init_std`.")
    check_count("n_runs", n_runs, most=_MOST_RUNS)
    if 1 < n_runs < _FEWEST_RUNS:
        raise SettingError(f"An 80% range needs {_FEWEST_RUNS} runs or more. Raise `n_runs`, or give 1 for no range.")


def _check_size(setup: Setup) -> None:
    assert setup.width is not None
    rows, width = len(setup.data.x), int(setup.width)
    n_weights = width * (len(setup.coordinates) + setup.data.y.shape[1])
    if n_weights > _MOST_WEIGHTS or width * rows > _MOST_ACTIVATIONS:
        raise SettingError(
            f"{width:,} neurons with {n_weights:,} weights on {rows:,} rows pass a forecast's limit of "
            f"{_MOST_WEIGHTS:,} weights or {_MOST_ACTIVATIONS:,} neurons × rows. Use fewer neurons, inputs or rows."
        )


def _forecast_of(network: Network, whole: Course, eps: float, rng: np.random.Generator, *, is_coarse: bool) -> Forecast:
    setup = network.setup
    course, fields = without_long_tail(whole), curve_fields(setup.optimizer, whole)
    stairs, initial = stairs_of(course), course.points[0].weights
    notes = [*map(Doubt, scale_doubts(setup.data)), *course_notes(setup.optimizer, course, stairs), *setup.data.notes]
    if doubt := lost_digits_doubt(network, initial) or stall_doubt(network, setup.optimizer, course, stairs):
        notes.append(Doubt(doubt) if is_coarse else doubt)
    if setup.optimizer.takes_matrices:
        notes.append(f"{setup.optimizer.title} is taken to treat a layer's weights and its biases as one matrix.")
    points = course.points[:: 1 + len(course.points) // _HASTY_RANKS] if course.stop == "interrupted" else course.points
    ranks = [rank_at(network, points[k], eps) for k in progress(len(points), "ranks", "point")]
    latest = np.searchsorted(np.round([point.step for point in points]), fields["steps"], side="right") - 1
    return Forecast(
        **fields,
        activation=setup.term.activation,
        width=network.width,
        eps=eps,
        coordinates=setup.coordinates,
        ranks=np.array(ranks)[latest],
        plateaus=describe_plateaus(network, course, stairs, eps, rng, with_lines=course.stop != "interrupted"),
        spread=None,
        notes=(*doubts_among(notes), *(note for note in notes if not isinstance(note, Doubt))),
        _setup=setup,
        _initial=Weights(*network.parts(initial)),
    )
