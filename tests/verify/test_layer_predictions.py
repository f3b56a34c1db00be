"""``predict_layers`` on convolutions and on models that are not plain, against plain torch training."""

import numpy as np
import pytest
import torch
from plain_training import TwoLayers, angle, grown_to, neurons, steps, tensors, to_stage_end
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune

import condensation as c

LINE = np.linspace(-1, 1.5, 40)
X, Y = tensors(LINE, np.sin(3 * LINE) + np.sin(6 * LINE) / 2 + 0.3)
DIGITS = load_digits(n_class=3)
IMAGES, LABELS = torch.tensor(DIGITS.images[:90, None] / 16), torch.tensor(DIGITS.target[:90])
MEAN = nn.AdaptiveAvgPool2d(1), nn.Flatten()


def cnn(*layers, std=1e-12):
    return c.init_small_(nn.Sequential(*layers).double(), std=std, rng=0)


@pytest.mark.parametrize(
    "layers",
    [
        (nn.Conv2d(1, 8, 3), nn.Tanh(), *MEAN, nn.Linear(8, 3)),
        (nn.Conv2d(1, 8, 3, 2, 1, padding_mode="reflect"), nn.GELU(), nn.Flatten(), nn.Linear(128, 3)),
        (nn.Conv2d(1, 8, (1, 2), (4, 3), dilation=2), nn.ReLU(inplace=True), *MEAN, nn.Linear(8, 3)),
        (nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Conv2d(8, 3, 1), *MEAN),
    ],
    ids=["mean", "dense", "kink", "all convolutions"],
)
def test_kernels_go_where_predicted(layers):
    model = cnn(*layers, std=1e-30)
    found = c.predict_layers(model, (IMAGES, LABELS), loss="cross_entropy")
    lr = min(3.0, 0.1 / found["0"].strengths[0])
    w = grown_to(1e-3, model, model[0], IMAGES, LABELS, lr, loss=cross_entropy)
    assert found.kernel_shapes == {"0": (1, *model[0].kernel_size)}
    assert angle(w, found["0"].lines) < 2


@pytest.mark.parametrize(
    ("readout", "batch_size"), [((*MEAN, nn.Linear(8, 2)), 10), ((nn.Flatten(), nn.Linear(72, 2)), None)]
)
def test_kernels_under_adam(readout, batch_size):
    model = cnn(nn.Conv2d(1, 8, 2, 3), nn.Tanh(), *readout)
    x = IMAGES + torch.rand(IMAGES.shape, generator=torch.Generator().manual_seed(0)) / 10  # blank pixels would tie
    y = (LABELS == 0).long()
    found = c.predict_layers(model, (x, y), loss="cross_entropy", optimizer="adam", batch_size=batch_size)
    optimizer = torch.optim.Adam(model.parameters(), 1e-12, eps=1e-300)
    list(steps(model, optimizer, x, y, 600, batch_size=batch_size, loss=cross_entropy))
    assert angle(neurons(model[0]), found["0"].lines) < 2


def test_a_check_of_kernels_draws_them_beside_the_trained_ones():
    model = cnn(nn.Conv2d(1, 16, 3), nn.Tanh(), *MEAN, nn.Linear(16, 3))
    check = c.verify_layers(model, (IMAGES, LABELS), loss="cross_entropy")
    assert (check.verdict, check.layers["0"].closest_angle < 1) == ("confirmed", True)
    predicted, trained, *_ = (image.get_array() for image in c.plot.kernels(check).images)
    kernel = check.predicted["0"].lines[0, :9].reshape(3, 3)
    assert np.allclose(predicted, kernel / np.abs(kernel).max())
    assert np.allclose(trained, predicted, atol=0.05)
    assert [len(c.plot.overview(result).axes) for result in (check, check.predicted)] == [2, 1]


@pytest.mark.parametrize(
    ("after", "lr"),
    [
        (lambda x, y: 2 * y, 0.1),
        (lambda x, y: (x + 1) * (1.5 - x) * y, 0.2),
        (lambda x, y: 3 * y.sigmoid() - 1, 0.5),
        (lambda x, y: y + x, 0.2),
    ],
    ids=["factor", "boundary", "sigmoid", "shortcut"],
)
def test_whatever_follows_the_last_layer_is_allowed_for(after, lr):
    model = TwoLayers(torch.tanh, 1, std=1e-9, output_bias=True, after=after)
    found = c.predict_layers(model, (X, Y))
    assert found.small
    assert angle(grown_to(1e-3, model, model.hidden, X, Y, lr), found["hidden"].lines) < 0.5


@pytest.mark.parametrize("frozen", ["hidden.weight", "hidden.bias", "out.bias"])
def test_frozen_parameters_do_not_move(frozen):
    model = TwoLayers(torch.tanh, 1, std=1e-9, output_bias=frozen == "out.bias")
    model.get_parameter(frozen).requires_grad_(False)
    found = c.predict_layers(model, (X, Y))["hidden"]
    assert found.coordinates == ("x0", "bias")
    assert angle(grown_to(1e-3, model, model.hidden, X, Y, 0.2), found.lines) < 0.5


def test_weight_norm_keeps_the_lines_of_gradient_descent():
    x = torch.cat([X, X.square()], dim=1)
    model = TwoLayers(torch.tanh, 2, std=1e-6)
    parametrizations.weight_norm(model.hidden)
    found = c.predict_layers(model, (x, Y))["hidden"]
    assert angle(grown_to(1e-3, model, model.hidden, x, Y, 0.05), found.lines) < 2


def wrapped(wrap):
    model = TwoLayers(torch.tanh, 1, std=1e-9)
    with torch.no_grad():
        wrap(model.hidden)
    return model


@pytest.mark.parametrize(
    "model",
    [
        wrapped(parametrizations.weight_norm),
        wrapped(lambda layer: prune.l1_unstructured(layer, "weight", 0.2)),
        cnn(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(6), nn.Flatten(), nn.Linear(4, 3)),
        cnn(nn.Conv2d(1, 4, 3), nn.Sigmoid(), nn.Flatten(), nn.Linear(144, 3)),
    ],
    ids=["weight norm", "mask", "maximum", "offset"],
)
def test_a_layer_that_the_theory_does_not_cover_is_followed(model):
    is_cnn = isinstance(model, nn.Sequential)
    data, loss = ((IMAGES, LABELS), nn.CrossEntropyLoss()) if is_cnn else ((X, Y), nn.MSELoss())
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-30)
    ((name, found),) = c.predict_layers(model, data, loss=loss, optimizer=optimizer).items()
    to_stage_end(model, optimizer, *data, loss=loss)
    assert found.status == "followed"
    assert angle(neurons(model.get_submodule(name)), found.lines) < 5


def test_a_model_without_a_gradient_has_no_lines():
    model = TwoLayers(torch.tanh, 1, std=1e-9, after=lambda x, y: (y - 1).relu())
    with pytest.raises(c.TheoryError, match="No gradient"):
        c.predict_layers(model, (X, Y))


@pytest.mark.parametrize("returned", [lambda x, y: {"x": x, "y": y}, lambda x, y: (y.square().mean(), 2 * x, y)])
def test_the_output_need_not_be_the_first_tensor(returned, same_lines):
    found = c.predict_layers(TwoLayers(torch.tanh, 1, std=1e-9, after=returned), (X, Y))["hidden"]
    same_lines(found.lines, (Y * torch.cat([X, torch.ones_like(X)], dim=1)).mean(dim=0))


def test_rows_with_the_ignored_label_are_left_out(same_lines, tmp_path):
    x, labels = IMAGES.flatten(1)[:, 18:23], LABELS.clone()
    labels[x[:, 1] > 0.8] = -100
    model = TwoLayers(torch.tanh, 5, 3, std=1e-20, output_bias=True)
    found = c.predict_layers(model, (x, labels), loss="cross_entropy")["hidden"]
    np.savetxt(tmp_path / "table.csv", np.column_stack([x, labels]), "%g", delimiter=",")
    for data in ((x, labels), tmp_path / "table.csv"):
        same_lines(c.predict_orientations("tanh", data, loss="cross_entropy", output_bias=True).lines, found.lines)
    assert angle(grown_to(1e-3, model, model.hidden, x, labels, 1.0, loss=cross_entropy), found.lines) < 0.5


@pytest.mark.parametrize(("mean", "is_lost"), [(0.1, False), (10, True)])
def test_a_dense_readout_that_loses_the_race_with_the_mean_is_followed(mean, is_lost):
    x = torch.randn(60, 2, 7, generator=torch.Generator().manual_seed(0)).double() + 0.2
    y = x[:, 0, :3].sum(dim=1, keepdim=True) - 0.6 + mean
    model = cnn(nn.Conv1d(2, 24, 3), nn.Tanh(), nn.Flatten(), nn.Linear(120, 1), std=1e-8)
    found = c.predict_layers(model, (x, y))["0"]
    assert (found.status == "followed") == is_lost
    assert angle(grown_to(0.01, model, model[0], x, y, 0.01), found.lines) < 5


def test_a_linear_shortcut_is_allowed_for_and_no_output_layer_is_predicted():
    class WithShortcut(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.shortcut = TwoLayers(torch.relu, 1, std=1e-9), nn.Linear(1, 1).double()

        def forward(self, x):
            return self.net(x) + self.shortcut(x)

    model = c.init_small_(WithShortcut(), std=1e-9, rng=0)
    found = c.predict_layers(model, (X, Y))
    assert list(found) == ["net.hidden"]
    assert angle(grown_to(0.01, model, model.net.hidden, X, Y, 0.3), found["net.hidden"].lines) < 3


@pytest.mark.parametrize("preset", [False, True])
def test_a_mean_that_is_only_rounding_leaves_adams_bias_open(preset):
    model = TwoLayers(torch.tanh, 1, std=1e-6, output_bias=True).float()
    y = Y.float() if preset else Y.float() - Y.float().mean()
    if preset:
        nn.init.constant_(model.out.bias, float(y.mean()))
    with pytest.warns(c.CondensationWarning, match="does not depend on bias"):
        found = c.predict_layers(model, (X.float(), y), optimizer="adamw")
    assert (found.small, found["hidden"].undetermined) == (True, (1,))


@pytest.mark.parametrize("positions", [3, 5])
def test_classes_may_stand_before_the_positions(positions):
    x = IMAGES[:, 0, 2:4, 1 : positions + 1]
    labels = (x[:, 0] > 0.3).long() + (x[:, 1] > 0.6).long()
    model = cnn(nn.Conv1d(2, 8, 1), nn.Tanh(), nn.Conv1d(8, 3, 1), std=1e-20)
    found = c.predict_layers(model, (x, labels), loss="cross_entropy")["0"]
    assert angle(grown_to(1e-3, model, model[0], x, labels, 1.0, loss=cross_entropy), found.lines) < 1


def test_of_two_outputs_that_fit_the_unsquashed_one_is_taken(same_lines):
    model = TwoLayers(torch.tanh, 1, std=1e-9, output_bias=True, after=lambda x, y: (y.sigmoid(), y))
    with pytest.warns(c.CondensationWarning, match="Number 2 is taken"):
        same_lines(
            c.predict_layers(model, (X, Y))["hidden"].lines,
            c.predict_orientations("tanh", (X, Y), output_bias=True).lines,
        )


def test_outputs_that_are_reshaped_after_the_last_layer_get_the_lines_of_flat_ones(same_lines):
    targets = torch.cat([Y, Y**2, Y.cos(), -Y], dim=1)
    flat = cnn(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 4))
    shaped = nn.Sequential(*flat, nn.Unflatten(1, (2, 2)))
    found = c.predict_layers(shaped, (X, targets.reshape(-1, 2, 2)))["0"]
    same_lines(found.lines, c.predict_layers(flat, (X, targets))["0"].lines, tolerance=1e-3)
