"""Where the 2p rule holds, where it fails, and what Adam changes."""

from pathlib import Path

from matplotlib.figure import Figure

import condensation

CASES = [
    ("x tanh(x)", "sample:fig3", "gd"),
    ("x tanh(x)", "sample:fig3", "adam"),
    ("x^2 tanh(x)", "sample:six-lines", "gd"),
]

figure = Figure(figsize=(13, 6.6), layout="constrained")
for (act, data, optimizer), (top, bottom) in zip(CASES, figure.subplots(2, 3).T, strict=True):
    check = condensation.verify_orientations(act, data, optimizer=optimizer)
    title = f"{act}, {optimizer}: {check.observed.n_lines} lines for p = {check.predicted.multiplicity}"
    condensation.plot.cosine_map(check, ax=top).set_title(title)
    condensation.plot.lines(check, ax=bottom).set_title(data)
    print(f"{title}, {check.verdict}")
Path("out").mkdir(exist_ok=True)
figure.savefig("out/two_p_rule.png", dpi=80)
