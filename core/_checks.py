"""Checks at the door: settings, with messages that say what was expected."""

import math
import numbers
from collections.abc import Collection
from typing import TypeAlias

import numpy as np

from condensation.core._errors import SettingError

Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: object, *, least: int = 1, most: float = math.inf, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"`{name}` must be a whole number, {least} or more, not {value!r}.")
    if int(value) > most:
        raise SettingError(f"`{name}` is {int(value):,}, past the limit of {most:,}. Lower it.")


def check_positive(name: str, value: object, *, or_zero: bool = False, optional: bool = False) -> None:
    if value is None and optional:
        return
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        raise SettingError(f"`{name}` must be a finite number, {'0 or more' if or_zero else 'above 0'}, not {value!r}.")


def generator(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise SettingError(f"`rng` must be a whole number from 0, a Generator or None, not {rng!r}.") from error
