"""A monitor's file: JSON Lines, with a header and then a line for each record."""

import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from condensation.core import DataError, Doubt, SettingError, some_of, warn_of, written

FORMAT = "condensation-monitor"
VERSION = 1  # a record's `losses` and the spare `header` in the first one are optional
_PER_LAYER = ("layers", "widths", "activations", "multiplicities")
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)

Entry = dict[str, Any]


class StoredHistory(NamedTuple):
    header: Entry
    records: list[Entry]
    notes: list[str]


def as_line(entry: Mapping[str, Any]) -> str:
    return json.dumps(entry, default=lambda array: array.tolist(), allow_nan=False) + "\n"


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"`path` must be the path of a file, not {path!r}.")
    return Path(path).expanduser()


def read_file(path: str | os.PathLike[str]) -> StoredHistory:
    """Read every line that is whole."""
    try:
        lines = as_path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    entries = {number: _parsed(line) for number, line in enumerate(lines, start=1) if line.strip()}
    header = _header_among(list(entries.values()), path)
    records: list[Entry] = []
    damaged = []
    steps = {number: entry["step"] for number, entry in entries.items() if _is_record(entry, header)}
    next_steps = dict(zip(steps, list(steps.values())[1:], strict=False))
    for number, entry in entries.items():
        last_step = records[-1]["step"] if records else -1
        # A step that goes back, or that jumps ahead of the next one, has a wrong digit or was written twice.
        if steps.get(number, -1) > last_step and not last_step < next_steps.get(number, -1) < steps[number]:
            records.append(entry)
        elif entry != header:
            damaged.append(number)
    notes: list[str] = []
    if damaged and damaged[-1] == len(lines):
        damaged.pop()
        notes.append(Doubt("The file's last record was cut off, and is left out."))
    if damaged:
        notes.append(Doubt(f"Left out what is damaged in the file: line {some_of(list(map(str, damaged)))}."))
    return StoredHistory(header, records, notes)


def start_file(path: Path, header: Entry, resume: bool, last_step: int | None) -> list[Entry]:
    """Make the file ready to take more records, and return all that it had.

    Records past ``last_step`` are of a run that will be done again, so they move to a file beside it.
    """
    if path.is_file() and not resume:
        raise SettingError(f"{path} exists, and would be lost. Pass `resume=True`, or choose another `path`.")
    records: list[Entry] = []
    lines = [as_line(header).encode()]
    if path.exists() and path.stat().st_size:
        stored = read_file(path)
        for key in ("layers", "widths", "eps"):
            if stored.header[key] != header[key]:
                raise SettingError(
                    f"Cannot resume {path}: it has {key} {stored.header[key]}, and this monitor {header[key]}. Use "
                    "the same model, `layers` and `eps`, or choose another `path`."
                )
        warn_of(stored.notes)
        records = stored.records
        later = {record["step"]: record for record in records if last_step is not None and record["step"] > last_step}
        if later:
            _set_aside(path, header, list(later.values()))
        for line in path.read_bytes().splitlines():  # a damaged line stays, as someone may yet mend it
            entry = _parsed(line.decode("utf-8-sig", errors="replace"))
            is_moved = _is_record(entry, stored.header) and later.get(entry["step"]) == entry
            if not (is_moved or entry == stored.header):
                lines.append(line + b"\n")
    with written(path) as temporary:
        temporary.write_bytes(b"".join(lines))
    return records


def _set_aside(path: Path, header: Entry, records: list[Entry]) -> None:
    names = (path.with_name(f"{path.stem}.replaced-{number}{path.suffix}") for number in itertools.count(1))
    with written(next(name for name in names if not name.exists())) as temporary:
        temporary.write_text("".join(map(as_line, [header, *records])), encoding="utf-8")


def _parsed(line: str) -> Entry:
    """Return what a line holds, or nothing if it is damaged."""
    try:
        entry = json.loads(line)
    except _DAMAGE:
        return {}
    return entry if isinstance(entry, dict) else {}


def _header_among(entries: list[Entry], path: object) -> Entry:
    for header in (*entries[:1], *(entry.get("header") for entry in entries)):
        if not (isinstance(header, dict) and header.get("format") == FORMAT and "version" in header):
            continue
        if header["version"] != VERSION:
            raise DataError(
                f"{path} has format version {header['version']}, but this release reads {VERSION}. Upgrade."
            )
        try:
            lengths = {len(header[key]) for key in _PER_LAYER}
            has_layers = len(lengths) == 1 and lengths != {0}
            if has_layers and float(header["eps"]) >= 0 and isinstance(header["skipped"], dict):
                return header
        except _DAMAGE:
            continue
    raise DataError(f"{path} is no Monitor file, or has lost its header. Load a file that a Monitor wrote.")


def _is_record(entry: Entry, header: Entry) -> bool:
    try:
        np.array([entry["loss"], *entry.get("losses", ())], dtype=float)
        if "angles" in entry and np.array(entry["angles"], dtype=float).shape != (len(header["widths"]),):
            return False
        for width, rank, sizes, values in zip(
            header["widths"], entry["ranks"], entry["line_sizes"], entry["eigenvalues"], strict=True
        ):
            has_spectrum = np.array(values, dtype=float).shape in ((0,), (width,))
            if not (type(rank) is int and isinstance(sizes, list) and has_spectrum):
                return False
        has_notes = all(isinstance(note, str) for note in entry["notes"])
        return type(entry["step"]) is int and 0 <= entry["step"] < 2**62 and has_notes and "initial_stage" in entry
    except _DAMAGE:
        return False
