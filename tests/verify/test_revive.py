"""``diagnose`` and ``revive_``, against plain least squares, planted causes and plain training."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from stuck_models import WAVE, X, is_same, network, poisson, second_derivative, state_of, train
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from condensation import DataError, Monitor, SettingError, diagnose, revive_

DRAWS = np.random.default_rng(0)


@pytest.fixture(scope="module")
def stuck():
    model = network(1, 24, 24, 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    train(model, optimizer, 200)
    return model, optimizer


def test_too_few_independent_neurons_are_named_and_the_model_is_untouched(stuck):
    model, _ = copy.deepcopy(stuck)
    before = state_of(model)
    found = diagnose(model, (X, WAVE))
    assert (found.cause, found.layer, found.widths) == ("rank", "0", {"0": 24, "2": 24})
    assert found.ranks["0"] == (torch.linalg.svdvals(model[:2](X)) ** 2 / len(X) > 1e-6).sum()
    assert found.loss == pytest.approx(mse_loss(model(X), WAVE).item())
    assert found.fresh_floor < found.floor / 10
    assert "revive_" in found.advice
    assert is_same(model, before)
    json.dumps(found.to_dict(), allow_nan=False)


def test_the_floor_is_that_of_a_constrained_solver(stuck):
    from scipy.optimize import minimize

    model = stuck[0]
    found = diagnose(model, (X, WAVE))
    neurons, errors = model[:-1](X).detach().numpy(), (model(X) - WAVE).detach().numpy()[:, 0]
    neurons, errors = neurons - neurons.mean(axis=0), errors - errors.mean()  # the bias is free
    best = minimize(
        lambda unit: np.mean((errors + neurons @ unit * found.reach) ** 2),
        np.zeros(24),
        constraints={"type": "ineq", "fun": lambda unit: 1 - unit @ unit},
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    assert found.floor == pytest.approx(best.fun, rel=1e-3)
    assert not found.floor_is_estimate


def test_a_readout_that_was_not_fitted_is_named_and_refitted():
    model = network(1, 4, 2)
    with torch.no_grad():
        model[0].weight *= 4
        y = model(X) + 100
        model[2].weight.zero_()
    assert diagnose(model, (X, y)).cause == "readout"
    revival = revive_(model, (X, y))
    assert revival.chosen.startswith("refit the last layer")
    assert mse_loss(model(X), y) < 1e-12
    assert diagnose(model, (X, y)).cause == "other"


def test_noise_is_not_blamed_on_the_rank():
    model = network(1, 24, 1)
    noisy = model(X).detach() + 0.3 * torch.randn(X.shape)
    assert diagnose(model, (X, noisy)).cause == "other"


@pytest.mark.parametrize("seed", range(3))
def test_noise_that_more_neurons_would_fit_is_not_blamed_on_the_rank(seed):
    """The model is the true function. On so few rows, new neurons fit most of the noise, but only on those rows."""
    model, rng = network(5, 24, 1), np.random.default_rng(seed)
    x, noise = torch.tensor(rng.standard_normal((160, 5))), torch.tensor(rng.standard_normal((160, 1)))
    found = diagnose(model, (x, model(x).detach() + 0.3 * noise))
    assert found.cause == "other"


def test_a_layer_that_is_too_narrow_is_named():
    model = network(1, 2, 1)
    found = diagnose(model.requires_grad_(False), (X, WAVE))
    assert (found.cause, found.advice) == ("rank", "Make that layer wider.")
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_an_equations_floor_is_that_of_its_operator_applied_to_each_neuron():
    model = network(1, 3, 1)
    with torch.no_grad():
        model[0].weight *= 8

    def source_free(model):
        return second_derivative(model, X)[1] + torch.sin(3 * X), model(X[[0, -1]])

    columns = []
    for neuron in (*(lambda x, j=j: model[:2](x)[:, j : j + 1] for j in range(3)), lambda x: 1 + 0 * x**2):
        parts = second_derivative(neuron, X)[1] / len(X) ** 0.5, neuron(X[[0, -1]]) / 2**0.5
        columns.append(torch.cat(parts).detach())
    wanted = torch.cat([-torch.sin(3 * X) / len(X) ** 0.5, torch.zeros(2, 1)])
    expected = np.linalg.lstsq(torch.hstack(columns), wanted)[1][0]
    found = diagnose(model, X, residual=source_free)
    assert (found.floor, found.floor_is_estimate) == (pytest.approx(expected), False)
    nonlinear = diagnose(model, X, residual=lambda model: model(X) ** 3 - X)
    assert nonlinear.floor_is_estimate
    assert nonlinear.floor <= nonlinear.loss
    assert "estimate" in str(nonlinear)


def test_a_live_run_is_revived_in_place_and_then_beats_carrying_on(stuck):
    model, optimizer = copy.deepcopy(stuck)
    carried_on = train(*copy.deepcopy(stuck), 400)
    train(model, optimizer, 1)
    parameters, before, old_state = list(model.parameters()), state_of(model), copy.deepcopy(optimizer.state_dict())
    gradient = model[0].weight.grad.clone()
    random_states = torch.get_rng_state(), random.getstate()
    revival = revive_(model, (X, WAVE), optimizer=optimizer)

    assert revival.loss_after == pytest.approx(mse_loss(model(X), WAVE).item())
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert torch.get_rng_state().equal(random_states[0])
    assert random.getstate() == random_states[1]
    assert model.training
    is_new = (model[0].weight != before["0.weight"])[:, 0]
    assert is_new.nonzero()[:, 0].tolist() == revival.renewed["0"].tolist()
    assert model[0].weight.grad.equal(gradient * ~is_new[:, None])
    state, old = optimizer.state[model[0].weight], old_state["state"][0]
    assert not state["exp_avg"][is_new].any()
    assert state["exp_avg"][~is_new].equal(old["exp_avg"][~is_new])
    assert state["exp_avg_sq"][~is_new].equal(old["exp_avg_sq"][~is_new])
    # Adam divides by the root of this. Were it below the gradient's square, the next step would exceed the rate.
    new_gradient = torch.autograd.grad(mse_loss(model(X), WAVE), model[0].weight)[0]
    assert (state["exp_avg_sq"] >= 0.999 * new_gradient.square())[is_new].all()
    assert state["step"] == old["step"]
    assert train(model, optimizer, 100) < carried_on / 20
    json.dumps(revival.to_dict(), allow_nan=False)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("after", [3, 12, 100])
def test_a_failure_at_any_point_leaves_model_and_optimiser_as_they_were(stuck, failure, after):
    model, optimizer = copy.deepcopy(stuck)
    before, calls = state_of(model), iter(range(after))

    def residual(model):
        if next(calls, None) is None:
            raise failure
        return model(X) - WAVE

    with pytest.raises(failure):
        revive_(model, X, residual=residual, optimizer=optimizer)
    assert is_same(model, before)
    assert train(model, optimizer, 3) == train(*copy.deepcopy(stuck), 3)


def test_a_batch_norm_in_training_mode_keeps_the_gain():
    model = network(1, 20, 1)
    model.insert(1, nn.BatchNorm1d(20).double())
    before = state_of(model)
    assert diagnose(model, (X, WAVE)).cause == "rank"
    assert is_same(model, before)
    loss_before = mse_loss(copy.deepcopy(model)(X), WAVE).item()
    assert revive_(model, (X, WAVE)).loss_before == pytest.approx(loss_before, rel=0.01)
    assert mse_loss(model(X), WAVE) < loss_before / 50


@pytest.mark.parametrize(("of_target", "of_residual"), [(1000, 1), (1, 1e-6)])
def test_the_units_of_a_residual_do_not_matter(of_target, of_residual):
    def residual(model):
        return of_residual * (model(X) - of_target * WAVE)

    model = network(1, 20, 1)
    assert diagnose(model, X, residual=residual).cause == "rank"
    revival = revive_(model, X, residual=residual)
    assert revival.loss_after < revival.loss_before / 50


def test_an_optimiser_with_attributes_of_its_own_and_a_scheduler_goes_on_trial():
    class Counting(torch.optim.Adam):
        def step(self):
            self.count += 1
            super().step()

    model = network(1, 20, 1)
    optimizer = Counting(model.parameters())
    optimizer.count = 0
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    assert revive_(model, (X, WAVE), optimizer=optimizer).changed
    assert (optimizer.count, len(optimizer.state)) == (0, 0)


def test_batches_that_can_be_read_only_once_may_hold_more_samples_than_are_searched():
    x = torch.linspace(-1, 1, 10_200, dtype=torch.float64)[:, None]
    model = network(1, 4, 1)
    before = mse_loss(model(x), x.square()).item()
    revival = revive_(model, ((part, part.square()) for part in x.split(5100)))
    assert (revival.loss_before, revival.loss_after) == pytest.approx((before, mse_loss(model(x), x.square()).item()))


def test_a_perfect_fit_is_left_alone():
    model = network(1, 24, 1)
    before = state_of(model)
    revival = revive_(model, (X, model(X).detach()))
    assert (revival.changed, revival.loss_after) == (False, 0)
    assert is_same(model, before)


def test_frozen_layers_are_left_alone_and_named(stuck):
    model = copy.deepcopy(stuck[0])
    model[0].requires_grad_(False)
    revival = revive_(model, (X, WAVE))
    assert "frozen" in revival.skipped["0"]
    assert model[0].weight.equal(stuck[0][0].weight)
    assert revival.loss_after < revival.loss_before / 2


def test_it_initialises_an_equation_and_a_fit_on_any_domain():
    model = network(1, 30, 1).float()
    revive_(model, X, residual=lambda model: poisson(lambda x: model(x.float())))
    between = torch.linspace(-1, 1, 333)[:, None]
    assert (model(between) - torch.sin(9 * between)).square().mean() < 1e-3

    x = torch.rand(500, 2, dtype=torch.float64) * torch.tensor([1e-3, 1e3]) + torch.tensor([0, 5e3])
    y = (torch.sin(4e3 * x[:, 0]) * torch.cos(x[:, 1] / 300))[:, None]
    model = network(2, 40, 1)
    revive_(model, (x[:400], y[:400]))
    assert mse_loss(model(x[400:]), y[400:]) < 0.01 * y.var()


def test_a_condensed_convolutional_classifier_is_revived():
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float().reshape(-1, 1, 8, 8) / 16
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(3), nn.Flatten())
    model.append(nn.Linear(32, 10))
    with torch.no_grad():
        model[0].weight[:], model[0].bias[:] = model[0].weight[0].abs(), 0
    data = x[:400], y[:400]
    assert diagnose(model, data, loss="cross_entropy").cause == "rank"
    revival = revive_(model, data, loss="cross_entropy")
    assert len(revival.renewed["0"]) == 7
    assert revival.loss_after == pytest.approx(cross_entropy(model(data[0]), data[1]).item(), rel=0.01)
    assert (model.eval()(x[400:]).argmax(dim=1) == y[400:]).float().mean() > 0.7


def test_a_monitor_tells_a_loop_when_to_revive_and_does_not_nag():
    def steps_found(losses):
        with Monitor(network(1, 4, 1), X, every=10) as monitor:
            return [step for step, loss in enumerate(losses, 1) if monitor.step(loss) is None and monitor.found_plateau]

    # At the third record with a loss, and then at the first look after each doubling.
    assert steps_found(np.ones(400)) == [30, 60, 120, 250]
    assert steps_found(np.exp(-np.arange(400) / 50)) == []


@pytest.mark.parametrize("function", [diagnose, revive_])
@pytest.mark.parametrize(
    ("data", "settings", "error", "message"),
    [
        (X, {}, DataError, "needs targets"),
        ((X, X.repeat(1, 3)), {}, DataError, "targets have shape"),
        ((X, X * torch.nan), {}, DataError, "holds nan"),
        ((X, X), {"loss": "cross_entropy"}, DataError, "two classes"),
        (X, {"residual": lambda model: model(X).square().mean()}, SettingError, "before it is squared"),
        (X, {"residual": lambda model: model(X).detach()}, SettingError, "does not depend"),
        (X, {"residual": lambda model: model(X) - DRAWS.random()}, SettingError, "differs from call to call"),
        (X, {"residual": lambda model: None}, SettingError, "must return a tensor"),
    ],
)
def test_bad_input_is_named(function, data, settings, error, message):
    with pytest.raises(error, match=message):
        function(network(1, 4, 1), data, **settings)
