"""The commands and their flags."""

import argparse
import importlib.metadata
from pathlib import Path
from typing import Any

from condensation.analysis.data import SAMPLES
from condensation.analysis.run import LOSSES, OPTIMIZERS

_ACT_HELP = "a name such as gelu, or a formula such as 'x^2 tanh(x)'"
_POPULATION = "population:FORMULA, a target in x1, x2, …"
_OPTIMIZERS = ", ".join(OPTIMIZERS)
_HALF = ", here with a factor ½: its gradient is half that of torch's mse_loss on one output"
_STAND_IN = "\0"  # no word of a command line can hold this
_LIST_FLAGS = {  # how many columns each takes, and what for
    "--columns": ("+", "the inputs (default: all but the target)"),
    "--exclude": ("+", "columns to leave out"),
    "--one-hot": ("*", "columns that become an input for each value (with no name: all columns of text)"),
}


class _Command(argparse.ArgumentParser):
    """A command in which a list of columns leaves the last of its words to the arguments that would be missing."""

    has_lists = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = self._with_lists_ended(list(args)) if self.has_lists else args
        options, unknown = super().parse_known_args(words, namespace)
        # Where FILE is optional, its default is a sample, which has no columns to list.
        lists = [flag for flag in _LIST_FLAGS if getattr(options, flag[2:].replace("-", "_"), None)]
        if lists and options.data is self.get_default("data"):
            self.error(f"{lists[0]} needs a FILE")
        return options, unknown

    def _with_lists_ended(self, words: list[str]) -> list[str]:
        """A list takes all words up to the next option. So lists go to the end, without the words that are needed."""
        places = [k for k, word in enumerate(words) if self._is_list(word)]
        if not places or {"-h", "--help", "--"} & set(words):
            return words
        n_missing = self._count_missing(words)
        others = list(words)
        lists: list[str] = []
        for start in reversed(places):
            end = next((k for k in range(start + 1, len(words)) if words[k].startswith("--")), len(words))
            if 0 < n_missing < end - start:
                end, n_missing = end - n_missing, 0
            lists = [*others[start:end], *lists]
            others[start:end] = []
        return others + lists

    def _count_missing(self, words: list[str]) -> int:
        """Parse with stand-ins for ACT and FILE at the end, and count those that are taken. A flag ends any list."""
        options = super().parse_known_args([*words, "--json", _STAND_IN, _STAND_IN])[0]
        return list(vars(options).values()).count(_STAND_IN)

    def _is_list(self, word: str) -> bool:
        return len(word) > len("--") and any(flag.startswith(word) for flag in _LIST_FLAGS)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. Each option is the keyword of the same name, and keeps its default if left out."""
    parser = argparse.ArgumentParser(
        prog="condensation",
        description="From small initial weights, a network's neurons turn onto a few lines, so that their input "
        "weights are parallel. Predict those lines and the plateaus of the loss, and check both by training.",
        epilog="Try: condensation verify 'x^2 tanh(x)' sample:fig5 --plot fig5.png",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("condensation"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)

    def command(name: str, function: str, purpose: str) -> _Command:
        sub = commands.add_parser(name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS)
        sub.set_defaults(function=function, command=sub)
        sub.add_argument("--json", action="store_true", default=False, help="print the result as JSON")
        if name != "reproduce":
            sub.add_argument("--plot", type=Path, metavar="FILE", help="draw it (.png, .pdf, .svg)")
        return sub

    activation = command(
        "activation", "leading_term", "Find an activation's multiplicity: its lowest power of x near 0."
    )
    activation.add_argument("act", metavar="ACT", help=_ACT_HELP)
    predict = command("predict", "predict_orientations", "Predict which way the neurons will point, without training.")
    verify = command("verify", "verify_orientations", "Predict, then train small networks, and say whether they agree.")
    forecast = command("forecast", "forecast", "Forecast when each plateau of the loss ends, without training.")
    for sub in (predict, verify, forecast):
        sub.add_argument("act", metavar="ACT", help=_ACT_HELP)
        sub.add_argument(
            "data",
            metavar="FILE",
            help=f"a table (CSV, Excel and more), sample:NAME ({', '.join(SAMPLES)}), or {_POPULATION}",
        )
        sub.add_argument("--optimizer", help=f"one of {_OPTIMIZERS} (default: gd, gradient descent)")
        sub.add_argument("--momentum", type=float, help="momentum of gd, sgd, rmsprop or muon (default: torch's)")
        sub.add_argument("--weight-decay", type=float, help="weight decay (default: torch's, which is mostly 0)")
        sub.add_argument(
            "--adam-eps", type=float, help="the small number that Adam and its like add to each step's divisor"
        )
        sub.add_argument("--no-bias", dest="bias", action="store_false", help="neurons have no bias")
    for sub in (predict, verify):
        sub.add_argument("--batch-size", type=int, help="rows in a minibatch (default: all)")
        sub.add_argument("--keep-last", dest="drop_last", action="store_false", help="also use a smaller last batch")

    forecast.add_argument("--lr", type=float, required=True, help="the learning rate, as torch.optim takes it")
    forecast.add_argument("--steps", type=float, help="how far to go (default: until no further drop is in sight)")
    forecast.add_argument("--n-runs", type=int, help="random starts to follow, for the range of each drop (default: 9)")
    forecast.add_argument("--check", action="store_true", help="also train from the same weights, and compare")
    predict.add_argument("--lr", type=float, help="your learning rate; with --init-std, tells how close neurons come")
    predict.add_argument(
        "--bootstrap",
        type=int,
        nargs="?",
        const=200,
        metavar="N",
        help="tell how the lines vary over N resamples, by default 200",
    )
    verify.add_argument("--dtype", help="the number type to train in: float64 (default) or float32")
    verify.add_argument(
        "--protocol",
        help="how gradient descent steps: plain (one rate), clock (a rate for each neuron, so that all grow), "
        "flow (the targets' mean is fitted at each step), or auto (default)",
    )
    verify.add_argument("--n-networks", type=int, help="networks to train side by side (default: to make 256 neurons)")

    stairs = command("staircase", "staircase", "Train a network, and count its independent neurons (ε-rank).")
    stairs.add_argument(
        "data",
        metavar="FILE",
        nargs="?",
        default="sample:three-cosines",
        help=f"a table, sample:NAME such as poisson, or {_POPULATION} (default: sample:three-cosines)",
    )
    stairs.add_argument("--act", default="tanh", help=f"{_ACT_HELP} (default: tanh)")
    stairs.add_argument("--depth", type=int, help="hidden layers (default: 2)")
    stairs.add_argument("--residual", action="store_true", help="add skip connections between the hidden layers")
    stairs.add_argument(
        "--init",
        help="initial weights: default (torch's), small, grid (neurons spread evenly over one input), or "
        "uniform_density (spread at random over the inputs' range)",
    )
    stairs.add_argument("--gamma", type=float, help="how steep the neurons of --init uniform_density are")
    stairs.add_argument("--optimizer", help=f"one of {_OPTIMIZERS} (default: adam)")
    stairs.add_argument("--every", type=int, help="steps between records")
    for sub in (forecast, stairs):
        sub.add_argument("--eps", type=float, help="how little a neuron may add and still count (default: 1e-6)")
    for sub in (predict, verify, forecast, stairs):
        sub.add_argument("--target", action="append", metavar="COLUMN", help="to predict (default: the last one)")
        sub.add_argument("--output-bias", action="store_true", help="the output has a bias")
        scale = _HALF if sub in (predict, verify) else ""
        sub.add_argument("--loss", help=f"one of {', '.join(LOSSES)} (default: mse, the squared error{scale})")
        _add_reading_flags(sub)
        needed = sub is forecast
        sub.add_argument("--width", type=int, required=needed, help="neurons in a hidden layer")
        sub.add_argument("--init-std", type=float, required=needed, help="standard deviation of small initial weights")
        sub.add_argument("--rng", "--seed", type=int, metavar="SEED", help="random seed (default: 0)")
    for sub, lr, steps in ((verify, "chosen for you", "until the neurons settle"), (stairs, "0.001", "10000")):
        sub.add_argument("--lr", type=float, help=f"a fixed learning rate (default: {lr})")
        sub.add_argument("--steps", type=int, help=f"run this many steps (default: {steps})")
    reproduce = command("reproduce", "reproduce", "Run the experiments of both papers, and write a report.")
    reproduce.add_argument("names", nargs="*", default=[], metavar="NAME", help="experiments (default: all)")
    reproduce.add_argument("--list", dest="listing", action="store_true", help="list the experiments")
    reproduce.add_argument("--quick", action="store_true", help="one seed, and the longest runs reduced")
    reproduce.add_argument("--seeds", type=int, help="how many seeds (default: 3)")
    reproduce.add_argument("--images", metavar="DIR", help="a folder of MNIST-style IDX or binary CIFAR files")
    reproduce.add_argument("--out", type=Path, metavar="DIR", help="for the report (default: out/reproduce)")
    sweep = command("sweep", "sweep", "Run verify on a grid of settings. A second call resumes it.")
    sweep.add_argument(
        "config",
        type=Path,
        metavar="FILE",
        help="a TOML file with lines such as: activations = ['tanh', 'relu'], data = 'table.csv', widths = [16, 64]",
    )
    sweep.add_argument("--out", type=Path, metavar="DIR", help="for finished runs (default: out/ and FILE's name)")
    sweep.add_argument("--csv", type=Path, metavar="FILE", help="for the table (default: sweep.csv among the runs)")
    sweep.add_argument("--scheduler", dest="executor", metavar="ADDRESS", help="run on this Dask cluster")
    for sub in (verify, stairs, reproduce, sweep):
        sub.add_argument("--device", help="where torch trains, such as cuda (default: cpu)")
    return parser


def _add_reading_flags(command: _Command) -> None:
    command.has_lists = True
    reading = command.add_argument_group("reading the file")
    for flag, (count, purpose) in _LIST_FLAGS.items():
        reading.add_argument(flag, nargs=count, action="extend", metavar="COLUMN", help=purpose)
    reading.add_argument("--sample-weight", metavar="COLUMN", help="the column by which each row counts in the loss")
    reading.add_argument("--drop-incomplete", action="store_true", help="leave out rows with a missing value")
    reading.add_argument(
        "--standardize", "--standardise", action="store_true", help="give each input mean 0, variance 1"
    )
    reading.add_argument(
        "--standardize-target", "--standardise-target", action="store_true", help="do the same to the target"
    )
    reading.add_argument("--delimiter", help="between the cells: one character, tab or space")
    reading.add_argument("--decimal", help="the decimal mark, . or ,")
    reading.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the columns have names")
    reading.add_argument("--encoding", help="the text encoding, such as cp1251 (default: detected)")
    reading.add_argument("--dim", type=int, help="a population's number of inputs (default: as its formula names)")
    reading.add_argument("--inputs", help="their distribution: normal (default), or uniform on [-1, 1]")
    reading.add_argument("--sheet", help="the name of the sheet in a workbook")
