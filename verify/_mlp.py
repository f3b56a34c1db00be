"""Plain and residual multilayer perceptrons, seeded without global state."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from condensation.multiplicity import Activation


class MLP(nn.Module):
    """yₖ₊₁ = σₖ(Wₖyₖ + bₖ), plus yₖ if residual, and the output β·y_L (Yang et al., Eqs. 1 and 16).

    It starts as torch would, from U(±1/√fan-in), in float64. A layer that changes the width has no
    shortcut, unless its input is a single number.
    """

    def __init__(
        self,
        acts: Sequence[Activation],
        sizes: Sequence[int],
        rng: np.random.Generator,
        *,
        residual: bool = False,
        output_bias: bool = False,
    ) -> None:
        super().__init__()
        self.acts = tuple(acts)
        self.hidden = nn.ModuleList(_linear(*pair, rng, bias=True) for pair in itertools.pairwise(sizes[:-1]))
        self.readout = _linear(sizes[-2], sizes[-1], rng, bias=output_bias)
        self.shortcuts = [residual and before in (1, after) for before, after in itertools.pairwise(sizes[:-1])]

    def layers(self, x: Tensor) -> list[Tensor]:
        """Return the neurons of each hidden layer."""
        found = []
        for linear, act, shortcut in zip(self.hidden, self.acts, self.shortcuts, strict=True):
            x = x + act(linear(x)) if shortcut else act(linear(x))
            found.append(x)
        return found

    def forward(self, x: Tensor) -> Tensor:
        return self.readout.forward(self.layers(x)[-1])


def _linear(inputs: int, outputs: int, rng: np.random.Generator, *, bias: bool) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias, device="meta", dtype=torch.float64).to_empty(device="cpu")
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(torch.from_numpy(rng.uniform(-1, 1, tuple(parameter.shape)) / np.sqrt(inputs)))
    return layer
