"""The settings of a check's run, once every choice is made."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from condensation.analysis.run import Approach, Optimizer, PathRecorder, Setup, rising_rates
from condensation.core import Array
from condensation.multiplicity import Activation
from condensation.verify.training._scales import Scales


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """How networks, or a user's model, are stepped and stopped."""

    optimizer: Optimizer  # with its eps, and with its rate if it has just one
    most_steps: int
    rates: Array | None = None  # (most_steps,); if None, descent finds each step's rate from the gradients
    takes_all_steps: bool = False
    runs_on: bool = False  # past the initial stage, for as long as the neurons come closer to the lines

    def is_done(self, stage_end: int | None, approaches: Iterable[Approach]) -> bool:
        """Tell whether training may stop. ``stage_end`` is the step at which the initial stage ended, if it has."""
        if stage_end is None or self.takes_all_steps:
            return False
        return not (self.runs_on and any(approach.is_worth_following(stage_end) for approach in approaches))

    def reach(self, recorder: PathRecorder, *, is_slowed: bool) -> float:
        """Return about how far an optimiser without a flow can have taken a weight in the initial stage.

        Batch noise, a large eps and weight decay all slow it, so then the farthest weight is the measure.
        """
        if self.optimizer.has_flow:
            return 0.0
        assert self.rates is not None
        rates = self.rates[: recorder.ended.min()]
        reach = float(rates @ self.optimizer.paces(len(rates)))
        return min(reach, float(np.abs(recorder.final).max())) if is_slowed else reach


@dataclass(frozen=True, eq=False, kw_only=True)
class NetworkPlan(Plan):
    """That for two-layer networks which a check draws itself."""

    setup: Setup  # as the user gave it, but with a width, on which the theory depends
    act: Activation  # the function that is trained
    protocol: str  # "plain", "clock" or "flow"
    n_networks: int
    init_std: float
    goal: float  # the |w| at which a neuron has grown enough
    scales: Scales
    is_fair: bool = False  # every neuron has time to grow, at settings that the check chose
    most_turn: float = np.inf  # radians that a neuron on a sharp kink may turn in one step
    long_steps_from: float = np.inf  # the growth after which descent takes long steps, until the goal is near
    races_mean: bool = False  # neurons may grow up before the mean is fitted, so that fit takes many small steps

    @property
    def width(self) -> int:
        assert self.setup.width is not None
        return self.setup.width


def has_lone_winner(setup: Setup, protocol: str) -> bool:
    """Tell whether the first neuron of each network ends the initial stage before the others have turned.

    Under one shared rate of gradient descent that is so unless all neurons grow at one pace, as for p = 1.
    """
    return setup.optimizer.has_flow and protocol != "clock" and (setup.order > 1 or setup.sharp_kink)


def planned_rates(lr: float | None, steps: int, scale: float = 0.0, growth: float = np.inf) -> Array:
    """Keep to the one rate, or else start at the scale of the weights and rise later."""
    return np.broadcast_to(lr, steps) if lr else scale * rising_rates(steps, growth)
