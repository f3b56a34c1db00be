"""dist(u*, F_p), bounded where that is possible and estimated by trained fits elsewhere."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.data import DataLike, Target, read_data
from condensation.analysis.rank import Distances, data_weights, least_squares_from_gram, rigorous_distances
from condensation.core import Seed, SettingError, check_count, generator, one_blas_thread, progress, shows_progress
from condensation.multiplicity import ActivationLike, as_activation
from condensation.verify._mlp import MLP
from condensation.verify.training import (
    AutogradLoss,
    as_device,
    check_size,
    init_uniform_density_,
    line_search_rule,
    train,
)

MOST_RANK = 1000
_ITERATIONS = 150


@shows_progress("finding distances")
def rank_distances(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    quadrature: Any = None,
    depth: int = 1,
    width: int = 50,
    max_rank: int | None = None,
    device: str | torch.device | None = None,
    rng: Seed = 0,
) -> Distances:
    """Return dist(u*, F_p), the distance in Theorem 3.2, for p = 0, …, ``max_rank``.

    ``data`` holds the nodes and u* at them. The distances are rigorous lower bounds for shallow one-input
    networks of ReLU, leaky ReLU or ``abs``, and for polynomial activations (``max_rank`` 128 by default).
    Otherwise they are the errors of trained fits, whose earlier layers have ``width`` neurons
    (``max_rank`` 24). A fit only estimates an infimum from above, and the result says so.

    >>> rank_distances("relu", "sample:three-cosines").rank_needed(1e-2).rank
    19
    """
    check_count("depth", depth)
    check_count("width", width)
    check_count("max_rank", max_rank, optional=True)
    if max_rank and max_rank > MOST_RANK:
        raise SettingError(f"`max_rank` is limited to {MOST_RANK}, not {max_rank}.")
    activation, found = as_activation(act), read_data(data, target=target)
    weights = data_weights(quadrature, found)
    if proven := rigorous_distances(activation, found.x, found.y, weights, depth, max_rank or 128):
        return proven
    check_size(max(width, max_rank or 0), depth, max(*found.x.shape, width), "depth")
    place, random, spread = as_device(device), generator(rng), np.ptp(found.x, axis=0)
    x = torch.tensor(2 * (found.x - found.x.min(axis=0)) / np.where(spread > 0, spread, 1) - 1, device=place)
    roots, y = (
        torch.tensor(np.sqrt(weights / weights.sum())[:, None], device=place),
        torch.tensor(found.y, device=place),
    )
    size, errors = float((roots * y).square().sum().sqrt()), [1.0]
    for k in progress(max_rank or 24, "fitting"):
        sizes = [x.shape[1], *[width] * (depth - 1), k + 1, y.shape[1]]
        model = MLP([activation] * depth, sizes, random)
        init_uniform_density_(model.hidden[0], gamma=max(1, sizes[1] ** (1 / sizes[0]) / 3), rng=random)  # type: ignore[arg-type]
        errors.append(min(errors[-1], _fit(model.to(place), x, roots, roots * y / (size or 1))))
    scope = "nothing: a better fit may exist, so this is no bound"
    return Distances(np.array(errors) * size * np.sqrt(weights.sum()), False, "trained fits", scope)


def _fit(model: MLP, x: Tensor, roots: Tensor, y: Tensor) -> float:
    """Train the hidden layers by L-BFGS, with the best readout at each step, and return the least error seen."""
    trainer = torch.optim.LBFGS(
        model.hidden.parameters(), max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )
    seen = [1.0]

    def log_loss(_step: int) -> Tensor:
        features = roots * model.layers(x)[-1]
        readout = _best_readout(features.detach(), y)
        loss = (features @ readout - y).square().sum()
        seen.append(loss.item())
        return torch.log(loss + 1e-30)

    objective = AutogradLoss(log_loss)
    with one_blas_thread:
        train(objective, line_search_rule(trainer, objective), steps=1)  # one step of L-BFGS holds all its iterations
    return float(np.sqrt(min(seen)))


def _best_readout(features: Tensor, y: Tensor) -> Tensor:
    """Sum over the points on their own device, so that only small matrices leave it."""
    gram = (features.T @ features).cpu().numpy()
    if not np.isfinite(gram).all():
        raise FloatingPointError
    return y.new_tensor(least_squares_from_gram(gram, (features.T @ y).cpu().numpy()))
