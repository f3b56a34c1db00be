"""Each row of the manual's table of what is covered is run, with every optimiser and loss that it names."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import condensation as c
from condensation.analysis.run import LOSSES, OPTIMIZERS

PAGE = (Path(__file__).parents[2] / "docs/coverage.md").read_text(encoding="utf-8")
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.split("\n\n")[1].splitlines()[2:]]
X = torch.linspace(-1, 1.5, 12, dtype=torch.float64)[:, None]
LABELS = (X[:, 0] > 0.5).long()


def chain(*between):
    return lambda: nn.Sequential(nn.Linear(1, 8), nn.Tanh(), *(make() for make in between), nn.Linear(8, 1))


def convolutional():
    pooled = nn.AdaptiveAvgPool1d(1), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 1)), nn.Conv1d(1, 8, 2, padding=1), nn.Tanh(), *pooled, nn.Linear(8, 1))


class OwnOptimizer(torch.optim.SGD):
    pass


SECOND_LAYER = (lambda: nn.Linear(8, 8), nn.Tanh)
MODELS = {
    "One hidden layer": [chain(), convolutional],
    "Deeper": [chain(*SECOND_LAYER)],
    "Any": [chain(), chain(*SECOND_LAYER)],
    "One hidden layer, with dropout": [chain(nn.Dropout)],
    "Deeper, with dropout": [chain(nn.Dropout, *SECOND_LAYER)],
    "With batch norm in training mode": [chain(lambda: nn.Linear(8, 8), lambda: nn.BatchNorm1d(8), nn.Tanh)],
}
LOSS_CASES = {
    "Of the outputs": [{"loss": loss} for loss in (*LOSSES, nn.SmoothL1Loss())],
    "An equation or an energy": [
        {"residual": lambda net: net(X) - X},
        {"objective": lambda net: (net(X).square() / 2 - X * net(X)).mean()},
    ],
}
SGD = [{"optimizer": "sgd", "lr": 0.5}]
ADAMS = [{"optimizer": name, "lr": 3e-3} for name, one in OPTIMIZERS.items() if one.on_cube]
MUON = [{"optimizer": "muon", "lr": 3e-3}]
BATCHES = {"batch_size": 4}
OPTIMIZER_CASES = {
    "SGD": SGD,
    "Adam's kind": ADAMS,
    "SGD or Adam's kind": [*SGD, ADAMS[0]],
    "SGD, in minibatches": [SGD[0] | BATCHES],
    "SGD or Adam's kind, in minibatches": [SGD[0] | BATCHES, ADAMS[0] | BATCHES],
    "Adam's kind, in minibatches or without its rate": [ADAMS[0] | BATCHES, {"optimizer": "adam"}],
    "Muon": MUON,
    "Adam's kind or Muon": ADAMS + MUON,
    "L-BFGS, Adadelta, or a class of your own": [
        {"optimizer": kind} for kind in (torch.optim.LBFGS, torch.optim.Adadelta, OwnOptimizer)
    ],
}


def kind_of_lines(model, data, **settings):
    found = c.predict_layers(model, data, **settings)
    last = list(found.values())[-1]
    if last.status == "followed":
        return "count only" if torch.tensor(last.lines).isnan().any() else "followed"
    return "theory" if last.n_lines else "not offered"


def kind_of_forecast(model, data, **settings):
    run = c.forecast_model(model, data, steps=150, **settings)
    return "first plateau" if run.stop == "level" else "followed"


def answer(kind_of, *args, **settings):
    try:
        return kind_of(*args, **settings)
    except c.CondensationError:
        return "not offered"


@pytest.mark.parametrize("row", ROWS, ids=lambda row: ", ".join(row[:3]))
def test_a_row_says_what_the_code_does(row):
    choices = MODELS[row[0]], LOSS_CASES[row[1]], OPTIMIZER_CASES[row[2]]
    for k in range(max(map(len, choices))):
        make, loss, settings = (cases[k % len(cases)] for cases in choices)
        model = c.init_small_(make().double(), std=0.01, rng=0)
        if callable(kind := settings["optimizer"]):
            settings = {"optimizer": kind(model.parameters(), lr=0.1)}
        data = (X, LABELS[:, None].double()) if "loss" in loss else X
        with warnings.catch_warnings(action="ignore", category=c.CondensationWarning):
            found = [answer(kind_of, model, data, **loss, **settings) for kind_of in (kind_of_lines, kind_of_forecast)]
        assert found == row[3:], (loss, settings)


def test_every_optimiser_has_a_row():
    named = {case["optimizer"] for row in ROWS for case in OPTIMIZER_CASES[row[2]]}
    assert set(OPTIMIZERS) - named == {"gd"}  # another name for "sgd"
