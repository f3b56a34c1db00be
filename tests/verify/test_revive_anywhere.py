"""``revive_`` with the models, optimisers and losses that people turn to when a plain network fails."""

import copy

import pytest
import torch
from stuck_models import WAVE, X, is_same, network, state_of, train
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.parametrizations import weight_norm
from torch.optim import ASGD, LBFGS, SGD, Adam

from condensation import CondensationWarning, diagnose, revive_


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.wiring = wiring
        self.a, self.b, self.c = (nn.Linear(1, 24) for _ in range(3))
        self.inner, self.last, self.other = nn.Linear(24, 24), nn.Linear(24, 1), nn.Linear(24, 1)

    def forward(self, x):
        a, b, c = (torch.tanh(layer(x)) for layer in (self.a, self.b, self.c))
        if self.wiring == "a network for each field":
            return torch.cat([self.last(a), self.other(b)], dim=1)
        z = torch.tanh(self.inner(a))
        return self.last(a + z if self.wiring == "residual" else (1 - z) * b + z * c)


def normed():
    model = network(1, 24, 24, 1)
    for layer in model[::2]:
        weight_norm(layer)
    return model


@pytest.mark.parametrize("wiring", ["residual", "modified", "a network for each field", "weight norm"])
def test_rank_is_named_and_mended_whatever_the_wiring(wiring):
    model = normed() if wiring == "weight norm" else Wired(wiring).double()
    y = torch.cat([WAVE, torch.sin(10 * X)], dim=1) if "field" in wiring else WAVE
    assert diagnose(model, (X, y)).reasons[0] == "rank"
    revival = revive_(model, (X, y))
    assert revival.loss_after == pytest.approx(mse_loss(model(X), y).item())
    assert revival.loss_after < revival.loss_before / 10


def test_a_deeponet_of_usual_size_is_diagnosed_in_few_passes():
    class DeepONet(nn.Module):
        n_calls = 0

        def __init__(self):
            super().__init__()
            self.branch, self.trunk = network(3, 64, 64), network(1, 64, 64).append(nn.Tanh())

        def forward(self, f, y):
            DeepONet.n_calls += 1
            return self.branch(f) @ self.trunk(y).T

    model, f, y = DeepONet(), torch.randn(40, 3, dtype=torch.float64), X[::3]
    data = f, y, f[:, :1] * torch.cos(12 * y.T)
    assert diagnose(model, data).reasons[0] == "rank"
    assert DeepONet.n_calls < 1000
    revive_(model, data)
    assert mse_loss(model(f, y), data[2]) < data[2].var() / 10


def test_the_head_of_a_recurrent_body_is_refitted():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 1)

        def forward(self, x):
            return self.head(self.body(x)[0][:, -1])

    torch.manual_seed(0)
    model, x = Recurrent(), torch.randn(100, 4, 1)
    y = 300 + 40 * x[:, -1]
    assert diagnose(model, (x, y)).reasons[0] == "readout"
    revive_(model, (x, y))
    assert mse_loss(model(x), y) < y.var() / 10


def test_a_deep_ritz_energy_gets_near_its_known_least_value():
    def energy(model):
        """Of −u″ = k²·sin kx, whose solution sin kx has the energy −k²/4."""
        x = X.clone().requires_grad_()
        u = model(x)
        slope = torch.autograd.grad(u.sum(), x, create_graph=True)[0]
        return (slope**2 / 2 - k**2 * torch.sin(k * X) * u).mean() + 500 * u[[0, -1]].square().mean()

    model, k = network(1, 30, 1), 3 * torch.pi
    assert diagnose(model, X, objective=energy).cause == "rank"
    revive_(model, X, objective=energy)
    assert energy(model).item() == pytest.approx(-(k**2) / 4, rel=0.1)


def test_the_trial_of_lbfgs_is_that_optimisers_own_run():
    model = network(1, 24, 1)
    optimizer = LBFGS(model.parameters(), max_iter=200, history_size=3, line_search_fn="strong_wolfe")
    twin = copy.deepcopy(model)
    by_hand = LBFGS(twin.parameters(), max_iter=200, max_eval=60, history_size=3, line_search_fn="strong_wolfe")
    by_hand.step(lambda: (by_hand.zero_grad(), loss := mse_loss(twin(X), WAVE), loss.backward())[1])
    revival = revive_(model, (X, WAVE), optimizer=optimizer)
    assert revival.after_trial["change nothing"] == pytest.approx(mse_loss(twin(X), WAVE).item(), rel=1e-6)
    assert (revival.changed, len(optimizer.state), optimizer.param_groups[0]["max_eval"]) == (True, 0, 250)


def test_a_revival_that_pays_only_at_a_lower_rate_names_it_and_can_be_forced():
    model = network(1, 40, 1)
    optimizer = SGD(model.parameters(), 0.1)
    train(model, optimizer, 50)
    before = state_of(model)
    declined = revive_(model, (X, WAVE), optimizer=optimizer)
    assert not declined.changed
    assert is_same(model, before)
    assert f"only at a rate of {declined.lr:.2g}" in str(declined)
    assert revive_(model, (X, WAVE), optimizer=optimizer, force=True).forced
    assert not train(*copy.deepcopy((model, optimizer)), 60) < declined.loss_before / 2
    optimizer.param_groups[0]["lr"] = declined.lr
    assert train(model, optimizer, 60) < declined.loss_before / 10


def test_with_dropout_it_is_the_loss_in_training_that_falls():
    def in_training():
        return sum(mse_loss(model(X), WAVE).item() for _ in range(50)) / 50

    model = network(1, 100, 1).insert(2, nn.Dropout(0.05))
    before = in_training()
    revival = revive_(model, (X, WAVE))
    assert (revival.loss_before, revival.loss_after) == pytest.approx((before, in_training()), rel=0.15)
    assert revival.loss_after < before / 2


def test_it_works_inside_autocast():
    model, x, y = network(1, 30, 1).float(), X.float(), WAVE.float()
    with torch.autocast("cpu", torch.bfloat16):
        before = mse_loss(model(x), y)
        revive_(model, (x, y))
        after = mse_loss(model(x), y)
    after.backward()
    assert after < before / 20
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_units_of_the_targets_do_not_matter(unit):
    model = network(1, 30, 1)
    revive_(model, (X, unit * WAVE))
    assert mse_loss(model(X) / unit, WAVE) < 0.01


def test_the_optimisers_tensors_are_mended_in_place():
    model = network(1, 24, 1)
    optimizer = Adam(model.parameters())
    train(model, optimizer, 20)
    tensors = dict(optimizer.state[model[0].weight])
    assert revive_(model, (X, WAVE), optimizer=optimizer).changed
    assert all(optimizer.state[model[0].weight][name] is tensor for name, tensor in tensors.items())


def test_averaged_weights_are_warned_of():
    model = network(1, 24, 1)
    optimizer = ASGD(model.parameters(), 1e-3, t0=0)
    train(model, optimizer, 20)
    with pytest.warns(CondensationWarning, match="average of the weights"):
        revive_(model, (X, WAVE), optimizer=optimizer)
    assert optimizer.state[model[2].weight]["ax"].equal(model[2].weight)
