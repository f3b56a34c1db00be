"""Put counts, shares, lists and directions into words."""

from collections.abc import Sequence

import numpy as np
import wcwidth

from condensation.core._arrays import Array

UNBREAKABLE_SPACE = "\N{NO-BREAK SPACE}"  # keeps words on one line, and is printed as a plain space
_LONGEST_UNBROKEN = 40  # columns of a terminal
_MOST_LISTED = 8  # names in a message
_MOST_NAMED = 6  # coordinates of a direction


def counted(count: int, noun: str) -> str:
    """Return '1 line' or '2 lines'."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    """Return 'a, b, c', or 'a, b and 7 more' if there are over ``most`` names."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def percent(share: float) -> str:
    """Return '37%'. Only a share of exactly none or all is '0%' or '100%'."""
    text = f"{share:.0%}"
    if text == "0%" and share > 1e-9:
        return "<1%"
    return ">99%" if text == "100%" and share < 1 - 1e-9 else text


def named_direction(direction: Array, names: Sequence[str]) -> str:
    """Return 'age +0.603, bias -0.797'. Of many coordinates, only the largest are named, and they come first."""
    places = np.arange(len(direction))
    if len(places) > _MOST_NAMED:
        places = np.argsort(-np.abs(direction).round(9), kind="stable")[: _MOST_NAMED - 1]
    entries = [f"{names[k]} {direction[k]:+z.3f}" for k in places.tolist()]
    if len(places) < len(direction):
        entries.append(f"and {len(direction) - len(places):,} more")
    return ", ".join(map(_kept_together, entries))


def _kept_together(entry: str) -> str:
    """Keep a name on one line with its number, unless the line would then have to break inside one of them."""
    return entry.replace(" ", UNBREAKABLE_SPACE) if wcwidth.width(entry) <= _LONGEST_UNBROKEN else entry
