"""Every optimiser, in every function that takes one, against plain torch training."""

import contextlib

import numpy as np
import pytest
import torch
from cases import NUMBERS, OPTIMIZERS, X
from plain_training import TwoLayers, angle, neurons, steps, tensors
from torch import nn
from torch.nn.functional import mse_loss

import condensation as c
from condensation.analysis.run import OPTIMIZERS as NAMED
from condensation.analysis.run import read_setup
from condensation.verify.checks._verify import predict_and_plan
from condensation.verify.training import train_networks

DATA = X, NUMBERS
TENSORS = tensors(*DATA)
ON_CUBE = [name for name, case in OPTIMIZERS.items() if case.geometry == "cube"]
# Each optimiser by its name, and then as an instance with other settings.
WAYS = [(name, settings) for name, case in OPTIMIZERS.items() if case.make for settings in (None, *case.unusual)]
every_way = pytest.mark.parametrize(("name", "settings"), WAYS, ids=str)


def without_biases(std, width=8):
    """Muon takes only matrices."""
    layers = nn.Linear(3, width, bias=False), nn.Tanh(), nn.Linear(width, 1, bias=False)
    return c.init_small_(nn.Sequential(*layers).double(), std=std, rng=0)


def given_and_plain(name, settings, model, lr):
    """Return the keywords for the package, and the optimiser of a plain loop."""
    plain = OPTIMIZERS[name].make(model.parameters(), lr, **settings or {})
    return {"optimizer": name, "lr": lr} if settings is None else {"optimizer": plain}, plain


def losses_of(model, optimizer, count):
    first = mse_loss(model(TENSORS[0]), TENSORS[1]).item()
    later = steps(model, optimizer, *TENSORS, count, loss=mse_loss)
    return np.array([first, *(mse_loss(model(TENSORS[0]), TENSORS[1]).item() for _ in later)])


def warns_if(is_expected, words):
    return pytest.warns(c.CondensationWarning, match=words) if is_expected else contextlib.nullcontext()


def test_every_named_optimiser_has_a_row():
    assert set(NAMED) == set(OPTIMIZERS)


@every_way
def test_a_forecast_takes_the_optimisers_own_steps(name, settings):
    model = without_biases(1e-3)
    given, plain = given_and_plain(name, settings, model, 1e-3 if OPTIMIZERS[name].geometry != "sphere" else 0.1)
    with warns_if("nesterov" in (settings or ()) and name == "sgd", "`lr` is too large"):
        run = c.forecast("tanh", DATA, initial=model, steps=25, **given)
    assert not any(state.get("step", True) for state in plain.state.values())  # it was only read
    real = losses_of(model, plain, int(run.steps[-1]))
    tolerance = 1e-6 if OPTIMIZERS[name].geometry else 0.02  # Muon works in bfloat16
    holds = run.steps < (run.unstable_step or np.inf)  # with Nesterov's momentum, this rate is too large in the end
    assert holds.mean() > 0.5
    assert (run.loss - run.loss[0])[holds] == pytest.approx(real[run.steps[holds]] - real[0], rel=tolerance, abs=1e-14)
    assert c.verify_forecast(run, steps=int(run.steps[-1])).loss[-1] == pytest.approx(real[-1], rel=1e-9)


@every_way
def test_a_check_trains_with_that_very_optimiser(name, settings):
    model = without_biases(1e-3)
    given, plain = given_and_plain(name, settings, model, 1e-4)
    given |= {"loss": nn.MSELoss(), "steps": 20}
    w, a = model[0].weight.detach().numpy().copy(), model[2].weight.detach().numpy().T.copy()
    setup = read_setup("tanh", DATA, bias=False, width=8, init_std=1e-3, **given)
    ours = train_networks(predict_and_plan(setup, np.random.default_rng(0))[1], w[None], a[None], torch.device("cpu"))
    with warns_if(name == "adam" and "weight_decay" in (settings or ()), "weight decay in its gradient"):
        growth = c.verify_layers(model, DATA, **given).layers["0"].growth
    losses_of(model, plain, 20)
    real = model[0].weight.detach().numpy()
    tolerance = 1e-3 if OPTIMIZERS[name].geometry else 0.05  # an optimiser that is given by name has a tiny eps here
    assert np.abs(ours.layers["hidden"].snapshots[20] - real).max() < tolerance * np.abs(real - w).max()
    assert growth == pytest.approx(np.median(np.linalg.norm(real, axis=1) / np.linalg.norm(w, axis=1)), rel=tolerance)


@pytest.mark.parametrize("name", [name for name, case in OPTIMIZERS.items() if case.geometry])
def test_a_staircase_trains_with_it_too(name):
    model = c.staircase("tanh", DATA, width=4, steps=0).model
    run = c.staircase("tanh", DATA, width=4, steps=10, optimizer=name, lr=0.01)
    assert run.loss == pytest.approx(losses_of(model, OPTIMIZERS[name].make(model.parameters(), 0.01), 10))


@pytest.mark.parametrize("name", ON_CUBE)
@pytest.mark.parametrize("power", [1, 3])
def test_neurons_take_the_predicted_lines_in_the_predicted_shares(name, power):
    data = c.read_data("sample:fig5")
    found = c.predict_orientations(f"x^{power}", data, optimizer=name)
    model = TwoLayers(lambda z: z**power, 1, width=1500, std=1e-9)
    optimizer = OPTIMIZERS[name].make(model.parameters(), 1e-9)
    optimizer.param_groups[0]["eps"] = 1e-300
    for step in steps(model, optimizer, *tensors(data.x, data.y), 400):
        optimizer.param_groups[0]["lr"] = 1e-9 * max(1, step / 200) ** 4
    w = neurons(model.hidden)
    w = w[np.abs(w).max(axis=1) > 0.01 * np.abs(w).max()]  # under sign descent, some hop about 0 for ever
    assert angle(w, found.lines) < 2
    assert np.bincount(np.abs(w @ found.lines.T).argmax(axis=1)) / 1500 == pytest.approx(found.shares, abs=0.06)


def test_a_check_by_another_optimiser_refutes_the_lines_of_gradient_descent():
    settings = {"optimizer": "rmsprop", "width": 256}
    assert c.verify_orientations("tanh", DATA, **settings).verdict == "confirmed"
    of_descent = c.predict_orientations("tanh", DATA)
    assert c.verify_orientations("tanh", DATA, prediction=of_descent, **settings).verdict == "refuted"


@pytest.mark.skipif(OPTIMIZERS["muon"].make is None, reason="this torch has no Muon")
def test_muon_gets_no_lines_and_a_check_measures_the_spread():
    found = c.predict_orientations("x^2", DATA, optimizer="muon")
    assert (found.n_lines, "singular values" in str(found)) == (0, True)
    check = c.verify_orientations("x^2", DATA, optimizer="muon", steps=200)
    sizes = np.linalg.svd(check.weights[0], compute_uv=False)
    assert (check.verdict, "Muon" in check.reason) == ("inconclusive", True)
    assert sizes[-1] > 0.3 * sizes[0]
    assert (check.observed_step, "from the prediction" in str(check)) == (200, False)


@pytest.mark.skipif(OPTIMIZERS["muon"].make is None, reason="this torch has no Muon")
def test_under_muon_a_gradient_of_rank_one_gathers_the_neurons_as_we_say():
    assert "they do gather" in " ".join(str(c.predict_orientations("tanh", DATA, optimizer="muon")).split())
    model = without_biases(1e-9, width=32)
    losses_of(model, OPTIMIZERS["muon"].make(model.parameters(), 1e-9), 200)
    assert angle(model[0].weight.detach().numpy(), c.predict_orientations("tanh", DATA, bias=False).lines) < 10


@pytest.mark.skipif(OPTIMIZERS["muon"].make is None, reason="this torch has no Muon")
def test_under_muon_we_do_not_deny_the_lines_that_relu_forms():
    check = c.verify_orientations("relu", "sample:fig5", optimizer="muon", steps=150)
    assert (check.observed.n_lines, str(check.predicted).startswith("The neurons may condense")) == (2, True)


def test_a_forecast_needs_no_theory_of_the_lines():
    model = TwoLayers(torch.cos, 3, std=1e-3)
    y = NUMBERS - NUMBERS.mean()
    run = c.forecast("cos(x)", (X, y), initial=model, optimizer="adam", lr=1e-4, steps=10)
    list(steps(model, torch.optim.Adam(model.parameters(), 1e-4), *tensors(X, y), 10, loss=mse_loss))
    assert run.loss[-1] == pytest.approx(mse_loss(model(TENSORS[0])[:, 0], torch.tensor(y)).item(), rel=1e-9)


@pytest.mark.parametrize("settings", [{"momentum": 0}, {"weight_decay": 0}, {"dtype": "float64"}, {"batch_size": 40}])
def test_a_documented_default_changes_nothing(settings):
    plain, given = (c.verify_orientations("x^2", "sample:fig5", width=4, steps=5, **one) for one in ({}, settings))
    assert (given.protocol, given.weights.tolist()) == ("clock", plain.weights.tolist())


def test_lines_that_we_have_no_law_for_are_called_an_estimate():
    with pytest.warns(c.CondensationWarning, match="no law for Lion with minibatches"):
        assert c.predict_orientations("tanh", DATA, optimizer="lion", batch_size=8).status == "estimate"


def test_parameters_that_the_models_own_optimiser_lacks_are_frozen():
    model = TwoLayers(torch.tanh, 3, std=1e-6)
    optimizer = torch.optim.SGD([model.hidden.weight, model.out.weight], 0.1)
    assert c.predict_layers(model, DATA, optimizer=optimizer)["hidden"].lines[0, -1] == 0
    with pytest.raises(c.SettingError, match=r"'hidden\.bias' is frozen, or is not in `optimizer`"):
        c.forecast("tanh", DATA, initial=model, optimizer=optimizer)


def test_a_weight_decay_that_stops_a_layer_is_warned_of(recwarn):
    def grows_and_is_warned_of(decay):
        model = without_biases(1e-6)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=decay)
        c.predict_layers(model, DATA, loss=nn.MSELoss(), optimizer=optimizer)
        losses_of(model, optimizer, 1500)
        return model[0].weight.norm().item() > 1e-5, any("No neuron grows" in str(one.message) for one in recwarn)

    strength = np.linalg.norm(2 * NUMBERS @ X / len(X))
    assert grows_and_is_warned_of(0.9 * strength) == (True, False)
    assert grows_and_is_warned_of(1.1 * strength) == (False, True)


class Adam(torch.optim.Adam):
    def step(self):
        pass


def weights():
    return [torch.zeros(2, 2)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer": "adafactor"}, "'muon', or a torch.optim instance, not 'adafactor'"),
        ({"optimizer": torch.optim.Adam}, "Pass an instance of it"),
        ({"optimizer": torch.optim.Adam(weights(), 0.0)}, "scheduler"),
        ({"optimizer": torch.optim.Adadelta(weights())}, "Adadelta"),
        ({"optimizer": torch.optim.LBFGS(weights())}, "LBFGS"),
        ({"optimizer": Adam(weights())}, "test_optimizers.Adam"),
        ({"optimizer": torch.optim.RMSprop(weights(), centered=True)}, "centered=True"),
        ({"optimizer": torch.optim.SGD(weights(), maximize=True)}, "maximize=True"),
        ({"optimizer": torch.optim.SGD([{"params": weights()}, {"params": weights(), "lr": 1}])}, "differ in lr"),
        ({"optimizer": torch.optim.SGD(weights(), 0.1), "lr": 0.2}, "Leave `lr` out"),
        ({"optimizer": "lion", "adam_eps": 1e-8}, "no meaning"),
    ],
)
def test_an_optimiser_that_cannot_be_placed_is_refused_by_name(settings, words):
    with pytest.raises(c.SettingError, match=words):
        c.predict_orientations("tanh", DATA, **settings)
