"""The manual's code runs, and prints what the manual shows."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from condensation._cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- numbers vary -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
NUMBER = r"[-+]?\d+(?:[,.]\d+)*(?:e[-+]?\d+)?"


def shows(shown, printed, *, numbers_vary=False):
    """Compare words exactly and numbers roughly. A line that holds only … stands for any text."""
    pieces = [" ".join(piece.split()) for piece in re.split(r"^ *…$", shown, flags=re.MULTILINE)]
    patterns = [f"({NUMBER})".join(map(re.escape, re.split(NUMBER, piece))) for piece in pieces]
    match = re.fullmatch(".*?".join(patterns), " ".join(printed.split()))
    if match is None or numbers_vary:
        return match is not None
    found, expected = ([float(n.replace(",", "")) for n in ns] for ns in (match.groups(), re.findall(NUMBER, shown)))
    return found == pytest.approx(expected, rel=0.05, abs=0.005)


def test_a_wrong_word_or_number_is_noticed():
    assert shows("3 lines\n…\nat 0.50", "3 lines, and more,  at 0.501")
    assert not shows("3 lines\n…\nat 0.50", "4 lines, and more, at 0.501")
    assert not shows("3 lines", "3 planes", numbers_vary=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_prints_what_it_shows_and_its_links_resolve(page, tmp_path, monkeypatch, capsys, sweeps_in_a_thread):
    text = page.read_text(encoding="utf-8")
    assert [link for link in re.findall(r"\]\(([^)#]+)[)#]", text) if not (page.parent / link).exists()] == []
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for numbers_vary, language, code in BLOCK.findall(text):
        if language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
            assert [promise for promise in re.findall(r"# → (.*)", code) if promise not in printed] == []
        elif language == "console":
            command, _, shown = code.partition("\n")
            main(shlex.split(command.removeprefix("$ condensation ")))
            output = capsys.readouterr()
            assert shows(shown, output.out or output.err, numbers_vary=numbers_vary), output
        elif language == "text":
            assert shows(code, printed, numbers_vary=numbers_vary), printed
    plt.close("all")
