"""Do each job on the CPU and then on the stand-in device, and print the answers as JSON. test_devices.py runs this."""

import copy
import json
import sys
import traceback
import warnings

import numpy as np
import torch
from stand_in_device import DEVICE, RULES
from torch import nn

import condensation as c

torch.manual_seed(0)
X, IMAGES = torch.randn(60, 3), torch.randn(12, 2, 5, 5)
Y, LABELS = X[:, :1].sin(), torch.arange(12) % 3
MLP = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 1))
CNN = nn.Sequential(
    nn.Conv2d(2, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
)
SMALL = c.init_small_(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), std=1e-3, rng=0)
SMALL_CNN = c.init_small_(nn.Sequential(*copy.deepcopy(CNN[:2]), *copy.deepcopy(CNN[4:])), std=1e-3, rng=0)
DEEP = c.init_small_(copy.deepcopy(MLP), std=2e-3, rng=0)
PRELU = nn.PReLU()
WEIGHTED = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))


def monitored(on):
    model = on(MLP)
    with c.Monitor(model, X, every=1) as monitor:
        monitor.step(model(on(X)).square().mean())
    return [monitor.history.loss[-1], *monitor.history.ranks[-1]]


def revived(on, with_residual):
    model = on(SMALL)
    if with_residual:
        revival = c.revive_(model, X, residual=lambda net: net(on(X)) - on(Y))
    else:
        revival = c.revive_(model, (X, Y), optimizer=torch.optim.SGD(model.parameters(), 0.01, foreach=False))
    return [revival.loss_before, revival.loss_after < revival.loss_before / 5]


def initialised(on):
    return c.init_small_(on(MLP), std=0.1, rng=1)[0].weight.tolist()


def forecast_of_model(on):
    run = c.forecast_model(on(DEEP), (X, Y), lr=0.05, steps=200)
    return [run.loss[-1], c.verify_forecast(run).loss[-1], run.model_at(150)[0].weight.sum().item()]


def drawn(on):
    return c.plot.overview(c.leading_term("x tanh x")).axes[0].lines[0].get_ydata()


JOBS = {
    "as_activation": lambda on: float(c.as_activation(on(PRELU))(on(torch.tensor(-2.0)))),
    "init_small_": initialised,
    "epsilon_rank": lambda on: c.epsilon_rank(on(X)),
    "GramAccumulator": lambda on: c.GramAccumulator(precise=False).add(on(X)).spectrum().eigenvalues,
    "measure_orientations": lambda on: c.measure_orientations(on(MLP)[0]).n_lines,
    "inspect_model": lambda on: c.inspect_model(on(CNN), IMAGES).layers["0"].spectrum.eigenvalues,
    "inspect_model on arrays": lambda on: c.inspect_model(on(MLP), X.numpy()).layers["0"].spectrum.eigenvalues,
    "Monitor": monitored,
    "prune": lambda on: c.prune(on(MLP), X, width=5).error,
    "prune a CNN": lambda on: c.prune(on(CNN), IMAGES, width=5).error,
    "predict_layers": lambda on: c.predict_layers(on(SMALL), (X, Y)).layers["0"].lines,
    "predict_layers of a CNN": lambda on: (
        c.predict_layers(on(SMALL_CNN), (IMAGES, LABELS), loss="cross_entropy").layers["0"].lines
    ),
    "verify_layers": lambda on: c.verify_layers(on(SMALL), (X, Y), steps=3).layers["0"].growth,
    "followed layers": lambda on: c.verify_layers(on(DEEP), (X, Y), optimizer="adam", lr=0.01).predicted["0"].lines,
    "a paced check": lambda on: c.verify_layers(on(DEEP), (X, Y), steps=3).layers["2"].growth,
    "forecast_model": forecast_of_model,
    "diagnose": lambda on: c.diagnose(on(CNN), (IMAGES, LABELS), loss="cross_entropy").loss,
    "revive_": lambda on: revived(on, False),
    "revive_ with a residual": lambda on: revived(on, True),
    "verify_orientations": lambda on: c.verify_orientations("tanh", "sample:fig5", steps=3).growth,
    "a check with a user's loss and Lion": lambda on: (
        c.verify_orientations("tanh", (X, Y > 0), loss=on(WEIGHTED), optimizer="lion", steps=3).growth
    ),
    "diagnose with a user's loss": lambda on: c.diagnose(on(SMALL), (X, 1.0 * (Y > 0)), loss=on(WEIGHTED)).loss,
    "verify_forecast": lambda on: (
        c.verify_forecast(c.forecast("tanh", (X, Y), lr=0.1, initial=on(SMALL), steps=5)).loss
    ),
    "random_features": lambda on: c.random_features("tanh", "sample:fig5", width=4).coefficients,
    "staircase": lambda on: c.staircase("tanh", "sample:fig5", width=4, steps=3).loss,
    "plot": drawn,
}


def answers(device):
    found = {}
    for name, job in JOBS.items():
        try:
            found[name] = np.ravel(job(lambda thing: copy.deepcopy(thing).to(device))).astype(float).tolist()
        except Exception:
            found[name] = traceback.format_exc()
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = {"cpu": answers("cpu")}
    torch.set_default_device(DEVICE)
    results["as the default"] = answers(DEVICE)
    torch.set_default_device(None)
    RULES.has_float64 = False
    results["without float64"] = answers(DEVICE)
    json.dump(results, sys.stdout)
