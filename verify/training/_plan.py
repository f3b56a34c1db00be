"""The settings of a run of two-layer networks, once every choice is made."""

from dataclasses import dataclass

import numpy as np

from condensation.analysis.run import Setup
from condensation.multiplicity import Activation
from condensation.verify.training._scales import Scales


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """A setup, with a value for all that it left open."""

    setup: Setup  # as the user gave it, but with a width, on which the theory depends
    act: Activation  # the function that is trained
    protocol: str  # "plain", "clock" or "flow"
    width: int
    n_networks: int
    init_std: float
    most_steps: int
    goal: float  # the |w| at which a neuron has grown enough
    scales: Scales
    most_turn: float = np.inf  # radians that a neuron on a sharp kink may turn in one step
    adam_forgets: bool = False  # Adam's decay rates are 0, so that it follows the signs of the gradient
    chosen_lr: float | None = None  # the one rate of ordinary training, where the user gave none
    adam_eps: float = 0.0
    races_mean: bool = False  # neurons may grow up before the mean is fitted, so that fit takes many small steps
    runs_on: bool = False  # past the initial stage, for as long as the neurons come closer to the lines

    @property
    def lr(self) -> float | None:
        return self.setup.lr or self.chosen_lr

    @property
    def is_race(self) -> bool:
        return is_race(self.setup, self.protocol)


def is_race(setup: Setup, protocol: str) -> bool:
    """Tell whether the first neuron of each network ends the initial stage before the others have turned.

    Under one shared rate of gradient descent that is so unless all neurons grow at one pace, as for p = 1.
    """
    return not setup.adam and protocol != "clock" and (setup.order > 1 or setup.sharp_kink)
