"""Textbook problems with known answers, and how often the bootstrap's angle holds the true line.

Usage: python benchmarks/textbook.py {known,coverage}

Each study of known answers yields rows of (what, known, found).
"""

import argparse
import itertools
import math
import warnings
from collections.abc import Iterator

import numpy as np

import condensation as c

Rows = Iterator[tuple[str, float, float]]
HERMITE = {1: "z", 2: "z^2 - 1", 3: "z^3 - 3*z", 4: "z^4 - 6*z^2 + 3"}
SAMPLES, RESAMPLES = 200, 200
POPULATIONS = [  # the activation, the target, its number of inputs, and the rows of a sample
    ("tanh", "sin(x1 + x2) + x3^2/2", 5, 200),
    ("x^2", "cos(x1) + x1*x2/2", 3, 500),
    ("x^2 tanh(x)", "sin(3*x1) + 0.3", 1, 300),
]


def degrees(lines: np.ndarray, known: np.ndarray) -> float:
    """Return the worst angle from a line of either set to the nearest of the other."""
    cosines = np.abs(lines @ (known / np.linalg.norm(known, axis=1, keepdims=True)).T).clip(0, 1)
    return math.degrees(math.acos(min(cosines.max(axis=0).min(), cosines.max(axis=1).min())))


def parity(size: int, dim: int = 5) -> tuple[np.ndarray, np.ndarray]:
    x = np.array(list(itertools.product([-1.0, 1.0], repeat=dim)))
    return x, x[:, :size].prod(axis=1)


def hermite_teachers() -> Rows:
    """For Gaussian inputs, the k-th Hermite polynomial of v·x has F = k!·cₖ·(v·w)ᵏ, and cancels all lower orders."""
    teacher = np.array([[0.6, 0.8, 0.0]])
    for order, polynomial in HERMITE.items():
        population = c.Population(polynomial.replace("z", "(0.6*x1 + 0.8*x2)"), dim=3)
        found = c.predict_orientations("exp(x) - 1", population, bias=False)
        yield f"Hermite teacher {order}: the order", order, found.order
        yield f"Hermite teacher {order}: the strength", 1, found.strengths[0]
        yield f"Hermite teacher {order}: degrees from it", 0, degrees(found.lines, teacher)


def sparse_parities() -> Rows:
    """F is the product of k weights, which is largest where they have one size."""
    for act, size in (("gelu", 2), ("tanh", 3)):
        found = c.predict_orientations(act, parity(size), bias=False)
        signs = [(1, *rest, *[0] * (5 - size)) for rest in itertools.product([-1, 1], repeat=size - 1)]
        yield f"{size}-parity: the order", size, found.order
        yield f"{size}-parity: degrees from the sign patterns", 0, degrees(found.lines, np.array(signs))


def modular_addition() -> Rows:
    """With z², each neuron takes one frequency in both summands, at any two phases."""
    for modulus in (5, 7):
        pairs = np.array(list(itertools.product(range(modulus), repeat=2)))
        data = np.eye(modulus)[pairs].reshape(len(pairs), -1), pairs.sum(axis=1) % modulus
        families = c.predict_orientations("x^2", data, loss="cross_entropy", bias=False).families
        spectra = [np.abs(np.fft.rfft(one.subspace.reshape(-1, modulus))) ** 2 for one in families]
        powers = np.array([spectrum.sum(axis=0) / spectrum.sum() for spectrum in spectra])
        yield f"Modulo {modulus}: families, each of its own frequency", modulus // 2, len(set(powers.argmax(axis=1)))
        yield f"Modulo {modulus}: the least power in one frequency", 1, powers.max(axis=1).min()
        yield f"Modulo {modulus}: their dimension", 2, max(one.dimension for one in families)


def plateau_exponents() -> Rows:
    """The first plateau lasts as std^(1 − k). The forecast integrates the whole activation, and knows no order."""
    for act, size in (("gelu", 2), ("tanh", 3)):
        settings = {"lr": 0.05, "width": 8, "n_runs": 1, "bias": False}
        steps = [
            c.forecast(act, parity(size), init_std=std, steps=1e4 / std ** (size - 1) // 1, **settings)
            for std in (1e-3, 1e-4)
        ]
        order = c.predict_orientations(act, parity(size), bias=False).order
        yield (
            f"{size}-parity: the plateau's exponent",
            order - 1,
            math.log10(steps[1].escape_step / steps[0].escape_step),
        )


STUDIES = hermite_teachers, sparse_parities, modular_addition, plateau_exponents


def coverage() -> None:
    """Follow the population's strongest line: does the nearest line of a sample have it within its 90% angle?"""
    print("| Activation | Target | Rows | Samples in which the angle holds the line | Median angle |")
    for number, (act, target, dim, n_rows) in enumerate(POPULATIONS):
        population = c.Population(target, dim=dim, inputs="uniform" if dim == 1 else "normal")
        true = c.predict_orientations(act, population).lines[:1]
        held, angles = [], []
        for seed in range(SAMPLES):
            found = c.predict_orientations(act, population.sample(n_rows, rng=np.random.default_rng([number, seed])))
            nearest = np.abs(found.lines @ true[0]).argmax()
            angles.append(found.bootstrap(n_resamples=RESAMPLES, rng=seed).angles[nearest])
            held.append(degrees(found.lines[[nearest]], true) <= angles[-1])
        print(f"| {act} | {target} | {n_rows} | {sum(held)} of {SAMPLES} | {np.median(angles):.2g}° |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["known", "coverage"])
    warnings.simplefilter("ignore", c.CondensationWarning)
    if parser.parse_args().study == "coverage":
        coverage()
    else:
        print("| What | Known | Found |")
        for what, known, found in itertools.chain.from_iterable(study() for study in STUDIES):
            print(f"| {what} | {known:.5g} | {found:.5g} |", flush=True)
