"""Try a user's own loss, to learn which shapes it takes and whether the theory can use it."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from condensation.analysis.geometry import unit
from condensation.core import FLOAT32_NOISE, Array, Indices, SettingError, TorchLoss

# Calls a loss on fixed outputs, with the targets of these samples and with these weights. Gives its value and gradient.
LossCall: TypeAlias = Callable[[TorchLoss, Indices, Array | None], tuple[float, Array]]

TRIAL_SIZE = 0.01  # of the outputs on which a loss is tried; a small network's are near 0, and have both signs
_SPARE_AXES = ((False, False), (True, False), (True, True))  # of one output and its target, in the order of trial


def takes_labels(function: TorchLoss, one_hot: Array) -> bool:
    """A loss of labels pulls the outputs of one row in different ways. One that merely broadcasts does not."""
    if len(one_hot) == one_hot.shape[1]:  # any loss would broadcast
        one_hot = np.vstack([one_hot, one_hot])
    trial = replace(function, shape="labels", spare_axes=_SPARE_AXES[0])
    try:
        with warnings.catch_warnings(action="ignore"):
            gradient = trial.value_and_gradient(np.full(one_hot.shape, TRIAL_SIZE), one_hot, None)[1]
    except (SettingError, RuntimeError):  # an older torch objects to labels only in the backward pass
        return False
    return bool(np.ptp(gradient, axis=1).any() and gradient.any(axis=0).sum() > 1)


def tried(function: TorchLoss, trial: LossCall, n_samples: int, n_outputs: int, weights: Array | None) -> TorchLoss:
    """Return the loss as it is to be called, or refuse it by name."""
    samples, failures = np.arange(n_samples), []
    for spare_axes in _SPARE_AXES if n_outputs == 1 else _SPARE_AXES[:1]:
        candidate = replace(function, spare_axes=spare_axes)
        try:
            with warnings.catch_warnings(action="ignore"):  # torch's own, of shapes that broadcast
                gradient = _checked_gradient(candidate, trial, samples)
        except SettingError as error:
            failures.append(error)
            continue
        if weights is not None:
            _check_weighted(candidate, trial, weights, gradient)
        return candidate
    raise failures[0]


def _checked_gradient(function: TorchLoss, trial: LossCall, samples: Indices) -> Array:
    value, gradient = trial(function, samples, None)
    check_finite(function, value, gradient)
    if not are_close(trial(function, samples, None)[1], gradient):
        raise SettingError(f"The loss {function.name} differs from call to call. Take its random draws or state out.")
    # Where a vector meets a column, each output meets every target. The targets then count, but their order does not.
    ignores_order = are_close(trial(function, np.roll(samples, 1), None)[1], gradient)
    if ignores_order and not are_close(trial(function, 0 * samples, None)[1], gradient):
        raise SettingError(
            f"The loss {function.name} compares each output with the targets of all rows, as happens when a vector "
            "is broadcast against a column. Give the output and the target one shape inside it."
        )
    return gradient


def _check_weighted(function: TorchLoss, trial: LossCall, weights: Array, gradient: Array) -> None:
    """Each row's gradient must be multiplied by its weight, apart from one factor for all."""
    with contextlib.suppress(SettingError):  # it cannot be called row by row
        found = trial(function, np.arange(len(weights)), weights)[1]
        if are_close(unit(found.ravel()), unit((weights[:, None] * gradient).ravel())):
            return
    raise SettingError(
        f"The loss {function.name} is no plain mean over the rows, so `sample_weight` has no meaning for it. Pass a "
        "torch loss module, or weigh the rows inside your function."
    )


def check_finite(function: TorchLoss, value: float, gradient: Array) -> None:
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        raise SettingError(
            f"The loss {function.name} or its gradient is not finite at the network's outputs, which for a small "
            "network are near 0. Use a loss of raw outputs or logits."
        )


def are_close(found: Array, expected: Array) -> bool:
    return bool(np.abs(found - expected).max() <= FLOAT32_NOISE * np.abs(expected).max())
