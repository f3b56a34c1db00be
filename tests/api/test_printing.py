"""Results answer first, fit the terminal, and use the user's names."""

import contextlib
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import condensation as c
from condensation.core import Summary, named_direction, percent, summary_of

RNG = np.random.default_rng(0)
NAMES = [f"a rather long name of column number {k}" for k in range(8)]
FRAME = pd.DataFrame(RNG.standard_normal((60, 8)), columns=NAMES).assign(price=lambda f: 5 * f[NAMES[6]] + 1)
X = torch.linspace(-1, 1, 60)[:, None]
Y = torch.cos(9 * X)
FEATURES = np.tanh(X.numpy() * RNG.standard_normal(20) + RNG.standard_normal(20)).astype(float)


def model(inputs=1):
    torch.manual_seed(0)
    layers = {"a_layer_with_a_very_long_name_" * 3: nn.Linear(inputs, 16), "act": nn.Tanh(), "out": nn.Linear(16, 1)}
    net = nn.Sequential()
    for name, layer in layers.items():
        net.add_module(name, layer)
    return net


def short_forecast():
    return c.forecast("x^2", "sample:fig5", lr=0.1, width=4, init_std=0.03, steps=900, n_runs=1)


RESULTS = {
    "term": lambda: c.leading_term("gelu(gelu(x + 1))"),
    "data": lambda: c.read_data(FRAME),
    "prediction": lambda: c.predict_orientations("x^2", FRAME),
    "no line": lambda: c.predict_orientations("tanh", ([-1.0, 1.0], [1.0, 1.0]), bias=False),
    "fixed points": lambda: c.fixed_points("x^2", FRAME),
    "check": lambda: c.verify_orientations("tanh", FRAME),
    "inconclusive": lambda: c.verify_orientations("tanh", FRAME, steps=3),
    "measurement": lambda: c.measure_orientations(RNG.standard_normal((2, 30)).repeat(5, axis=0)),
    "forecast": short_forecast,
    "forecast check": lambda: c.verify_forecast(short_forecast()),
    "spectrum": lambda: c.gram_spectrum(FEATURES),
    "bound": lambda: c.loss_bound(FEATURES, np.ones(20), Y[:, 0]),
    "distances": lambda: c.rank_distances("relu", (X, Y), max_rank=4),
    "compression": lambda: c.compress(FEATURES, np.ones(20)),
    "dependence": lambda: c.linear_dependence(FEATURES),
    "staircase": lambda: c.staircase("tanh", (X, Y), steps=100),
    "inspection": lambda: c.inspect_model(model(), X),
    "pruning": lambda: c.prune(model(), X),
    "diagnosis": lambda: c.diagnose(model(), (X, Y)),
    "revival": lambda: c.revive_(model(), (X, Y)),
    "model forecast": lambda: c.forecast_model(c.init_small_(model(), std=0.01, rng=0), (X, X), lr=0.1, steps=50),
    "followed layers": lambda: c.verify_layers(model(), X, residual=lambda net: net(X) - Y, steps=5),
    "layers": lambda: c.predict_layers(model(), (X, Y)),
    "layer check": lambda: c.verify_layers(model(), (X, Y), steps=5),
}
WARNED = {"no line": "degenerate"} | dict.fromkeys(["followed layers", "layers", "layer check"], "too large")


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_opens_with_a_sentence_fits_and_has_its_frame(name):
    with pytest.warns(c.CondensationWarning, match=WARNED[name]) if name in WARNED else contextlib.nullcontext():
        result = RESULTS[name]()
    assert re.fullmatch(r"[A-Z\d]\S*( \S+){5,80}\.", opening(result))
    assert max(map(len, str(result).splitlines())) <= 100
    assert not re.search(r"σ|\bF\b|protocol|\bnodes?\b", opening(result))
    if summary_of(result).table:
        assert isinstance(result.to_frame(), pd.DataFrame)


def test_the_column_that_matters_is_named_first():
    check = c.verify_orientations("tanh", FRAME)
    for result in (check, check.predicted, check.observed):
        assert re.search(r"column number (\d) [-+]0\.9", str(result).partition("direction")[2])[1] == "6"
    frame = check.to_frame()
    assert frame.loc[1, NAMES[6]] == check.predicted.lines[0, 6]
    assert frame.loc[1, ["share", "trained_share"]].tolist() == pytest.approx([1, 1], abs=0.05)


def test_a_direction_keeps_its_order_only_while_it_is_short():
    assert named_direction(np.array([-1e-9, 1]), ["a", "b"]).split() == ["a", "+0.000,", "b", "+1.000"]
    long = named_direction(np.array([1, 2, -9, 4, 5, 6, 7]) / 10, list("abcdefg"))
    assert " ".join(long.split()) == "c -0.900, g +0.700, f +0.600, e +0.500, d +0.400, and 2 more"


def test_hundreds_of_lines_are_summarised_by_the_fullest():
    data = RNG.standard_normal((60, 20)), RNG.standard_normal(60)
    with pytest.warns(c.CondensationWarning, match="still finding new lines"):
        prediction = c.predict_orientations("x^3", data, optimizer="adam")
    numbers = [int(number) for number in re.findall(r"^  (\d+) +<?\d+%", str(prediction), re.MULTILINE)]
    assert prediction.n_lines > 50
    assert prediction.shares[np.array(numbers) - 1].tolist() == sorted(prediction.shares, reverse=True)[:10]
    assert f"and {prediction.n_lines - 10} more" in str(prediction)


def test_a_wide_table_loses_no_word():
    cells = [" ".join(f"w{column}{k}" for k in range(30)) for column in "abc"]
    text = Summary("Answer.", "Title", table={name: [cell] for name, cell in zip("ABC", cells, strict=True)}).text()
    assert sorted(text.split()) == sorted(["Answer.", "Title", *"ABC", *" ".join(cells).split()])
    assert max(map(len, text.splitlines())) <= 100


def test_only_all_or_none_is_said_to_be_so():
    assert [percent(share) for share in (0, 0.001, 0.5, 0.999, 1)] == ["0%", "<1%", "50%", ">99%", "100%"]


def opening(result):
    return " ".join(str(result).partition("\n\n")[0].split())


def test_a_forecast_does_not_say_more_than_it_found():
    x = np.linspace(-1, 1.5, 40)
    settings = {"width": 6, "init_std": 1e-3, "n_runs": 1}
    assert "Raise `steps`" in opening(c.forecast("tanh", (x, np.sin(3 * x)), lr=0.1, steps=20, **settings))
    with pytest.warns(c.CondensationWarning, match="`lr` is too large"):
        assert "too large" in opening(c.forecast("tanh", (1e3 * x, 1e3 * x), lr=0.1, steps=20, **settings))
    with_mean = c.forecast("sigmoid", (x, np.sin(3 * x) + 1), lr=0.1, steps=3000, **settings)
    assert f"fall from {with_mean.loss[0]:.3g}" in opening(with_mean)


def test_a_warning_reaches_the_opening():
    with pytest.warns(c.CondensationWarning, match="mean of the targets"):
        far_from_centred = c.predict_orientations("sigmoid", (FRAME[NAMES], FRAME.price + 1e4))
    assert "But" in opening(far_from_centred)
    assert "But" not in opening(c.predict_orientations("tanh", FRAME))
    with pytest.warns(c.CondensationWarning, match="diverged"):
        diverged = c.staircase("x^2", (X, Y), optimizer="gd", lr=10.0, steps=50)
    assert opening(diverged).startswith("Training diverged")
    assert str(diverged).count("Training diverged") == 1


def test_a_kink_in_an_equation_is_named():
    def residual(net):
        x = X.clone().requires_grad_()
        slope = torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]
        return slope - Y

    for act, is_named in ((nn.ReLU(), True), (nn.Tanh(), False)):
        net = nn.Sequential(nn.Linear(1, 8), act, nn.Linear(8, 1))
        assert ("kink" in c.diagnose(net, X, residual=residual).advice) == is_named


@pytest.mark.parametrize("name", ["建筑面积平方米", "how much did you spend on it in the last year (in $)? " * 2])
def test_wide_and_long_names_fit_and_keep_their_signs(name):
    frame = FRAME.set_axis([*(f"{name}{k}" for k in range(8)), "price"], axis=1)
    lines = str(c.predict_orientations("x^2", frame)).splitlines()
    assert max(sum(1 + (unicodedata.east_asian_width(char) == "W") for char in line) for line in lines) <= 100
    assert len(re.findall(r"[-+]0\.\d{3}", "\n".join(lines))) == 10


def test_an_input_may_have_the_name_of_a_column_of_ours():
    points = c.fixed_points("x^2", FRAME.rename(columns={NAMES[0]: "value"}))
    assert points.to_frame()["value"].tolist() == points.directions[:, 0].tolist()
