import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from condensation import CondensationWarning, SettingError, compress, prune
from condensation.analysis.rank import rank_neurons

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


def test_the_bound_covers_the_rounding_of_the_new_weights():
    model = mlp().bfloat16()
    with pytest.warns(CondensationWarning, match="Rounding in the features"):
        result = prune(model, X, layers="0", eps=1e-9)
    hidden, kept = model[:2](X.bfloat16()).double(), result.layers["0"].kept
    change = hidden[:, kept] @ result.model[3].weight.double().T - hidden @ model[3].weight.double().T
    assert change.square().sum(1).mean().item() <= result.layers["0"].bound


def test_a_forward_that_ignores_the_copy_is_refused():
    model = mlp()
    with pytest.raises(SettingError, match="original"):
        prune(model, X, forward=lambda _, batch: model(batch[0]))


def relu_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 40), nn.ReLU(), nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, 3))


POINTS, HELD_OUT = torch.randn(2, 500, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:The output changed much")
@pytest.mark.parametrize("keep", [0.1, 0.5, 1])
def test_a_part_of_the_parameters(keep):
    result = prune(model := relu_net(), POINTS, keep=keep, validation=HELD_OUT)
    assert sum(p.numel() for p in result.model.parameters()) == result.parameters_after
    assert keep - 0.05 < result.parameters_after / result.parameters_before <= keep
    true = (result.model(HELD_OUT) - model(HELD_OUT)).square().sum(1).mean().item()
    assert result.validation_error == pytest.approx(true, rel=1e-3)


def test_a_width_is_met_exactly_and_beats_the_theorems_choice():
    model = relu_net()
    small = prune(model, POINTS, width=35).model
    assert (small[0].out_features, small[2].out_features) == (35, 30)
    with pytest.warns(CondensationWarning, match="The output changed much"):
        result = prune(model, POINTS, width={"0": 8})
    cut, hidden = result.layers["0"], model[:2](POINTS)
    assert cut.error == pytest.approx(
        (result.model[:3](POINTS) - model[:3](POINTS)).square().sum(1).mean().item(), rel=1e-3
    )
    assert cut.error < compress(hidden, model[2].weight.T, rank=8).error <= cut.bound
    above_rank = prune(mlp(), X, width=25)
    assert (above_rank.model[0].out_features, above_rank.error < 1e-10) == (25, True)


def test_neurons_are_ranked_as_a_search_by_least_squares_ranks_them():
    rng = np.random.default_rng(0)
    features, readout, chosen = (
        rng.standard_normal((30, 8)) @ rng.standard_normal((8, 8)),
        rng.standard_normal((8, 2)),
        [],
    )

    def error(neurons):
        return np.linalg.lstsq(features[:, neurons], features @ readout)[1].sum()

    for _ in range(5):
        chosen.append(min(set(range(8)) - set(chosen), key=lambda j: error([*chosen, j])))
    ranking = rank_neurons(features.T @ features, readout, 5)
    assert (ranking.order.tolist(), ranking.errors[-1]) == (chosen, pytest.approx(error(chosen)))


def test_a_rescaled_network_warns_and_a_relative_eps_does_not_see_the_scale():
    model, rescaled = relu_net().double(), relu_net().double()
    for parameter in rescaled[0].parameters():
        parameter.data *= 1e-4
    rescaled[2].weight.data *= 1e4
    with pytest.warns(CondensationWarning, match="relative=True"):
        assert "changed much" in prune(rescaled, POINTS).notes[0]
    first, second = (prune(net, POINTS, eps=1e-4, relative=True) for net in (model, rescaled))
    assert first.removed == second.removed != {"0": 0, "2": 0}
    assert first.error == pytest.approx(second.error)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"keep": 50}, "at most 1"),
        ({"keep": 0.001}, "are left"),
        ({"keep": 0.5, "width": 3}, "only one"),
        ({"width": 0}, "1 or more"),
        ({"width": 3, "eps": 0.1}, "Leave out"),
        ({"width": {"7": 3}}, "No layer matches"),
    ],
)
def test_sizes_that_make_no_sense(settings, words):
    with pytest.raises(SettingError, match=words):
        prune(relu_net(), POINTS, **settings)


def test_the_warning_sees_past_batches_of_one_and_a_large_second_output():
    class Two(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + 20, 100 * x

    with pytest.warns(CondensationWarning, match="changed much"):
        prune(Two(*relu_net()), list(POINTS[:50].split(1)), width=1)


@pytest.mark.filterwarnings("ignore:The output changed much")
def test_the_error_is_a_mean_over_samples_when_positions_come_first():
    model, x = nn.TransformerEncoderLayer(8, 2, 12).eval(), torch.randn(20, 4, 8)
    result = prune(model, x, width=3)
    assert result.error == pytest.approx((result.model(x) - model(x)).square().sum().item() / 4, rel=1e-3)


def test_a_width_near_the_numerical_rank_is_fitted_without_a_warning():
    x = torch.linspace(-1, 1, 200)[:, None]
    for seed in range(40):  # about one start in fifteen leaves the kept neurons all but dependent
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))
        assert (prune(model, x, width=8).model(x) - model(x)).abs().max() < 1e-3


@pytest.mark.parametrize(("max_error", "is_large"), [(1e-2, True), (1e-5, False), (1e-9, False)])
def test_a_searched_eps_gives_what_that_eps_gives_alone(max_error, is_large):
    searched = prune(mlp(), X, max_error=max_error)
    with pytest.warns(CondensationWarning, match="The output changed much") if is_large else contextlib.nullcontext():
        direct = prune(mlp(), X, eps=searched.eps)
    assert (searched.removed, searched.error) == (direct.removed, pytest.approx(direct.error, rel=1e-6))
