"""``predict_layers`` and ``verify_layers`` where the run has to be followed, against plain torch training."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from plain_training import angle, neurons, to_stage_end
from torch import nn

import condensation as c
from condensation.analysis.run import Optimizer

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = (torch.sin(X[:, 0] + X[:, 1] / 2) + X[:, 2] ** 2 / 2 - 0.3 * X[:, 3])[:, None]
TOKENS = (X[:, :3].abs() * 3).long().clamp(max=4)


def deep(depth=3, act=nn.Tanh, std=1e-4, bias=True):
    hidden = [part for k in range(depth) for part in (nn.Linear(12 if k else 4, 12, bias), act())]
    return small(nn.Sequential(*hidden, nn.Linear(12, 1, bias)), std)


def small(model, std=1e-4):
    return c.init_small_(model.double(), std=std, embeddings=True, rng=0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(4, 12), nn.Linear(4, 12), nn.Linear(12, 1)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.out = nn.Linear(4, 12), nn.Linear(12, 12), nn.Linear(12, 1)

    def forward(self, x):
        x = self.first(x).tanh()
        return self.out(x + self.block(x).tanh())


MODELS = {
    "five tanh layers": lambda: deep(5),
    "ReLU": lambda: deep(2, nn.ReLU),
    "gated": lambda: small(Gated()),
    "skip": lambda: small(Skipping()),
    "norm": lambda: small(nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.RMSNorm(12, eps=1e-6), nn.Linear(12, 1))),
    "embedding": lambda: small(nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), *deep(2, bias=False)[2:])),
}


@pytest.mark.parametrize("name", MODELS)
def test_adams_lines_are_those_at_the_end_of_the_stage(name, recwarn):
    model, x = MODELS[name](), TOKENS if name == "embedding" else X
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-30)
    found = c.predict_layers(model, (x, Y), optimizer=optimizer)
    to_stage_end(model, optimizer, x, Y)
    assert max(angle(neurons(model.get_submodule(layer)), one.lines) for layer, one in found.items()) < 3
    assert not recwarn


def test_the_lines_of_descent_need_no_rate():
    model = deep(2, std=3e-4)
    found = c.predict_layers(model, (X, Y))
    to_stage_end(model, torch.optim.SGD(model.parameters(), 0.3, momentum=0.5), X, Y)
    assert [one.status for one in found.values()] == ["exact", "followed"]
    assert max(angle(neurons(model.get_submodule(layer)), one.lines) for layer, one in found.items()) < 3


def test_without_adams_rate_only_the_first_layer_has_coordinates():
    with pytest.warns(c.CondensationWarning, match="Pass the `lr`"):
        found = c.predict_layers(deep(), (X, Y), optimizer="adam")
    assert [one.n_lines for one in found.values()] == [1, 1, 1]
    assert [bool(np.isnan(one.lines).all()) for one in found.values()] == [False, True, True]


@pytest.mark.parametrize(("width", "words"), [(12, "where the lines lie"), (16, "even the number of lines")])
def test_trials_give_a_number_of_lines_and_say_whether_they_agree(width, words):
    model = small(nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.RMSNorm(width, eps=1e-6), nn.Linear(width, 1)))
    with pytest.warns(c.CondensationWarning, match=words):
        found = c.predict_layers(model, (X, Y), optimizer="adam")["0"]
    to_stage_end(model, torch.optim.Adam(model.parameters(), 1e-5, eps=1e-30), X, Y)
    assert found.n_lines == c.measure_orientations(model[0]).n_lines == 1
    assert np.isnan(found.lines).all()


def test_a_line_that_the_fit_of_the_mean_will_move_is_warned_of():
    x = X + 1
    y = Y - Y.mean() + 0.03
    with pytest.warns(c.CondensationWarning) as caught:
        found = c.predict_layers(deep(std=1e-6), (x, y - 0.06), optimizer="adam", layers="0")["0"]
    assert "may leave these lines" in str(caught[0].message)
    model = deep(std=1e-6)
    to_stage_end(model, torch.optim.Adam(model.parameters(), 2e-4, eps=1e-30), x, y - 0.06)
    assert angle(neurons(model[0]), found.lines) > 5


def test_a_layer_that_does_not_condense_is_reported_as_that():
    model = small(Skipping(), {"first": 1e-6, "block": 0.05, "out": 1e-6})
    with pytest.warns(c.CondensationWarning, match="'block': no condensation"):
        found = c.predict_layers(model, (X, Y))
    before = neurons(model.block)
    to_stage_end(model, torch.optim.SGD(model.parameters(), 0.1), X, Y)
    assert (found["first"].n_lines, found["block"].n_lines) == (1, 0)
    assert angle(neurons(model.first), found["first"].lines) < 1
    assert np.linalg.norm(neurons(model.block) - before) < 0.2 * np.linalg.norm(before)


def test_layers_of_unequal_scale_are_followed():
    model = c.init_small_(deep(1), std={"0": 1e-8, "2": 1e-2}, rng=0)
    found = c.predict_layers(model, (X, Y))["0"]
    to_stage_end(model, torch.optim.SGD(model.parameters(), 0.01), X, Y)
    assert angle(neurons(model[0]), found.lines) < 3


def test_a_model_may_turn_autograd_on_itself():
    class Slope(nn.Sequential):
        def forward(self, x):
            with torch.enable_grad():
                x = x.clone().requires_grad_()
                return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0][:, :1]

    model = Slope(*deep(1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    found = c.predict_layers(model, (X, Y), optimizer=optimizer)["0"]
    to_stage_end(model, optimizer, X, Y)
    assert angle(neurons(model[0]), found.lines) < 5


def test_an_equation_written_for_float32_is_checked():
    points = torch.linspace(-1, 1, 20)[:, None]

    def residual(model):
        x = points.clone().requires_grad_()
        slope = torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]
        return slope - x.cos(), model(torch.zeros(2, 1))

    model = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 1))
    check = c.verify_layers(c.init_small_(model, std=1e-5, rng=0), points, residual=residual)
    assert check.verdict == "confirmed"
    assert np.allclose(np.abs(check.predicted["0"].lines), [[1, 0]], atol=0.02)  # only the weights make a slope


ADAM = {"optimizer": "adam", "lr": 1e-4, "adam_eps": 1e-30}


@pytest.mark.parametrize(("depth", "options"), [(3, {}), (2, ADAM)], ids=["descent", "Adam"])
def test_a_check_judges_the_very_prediction_and_refutes_a_planted_one(depth, options):
    model = deep(depth)
    before = copy.deepcopy(model.state_dict())
    found, check = c.predict_layers(model, (X, Y), **options), c.verify_layers(model, (X, Y), **options)
    assert check.verdict == "confirmed"
    assert all(np.array_equal(check.predicted[name].lines, found[name].lines) for name in found)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    line = found["2"].lines[0]
    across = np.eye(13)[0] - line[0] * line
    wrong = line + np.tan(np.radians(20)) * across / np.linalg.norm(across)
    assert c.verify_layers(model, (X, Y), prediction={"2": wrong}, **options).verdict == "refuted"
    assert c.verify_layers(model, (X, Y), prediction={"2": [line, wrong]}, **options).verdict == "inconclusive"


def test_the_steps_that_were_followed_are_no_evidence():
    model = deep(2)
    followed_to = c.verify_layers(model, (X, Y), **ADAM).layers["2"].predicted_at
    check = c.verify_layers(model, (X, Y), steps=followed_to, **ADAM).layers["2"]
    assert (check.verdict, check.closest_angle < 1) == ("inconclusive", True)
    assert "no evidence" in check.reason


def test_followed_lines_that_are_passed_back_as_arrays_need_fresh_steps_too():
    model = deep(2)
    first = c.verify_layers(model, (X, Y), **ADAM)
    options = {"prediction": {"2": first.predicted["2"].lines}, "steps": first.layers["2"].predicted_at}
    assert c.verify_layers(model, (X, Y), **options, **ADAM).layers["2"].verdict == "inconclusive"


@pytest.mark.parametrize(("options", "words"), [({"lr": 1.5}, "Lower `lr`"), ({"weight_decay": 0.01}, "Start larger")])
def test_a_run_that_diverges_or_decays_gets_no_lines(options, words):
    model = deep(2, std=1e-3)
    arguments = {"loss": nn.MSELoss(), "optimizer": torch.optim.SGD(model.parameters(), **{"lr": 0.1, **options})}
    with pytest.warns(c.CondensationWarning, match=words):
        assert [one.n_lines for one in c.predict_layers(model, (X, Y), **arguments).values()] == [0, 0]
    check = c.verify_layers(model, (X, Y), prediction={"0": np.eye(5)[-1]}, steps=50, **arguments)
    assert check.verdict == "inconclusive"


def test_a_tied_embedding_is_predicted():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 5, bias=False))
    model[4].weight = model[0].weight
    labels = TOKENS[:, 0]
    optimizer = torch.optim.Adam(small(model).parameters(), 1e-4)
    found = c.predict_layers(model, (TOKENS, labels), loss="cross_entropy", optimizer=optimizer)
    to_stage_end(model, optimizer, TOKENS, labels, loss=nn.CrossEntropyLoss())
    assert angle(neurons(model[0]), found["0"].lines) < 10


def test_a_fault_in_the_following_is_caught(monkeypatch):
    step = Optimizer.step

    def with_wrong_rate(self, *arguments):
        return step(dataclasses.replace(self, lr=-self.lr), *arguments)

    monkeypatch.setattr(Optimizer, "step", with_wrong_rate)
    assert c.verify_layers(deep(2), (X, Y), **ADAM).verdict == "refuted"


def test_a_start_may_be_given_by_gamma_by_layer_and_for_embeddings():
    def model():
        return nn.Sequential(nn.Embedding(50, 100), nn.Linear(100, 400), nn.Linear(400, 50))

    def sizes(**options):
        return [float(layer.weight.detach().std()) for layer in c.init_small_(model(), rng=0, **options)]

    assert sizes(std={"1": 1e-3, "2": 1e-5}) == pytest.approx([1, 1e-3, 1e-5], rel=0.05)
    assert sizes(std=1e-3, embeddings=True) == pytest.approx([1e-3] * 3, rel=0.05)
    assert sizes(gamma=1.5)[1:] == pytest.approx([100**-1.5, 400**-1.5], rel=0.05)
    assert sizes(std={"1": 1e-5, "*": 1e-3})[1:] == pytest.approx([1e-5, 1e-3], rel=0.05)
    for options in ({"std": {"missing": 1e-3}}, {"std": {"1": 1e-3}, "embeddings": True}):
        with pytest.raises(c.SettingError, match="`std`"):
            sizes(**options)


def test_momentum_and_decay_by_keyword_are_those_of_an_instance():
    hidden = nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()
    model = c.init_small_(nn.Sequential(*hidden, nn.Linear(8, 1)), std=1e-3, rng=0)
    settings, problem = (
        {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-5},
        {"data": "sample:fig5", "loss": nn.MSELoss()},
    )
    by_name = c.predict_layers(model, optimizer="sgd", **settings, **problem)
    own = c.predict_layers(model, optimizer=torch.optim.SGD(model.parameters(), **settings), **problem)
    assert by_name["2"].lines == pytest.approx(own["2"].lines, abs=1e-9)
    assert by_name["2"].n_lines == 1
