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

    @property
    def is_race(self) -> bool:
        return is_race(self.setup, self.protocol)


def is_race(setup: Setup, protocol: str) -> bool:
    """Tell whether the first neuron of each network ends the initial stage before the others have turned.

    Under one shared rate of gradient descent that is so unless all neurons grow at one pace, as for p = 1.
    """
    return not setup.adam and protocol != "clock" and (setup.order > 1 or setup.sharp_kink)
