"""Zhou et al.'s ResNet18-like classifier, and its training."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from condensation.analysis.orientations import neuron_rows
from condensation.analysis.run import Trajectory
from condensation.core import Array
from condensation.multiplicity import as_activation
from condensation.verify.experiments._images import Images, load_images
from condensation.verify.experiments._outcome import Context
from condensation.verify.training import AutogradLoss, RunSoFar, optimizer_rule, train

BATCH, _HEAD, _PAPER_STEPS_PER_EPOCH = 128, 1024, 391
_QUICK_STEPS, _QUICK_CHANNELS, _QUICK_TEST = 150, 8, 2000
VARIANCES = {  # of a layer with i inputs and o outputs
    "Glorot uniform": lambda i, o: 2 / (i + o),
    "Glorot normal": lambda i, o: 2 / (i + o),
    "N(0, 1/m̄)": lambda i, o: 2 / (i + o),
    "N(0, 1/m⁴)": lambda i, o: o**-4.0,
    "N(0, 1/m³)": lambda i, o: o**-3.0,
    "N(0, 1/m̄²)": lambda i, o: (2 / (i + o)) ** 2,
}


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class ResNet18Like(nn.Module):
    """The convolutional part of ResNet-18 (He et al.), then fully connected layers of 1024, 1024 and ``classes``."""

    def __init__(self, act: str, colours: int, classes: int, channels: int = 64) -> None:
        super().__init__()
        sizes = [channels * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        stem = _convolution(colours, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.act, self.body = as_activation(act), nn.Sequential(*stem, *map(_Block, sizes, sizes[1:]))
        self.head = nn.ModuleList([nn.Linear(sizes[-1], _HEAD), nn.Linear(_HEAD, _HEAD), nn.Linear(_HEAD, classes)])

    def forward(self, x: Tensor) -> Tensor:
        x = self.body(x).mean(dim=(2, 3))
        output: Tensor = self.head[2](self.act(self.head[1](self.act(self.head[0](x)))))
        return output


@dataclass(frozen=True, eq=False)
class ImageRun:
    """A trajectory with the loss of each batch, and four records of the weights and the test accuracy."""

    setting: str
    trajectory: Trajectory

    @property
    def loss(self) -> Array:
        return self.trajectory.loss

    @property
    def weights(self) -> dict[int, Array]:
        """Of the first fully connected layer, by step."""
        return {record["step"]: record["weights"] for record in self.trajectory.records}

    @property
    def accuracy(self) -> dict[int, float]:
        return {record["step"]: record["accuracy"] for record in self.trajectory.records}


@dataclass(frozen=True)
class Classifier:
    """A run as the paper declares it. With ``decays`` the rate falls tenfold after 60% of the epochs."""

    act: str
    lr: float
    epochs: int
    init: str = "N(0, 1/m³)"
    dataset: str = "CIFAR-10"
    decays: bool = False

    def train(self, context: Context, seed: int) -> ImageRun:
        images = load_images(context.images, self.dataset)
        (x, y), rng = images.train, np.random.default_rng(seed)
        steps, lr = self.epochs * math.ceil(len(x) / BATCH), self.lr
        setting = f"{images.label(self.dataset)} Adam, batches of {BATCH}."
        if context.quick:
            steps = _QUICK_STEPS
            lr *= 1 if self.decays else self.epochs * _PAPER_STEPS_PER_EPOCH / steps
            setting += f" Reduced: {_QUICK_CHANNELS} channels for 64, and {steps} steps"
            setting += "." if self.decays else ", at a rate that keeps the paper's lr × steps."
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed * len(VARIANCES) + list(VARIANCES).index(self.init))
            model = ResNet18Like(self.act, x.shape[1], int(y.max()) + 1, _QUICK_CHANNELS if context.quick else 64)
            self._initialise(model)
        model.to(context.device)
        order = np.concatenate([rng.permutation(len(x)) for _ in range(steps * BATCH // len(x) + 2)])

        def batch_loss(step: int) -> Tensor:
            rows = order[step * BATCH : (step + 1) * BATCH]
            labels = torch.tensor(y[rows], device=context.device).long()
            return nn.functional.cross_entropy(model(torch.tensor(x[rows], device=context.device) / 255), labels)

        def rate(step: int) -> float:
            return lr / 10 if self.decays and step >= 0.6 * steps else lr

        def observe(run: RunSoFar) -> None:
            if run.step in {steps * k // 3 for k in range(4)}:
                accuracy = _accuracy(model, images, context) if self.decays else math.nan
                run.record(weights=neuron_rows("the weights", model.head[0]), accuracy=accuracy)

        objective = AutogradLoss(batch_loss)
        rule = optimizer_rule(torch.optim.Adam(model.parameters(), lr, fused=True), objective, rate)
        return ImageRun(setting, train(objective, rule, steps, [observe]))

    def _initialise(self, model: ResNet18Like) -> None:
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_normal_(module.weight)
            elif isinstance(module, nn.Linear):
                std = math.sqrt(VARIANCES[self.init](module.in_features, module.out_features))
                for parameter in module.parameters():
                    if "uniform" in self.init:
                        nn.init.uniform_(parameter, -std * math.sqrt(3), std * math.sqrt(3))
                    else:
                        nn.init.normal_(parameter, 0, std)


@torch.no_grad()
def _accuracy(model: nn.Module, images: Images, context: Context) -> float:
    x, y = (part[: _QUICK_TEST if context.quick else None] for part in images.test)
    model.eval()
    batches = torch.split(torch.tensor(x, device="cpu"), 500)
    guesses = [model(batch.to(context.device) / 255).argmax(dim=1).cpu() for batch in batches]
    model.train()
    return float(np.mean(torch.cat(guesses).numpy() == y))
