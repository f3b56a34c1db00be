"""Each form of model and data must give the ranks of features that were computed by hand."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from condensation import CondensationWarning, DataError, SettingError, inspect_model, prune, write_report

X = torch.randn(120, 2, generator=torch.Generator().manual_seed(0))


def spectrum(features):
    features = features.detach().double().reshape(-1, features.shape[-1])
    return (torch.linalg.svdvals(features) ** 2 / len(features)).numpy()


class Net(nn.Module):
    def __init__(self, act):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.second, self.first, self.act = nn.Linear(20, 1), nn.Linear(30, 20), nn.Linear(2, 30), act

    def forward(self, x):
        return self.head(self.act(self.second(self.act(self.first(x)))))


def check(report, model, x=X):
    first = model.act(model.first(x))
    assert list(report.layers) == ["first", "second"]
    for layer, features in zip(report.layers.values(), (first, model.act(model.second(first))), strict=True):
        assert layer.spectrum.eigenvalues == pytest.approx(spectrum(features), rel=1e-4, abs=1e-9)
        assert layer.epsilon_rank == (spectrum(features) > 1e-6).sum()


@pytest.mark.parametrize(
    ("act", "p"),
    [
        (torch.tanh, 1),
        (nn.GELU(), 1),
        (nn.ReLU(inplace=True), None),
        (nn.PReLU(), None),
        (lambda z: z**2 * torch.tanh(z), 3),
        (lambda z: z.mul(2).sigmoid_(), 1),
    ],
)
def test_inline_shared_and_in_place_activations_declared_out_of_order(act, p):
    model = Net(act)
    check(report := inspect_model(model, X), model)
    assert report.layers["second"].multiplicity == p
    assert report.skipped == {"head": "it is the output layer"}
    assert report.to_frame().width.tolist() == [30, 20]


@pytest.mark.parametrize(
    "data",
    [
        X.numpy().astype(float),
        X.tolist(),
        (X, X[:, 0]),
        TensorDataset(X, X),
        DataLoader(TensorDataset(X, X), 32, shuffle=True),
        iter(X.split(50)),
        [{"x": part, "labels": part} for part in X.split(50)],
        [{"image": part, "label": part} for part in X.split(50)],
        X.reshape(10, 12, 2),
    ],
    ids=lambda data: type(data).__name__,
)
def test_forms_of_data(data):
    model = Net(nn.Tanh())
    check(inspect_model(model, data), model)


def test_a_model_that_reads_a_dict():
    class Reader(Net):
        def forward(self, inputs):
            return super().forward(inputs["points"])

    model = Reader(nn.Tanh())
    check(inspect_model(model, [{"points": X}]), model)
    check(inspect_model(model, [X], forward=lambda model, batch: model({"points": batch})), model)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers(wrap):
    model = Net(nn.Tanh())
    check(inspect_model(wrap(model), X), model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_measured_and_doubted(dtype):
    model = Net(nn.Tanh()).to(dtype)
    with pytest.warns(CondensationWarning, match="Rounding"):
        report = inspect_model(model, X, eps=1e-9)
    assert report.layers["first"].epsilon_rank == (spectrum(model.first(X.to(dtype)).tanh()) > 1e-9).sum()


def test_dropout_and_batch_norm_in_train_mode_are_left_alone():
    model = nn.Sequential(nn.Linear(2, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 1))
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = inspect_model(model, DataLoader(X, 32, shuffle=True))
    assert all(module.training for module in model.modules())
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert report.layers["0"].spectrum.eigenvalues == pytest.approx(spectrum(model.eval()[:3](X)), abs=1e-7)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_convolutions_count_channels_over_positions(dim):
    model, x = nn.Sequential(getattr(nn, f"Conv{dim}d")(1, 7, 2), nn.Tanh()), torch.randn(5, 1, *[4] * dim)
    found = inspect_model(model, x).layers["0"].spectrum.eigenvalues
    assert found == pytest.approx(spectrum(model(x).movedim(1, -1)), abs=1e-9)


def test_an_activation_after_a_sum():
    class Block(Net):
        def forward(self, x):
            return self.head(functional.relu(self.second(self.first(x)) + x[:, :1].expand(-1, 20)))

    assert [layer.activation for layer in inspect_model(Block(None), X).layers.values()] == ["none", "relu"]


def test_selection_and_errors_leave_the_model_picklable():
    model = Net(nn.Tanh())
    assert list(inspect_model(model, X, layers=[model.head, "f*"]).layers) == ["first", "head"]
    for bad, data, keywords, error, words in [
        (model, X, {"layers": "third"}, SettingError, "first"),
        (model, torch.ones(5, 3), {}, DataError, r"\(5, 3\)"),
        (model, X * np.nan, {}, DataError, "nan"),
        (model, X[:0], {}, DataError, "empty"),
        (nn.Tanh(), X, {}, SettingError, "no layer"),
    ]:
        with pytest.raises(error, match=words):
            inspect_model(bad, data, **keywords)
    assert model.training
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))


def test_the_report_keeps_names_as_text(tmp_path):
    model = nn.Sequential()
    for name, module in (("<script>$a_$", nn.Linear(2, 4)), ("act", nn.Tanh())):
        model.add_module(name, module)
    write_report(inspect_model(model, X), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "data:image/png" in page


@pytest.mark.parametrize(
    "act",
    [
        lambda z: z.T.relu().T,
        lambda z: z.view(len(z), 2, -1).permute(2, 0, 1).tanh().permute(1, 2, 0).flatten(1),
        lambda z: torch.maximum(z, torch.zeros_like(z)),
        lambda z: torch.where(z > 0, z, torch.zeros_like(z)),
        lambda z: z / (torch.ones_like(z) + torch.exp(-z)),
    ],
)
def test_rearranged_and_hand_written_activations(act):
    model = Net(act)
    check(inspect_model(model, X), model)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda z: torch.fft.rfft(z, 58).abs(), "fft"),
        (lambda z: torch.from_numpy(np.tanh(z.detach().numpy())), "cannot be watched"),
        (lambda z: z.unflatten(1, (15, 2)).amax(2).repeat(1, 2), "amax"),
        (lambda z: torch.zeros_like(z).scatter(1, *z.topk(3)[::-1]), "topk"),
        (lambda z: (z[:, :9].relu_(), z)[1], "in place"),
    ],
)
def test_what_cannot_be_followed_shows_no_number(act, words, tmp_path):
    class Hiding(Net):
        def forward(self, x):
            return self.head(self.second(act(self.first(x))).tanh())

    report = inspect_model(Hiding(None), X)
    first = report.layers["first"]
    assert (first.activation, first.epsilon_rank, first.spectrum, first.srank) == ("unknown", None, None, None)
    assert words in first.note
    assert report.layers["second"].epsilon_rank > 0
    assert report.to_dict()["layers"]["first"]["epsilon_rank"] is None
    write_report(report, tmp_path / "report.html")


def test_a_spectral_norm_and_a_loader_in_use_are_left_alone():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 9)), nn.Tanh(), nn.Linear(9, 1))
    model[0].parametrizations.weight.original.data.normal_()
    state, loader = copy.deepcopy(model.state_dict()), DataLoader(X, 60, num_workers=1, persistent_workers=True)
    assert len([inspect_model(model, loader) for _ in loader]) == 2
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("swap", [False, True])
def test_padding_is_left_out_in_either_layout(swap):
    class Sequences(Net):
        def forward(self, x, attention_mask=None):
            return super().forward(x.transpose(0, 1) if swap else x)

    model, x, mask = Sequences(nn.Tanh()), X.reshape(10, 12, 2), (torch.arange(12) < 5).expand(10, 12)
    check(inspect_model(model, [{"x": x, "attention_mask": mask}]), model, x[mask])
    check(inspect_model(model, (x, mask, torch.zeros(10))), model, x[mask])
    result = prune(model, (x, mask, torch.zeros(10)), eps=1e-3)
    change = (result.model(x) - model(x)).transpose(0, int(swap))[mask]
    assert result.error == pytest.approx(change.square().sum().item() / 10, rel=1e-3)


def test_state_that_the_forward_pass_changes_is_restored():
    class Counting(Net):
        def forward(self, x):
            self.calls += 1
            self.last, self.seen = x, True
            return super().forward(x + self.table(torch.tensor(0)))

    model = Counting(nn.Tanh())
    model.register_buffer("calls", torch.zeros(()))
    model.last, model.table = None, nn.Embedding(1, 2, max_norm=0.01)
    state = copy.deepcopy(model.state_dict())
    prune(model, X)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.last is None
    assert not hasattr(model, "seen")
