import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_runs_from_a_script_named_analysis(source, wheel, tmp_path, kind):
    origin = wheel if kind == "wheel" else f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path, origin)
    script = "import condensation as c; print(c.__file__, c.verify_orientations('x tanh x', 'sample:fig5').verdict)"
    (tmp_path / "analysis.py").write_text(script)
    assert run(sys.executable, "analysis.py", cwd=tmp_path) == f"{tmp_path}/condensation/__init__.py confirmed\n"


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


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_shows_what_it_says(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), "300"])  # steps, for those that train for long
    runpy.run_path(str(script), run_name="__main__")
    out = capsys.readouterr().out
    assert re.search(EXPECTED[script.name], out), out
