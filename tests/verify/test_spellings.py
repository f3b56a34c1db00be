"""A layer is what it computes, however it is spelt."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import condensation as c
from condensation.verify.models.tracing import Batches, TracedModel, _branches

X = torch.tensor(np.random.default_rng(0).standard_normal((60, 3)))
SCALES = torch.linspace(0.5, 2, 12, dtype=torch.float64)
SPELLINGS = {
    "scaled": lambda x, w, b: x @ w.T / 3**0.5 + b,
    "scaled twice": lambda x, w, b: 2 * (0.1 * functional.linear(x, w) - b),
    "a factor for each neuron": lambda x, w, b: functional.linear(x, w) * SCALES + b,
    "transposed after the bias": lambda x, w, b: (w @ x.T + b[:, None]).T,
    "transposed before the bias": lambda x, w, b: (w @ x.T).T + b,
    "subtracted": lambda x, w, b: b - x @ w.T,
    "expanded": lambda x, w, b: x @ w.T + b.expand(len(x), -1),
    "tiled": lambda x, w, b: x @ w.T + b.tile(len(x), 1),
    "times ones": lambda x, w, b: x @ w.T + x.new_ones(len(x), 1) @ b[None],
    "addmm, expanded": lambda x, w, b: torch.addmm(b.expand(len(x), -1), x, w.T, alpha=0.5),
    "two biases": lambda x, w, b: functional.linear(x, w, b) + SCALES,
    "addcmul": lambda x, w, b: torch.addcmul(b, x @ w.T, SCALES),
    "add with alpha": lambda x, w, b: torch.add(x @ w.T, b, alpha=3),
    "addmm with factors": lambda x, w, b: torch.addmm(b, x, w.T, beta=2, alpha=0.5),
    "keywords in another order": lambda x, w, b: torch.addmm(mat2=w.T, mat1=x, input=b),
    "linalg.matmul": lambda x, w, b: torch.linalg.matmul(x, w.T) + b,
    "tensordot": lambda x, w, b: torch.tensordot(x, w, dims=([1], [1])) + b,
    "inner": lambda x, w, b: torch.inner(x, w) + b,
}


class Spelt(nn.Module):
    def __init__(self, layer, act=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.w, self.b, self.out = nn.Parameter(torch.randn(12, 3)), nn.Parameter(torch.randn(12)), nn.Linear(12, 1)
        self.layer, self.act = layer, act
        self.double()

    def forward(self, x):
        return self.out(self.act(self.layer(x, self.w, self.b)))


def rows_read(model, x):
    return next(iter(TracedModel(model, Batches(model, x)).layers.values())).neuron_weights()


def fitted_rows(x, z):
    return np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), z.detach().numpy(), rcond=None)[0].T


@pytest.mark.parametrize("layer", SPELLINGS.values(), ids=SPELLINGS)
def test_the_weights_are_those_of_a_least_squares_fit_to_the_layers_values(layer):
    model = Spelt(layer)
    read, fitted = rows_read(model, X), fitted_rows(X, layer(X, model.w, model.b))
    factor = fitted[0, 0] / read[0, 0]  # one that follows the bias is the activation's
    assert factor * read == pytest.approx(fitted)
    assert c.inspect_model(model, X).layers["w"].n_lines == c.measure_orientations(fitted).n_lines


def test_a_convolutions_bias_may_be_added_later():
    class Convolution(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.b, self.out = (
                nn.Conv1d(3, 5, 1, bias=False),
                nn.Parameter(torch.randn(5)),
                nn.Conv1d(5, 1, 1),
            )

        def forward(self, x):
            return self.out(torch.relu(self.conv(x) / 4 + self.b.view(1, -1, 1)))

    model = Convolution()
    expected = torch.cat([model.conv.weight[..., 0] / 4, model.b[:, None]], dim=1).detach()
    assert rows_read(model, torch.randn(7, 3, 4)) == pytest.approx(expected.numpy(), abs=1e-6)


def test_a_bias_that_cannot_be_read_gives_a_note_and_no_lines():
    model = Spelt(lambda x, w, b: x @ w.T, act=lambda z: torch.maximum(z, -model.b))
    report = c.inspect_model(model, X).layers["w"]
    assert (report.n_lines, report.epsilon_rank) == (None, 12)
    assert "`maximum` gives each neuron a number of its own" in report.note


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, b: (z := x @ w.T) + z + b,
        lambda x, w, b: (x[:, None] @ w.T).sum(1) + b,
        lambda x, w, b: torch.stack([x @ w.T, b.expand(len(x), -1)]).sum(0),
        lambda x, w, b: x @ w.T + torch.arange(len(x))[:, None] * b,
    ],
)
def test_an_unknown_spelling_gives_no_lines(layer):
    report = c.inspect_model(Spelt(layer), X).layers["w"]
    assert report.n_lines is None
    assert "lines are not counted" in report.note


def test_weights_that_are_misread_are_caught_by_the_layers_values(monkeypatch):
    read = _branches.LinearMap._applied_rows
    monkeypatch.setattr(_branches.LinearMap, "_applied_rows", lambda *args: read(*args) * [1, 1, 1, 0])
    report = c.inspect_model(Spelt(SPELLINGS["scaled"]), X).layers["w"]
    assert report.n_lines is None
    assert "do not give its values" in report.note


def test_the_lines_of_a_scaled_layer_are_those_that_training_gives():
    model, y = c.init_small_(Spelt(SPELLINGS["scaled"]), std=1e-6, rng=0), X[:, :1] + 0.5 * X[:, 1:2] + 1
    model.out.bias.requires_grad_(False)
    line = c.predict_layers(model, (X, y))["w"].lines[0]
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.02)
    while model.b.norm() < 0.01:
        optimizer.zero_grad()
        functional.mse_loss(model(X), y).backward()
        optimizer.step()
    trained = functional.normalize(torch.tensor(fitted_rows(X, model.layer(X, model.w, model.b))))
    assert abs(trained.numpy() @ line).min() > 0.999


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Sequential(nn.Conv2d(2, 6, 3, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(24, 1)), (16, 2, 4, 4)),
        (nn.Sequential(nn.ConvTranspose1d(2, 6, 3), nn.GroupNorm(2, 6), nn.ReLU(), nn.Conv1d(6, 1, 1)), (16, 2, 4)),
        (nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)), (40, 3)),
        (nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)), (40, 3)),
    ],
    ids=["convolution", "transposed", "batch norm", "layer norm"],
)
def test_a_scripted_layer_has_the_spectrum_of_the_plain_one(model, shape):
    x = torch.randn(shape)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(model.eval())
    plain, found = (c.inspect_model(one, x).layers["0"] for one in (model, scripted))
    assert found.spectrum.eigenvalues == pytest.approx(plain.spectrum.eigenvalues, abs=1e-6)
    assert found.n_lines == plain.n_lines


def test_a_head_whose_outputs_have_their_own_functions_gets_no_rank():
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 2)

        def forward(self, points):
            raw = self.head(points)
            opacity = 1 - torch.exp(-functional.relu(raw[..., 0] - 9))
            light = torch.cumprod(torch.cat([torch.ones_like(opacity[:, :1]), 1 - opacity[:, :-1]], 1), 1)
            return (opacity * light * torch.sigmoid(raw[..., 1])).sum(1, keepdim=True)

    report = c.inspect_model(Field(), torch.rand(9, 8, 2), layers="head").layers["head"]
    assert report.epsilon_rank is None
    assert "split up" in report.note


@pytest.mark.parametrize(
    ("act", "multiplicity"),
    [
        (lambda z: torch.where(z > 0, z * z + z / 2, torch.expm1(z.clamp(max=-1e-6)) - z / 2), 1),
        (lambda z: torch.sqrt(z * z + 1e-12), None),
        (lambda z: z * torch.tanh(z + 1e-8), 2),
    ],
    ids=["xIELU", "a smoothed abs", "a shift"],
)
def test_a_guard_of_rounding_size_does_not_decide_the_multiplicity(act, multiplicity):
    report = c.inspect_model(Spelt(functional.linear, act), X).layers["w"]
    assert report.multiplicity == multiplicity
    assert "guard" in report.note


@pytest.mark.parametrize(
    ("name", "at_padding", "n_nodes"),
    [
        ("attention_mask", -torch.inf, 15),
        ("attention_mask", -1e4, 15),
        ("attention_mask", -0.1, 18),
        ("src_key_padding_mask", -torch.inf, 15),
        ("src_key_padding_mask", -0.1, 18),
    ],
)
def test_a_mask_of_floats_is_added_to_the_scores(name, at_padding, n_nodes):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.out = nn.Linear(8, 8), nn.Linear(8, 1)

        def forward(self, x, **masks):
            return self.out(functional.scaled_dot_product_attention(self.q(x), x, x, attn_mask=masks[name][:, None]))

    mask = torch.zeros(3, 6).masked_fill(torch.arange(6) >= torch.tensor([6, 4, 5])[:, None], at_padding)
    assert c.inspect_model(Attending(), {"x": torch.randn(3, 6, 8), name: mask}).layers["q"].spectrum.n_nodes == n_nodes


def test_a_small_start_goes_by_whole_words_and_names_what_it_leaves():
    class NormalLayer(nn.Module):
        def __init__(self):
            super().__init__()
            for name in "ensemble_weight", "transposed", "stable_w", "posEmbedding":
                setattr(self, name, nn.Parameter(torch.ones(4, 3)))
            self.b_in, self.unbiased_gain = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    with pytest.warns(c.CondensationWarning, match="posEmbedding.* unbiased_gain"):
        layer = c.init_small_(NormalLayer(), rng=0)
    assert [name for name, one in layer.named_parameters() if one.max() == 1] == ["posEmbedding", "unbiased_gain"]
    assert c.init_small_(layer, std={"unbiased_gain": 1e-3}).unbiased_gain.max() < 0.01


def test_a_small_start_leaves_norms_and_tables_of_any_class():
    class LayerNormChannelsFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, 4))

    with warnings.catch_warnings(action="ignore"):
        table = torch.jit.script(nn.Embedding(5, 4))
    before = table.weight.detach().clone()
    model = c.init_small_(nn.Sequential(table, LayerNormChannelsFirst(), nn.Linear(4, 1)))
    assert (model[0].weight.equal(before), model[1].weight.min()) == (True, 1)


def test_a_forecast_takes_a_scripted_model_and_goes_by_no_class_name():
    class NoDropoutBatchNormNet(nn.Sequential):
        pass

    model, data = NoDropoutBatchNormNet(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), (X, X[:, 0])
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(nn.Sequential(*model))
        plain, found = (c.forecast("tanh", data, lr=0.1, initial=one, steps=20).loss for one in (model, scripted))
    assert found == pytest.approx(plain)
    with pytest.raises(c.SettingError, match="meta device"):
        c.forecast("tanh", data, lr=0.1, initial=model.to("meta"))
