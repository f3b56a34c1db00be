"""The public API is a promise."""

import dataclasses
import inspect
import re
from pathlib import Path

import condensation
from condensation._arguments import build_parser

ROOT = Path(__file__).parents[2]


def arguments(name, function):
    yield name
    for k, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name != "self":
            place = "keyword" if p.kind is p.KEYWORD_ONLY else k
            yield f"{name}({place}: {p.name}{'' if p.default is p.empty else f'={p.default!r}'})"


def promises():
    parts = [(getattr(condensation, name), f"{name}.") for name in ("plot", "strategies", "deepxde")]
    for module, prefix in ((condensation, ""), *parts):
        for name in module.__all__:
            item = getattr(module, name)
            is_result = hasattr(item, "to_dict") or (inspect.isclass(item) and issubclass(item, BaseException))
            yield from arguments(prefix + name, item) if callable(item) and not is_result else [name]
            if inspect.isclass(item) and not issubclass(item, BaseException):
                fields = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
                for member in (member for member in (*fields, *dir(item)) if not member.startswith("_")):
                    value = getattr(item, member, None)
                    yield from (
                        arguments(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]
                    )
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield from (f"condensation {command} {flag}" for flag in parser._option_string_actions)


def test_the_public_api_is_the_pinned_one():
    assert set(promises()) == set(Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines())


def test_the_api_page_names_everything():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    assert {*condensation.__all__, *condensation.plot.__all__} <= words


def test_every_public_function_has_an_example():
    items = [getattr(module, name) for module in (condensation, condensation.plot) for name in module.__all__]
    is_called = [item for item in items if inspect.isfunction(item)] + [condensation.Monitor, condensation.Poisson]
    assert [item.__name__ for item in is_called if ">>>" not in item.__doc__] == []
