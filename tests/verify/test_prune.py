import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from condensation import CondensationWarning, SettingError, prune
from condensation.analysis.data._samples import SAMPLES

X = torch.linspace(-1, 1, 200)[:, None]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 40), nn.Tanh(), nn.Dropout(), nn.Linear(40, 30), nn.Tanh(), nn.Linear(30, 2))


def test_the_copy_is_smaller_and_runs_trains_and_reloads(tmp_path):
    model = mlp()
    before, result = copy.deepcopy(model.state_dict()), prune(model, X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    small, cuts = result.model, result.layers
    assert small.training
    assert small[0].out_features == small[3].in_features == 40 - result.removed["0"] < 10
    assert result.error == pytest.approx((small.eval()(X) - model.eval()(X)).square().sum(1).mean().item(), rel=1e-3)
    assert cuts["0"].error == pytest.approx(
        (prune(model, X, layers="0").model[:4](X) - model[:4](X)).square().sum(1).mean().item(), rel=1e-2
    )
    assert all(cut.error <= cut.bound <= cut.paper_bound for cut in cuts.values())
    torch.save(small, tmp_path / "small.pt")
    assert torch.equal(torch.load(tmp_path / "small.pt", weights_only=False)(X), small(X))
    small(X).sum().backward()
    assert all(p.grad.any() for p in small.parameters())


def test_example_2_1_keeps_its_loss(three_cosines_run):
    x, y = (torch.tensor(part)[:, None] for part in SAMPLES["three-cosines"]())
    result = prune(three_cosines_run.model, x)
    assert (result.model(x) - y).square().mean().item() <= 1.05 * three_cosines_run.loss[-1]
    assert len(result.layers["hidden.1"].kept) <= three_cosines_run.ranks[-1, -1]


def test_a_target_error():
    loose, tight = (prune(mlp(), X, max_error=error) for error in (1e-3, 1e-10))
    assert loose.error <= 1e-3
    assert tight.error <= 1e-10
    assert loose.parameters_after < tight.parameters_after < tight.parameters_before
    with pytest.raises(SettingError, match="max_error"):
        prune(mlp(), X, max_error=1e-3, eps=1e-2)


def test_merging_sums_the_output_weights_of_each_direction():
    model = nn.Sequential(nn.Linear(1, 6), nn.ReLU(), nn.Linear(6, 1))
    model[0].weight.data, model[0].bias.data = torch.tensor([[1.0]] * 4 + [[-1.0]] * 2), torch.zeros(6)
    merged, out = prune(model, X, method="merge").model, model[2].weight[0]
    assert merged[2].weight[0].tolist() == pytest.approx([out[:4].sum().item(), out[4:].sum().item()], abs=1e-6)


def test_convolutions_with_batch_norm_pooling_and_flattening():
    torch.manual_seed(0)
    first, second = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 4, 3)
    model = nn.Sequential(first, nn.BatchNorm2d(6), nn.PReLU(6), nn.MaxPool2d(2), second, nn.Tanh(), nn.Flatten())
    model.append(nn.Linear(16, 3)).eval()
    for parameter in (*first.parameters(), *second.parameters()):
        parameter.data[len(parameter) // 2 :] = parameter.data[: len(parameter) // 2]
    x = torch.randn(30, 1, 8, 8)
    result = prune(model, x)
    assert result.removed == {"0": 3, "4": 2}
    torch.testing.assert_close(result.model(2 * x), model(2 * x))


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda h: h + X.expand(-1, 40), "skip connection"),
        (lambda h: functional.layer_norm(h, h.shape[1:]), "layer_norm"),
        (lambda h: h.flip(1), "flip"),
        (lambda h: h / h.shape[1], "relies on its width"),
        (lambda h: h.view(len(h), 40), "relies on its width"),
    ],
)
def test_a_layer_that_cannot_be_cut_is_left_whole_and_named(middle, reason):
    class Net(nn.Sequential):
        def forward(self, x):
            return self[5](self[3](middle(self[0](x).tanh())).tanh())

    result = prune(model := Net(*mlp()), X)
    assert reason in result.skipped["0"]
    assert result.model[0].out_features == 40
    assert result.removed["3"] > 0
    with pytest.warns(CondensationWarning, match="No layer"):
        prune(model, X, layers="0")


@pytest.mark.parametrize(
    "reader",
    [
        lambda: [nn.Flatten(), nn.Linear(12 * 36, 1)],
        lambda: [nn.Conv2d(12, 2, 3, stride=2)],
        lambda: [nn.Conv2d(12, 2, 3, padding=2)],
    ],
)
def test_the_bound_holds_where_the_next_layer_adds_up_positions(reader):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 12, 1), nn.Tanh(), *reader()).double()
    nn.init.constant_(model[-1].weight, 0.1)
    x = X.double()[:, :, None, None].expand(-1, 1, 6, 6)
    result = prune(model, x, eps=1e-4)
    change, cut = (result.model(x) - model(x)).square().sum(1).mean().item(), result.layers["0"]
    assert cut.error == pytest.approx(change, rel=1e-6)
    assert 0 < change <= cut.bound <= cut.paper_bound


@pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
def test_the_bound_covers_the_rounding_of_the_new_weights():
    model = mlp().bfloat16()
    result = prune(model, X, layers="0", eps=1e-9)
    hidden, kept = model[:2](X.bfloat16()).double(), result.layers["0"].kept
    change = hidden[:, kept] @ result.model[3].weight.double().T - hidden @ model[3].weight.double().T
    assert change.square().sum(1).mean().item() <= result.layers["0"].bound


def test_a_forward_that_ignores_the_copy_is_refused():
    model = mlp()
    with pytest.raises(SettingError, match="original"):
        prune(model, X, forward=lambda _, batch: model(batch[0]))
