import inspect
import json
import re

import numpy as np
import pytest

import condensation
from condensation._arguments import build_parser
from condensation._cli import main


@pytest.fixture
def run(capsys):
    return lambda *words: (main([str(word) for word in words]), *capsys.readouterr())


def test_activation(run, tmp_path):
    status, out, _ = run("activation", "x - tanh x", "--json", "--plot", tmp_path / "a.svg")
    assert (status, json.loads(out)["multiplicity"]) == (0, 3)
    assert "leading term" in (tmp_path / "a.svg").read_text()


def test_predict_reads_a_file_and_its_target(run, tmp_path, same_lines):
    (tmp_path / "t.csv").write_text("y,a\n1,2\n3,-1\n")
    status, out, _ = run("predict", "tanh", tmp_path / "t.csv", "--target", "y", "--json")
    assert (status, json.loads(out)["coordinates"]) == (0, ["a", "bias"])
    same_lines(np.array(json.loads(out)["lines"]), [-1, 4])


@pytest.mark.parametrize("data", ["sample:fig5", "sample:fig3"])
def test_verify_prints_and_draws(run, tmp_path, data):
    status, out, _ = run("verify", "x tanh x", data, "--plot", tmp_path / "new" / "v.png")
    assert (status, out.split(":")[0]) == (0, "Confirmed")
    assert [path.read_bytes()[1:4] for path in (tmp_path / "new").iterdir()] == [b"PNG"]


def test_exit_status(run):
    status, out, _ = run("verify", "tanh", "sample:fig5", "--init-std", 1, "--json")
    assert (status, json.loads(out)["verdict"]) == (3, "inconclusive")
    status, out, err = run("predict", "tanj", "sample:fig5")
    assert (status, out) == (2, "")
    assert "tanj" in err


def test_a_printed_result_names_commands_and_not_functions(run):
    out = run("predict", "relu", "sample:fig3")[1]
    assert "`condensation verify`" in " ".join(out.split())
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize(
    ("command", "one_hot", "exclude"),
    [
        ("predict --one-hot district tanh flats.csv", ["district"], None),
        ("predict --one district floor tanh flats.csv --lr 1", ["district", "floor"], None),
        ("predict --one-hot tanh flats.csv", [], None),
        ("predict tanh --exclude id --one-hot district flats.csv", ["district"], ["id"]),
        ("predict --one-hot district --exclude id tanh flats.csv", ["district"], ["id"]),
        ("predict --exclude id tanh --lr 1 flats.csv", None, ["id"]),
        ("predict tanh flats.csv --one-hot district floor", ["district", "floor"], None),
        ("staircase --one-hot flats.csv --steps 20", [], None),
    ],
)
def test_a_list_of_columns_leaves_the_arguments_that_follow_it(command, one_hot, exclude):
    options = vars(build_parser().parse_args(command.split()))
    assert (options["data"], options.get("one_hot"), options.get("exclude")) == ("flats.csv", one_hot, exclude)


def test_a_sweep_advises_only_settings_that_it_has(sweeps_in_a_thread):
    [reason] = condensation.sweep(activations="x^2", data="sample:fig5", lr=50.0, init_stds=0.5, widths=8).reason
    named = set(re.findall(r"`(\w+)[`=]", reason))
    assert "init_stds" in named
    assert named <= set(inspect.signature(condensation.sweep).parameters)


def test_a_sweep_speaks_in_the_words_of_its_settings_file(run, tmp_path, sweeps_in_a_thread):
    (tmp_path / "t.csv").write_text("a,b,y\n1e6,0.1,1\n-2e6,0.3,0\n3e6,-0.2,2\n")
    (tmp_path / "grid.toml").write_text("activations = ['tanh']\ndata = 't.csv'\nsteps = 5\nout = 'runs'")
    assert "`standardize = true` in the settings file" in run("sweep", tmp_path / "grid.toml")[2]


def test_the_defaults_in_the_help_are_those_of_the_functions():
    [commands] = build_parser()._subparsers._group_actions
    compared = set()
    for command in commands.choices.values():
        keywords = inspect.signature(getattr(condensation, command.get_default("function"))).parameters
        for action in command._actions:
            stated = re.search(r"\(default: ([\d.e-]+)\)", action.help or "")
            if stated and keywords[action.dest].default is not None:
                assert float(stated[1]) == keywords[action.dest].default, (command.prog, action.dest)
                compared.add(action.dest)
    assert compared >= {"lr", "steps", "eps"}


@pytest.mark.filterwarnings("always:Glyph .* missing:UserWarning")  # so that matplotlib's warnings reach the command
def test_letters_that_the_font_lacks_give_one_warning(run, tmp_path):
    (table := tmp_path / "flats.csv").write_text("面积,房间,y\n1,0,1\n-1,1,0\n0,-1,2\n", encoding="utf-8")
    status, _, err = run("predict", "tanh", table, "--plot", tmp_path / "lines.png")
    assert (status, err.count("font.family"), err.count("Glyph")) == (0, 1, 0)
