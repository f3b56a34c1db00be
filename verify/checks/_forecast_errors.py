"""Compare a forecast with the losses of a real run. Nothing here trains."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.forecast import LossForecast, step_text
from condensation.analysis.run import FALL, Trajectory, escape_step, passage
from condensation.core import Array, counted
from condensation.verify.checks._claim import Verdict

STEP_TOLERANCE = 0.03  # of the forecast step
_LEVEL_TOLERANCE = 0.02  # of the first loss


@dataclass(frozen=True, eq=False)
class ForecastErrors:
    """Each array has an entry for each plateau: NaN where there is nothing to compare, or training ended too soon."""

    escape_step: int | None
    drop_steps: Array  # infinite where the drop was overdue when training ended
    step_errors: Array
    levels: Array
    level_errors: Array
    curve_error: float
    failures: list[tuple[float, str]]  # the step from which each shows, and what it is


def latest_allowed(step: float | Array) -> Array:
    return np.asarray((1 + STEP_TOLERANCE) * np.asarray(step, dtype=float) + 1)


def forecast_errors(forecast: LossForecast, run: Trajectory) -> ForecastErrors:
    steps, loss = run.steps.astype(float), run.loss
    count, height = len(forecast.plateaus), loss[0] - forecast._floor
    drop_steps, step_errors, levels, level_errors = np.full((4, count), np.nan)
    failures = []
    for k, plateau in enumerate(forecast.plateaus):
        middle = (plateau.start + plateau.end) / 2
        if middle <= steps[-1]:
            levels[k] = np.interp(middle, steps, loss)
            level_errors[k] = (plateau.level - levels[k]) / height
        if abs(level_errors[k]) > _LEVEL_TOLERANCE:
            failures.append((middle, f"plateau {k + 1} lay at {levels[k]:.3g}, not {plateau.level:.3g}"))
        if plateau.drop_step is None or plateau.drop_loss is None:
            continue
        drop_steps[k], step_errors[k], failure = _timing(plateau.drop_step, plateau.drop_loss, run)
        if failure:
            failures.append((min(plateau.drop_step, drop_steps[k]), f"the drop from plateau {k + 1} {failure}"))
    escape = escape_step(steps, loss - forecast._floor)
    if forecast.escape_step is not None and (failure := _timing(forecast.escape_step, loss[0] - FALL * height, run)[2]):
        failures.append((min(forecast.escape_step, escape or np.inf), f"the first fall by 2% {failure}"))
    gaps = _curve_gaps(forecast, run)
    if (gaps > _LEVEL_TOLERANCE).any():
        first = int((gaps > _LEVEL_TOLERANCE).argmax())
        expected = np.interp(first, forecast.steps, forecast.loss)
        failures.append((first, f"at step {step_text(first)} the loss was {loss[first]:.3g}, not {expected:.3g}"))
    if run.ending == "diverged":
        failures.append((steps[-1] + 1, f"training diverged at step {step_text(steps[-1] + 1)}"))
    return ForecastErrors(
        escape_step=escape,
        drop_steps=drop_steps,
        step_errors=step_errors,
        levels=levels,
        level_errors=level_errors,
        curve_error=float(gaps.max()),
        failures=failures,
    )


def _timing(step: int, level: float, run: Trajectory) -> tuple[float, float, str | None]:
    """Return the step at which training passed the level, the forecast's relative error, and any failure."""
    trained = float(passage(run.steps.astype(float), run.loss, level))
    if trained == np.inf and run.steps[-1] < latest_allowed(step):
        return np.nan, np.nan, None
    if trained == np.inf:
        return np.inf, np.inf, f"was due at step {step_text(step)}, but had not come by {step_text(run.steps[-1])}"
    trained = float(np.ceil(trained))
    is_off = abs(trained - step) > STEP_TOLERANCE * step + 1
    failure = f"came at step {step_text(trained)}, not {step_text(step)}" if is_off else None
    return trained, (step - trained) / max(trained, 1), failure


def _curve_gaps(forecast: LossForecast, run: Trajectory) -> Array:
    """Return how far the best loss so far lies from the forecast's, when that may come 3% early or late.

    This shows a drop that the forecast lacks altogether.
    """
    steps = run.steps[run.steps <= forecast.steps[-1]]
    trained = np.minimum.accumulate(run.loss)[: len(steps)]
    expected = np.minimum.accumulate(forecast.loss)
    highest = np.interp((1 - STEP_TOLERANCE) * steps - 1, forecast.steps, expected)
    lowest = np.interp(latest_allowed(steps), forecast.steps, expected, right=-np.inf)
    return np.asarray(
        np.maximum(np.maximum(trained - highest, lowest - trained), 0) / (run.loss[0] - forecast._floor or 1.0)
    )


def judge_forecast(forecast: LossForecast, errors: ForecastErrors, run: Trajectory) -> tuple[Verdict, str]:
    """A failure refutes the forecast, unless the forecast had said that it would not hold there."""
    holds_until = np.inf if forecast.unstable_step is None else forecast.unstable_step
    unexcused = [text for step, text in errors.failures if step < holds_until]
    if unexcused:
        return "refuted", f"Training did not follow the forecast: {unexcused[0]}."
    if errors.failures:
        return "inconclusive", (
            f"`lr` is too large from step {step_text(holds_until)} on, and {errors.failures[0][1]}. Lower `lr`."
        )
    if holds_until <= run.steps[-1] and (errors.escape_step is None or holds_until < errors.escape_step):
        return (
            "inconclusive",
            f"`lr` is too large from step {step_text(holds_until)} on, before the loss falls. Lower `lr`.",
        )
    due = [plateau.drop_step for plateau in forecast.plateaus if plateau.drop_step is not None]
    seen = np.abs(errors.step_errors[np.isfinite(errors.step_errors)])
    last = step_text(run.steps[-1])
    if due and not len(seen):
        done = f"training ended at step {last}" if run.steps[-1] else "so long a run is trained only if you ask for it"
        return "inconclusive", (
            f"The first drop is forecast for step {step_text(due[0])}, but {done}. "
            "Give `steps` beyond that, or check a run from larger weights."
        )
    if errors.escape_step is None:
        return (
            "inconclusive",
            f"The loss hardly fell in {last} steps of training, which tests little. Forecast further.",
        )
    if not due:
        return "confirmed", f"The loss followed the forecast for all {last} steps of training."
    reason = (
        f"{counted(len(seen), 'drop')} came within {seen.max():.1%} of the forecast step, and at the forecast loss."
    )
    if len(seen) < len(due):
        reason += f" Training ended at step {last}, too soon for the other {len(due) - len(seen)}."
    return "confirmed", reason
