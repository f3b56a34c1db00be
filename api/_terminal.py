"""Write to a terminal, a pipe or a file, and say there what a message says in Python's terms."""

import argparse
import ast
import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from condensation.core import SettingError

# Messages name a keyword as `name` or `name=value`, and may add whose it is.
_KEYWORD = re.compile(r"`(\w+)(?:=([^`]+))?`(\s+of\s+`read_data`)?")
_COMMANDS = {"leading_term": "activation", "verify_orientations": "verify", "staircase": "staircase"}


def show(text: str) -> None:
    """Print a result. A reader that has left, as ``head`` does, is no error, but a full disk is."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _silence(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise SettingError(f"Cannot write the result: {error.strerror}. Send it somewhere else.") from error


def remark(text: str) -> None:
    """Print to standard error, if that still works."""
    try:
        if sys.stderr is not None:
            print(text, file=sys.stderr, flush=True)
    except OSError:
        _silence(sys.stderr)


def _silence(stream: TextIO) -> None:
    """Python flushes once more on exit, and would change the exit status if that failed."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Flags:
    """The flags of one command, by the keyword that each sets."""

    def __init__(self, command: argparse.ArgumentParser) -> None:
        self._actions = {action.dest: action for action in command._actions if action.option_strings}
        self._has_settings_file = any(action.dest == "config" for action in command._actions)

    def reworded(self, message: str) -> str:
        """Put this command's flags in place of the keywords that a message names, and commands for functions."""
        return _KEYWORD.sub(self._replacement, message)

    def command_line(self, arguments: Sequence[str], keywords: Mapping[str, Any]) -> str:
        """Return the user's command with these keywords set too, quoted for their shell."""
        added = [word for name, value in keywords.items() for word in self._words(name, value)]
        end = arguments.index("--") if "--" in arguments else len(arguments)
        words = ["condensation", *arguments[:end], *added, *arguments[end:]]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

    def _replacement(self, match: re.Match[str]) -> str:
        name, value = match[1], match[2]
        if name in _COMMANDS:
            return f"`condensation {_COMMANDS[name]}`"
        if name not in self._actions:
            return _as_setting(match) if self._has_settings_file else match[0]
        if value is None:
            return self._actions[name].option_strings[0]
        try:
            return shlex.join(self._words(name, ast.literal_eval(value))) or match[0]
        except (ValueError, SyntaxError):
            return f"{self._actions[name].option_strings[0]} {value}"

    def _words(self, name: str, value: Any) -> list[str]:
        action = self._actions.get(name)
        if action is None:
            return []
        flag = action.option_strings[0]
        if isinstance(action, argparse.BooleanOptionalAction):
            return [flag if value else action.option_strings[1]]
        if isinstance(value, bool):
            return [flag] if action.const in (None, value) else []
        return [flag, *map(str, value if isinstance(value, list) else [value])]


def _as_setting(keyword: re.Match[str]) -> str:
    """Spell a keyword as a line of a sweep's TOML file."""
    name, value, owner = keyword.groups()
    if value in ("True", "False"):
        value = value.lower()
    setting = f"`{name}`" if value is None else f"`{name} = {value}`"
    return f"{setting} in the settings file" if owner else setting
