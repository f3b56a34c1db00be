"""Where the 2p rule holds, where it fails, and what Adam changes."""

from pathlib import Path

from matplotlib.figure import Figure

import condensation

CASES = [
    (r"$x\,\tanh(x)$, gradient descent", "x tanh(x)", "sample:fig3", "gd"),
    (r"$x\,\tanh(x)$, Adam", "x tanh(x)", "sample:fig3", "adam"),
    (r"$x^2\,\tanh(x)$, gradient descent", "x^2 tanh(x)", "sample:six-lines", "gd"),
]

# One subfigure for each picture, so that the colour bars and the legends do not share a margin.
figure = Figure(figsize=(12, 6.8), layout="constrained")
for (heading, act, data, optimizer), (top, bottom) in zip(CASES, figure.subfigures(2, 3).T, strict=True):
    check = condensation.verify_orientations(act, data, optimizer=optimizer)
    finding = f"{check.observed.n_lines} lines for p = {check.predicted.multiplicity}"
    condensation.plot.cosine_map(check, ax=top.subplots()).set_title(f"{heading}\n{finding}")
    condensation.plot.lines(check, ax=bottom.subplots()).set_title(f"The lines on {data}")
    print(f"{act}, {optimizer}: {finding}, {check.verdict}")
Path("out").mkdir(exist_ok=True)
figure.savefig("out/two_p_rule.png", dpi=90)
