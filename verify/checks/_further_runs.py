"""Train what the judge still needs: probes beside directions that no neuron found, and a standard second run."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from condensation.analysis.data import input_matrix
from condensation.analysis.geometry import length, unit
from condensation.analysis.orientations import Prediction
from condensation.analysis.run import (
    ALIGNED,
    SIGN_DESCENT,
    NeuronPaths,
    Probes,
    Setup,
    Trajectory,
    is_one_sided,
    sign_fades,
)
from condensation.core import Array, Mask, SettingError
from condensation.multiplicity import leading_term
from condensation.verify.checks._attraction import PROBE_ROUNDS, ProbeRound, probe_rounds
from condensation.verify.checks._claim import Claim
from condensation.verify.checks._criteria import CRITERIA, Criteria
from condensation.verify.checks._effort import choose_plan
from condensation.verify.checks._judge import Judgement, judge
from condensation.verify.training import (
    HIDDEN,
    STANDARD_NEURONS,
    NetworkPlan,
    check_size,
    draw_weights,
    has_lone_winner,
    train_networks,
)

_PAIRS = 2  # of probes for each direction
_PROBE_GROWTH = 4.0  # aimed at where small steps make growth slow: on the cube and on sharp kinks
_MOST_KINK_STEPS = 6000
_MINIBATCH_SLOWING = 4  # times the steps, as batch noise slows Adam
_SOLO_WIDTH = 16  # at most; a network needs a few idle neurons to hold the mean, but each costs time


class FurtherRuns:
    """They use the settings that a check would choose by itself, whatever those of the first run were."""

    def __init__(self, setup: Setup, own: Prediction, device: torch.device, rng: np.random.Generator) -> None:
        self._setup = setup
        self._own = own
        self._device = device
        self._rng = rng

    @functools.cached_property
    def _plan(self) -> NetworkPlan:
        setup = self._setup
        if self._own._is_raced:  # the lines are those of this very start
            return choose_plan(replace(setup, n_networks=None, steps=None), self._own)
        # Only where δ is small does the user's initial scale decide which sides fill, and so belong to the claim.
        init_std = setup.init_std if sign_fades(setup) else None
        width = setup.width if setup.offset and setup.optimizer.has_flow else None
        if width and not sign_fades(setup):
            width = min(width, _SOLO_WIDTH)
        open_settings = Setup(
            term=setup.term,
            data_loss=setup.data_loss,
            optimizer=setup.optimizer.in_the_limit(),
            bias=setup.bias,
            output_bias=setup.output_bias,
            width=width,
            init_std=init_std,
            batch_size=setup.batch_size if setup.batch_noise else None,
            drop_last=setup.drop_last,
        )
        return choose_plan(open_settings, self._own, may_race_mean=False)

    def second_run(self) -> NeuronPaths:
        """Train Gaussian neurons so that each has time to grow: where they would race, each in a network of its own."""
        plan = self._plan
        if not has_lone_winner(plan.setup, plan.protocol):
            return self._train(plan, *draw_weights(plan, self._rng))
        w, a = draw_weights(plan, self._rng, (STANDARD_NEURONS, 1))
        return self._train_alone(plan, w[:, 0], a[:, 0])

    def probes(self, claim: Claim, directions: Array, settings: ProbeRound) -> Probes:
        """Train pairs of neurons that start on opposite sides of each direction, with a readout of 0."""
        plan = _with_mean_balanced(self._plan)
        setup = plan.setup
        distance, step = math.radians(settings.distance), math.radians(settings.step)
        centres = claim.compared(directions)[:, None]
        nudges = distance * self._nudges(claim, np.repeat(centres, _PAIRS, axis=1))
        start = unit(np.stack([centres + nudges, centres - nudges], axis=2))
        if setup.optimizer.on_cube:
            # A step moves each coordinate by about its rate, so a long start makes a step a small turn.
            start *= plan.init_std / step / np.abs(start).max(axis=-1, keepdims=True)
            steps = int((_PROBE_GROWTH - 1) / step) * (_MINIBATCH_SLOWING if setup.batch_noise else 1)
            optimizer = SIGN_DESCENT if settings.forgets else plan.optimizer
            rates = plan.init_std * optimizer.even_rates(steps)
            plan = replace(plan, optimizer=optimizer, most_steps=steps, rates=rates)
        else:
            size = plan.init_std * math.sqrt(start.shape[-1])
            start *= size
            if setup.sharp_kink:
                plan = replace(plan, goal=_PROBE_GROWTH * size, most_turn=step, most_steps=_MOST_KINK_STEPS)
            elif settings != PROBE_ROUNDS[0]:  # a weak line's whole lobe may be narrower than an ordinary step
                plan = replace(plan, most_turn=step)
        rows = start.reshape(-1, start.shape[-1])
        beside = np.repeat((directions @ claim.directions.T).argmax(axis=1), 2 * _PAIRS)  # each row's direction

        def is_done(w: Array) -> Mask:
            done = np.zeros(w.shape[:2], dtype=bool)
            done[:, 0] = claim.angles(w[:, 0])[np.arange(len(rows)), beside] > ALIGNED
            if setup.optimizer.on_cube:
                done[:, 0] |= (w[:, 0] * unit(rows)).sum(axis=1) > _PROBE_GROWTH * length(rows)
            return done

        paths = self._train_alone(plan, rows, np.zeros((len(rows), setup.data.y.shape[1])), is_done)
        return Probes(directions, start, paths.final.reshape(start.shape))

    def _nudges(self, claim: Claim, centres: Array) -> Array:
        """Draw directions across the centres. A weak line has a narrow valley, so they are small in the data too."""
        nudges = claim.compared(self._rng.standard_normal(centres.shape))
        nudges = unit(nudges - centres * (nudges * centres).sum(axis=-1, keepdims=True))
        x = input_matrix(self._setup.data.x, bias=self._setup.bias)
        factor = np.asarray(np.linalg.qr(x, mode="r")).T  # |w @ factor| is the length of w's pre-activations
        own, nudged = length(centres @ factor), length(nudges @ factor)
        shrunk = (nudged > own) & (own > 0)
        nudges[shrunk] *= (own[shrunk] / nudged[shrunk])[:, None]
        return nudges

    def _train_alone(
        self, plan: NetworkPlan, w: Array, a: Array, hold: Callable[[Array], Mask] | None = None
    ) -> NeuronPaths:
        """Give each of these neurons a network in which all others start at 0, and return only their own paths."""
        width = plan.width if plan.setup.offset and plan.optimizer.has_flow else 1
        check_size(width, len(w), max(plan.setup.data.x.shape), "n_networks")
        padding = ((0, 0), (0, width - 1), (0, 0))
        paths = self._train(plan, np.pad(w[:, None], padding), np.pad(a[:, None], padding), hold)
        snapshots = {step: weights[::width] for step, weights in paths.snapshots.items()}
        return replace(paths, snapshots=snapshots, final=paths.final[::width], ended=paths.ended[::width])

    def _train(self, plan: NetworkPlan, w: Array, a: Array, hold: Callable[[Array], Mask] | None = None) -> NeuronPaths:
        trajectory = train_networks(plan, w, a, self._device, hold, rng=self._rng)
        if trajectory.ending == "interrupted":
            raise KeyboardInterrupt
        return trajectory.layers[HIDDEN]


def _with_mean_balanced(plan: NetworkPlan) -> NetworkPlan:
    """Take σ(0) off where, on the cube, the targets have mean 0 and a whole layer's σ(0) terms cancel.

    A lone neuron has no others to cancel its own, which would hold its output weight at 0.
    """
    setup = plan.setup
    if not (setup.optimizer.on_cube and setup.offset) or is_one_sided(setup):
        return plan
    act = replace(plan.act, expression=plan.act.expression - setup.term.value)
    return replace(plan, act=act, setup=replace(setup, term=leading_term(act)))


def decide(
    claim: Claim, trajectory: Trajectory, layer: str, runs: FurtherRuns, criteria: Criteria = CRITERIA
) -> tuple[Judgement, Trajectory]:
    """Judge, and add each run that the judge asks for, until it asks for none. Return the evidence too."""
    while True:
        judgement = judge(claim, trajectory, layer, criteria)
        paths = trajectory.layers[layer]
        try:
            if judgement.wanted_probes is not None:
                probes = runs.probes(claim, judgement.wanted_probes, probe_rounds(paths.setup)[judgement.probe_round])
                paths = replace(paths, probes=(*paths.probes, probes))
            elif judgement.wants_second_run:
                paths = replace(paths, second_run=runs.second_run())
            else:
                return judgement, trajectory
        except SettingError:  # the size limit refused the run
            reason = f"{judgement.reason} The run that would settle this is past the limit on size. Use fewer rows."
            return replace(judgement, reason=reason), trajectory
        except KeyboardInterrupt:
            trajectory = replace(trajectory, ending="interrupted")
        trajectory = replace(trajectory, layers={**trajectory.layers, layer: paths})
