"""The judge on trajectories that are made up, so that the right verdict is known without any training."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import fisher_exact

from condensation.analysis.run import NeuronPaths, Probes, Trajectory, read_setup
from condensation.verify.checks._attraction import PROBE_ROUNDS
from condensation.verify.checks._claim import Claim, Shares
from condensation.verify.checks._criteria import CRITERIA
from condensation.verify.checks._judge import judge
from condensation.verify.checks._observed import observed_lines
from condensation.verify.checks._shares import chance_of_at_least


def at(*angles):
    return np.column_stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))])


def paths(counts, **fields):
    """Neurons that grow 1e7-fold at fixed angles, given as {degrees: how many}."""
    u = at(*np.repeat(list(counts), list(counts.values())))
    snapshots = {step: u * 10 ** (step / 10) for step in range(71)}
    setup = read_setup("x^3", "sample:fig5")
    return NeuronPaths(setup, snapshots, snapshots[70], np.full(len(u), 70), **{"is_standard": True} | fields)


def claim(angles, shares=None, unlisted=0.0, **fields):
    lines = at(*angles)
    return Claim(
        lines=lines,
        directions=lines,
        line_of=np.arange(len(lines)),
        each_side_attracts=True,
        shares=None if shares is None else Shares(np.array(shares), unlisted, 2000),
        **{"complete": False, "degenerate": False, "gap": 1.0, "left_out": ()} | fields,
    )


def judged(claim, paths, criteria=CRITERIA):
    return judge(claim, Trajectory(np.arange(71), np.ones(71), layers={"layer": paths}), "layer", criteria)


CASES = {
    "right": (claim([0, 60], [0.6, 0.4]), {0: 150, 60: 106}, "confirmed"),
    "a few scattered strays": (claim([0], [0.97], 0.03), {0: 250, 30: 2, 60: 2, 90: 2}, "confirmed"),
    "strays against a complete list": (claim([0], [1.0], complete=True), {0: 252, 60: 4}, "refuted"),
    "a large line excused as unlisted": (claim([0], [0.6], 0.4), {0: 150, 60: 106}, "refuted"),
    "a small line excused as unlisted": (claim([0], [0.955], 0.045), {0: 244, 60: 12}, "inconclusive"),
    "many strays excused as unlisted": (
        claim([0], [0.7], 0.3),
        {0: 180} | dict.fromkeys(range(10, 162, 8), 4),
        "inconclusive",
    ),
    "a few beside a saddle after little approach": (
        claim([0], [1.0], complete=True, gap=0.28),
        {0: 254, 90: 2},
        "confirmed",
    ),
    "turned": (claim([7, 67], [0.6, 0.4]), {0: 150, 60: 106}, "refuted"),
    "the wrong side": (claim([180], [1.0]), {0: 256}, "refuted"),
    "swapped shares": (claim([0, 60], [0.3, 0.7]), {0: 180, 60: 76}, "refuted"),
    "a line that nothing tested": (claim([0, 60], [1.0, 0.0]), {0: 256}, "inconclusive"),
    "a line listed twice": (claim([0, 0], [0.5, 0.5]), {0: 256}, "inconclusive"),
    "too few neurons": (claim([0], [1.0]), {0: 3}, "inconclusive"),
    "too little growth for the gap": (claim([7], [1.0], gap=0.01), {0: 256}, "inconclusive"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_verdict_stands_when_any_criterion_is_halved_or_doubled(name):
    claimed, counts, verdict = CASES[name]
    run = paths(counts)
    assert judged(claimed, run).verdict == verdict
    for field, value in dataclasses.asdict(CRITERIA).items():
        for factor in (0.5, 2):
            assert judged(claimed, run, dataclasses.replace(CRITERIA, **{field: value * factor})).verdict == verdict


def test_coverage_ignores_what_the_claim_calls_unlisted():
    assert judged(claim([0], [0.75], 0.25), paths({0: 192, 60: 64})).coverage == 0.75


def test_a_line_without_neurons_is_decided_by_probes():
    claimed = claim([0, 60], [1.0, 0.0])
    first = judged(claimed, paths({0: 256}))
    assert (first.untested, first.probe_round) == ((1,), 0)
    assert np.array_equal(first.wanted_probes, at(60))

    def after(*ends):
        start = at(59.7, 60.3)[None, None]
        probes = tuple(Probes(at(60), start, 1e7 * at(*end)[None, None]) for end in ends)
        found = judged(claimed, paths({0: 256}, probes=probes))
        return found.verdict, found.untested, found.wanted_probes is not None

    assert after((60, 60)) == ("confirmed", (), False)
    assert after((0, 0)) == ("inconclusive", (1,), True)
    assert after((0, 0), (60, 60)) == ("confirmed", (), False)
    assert after(*[(0, 0)] * len(PROBE_ROUNDS)) == ("refuted", (), False)
    assert after(*[(59.5, 60.5)] * len(PROBE_ROUNDS)) == ("inconclusive", (1,), False)  # as beside a flat saddle
    assert after(*[(60, 0)] * len(PROBE_ROUNDS)) == ("inconclusive", (1,), False)  # only one of the two leaves


def test_a_race_needs_a_second_run_which_can_show_a_missing_line():
    def after(second_run):
        return judged(claim([0]), paths({0: 64}, is_standard=False, second_run=second_run))

    assert (after(None).verdict, after(None).wants_second_run) == ("inconclusive", True)
    assert after(paths({0: 256})).verdict == "confirmed"
    assert after(paths({0: 180, 60: 76})).verdict == "refuted"


def test_neurons_on_one_line_are_counted_as_one():
    smeared = dict.fromkeys(np.linspace(-0.9, 0.9, 8), 20)
    assert observed_lines(paths(smeared | {60: 40, 65: 40})).counts.tolist() == [160, 40, 40]


def test_sampling_error_is_near_fishers_exact_test():
    for count in (85, 100, 115):
        exact = fisher_exact([[count, 256 - count], [300, 700]], alternative="greater").pvalue
        assert chance_of_at_least(count, 256, 0.3, 1000) == pytest.approx(exact, rel=0.2)


def test_the_manual_gives_every_criterion_with_its_value():
    page = (Path(__file__).parents[2] / "docs/check.md").read_text(encoding="utf-8")
    assert [name for name, value in dataclasses.asdict(CRITERIA).items() if f"| `{name}` | {value:g}" not in page] == []
