"""Each reason of ``diagnose``, planted. Where a remedy has numbers, plain training shows that they work."""

import copy
import re

import numpy as np
import pytest
import torch
from stuck_models import WAVE, X, is_same, network, second_derivative, state_of, train
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import LBFGS, SGD, Adam, RMSprop

from condensation import CondensationWarning, diagnose, revive_

SMOOTH = torch.sin(3 * X)
PLANE = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (200, 2)))
HILL = torch.sin(3 * PLANE[:, :1]) * torch.cos(PLANE[:, 1:])
XOR = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]], dtype=torch.float64), torch.tensor([0, 1, 1, 0])


def trained(model, steps, x=X, y=SMOOTH, kind=Adam, lr=1e-3):
    optimizer = kind(model.parameters(), lr)
    train(model, optimizer, steps, x, y)
    return model, optimizer


def test_a_sigmoid_that_cannot_reach_the_targets_has_the_bound_of_clipping_them():
    y = 50 * SMOOTH
    found = diagnose(network(1, 16, 1).append(nn.Sigmoid()), (X, y))
    bound = mse_loss(y.clamp(0, 1), y).item()
    assert found.reasons[0] == "out_of_range"
    assert f"from 0 to 1, but the targets run from -50 to 50. So {bound:.4g} is a lower bound" in found.explanation
    assert min(found.floor, found.fresh_floor) >= bound


def test_a_softmax_before_the_cross_entropy_is_named():
    model, labels = network(2, 16, 2).append(nn.Softmax(1)), (PLANE[:, 0] > 0).long()
    with torch.no_grad():
        model[0].weight[:], model[0].bias[:], model[2].weight[:] = torch.tensor([50, 0]), 0, torch.tensor([[-1], [1]])
    found = diagnose(model, (PLANE, labels), loss="cross_entropy")
    assert found.reasons[0] == "out_of_range"
    assert f"{np.log1p(np.exp(-1)):.4g} is a lower bound" in found.explanation


class Miswired(nn.Module):
    def __init__(self, fault):
        super().__init__()
        first, _, self.last = network(1, 8, 1)
        self.fault, self.layers = fault, [first] if fault == "list" else nn.ModuleList([first])

    def forward(self, x):
        hidden = torch.relu(self.layers[0](x) - 5 * (self.fault == "dead"))
        return self.last(hidden.detach() if self.fault == "detach" else hidden)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("list", "The weights of layers[0] are never trained"),
        ("detach", "No gradient reaches layer 'layers.0'"),
        ("dead", "is exactly 0"),
        ("left out", "does not hold layers.0.weight"),
    ],
)
def test_weights_that_are_never_trained_are_named(fault, words):
    model = Miswired(fault)
    optimizer = Adam((model.last if fault == "left out" else model).parameters())
    found = diagnose(model, (X, WAVE), optimizer=optimizer)
    assert found.reasons[0] == "no_gradient"
    assert words in found.explanation


def test_a_last_layer_that_starts_at_zero_is_not_taken_for_a_dead_body():
    model = network(1, 16, 1)
    nn.init.zeros_(model[2].weight)
    assert "no_gradient" not in diagnose(model, (X, WAVE)).reasons


def test_a_linear_model_is_blamed_only_where_a_line_does_not_do():
    assert diagnose(network(2, 8, 2, act=nn.Identity), XOR, loss="cross_entropy").reasons == ("linear",)
    line = PLANE[:, :1] + 0.3 * torch.randn(200, 1)
    assert "linear" not in diagnose(network(2, 8, 1, act=nn.Identity), (PLANE, line)).reasons


def test_xor_with_equal_neurons_lacks_rank():
    model = network(2, 8, 2)
    nn.init.constant_(model[0].weight, 0.3)
    nn.init.zeros_(model[0].bias)
    nn.init.constant_(model[2].weight, 0.1)
    assert diagnose(model, XOR, loss="cross_entropy").cause == "rank"
    revive_(model, XOR, loss="cross_entropy")
    assert model(XOR[0]).argmax(dim=1).equal(XOR[1])


@pytest.mark.parametrize("x", [X + 2000, X * 1e-4], ids=["far", "tiny"])
def test_badly_scaled_inputs_are_named(x):
    model, optimizer = trained(network(1, 16, 16, 1), 100, x)
    assert diagnose(model, (x, SMOOTH), optimizer=optimizer).reasons[0] == "input_scale"


def test_inputs_that_nearly_repeat_each_other_are_not_taken_for_noise():
    x = torch.stack([PLANE[:, 1], PLANE[:, 1] + 0.003 * PLANE[:, 0]], dim=1)
    model, optimizer = trained(network(2, 16, 16, 1), 100, x, HILL)
    found = diagnose(model, (x, HILL), optimizer=optimizer)
    assert found.reasons[0] == "conditioning"
    assert f"{np.linalg.eigvalsh(np.corrcoef(x.T))[0] ** 0.5:.2g} in one direction" in found.explanation


def test_a_drowned_term_gets_factors_with_which_the_equation_is_solved():
    def residual(model, factors=(1, 1)):
        u, curvature = second_derivative(model, X)
        return factors[0] * 1000 * (curvature + 4 * u), factors[1] * (model(X[[0, -1]]) - torch.sin(2 * X[[0, -1]]))

    def error_after(model, factors):
        optimizer = Adam(model.parameters(), 1e-2)
        for _ in range(300):
            optimizer.zero_grad()
            sum(term.square().mean() for term in residual(model, factors)).backward()
            optimizer.step()
        return mse_loss(model(X), torch.sin(2 * X))

    stuck_error = error_after(model := network(1, 16, 1), (1, 1))
    found = diagnose(model, X, residual=residual)
    assert found.reasons[0] == "term_scale"
    assert error_after(model, found.term_factors) < stuck_error / 10


@pytest.mark.parametrize(("kind", "lr", "verb"), [(Adam, 1e-7, "Raise"), (RMSprop, 0.01, "Lower")])
def test_the_rate_that_is_advised_works(kind, lr, verb):
    model, optimizer = trained(network(2, 24, 24, 1), 200, PLANE, HILL, kind, lr)
    before = state_of(model), copy.deepcopy(optimizer.state_dict()["state"][0])
    found = diagnose(model, (PLANE, HILL), optimizer=optimizer)
    assert found.reasons[0] == "rate"
    assert found.advice.startswith(f"{verb} the rate to {found.lr:.2g}")
    assert is_same(model, before[0])
    assert all(value.equal(before[1][name]) for name, value in optimizer.state_dict()["state"][0].items())
    left_alone = train(*copy.deepcopy((model, optimizer)), 100, PLANE, HILL)
    optimizer.param_groups[0]["lr"] = found.lr
    if "`revive_`" in found.advice:
        revive_(model, (PLANE, HILL), optimizer=optimizer)
    assert train(model, optimizer, 100, PLANE, HILL) < left_alone / 2


def test_a_loss_that_comes_in_bursts_is_said_to_jump():
    """Whether a lower rate also gains depends on where between two bursts the run is."""
    model, optimizer = trained(network(2, 24, 24, 1), 200, PLANE, HILL, RMSprop, 0.03)
    assert "At a rate of 0.03 the loss jumps about" in " ".join(
        str(diagnose(model, (PLANE, HILL), optimizer=optimizer)).split()
    )


def test_a_rate_that_has_killed_the_neurons_is_named():
    model, optimizer = trained(network(2, 32, 32, 32, 1), 300, PLANE, HILL, lr=0.5)
    found = diagnose(model, (PLANE, HILL), optimizer=optimizer)
    assert "rate" in found.reasons[:1]
    assert found.lr < 0.1


def test_the_wait_on_a_saddle_is_that_of_training():
    y = torch.tanh(2 * X)
    model, optimizer = trained(network(1, 10, 10, 1, std=1e-3), 50, X, y, SGD, 0.2)
    found, half = diagnose(model, (X, y), optimizer=optimizer), mse_loss(model(X), y) / 2
    steps = next(k for k in range(5000) if train(model, optimizer, 1, X, y) <= half)
    assert steps > 200
    assert (found.reasons[0], found.wait_steps) == ("saddle", pytest.approx(steps, rel=0.1))


@pytest.mark.parametrize("n_rows", [30, 80, 200])
def test_pure_noise_is_blamed_on_the_data(n_rows):
    data = PLANE[:n_rows], torch.tensor(np.random.default_rng(n_rows).standard_normal((n_rows, 1)))
    model, optimizer = trained(network(2, 16, 1), 200, *data)
    found = diagnose(model, data, optimizer=optimizer)
    assert found.reasons == ("noise",)
    assert found.fresh_floor > 0.3


def test_a_residual_that_is_broadcast_to_a_square_is_named():
    found = diagnose(network(1, 8, 1), X, residual=lambda model: model(X) - WAVE[:, 0])
    assert found.reasons[0] == "shape"
    assert "(150, 150)" in found.explanation


def test_a_loop_that_has_broadcast_its_targets_is_named():
    model, y = network(1, 16, 1), X[:, 0] + 0.5
    with pytest.warns(UserWarning, match="broadcasting"):
        _, optimizer = trained(model, 150, X, y, lr=1e-2)
    assert diagnose(model, (X, y), optimizer=optimizer).reasons == ("shape",)
    nn.init.zeros_(model[2].weight)  # a start, and not the end of a loop
    assert "shape" not in diagnose(model, (X, y)).reasons


def test_a_derivative_without_its_graph_is_named():
    def residual(model):
        x = X.clone().requires_grad_()
        return model(X[:1]), torch.autograd.grad(model(x).sum(), x)[0] - 5

    found = diagnose(network(1, 8, 1), X, residual=residual)
    assert found.explanation.startswith("Term 2 of the residual has no gradient")
    assert "create_graph=True" in found.advice


@pytest.mark.parametrize("factor", [0, 1e-30])
def test_a_schedule_that_has_run_out_is_named(factor):
    model, optimizer = trained(network(1, 16, 1), 5, lr=1e-2)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: factor)
    found = diagnose(model, (X, SMOOTH), optimizer=optimizer)
    assert (found.reasons[0], found.lr) == ("rate", 1e-2)


def test_trials_do_not_drive_what_follows_a_step():
    model, optimizer = trained(network(1, 16, 1), 5)
    before, after = [], []
    optimizer.register_step_pre_hook(lambda *_: before.append(1))
    optimizer.register_step_post_hook(lambda *_: after.append(1))
    diagnose(model, (X, WAVE), optimizer=optimizer)
    assert (bool(before), after) == (True, [])


def test_sparse_and_channels_last_gradients_go_on_trial():
    torch.manual_seed(0)
    tokens = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Flatten(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 1))
    images = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1))
    for model, x in (
        (tokens, torch.randint(9, (40, 2))),
        (images.to(memory_format=torch.channels_last), torch.randn(40, 2, 3, 3)),
    ):
        assert np.isfinite(diagnose(model, (x, 5 * torch.randn(40, 1))).tried["L-BFGS"])


def test_losses_in_place_of_errors_are_warned_of():
    with pytest.warns(CondensationWarning, match="squared again"):
        diagnose(network(1, 4, 1), X, residual=lambda model: torch.stack([model(X).square().mean()] * 2))


@pytest.mark.parametrize("steps", [100, 1500])
def test_a_healthy_run_is_given_no_reason(steps):
    model, optimizer = trained(network(2, 24, 24, 1), steps, PLANE, HILL, lr=3e-3)
    found = diagnose(model, (PLANE, HILL), optimizer=optimizer)
    assert (found.reasons, found.cause) == ((), "other")
    assert found.explanation.startswith("Nothing looks stuck.")


def test_a_run_that_only_learns_the_mean_is_not_called_healthy():
    assert diagnose(network(1, 30, 1), (X, WAVE + 0.5)).reasons[0] == "rank"


def test_no_trial_gets_under_a_floor_that_is_called_a_bound():
    def residual(model):
        return second_derivative(model, X)[1] + 3000 * torch.sin(20 * X), model(X[[0, -1]])

    found = diagnose(network(1, 20, 20, 1), X, residual=residual)
    assert found.floor <= found.tried["refit the last layer"] * (1 + 1e-9)


@pytest.mark.parametrize(("n_logits", "loss"), [(1, "bce"), (2, "cross_entropy")])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_classifier_with_small_logits_is_cleared_only_if_its_classes_are_right(n_logits, loss, is_right):
    model = network(2, 4, n_logits)
    logits = model(PLANE).detach()
    model[2].bias.data -= logits.median(dim=0).values
    logits = model(PLANE).detach()
    labels = (logits[:, 0] > 0).long() if n_logits == 1 else logits.argmax(dim=1)
    found = diagnose(model, (PLANE, labels if is_right else 1 - labels), loss=loss)
    assert ("nearly every sample its right class" in found.explanation) == is_right


def test_a_rate_that_is_a_billion_times_too_low_is_named():
    model, optimizer = trained(network(2, 24, 1), 3, PLANE, HILL, SGD, 1e-12)
    found = diagnose(model, (PLANE, HILL), optimizer=optimizer)
    assert found.reasons[0] == "rate"
    assert 0.01 <= found.lr <= 1


def test_a_parameter_of_an_inverse_problem_that_the_optimiser_lacks_is_named():
    model, factor = network(1, 8, 1), nn.Parameter(torch.zeros(()))
    found = diagnose(model, X, residual=lambda net: net(X) - factor * X - WAVE, optimizer=Adam(model.parameters()))
    assert "1 parameter of the loss outside the model" in found.evidence["no_gradient"]


def test_what_cannot_be_tried_is_not_denied():
    found = diagnose(network(1, 16, 1), (X, WAVE))
    assert found.untested == {"rate": "no `optimizer` was passed"}
    assert "Rate could not be tested" in str(found)


@pytest.mark.parametrize(("kind", "lr"), [(Adam, 1e-3), (Adam, 0.02), (SGD, 0.05)])
def test_advice_to_revive_is_not_declined_and_its_loss_is_reached(kind, lr):
    model, optimizer = trained(network(1, 24, 1), 150, X, WAVE, kind, lr)
    found = diagnose(model, (X, WAVE), optimizer=optimizer)
    remedy, promised = (
        found.remedies["rank"],
        float(re.search(r"reached ([\d.e-]+)", found.evidence["rank"])[1].strip(".")),
    )
    if "LBFGS" in remedy:
        optimizer = LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    elif "Lower the rate" in remedy:
        assert revive_(model, (X, WAVE), optimizer=optimizer).lr == found.lr
        optimizer.param_groups[0]["lr"] = found.lr
    assert revive_(model, (X, WAVE), optimizer=optimizer).changed
    for _ in range(3 if "LBFGS" in remedy else 60):
        optimizer.step(lambda: (optimizer.zero_grad(), loss := mse_loss(model(X), WAVE), loss.backward())[1])
    assert mse_loss(model(X), WAVE) < 2 * promised
