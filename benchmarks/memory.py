"""Time and peak extra memory on memory-mapped float32 files, at n and at 10n rows."""

import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np

import condensation

JOBS = {  # rows, columns, work
    "p = 1": (60_000, 784, lambda x, y: condensation.predict_orientations("x", (x, y))),
    "p = 2": (60_000, 784, lambda x, y: condensation.predict_orientations("x^2", (x, y))),
    "p = 3": (6_000, 784, lambda x, y: condensation.predict_orientations("x^3", (x, y))),
    "ε-rank": (1_000_000, 64, lambda x, y: condensation.epsilon_rank(x)),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", condensation.CondensationWarning)
    print("| Work | Shape | Seconds | Extra MB |\n|---|---|---|---|")
    for name, (rows, columns, work) in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            x = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.float32, (10 * rows, columns))
            for seed, part in enumerate(np.array_split(x, 100)):
                part[:] = np.random.default_rng(seed).standard_normal(part.shape, np.float32)
            x.flush()
            y = x[:, 0] * x[:, 1] + x[:, 2] ** 3
            for count in (rows, 10 * rows):
                tracemalloc.start()
                start = time.perf_counter()
                work(x[:count], y[:count])
                seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                print(f"| {name} | {count:,} × {columns} | {seconds:.2f} | {peak / 1e6:.0f} |", flush=True)
