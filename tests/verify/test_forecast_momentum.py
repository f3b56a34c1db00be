"""What momentum does to a forecast, against closed forms and plain torch."""

import warnings

import numpy as np
import pytest
import torch

from condensation import forecast

# The network a·w·x with the target x. The mean of x² is 1, so the loss is (1 − a·w)².
X = np.array([-1.0, 1.0])


def product_forecast(start, **settings):
    return forecast("x", (X, X), initial=([[start]], [start]), bias=False, **settings)


@pytest.mark.filterwarnings("ignore:.*would outlast any real run")
@pytest.mark.parametrize("momentum", [0.5, 0.9, 0.99])
def test_momentum_shortens_a_long_plateau_as_the_closed_form_says(momentum):
    """From a = w the product a·w follows a logistic curve, at the rate 4·lr/(1 − momentum)."""
    start, lr = 1e-10, 1e-9
    rate = 4 * lr / (1 - momentum)
    run = product_forecast(start, lr=lr, momentum=momentum)

    def step_at(loss):
        product = 1 - np.sqrt(loss)
        return np.log(product / (1 - product) / start**2) / rate

    assert run.escape_step == pytest.approx(step_at(0.98), rel=0.005)
    assert run.plateaus[0].drop_step == pytest.approx(step_at(run.plateaus[0].drop_loss), rel=0.005)
    assert run.n_stepped < run.escape_step / 10  # so the plateau was crossed as a flow


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9])
@pytest.mark.parametrize("part_of_limit", [0.8, 1.1])
def test_momentum_raises_the_largest_stable_rate(momentum, part_of_limit):
    """At a = w = 1 the largest curvature is 4, and descent settles there only if 4·lr < 2·(1 + momentum)."""
    start, count = 0.99, 500
    lr = part_of_limit * 2 * (1 + momentum) / 4
    weight = torch.full((2,), start, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr, momentum)
    for _ in range(count):
        optimizer.zero_grad()
        (loss := (1 - weight.prod()).square()).backward()
        optimizer.step()
    settles = bool(loss < 1e-12 and (weight - 1).abs().max() < 1e-3)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = product_forecast(start, lr=lr, momentum=momentum, steps=count)
    is_warned_of = any("`lr` is too large" in str(one.message) for one in caught)
    assert settles == (part_of_limit < 1)
    assert (run.unstable_step is None, is_warned_of) == (settles, not settles)
