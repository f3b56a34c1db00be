"""Fuzz a reader with atheris. Usage: python benchmarks/fuzz.py formula|table [libFuzzer options]"""

import contextlib
import re
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np
import sympy  # noqa: F401  (loaded first, so that only this package is instrumented)

with atheris.instrument_imports(include=["condensation"]):
    import condensation

TOKENS = ["x", "x", "(", ")", "+", "-", "*", "/", "^", "|", ",", " ", "0", "1", "2", "9", ".5", "e", "pi", "²", "<"]
TOKENS += [f"{name}(" for name in ("tanh", "exp", "log", "sqrt", "relu", "max", "sin", "gelu", "where", "sign")]
CELLS = ["1", "2.5", "-3", "1,5", "1.234", "1e3", "a", "y", "NA", '"', "#", "−", ",", ";", "\t", " ", "\n", "\n", "\r"]


def text_of(raw: bytes, tokens: list[str]) -> str:
    """Half of the inputs are spelt in tokens, which reach deeper than raw bytes do."""
    return "".join(tokens[k % len(tokens)] for k in raw[1:]) if raw[:1] > b"\x7f" else raw.decode(errors="replace")


def formula(raw: bytes) -> None:
    with contextlib.suppress(condensation.CondensationError):
        term = condensation.leading_term(text_of(raw, TOKENS))
        assert (term.kind == "smooth") == (term.multiplicity is not None)


def table(raw: bytes) -> None:
    PATH.write_bytes(text_of(raw, CELLS).encode() if raw[:1] > b"\x7f" else raw)
    with contextlib.suppress(condensation.CondensationError):
        data = condensation.read_data(PATH)
        assert np.isfinite(np.column_stack([data.x, data.y])).all()
        assert len(data.x) <= len(re.split(rb"\r|\n", PATH.read_bytes()))


warnings.simplefilter("ignore")
with tempfile.TemporaryDirectory() as folder:
    PATH = Path(folder, "table.csv")
    atheris.Setup([sys.argv[0], *sys.argv[2:]], {"formula": formula, "table": table}[sys.argv[1]])
    atheris.Fuzz()
