"""A sweep's settings from a TOML file, and its table as CSV."""

import inspect
import json
import tomllib
from pathlib import Path
from typing import Any

from condensation.analysis.data import ColumnsError, read_data
from condensation.analysis.run import read_data_loss, read_loss
from condensation.core import DataError, SettingError, written
from condensation.verify.sweeps._sweep import sweep

VERSION = 1


def read_config(path: Path) -> dict[str, Any]:
    """Return the keywords of ``sweep``, with the data read. Paths in the file start from its own folder."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise SettingError(f"{path} is not TOML: {error}. Write lines such as activations = ['tanh'].") from error
    if (version := settings.pop("version", VERSION)) != VERSION:
        if not isinstance(version, int):
            raise SettingError(
                f"{path} has the version {version!r}, which is no whole number. Write version = {VERSION}."
            )
        raise SettingError(f"{path} has format version {version}, but this release reads {VERSION}. Upgrade.")
    reading = [name for name in inspect.signature(read_data).parameters if name not in ("data", "labels")]
    known = list(dict.fromkeys([*inspect.signature(sweep).parameters, *reading]))
    for name in settings:
        if name not in known:
            raise SettingError(f"{path} sets {name!r}, which is no setting of a sweep. Choose from {', '.join(known)}.")
    for name in ("activations", "data"):
        if name not in settings:
            raise SettingError(f"{path} does not set {name!r}. Add it.")

    def located(name: object) -> str:
        if not isinstance(name, str):
            raise SettingError(f"{path}: `data` and `out` hold paths, not {name!r}. Put each in quotes.")
        return name if name.startswith(("sample:", "population:")) else str(path.parent / Path(name).expanduser())

    data = settings["data"]
    names = data if isinstance(data, dict) else {str(one): one for one in (data if isinstance(data, list) else [data])}
    options = {name: settings.pop(name) for name in reading if name in settings}
    loss = read_loss(settings.get("loss", "mse"))
    try:
        settings["data"] = {name: read_data_loss(loss, located(one), **options).data for name, one in names.items()}
    except ColumnsError as error:
        lines = [f"  {name} = {json.dumps(value, ensure_ascii=False)}" for name, value in error.remedy.items()]
        raise DataError("\n".join([error.problems, *lines])) from error
    return settings | ({"out": located(settings["out"])} if "out" in settings else {})


def write_csv(frame: Any, path: Path) -> None:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    with written(path) as temporary:
        frame.map(as_text).to_csv(temporary, index=False, encoding="utf-8-sig")
