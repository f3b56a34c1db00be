"""How close neurons are expected to come to their lines, and when, against plain torch training."""

import re

import numpy as np
import pytest
import torch
from plain_training import TwoLayers, angle, half_squares, neurons, steps, tensors
from torch.nn.functional import cross_entropy

import condensation as c

X = np.linspace(-1, 1.5, 40)
Y = np.sin(3 * X) + np.sin(6 * X) / 2 + 0.3
LABELS = np.digitize(Y, [-0.3, 0.9])
WIDTH = 64
# The package and torch start from different random weights, and the median over 64 neurons differs that much.
DRAWS_DIFFER = 1.5


def angles_in_training(lines, count, *, init_std, loss="mse", **settings):
    """Return the median angle to the lines after each step of torch's SGD."""
    x, y = tensors(X, Y)
    model = TwoLayers(torch.tanh, 1, 1 if loss == "mse" else 3, width=WIDTH, std=init_std)
    y, criterion = (y, half_squares) if loss == "mse" else (torch.tensor(LABELS), cross_entropy)
    run = steps(model, torch.optim.SGD(model.parameters(), **settings), x, y, count, loss=criterion)
    return np.array([angle(neurons(model.hidden), lines) for _ in run])


@pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"init_std": 1e-2, "lr": 0.05},
        {"init_std": 1e-3, "lr": 0.05},
        {"init_std": 1e-2, "lr": 0.005, "momentum": 0.9},
        {"init_std": 1e-2, "lr": 0.1, "loss": "cross_entropy"},
        {"init_std": 1e-3, "lr": 0.1, "loss": "cross_entropy"},
        {"init_std": 1e-3, "lr": 0.01, "loss": "cross_entropy", "momentum": 0.9},
    ],
    ids=str,
)
def test_the_expected_angle_is_the_least_one_in_training(settings):
    found = c.predict_orientations("tanh", (X, LABELS if "loss" in settings else Y), width=WIDTH, **settings)
    angles = angles_in_training(found.lines, 600, **settings)
    assert 1 / DRAWS_DIFFER < found.expected_angle / angles.min() < DRAWS_DIFFER


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_the_steps_that_a_warning_gives_are_those_of_training(momentum):
    """Small steps follow a flow, so training at a 1000-fold rate takes a thousandth of the steps."""
    lr, speedup = 2e-5 * (1 - momentum), 1000
    with pytest.warns(c.CondensationWarning, match="steps to reach these lines") as caught:
        found = c.predict_orientations("tanh", (X, Y), width=WIDTH, init_std=1e-4, lr=lr, momentum=momentum)
    said = float(re.search(r"need about (\S+) steps", " ".join(str(one.message) for one in caught))[1])
    angles = angles_in_training(found.lines, 600, init_std=1e-4, lr=speedup * lr, momentum=momentum)
    assert angles.min() < 5
    assert 1 / DRAWS_DIFFER < said / (speedup * (angles <= 5).argmax()) < DRAWS_DIFFER
