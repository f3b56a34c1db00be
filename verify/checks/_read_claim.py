"""Turn a prediction into a claim. The package's own and a user's go through the same function."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import angles_between, length, unit
from condensation.analysis.orientations import Prediction, Tally, given_prediction
from condensation.analysis.run import Setup, driving_residual, sign_fades
from condensation.core import Array, DataError, as_floats, check_count, counted, some_of, warned
from condensation.verify.checks._claim import Claim, Shares

_SAME_LINE = 1e-3  # degrees within which an orientation lies on a line
_CANCELLED = 1e-5  # a gradient that cancels to this part of its terms is rounding, even of float32 data
_TRIAL_DIRECTIONS = 16
_NEGLIGIBLE = 1e-6  # a coordinate of a unit line that counts as 0


def read_claim(given: Any, own: Prediction, setup: Setup) -> tuple[Claim, Prediction]:
    """Return what ``given`` claims, and ``given`` as a ``Prediction`` to show beside the verdict.

    ``given`` is a ``Prediction``, its ``to_dict()``, or an array of lines. ``own`` is the package's prediction
    for this setup. It supplies the names, and how slowly lines may attract, which can only delay a verdict.
    """
    statements = _statements(given)
    lines = _unit_rows("lines", statements["lines"], setup)
    orientations = _orientations(statements, lines, setup)
    shares = _shares(statements, len(lines), own)
    directions = np.vstack([lines, -lines]) if orientations is None else orientations
    line_of = np.abs(directions @ lines.T).argmax(axis=1) if len(lines) else np.zeros(0, dtype=np.intp)
    if orientations is None:
        line_of = np.tile(np.arange(len(lines)), 2)
    claim = Claim(
        lines=lines,
        directions=directions,
        line_of=line_of,
        each_side_attracts=orientations is not None and not sign_fades(setup),
        shares=shares,
        complete=statements.get("complete") is True,
        degenerate=statements.get("status") == "degenerate",
        gap=slowest_gap(own, setup),
        left_out=tuple(k for k in _undriven_coordinates(setup) if not (np.abs(lines[:, k]) > _NEGLIGIBLE).any()),
    )
    if isinstance(given, Prediction) and _is_whole(given):
        return claim, given
    tally = None if shares is None else Tally(shares.on_lines, shares.unlisted, shares.n_simulated)
    return claim, given_prediction(own, lines, directions, tally)


def slowest_gap(prediction: Prediction, setup: Setup) -> float:
    """Return the smallest gap of any line. Adam goes at full speed however flat F is, so there it is 1."""
    return 1.0 if setup.adam else float(prediction.gaps.min(initial=1.0))


def _statements(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Prediction):
        if given.status == "given" or not _is_whole(given):  # its other fields were not made for these lines
            return {"lines": given.lines}
        names = ("lines", "orientations", "shares", "unlisted_share", "n_simulated", "complete", "status")
        return {name: getattr(given, name) for name in names}
    if isinstance(given, Mapping):
        if "lines" not in given:
            raise DataError(f"`prediction` has no 'lines' among {list(given)[:8]}. Pass a prediction's `to_dict()`.")
        return given
    return {"lines": getattr(given, "lines", given)}


def _is_whole(prediction: Prediction) -> bool:
    """Tell a prediction as it was made from one whose lines alone were replaced."""
    lines = np.asarray(prediction.lines, dtype=float)
    if lines.shape != (len(prediction.strengths), prediction.orientations.shape[1]):
        return False
    return _lie_on(prediction.orientations, unit(lines))


def _lie_on(orientations: Array, lines: Array) -> bool:
    """Tell whether each orientation is on a line, and each line has an orientation."""
    on = angles_between(orientations, lines, signed=False) < _SAME_LINE
    return bool(on.any(axis=0).all() and on.any(axis=1).all())


def _unit_rows(name: str, value: Any, setup: Setup) -> Array:
    rows = as_floats(f"`prediction`'s {name}", value)
    size = len(setup.coordinates)
    rows = np.atleast_2d(rows) if rows.size else np.zeros((0, size))
    if rows.ndim != 2 or rows.shape[1] != size or not length(rows).all():
        raise DataError(
            f"`prediction` needs nonzero {name} with the {size} coordinates {some_of(setup.coordinates, 8)}, not shape "
            f"{rows.shape}. Predict with the same inputs and `bias`."
        )
    return unit(rows)


def _orientations(statements: Mapping[str, Any], lines: Array, setup: Setup) -> Array | None:
    if statements.get("orientations") is None:
        return None
    orientations = _unit_rows("orientations", statements["orientations"], setup)
    if not _lie_on(orientations, lines):
        warned("The prediction's 'orientations' do not lie on its 'lines', so the lines are tested without signs.")
        return None
    return orientations


def _shares(statements: Mapping[str, Any], n_lines: int, own: Prediction) -> Shares | None:
    if statements.get("shares") is None:
        return None
    on_lines = as_floats("`prediction`'s shares", statements["shares"])
    unlisted = as_floats("`prediction`'s unlisted_share", statements.get("unlisted_share") or 0.0)
    if on_lines.shape != (n_lines,) or unlisted.ndim:
        raise DataError(
            f"`prediction` has {counted(n_lines, 'line')} but {counted(on_lines.size, 'share')}. Give one share for "
            "each line and one 'unlisted_share', or leave 'shares' out."
        )
    parts = np.append(on_lines, unlisted)
    if parts.min() < 0 or parts.max() > 1 + _NEGLIGIBLE:
        raise DataError("`prediction`'s shares must be parts of all neurons, from 0 to 1. Divide percentages by 100.")
    n_simulated = statements.get("n_simulated")
    check_count("n_simulated", n_simulated, least=0, optional=True)
    return Shares(on_lines, float(unlisted), own.n_simulated if n_simulated is None else int(n_simulated))


def _undriven_coordinates(setup: Setup) -> list[int]:
    """Return the coordinates in which the leading term's gradient cancels for every neuron.

    Adam rescales whatever is left, so it moves them all the same. This is worked out from the data, and not
    taken from a prediction, which could otherwise hide an error by calling a coordinate undetermined.
    """
    if not setup.adam:
        return []
    x = input_matrix(setup.data.x, bias=setup.bias)
    x = x / np.where(x.any(axis=0), np.abs(x).max(axis=0), 1)
    r = driving_residual(setup)
    left, right = setup.factors
    undriven = np.ones(x.shape[1], dtype=bool)
    for w in np.random.default_rng(0).standard_normal((_TRIAL_DIRECTIONS, x.shape[1])):
        z = x @ w
        slopes = np.where(z > 0, right, left) * (z / (np.abs(z).max() or 1)) ** (setup.order - 1)
        terms = r * slopes[:, None]
        undriven &= (np.abs(terms.T @ x) <= _CANCELLED * (np.abs(terms).T @ np.abs(x))).all(axis=0)
        if not undriven.any():
            break
    return [int(k) for k in np.flatnonzero(undriven)]
