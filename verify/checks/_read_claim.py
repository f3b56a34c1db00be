"""Turn a prediction into a claim. The package's own and a user's go through the same function."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import angles_between, length, unit
from condensation.analysis.orientations import Prediction, Tally, given_prediction, with_doubts
from condensation.analysis.run import Setup, driving_residual, sign_fades
from condensation.core import Array, DataError, Indices, Mask, as_floats, check_positive, counted, some_of
from condensation.verify.checks._claim import Claim, Shares
from condensation.verify.checks._criteria import CRITERIA

_SAME_LINE = 1e-5  # degrees within which two lines differ only by rounding
_ROUNDED_SHARES = 0.03  # by which shares that were rounded to whole percents may add up to more than 1
_CANCELLED = 1e-5  # a gradient that cancels to this part of its terms is rounding, even of float32 data
_AS_SURE_AS = 2000  # simulated neurons that an exact share counts as, since a run is not yet the limit
_TRIAL_DIRECTIONS = 16
_NEGLIGIBLE = 1e-6  # a coordinate of a unit line that counts as 0


def read_claim(given: Any, own: Prediction, setup: Setup) -> tuple[Claim, Prediction]:
    """Return what ``given`` claims, and ``given`` as a ``Prediction`` to show beside the verdict.

    ``given`` is a ``Prediction``, its ``to_dict()``, or an array of lines. ``own`` is the package's prediction
    for this setup. It supplies the names, the sampling error of shares, and how slowly lines may attract.
    """
    statements = _statements(given)
    lines = _unit_rows("lines", statements["lines"], setup.coordinates)
    shares = None if setup.is_coupled else _shares(statements, len(lines), own)  # they are known to be rough there
    orientations = statements.get("orientations")
    if orientations is not None:
        orientations = _unit_rows("orientations", orientations, setup.coordinates)
    has_signs = orientations is not None and _lie_on(orientations, lines)
    line_of, signs = _sides(lines, orientations if has_signs else None)
    directions = signs[:, None] * lines[line_of]
    left_out = tuple(k for k in _undriven_coordinates(setup) if not (np.abs(lines[:, k]) > _NEGLIGIBLE).any())
    claim = Claim(
        lines=lines,
        directions=directions,
        line_of=line_of,
        each_side_attracts=has_signs and not sign_fades(setup),
        shares=shares,
        complete=statements.get("complete") is True,
        degenerate=statements.get("status") == "degenerate",
        gap=slowest_gap(own, setup),
        left_out=left_out,
        tied=_ties(setup, lines, left_out),
        contradiction=_contradiction(lines, orientations, shares),
        families=tuple(_family(one, setup.coordinates) for one in statements.get("families") or ()),
    )
    if isinstance(given, Prediction) and _is_whole(given):
        return claim, given
    tally = None if shares is None else Tally(shares.on_lines, shares.unlisted, shares.n_simulated)
    shown = given_prediction(own, lines, directions, tally)
    if unknown := [repr(key) for key in statements if key not in dir(own)]:
        doubt = f"`prediction` has {some_of(unknown, 5)}, which no prediction has, so that is not tested."
        shown = with_doubts(shown, [doubt])
    return claim, shown


def read_lines(given: Any, own: Prediction) -> tuple[Claim, Prediction]:
    """Do the same for a layer that no two-layer network stands for. Only the lines are read, and not their sides.

    A prediction that has no coordinates gives a claim without lines. Its ``n_lines`` is then all that it says.
    """
    statements = _statements(given)
    is_open = len(statements.get("undetermined") or ()) == len(own.coordinates)
    lines = _unit_rows("lines", [] if is_open else statements["lines"], own.coordinates)
    line_of, signs = _sides(lines, None)
    claim = Claim(
        lines=lines,
        directions=signs[:, None] * lines[line_of],
        line_of=line_of,
        each_side_attracts=False,
        shares=None,
        complete=False,
        degenerate=False,
        gap=1.0,
        left_out=() if own.status == "followed" else tuple(k for k in own.undetermined if not lines[:, k].any()),
        contradiction=_contradiction(lines, None, None),
    )
    if isinstance(given, Prediction) and (is_open or _is_whole(given)):
        return claim, given
    shown = np.full((len(statements["lines"]), len(own.coordinates)), np.nan) if is_open else lines
    tally = Tally(np.full(len(shown), np.nan), 0.0, 0)
    tested = given_prediction(own, shown, np.vstack([shown, -shown]), tally)
    tested = replace(tested, status="followed" if statements.get("status") == "followed" else "given")
    return claim, replace(tested, undetermined=own.undetermined if is_open else claim.left_out)


def slowest_gap(prediction: Prediction, setup: Setup) -> float:
    """Return the smallest gap of any line. On the cube neurons go at full speed however flat F is, so it is 1."""
    return 1.0 if setup.optimizer.on_cube else min([1.0, *prediction.gaps, *(one.gap for one in prediction.families)])


def _statements(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Prediction):
        names = ["lines", "orientations", "complete", "status", "undetermined", "families"]
        if _is_whole(given):  # or else its shares cannot be worked out
            names += ["shares", "unlisted_share"]
        if given.status == "given" and len(given.orientations) == 2 * len(given.lines):  # it was given no signs
            names.remove("orientations")
        return {name: getattr(given, name) for name in names}
    if not isinstance(given, Mapping):
        return {"lines": getattr(given, "lines", given)}
    if "lines" not in given:
        raise DataError(f"`prediction` has no 'lines' among {list(given)[:8]}. Pass a prediction's `to_dict()`.")
    return given


def _is_whole(prediction: Prediction) -> bool:
    """Tell a prediction as it was made from one in which the lines or the orientations were replaced."""
    lines, orientations = prediction.lines, prediction.orientations
    if not (isinstance(lines, np.ndarray) and isinstance(orientations, np.ndarray)):
        return False
    fits = (
        np.isfinite(lines).all()
        and orientations.ndim == 2
        and lines.shape == (len(prediction.strengths), orientations.shape[1])
    )
    return bool(fits) and _lie_on(unit(orientations), unit(lines))


def _lie_on(orientations: Array, lines: Array) -> bool:
    """Tell whether each orientation is on a line, and each line has an orientation."""
    if not (len(orientations) and len(lines)):
        return len(orientations) == len(lines)
    on_a_line = angles_between(orientations, lines, signed=False).min(axis=1) <= CRITERIA.on_line
    return bool(on_a_line.all()) and len(set(_sides(lines, orientations)[0])) == len(lines)


def _sides(lines: Array, orientations: Array | None) -> tuple[Indices, Array]:
    """Return the line and the sign of each direction that is claimed. Without orientations, both sides are."""
    if orientations is None or not len(lines):
        return np.tile(np.arange(len(lines)), 2), np.repeat([1.0, -1.0], len(lines))
    distances = [length(orientations[:, None] - side * lines) for side in (1, -1)]
    line_of = np.minimum(*distances).argmin(axis=1)
    return line_of, np.sign((orientations * lines[line_of]).sum(axis=1))


def _contradiction(lines: Array, orientations: Array | None, shares: Shares | None) -> str | None:
    repeats = np.argwhere(np.triu(angles_between(lines, lines, signed=False) < _SAME_LINE, k=1))
    if len(repeats):
        first, second = repeats[0] + 1
        return f"Lines {first} and {second} of the prediction are the same line. List each once, without its opposite."
    if orientations is not None and not _lie_on(orientations, lines):
        return "The prediction's orientations do not lie on its lines. Make them agree, or pass the lines alone."
    if shares is not None and shares.on_lines.sum() + shares.unlisted > 1 + _ROUNDED_SHARES:
        return "The prediction's shares and its unlisted share add up to more than 1. Correct them, or leave them out."
    return None


def _unit_rows(name: str, value: Any, coordinates: tuple[str, ...]) -> Array:
    rows = as_floats(f"`prediction`'s {name}", value)
    size = len(coordinates)
    rows = np.atleast_2d(rows) if rows.size else np.zeros((0, size))
    if rows.ndim != 2 or rows.shape[1] != size or not length(rows).all():
        raise DataError(
            f"`prediction` needs nonzero {name} with the {size} coordinates {some_of(coordinates, 8)}, not shape "
            f"{rows.shape}. Predict with the same inputs and `bias`."
        )
    return unit(rows)


def _family(given: Any, coordinates: tuple[str, ...]) -> tuple[Array, float]:
    statements = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    if not {"subspace", "strength"} <= statements.keys():
        raise DataError("Each of `prediction`'s families needs a 'subspace' and a 'strength', as in its `to_dict()`.")
    check_positive("strength", statements["strength"])
    subspace = np.linalg.qr(_unit_rows("subspace", statements["subspace"], coordinates).T)[0].T
    return subspace, float(statements["strength"])


def _shares(statements: Mapping[str, Any], n_lines: int, own: Prediction) -> Shares | None:
    if statements.get("shares") is None:
        return None
    on_lines = np.atleast_1d(as_floats("`prediction`'s shares", statements["shares"]))
    unlisted = as_floats("`prediction`'s unlisted_share", statements.get("unlisted_share") or 0.0)
    if on_lines.shape != (n_lines,) or unlisted.ndim:
        raise DataError(
            f"`prediction` has {counted(n_lines, 'line')} but {counted(on_lines.size, 'share')}. Give one share for "
            "each line and one 'unlisted_share', or leave 'shares' out."
        )
    parts = np.append(on_lines, unlisted)
    if parts.min() < 0 or parts.max() > 1 + _NEGLIGIBLE:
        raise DataError("`prediction`'s shares must be parts of all neurons, from 0 to 1. Divide percentages by 100.")
    return Shares(on_lines, float(unlisted), own.n_simulated or _AS_SURE_AS * own.n_lines)


def _undriven_coordinates(setup: Setup) -> list[int]:
    """Return the coordinates in which the leading term's gradient cancels for every neuron.

    Adam rescales whatever is left, so it moves them all the same. This is worked out from the data, and not
    taken from a prediction, which could otherwise hide an error by calling a coordinate undetermined.
    """
    if not setup.optimizer.on_cube or setup.batch_noise:  # batch noise outweighs what is left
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


def _ties(setup: Setup, lines: Array, left_out: tuple[int, ...]) -> Mask | None:
    """Tell where a line is 0 and the pulls of its outputs cancel, as they can for whole numbers, or None if nowhere.

    The gradient there is rounding, which Adam follows like any other. This too is worked out from the data.
    """
    if not (setup.optimizer.on_cube and setup.is_linear) or setup.batch_noise:
        return None
    x, r = input_matrix(setup.data.x, bias=setup.bias), driving_residual(setup)
    moments = r.T @ x  # (K, D)
    corners = np.where(np.abs(lines) > _NEGLIGIBLE, np.sign(lines), 0.0)
    outputs = corners @ moments.T  # (k, K), whose signs are the readout that a neuron on each line takes
    noise = 2 * setup.precision * (np.abs(r) + np.abs(setup.first_residual)).sum(axis=1) @ np.abs(x)
    tied = (np.abs(np.sign(outputs) @ moments) <= noise) & (corners == 0)
    tied[:, list(left_out)] = False
    # A claim must not choose the readout that excuses it: that has to be the same wherever the tied weights go.
    is_idle = np.abs(moments).sum(axis=1) <= noise.sum()
    tied &= ((np.abs(outputs) > tied @ np.abs(moments).T + noise.sum()) | is_idle).all(axis=1, keepdims=True)
    return tied if tied.any() else None
