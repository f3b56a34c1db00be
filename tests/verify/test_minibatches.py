"""Minibatch Adam's lines, against torch's own Adam on real minibatches."""

import itertools

import numpy as np
import pytest
import torch
from plain_training import TwoLayers, angle, neurons, steps, tensors

import condensation as c

RNG = np.random.default_rng(5)
X = RNG.standard_normal((48, 3)) * [1, 2, 0.5] + [0.3, 0, -0.2]
Y = np.sin(X @ RNG.standard_normal((3, 3)) + [1, 2, 3]) + 0.2


@pytest.mark.parametrize(
    ("act", "outputs", "batch_size"),
    [
        ("tanh", 1, 8),
        ("tanh", 3, 4),
        ("x tanh(x)", 1, 8),
        ("x^3", 3, 8),
        ("relu", 1, 4),
        ("softplus", 3, 8),
        ("tanh", 1, 46),
    ],
)
def test_neurons_take_the_damped_lines_and_not_those_of_full_batches(act, outputs, batch_size):
    data = X, Y[:, :outputs]
    model = TwoLayers(c.as_activation(act), 3, outputs, std=1e-9)
    optimizer = torch.optim.Adam(model.parameters(), 1e-9, eps=1e-300)
    list(steps(model, optimizer, *tensors(*data), 1500, batch_size=batch_size))
    w = neurons(model.hidden)
    ours = c.predict_orientations(act, data, optimizer="adam", batch_size=batch_size, drop_last=False)
    assert angle(w, ours.lines) < 3
    assert angle(w, c.predict_orientations(act, data, optimizer="adam").lines) > 2 * angle(w, ours.lines)


@pytest.mark.parametrize("size", [1, 3, 6])
def test_the_closed_form_is_the_mean_over_the_root_mean_square_of_all_batches(size, same_lines):
    x, y = X[:7], Y[:7, 0]
    rows = y[:, None] * np.column_stack([x, np.ones(7)])
    gradients = np.array([rows[list(batch)].mean(axis=0) for batch in itertools.combinations(range(7), size)])
    found = c.predict_orientations("tanh", (x, y), optimizer="adam", batch_size=size)
    same_lines(found.lines, gradients.mean(axis=0) / np.sqrt(np.mean(gradients**2, axis=0)), 1e-12)


@pytest.mark.parametrize(("optimizer", "size"), [("adam", 48), ("adamw", 1000), ("sgd", 4)])
def test_whole_batches_and_gradient_descent_keep_their_lines(optimizer, size, same_lines):
    plain = c.predict_orientations("x^2", (X, Y[:, 0]), optimizer="gd" if optimizer == "sgd" else "adam")
    same_lines(c.predict_orientations("x^2", (X, Y[:, 0]), optimizer=optimizer, batch_size=size).lines, plain.lines)


def test_a_check_confirms_the_damped_line_and_not_the_corner():
    data, settings = (X, Y[:, 0]), {"optimizer": "adam", "batch_size": 4}
    corner = c.predict_orientations("tanh", data, optimizer="adam").lines
    assert c.verify_orientations("tanh", data, width=256, **settings).verdict == "confirmed"
    wrong = c.verify_orientations("tanh", data, prediction=corner, steps=150, **settings)
    assert (wrong.verdict, wrong.coverage, wrong.untested) == ("inconclusive", 0, (0,))
    assert wrong.closest_angle > 5


def test_layers_take_the_same_lines(same_lines):
    model = TwoLayers(torch.tanh, 3, std=1e-9)
    found = c.predict_layers(model, (X, Y[:, 0]), optimizer="adam", batch_size=8)["hidden"]
    same_lines(found.lines, c.predict_orientations("tanh", (X, Y[:, 0]), optimizer="adam", batch_size=8).lines)
    check = c.verify_layers(model, (X, Y[:, 0]), optimizer="adam", batch_size=8, lr=1e-9, steps=50).layers["hidden"]
    assert check.closest_angle < 5


def test_the_frame_has_a_row_for_each_line():
    found = c.predict_orientations("x^2", (X, Y[:, 0]))
    frame = found.to_frame()
    assert list(frame.columns) == ["x0", "x1", "x2", "bias"]
    assert np.array_equal(frame.to_numpy(), found.lines)
