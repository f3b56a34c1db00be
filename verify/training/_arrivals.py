"""Follow each neuron of two-layer networks until its initial stage is over."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from condensation.analysis.geometry import length
from condensation.analysis.run import (
    SHRUNK,
    STAGE_TOLERANCE,
    STALLED,
    PathRecorder,
    Stage,
    leading_term_error,
    stage_is_over,
)
from condensation.core import EPS, Array, Mask
from condensation.verify.training._networks import Evaluation, Networks
from condensation.verify.training._plan import NetworkPlan

_COOLING_STEPS = 60  # a neuron that has grown enough takes this many ever shorter steps, to damp any oscillation
_COOLED = 3e-3  # the length of the last of them, as a part of a full step
_LEFTOVER = 0.03  # of the first pull from the least start, with some room
_PATIENCE = 3  # the last neurons get this many times the steps that the typical one took
_GROWTH_BETWEEN_LOOKS = 1.02, 1.5  # the least and the most that a neuron grows before the stage's rule is applied again
_STEEPEST_RISE = 8  # as it grows, the errors of the theory rise as a power of its size: at most p plus this


class Pace(NamedTuple):
    """What a step needs to know of the neurons. The arrays are (networks, width)."""

    going: Mask  # still in the initial stage, and not yet grown
    dead: Mask
    slowing: Array  # the part of a full step that each is to take


class Arrivals:
    """Its arrays are (networks, width). ``hold`` maps the weights to neurons that are to stop early."""

    def __init__(
        self, networks: Networks, plan: NetworkPlan, w: Array, a: Array, hold: Callable[[Array], Mask] | None = None
    ) -> None:
        setup = plan.setup
        self._stage = Stage.under(
            setup.optimizer, setup.misfit, setup.mean, has_constant=setup.has_constant, is_coupled=setup.is_coupled
        )
        self._networks = networks
        self._plan = plan
        self._hold = hold
        self._initial_sizes = length(w)
        self._next_look = np.full(w.shape[:2], plan.scales.most_clean)  # no smaller neuron can have left the stage
        self._signal = 0.0
        # What rounding leaves of a cancelled order pulls on a stalled neuron too.
        self._stalled = STALLED if plan.protocol == "clock" else 0.0
        if setup.later_term and not setup.is_coupled:
            self._stalled = _LEFTOVER * min(1.0, plan.scales.least / plan.init_std) ** (
                setup.order - setup.leading.order
            )
        self._first_pull: Array | None = None
        self._cooling = np.zeros(w.shape[:2], dtype=int)
        self.recorder = PathRecorder(w.reshape(-1, w.shape[2]))
        self.output_weights = a.copy()
        self.going = np.ones(w.shape[:2], dtype=bool)
        self.dead = np.zeros(w.shape[:2], dtype=bool)
        self.done_at: int | None = None  # the step from which no neuron is worth waiting for

    def observe(self, step: int, now: Evaluation) -> None:
        w, a = now.w, now.a
        self.recorder.observe(step, w.reshape(-1, w.shape[2]), self.going.ravel())
        np.copyto(self.output_weights, a, where=self.going[:, :, None])
        sizes = length(w)
        if self._hold is not None:
            self.going &= ~self._with_their_networks(self._hold(w))
        self.going &= ~self._past_stage(sizes, now)
        if self._plan.optimizer.has_flow:
            self._follow_descent(sizes, now)
        if self.done_at is None and self._all_are_done(step):
            self.done_at = step

    def pace(self) -> Pace:
        return Pace(self.going, self.dead, np.where(self.going, _COOLED ** (self._cooling / _COOLING_STEPS), 1.0))

    def _with_their_networks(self, neurons: Mask) -> Mask:
        """Unless each neuron has its own clock, what holds for one neuron holds for its network."""
        if self._plan.protocol == "clock":
            return neurons
        return np.broadcast_to(neurons.any(axis=1, keepdims=True), neurons.shape)

    def _follow_descent(self, sizes: Array, now: Evaluation) -> None:
        """Stop the neurons that have died, and those that have grown enough and cooled."""
        setup = self._plan.setup
        dw, da = now.velocities
        self.dead = (sizes == 0) | ~(dw.any(axis=2) | da.any(axis=2))
        if setup.order > 1:  # for p = 1 a neuron can pass through 0 and grow on the other side
            pull = np.hypot(length(dw), length(da))
            self._first_pull = pull if self._first_pull is None else self._first_pull
            self.dead |= sizes < SHRUNK * self._initial_sizes
            self.dead |= pull < self._stalled * self._first_pull
        self._cooling += (self._cooling > 0) | self._with_their_networks(sizes >= self._plan.goal)
        has_fixed_rate = self._plan.optimizer.lr is not None and self._plan.protocol == "plain"
        self.going &= self._with_their_networks(~self.dead)
        self.going &= self._cooling <= (0 if has_fixed_rate or setup.is_linear else _COOLING_STEPS)

    def _past_stage(self, sizes: Array, now: Evaluation) -> Mask:
        due = self.going & (sizes > self._next_look)
        past = np.zeros_like(due)
        if not due.any():
            return past
        setup = self._plan.setup
        z, values, slopes = self._networks.activity(now.w[due])
        features = values - setup.offset
        self._signal = max(self._signal, self._stage.signal(features))
        if self._plan.protocol == "clock":
            # Held neurons add nothing more, so each stops where a whole layer of its like would.
            output = due.shape[1] * now.a[due][:, :, None] * features[:, None]
            drift = self._stage.drift(output, self._signal)
        else:
            drift = self._stage.drift(now.output(), self._signal)[due.nonzero()[0]]
        taylor_error = leading_term_error(setup.term, z, slopes)
        past[due] = stage_is_over(taylor_error, drift)
        room = STAGE_TOLERANCE / np.maximum(np.maximum(taylor_error, drift), EPS)
        self._next_look[due] = sizes[due] * np.clip(
            room ** (1 / (setup.order + _STEEPEST_RISE)), *_GROWTH_BETWEEN_LOOKS
        )
        return self._with_their_networks(past)

    def _all_are_done(self, step: int) -> bool:
        if not self.going.any():
            return True
        # Neurons on a sharp kink differ too widely in pace to give up on the slow ones.
        if self._plan.setup.sharp_kink or self._cooling[self.going].any():
            return False
        arrival_steps = self.recorder.ended[(self._cooling > 0).ravel()]
        return bool(len(arrival_steps) > self.going.sum() / 2 and step >= _PATIENCE * np.median(arrival_steps))
