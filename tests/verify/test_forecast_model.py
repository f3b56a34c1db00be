"""``forecast_model`` against plain torch training, and against answers from the literature."""

import copy
import itertools
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import condensation as c

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = (torch.sin(X[:, 0] + X[:, 1] / 2) + X[:, 2] ** 2 / 4)[:, None]
POINTS = torch.linspace(-1, 1, 16, dtype=torch.float64)[:, None]
KNOWN = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "deep_known.py"))["STUDIES"]


def deep(inputs=3, std=3e-3, extra=()):
    layers = nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), *extra, nn.Linear(8, 1)
    return c.init_small_(nn.Sequential(*layers).double(), std=std, rng=0)


def squares(model):
    return nn.functional.mse_loss(model(X), Y)


def value_and_slope(model):
    x = POINTS.clone().requires_grad_()
    u = model(x)
    return u, torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def equation(model):
    u, slope = value_and_slope(model)
    return slope - POINTS.cos(), u[[0, -1]] - POINTS[[0, -1]].sin()


def energy(model):
    u, slope = value_and_slope(model)
    return (slope**2 / 2 + u**2 / 2 - 3 * u * POINTS).mean()


def losses(model, loss, optimizer, steps):
    found = []
    for _ in range(steps + 1):
        optimizer.zero_grad()
        value = loss(model)
        found.append(value.item())
        value.backward()
        optimizer.step()
    return np.array(found)


@pytest.fixture(scope="module")
def run():
    return c.forecast_model(deep(), (X, Y), lr=0.05, steps=3000)


@pytest.mark.parametrize(
    ("data", "arguments", "loss"),
    [
        ((X, Y), {}, squares),
        (POINTS, {"residual": equation}, lambda model: sum(term.square().mean() for term in equation(model))),
        (POINTS, {"objective": energy}, energy),
    ],
    ids=["targets", "residual", "objective"],
)
def test_drops_come_when_torch_has_them_and_the_model_is_untouched(data, arguments, loss):
    model = deep(3 if data is not POINTS else 1)
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.03, momentum=0.3)
    found = c.forecast_model(model, data, optimizer=optimizer, steps=3000, **arguments)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert not optimizer.state
    first = found.plateaus[0]
    real = losses(model, loss, optimizer, round(1.02 * first.drop_step))
    assert first.drop_step == pytest.approx(np.argmax(real <= first.drop_loss), rel=0.01)
    assert found.n_stepped < 3000
    assert first.layers == ("0", "2")


def test_the_model_and_its_ranks_at_a_step_are_those_of_training(run):
    model = deep()
    losses(model, squares, torch.optim.SGD(model.parameters(), 0.05), 2999)
    for own, real in zip(run.model_at(3000).parameters(), model.parameters(), strict=True):
        assert torch.allclose(own, real, atol=0.01)
    for name, ranks in run.ranks.items():
        values = model[: int(name) + 2](X).detach()
        assert ranks[-1] == (torch.linalg.eigvalsh(values.T @ values / len(X)) > 1e-6).sum()
    with pytest.raises(c.SettingError, match="ends at step"):
        run.model_at(3001)


def test_a_check_confirms_the_forecast_and_refutes_a_late_one():
    run, slower = (c.forecast_model(deep(std=0.015), (X, Y), lr=lr, steps=700) for lr in (0.05, 0.04))
    check = c.verify_forecast(run)
    assert check.verdict == "confirmed"
    assert len(c.plot.overview(check).axes) == 2
    object.__setattr__(slower, "_objective", run._objective)  # it is trained at the larger rate
    assert c.verify_forecast(slower).verdict == "refuted"


def test_a_forecast_can_be_stored(run):
    assert list(run.to_frame().columns) == ["loss", "epsilon_rank/0", "epsilon_rank/2"]
    assert run.to_dict()["start_exponent"] == pytest.approx(1, abs=0.1)
    assert squares(pickle.loads(pickle.dumps(run)).model_at(2500)).item() == pytest.approx(
        np.interp(2500, run.steps, run.loss), rel=0.02
    )


def test_the_start_for_a_number_of_steps_ends_the_plateau_in_time(run):
    model = deep(std=3e-3 * run.start_for(400) / run.init_std)
    real = losses(model, squares, torch.optim.SGD(model.parameters(), 0.05), 400)
    assert real[400] < 0.98 * Y.var(correction=0) < real[300]


def test_a_plateau_beyond_any_run_is_crossed_and_warned_of():
    data = X[:4], Y[:4]  # one drop fits so few rows, which leaves little to follow after it
    with pytest.warns(c.CondensationWarning) as caught:
        found = c.forecast_model(deep(std=3e-9).float(), data, lr=0.02, steps=10**10)
    assert all(words in " ".join(str(one.message) for one in caught) for words in ("outlast", "float32"))
    shorter = c.forecast_model(deep(std=3e-5), data, lr=0.02, steps=10**6)
    assert found.plateaus[0].drop_step == pytest.approx(1e4 * shorter.plateaus[0].drop_step, rel=0.01)


def test_a_rate_that_is_too_large_is_named_with_its_step():
    model = deep()
    with pytest.warns(c.CondensationWarning, match="too large"):
        found = c.forecast_model(model, (X, Y), lr=0.4, steps=400)
    rises = np.diff(losses(model, squares, torch.optim.SGD(model.parameters(), 0.4), 400)) > 1e-12
    assert 0 <= np.argmax(rises) - found.unstable_step < 60


@pytest.mark.parametrize("arguments", [{"data": (X, Y)}, {"data": POINTS, "objective": energy}], ids=["data", "energy"])
def test_adam_is_stepped_to_the_end_of_the_first_plateau(arguments):
    model = deep(1 if "objective" in arguments else 3)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    found = c.forecast_model(model, optimizer=optimizer, **arguments)
    real = losses(model, arguments.get("objective", squares), optimizer, int(found.steps[-1]))
    assert (found.stop, "real steps" in found.reason) == ("level", True)
    assert np.allclose(found.loss, real[found.steps], rtol=1e-6)


@pytest.mark.parametrize(
    ("extra", "options", "words"),
    [([nn.Dropout()], {}, "dropout"), ([nn.BatchNorm1d(8)], {}, "Batch norm"), ([], {"batch_size": 8}, "minibatches")],
)
def test_noise_is_refused_by_name(extra, options, words):
    with pytest.raises(c.TheoryError, match=words):
        c.forecast_model(deep(extra=extra), (X, Y), lr=0.05, **options)


def test_an_objective_that_reads_the_users_own_model_is_refused():
    model = deep()
    with pytest.raises(c.SettingError, match="which is a copy"):
        c.forecast_model(model, X, objective=lambda net: squares(net) + squares(model), lr=0.05)


def test_a_parameter_outside_the_model_is_refused_if_trained_and_never_gets_a_gradient():
    model, unknown = deep(), nn.Parameter(torch.ones(()))
    arguments = {"objective": lambda net: unknown * squares(net), "steps": 20}
    with pytest.raises(c.SettingError, match="not part of the model"):
        c.forecast_model(model, X, optimizer=torch.optim.SGD([*model.parameters(), unknown], 0.05), **arguments)
    with pytest.warns(c.CondensationWarning, match="held fixed"):
        c.verify_forecast(c.forecast_model(model, X, lr=0.05, **arguments))
    assert unknown.grad is None


def test_a_loader_a_scheduler_and_a_used_optimiser_are_warned_of():
    model = deep()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    losses(model, squares, optimizer, 1)
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), batch_size=8)
    for call in (c.forecast_model, c.predict_layers):
        with pytest.warns(c.CondensationWarning) as caught:
            call(model, loader, optimizer=optimizer)
        said = " ".join(str(one.message) for one in caught)
        assert all(words in said for words in ("joined", "scheduler", "taken steps"))


def test_adams_plateau_hardly_depends_on_the_start():
    runs = [c.forecast_model(deep(std=std), (X, Y + 2), optimizer="adam", lr=1e-3) for std in (1e-3, 1e-4, 1e-5)]
    assert np.ptp([run.steps[-1] for run in runs]) < 5
    assert max(run.start_exponent for run in runs) < 0


def test_ctrl_c_keeps_what_was_reached():
    calls = itertools.count()

    def interrupted(model):
        if next(calls) == 300:
            raise KeyboardInterrupt
        return squares(model)

    with pytest.raises(c.Interrupted) as caught:
        c.forecast_model(deep(), X, objective=interrupted, lr=0.05, steps=3000)
    partial = caught.value.partial
    assert 0 < partial.steps[-1] < 3000
    assert "interrupted" in str(partial)


@pytest.mark.parametrize("study", KNOWN, ids=lambda study: study.__name__)
def test_known_answers(study):
    rows = list(study())
    assert len(rows) >= 3
    for what, known, found in rows:
        assert found == pytest.approx(known, rel=0.02, abs=1 if "degrees" in what else 0.01), what
