"""Find the trend of a loss that jitters, as that of minibatches does.

A moving average would leave ripples, and each ripple looks like a small plateau. So the logarithm of the loss is
fitted by a broken line, which bends only where the losses show beyond doubt that it must.
"""

import numpy as np

from condensation.core import FLOAT64_NOISE, Array, Indices

_HARMLESS = 1e-3  # jitter in the logarithm of the loss: a twentieth of the fall that ends a plateau
_OFTEN = 0.1  # of the steps. Noise turns the loss round at half of them or more, and momentum at very few
_SURE = 5.0  # standard errors that a bend needs; it is chosen from hundreds of places
_GROWTH = 1.02  # of the steps so far, within one block of losses; the shortest plateau spans over two blocks
_LONG_BLOCKS = 100  # whose means show noise that lasts for several steps
_MOST_BENDS = 60  # two or three make a plateau and its drop
_MEDIAN_SIZE = 0.6745  # of a standard Gaussian
_MEAN_SIZE = 0.7979  # of the same
_SECOND_DIFFERENCE = np.sqrt(6)  # how much it enlarges independent noise


def is_noisy(loss: Array) -> bool:
    """Tell whether the loss often turns from falling to rising, or back."""
    changes = np.diff(_logs(loss))
    turns = changes[:-1] * changes[1:] < 0
    is_large = np.minimum(np.abs(changes[:-1]), np.abs(changes[1:])) > _HARMLESS
    return bool(np.sum(turns & is_large) > _OFTEN * len(loss))


def trend(steps: Array, loss: Array) -> Array:
    """Return the loss without its noise, at the same steps. It needs three losses, of which none is negative."""
    logs = _logs(loss)
    starts = _block_starts(len(logs))
    counts = np.diff(starts, append=len(logs))
    times = np.add.reduceat(steps, starts) / counts
    means = np.add.reduceat(logs, starts) / counts
    errors = _noise_by_block(logs, starts, counts) / np.sqrt(counts)

    # In units of its standard error, every block counts alike.
    inner = times[1:-1]
    line = _terms(times, inner[:0]) / errors[:, None]
    bends = _terms(times, inner)[:, line.shape[1] :] / errors[:, None]
    chosen = _useful_bends(line, bends, means / errors)
    corners = inner[_needed_bends(line, bends, means / errors, chosen)]
    coefficients = np.linalg.lstsq(_terms(times, corners) / errors[:, None], means / errors, rcond=None)[0]
    knots = np.array([steps[0], *np.sort(corners), steps[-1]])
    fitted = np.interp(steps, knots, _terms(knots, corners) @ coefficients)
    return np.asarray(np.exp(fitted.clip(logs.min(), logs.max())))


def _logs(loss: Array) -> Array:
    """Take logarithms. A loss of exactly 0, as a lucky minibatch gives, counts as the least other one."""
    return np.asarray(np.log(np.maximum(loss, loss[loss > 0].min(initial=1.0))))


def _block_starts(count: int) -> Indices:
    """Split the losses into blocks that lengthen as the run goes on, as its plateaus do."""
    powers = _GROWTH ** np.arange(np.log(count) / np.log(_GROWTH))
    return np.union1d([0], powers.astype(np.intp))


def _noise_by_block(logs: Array, starts: Indices, counts: Indices) -> Array:
    """Return the noise of one log loss in each block, if all were independent.

    A short block can seem quiet by chance, so none counts as quieter than the run as a whole.
    """
    usual = max(_noise(logs), _HARMLESS)
    sizes = np.pad(np.abs(np.diff(logs, 2)), 1, mode="edge")
    local = np.add.reduceat(sizes, starts) / counts / (_MEAN_SIZE * _SECOND_DIFFERENCE)
    # Noise that lasts for several steps averages out more slowly, and so counts as larger.
    length = max(1, len(logs) // _LONG_BLOCKS)
    long_means = logs[: len(logs) // length * length].reshape(-1, length).mean(axis=1)
    persistence = max(1.0, _noise(long_means) * np.sqrt(length) / usual)
    return np.asarray(persistence * np.maximum(local, usual))


def _noise(values: Array) -> float:
    """Return the standard deviation of independent noise. Second differences take out the trend."""
    return float(np.median(np.abs(np.diff(values, 2))) / (_MEDIAN_SIZE * _SECOND_DIFFERENCE))


def _terms(times: Array, corners: Array) -> Array:
    """Return the columns that add up to a broken line: a constant, the time, and a bend at each corner."""
    return np.column_stack([np.ones(len(times)), times, np.maximum(corners - times[:, None], 0)])


def _useful_bends(line: Array, bends: Array, values: Array) -> list[int]:
    """Add to the line the bend that explains most of the values, until no other is sure. Return their places."""
    basis = np.linalg.qr(line)[0]
    unused = bends - basis @ (basis.T @ bends)  # the part of each bend that the line cannot yet make
    least = FLOAT64_NOISE * np.sum(bends**2, axis=0)  # a bend with no more left repeats those that the line has
    chosen: list[int] = []
    for _ in range(_MOST_BENDS):
        squares = np.sum(unused**2, axis=0)
        scores = np.abs(values @ unused) / np.sqrt(np.where(squares > least, squares, np.inf))
        best = int(scores.argmax())
        if scores[best] < _SURE:
            break
        chosen.append(best)
        unused -= np.outer(unused[:, best], unused[:, best] @ unused / squares[best])
    return chosen


def _needed_bends(line: Array, bends: Array, values: Array, chosen: list[int]) -> list[int]:
    """Leave out the bends that those chosen after them have made needless."""
    needed = list(chosen)
    while needed:
        basis, triangle = np.linalg.qr(np.column_stack([line, bends[:, needed]]))
        inverse = np.linalg.inv(triangle)[line.shape[1] :]
        scores = np.abs(inverse @ (basis.T @ values)) / np.linalg.norm(inverse, axis=1)  # coefficients over errors
        if scores.min() >= _SURE:
            break
        del needed[int(scores.argmin())]
    return needed
