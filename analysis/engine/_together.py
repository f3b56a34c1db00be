"""Take the optimiser's own steps from several starts at once, where only their losses are wanted."""

import numpy as np

from condensation.analysis.engine._network import Network
from condensation.analysis.run import Optimizer
from condensation.core import Array, progress

_CACHED_NUMBERS = 2**16  # neurons × rows of the networks that share a pass over the data


def n_together(network: Network) -> int:
    """Return how many starts share a pass over the data."""
    return max(1, _CACHED_NUMBERS // (network.width * len(network.x)))


def losses_together(network: Network, optimizer: Optimizer, starts: Array, levels: Array, steps: int) -> list[Array]:
    """Return each start's loss at every step, until it is down to its own level or is no longer finite."""
    groups = np.array_split(np.arange(len(starts)), -(-len(starts) // n_together(network)))
    return [losses for group in groups for losses in _of_group(network, optimizer, starts[group], levels[group], steps)]


def _of_group(network: Network, optimizer: Optimizer, weights: Array, levels: Array, steps: int) -> list[Array]:
    memory, gradient = optimizer.start(), np.zeros_like(weights)
    losses, going = [], np.ones(len(weights), dtype=bool)
    for _ in progress(steps + 1, "following other starts"):
        losses.append(np.full(len(weights), np.nan))
        losses[-1][going], gradient[going] = network.losses_and_gradients(weights[going])
        going = np.isfinite(losses[-1]) & (losses[-1] > levels)
        if not going.any():
            break
        weights = optimizer.step(memory, weights, gradient)
    return [own[np.isfinite(own)] for own in np.array(losses).T]
