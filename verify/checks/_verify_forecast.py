"""Check a forecast against ordinary training from the same weights."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.data import input_matrix
from condensation.analysis.forecast import Forecast, LossForecast, range_text, setup_of, step_text
from condensation.analysis.rank import rank_of_rows
from condensation.analysis.run import Optimizer, Trajectory, thinned
from condensation.core import (
    Array,
    Indices,
    Interrupted,
    Result,
    SettingError,
    Summary,
    as_frame,
    check_count,
    shows_progress,
)
from condensation.multiplicity import activation_of
from condensation.verify.checks._claim import Verdict
from condensation.verify.checks._closest import verdict_in_words
from condensation.verify.checks._forecast_errors import forecast_errors, judge_forecast, latest_allowed
from condensation.verify.training import (
    MOST_STEPS,
    AutogradLoss,
    RunSoFar,
    as_device,
    mean_loss,
    optimizer_rule,
    torch_optimizer,
    train,
)

_USUAL_MOST_STEPS = 300_000  # a few minutes of a small network
_AFTER_LAST_DROP = 1.5  # times its step
_RANK_SPACING = 0.03  # the rank is measured when the loss or the step count has changed by this part


class Trainee(NamedTuple):
    """What a forecast's run trains, at its first weights."""

    parameters: Sequence[Tensor]
    optimizer: Optimizer
    loss: Callable[[], Tensor]
    ranks: Callable[[], int | dict[str, int]]  # of the one hidden layer, or by layer


@dataclass(frozen=True, eq=False, repr=False)
class ForecastVerification(Result):
    """A forecast beside the trained run. Arrays of length k have an entry for each plateau, NaN if untested."""

    verdict: Verdict
    reason: str
    forecast: Any  #: a ``Forecast`` or a ``ModelForecast``
    steps: Indices  #: (t,), unevenly spaced
    loss: Array  #: (t,)
    ranks: Any  #: (t,); of a model, such an array for each layer by its name
    escape_step: int | None  #: at which the trained loss had fallen by 2%
    drop_steps: Array  #: (k,), at which it passed each plateau's ``drop_loss``; infinite if that was overdue
    step_errors: Array  #: (k,), forecast minus trained, as a part of the trained step
    levels: Array  #: (k,), the trained loss at the middle of each plateau
    level_errors: Array  #: (k,), forecast minus trained, as a part of the first loss
    curve_error: float  #: the largest gap between the curves, as a part of the first loss, allowing 3% in the step

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each plateau: its loss and its drop, as forecast and as trained."""
        plateaus = self.forecast.plateaus
        columns = {
            "plateau": range(1, len(plateaus) + 1),
            "level": [one.level for one in plateaus],
            "trained_level": self.levels,
            "drop_step": np.array([one.drop_step for one in plateaus], dtype=float),
            "trained_drop_step": self.drop_steps,
            "step_error": self.step_errors,
        }
        return as_frame(columns, index="plateau")

    def _summary(self) -> Summary:
        plateaus = self.forecast.plateaus
        table = {
            "plateau": range(1, len(plateaus) + 1),
            "loss forecast": [one.level for one in plateaus],
            "loss trained": self.levels,
            "drop forecast": [None if one.drop_step is None else step_text(one.drop_step) for one in plateaus],
            "drop trained": [None if np.isnan(step) else step_text(step) for step in self.drop_steps],
            "error": [f"{error:+.1%}" if np.isfinite(error) else None for error in self.step_errors],
        }
        if getattr(self.forecast, "spread", None) is not None:
            table["80% of starts"] = [*map(range_text, self.forecast.spread.drop_steps), "-"][: len(plateaus)]
        facts = {"trained": f"{step_text(self.steps[-1])} steps, to a loss of {self.loss[-1]:.3g}"}
        notes = *self.forecast.notes, self.forecast.reason
        answer = verdict_in_words(self.verdict, self.reason, "forecast")
        subject = self.forecast.activation if isinstance(self.forecast, Forecast) else self.forecast.model_name
        return Summary(answer, f"Forecast for {subject}: {self.verdict}", facts, table, notes)


@shows_progress("checking")
def verify_forecast(
    forecast: LossForecast, *, steps: int | None = None, device: str | torch.device | None = None
) -> ForecastVerification:
    """Train from the forecast's own weights, with autograd and torch's optimiser in float64, and compare.

    The forecast is confirmed if each drop comes within 3% of its step, and the loss is never further from it than 2%
    of the first loss. Training goes past the last drop, but without ``steps`` it takes at most 300,000.
    A forecast from ``forecast_model`` is trained where its model is, and so takes no ``device``.

    >>> from condensation import forecast
    >>> run = forecast("tanh", "sample:fig5", lr=0.1, width=5, init_std=1e-3, steps=300, n_runs=1)
    >>> verify_forecast(run).verdict
    'confirmed'
    """
    if not isinstance(forecast, LossForecast):
        given = type(forecast).__name__
        raise SettingError(f"`verify_forecast` takes what `forecast` or `forecast_model` returns, not {given}.")
    check_count("steps", steps, most=MOST_STEPS, optional=True)
    with torch.inference_mode(False), _trainee(forecast, device) as trainee:
        run = _trained(trainee, steps or _steps_needed(forecast))
    errors = forecast_errors(forecast, run)
    verdict, reason = judge_forecast(forecast, errors, run)
    shown = thinned(run.steps.astype(float), run.loss - forecast._floor)
    latest_rank = np.searchsorted(run.series("step"), run.steps[shown], side="right") - 1
    ranks = run.series("rank")[latest_rank]
    check = ForecastVerification(
        verdict=verdict,
        reason=reason,
        forecast=forecast,
        steps=run.steps[shown],
        loss=run.loss[shown],
        ranks=ranks if isinstance(forecast, Forecast) else _by_layer(ranks),
        escape_step=errors.escape_step,
        drop_steps=errors.drop_steps,
        step_errors=errors.step_errors,
        levels=errors.levels,
        level_errors=errors.level_errors,
        curve_error=errors.curve_error,
    )
    if run.ending == "interrupted":
        raise Interrupted(check)
    return check


def _by_layer(ranks: Sequence[dict[str, int]] | Any) -> dict[str, Indices]:
    return {name: np.array([one[name] for one in ranks]) for name in ranks[0]}


def _steps_needed(forecast: LossForecast) -> int:
    """Train for the forecast's given steps, or else until the last drop within reach is well over."""
    drops = [plateau.drop_step for plateau in forecast.plateaus if plateau.drop_step is not None]
    within_reach = [step for step in drops if latest_allowed(step) < _USUAL_MOST_STEPS]
    if drops and not within_reach:
        return 0
    wanted = float(forecast.steps[-1])
    if within_reach and (forecast.stop != "steps" or wanted > _USUAL_MOST_STEPS):
        wanted = min(wanted, _AFTER_LAST_DROP * within_reach[-1])
    overdue = float(latest_allowed(within_reach[-1])) + 1 if within_reach else 0
    return int(min(max(wanted, overdue), _USUAL_MOST_STEPS))


def _trainee(forecast: Any, device: str | torch.device | None) -> contextlib.AbstractContextManager[Trainee]:
    if isinstance(forecast, Forecast):
        return contextlib.nullcontext(_two_layers(forecast, as_device(device)))
    if device is not None:
        raise SettingError("A model is trained on the device that it was forecast on. Leave out `device`.")
    lent: contextlib.AbstractContextManager[Trainee] = forecast._trainee()
    return lent


def _two_layers(forecast: Forecast, device: torch.device) -> Trainee:
    setup = setup_of(forecast)
    act = activation_of(setup.term)

    def tensor(array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float64, device=device)

    x, y = tensor(input_matrix(setup.data.x, bias=setup.bias)), tensor(setup.data.y)
    weights = None if setup.data_loss.weights is None else tensor(setup.data_loss.weights)
    w, a, *output_bias = forecast.initial
    first = nn.Parameter(tensor(w))
    last = [nn.Parameter(tensor(part)) for part in (a.T, *output_bias)]

    def neurons() -> Tensor:
        return act(nn.functional.linear(x, first))

    def loss() -> Tensor:
        return mean_loss(setup.loss, nn.functional.linear(neurons(), *last), y, weights)

    return Trainee([first, *last], setup.optimizer, loss, lambda: rank_of_rows(neurons().detach(), forecast.eps))


def _trained(trainee: Trainee, steps: int) -> Trajectory:
    def measure_rank(run: RunSoFar) -> None:
        before = run.records[-1]["step"] if run.records else 0
        has_changed = abs(run.losses[-1] - run.losses[before]) > _RANK_SPACING * abs(run.losses[before])
        if has_changed or run.step >= (1 + _RANK_SPACING) * before:
            run.record(rank=trainee.ranks())

    loss = AutogradLoss(lambda _: trainee.loss())
    rule = optimizer_rule(torch_optimizer(trainee.parameters, trainee.optimizer), loss)
    return train(loss, rule, steps, [measure_rank], keep_partial=True)
