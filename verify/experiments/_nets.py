"""A fully connected network as a paper declares it, trained by ``staircase``."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from condensation.analysis.data import SAMPLES
from condensation.analysis.orientations import neuron_rows
from condensation.core import Array
from condensation.verify.experiments._images import load_images
from condensation.verify.experiments._outcome import Context
from condensation.verify.rank import Staircase, staircase

_QUICK_IMAGES = 2000


@dataclass(frozen=True)
class Sines:
    """Σₖ height·xₖ^power·sin(frequency·xₖ + 1) at 80 points of [−4, 2]ᵈ, drawn anew for each seed."""

    inputs: int
    height: float
    frequency: float
    power: int = 0


@dataclass(frozen=True, eq=False)
class Trained:
    run: Staircase
    data: Any
    weights: dict[int, list[Array]]  # of each hidden layer, by step
    outputs: dict[int, Array]  # for one input, by step
    setting: str
    start: nn.Module | None  # the model at its first weights, if those are small
    lr: float


@dataclass(frozen=True)
class Net:
    acts: tuple[str, ...]
    data: Sines | str  # or a sample's name, or "MNIST"
    width: int | tuple[int, ...]
    steps: int
    lr: float = 1e-3
    std: float | None = None
    init: str | None = None
    residual: bool = False
    loss: str = "mse"
    quick_steps: int | None = None  # in a quick run; a small start keeps lr × steps

    def train(self, context: Context, seed: int) -> Trained:
        data, setting = self._data(context, seed)
        steps = self.quick_steps if context.quick and self.quick_steps else self.steps
        lr = self.lr * (self.steps / steps if self.std else 1)
        if steps < self.steps:
            setting += f" Reduced: {steps} steps, at the same lr × steps." if self.std else f" Reduced: {steps} steps."
        weights, outputs, starts = {}, {}, []

        def keep(step: int, model: Any) -> None:
            weights[step] = [neuron_rows("the weights", layer) for layer in model.hidden]
            if not step:
                starts.append(copy.deepcopy(model))
            if self.data == "fig5":
                outputs[step] = model(model.readout.weight.new_tensor(data[0][:, None])).detach().cpu().numpy()[:, 0]

        run = staircase(
            self.acts,
            data,
            width=self.width,
            residual=self.residual,
            output_bias=bool(self.std) and len(self.acts) > 1,  # Zhou et al., Eqs. 1 and 2
            init=self.init,
            init_std=self.std,
            loss=self.loss,
            lr=lr,
            steps=steps,
            every=(5 if steps <= 100 else 20 if steps < 1000 else 50) if self.std else None,
            callback=keep if self.std else None,
            device=context.device,
            rng=seed,
        )
        return Trained(run, data, weights, outputs, setting.strip(), starts[0] if starts else None, lr)

    def _data(self, context: Context, seed: int) -> tuple[Any, str]:
        if isinstance(sines := self.data, Sines):
            x = np.random.default_rng(seed).uniform(-4, 2, (80, sines.inputs))
            return (x, sines.height * (x**sines.power * np.sin(sines.frequency * x + 1)).sum(axis=1)), ""
        if self.data != "MNIST":
            return SAMPLES[sines]() if sines in SAMPLES else f"sample:{sines}", ""
        images = load_images(context.images, "MNIST")
        pixels, labels = (part[: _QUICK_IMAGES if context.quick else None] for part in images.train)
        data = pixels.reshape(len(pixels), -1) / 255, np.eye(int(labels.max()) + 1)[labels]
        return data, f"{images.label('MNIST')} {len(pixels):,} images."
