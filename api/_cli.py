"""The ``condensation`` command."""

import inspect
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import condensation
from condensation import _commands
from condensation._arguments import build_parser
from condensation._report import write_picture
from condensation._terminal import Flags, remark, show
from condensation.analysis.data import ColumnsError, as_population, read_data
from condensation.analysis.run import read_data_loss, read_loss
from condensation.core import (
    CondensationError,
    CondensationWarning,
    Interrupted,
    SettingError,
    check_writable,
    is_still_factorising,
    plain,
)

_BAD_INPUT, _INTERRUPTED = 2, 130
_EXIT_STATUS = {"confirmed": 0, "inconclusive": 3, "refuted": 4}
_COMPOUND = ("predict_orientations", "forecast", "reproduce", "sweep")  # commands that do more than call one function
_PICTURE_FORMATS = (".png", ".pdf", ".svg", ".jpg", ".jpeg")
_READING = [name for name in inspect.signature(read_data).parameters if name != "data"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, or 2 for bad input, 3 if inconclusive, 4 if refuted."""
    status = _status_of(list(sys.argv[1:] if argv is None else argv))
    if argv is None and status == _INTERRUPTED and is_still_factorising():
        os._exit(status)  # all output is flushed, and an ordinary exit would wait for that work
    return status


def _status_of(arguments: list[str]) -> int:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        options = _parsed(arguments)
    except SettingError as error:
        remark(f"error: {error}")
        return _BAD_INPUT
    flags = Flags(options.pop("command"))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", CondensationWarning)
            warnings.showwarning = lambda message, *_, **__: remark(f"warning: {flags.reworded(str(message))}")
            return _run(options, flags)
    except ColumnsError as error:
        remark(f"error: {flags.reworded(error.problems)}")
        if error.remedy:
            remark(f"  {flags.command_line(arguments, error.remedy)}")
    except CondensationError as error:
        remark(f"error: {flags.reworded(str(error))}")
    except MemoryError:
        remark("error: There is not enough memory. Use fewer rows, neurons or networks.")
    except KeyboardInterrupt:
        remark("interrupted")
        return _INTERRUPTED
    return _BAD_INPUT


def _parsed(arguments: list[str]) -> dict[str, Any]:
    try:
        return vars(build_parser().parse_args(arguments))
    except SystemExit:
        show("")  # --help has only filled the buffer so far
        raise


def _run(options: dict[str, Any], flags: Flags) -> int:
    function, as_json = options.pop("function"), options.pop("json")
    picture: Path | None = options.pop("plot", None)
    if picture is not None:
        if picture.suffix.lower() not in _PICTURE_FORMATS:
            raise SettingError(f"Cannot tell the format of {picture}. End it in {', '.join(_PICTURE_FORMATS)}.")
        check_writable(picture)
    _read_the_file(options)
    try:
        result = getattr(_commands if function in _COMPOUND else condensation, function)(**options)
        is_check = function == "verify_orientations" or "check" in options
        status = _EXIT_STATUS[result.verdict] if is_check else 0
    except Interrupted as stop:
        result, status = stop.partial, _INTERRUPTED
    if as_json:
        text = json.dumps(plain(result.to_dict("records") if hasattr(result, "columns") else result))
    else:
        text = _commands.printed_summary(result).reworded(flags.reworded).text()
    try:
        show(f"{text}\n")
    finally:
        if picture is not None:
            write_picture(result, picture)
            remark(f"picture: {picture}")
    return status


def _read_the_file(options: dict[str, Any]) -> None:
    """Replace the path and the flags for reading by the data."""
    loss = read_loss(options.get("loss", "mse"))
    reading = {name: options.pop(name) for name in _READING if name in options}
    if reading.get("one_hot") == []:
        reading["one_hot"] = True
    of_population = {name: options.pop(name) for name in ("dim", "inputs") if name in options}
    if (population := as_population(options.get("data"), **of_population)) is not None:
        options["data"] = population
    elif of_population:
        raise SettingError(f"`{next(iter(of_population))}` is for population:FORMULA. Leave it out.")
    if options.get("data", "sample:poisson") != "sample:poisson":
        options["data"] = read_data_loss(loss, options["data"], **reading).data
    elif reading:
        raise SettingError(f"sample:poisson is no table. Leave out `{next(iter(reading))}`.")
