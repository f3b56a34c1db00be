"""Pictures are whole and readable at the size of a paper's column."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from torch import nn

import condensation as c
from condensation.plot._style import typeset

pytestmark = pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")

X = torch.linspace(-1, 1, 60)[:, None]


@pytest.fixture(scope="module")
def results():
    torch.manual_seed(0)
    hidden = [module for _ in range(11) for module in (nn.Linear(8, 8), nn.Tanh())]
    deep = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), *hidden, nn.Linear(8, 1))
    with c.Monitor(deep, X, every=1) as monitor:
        monitor.step()
    return {
        "term": c.leading_term("x^2 tanh(x)"),
        "check": c.verify_orientations("x tanh(x)", "sample:fig5"),
        "forecast": c.forecast("x^2", "sample:fig5", lr=0.1, width=4, init_std=0.03, steps=900, n_runs=1),
        "long": c.forecast("x^2", "sample:fig5", lr=1e-3, width=4, init_std=0.03, steps=120_000, n_runs=1),
        "named": c.predict_orientations(
            "tanh", pd.DataFrame(np.eye(3), columns=["living area in square metres", *"ab"])
        ),
        "scan": c.scan_lines("x^3", c.Population("x1^3 + a*x1"), "a", (0, 1), n_values=3),
        "staircase": c.staircase("tanh", "sample:three-cosines", steps=50),
        "deep": c.inspect_model(deep, X),
        "history": monitor.history,
    }


PICTURES = {
    "term": ["activation"],
    "check": ["direction_field", "lines", "cosine_map", "alignment", "output_fit"],
    "forecast": ["forecast_loss", "forecast_rank"],
    "long": ["forecast_loss", "forecast_rank"],
    "named": ["lines"],
    "scan": ["scan"],
    "staircase": ["loss_and_rank", "spectrum_history"],
    "deep": ["layer_sizes", "layer_spectra"],
    "history": ["layer_ranks"],
}


@pytest.mark.parametrize(("result", "picture"), [(key, name) for key, names in PICTURES.items() for name in names])
def test_nothing_is_cut_off_or_covered(results, result, picture):
    figure = Figure((3.3, 2.5), layout="constrained")
    ax = getattr(c.plot, picture)(results[result], ax=figure.add_subplot())
    figure.draw_without_rendering()
    drawn = figure.get_tightbbox()
    assert min(drawn.x0, drawn.y0, 3.3 - drawn.x1, 2.5 - drawn.y1) > -0.02
    ticks = [label.get_window_extent() for label in ax.get_xticklabels() if not label.get_rotation()]
    assert not any(left.overlaps(right) for left, right in itertools.pairwise(ticks))
    label = ax.yaxis.label.get_window_extent()  # the tight box leaves out the ends of a label
    assert label.y0 >= 0
    assert label.y1 <= figure.bbox.y1
    if legend := ax.get_legend():
        assert not legend.get_window_extent().overlaps(ax.bbox)
        assert not legend.get_window_extent().padded(-2).overlaps(ax.xaxis.label.get_window_extent())


def test_an_overview_keeps_the_size_of_a_figure_that_was_given_one(results):
    figure = c.plot.overview(results["deep"], figure=Figure((3.3, 5)))
    assert figure.get_size_inches().tolist() == [3.3, 5]
    figure.draw_without_rendering()
    upper, lower = (ax.bbox for ax in figure.axes)
    assert upper.y0 > lower.y1
    assert min(upper.width, lower.width) > 0.4 * figure.bbox.width


def test_twelve_layers_have_colours_far_apart(results):
    ax = c.plot.layer_ranks(results["history"], ax=Figure().add_subplot())
    colours = np.array([to_rgb(line.get_color()) for line in ax.lines])
    assert len(colours) == 12
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colours, 2)) > 0.2


def test_a_history_without_a_loss_has_no_panel_for_it(results):
    assert "loss" not in [ax.get_ylabel() for ax in c.plot.overview(results["history"], figure=Figure()).axes]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("x**2*tanh(x)", r"$x^{2}\,\mathrm{tanh}(x)$"),
        ("gelu(x) - x/2", r"$\mathrm{gelu}(x) - x/2$"),
        ("x^(3/2) * 2", "$x^{3/2}·2$"),
        ("leaky_relu", "leaky_relu"),
        ("costs $5 or $6", r"costs \$5 or \$6"),
    ],
)
def test_formulas_are_typeset_and_other_names_are_not(name, expected):
    assert typeset(name) == expected


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"x2e_.,+-*/^()| ²π", "**", "tanh", "pi"]), min_size=1, max_size=9).map("".join))
def test_whatever_is_typeset_can_be_drawn(name):
    assert MathTextParser("path").parse(typeset(name)).width >= 0


def test_a_rank_that_hardly_changes_stays_clear_of_the_frame():
    x = np.random.default_rng(0).standard_normal((200, 8))
    run = c.staircase("tanh", (x, x[:, 0]), steps=20)
    rank_axes = c.plot.loss_and_rank(run).figure.axes[-1]
    assert np.ptp(run.ranks[:, -1]) <= 2
    assert rank_axes.get_ylim()[1] >= 1.04 * run.ranks[:, -1].max()
