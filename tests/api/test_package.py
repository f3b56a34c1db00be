import contextlib
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from condensation import CondensationWarning

ROOT = Path(__file__).parents[2]
FOLDERS = {"api": "", "core": "core/", "multiplicity": "multiplicity/", "analysis": "analysis/", "verify": "verify/"}


def run(*words, **keywords):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True, **keywords).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Copy", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_every_file(source, wheel):
    files = {
        f"condensation/{inside}{path.relative_to(source / folder).as_posix()}"
        for folder, inside in FOLDERS.items()
        for path in (source / folder).rglob("*.*")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("condensation/")} == files


def install(origin, folder):
    """Return the content of each file of the package, as pip lays it down."""
    options = "--no-deps", "--no-build-isolation", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *options, "--target", folder, origin)
    return {path.relative_to(folder): path.read_bytes() for path in (folder / "condensation").rglob("*.*")}


def test_wheel_and_git_install_the_same_and_it_runs_from_a_script_named_analysis(source, wheel, tmp_path):
    folder = tmp_path / "wheel"
    assert install(wheel, folder) == install(f"git+{source.as_uri()}", tmp_path / "git")
    script = "import condensation as c; print(c.__file__, c.verify_orientations('x tanh x', 'sample:fig5').verdict)"
    (folder / "analysis.py").write_text(script)
    assert run(sys.executable, "analysis.py", cwd=folder) == f"{folder}/condensation/__init__.py confirmed\n"


def test_predicting_loads_no_heavy_library():
    script = "import sys, condensation as c; c.predict_orientations('gelu', 'sample:fig3').shares; print(*sys.modules)"
    assert not {"torch", "matplotlib", "pandas"} & set(run(sys.executable, "-c", script).split())


EXPECTED = {  # a pattern for what each example is there to show
    "monitor_and_prune.py": r"loss before pruning \S+, after \S+ \([+-]0\.\d%\)",
    "prune_digits.py": r"unpruned test error [0-4]\.\d%(?s:.*)\n0\.01 .* [0-4]\.\d% ",
    "six_lines.py": r"confirmed(?s:.*)12 orientations in training, against 2p = 6",
    "two_p_rule.py": r"2 lines for p = 2, confirmed\n.*4 lines for p = 2, confirmed\n.*6 lines for p = 3, confirmed",
    "two_papers.py": r"(?s)(new[^\n]*, \d° off a line.*){2}: confirmed",
}
WARNED = {"prune_digits.py": "The output changed much"}  # it prunes too far on purpose, to draw the whole curve


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_shows_what_it_says(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), "300"])  # steps, for those that train for long
    warning = WARNED.get(script.name)
    with pytest.warns(CondensationWarning, match=warning) if warning else contextlib.nullcontext():
        runpy.run_path(str(script), run_name="__main__")
    out = capsys.readouterr().out
    assert re.search(EXPECTED[script.name], out), out
