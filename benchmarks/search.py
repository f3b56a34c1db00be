"""How many attracting lines does the search miss? Homotopy continuation gives all of them."""

import warnings

import numpy as np

import condensation

warnings.simplefilter("ignore", condensation.CondensationWarning)
missed = lines = incomplete = 0
for seed in range(1000):
    rng, (p, inputs) = np.random.default_rng(seed), [(3, 2), (3, 4), (3, 6), (4, 3), (4, 4), (5, 3)][seed % 6]
    rows = rng.integers(10, 80)
    x = rng.standard_normal((rows, inputs)) * rng.uniform(0.3, 3, inputs) + seed % 2 * rng.uniform(-3, 3, inputs)
    data = x, rng.standard_normal(rows) + seed % 3 / 3
    roots, found = condensation.fixed_points(f"x^{p}", data), condensation.predict_orientations(f"x^{p}", data)
    absent = np.abs(roots.directions[roots.attracting] @ found.lines.T).max(axis=1) < 1 - 1e-9
    missed, lines, incomplete = missed + absent.sum(), lines + len(absent), incomplete + (not roots.complete)
print(f"{missed} of {lines} attracting lines missed; {incomplete} of 1000 lists of roots were incomplete")
