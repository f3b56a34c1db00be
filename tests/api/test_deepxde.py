"""``condensation.deepxde``, against the losses and the training of the real DeepXDE."""

import copy

import numpy as np
import pytest
import torch

import condensation as c
from condensation.deepxde import MonitorCallback, arguments_of, dde, residual_of

INTERVAL = dde.geometry.Interval(0, 1)
GRID = np.linspace(0, 1, 300, dtype=np.float32)[:, None]


def wave(x):
    return np.sin(2 * np.pi * x) + 0.2 * np.sin(12 * np.pi * x)


def compiled(data, net, **settings):
    model = dde.Model(data, net)
    model.compile("adam", **{"lr": 1e-3, "verbose": 0} | settings)
    return model


def fnn(*sizes):
    return dde.nn.FNN(list(sizes), "tanh", "Glorot normal")


def poisson(**settings):
    def equation(x, u):
        source = 4 * torch.sin(2 * np.pi * x) + 0.2 * 144 * torch.sin(12 * np.pi * x)
        return dde.grad.hessian(u, x) / np.pi**2 + source

    ends = dde.icbc.DirichletBC(INTERVAL, wave, lambda _, on_boundary: on_boundary)
    return compiled(dde.data.PDE(INTERVAL, equation, ends, 100, 2), fnn(1, 32, 1), **settings)


def two_fields_in_time():
    rate = dde.Variable(0.5)

    def equations(x, u, source):
        return [dde.grad.jacobian(u, x, 0, 1) - rate * u[:, 1:] - source, dde.grad.jacobian(u, x, 0, 0) - u[:, 1:]]

    domain = dde.geometry.GeometryXTime(INTERVAL, dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.IC(domain, lambda x: x[:, :1], lambda _, is_initial: is_initial),
        dde.icbc.NeumannBC(domain, lambda x: 1 + 0 * x[:, :1], lambda _, on: on, component=1),
        dde.icbc.PeriodicBC(domain, 0, lambda _, on: on),
        dde.icbc.PointSetBC(np.float32([[0.5, 0.5], [0.2, 0.9]]), np.float32([[1], [2]])),
    ]
    data = dde.data.TimePDE(domain, equations, conditions, 30, 8, 8, auxiliary_var_function=lambda x: x[:, :1] ** 2)
    net = dde.nn.PFNN([2, [6, 6], 2], "tanh", "Glorot normal")
    net.apply_output_transform(lambda x, u: u + x)
    return compiled(data, net, loss_weights=[1, 2, 30, 0, 5, 0.1], external_trainable_variables=rate)


def deeponet():
    return dde.nn.DeepONetCartesianProd([5, 8, 8], [1, 8, 8], "tanh", "Glorot normal")


def operator_from_data():
    inputs = np.random.default_rng(0).standard_normal((12, 5), dtype=np.float32), GRID[::20]
    targets = inputs[0][:, :1] * inputs[1].T
    return compiled(dde.data.TripleCartesianProd(inputs, targets, inputs, targets), deeponet())


def operator_from_equation():
    start = dde.icbc.DirichletBC(INTERVAL, lambda _: 1, lambda x, _: x[0] == 0)
    antiderivative = dde.data.PDE(INTERVAL, lambda x, u, v: dde.grad.jacobian(u, x) - v, start, 10, 2)
    data = dde.data.PDEOperatorCartesianProd(antiderivative, dde.data.PowerSeries(3), GRID[::60], 3)
    return compiled(data, deeponet(), loss_weights=[1, 7])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002


@pytest.mark.parametrize("make", [poisson, two_fields_in_time, operator_from_data, operator_from_equation])
def test_each_term_has_the_loss_that_deepxde_reports_and_the_model_can_be_revived(make):
    model = make()
    model.train(iterations=2, verbose=0)
    squares = [term.square().mean().item() for term in residual_of(model)(model.net)]
    assert squares == pytest.approx(model.train_state.loss_train, rel=1e-4)
    revival = c.revive_(**arguments_of(model), force=True)
    model.train(iterations=0, verbose=0)
    assert revival.loss_after == pytest.approx(sum(model.train_state.loss_train), rel=0.01, abs=1e-6)
    assert revival.loss_after < revival.loss_before / 2


def test_the_residual_follows_new_points_and_takes_another_network():
    model = poisson()
    residual, other = residual_of(model), fnn(1, 5, 1).double()
    model.data.add_anchors(GRID[5:8])
    terms = residual(other)
    assert [len(term) for term in terms] == [105, 2]
    ends = torch.tensor(model.data.train_x[:2]).double()
    assert terms[1].detach() == pytest.approx(other(ends).detach(), abs=1e-5)


def test_the_callback_changes_no_step_and_revives_if_asked():
    errors, weights, callbacks = [], [], [[], [MonitorCallback(every=20)], [MonitorCallback(every=20, revive=True)]]
    start = copy.deepcopy(poisson().net.state_dict())
    for own in callbacks:
        model = poisson()
        model.net.load_state_dict(start)
        for _ in range(2):
            model.train(iterations=60, callbacks=own, verbose=0)
        errors.append(dde.metrics.l2_relative_error(wave(GRID), model.predict(GRID)))
        weights.append(torch.nn.utils.parameters_to_vector(model.net.parameters()))
    assert weights[0].equal(weights[1])
    assert errors[2] < errors[0] / 10
    history = callbacks[2][0].monitor.history
    assert history.steps.tolist() == list(range(0, 121, 20))
    assert history.loss[-1] == pytest.approx(sum(model.train_state.loss_train), rel=1e-4)
    assert callbacks[2][0].revivals[60].changed


def test_a_fit_to_noise_is_judged_on_samples_that_are_left_out():
    x, y = np.random.default_rng(0).standard_normal((2, 120, 1), dtype=np.float32)
    model = compiled(dde.data.DataSet(x, y, x, y), fnn(1, 16, 1))
    model.train(iterations=100, verbose=0)
    assert c.diagnose(**arguments_of(model)).reasons == ("noise",)


def test_a_slice_that_is_broadcast_is_named():
    ends = dde.icbc.DirichletBC(INTERVAL, wave, lambda _, on_boundary: on_boundary)
    slip = dde.data.PDE(INTERVAL, lambda x, u: dde.grad.jacobian(u, x) - torch.sin(9 * x[:, 0]), ends, 30, 2)
    assert c.diagnose(**arguments_of(compiled(slip, fnn(1, 8, 1)))).reasons[0] == "shape"


def test_a_stuck_model_is_diagnosed():
    assert c.diagnose(**arguments_of(poisson())).reasons[0] == "rank"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: poisson().net, "must be a dde.Model, not FNN"),
        (lambda: dde.Model(poisson().data, fnn(1, 4, 1)), "`compile` first"),
        (lambda: poisson(loss="MAE"), "another `loss` than 'MSE'"),
    ],
)
def test_a_model_without_a_residual_is_refused(make, message):
    with pytest.raises(c.SettingError, match=message):
        residual_of(make())
